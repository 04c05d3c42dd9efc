#!/usr/bin/env bash
# The tests that are quick and need nothing but the build: no root, no guest, no launcher and no
# Python. They use only loopback.
set -euo pipefail
cd "$(dirname "$0")/.."

need_rdma=(verbs:: numa:: guests:: kernels_driver)
need_namespaces=(hosts:: launchers:: limits:: soak:: falling_to_tcp across_two_hosts tshark_decodes
  under_each_launcher soft_roce::ends_with soft_roce::a_switch small_tensors_pass_a_large_read
  outages:: heartbeats:: a_switch_that_drops rails:: soft_roce::cases:: soft_roce::stock:: soft_roce::the_ soft_roce::scripts_ soft_roce::an_exec)
need_libfabric=(libfabric:: providers::ofi:: only_ofi::)
slow=(gpu:: past_2_and_4_gib a_million_ops the_memory_of_a_peak run::interrupted:: ranks_that_wait_in_a_circle)

skipped=()
for name in "${need_rdma[@]}" "${need_namespaces[@]}" "${need_libfabric[@]}" "${slow[@]}"; do
  skipped+=(--skip "$name")
done
cargo test --workspace --locked --no-fail-fast --lib --tests -- "${skipped[@]}"
