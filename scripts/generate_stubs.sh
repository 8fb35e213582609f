#!/usr/bin/env bash
# Writes all that is generated from protos/: the stubs of each language, and docs/api.md.
# With --check it writes nothing, and fails if a committed file is stale.
# A language whose generator is missing is skipped with a notice, or is a failure under CI=true.
set -euo pipefail
cd "$(dirname "$0")/.."

fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT
made=()

# Generated code refuses a runtime older than its generator, so an old generator keeps callers' pins
# valid. It needs an old protobuf itself, hence an environment of its own.
generator=.venv-protoc
if [ ! -e $generator/ready ]; then
  "${PYTHON:-python3}" -m venv $generator
  $generator/bin/pip install --quiet grpcio-tools==1.66.2
  touch $generator/ready
fi

compile() {
  $generator/bin/python -m grpc_tools.protoc --proto_path=protos "$@" protos/tandem/v1/*.proto
}

missing() {
  echo "The $1 stubs were left as they are: they need $2 (see scripts/install_toolchains.sh)" >&2
  [ "${CI:-}" != true ]
}

compile --python_out="$fresh" --pyi_out="$fresh" --grpc_python_out="$fresh"
echo '"""Generated from protos/ by `make stubs`."""' >"$fresh/tandem/v1/__init__.py"
made+=(tandem/v1)

mkdir "$fresh/docs"
compile --include_source_info --descriptor_set_out="$fresh/schema.pb"
$generator/bin/python scripts/api_reference.py "$fresh/schema.pb" >"$fresh/docs/api.md"
made+=(docs/api.md)

ts_proto=clients/typescript/node_modules/.bin/protoc-gen-ts_proto
if [ -x $ts_proto ]; then
  mkdir -p "$fresh/clients/typescript/src/generated"
  compile --plugin=$ts_proto --ts_proto_out="$fresh/clients/typescript/src/generated" \
    --ts_proto_opt=outputServices=grpc-js,importSuffix=.js,esModuleInterop=true,useExactTypes=false \
    --ts_proto_opt=outputJsonMethods=false,exportCommonSymbols=false
  made+=(clients/typescript/src/generated)
else
  missing TypeScript "npm ci in clients/typescript"
fi

# Another version would write other code, which --check would take for stale.
if [ "$(protoc-gen-go --version 2>/dev/null)" = "protoc-gen-go v1.28.1" ] &&
  [[ "$(protoc-gen-go-grpc --version 2>/dev/null)" = "protoc-gen-go-grpc 1.0"* ]]; then
  mkdir -p "$fresh/clients/go"
  module=module=tandem.example/client
  compile --go_out="$module:$fresh/clients/go" --go-grpc_out="$module:$fresh/clients/go"
  made+=(clients/go/tandemv1)
else
  missing Go "protoc-gen-go 1.28.1 and protoc-gen-go-grpc 1.0, as in Debian 12"
fi

# Java gives the string field text a getTextBytes(), which clashes with the field text_bytes. So Java is built
# from a copy in which that field has another name, and the same number.
java_protos=clients/java/src/main/proto
mkdir -p "$fresh/$java_protos/tandem/v1"
for proto in protos/tandem/v1/*.proto; do
  { echo "// Copied from protos/ by make stubs."; sed 's/\btext_bytes\b/raw_text/g' "$proto"; } \
    >"$fresh/$java_protos/${proto#protos/}"
done
made+=($java_protos)

if [ "${1:-}" = --check ]; then
  for path in "${made[@]}"; do
    diff -rq -x __pycache__ "$fresh/$path" "$path" || { echo "$path is stale: run make stubs" >&2; exit 1; }
  done
  exit
fi

for path in "${made[@]}"; do
  [ ! -d "$path" ] || find "$path" -type f | while read -r file; do [ -e "$fresh/$file" ] || rm "$file"; done
  mkdir -p "$(dirname "$path")"
  cp -rT "$fresh/$path" "$path"
done

# Java's generated code must match its runtime, so each build makes its own and none is committed.
if command -v protoc grpc_java_plugin | grep -q grpc_java_plugin; then
  clients/java/build-debian.sh --stubs-only
else
  missing Java "protoc and grpc_java_plugin"
fi
