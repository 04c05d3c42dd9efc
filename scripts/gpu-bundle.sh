#!/usr/bin/env bash
# Packs target/gpu-bundle.tar.gz, for a machine that has a GPU, CUDA's libraries and PyTorch, but no Rust.
# With --rehearse it then runs the bundle here, against the double of CUDA that the tests have built.
set -euo pipefail
cd "$(dirname "$0")/.."

target=${CARGO_TARGET_DIR:-target}
bundle=$target/gpu-bundle
most=40000000

# With a test among the targets these have the tests' features, so that nothing is built twice.
cargo build --workspace --locked --release --bins --example gpu_limits --test job
tests=$(cargo test --workspace --locked --release --no-run --test job 2>&1 | tee /dev/stderr |
  sed -n 's|^ *Executable tests/job/main.rs (\(.*\))$|\1|p')
rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib,benches,tests/python}
install -s "$tests" "$bundle/bin/tests"
install -s "$target"/release/{tensorlane,examples/gpu_limits} "$bundle/bin"
ldd "$bundle"/bin/* | awk '$1 ~ /^lib(hwloc|udev|cap)\./ {print $3}' | sort -u | xargs cp -L -t "$bundle/lib"
cp examples/digits/{model.pb,pixels.npy} LICENSE-* "$bundle"
cp /usr/share/doc/libhwloc[0-9]*/copyright "$bundle/LICENSE-hwloc"
SOFT_VERBS=$target/release/deps/libtensorlane_soft_verbs.so scripts/wheel.sh "$bundle" --release --features as-tested
cp benches/cuda.py "$bundle/benches"
cp tests/python/{harness,late_arrays,test_cuda,test_cuda_libraries,test_torch,torch_ranks}.py "$bundle/tests/python"
cp scripts/gpu-check.sh "$bundle/check.sh"
tar -czf "$bundle.tar.gz" -C "$target" gpu-bundle
size=$(stat -c %s "$bundle.tar.gz")
echo "$bundle.tar.gz has $size bytes. Unpack it on the GPU's machine, and run gpu-bundle/check.sh."
[ "$size" -lt $most ] || {
  echo "That is not under $most." >&2
  exit 1
}

if [ "${1:-}" = --rehearse ]; then
  double=$(find "$target/tmp" -maxdepth 1 -name 'cuda-*' -printf '%T@ %p\n' | sort -n | tail -1 | cut -d' ' -f2-)
  # PyTorch's steps need a real GPU.
  LD_LIBRARY_PATH=$(realpath "$double") SKIP=no_gpu SLOWDOWN=10 scripts/isolated.sh "$bundle/check.sh" \
    doctor rust demo ipc staging accept wheel
fi
