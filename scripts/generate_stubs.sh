#!/usr/bin/env bash
# Writes the Python stubs of protos/ under the folder given (default: the repository).
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-.}

# Generated code refuses a runtime older than its generator, so an old generator keeps callers' pins
# valid. It needs an old protobuf itself, hence an environment of its own.
generator=.venv-protoc
if [ ! -e $generator/ready ]; then
  "${PYTHON:-python3}" -m venv $generator
  $generator/bin/pip install --quiet grpcio-tools==1.66.2
  touch $generator/ready
fi

$generator/bin/python -m grpc_tools.protoc --proto_path=protos \
  --python_out="$out" --pyi_out="$out" --grpc_python_out="$out" protos/tandem/v1/*.proto
echo '"""Generated from protos/ by `make stubs`."""' >"$out/tandem/v1/__init__.py"
