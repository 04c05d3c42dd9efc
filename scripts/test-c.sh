#!/usr/bin/env bash
# Installs a finished build outside the checkout, and runs tests/c on that.
#
#   test-c.sh BUILD_FOLDER [PYTEST ARGUMENT...]
set -euo pipefail
BUILD_FOLDER=$(realpath -- "${1:?usage: test-c.sh BUILD_FOLDER [PYTEST ARGUMENT...]}")
cd "$(dirname "$0")/.."
checkout=$PWD

scripts/setup.sh pytorch
place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
export BUILD_FOLDER INSTALL_PREFIX=$place/prefix
DESTDIR='' scripts/install.sh "$BUILD_FOLDER" "$INSTALL_PREFIX"
cd "$place"
"$checkout/scripts/isolated.sh" "$checkout/target/pytorch/bin/python" -m pytest -p no:cacheprovider \
  --basetemp "$place/tests" "$checkout/tests/c" "${@:2}"
