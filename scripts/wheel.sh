#!/usr/bin/env bash
# Builds the Python package into a folder, with the libraries that it needs inside.
#
#   wheel.sh FOLDER [MATURIN FLAG...]
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/target/venv/bin:$PATH

rm -f "$1"/tensorlane-*.whl
maturin build --manifest-path python/Cargo.toml --locked --auditwheel repair --out "$@"
