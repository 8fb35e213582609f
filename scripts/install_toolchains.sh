#!/usr/bin/env bash
# Installs what generates and tests the TypeScript, Go and Java clients, grpcurl and the deployment tools. For Debian 12, as root.
# What is there already is left alone.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(
  golang-go golang-google-grpc-dev golang-google-protobuf-dev golang-google-genproto-dev
  golang-github-golang-protobuf-1-5-dev  # apt would choose 1.3, which cannot encode the generated messages.
  protoc-gen-go protoc-gen-go-grpc
  libgrpc-java libprotobuf-java libgeronimo-annotation-1.3-spec-java libgoogle-gson-java libnetty-java libperfmark-java
  protobuf-compiler protobuf-compiler-grpc-java-plugin libprotobuf-dev
  espeak-ng openssl  # Tests make their speech and certificates with these.
)
command -v javac >/dev/null || packages+=(default-jdk-headless)
command -v npm >/dev/null || packages+=(nodejs npm)

absent=()
for package in "${packages[@]}"; do
  [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || absent+=("$package")
done
if [ ${#absent[@]} -gt 0 ]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${absent[@]}"
fi

if ! command -v grpcurl >/dev/null; then
  command -v micromamba >/dev/null || { echo "Put grpcurl on PATH, or micromamba to install it with" >&2; exit 1; }
  [ -x /opt/grpcurl/bin/grpcurl ] || micromamba create --quiet --yes --prefix /opt/grpcurl --channel conda-forge grpcurl
  ln -sf /opt/grpcurl/bin/grpcurl /usr/local/bin/grpcurl
fi

# For the tests of docker/ and of failover behind a proxy.
for tool in traefik docker-compose kubectl kubectl-convert; do
  command -v $tool >/dev/null && continue
  command -v micromamba >/dev/null || { echo "Put $tool on PATH, or micromamba to install it with" >&2; exit 1; }
  [ -x /opt/deploy-tools/bin/$tool ] ||
    micromamba create --quiet --yes --prefix /opt/deploy-tools --channel conda-forge traefik docker-compose kubernetes-client
  ln -sf /opt/deploy-tools/bin/$tool /usr/local/bin/$tool
done

if [ ! clients/typescript/node_modules/.package-lock.json -nt clients/typescript/package-lock.json ]; then
  npm ci --prefix clients/typescript --no-audit --no-fund
fi
