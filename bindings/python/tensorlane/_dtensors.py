"""Where the local part of one of PyTorch's DTensors lies in the whole tensor."""

import functools
from typing import Any, NamedTuple

import torch

from . import _native
from ._errors import InvalidArgumentError


class Local(NamedTuple):
    tensor: torch.Tensor
    # The index of its first element in the whole.
    offset: tuple[int, ...]


@functools.lru_cache(1024)
def _ranges(
    shape: tuple[int, ...], placements: Any, mesh: tuple[int, ...], coordinate: tuple[int, ...]
) -> list[range] | None:
    """Along each axis, the indexes of the rank at `coordinate`, unless they have gaps.

    The placements themselves cut the indexes, as they cut a tensor. That holds for uneven and
    empty shards, and for the order in which FSDP and tensor parallelism share an axis.
    """
    ranges = []
    for axis, length in enumerate(shape):
        indexes = torch.arange(length, device="cpu").reshape([1] * axis + [length])
        for placement, count, place in zip(placements, mesh, coordinate, strict=True):
            if not placement.is_replicate() and placement.dim == axis:
                indexes = placement._split_tensor(indexes, count, with_padding=False)[0][place]
        indexes = indexes.reshape(-1)
        if bool((indexes.diff() != 1).any()):
            return None
        start = int(indexes[0]) if len(indexes) else 0
        ranges.append(range(start, start + len(indexes)))
    return ranges


def local_shard(name: str, dtensor: Any) -> Local | None:
    """None on a rank that is not in the tensor's mesh."""
    mesh = dtensor.device_mesh
    coordinate = mesh.get_coordinate()
    placements = tuple(dtensor.placements)
    if coordinate is None:
        return None
    ranges = None
    if all(it.is_replicate() or hasattr(it, "_split_tensor") for it in placements):
        ranges = _ranges(tuple(dtensor.shape), placements, tuple(mesh.shape), tuple(coordinate))
    if ranges is None:
        raise InvalidArgumentError(
            f"{name!r} has the placements {placements}, so a rank's part is not one block of it; "
            "redistribute it to Shard or Replicate first"
        )
    with torch.no_grad():
        tensor = dtensor.to_local()
    # It may be the result of a collective that is still running.
    tensor = (tensor.wait() if hasattr(tensor, "wait") else tensor).detach()
    shape = tuple(len(it) for it in ranges)
    if tensor.numel() == 0 and 0 in shape:
        tensor = tensor.reshape(shape)
    if tensor.shape != shape:
        raise InvalidArgumentError(
            f"the local part of {name!r} has the shape {tuple(tensor.shape)}, but its placements "
            f"{placements} give it {shape}"
        )
    return Local(tensor, tuple(it.start for it in ranges))


def destination(
    held: _native.PublishedSet, name: str, dtensor: Any, part: _native.Part | None
) -> tuple[_native.Part, torch.Tensor] | None:
    """What this rank is to read of the tensor `name`, and where to."""
    if part is not None:
        raise InvalidArgumentError(f"{name!r} is a DTensor, which says itself what part it needs")
    published = held._shape(name)
    if published != list(dtensor.shape):
        raise InvalidArgumentError(
            f"{name!r} has the shape {published}, but the destination has {list(dtensor.shape)}"
        )
    local = local_shard(name, dtensor)
    return local and (_native.Part.at(local.offset, local.tensor.shape), local.tensor)
