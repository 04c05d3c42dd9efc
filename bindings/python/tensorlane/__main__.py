"""The `tensorlane` command."""

import os
import signal
import sys
from typing import NoReturn

from ._native import command

FOLDER = os.path.dirname(os.path.abspath(__file__))


def main() -> int:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a folder named tensorlane in the working directory from being taken for us.
    return command([sys.executable, "-P", "-m", "tensorlane"], FOLDER, sys.argv[1:])


def guest() -> NoReturn:
    """The `tensorlane-guest` command, which runs a program over the kernel's soft-RoCE."""
    # Python ignores this signal, and the script's pipes would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp("bash", ["bash", os.path.join(FOLDER, "guest.sh"), *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
