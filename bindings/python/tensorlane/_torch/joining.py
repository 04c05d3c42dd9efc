"""Finding the world that a group's ranks share."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlparse

from .. import _job, _native
from .._errors import DeadlineExceededError
from .timeouts import seconds

_STORE = "torch store"
# By the address of each store that `_under_launcher` has made, the world whose ranks share it.
_launched: dict[tuple[str, int] | None, _native.World] = {}
# The store of an attempt that timed out, by its world and the restarts in that. Other ranks have been
# sent its port.
_unfinished: dict[tuple[_native.World, int], Any] = {}


class SharedWorld:
    """A world, and the groups that use it."""

    def __init__(self, world: _native.World, is_ours: bool) -> None:
        self.world = world
        self._is_ours = is_ours
        # Names start again with each default group, and a poisoned one stays so.
        self._prefix = f"torch {_job.generation(world)}."
        self._uses: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._groups = 0

    def add_group(self, name: str, ranks: list[int]) -> "Membership":
        """PyTorch may give a name again, as it does to each split with the same ranks."""
        earlier = self._uses[name, tuple(ranks)]
        self._uses[name, tuple(ranks)] += 1
        self._groups += 1
        return Membership(self, self._prefix + name + (f"#{earlier}" if earlier else ""), ranks)

    def remove_group(self, group: "Membership", timeout: float | None, has_failed: bool) -> None:
        """The last group closes the world, or the default group does, unless it is the program's."""
        global _default
        self._groups -= 1
        if group is _default:
            _default = None
        elif self._groups:
            return
        if not self._is_ours or _job.is_programs(self.world) or self.world.closed:
            return
        # A send does not wait for its receiver, so this does, for as long as that would have.
        try:
            self.world._serve(0 if has_failed else timeout)
        except DeadlineExceededError:
            has_failed = True
        if has_failed:
            self.world._close_unattended()
        else:
            self.world.close()


class Membership(NamedTuple):
    """A group's name in its world, and its members' ranks there."""

    shared: SharedWorld
    name: str
    ranks: list[int]


# The default group, if it has this backend.
_default: Membership | None = None


def join(options: Any) -> Membership:
    """For the group that PyTorch is making with these `_DistributedBackendOptions`."""
    global _default
    import torch.distributed as dist

    name = options.group_id
    rank = options.group_rank
    size = options.group_size
    timeout = seconds(options.timeout, None)
    if options.global_ranks_in_group:
        if _default and _default.shared.world.rank == dist.get_rank():
            return _default.shared.add_group(name, list(options.global_ranks_in_group))
        return join_apart(options.store, name, rank, size, timeout)
    address = _address(options.store)
    if (world := _launched.pop(address, None)) and not world.closed:
        shared = SharedWorld(_job.reuse(world), is_ours=False)
    else:
        with _attempt():
            world = _job.join_through(options.store, address, rank, size, timeout)
        shared = SharedWorld(world, is_ours=not _job.is_programs(world))
    _default = shared.add_group(name, list(range(size)))
    return _default


def join_apart(store: Any, name: str, rank: int, size: int, timeout: float | None) -> Membership:
    """For a group whose members share no world yet."""
    world = _job.join_apart(store, _address(store), rank, size, timeout)
    return SharedWorld(world, is_ours=True).add_group(name, list(range(size)))


def meet_under_any_launcher() -> None:
    """Has `env://` work where PyTorch's variables are not set."""
    # PyTorch lets a scheme be registered only once, and has registered this one.
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    theirs = handlers["env"]

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        if _only_we_can_meet(url):
            with _attempt():
                return iter([_under_launcher(**options)])
        meets: Iterator[tuple[Any, int, int]] = theirs(url, **options)
        return meets

    handlers["env"] = rendezvous


@contextmanager
def _attempt() -> Iterator[None]:
    """PyTorch counts a group that fails too, so a rank that tries again would misnumber the rest."""
    try:
        yield
    except BaseException:
        from torch.distributed import distributed_c10d

        if not distributed_c10d.is_initialized():
            distributed_c10d._world.group_count = 0
        raise


def _address(store: Any) -> tuple[str, int] | None:
    """Where a `TCPStore` is, under any prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return (store.host, store.port) if hasattr(store, "host") and hasattr(store, "port") else None


def _only_we_can_meet(url: str) -> bool:
    """Whether PyTorch would lack its variables, or go by those of a launcher around the rank's own."""
    is_launched, inherits_rank = _native.launcher()
    has_rank = ("RANK" in os.environ and not inherits_rank) or "rank=" in urlparse(url).query
    return is_launched and not (has_rank and "MASTER_ADDR" in os.environ)


def _under_launcher(timeout: timedelta | None = None, **_: Any) -> tuple[Any, int, int]:
    """Joins the launcher's job, and makes PyTorch's store on rank 0."""
    from torch.distributed import TCPStore, default_pg_timeout

    limit = (timeout or default_pg_timeout).total_seconds()
    end = time.monotonic() + limit

    def left() -> float:
        return max(0.0, end - time.monotonic())

    world = _job.join_launchers(limit)
    host = _native.root_ip(world)
    options: dict[str, Any] = {"timeout": timedelta(seconds=limit)}
    restarts = _native.total_restarts(world)
    name = f"{_STORE} {restarts}"
    if (world, restarts) in _unfinished:
        store = _unfinished[world, restarts]
        store.set_timeout(options["timeout"])
    elif world.rank == 0:
        # By itself the store would listen on every interface, and on any port.
        listener, port = _native.listen(world)
        options |= {"is_master": True, "master_listen_fd": listener, "wait_for_workers": False}
        store = TCPStore(host, port, world.size, **options)
        for rank in range(1, world.size):
            world.send(rank, name, str(port).encode(), timeout=left())
    else:
        port = int(bytes(world.recv(0, name, timeout=left())))
        store = TCPStore(host, port, world.size, **options)
    _unfinished[world, restarts] = store
    world.barrier(timeout=left())
    del _unfinished[world, restarts]
    _launched[_address(store)] = world
    return store, world.rank, world.size
