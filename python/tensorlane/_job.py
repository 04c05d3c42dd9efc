"""The process's one world, and joining it."""

import itertools
import os
from typing import Any

from . import _exit, _native
from ._errors import FailedPreconditionError

_world: _native.World | None = None
_joiner = 0
_meetings = itertools.count()


def current() -> _native.World | None:
    if _world is None or _world.closed:
        return None
    if _joiner != os.getpid():
        raise FailedPreconditionError("a forked child cannot use its parent's job")
    return _world


def join() -> _native.World:
    """Joins the job that this process was started in, and waits until every rank has.

    That may be by `tensorlane launch`, torchrun, mpirun, mpiexec or srun. Outside any, this is rank 0
    of a world of one. Later calls give the same world, until it is closed.
    """
    if world := current():
        return world
    if "TORCHELASTIC_RUN_ID" in os.environ and "TENSORLANE_RANK" not in os.environ:
        from torch.distributed import rendezvous

        return join_through(*next(rendezvous("env://")))
    return _keep(_native.join())


def join_through(store: Any, rank: int, size: int) -> _native.World:
    """Joins with the ranks that share one of PyTorch's stores."""
    # The store may outlast the job: torchrun's own does, over restarts.
    key = f"tensorlane/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_meetings)}"

    def relay(text: str | None) -> str:
        if text is None:
            return bytes(store.get(key)).decode()
        store.set(key, text)
        return text

    on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    return _keep(_native.join((rank, size, on_one_host, relay)))


def _keep(world: _native.World) -> _native.World:
    global _world, _joiner
    _world, _joiner = world, os.getpid()
    _exit.close_at_exit(world)
    return world
