#!/usr/bin/env bash
# Installs what one of the Makefile's targets needs and this machine lacks, and says what that is.
#
#   setup.sh build|wheel|lint|test|bench|tensorflow|pytorch|pytorch-newest|python-peers|ray|training|mpi|libfabric|plots|pyverbs|nvrtc [12|13]
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

# The oldest compiler that builds the project.
rust_version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
tools=(ruff==0.17.8 mypy==2.5.0 'maturin[patchelf]>=1.9,<2')
# The oldest PyTorch that is tested, the one that most tests use, and the newest.
declare -A torch=([oldest]=2.13 [usual]=2.14 [newest]=2.16)
beside_torch=(numpy ml_dtypes safetensors huggingface_hub pytest mypy pip)
tensorflow='tensorflow-cpu==2.22.0'
python_peers=(mpi4py nixl-cu12)
mpi4py='mpi4py>=4.1,<5'
ray='ray==2.61.*'
training=(transformers accelerate expecttest)
mpi=(openmpi=5 ucx)
libfabric=libfabric=2
plots='matplotlib-base>=3.8,<4'
model='basic-pitch==0.4.0'
declare -A nvrtc=([12]='nvidia-cuda-nvrtc-cu12==12.8.93' [13]='nvidia-cuda-nvrtc==13.0.88')
missing=()
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)

