#!/usr/bin/env bash
# Runs the tests, each in the environment that it needs. Arguments go to `cargo test`.
set -euo pipefail
cd "$(dirname "$0")/.."

tests=(cargo test --workspace --locked "$@")
guest=(--config "target.'cfg(all())'.runner=['$PWD/scripts/guest.sh','--numa']")
rdma=(--config "target.'cfg(all())'.runner=['$PWD/scripts/on-rdma.sh']")
# What in tests/job runs over any transport.
common=(--test job -- --skip shm:: --skip joining:: --skip guests:: --skip hosts:: --skip rails:: --skip soft_roce::
  --skip limits:: --skip tcp:: --skip soak:: --skip binding:: --skip numa:: --skip past_2_and_4_gib --skip scratch_memory --skip a_million_ops
  --skip gpu::collectives:: --skip gpu::graphs:: --skip gpu::kernels:: --skip gpu::memory:: --skip gpu::transfers::)

# What needs the kernel's driver: its own counters, locked memory, and reads from a stopped process.
kernel=(rxe locked_memory read_one_sidedly)

profile=debug
kinds=()
# `make test-verbs` runs these.
between_guests=(--skip against_the_kernel)
if [[ " $* " == *" --release "* ]]; then
  profile=release
  # Each crate's unit tests would take a whole optimised build of their own.
  kinds=(--test '*')
else
  common+=(--skip the_memory_of_a_peak)
  between_guests+=(--skip guests:: --skip kernels_driver_over_a_lossy)
fi
tensorlane=${CARGO_TARGET_DIR:-target}/$profile/tensorlane
python=(scripts/isolated.sh target/tensorflow/bin/python)

(scripts/setup.sh nvrtc && scripts/setup.sh tensorflow && scripts/setup.sh pytorch) &
installing=$!
"${tests[@]}" "${kinds[@]}" --no-run
wait $installing
echo "== On this machine, and between guests"
scripts/isolated.sh "${tests[@]}" "${kinds[@]}" --offline -- --skip verbs:: --skip numa:: "${between_guests[@]}"

# These leave the cores idle half of the time, so the Python tests run beside them.
python_log=$(mktemp)
trap 'wait; cat "$python_log"; rm -f "$python_log"' EXIT
{
  echo "== The Python package and PyTorch"
  scripts/test-python.sh $profile
} >"$python_log" 2>&1 &
testing_python=$!

for transport in tcp soft-roce; do
  echo "== $transport"
  TENSORLANE_TRANSPORT=$transport scripts/isolated.sh "${tests[@]}" --offline "${common[@]}" --skip verbs::
done

echo "== verbs, on this machine's RDMA device or else on the software one"
"${tests[@]}" "${rdma[@]}" --test conformance --test command -- verbs::
# A user that is not root cannot make the namespace that has another clock.
TENSORLANE_TRANSPORT=verbs "${tests[@]}" "${rdma[@]}" "${common[@]}" --skip rxe --skip locked_memory \
  --skip a_clock_that_is_a_day_ahead

echo "== A TensorFlow client, on shm and tcp"
"${python[@]}" tests/tensorflow/run.py "$tensorlane"
"${python[@]}" tests/tensorflow/saved_models.py "$tensorlane" target/basic-pitch

wait $testing_python
cat "$python_log"
: >"$python_log"

echo "== What needs the kernel's soft-RoCE, or two NUMA nodes"
"${tests[@]}" "${guest[@]}" --test job -- numa::
if [ $profile = release ]; then
  "${tests[@]}" "${guest[@]}" --test conformance --test command -- verbs::
  TENSORLANE_TRANSPORT=verbs "${tests[@]}" "${guest[@]}" "${common[@]}"
else
  TENSORLANE_TRANSPORT=verbs "${tests[@]}" "${guest[@]}" --test job -- "${kernel[@]}"
fi
