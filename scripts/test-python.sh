#!/usr/bin/env bash
# Builds the wheel, installs it outside the checkout, and runs tests/python on that. The backend of
# torch.distributed is tested again on the oldest PyTorch.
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
checkout=$PWD

# test_on ENVIRONMENT TESTS [PYTEST ARGUMENT...]
test_on() {
  scripts/pytorch-venv.sh "$place" "$1"
  "$place/bin/python" -m pip install --quiet --no-index "$WHEELS"/tensorlane-*.whl
  (cd "$place" && "$checkout/scripts/isolated.sh" bin/python -m pytest -p no:cacheprovider "$checkout/$2" "${@:3}")
}

test_on pytorch tests/python "${@:2}"
# Its status is 5 if the arguments select none of these.
test_on pytorch-oldest tests/python/test_torch.py "${@:2}" || { [ $? = 5 ] && [ $# -gt 1 ]; }
