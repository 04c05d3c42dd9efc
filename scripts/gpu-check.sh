#!/usr/bin/env bash
# The bundle's check: the GPU tests, the demo graph and the benchmarks, with all ranks on one GPU.
# It goes on after a failure, and then exits 1. Whatever hangs, it ends within eight minutes.
#
#   check.sh [STEP...]    with none, all of them
set -uo pipefail
cd "$(dirname "$0")" || exit

# CUDA's libraries may have come with the toolkit or from pip.
shopt -s nullglob
folders=(/usr/local/cuda/lib64 /usr/local/nvidia/lib64
  /{usr,usr/local,opt/*,opt/*/.venv,opt/*/venv}/lib/python3*/*-packages/nvidia/{cuda_nvrtc,cublas,cu13}/lib)
usual_path=${LD_LIBRARY_PATH:-}
LD_LIBRARY_PATH=$PWD/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}$(printf ':%s' "${folders[@]}")
visible=${CUDA_VISIBLE_DEVICES:-0}
export LD_LIBRARY_PATH CUDA_VISIBLE_DEVICES=${visible%%,*} REAL_GPU=1 GLOO_SOCKET_IFNAME=lo
# A rehearsal on the double of CUDA multiplies the time limits.
export SLOWDOWN=${SLOWDOWN:-1}

probabilities() {
  bin/tensorlane run model.pb --feed pixels=pixels.npy --fetch probabilities --device "$1" --json |
    tr -d ' \n' | sed 's/.*"values":\[\([^]]*\)\].*/\1\n/' | tr , '\n'
}

demo() {
  paste <(probabilities cpu) <(probabilities gpu) | awk '
    NF == 2 { count++; error = $1 > $2 ? $1 - $2 : $2 - $1; if (!(error <= most)) most = error }
    END { print count + 0, "values differ by at most", most + 0; exit !(count == 100 && most <= 1e-4) }'
}

# Each test has a process and a time limit of its own, so that one hang costs no other result.
run_test() {
  local said
  if said=$(timeout -k 2 $((40 * SLOWDOWN)) "${@:2}" "$1" 2>&1); then
    grep SKIPPED <<<"$said" || echo "ok $1"
  else
    printf 'FAILED %s\n%s\n' "$1" "$said"
    return 1
  fi
}

each_test() {
  local names
  names=$(cat) && [ -n "$names" ] || return
  xargs -d '\n' -P 4 -I {} bash -c 'run_test "$@"' - {} "$@" <<<"$names"
}

rust_tests() {
  bin/tests gpu:: --list ${SKIP:+--skip "$SKIP"} | sed -n 's/: test$//p' | each_test bin/tests --exact
}

# A new environment that sees the packages of python3, which must have PyTorch, CuPy and pytest.
install_wheel() {
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  python3 -m venv --clear --without-pip venv &&
    python3 -c "$packages" >"$(venv/bin/python -c "$packages")/theirs.pth" &&
    venv/bin/python -m pip install --quiet --no-index --no-deps tensorlane-*.whl
}

python_tests() {
  local pytest=(venv/bin/python -m pytest -q -rs --tb=short -p no:cacheprovider)
  "${pytest[@]}" --collect-only tests/python/test_cuda*.py | grep :: | each_test "${pytest[@]}"
}

export -f probabilities demo run_test each_test rust_tests install_wheel python_tests
wanted=" $* "
failed=()

# step NAME SECONDS COMMAND...; the limits and the waits for a kill add up to under 480.
step() {
  [ "$wanted" = "  " ] || [[ $wanted == *" $1 "* ]] || return 0
  echo "== $1"
  timeout -k 2 $(($2 * SLOWDOWN)) "${@:3}" || failed+=("$1")
}

step doctor 20 bin/tensorlane doctor
step rust 100 bash -o pipefail -c rust_tests
step demo 20 bash -c demo
step ipc 25 bin/tensorlane launch -n 2 -- bin/gpu_limits
step staging 20 env TENSORLANE_GPU_PATH=staged bin/tensorlane launch -n 2 -- bin/gpu_limits
step accept 48 bin/tensorlane bench accept --time 20ms
# The wheel must find its libraries by itself.
LD_LIBRARY_PATH=$usual_path
step wheel 20 bash -c install_wheel
step python 140 bash -o pipefail -c python_tests
step pytorch 60 venv/bin/tensorlane launch -n 2 -- venv/bin/python benches/cuda.py
echo "It took $SECONDS s."
[ ${#failed[@]} = 0 ] || {
  printf 'FAILED: %s\n' "${failed[@]}"
  exit 1
}
