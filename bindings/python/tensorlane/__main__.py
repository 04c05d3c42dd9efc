"""The `tensorlane` command."""

import signal
import sys

from ._native import command


def main() -> int:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # -P keeps a folder named tensorlane in the working directory from being taken for us.
    return command([sys.executable, "-P", "-m", "tensorlane"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
