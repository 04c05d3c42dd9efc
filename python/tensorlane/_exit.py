"""Closing the process's worlds at its exit."""

import atexit
import os
import sys

from . import _native
from ._errors import Error

# How long the close at exit serves what was sent, if not for the peer timeout.
patience: float | None = None
# With the process that joined each.
_worlds: list[tuple[_native.World, int]] = []


def close_at_exit(world: _native.World) -> None:
    _worlds[:] = [it for it in _worlds if not it[0].closed]
    _worlds.append((world, os.getpid()))


@atexit.register
def close_worlds() -> None:
    for world, joiner in _worlds:
        _close(world, joiner)


def _close(world: _native.World, joiner: int) -> None:
    if world.closed or joiner != os.getpid():
        return
    # A program that has failed must not keep its launcher waiting.
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    try:
        world.close(timeout=0 if has_failed else patience)
    except Error as error:
        if not has_failed:
            print(f"tensorlane: warning: rank {world.rank}: {error}", file=sys.stderr)
