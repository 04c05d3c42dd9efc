"""The backend of `torch.distributed`."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

from .. import _job, _native
from .._errors import InvalidArgumentError

NAME = "tensorlane"
_STORE = "torch store"
# By the address of each store that `_under_launcher` has made, the world whose ranks share it.
_launched: dict[tuple[str, int] | None, _native.World] = {}
# The store of an attempt that timed out, by its world and the restarts in that. Other ranks have been
# sent its port.
_unfinished: dict[tuple[_native.World, int], Any] = {}


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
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


def _create(options: Any, _: Any) -> Any:
    import torch.distributed as dist

    from .group import ProcessGroup
    from .work import seconds

    if options.global_ranks_in_group:
        world = _job.for_groups()
        if not world or world.rank != dist.get_rank():
            raise InvalidArgumentError(
                f'a group needs init_process_group("{NAME}"), or tensorlane.join() on all ranks, '
                "with the ranks that PyTorch has"
            )
        return ProcessGroup(options, world, owns_world=False)
    address = _address(options.store)
    if (world := _launched.pop(address, None)) and not world.closed:
        return ProcessGroup(options, _job.reuse(world), owns_world=False)
    timeout = seconds(options.timeout, None)
    rank = options.group_rank
    with _attempt():
        world = _job.join_through(options.store, address, rank, options.group_size, timeout)
    return ProcessGroup(options, world, owns_world=not _job.is_programs(world))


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
