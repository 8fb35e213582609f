#!/usr/bin/env bash
# Builds the stubs and the example as build/tour.jar, with Debian's gRPC packages in place of those of pom.xml.
set -euo pipefail
cd "$(dirname "$0")"

rm -rf build
mkdir -p build/stubs build/classes
protoc --proto_path=src/main/proto --java_out=build/stubs \
  --plugin=protoc-gen-grpc-java="$(command -v grpc_java_plugin)" --grpc-java_out=build/stubs \
  src/main/proto/tandem/v1/*.proto
[ "${1:-}" != --stubs-only ] || exit 0

jars=(
  /usr/share/java/grpc-{api,context,core,netty,protobuf,protobuf-lite,stub}.jar
  /usr/share/java/netty-{buffer,codec,codec-http,codec-http2,codec-socks,common,handler,handler-proxy}.jar
  /usr/share/java/netty-{resolver,transport,transport-native-unix-common}.jar
  /usr/share/java/{geronimo-annotation-1.3-spec,gson,guava,perfmark-api,protobuf}.jar
)
find build/stubs src -name '*.java' >build/sources
javac -J-XX:TieredStopAtLevel=1 -nowarn -proc:none -d build/classes -cp "$(IFS=:; echo "${jars[*]}")" @build/sources
{ echo "Class-Path:" "${jars[0]}"; printf '  %s\n' "${jars[@]:1}"; } >build/manifest
jar --create --file build/tour.jar --manifest build/manifest --main-class tandem.example.Tour -C build/classes .
