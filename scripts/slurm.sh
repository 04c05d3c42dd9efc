#!/usr/bin/env bash
# Runs a command beside a one-node Slurm of its own, which ends with it. Run it under isolated.sh.
#
#   slurm.sh COMMAND [ARG...]
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
[ -n "${ISOLATED_NETWORK:-}" ] || {
  echo "slurm.sh: run this under scripts/isolated.sh" >&2
  exit 125
}

work=$(mktemp -d)
daemons=()
# The last to start ends first. A step that is still being cleaned up needs the controller and munged,
# and slurmd waits for it.
finish() {
  for daemon in "${daemons[@]}"; do
    kill "$daemon" 2>/dev/null || true
    wait "$daemon" || true
  done
  rm -rf "$work"
}
trap finish EXIT
# Starts a daemon that ends with this script, even if that is killed.
start() {
  setpriv --pdeathsig TERM "$@" >>"$work/log" 2>&1 </dev/null &
  daemons=($! "${daemons[@]}")
}

# Slurm's resolver ignores IPv4 unless the host has an address other than 127.0.0.1.
ip address replace 127.0.0.2/8 dev lo
chmod 755 "$work"
mkdir "$work"/{state,spool}
(umask 077 && head -c 128 /dev/urandom >"$work/key")
export SLURM_CONF=$work/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
AuthInfo=socket=$work/munge
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=node Default=YES
CONF
printf 'CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n' >"$work/cgroup.conf"

start munged --foreground --force --socket "$work/munge" --key-file "$work/key" \
  --pid-file "$work/munged.pid" --seed-file "$work/seed"
# until_ready COMMAND...: waits up to a minute for it to succeed.
until_ready() {
  for _ in $(seq 600); do
    "$@" && return
    sleep 0.1
  done
  cat "$work/log" >&2
  echo "slurm.sh: Slurm did not start" >&2
  exit 125
}
is_idle() {
  [ "$(timeout 2 sinfo --noheader --format %t 2>/dev/null)" = idle ]
}
until_ready test -S "$work/munge"
start slurmctld -D -c
start slurmd -D -N node
until_ready is_idle
"$@"