# need PACKAGE COMMAND...: the Debian package is needed unless the command succeeds.
need() {
  "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

can_link() {
  echo 'int main(void) { return 0; }' | cc -x c - -o /dev/null
}

is_static() {
  command -v "$1" && ! ldd "$(command -v "$1")"
}

has_rust() {
  local version
  version=$(cargo --version 2>/dev/null | cut -d' ' -f2) &&
    printf '%s\n' "$rust_version" "$version" | sort --check=quiet --version-sort
}

install_packages() {
  [ ${#missing[@]} -gt 0 ] || return 0
  echo "Missing packages (Debian's names): ${missing[*]}"
  if ! command -v apt-get >/dev/null || ! "${as_root[@]}" true; then
    echo "They can be installed for you only with apt-get, as root or with sudo." >&2
    echo "Install them, and run this again." >&2
    exit 1
  fi
  echo "Installing them with apt-get"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
  missing=()
}

install_rust() {
  if has_rust; then
    return
  elif command -v rustup >/dev/null; then
    echo "Installing stable Rust with rustup: $rust_version or later is needed"
    rustup toolchain install stable --profile minimal
    rustup override set stable
    return
  fi
  need curl command -v curl
  need ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
  install_packages
  echo "Installing Rust in ~/.cargo and ~/.rustup, from rustup.rs"
  curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs |
    sh -s -- -y --profile minimal --no-modify-path
}

install_linters() {
  if ! cargo fmt --version >/dev/null 2>&1 || ! cargo clippy --version >/dev/null 2>&1; then
    echo "Installing rustfmt and clippy with rustup"
    rustup component add rustfmt clippy
  fi
  install_tools
}

install_tools() {
  if [ "$(cat target/venv/installed 2>/dev/null)" != "${tools[*]}" ]; then
    echo "Installing ${tools[*]} in target/venv"
    python3 -m venv --clear target/venv
    target/venv/bin/pip install --quiet --disable-pip-version-check "${tools[@]}"
    echo "${tools[*]}" >target/venv/installed
  fi
}

# The client for tests/tensorflow and benches/sessions.py, and a real model for it to run.
install_tensorflow() {
  local pip=(target/tensorflow/bin/pip install --quiet --disable-pip-version-check --no-compile)
  if [ "$(cat target/tensorflow/installed 2>/dev/null)" != $tensorflow ]; then
    echo "Installing $tensorflow in target/tensorflow"
    rm -rf target/tensorflow
    python3 -m venv target/tensorflow
    "${pip[@]}" $tensorflow
    echo $tensorflow >target/tensorflow/installed
  fi
  if [ "$(cat target/basic-pitch/installed 2>/dev/null)" != $model ]; then
    echo "Unpacking the SavedModel of $model in target/basic-pitch"
    rm -rf target/basic-pitch target/basic-pitch-wheel
    "${pip[@]}" --no-deps --target target/basic-pitch-wheel $model
    mv target/basic-pitch-wheel/basic_pitch/saved_models/icassp_2022/nmp target/basic-pitch
    rm -r target/basic-pitch-wheel
    echo $model >target/basic-pitch/installed
  fi
}

find_conda() {
  command -v micromamba || command -v mamba || command -v conda
}

# from_conda FOLDER PACKAGE...
from_conda() {
  local conda folder=$1 packages=("${@:2}")
  [ "$(cat "$folder/installed" 2>/dev/null)" != "${packages[*]}" ] || return 0
  if ! conda=$(find_conda); then
    echo "These come from conda-forge: ${packages[*]}. Install micromamba or conda, and run this again." >&2
    exit 1
  fi
  echo "Installing ${packages[*]} in $folder"
  rm -rf "$folder"
  "$conda" create --quiet --yes --prefix "$PWD/$folder" --override-channels --channel conda-forge \
    "${packages[@]}" >/dev/null
  echo "${packages[*]}" >"$folder/installed"
}

# from_pypi FOLDER PACKAGE...
from_pypi() {
  local folder=$1 packages=("${@:2}")
  [ "$(cat "$folder/installed" 2>/dev/null)" != "${packages[*]}" ] || return 0
  echo "Installing ${packages[*]} in $folder"
  python3 -m venv --clear "$folder"
  "$folder/bin/pip" install --quiet --disable-pip-version-check --no-compile --no-cache-dir "${packages[@]}"
  echo "${packages[*]}" >"$folder/installed"
}

# install_torch FOLDER PYTHON TORCH PACKAGE...: conda-forge's is gigabytes smaller than PyPI's.
install_torch() {
  if find_conda >/dev/null; then
    from_conda "$1" "python=$2" "pytorch-cpu=$3" "${@:4}"
  else
    from_pypi "$1" "torch==$3.*" "${@:4}"
  fi
}

# The Python for tests/python, and a real checkpoint for it to publish.
install_pytorch() {
  install_torch target/pytorch 3.13 "${torch[usual]}" "${beside_torch[@]}"
  install_torch target/pytorch-oldest 3.12 "${torch[oldest]}" numpy pytest pip
  # Its wheel works with whichever MPI it is told to load, and conda-forge's would bring one.
  if [ "$(cat target/mpi4py/installed 2>/dev/null)" != "$mpi4py ${torch[usual]}" ]; then
    echo "Unpacking $mpi4py in target/mpi4py"
    rm -rf target/mpi4py
    target/pytorch/bin/python -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
      --only-binary :all: --target target/mpi4py "$mpi4py"
    echo "$mpi4py ${torch[usual]}" >target/mpi4py/installed
  fi
  if [ ! -s target/distilgpt2/model.safetensors ] || [ ! -s target/distilgpt2/config.json ]; then
    echo "Downloading distilbert/distilgpt2 from Hugging Face into target/distilgpt2"
    target/pytorch/bin/hf download --quiet distilbert/distilgpt2 model.safetensors config.json \
      --local-dir target/distilgpt2
  fi
}

# over_pytorch FOLDER PIP_ARGUMENT...: the same Python, with more packages.
over_pytorch() {
  local folder=$1 wanted="${*:2} over ${torch[usual]}"
  install_pytorch
  [ "$(cat "$folder/installed" 2>/dev/null)" != "$wanted" ] || return 0
  echo "Installing $wanted in $folder"
  scripts/pytorch-venv.sh "$folder"
  "$folder/bin/python" -m pip install --quiet "${@:2}"
  echo "$wanted" >"$folder/installed"
}

# The compiler for GPU kernels, which needs no GPU. It uses the pip of the linters.
install_nvrtc() {
  local folder=target/nvrtc-$1
  [ "$(cat "$folder/installed" 2>/dev/null)" != "${nvrtc[$1]}" ] || return 0
  echo "Unpacking ${nvrtc[$1]} in $folder"
  rm -rf "$folder"
  target/venv/bin/pip install --quiet --disable-pip-version-check --target "$folder/wheel" "${nvrtc[$1]}"
  find "$folder/wheel" -name 'libnvrtc*.so*' -exec mv -t "$folder" {} +
  rm -r "$folder/wheel"
  echo "${nvrtc[$1]}" >"$folder/installed"
}

# rdma-core's tests. They are among the package's docs, which many images do not unpack.
install_pyverbs() {
  need python3-pyverbs /usr/bin/python3 -c 'import pyverbs'
  install_packages
  local version
  version=$(dpkg-query --show --showformat '${Version}' python3-pyverbs)
  [ "$(cat target/rdma-core/installed 2>/dev/null)" != "$version" ] || return 0
  echo "Unpacking the tests of python3-pyverbs $version in target/rdma-core"
  rm -rf target/rdma-core
  mkdir -p target/rdma-core
  cd target/rdma-core
  apt-get -qq -o APT::Sandbox::User="$(id -un)" download "python3-pyverbs=$version"
  dpkg -x python3-pyverbs*.deb package
  mv package/usr/share/doc/rdma-core/tests .
  find tests -name '*.gz' -exec gunzip {} +
  rm -r package python3-pyverbs*.deb
  echo "$version" >installed
}

# The distribution's libfabric. The stand-in of tests/ofi is built against its headers.
need_libfabric() {
  need libfabric-dev test -e /usr/include/rdma/fabric.h
}

case ${1:-} in
libfabric)
  need_libfabric
  install_packages
  from_conda target/libfabric $libfabric
  exit
  ;;
pyverbs)
  install_pyverbs
  exit
  ;;
pytorch)
  install_pytorch
  exit
  ;;
