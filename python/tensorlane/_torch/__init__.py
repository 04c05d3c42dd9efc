"""The backend of `torch.distributed`."""

import os
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlparse

from .. import _job, _native
from .._errors import InvalidArgumentError

NAME = "tensorlane"
_STORE = "torch store"


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    # PyTorch lets a scheme be registered only once, and has registered this one.
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    theirs = handlers["env"]

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        meets: Iterator[tuple[Any, int, int]]
        meets = _under_launcher(**options) if _only_we_can_meet(url) else theirs(url, **options)
        return meets

    handlers["env"] = rendezvous


def _create(options: Any, _: Any) -> Any:
    from .group import ProcessGroup

    world = _job.current()
    is_default = not options.global_ranks_in_group
    rank = options.group_rank
    size = options.group_size
    if world and (not is_default or (world.rank, world.size) == (rank, size)):
        return ProcessGroup(options, world, owns_world=False)
    if not is_default:
        raise InvalidArgumentError(
            f'a group needs init_process_group("{NAME}"), or tensorlane.join() on all ranks'
        )
    if world:
        world.close()
    return ProcessGroup(options, _job.join_through(options.store, rank, size), owns_world=True)


def _only_we_can_meet(url: str) -> bool:
    """Whether PyTorch would fail for want of variables, under a launcher that we know."""
    has_rank = "RANK" in os.environ or "rank=" in urlparse(url).query
    return not (has_rank and "MASTER_ADDR" in os.environ) and _native.is_launched()


def _under_launcher(**options: Any) -> Iterator[tuple[Any, int, int]]:
    """Joins the launcher's job, and makes PyTorch's store on rank 0."""
    import socket

    from torch.distributed import TCPStore

    world = _job.join()
    if world.rank == 0:
        host = world._address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # By itself the store would listen on every interface.
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        options |= {"master_listen_fd": listener.detach(), "wait_for_workers": False}
        store = TCPStore(host, port, world.size, is_master=True, **options)
        for rank in range(1, world.size):
            world.send(rank, _STORE, f"{host} {port}".encode())
    else:
        host, text = bytes(world.recv(0, _STORE)).decode().split()
        store = TCPStore(host, int(text), world.size, **options)
    world.barrier()
    yield store, world.rank, world.size
