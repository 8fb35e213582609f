#!/usr/bin/env bash
# Builds the example as build/example, from Debian's gRPC sources in place of the modules of go.mod.
set -euo pipefail
cd "$(dirname "$0")"

# Debian's sources are laid out as a GOPATH, so this module must be too.
gopath=$(mktemp -d)
trap 'rm -rf "$gopath"' EXIT
mkdir -p "$gopath/src/tandem.example/client"
cp -r example tandemv1 "$gopath/src/tandem.example/client"
GO111MODULE=off CGO_ENABLED=0 GOPATH="$gopath:/usr/share/gocode" go build -o build/example tandem.example/client/example
