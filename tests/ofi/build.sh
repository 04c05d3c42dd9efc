#!/usr/bin/env bash
# Builds the stand-in of check.h in a folder, as libfabric.so.1, with the program of misuse.c beside it.
# It needs the headers and the libfabric 2 that `scripts/setup.sh libfabric` installs.
set -euo pipefail
sources=$(realpath "$(dirname "$0")")
real=$(realpath "$sources/../../target/libfabric")
mkdir -p "${1:?usage: build.sh FOLDER}"
cd "$1"

compile=(cc -O1 -g -Wall -Werror -Wno-deprecated-declarations)
"${compile[@]}" -shared -fPIC -fvisibility=hidden "-DREAL_LIBRARY=\"$real/lib/libfabric.so.1\"" \
  -Wl,-soname,libfabric.so.1 "$sources/domains.c" "$sources/transfers.c" -o libfabric.so.1
"${compile[@]}" "$sources/misuse.c" libfabric.so.1 "-Wl,-rpath,$PWD" -o misuse
