"""The process's worlds, and joining them.

Joining gives at most two: the program's own, and that of PyTorch's default process group. They are
one and the same unless that group has other ranks.
"""

import os
from typing import Any

from . import _exit, _native
from ._errors import FailedPreconditionError, UnavailableError

# What `join` gives.
_own: _native.World | None = None
# How many default groups have used that world after it was joined.
_reuses = 0
_torchs: _native.World | None = None
_joiner = 0


def _if_open(world: _native.World | None) -> _native.World | None:
    if world is None or world.closed:
        return None
    if _joiner != os.getpid():
        raise FailedPreconditionError("a forked child cannot use its parent's job")
    return world


def join() -> _native.World:
    """Joins the job that this process was started in, and waits until every rank has.

    That may be by `tensorlane launch`, torchrun, mpirun, mpiexec, prterun or srun, or by a script that
    sets RANK, WORLD_SIZE and MASTER_ADDR. Outside any, this is rank 0 of a world of one. Later calls
    give the same world, until it is closed.
    """
    return _if_open(_own) or _adopt(_if_open(_torchs) or _keep(_native.join()))


def join_launchers(timeout: float | None) -> _native.World:
    """As `join`, on behalf of `init_process_group`."""
    return _if_open(_own) or _adopt(_keep(_native.join_for_torch(timeout)))


def join_through(
    store: Any, address: tuple[str, int] | None, rank: int, size: int, timeout: float | None
) -> _native.World:
    """The world of the ranks that share one of PyTorch's stores, which is at `address`."""
    global _own, _torchs
    own = _if_open(_own)
    world = _keep(_native.join_for_torch(timeout, (store, address, rank, size)))
    # No rank can tell by itself whether the others have joined the same world as it has.
    try:
        is_needless = _native.mirrors(world, own, timeout)
    except BaseException:
        world.close(timeout=0)
        raise
    if own and is_needless:
        world.close(timeout=timeout)
        return reuse(own)
    if own and own is _torchs and (own.rank, own.size) == (rank, size) and not _is_whole(own):
        # It was the last default group's, and ranks that never asked for it have closed it.
        _own = None
    _torchs = world
    return world


def reuse(own: _native.World) -> _native.World:
    """Gives the program's own world to a new default group."""
    global _torchs, _reuses
    _torchs = own
    _reuses += 1
    return own


def for_groups() -> _native.World | None:
    """The world in which `new_group` makes its groups."""
    return _if_open(_torchs) or _if_open(_own)


def is_programs(world: _native.World) -> bool:
    """Whether it is for the program to close `world`, and not for a process group."""
    return world is _own


def generation(world: _native.World) -> int:
    """What tells the groups of one default group from those of an earlier one in the same world."""
    return _reuses if world is _own else 0


def _is_whole(world: _native.World) -> bool:
    try:
        return len(world.alive()) == world.size
    except UnavailableError:
        return False


def _adopt(world: _native.World) -> _native.World:
    global _own, _reuses
    _own = world
    _reuses = 0
    return world


def _keep(world: _native.World) -> _native.World:
    global _joiner
    _joiner = os.getpid()
    _exit.close_at_exit(world)
    return world