pytorch-newest)
  from_pypi target/pytorch-newest "torch==${torch[newest]}.*" numpy pytest expecttest
  exit
  ;;
python-peers)
  # NIXL would bring a second PyTorch.
  over_pytorch target/python-peers --no-deps "${python_peers[@]}"
  exit
  ;;
ray)
  over_pytorch target/ray "$ray"
  exit
  ;;
training)
  over_pytorch target/training "${training[@]}"
  exit
  ;;
mpi)
  from_conda target/mpi "${mpi[@]}"
  exit
  ;;
plots)
  from_conda target/plots python=3.12 "$plots"
  exit
  ;;
tensorflow | nvrtc)
  need python3-venv python3 -c 'import ensurepip'
  install_packages
  if [ "$1" = nvrtc ]; then
    install_linters
    install_nvrtc "${2:-12}"
  else
    install_tensorflow
  fi
  exit
  ;;
esac

# What scripts/guest.sh runs, on the host and in the guest.
need_guest() {
  need qemu-system-x86 command -v qemu-system-x86_64
  need busybox-static is_static busybox
  need cpio command -v cpio
  need kmod command -v modprobe
  need xz-utils command -v xz
  need zstd command -v zstd
  need iproute2 command -v rdma
  need ibverbs-providers compgen -G '/usr/lib/*/libibverbs/librxe-*'
}

need_mpis() {
  need openmpi-bin command -v mpirun.openmpi
  need libopenmpi-dev compgen -G '/usr/lib/*/openmpi/include/mpi.h'
  need mpich command -v mpiexec.mpich
  need libmpich-dev compgen -G '/usr/include/*/mpich/mpi.h'
}

need build-essential can_link
need cmake command -v cmake
need pkg-config command -v pkg-config
need libhwloc-dev pkg-config --exists hwloc
need libudev-dev pkg-config --exists libudev
need libclang-dev sh -c 'ldconfig -p | grep "libclang-[0-9]" || ls /usr/lib*/libclang.so*'
case ${1:-} in
build) ;;
wheel) need python3-venv python3 -c 'import ensurepip' ;;
lint)
  need python3-venv python3 -c 'import ensurepip'
  need shellcheck command -v shellcheck
  need git command -v git
  ;;
test)
  need python3-venv python3 -c 'import ensurepip'
  need strace command -v strace
  need nftables command -v nft
  need tshark command -v tshark
  need_mpis
  need g++ command -v g++
  need gfortran command -v gfortran
  need slurmctld command -v slurmctld
  need slurmd command -v slurmd
  need slurm-client command -v srun
  need munge command -v munged
  # Slurm's plugin looks for the library under its unversioned name.
  need libpmix-dev compgen -G '/usr/lib/*/pmix2/lib/libpmix.so'
  need ibverbs-utils command -v ibv_devinfo
  need rdmacm-utils command -v rping
  need perftest command -v ib_read_lat
  need ucx-utils command -v ucx_perftest
  need librdmacm-dev test -e /usr/include/rdma/rdma_verbs.h
  need_libfabric
  need_guest
  ;;
bench)
  need python3 command -v python3
  need_guest
  need valgrind command -v valgrind
  need rdmacm-utils command -v rping
  need perftest command -v ib_read_lat
  need_mpis
  need libfabric-bin command -v fi_pingpong
  need libgloo-dev test -e /usr/include/gloo/allreduce.h
  need ucx-utils command -v ucx_perftest
  ;;
*)
  echo "usage: setup.sh build|wheel|lint|test|bench|tensorflow|pytorch|pytorch-newest|python-peers|ray|training|mpi|libfabric|plots|pyverbs|nvrtc [12|13]" >&2
  exit 2
  ;;
esac
install_packages
install_rust
# The lists of packages may be missing or too old to find the guest's kernel by.
if { [ "$1" = test ] || [ "$1" = bench ]; } && ! scripts/guest.sh --fetch; then
  "${as_root[@]}" apt-get update -qq
  scripts/guest.sh --fetch
fi
if [ "$1" = test ]; then
  install_linters
  # Open MPI 5, prterun and libfabric 2, whose tests are skipped without them.
  if find_conda >/dev/null; then
    from_conda target/mpi "${mpi[@]}"
    from_conda target/libfabric $libfabric
  fi
elif [ "$1" = lint ]; then
  install_linters
elif [ "$1" = wheel ]; then
  install_tools
fi
