"""Getting PyTorch's tensors into the forms that the core takes, and results back into them."""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

from .._errors import InvalidArgumentError

Tensors = list[Tensor]
# The start and the end of each of some tensors' addresses, in order.
Extents = list[tuple[int, int]]

_NAMES = """
    bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64
    complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
"""
_CORE_DTYPES = frozenset(getattr(torch, name) for name in _NAMES.split())
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory holds its elements' negations or conjugates."""
    return bool(tensor.is_neg() or tensor.is_conj())


def readable(tensor: Tensor) -> Tensor:
    """The tensor as the core can take it. That is a copy only if it is lazy or expanded."""
    if is_lazy(tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if 0 in tensor.stride():
        tensor = tensor.detach().contiguous()
    if tensor.dtype in _CORE_DTYPES:
        return tensor
    return tensor.detach().view(_BITS[tensor.element_size()])


def flat(tensor: Tensor) -> Tensor:
    """As with Gloo, two tensors match if they have as many elements."""
    tensor = readable(tensor)
    return tensor if tensor.dim() == 1 else tensor.detach().reshape(-1)


def joined(tensors: Tensors) -> Tensor:
    """The elements of tensors of one dtype, as a vector."""
    return torch.cat([flat(it).detach() for it in tensors])


def copy(into: Tensor, source: Tensor) -> None:
    """`source` has the dtype that `readable` gives."""
    if into.dtype not in _CORE_DTYPES:
        source = source.view(into.dtype)
    if into.dtype != source.dtype or into.numel() != source.numel():
        raise InvalidArgumentError(
            f"it is {describe(source)}, but the destination is {describe(into)}"
        )
    # That mode is the calling thread's, and this may be another.
    with torch.inference_mode(into.is_inference()):
        into = into.detach()
        source = source.detach().reshape(into.shape)
        if 0 in into.stride():
            into, source = _without_repeats(into, source)
        into.copy_(source)


def _without_repeats(expanded: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Both, cut down to the elements that the first has memory for."""
    once = tuple(slice(None if step else 1) for step in expanded.stride())
    kept = source[once]
    if not ((source == kept) | (source.isnan() & kept.isnan())).all():
        raise InvalidArgumentError(
            f"the destination is an expanded view of {describe(kept)}, and cannot hold the result"
        )
    return expanded[once], kept


def deal(outputs: Tensors, source: Tensor) -> None:
    """The inverse of `joined`."""
    parts = source.reshape(-1).split([it.numel() for it in outputs])
    for output, part in zip(outputs, parts, strict=True):
        copy(output, part)


def describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def extents_of(tensors: Iterable[Tensor]) -> Extents:
    return sorted(_extent(it) for it in tensors if it.numel())


def _extent(tensor: Tensor) -> tuple[int, int]:
    if tensor.layout is not torch.strided:
        # A call may give it other memory, so it stands for itself.
        return id(tensor), id(tensor) + 1
    last = sum(
        (count - 1) * step for count, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def overlap_each_other(tensors: Tensors) -> bool:
    return any(later[0] < earlier[1] for earlier, later in pairwise(extents_of(tensors)))


def overlap(ours: Extents, theirs: Extents) -> bool:
    i = 0
    j = 0
    while i < len(ours) and j < len(theirs):
        if ours[i][1] <= theirs[j][0]:
            i += 1
        elif theirs[j][1] <= ours[i][0]:
            j += 1
        else:
            return True
    return False
