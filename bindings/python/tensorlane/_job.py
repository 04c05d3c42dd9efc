"""The process's worlds, and joining them.

Joining a launcher's job gives at most two: the program's own, and that of PyTorch's default process
group. They are one and the same unless that group has other ranks. Each join through a collective
of the program's gives another, and so do attaching and a group under another backend's default group.
"""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from . import _exit, _native
from ._errors import FailedPreconditionError, InvalidArgumentError, UnavailableError

# What `join` gives.
_own: _native.World | None = None
# The restarts in that world, and how many default groups have used it since the last of them. A
# replacement can count the same.
_reuses = (0, 0)
_torchs: _native.World | None = None
_joiner = 0


def _if_open(world: _native.World | None) -> _native.World | None:
    if world is None or world.closed:
        return None
    if _joiner != os.getpid():
        raise FailedPreconditionError("a forked child cannot use its parent's job")
    return world


def join(
    comm: Any = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    all_gather: Callable[[bytes], Sequence[bytes]] | None = None,
    broadcast: Callable[[bytes], bytes] | None = None,
) -> _native.World:
    """Joins the job that this process was started in, and waits until every rank has.

    That may be by `tensorlane launch`, torchrun, mpirun, mpiexec, prterun or srun, or by a script that
    sets RANK, WORLD_SIZE and MASTER_ADDR. Outside any, this is rank 0 of a world of one. Later calls
    give the same world, until it is closed.

    With `comm`, an mpi4py communicator, each call makes a new world of its ranks, which must all call.
    So does one with `rank`, `size` and a collective of the program's own: `all_gather(ours)` gives every
    rank's bytes in order, and `broadcast(ours)` gives rank 0's.
    """
    given = [it is not None for it in (comm, rank, size, all_gather, broadcast)]
    if not any(given):
        return _if_open(_own) or _adopt(_if_open(_torchs) or _keep(_native.join()))
    collective = all_gather or broadcast
    if comm is not None and sum(given) == 1:
        _check_communicator(comm)
        world = _native.join_through(comm.Get_rank(), comm.Get_size(), comm.allgather, True)
    elif rank is not None and size is not None and collective and sum(given) == 3:
        world = _native.join_through(rank, size, collective, all_gather is not None)
    else:
        raise InvalidArgumentError(
            "give either comm, or rank, size and one of all_gather and broadcast"
        )
    _exit.close_at_exit(world)
    return world


def attach(ticket: str, *, timeout: float | None = None) -> _native.World:
    """Attaches to the running job whose `invite` gave `ticket`. The job's ranks make no call for that.

    This process gets a rank that no other has had, at or past the job's size. Each call gives another
    world, which has nothing to do with any job of this process's own.
    """
    world = _native.attach(ticket, timeout)
    _exit.close_at_exit(world)
    return world


def _check_communicator(comm: Any) -> None:
    if not all(hasattr(comm, name) for name in ("Get_rank", "Get_size", "allgather")):
        raise TypeError(f"comm must be an mpi4py communicator, not {type(comm).__name__}")
    # MPI would abort the process for these.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and isinstance(comm, mpi.Comm):
        if not mpi.Is_initialized() or mpi.Is_finalized():
            raise FailedPreconditionError(
                "comm cannot be used before MPI_Init or after MPI_Finalize"
            )
        if comm == mpi.COMM_NULL:
            raise InvalidArgumentError(
                "comm is COMM_NULL; only its members can join a communicator"
            )
        if comm.Is_inter():
            raise InvalidArgumentError("comm is an intercommunicator; Merge() it first")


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
    restarts = _native.total_restarts(own)
    _reuses = (restarts, _reuses[1] + 1 if _reuses[0] == restarts else 1)
    return own


def join_apart(
    store: Any, address: tuple[str, int] | None, rank: int, size: int, timeout: float | None
) -> _native.World:
    """The same for a group of a job whose default group has another backend. No other shares its world."""
    world = _native.join_for_torch(timeout, (store, address, rank, size))
    _exit.close_at_exit(world)
    return world


def is_programs(world: _native.World) -> bool:
    """Whether it is for the program to close `world`, and not for a process group."""
    return world is _own


def generation(world: _native.World) -> str:
    """What tells the groups of one default group from those of an earlier one in the same world."""
    restarts, reuses = _reuses if world is _own else (0, 0)
    return f"{reuses}r{restarts}" if restarts else str(reuses)


def _is_whole(world: _native.World) -> bool:
    try:
        return len(world.alive()) == world.size
    except UnavailableError:
        return False


def _adopt(world: _native.World) -> _native.World:
    global _own, _reuses
    _own = world
    _reuses = (0, 0)
    return world


def _keep(world: _native.World) -> _native.World:
    global _joiner
    _joiner = os.getpid()
    _exit.close_at_exit(world)
    return world
