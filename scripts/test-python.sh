#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and runs tests/python on that.
#
# The tutorial needs the examples, which `cargo test` builds.
#
#   test-python.sh debug|release [PYTEST ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh pytorch
export WHEELS=${CARGO_TARGET_DIR:-$PWD/target}/$1/wheels CHECKPOINT=$PWD/target/distilgpt2
mkdir -p "$WHEELS"
if [ "$1" = release ]; then
  scripts/wheel.sh "$WHEELS" --release
else
  SOFT_VERBS=$WHEELS/../deps/libtensorlane_soft_verbs.so scripts/wheel.sh "$WHEELS" --profile dev --features as-tested
fi

place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
scripts/pytorch-venv.sh "$place"
"$place/bin/python" -m pip install --quiet --no-index "$WHEELS"/tensorlane-*.whl
checkout=$PWD
cd "$place"
"$checkout/scripts/isolated.sh" bin/python -m pytest -p no:cacheprovider "$checkout/tests/python" "${@:2}"
