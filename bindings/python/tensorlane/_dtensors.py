"""Where the local part of one of PyTorch's DTensors lies in the whole tensor."""

import functools
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import Shard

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
    """Along each axis, the indexes of the rank at `coordinate`, unless they have gaps."""
    cuts = [it for it in zip(placements, mesh, coordinate, strict=True) if not it[0].is_replicate()]
    ranges = []
    for axis, length in enumerate(shape):
        indexes = _cut(axis, length, [it for it in cuts if it[0].dim == axis])
        if indexes is None:
            return None
        ranges.append(indexes or range(0))
    return ranges


def _cut(axis: int, length: int, cuts: list[tuple[Any, int, int]]) -> range | None:
    """Each cut is a placement, its number of shards, and which of those is kept."""
    if all(type(it[0]) is Shard for it in cuts):
        kept = range(length)
        for _, count, place in cuts:
            # As `torch.chunk` does.
            size = -(-len(kept) // count)
            kept = kept[place * size : (place + 1) * size]
        return kept
    # Other placements cut the indexes themselves, as where FSDP and tensor parallelism share an axis.
    indexes = torch.arange(length, device="cpu").reshape([1] * axis + [length])
    for placement, count, place in cuts:
        indexes = placement._split_tensor(indexes, count, with_padding=False)[0][place]
    indexes = indexes.reshape(-1)
    start = int(indexes[0]) if len(indexes) else 0
    return None if bool((indexes.diff() != 1).any()) else range(start, start + len(indexes))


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
