#!/usr/bin/env bash
# Fuzzes each TARGET in tests/fuzz (default: all) for SECONDS (default 60). Inputs are kept in
# target/fuzz, and one that fails is named.
#
#   fuzz.sh [SECONDS [TARGET...]]
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/target/tools/bin:$PATH
place=$PWD/target/fuzz

if ! command -v cargo-fuzz >/dev/null; then
  echo "Installing cargo-fuzz in target/tools"
  cargo install --quiet --locked --debug --root target/tools cargo-fuzz
fi
# The parsers are safe Rust, in which a sanitiser would find nothing.
cargo fuzz build --fuzz-dir tests/fuzz --dev --sanitizer none --features libfuzzer --target-dir "$place"
fuzzer=$(echo "$place"/*/debug/fuzz)
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || mapfile -t targets < <("$fuzzer")

for target in "${targets[@]}"; do
  corpus=$place/corpus/$target
  mkdir -p "$corpus"
  FUZZ_TARGET=$target FUZZ_CORPUS=$corpus scripts/isolated.sh "$fuzzer" "$corpus" "-max_total_time=${1:-60}" \
    -max_len=70000 -timeout=30 "-artifact_prefix=$place/$target-" 2>"$place/$target.log" ||
    { tail -n 50 "$place/$target.log" && exit 1; }
  echo "$target: $(grep DONE "$place/$target.log")"
done
