"""A tensor transport for Ray. Importing this module registers it as "tensorlane".

    import tensorlane.ray

    @ray.remote
    class Trainer:
        @ray.method(tensor_transport="tensorlane")
        def weights(self):
            return self.model.state_dict()

Each process that gives tensors has a job of its own, in which it publishes them. Ray carries the
ticket to that job, and a process that needs the tensors attaches and reads them.
"""

import contextlib
import itertools
import threading
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)

from ._errors import Error, InvalidArgumentError, UnavailableError, UnimplementedError
from ._job import attach, join
from ._native import World

NAME = "tensorlane"


@dataclass
class Metadata(TensorTransportMetadata):  # type: ignore[misc]
    """Where an object's tensors are published."""

    ticket: str = ""
    name: str = ""


class Transport(TensorTransportManager):  # type: ignore[misc]
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._own_ticket = ""
        # By ticket: this process's own job, and those that it has attached to.
        self._worlds: dict[str, World] = {}
        # A task that Ray runs again gives another object with the same id.
        self._numbers = itertools.count()

    def tensor_transport_backend(self) -> str:
        return NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        """There is nothing to do: a read ends by itself when its source has gone."""

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Metadata:
        devices = {tensor.device.type for tensor in rdt_object}
        if len(devices) > 1:
            raise InvalidArgumentError("Ray needs an object's tensors to be on one kind of device")
        metadata = Metadata(
            tensor_meta=[(tensor.shape, tensor.dtype) for tensor in rdt_object],
            tensor_device=next(iter(devices), None),
            ticket=self._ticket(),
            name=f"{obj_id} {next(self._numbers)}",
        )
        tensors = {str(index): tensor.detach() for index, tensor in enumerate(rdt_object)}
        self._worlds[metadata.ticket].publish(metadata.name, tensors, version=0)
        return metadata

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        metadata = tensor_transport_metadata
        with self._world(metadata.ticket).open(0, metadata.name) as held:
            if target_buffers:
                held.fetch_all(out={str(at): it.detach() for at, it in enumerate(target_buffers)})
                return target_buffers
            return [it.torch() for it in held.fetch_all(device=metadata.tensor_device).values()]

    def send_multiple_tensors(
        self,
        tensors: list[Any],
        tensor_transport_metadata: Metadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise UnimplementedError("the transport is one-sided, and has no send")

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: Metadata, tensors: list[Any]
    ) -> None:
        if tensor_transport_meta.ticket == self._own_ticket:
            self._worlds[self._own_ticket].withdraw(tensor_transport_meta.name)

    def _ticket(self) -> str:
        """That of this process's own job, which is apart from any that the actor joins."""
        with self._lock:
            if not self._own_ticket:
                world = join(rank=0, size=1, all_gather=lambda ours: [ours])
                self._own_ticket = world.invite(address=ray.util.get_node_ip_address())
                self._worlds[self._own_ticket] = world
            return self._own_ticket

    def _world(self, ticket: str) -> World:
        if world := self._worlds.get(ticket):
            return world
        with self._lock:
            ended = [self._worlds.pop(key) for key, it in [*self._worlds.items()] if _has_ended(it)]
        for dead in ended:
            _close(dead)
        # A source that is stopped must not hold up reads from the others.
        attached = attach(ticket)
        with self._lock:
            world = self._worlds.setdefault(ticket, attached)
        if world is not attached:
            _close(attached)
        return world


def _close(world: World) -> None:
    with contextlib.suppress(Error):
        world.close(timeout=0)


def _has_ended(world: World) -> bool:
    """Whether the job's one rank is known to have gone."""
    try:
        world.probe(0, "")
    except UnavailableError:
        return True
    return False


register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)
