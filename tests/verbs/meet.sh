#!/usr/bin/env bash
# Lets a client on one host wait until the server on another listens, with no files to share.
#
#   meet.sh tell PORT        waits until a server listens at PORT, and tells one who asks
#   meet.sh hear PORT HOST   waits until HOST has told
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
port=$2 beside=$(($2 + 1000)) patience=40

is_listening() {
  [ -n "$(ss -Hltn sport "$port")" ] ||
    [[ $(ss -Hxa) == *"tensorlane-soft-roce/$port/"* ]] ||
    [[ $(rdma resource show cm_id 2>/dev/null) =~ LISTEN[^$'\n']*:$port ]]
}

# Fails once the other end must have.
pause() {
  sleep 0.1
  [ $SECONDS -lt $patience ]
}

if [ "$1" = tell ]; then
  until is_listening; do pause; done
  timeout $patience busybox nc -l -p "$beside" </dev/null
else
  until (: <>"/dev/tcp/$3/$beside") 2>/dev/null; do pause; done
fi
