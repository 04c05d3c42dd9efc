#!/usr/bin/env bash
# Builds the Python package into a folder, with the libraries that it needs inside.
#
#   wheel.sh FOLDER [MATURIN FLAG...]
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/target/venv/bin:$PATH

# The licences go with them. Debian keeps those in doc, and Red Hat in licenses.
rm -rf bindings/python/licences
mkdir bindings/python/licences
cp LICENSE-* bindings/python/licences
shopt -s nullglob
for file in /usr/share/{doc/lib{hwloc,udev}[0-9]*/copyright,common-licenses/LGPL-2.[1],licenses/{hwloc,systemd}*/*}; do
  cp "$file" "bindings/python/licences/$(basename "$(dirname "$file")")-$(basename "$file")"
done

# So do the library that `tensorlane soft-roce` preloads, unless SOFT_VERBS names one that is built
# already, and the script of `tensorlane-guest`.
if [ -z "${SOFT_VERBS:-}" ]; then
  cargo build --release --locked --package tensorlane-soft-verbs
  SOFT_VERBS=${CARGO_TARGET_DIR:-target}/release/libtensorlane_soft_verbs.so
fi
cp "$SOFT_VERBS" scripts/guest.sh bindings/python/tensorlane

rm -f "$1"/tensorlane-*.whl
maturin build --manifest-path bindings/python/Cargo.toml --locked --auditwheel repair --out "$@"
