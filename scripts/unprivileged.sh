#!/usr/bin/env bash
# Runs a command as the user nobody if this is root, and otherwise as it is.
set -euo pipefail

# Root of a user namespace is an ordinary user outside it, and cannot become another.
if [ "$(id -u)" != 0 ] || ! grep -q ' 4294967295$' /proc/self/uid_map; then
  exec "$@"
fi
nobody=(setpriv --reuid 65534 --regid 65534 --clear-groups)
# The checkout may be in root's home. Leave to read it gives no power over devices or networks.
if ! "${nobody[@]}" test -r "$(realpath "$0")"; then
  nobody+=(--inh-caps +dac_read_search --ambient-caps +dac_read_search)
fi
exec "${nobody[@]}" "$@"
