#!/usr/bin/env bash
# Runs the tests, each in the environment that it needs. Arguments go to `cargo test`.
set -euo pipefail
cd "$(dirname "$0")/.."

tests=(cargo test --workspace --locked "$@")
guest=(--config "target.'cfg(all())'.runner=['$PWD/scripts/guest.sh','--numa']")
rdma=(--config "target.'cfg(all())'.runner=['$PWD/scripts/on-rdma.sh']")
# What in tests/job runs over any transport.
common=(--test job -- --skip shm:: --skip joining:: --skip guests:: --skip hosts:: --skip soft_roce::
  --skip limits:: --skip tcp:: --skip soak:: --skip binding:: --skip numa:: --skip past_2_and_4_gib --skip scratch_memory --skip a_million_ops
  --skip gpu::collectives:: --skip gpu::graphs:: --skip gpu::kernels:: --skip gpu::memory:: --skip gpu::transfers::)

profile=debug
# What takes long in an emulated guest runs there only in `make test-full`.
slow=() slow_between_guests=() kinds=()
if [[ " $* " == *" --release "* ]]; then
  profile=release
  # Each crate's unit tests would take a whole optimised build of their own.
  kinds=(--test '*')
else
  for name in coordination:: library_sessions:: graphs::communicating:: a_failed_step a_busy_rank many_threads \
    a_stopped_ started_calls memory_and_descriptors that_only_computes transfers_advance a_tiny_read_limit \
    in_every_order verbs::graphs_match verbs::every_benchmark debugging:: eager:: callbacks::a_callback_that \
    in_a_circle a_program_that_ends a_failing_program polling_with halves_are_rounded \
    a_registered_op a_reader_never many_small_blocks worlds:: slices::slices_a \
    slices::a_large_ slices::a_slice_as slices::receives_that collectives::kinds:: collectives::background::; do
    slow+=(--skip "$name")
  done
  common+=(--skip the_memory_of_a_peak)
  slow_between_guests=(--skip guests::a_rail --skip guests::a_device --skip kernels_driver_over_a_lossy)
fi
tensorlane=${CARGO_TARGET_DIR:-target}/$profile/tensorlane
python=(scripts/isolated.sh target/tensorflow/bin/python)

(scripts/setup.sh nvrtc && scripts/setup.sh tensorflow && scripts/setup.sh pytorch) &
installing=$!
"${tests[@]}" "${kinds[@]}" --no-run
wait $installing
echo "== On this machine, and between guests"
scripts/isolated.sh "${tests[@]}" "${kinds[@]}" --offline -- --skip verbs:: --skip numa:: "${slow_between_guests[@]}"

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

echo "== A TensorFlow client, on shm and tcp"
"${python[@]}" tests/tensorflow/run.py "$tensorlane"
"${python[@]}" tests/tensorflow/saved_models.py "$tensorlane" target/basic-pitch

wait $testing_python
cat "$python_log"
: >"$python_log"

echo "== verbs, on this machine's RDMA device or else in a guest with the kernel's soft-RoCE"
"${tests[@]}" "${rdma[@]}" --test conformance --test command -- verbs:: "${slow[@]}" --skip rxe
TENSORLANE_TRANSPORT=verbs "${tests[@]}" "${rdma[@]}" "${common[@]}" "${slow[@]}" --skip rxe
echo "== What needs rxe itself, or two NUMA nodes"
"${tests[@]}" "${guest[@]}" --test command --test job -- rxe numa::
