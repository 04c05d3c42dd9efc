#!/usr/bin/env bash
# Runs the tests, each in the environment that it needs. Arguments go to `cargo test`.
#
#   test.sh [ARG...]       what `make test` runs
#   test.sh ofi [ARG...]   the ofi transport on each libfabric and provider, of which that has a part
set -euo pipefail
cd "$(dirname "$0")/.."

only_ofi=
if [ "${1:-}" = ofi ]; then
  only_ofi=1
  shift
fi

tests=(cargo test --workspace --locked "$@")
guest=(--config "target.'cfg(all())'.runner=['$PWD/scripts/guest.sh','--numa']")
rdma=(--config "target.'cfg(all())'.runner=['$PWD/scripts/on-rdma.sh']")
# What in tests/job runs over any transport.
common=(--test job -- --skip shm:: --skip joining:: --skip guests:: --skip hosts:: --skip rails:: --skip soft_roce::
  --skip outages:: --skip heartbeats:: --skip libfabric:: --skip limits:: --skip tcp:: --skip soak:: --skip binding::
  --skip numa:: --skip past_2_and_4_gib --skip scratch_memory --skip a_million_ops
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

libfabric_2=$PWD/target/libfabric/lib
stand_in=$(realpath -m "${CARGO_TARGET_DIR:-target}/ofi-check")

# on_libfabric system|2|cxi|efa ARG...: runs tests on the tcp provider of the distribution's libfabric
# or of version 2, or on the stand-in of tests/ofi in one of its poses.
on_libfabric() {
  local variables=(FI_PROVIDER=tcp)
  echo "== ofi on libfabric: $1, $3"
  if [ "$1" != system ] && [ ! -e "$libfabric_2" ]; then
    echo "SKIPPED: it needs libfabric 2, which comes from conda-forge; run scripts/setup.sh libfabric"
    [ -z "${CI:-}" ]
    return
  fi
  case $1 in
  2) variables+=("LD_LIBRARY_PATH=$libfabric_2") ;;
  cxi | efa)
    tests/ofi/build.sh "$stand_in"
    variables+=("LD_LIBRARY_PATH=$stand_in:$libfabric_2" "OFI_CHECK_POSE=$1")
    ;;
  esac
  # Only the tests get that path, since conda-forge's libraries would be put under Cargo too.
  local runner
  runner="target.'cfg(all())'.runner=['env'$(printf ",'%s'" "${variables[@]}")]"
  TENSORLANE_TRANSPORT=ofi scripts/isolated.sh "${tests[@]}" --offline --config "$runner" "${@:2}"
}

if [ -n "$only_ofi" ]; then
  "${tests[@]}" --test conformance --test job --no-run
  for libfabric in system 2 cxi efa; do
    on_libfabric $libfabric --test conformance -- ofi::
    on_libfabric $libfabric "${common[@]}" --skip verbs::
  done
  echo "== ofi on libfabric's verbs provider, in a guest"
  # By default it sizes a completion queue for 1,024 peers, which is more than rxe allows.
  runner="['$PWD/scripts/guest.sh','env','FI_PROVIDER=verbs','FI_UNIVERSE_SIZE=16']"
  "${tests[@]}" --config "target.'cfg(all())'.runner=$runner" --test conformance -- ofi::
  exit
fi

(scripts/setup.sh nvrtc && scripts/setup.sh tensorflow && scripts/setup.sh pytorch) &
installing=$!
"${tests[@]}" "${kinds[@]}" --no-run
# `cargo test` builds no library that it cannot link.
cargo build --workspace --exclude tensorlane-python --locked "$@" --lib --bins --test header
wait $installing
echo "== On this machine, and between guests"
scripts/isolated.sh "${tests[@]}" "${kinds[@]}" --offline -- --skip verbs:: --skip numa:: "${between_guests[@]}"

# These leave the cores idle half of the time, so the Python tests run beside them.
python_log=$(mktemp)
trap 'wait; cat "$python_log"; rm -f "$python_log"' EXIT
{
  echo "== The Python package and PyTorch"
  scripts/test-python.sh $profile
  echo "== C, C++ and Fortran, from an install"
  scripts/test-c.sh "$(dirname "$tensorlane")"
} >"$python_log" 2>&1 &
testing_python=$!

for transport in tcp soft-roce; do
  echo "== $transport"
  TENSORLANE_TRANSPORT=$transport scripts/isolated.sh "${tests[@]}" --offline "${common[@]}" --skip verbs::
done

for libfabric in 2 cxi efa; do
  on_libfabric $libfabric --test conformance -- ofi::
done
on_libfabric 2 "${common[@]}" --skip verbs::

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
