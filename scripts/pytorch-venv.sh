#!/usr/bin/env bash
# Makes FOLDER an empty Python environment that also sees the packages of another, which is in target.
#
#   pytorch-venv.sh FOLDER [pytorch|pytorch-oldest|pytorch-newest]
set -euo pipefail
python=$(cd "$(dirname "$0")/.." && pwd)/target/${2:-pytorch}/bin/python
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

# --system-site-packages would skip them if that were itself a virtual environment.
"$python" -m venv --clear --without-pip "$1"
"$python" -c "$packages" >"$("$1/bin/python" -c "$packages")/pytorch.pth"
