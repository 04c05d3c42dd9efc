#!/usr/bin/env bash
# Runs a command on this machine's InfiniBand or RoCE port, if it has an active one.
#
#   on-rdma.sh TEST_PROGRAM [ARG...]       otherwise on the software device that Cargo built beside
#                                          it, as a user that is not root
#   on-rdma.sh --guest COMMAND [ARG...]    otherwise in a guest with the kernel's soft-RoCE
set -euo pipefail
scripts=$(dirname "$0")

if [ "$1" = --guest ]; then
  shift
  otherwise=("$scripts/guest.sh")
else
  built=$(dirname "$1")
  otherwise=("$scripts/isolated.sh" "$scripts/unprivileged.sh" "$built/../tensorlane" soft-roce)
  otherwise+=(--library "$built/libtensorlane_soft_verbs.so" --)
fi
for device in /sys/class/infiniband/*; do
  # iWARP devices are of the type RNIC, and EFA of none.
  if grep -qs ': CA$' "$device/node_type" && grep -qs ACTIVE "$device"/ports/*/state; then
    exec "$@"
  fi
done
exec "${otherwise[@]}" "$@"
