#!/usr/bin/env bash
# Installs the last commit outside the checkout in each way that Cargo offers, and runs the demo
# model. A new crate then runs the README's example. tests/python does the same for the wheel.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD place=$(mktemp -d)
trap 'rm -rf "$place"' EXIT
# What is checked is that every file is there, so nothing is optimised.
export CARGO_TARGET_DIR=$checkout/target/installing CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0
commit=$(git rev-parse HEAD)
git clone --quiet . "$place/clone"
cd "$place"
git -C clone checkout --quiet "$commit"

runs_the_demo() {
  "$1/bin/tensorlane" run clone/examples/digits/model.pb --feed pixels=clone/examples/digits/pixels.npy \
    --fetch digit --json | grep -F '[7,6,3,2,8,9,4,5,1,0]' >/dev/null
}

echo "== From git"
cargo install --quiet --debug --locked --root from-git --git "file://$place/clone" --rev "$commit" tensorlane-cli
runs_the_demo from-git

echo "== With make install, and the first program of docs/c.md"
CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off make --quiet -C clone install PREFIX="$place/from-make"
runs_the_demo from-make
sed -n '/^...c$/,/^...$/ { /^...$/q; /^[`]/!p }' clone/docs/c.md >hello.c
read -ra flags < <(PKG_CONFIG_PATH=from-make/lib/pkgconfig pkg-config --cflags --libs tensorlane)
cc hello.c "${flags[@]}" -o hello
from-make/bin/tensorlane launch -n 2 -- ./hello

echo "== From the packaged crates"
rm -rf "$CARGO_TARGET_DIR/package"
cargo package --quiet --manifest-path clone/Cargo.toml --workspace --no-verify
mkdir crates .cargo
echo '[patch.crates-io]' >.cargo/config.toml
for crate in "$CARGO_TARGET_DIR"/package/*.crate; do
  tar -xzf "$crate" -C crates
  folder=$(basename "$crate" .crate)
  echo "${folder%-*} = { path = '$place/crates/$folder' }" >>.cargo/config.toml
done
cargo install --quiet --debug --root from-crates --path crates/tensorlane-cli-*
runs_the_demo from-crates

echo "== The README's example, in a new crate"
cargo new --quiet --vcs none example
echo 'tensorlane = "0"' >>example/Cargo.toml
{
  echo 'fn main() -> tensorlane::Result<()> {'
  sed -n '/^...rust$/,/^...$/ { /^[`]/!p }' clone/README.md
  echo 'world.close() }'
} >example/src/main.rs
cargo build --quiet --manifest-path example/Cargo.toml
from-crates/bin/tensorlane launch -n 2 -- "$CARGO_TARGET_DIR/debug/example"
