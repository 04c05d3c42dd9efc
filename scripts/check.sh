#!/usr/bin/env bash
# The tests that are quick and need nothing but the build: no root, no guest, no launcher and no
# Python. They use only loopback.
set -euo pipefail
cd "$(dirname "$0")/.."

skipped=()
for name in verbs:: numa:: guests:: hosts:: launchers:: soft_roce::on limits:: soak:: gpu:: \
  past_2_and_4_gib a_million_ops the_memory_of_a_peak; do
  skipped+=(--skip "$name")
done
cargo test --workspace --locked --lib --tests -- "${skipped[@]}"
