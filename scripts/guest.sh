#!/usr/bin/env bash
# Runs a command in a QEMU guest that has the kernel's soft-RoCE driver, and exits with its status.
# It needs neither root nor KVM. See docs/soft-roce-ci.md.
#
#   guest.sh [OPTION...] COMMAND [ARG...]
#
#   --limit SECONDS   stop the guest after this long (default 900)
#   --tap NAME        plug a port into this tap interface; give it twice for two ports
#   --host N          with --tap, the last part of the guest's addresses (default 1)
#   --numa            give it two NUMA nodes, of one processor each
#   --fetch           only make sure that the guest's kernel is here
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
kernel=${XDG_CACHE_HOME:-$HOME/.cache}/tensorlane/kernel
subnets=(192.0.2 198.51.100)
limit=900 host=1 taps=() nodes=() only_fetch=

fail() {
  echo "guest.sh: $*" >&2
  exit 125
}

while [ $# -gt 0 ]; do
  case $1 in
  --limit) limit=${2:?} && shift ;;
  --tap) taps+=("${2:?}") && shift ;;
  --host) host=${2:?} && shift ;;
  --numa) nodes=(0 1) ;;
  --fetch) only_fetch=1 ;;
  --*) fail "unknown option $1" ;;
  *) break ;;
  esac
  shift
done
[ $# -gt 0 ] || [ -n "$only_fetch" ] || fail "usage: guest.sh [OPTION...] COMMAND [ARG...]"
[ "$(uname -m)" = x86_64 ] || fail "the guest runs this machine's programs, so it must be x86-64"
[ ${#taps[@]} -le ${#subnets[@]} ] || fail "a guest has at most ${#subnets[@]} ports"
for program in qemu-system-x86_64 busybox cpio modprobe xz zstd ip rdma; do
  command -v $program >/dev/null || fail "$program is missing; see docs/soft-roce-ci.md"
done
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Unpacks the distribution's kernel into the cache. Nothing is installed.
fetch_kernel() {
  local image packages
  image=$(apt-cache depends linux-image-amd64 linux-image-generic 2>/dev/null |
    awk '/Depends: linux-image-[0-9]/ && !found++ {print $2}') || true
  [ -n "$image" ] || fail "apt knows no kernel package; run apt-get update"
  echo "Unpacking $image in $kernel" >&2
  # Ubuntu ships the modules apart.
  mapfile -t packages < <(apt-cache pkgnames linux-modules- |
    grep -Fx -e "${image/image/modules}" -e "${image/image/modules-extra}")
  (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$image" "${packages[@]}") ||
    fail "cannot download $image; run apt-get update"
  mkdir -p "$kernel"
  for package in "$work"/*.deb; do
    dpkg -x "$package" "$kernel"
  done
  [ -e "$kernel/lib" ] || ln -s usr/lib "$kernel/lib"
  depmod -b "$kernel" "${image#linux-image-}"
  echo "${image#linux-image-}" >"$kernel/version"
}

mkdir -p "${kernel%/*}"
{
  flock 9
  [ -e "$kernel/version" ] || fetch_kernel
} 9>"$kernel.lock"
[ -z "$only_fetch" ] || exit 0
version=$(cat "$kernel/version")

root=$work/root
mkdir -p "$root"/{bin,modules,host,proc}
cp "$(command -v busybox)" "$root/bin/"
# Without crc32_generic, adding an rxe device fails with ENOENT. Newer kernels have no such module.
for name in virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe rdma_ucm dummy virtio_net; do
  modprobe -d "$kernel" -S "$version" --show-depends $name 2>/dev/null || true
done | awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r module; do
  name=$(basename "$module")
  case $module in
  *.zst) zstd -dc "$module" ;;
  *) xz -dcf "$module" ;;
  esac >"$root/modules/$name"
  echo "$name"
done >"$root/order"

cat >"$root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
for module in $(cat /order); do insmod "/modules/$module"; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t cgroup2 cgroup /host/sys/fs/cgroup
mount -t devtmpfs dev /host/dev
mkdir -p /host/dev/shm
mount -t tmpfs shm /host/dev/shm
mount -t tmpfs run /host/run
mkdir -m 1777 /host/run/tmp
ln -s /proc/self/fd /host/dev/fd
cp /main /bin/busybox /host/run/
exec switch_root /host /bin/bash /run/main
INIT
chmod +x "$root/init"

flags=(-nic none)
for node in "${nodes[@]}"; do
  flags+=(-object "memory-backend-ram,id=m$node,size=1G" -numa "node,nodeid=$node,cpus=$node,memdev=m$node")
done
interfaces=(dummy0)
for index in "${!taps[@]}"; do
  interfaces[index]=eth$index
  flags+=(-netdev "tap,id=n$index,ifname=${taps[index]//,/,,},script=no,downscript=no")
  flags+=(-device "virtio-net-pci,netdev=n$index,romfile=,mac=$(printf '02:00:00:00:%02x:%02x' "$index" "$host")")
done
{
  printf 'export PATH=%q TMPDIR=/run/tmp SOFT_ROCE_GUEST=1\n' "$PATH"
  for name in $(compgen -e | grep -E '^(TENSORLANE_|RUST_|CARGO_|CI$|ISOLATED_NETWORK$|LD_LIBRARY_PATH$)'); do
    printf 'export %s=%q\n' "$name" "${!name}"
  done
  printf 'echo %q >/proc/sys/kernel/hostname\n' "guest$host"
  echo 'ip link set lo up'
  echo '[ -e /sys/class/net/dummy0 ] || ip link add dummy0 type dummy'
  for index in "${!interfaces[@]}"; do
    echo "ip link set ${interfaces[index]} mtu 9000 up"
    printf 'ip address add %q dev %s\n' "${subnets[index]}.$host/24" "${interfaces[index]}"
    echo "rdma link add rxe$index type rxe netdev ${interfaces[index]}"
  done
  echo 'chmod 666 /dev/infiniband/*'
  # Through a pipe, programs do not take the console for a terminal.
  printf '(cd %q && exec %s) </dev/null 2>&1 | cat\n' "$PWD" "$(printf '%q ' "$@")"
  # Setting the console's mode waits until its output has gone.
  echo "echo \${PIPESTATUS[0]} >/dev/ttyS1; stty sane"
  echo 'echo 0 >/proc/sys/kernel/printk; exec /run/busybox poweroff -f'
} >"$root/main"
(cd "$root" && find . | cpio -o -H newc -R 0:0 --quiet) >"$work/initrd"

# On a busy host the timer's ticks come late, and without no_timer_check the kernel panics at boot.
# QEMU ends with this script, even if that is killed.
setpriv --pdeathsig TERM timeout --foreground "$limit" \
  qemu-system-x86_64 -accel tcg,thread=multi -machine q35 -cpu max \
  -smp 2,sockets=2 -m 2G -nodefaults -display none -no-reboot -serial stdio -serial "file:$work/status" \
  "${flags[@]}" -kernel "$kernel/boot/vmlinuz-$version" -initrd "$work/initrd" \
  -append "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off no_timer_check" \
  -fsdev local,id=host,path=/,security_model=none,readonly=on,multidevs=remap \
  -device virtio-9p-pci,fsdev=host,mount_tag=host </dev/null | sed -u 's/\r$//' ||
  fail "QEMU failed, or the guest ran for over $limit s"
status=$(tr -dc 0-9 <"$work/status")
[ -n "$status" ] || fail "the guest stopped before the command had ended"
exit "$status"
