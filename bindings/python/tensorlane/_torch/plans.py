"""Each of PyTorch's collectives, as steps that are collectives of the core's.

No step depends on another's result, so an asynchronous call starts them all at once.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .._errors import InvalidArgumentError
from .tensors import (
    Tensors,
    copy,
    deal,
    extents_of,
    flat,
    joined,
    overlap,
    overlap_each_other,
    readable,
)

Then = Callable[[Any], object] | None

_COMBINE = {
    "sum": torch.add,
    "mean": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Step(Protocol):
    """Makes or starts the `Group`'s call with this name. `then` gets its result, after earlier steps' have."""

    def __call__(self, call: str, *arguments: Any, then: Then = None, **options: Any) -> None: ...


def barrier(step: Step) -> None:
    step("barrier")


def in_place(step: Step, call: str, tensor: Tensor, *arguments: Any) -> None:
    """An all-reduce, a reduce or a broadcast."""
    array = readable(tensor)
    step(call, array, *arguments, then=_copy_back(tensor, array))


def _copy_back(tensor: Tensor, array: Tensor) -> Then:
    """What puts the array's elements in the tensor, unless the array is the tensor's memory."""
    if array is tensor or array.data_ptr() == tensor.data_ptr():
        return None
    return lambda _: copy(tensor, array)


def _apart(tensors: Tensors) -> Tensors:
    """Their arrays, which are copies if one step might otherwise write what another is passing on."""
    arrays = [it if it.is_sparse else readable(it) for it in tensors]
    if len(arrays) > 1 and overlap_each_other(arrays):
        return [it.detach().clone() for it in arrays]
    return arrays


def all_reduce(step: Step, tensors: Tensors, ops: list[str]) -> None:
    """Of each tensor by itself."""
    for tensor, array, op in zip(tensors, _apart(tensors), ops, strict=True):
        if tensor.is_sparse:
            _sum_sparse(step, [tensor])
        else:
            step("all_reduce", array, op, then=_copy_back(tensor, array))


def all_reduce_together(step: Step, tensors: Tensors, op: str) -> None:
    """Each member's tensors all go into the one result, and all get it."""
    if tensors[0].is_sparse:
        return _sum_sparse(step, tensors)
    total = functools.reduce(_COMBINE[op], [flat(it).detach() for it in tensors])
    if op == "mean":
        total /= len(tensors)
    step("all_reduce", total, op, then=lambda _: _copy_to_each(tensors, total))


def _sum_sparse(step: Step, tensors: Tensors) -> None:
    own = functools.reduce(torch.add, [it.detach() for it in tensors]).coalesce()
    indices: Tensors = []

    def add(gathered: Any) -> None:
        values = gathered[0].torch()
        total = torch.sparse_coo_tensor(indices[0].T, values, own.shape, check_invariants=True)
        for tensor in tensors:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(total.coalesce())

    _compare_shapes(step, own)
    step("all_gatherv", own.indices().T, then=lambda it: indices.append(it[0].torch()))
    step("all_gatherv", own.values(), then=add)


def _compare_shapes(step: Step, sparse: Tensor) -> None:
    def check(extremes: Tensor) -> None:
        if extremes[0] != -extremes[1]:
            raise InvalidArgumentError("all_reduce: the members' sparse tensors differ in shape")

    digest = _digest(*sparse.shape, sparse.sparse_dim())
    extremes = torch.tensor([digest, -digest], device="cpu")
    step("all_reduce", extremes, "max", then=lambda _: check(extremes))


def broadcast_to_several(step: Step, tensors: Tensors, root: int, index: int) -> None:
    """The root's tensor with this index goes into all of each member's."""
    array = flat(tensors[index]).detach().clone()
    step("broadcast", array, root, then=lambda _: _copy_to_each(tensors, array))


def all_gather(
    step: Step, output_lists: Sequence[Tensors], inputs: Tensors, size: int, index: int
) -> None:
    """Each of the lists gets every member's inputs. Members may differ in their sizes."""
    if len(inputs) == 1 and _suits_a_step_each(output_lists[0]):
        arrays = _apart(output_lists[0])
        own = readable(inputs[0])
        if overlap(extents_of([own]), extents_of(arrays)):
            own = own.detach().clone()
        copy(arrays[index], own)
        for member, (output, array) in enumerate(zip(output_lists[0], arrays, strict=True)):
            step("broadcast", array, member, then=_copy_back(output, array))
        return
    counts = _counts(output_lists[0], size)
    x = flat(inputs[0]) if len(inputs) == 1 else joined(inputs)
    gathered = x.new_empty(sum(counts))

    def fill(_: Any) -> None:
        for outputs in output_lists:
            deal(outputs, gathered)

    def check_and_fill(result: tuple[Any, list[int]]) -> None:
        if list(result[1]) != counts:
            raise InvalidArgumentError(
                f"all_gather: the members gave {result[1]} elements, but the outputs have {counts}"
            )
        fill(result)

    if len(set(counts)) == 1:
        step("all_gather", x, out=gathered.view(size, len(x)), then=fill)
    else:
        step("all_gatherv", x, out=gathered, then=check_and_fill)


def all_gather_single(step: Step, outputs: Tensors, inputs: Tensors, size: int) -> None:
    for output, x in zip(outputs, inputs, strict=True):
        out, then = _vector_for(output)
        step("all_gather", flat(x), out=out.view(size, x.numel()), then=then)


def reduce_scatter(
    step: Step, outputs: Tensors, input_lists: Sequence[Tensors], op: str, index: int
) -> None:
    """Members may differ in the size of their outputs."""
    for output, inputs in zip(outputs, input_lists, strict=True):
        if _suits_a_step_each(inputs):
            _reduce_to_each(step, output, inputs, op, index)
            continue
        out, then = _vector_for(output)
        counts = [it.numel() for it in inputs]
        if len(set(counts)) == 1:
            step("reduce_scatter", joined(inputs), op, out=out, then=then)
        else:
            step("reduce_scatterv", joined(inputs), counts, op, out=out, then=then)


def _reduce_to_each(step: Step, output: Tensor, inputs: Tensors, op: str, index: int) -> None:
    arrays = [readable(it) for it in inputs]
    if overlap(extents_of([output]), extents_of(inputs)):
        arrays = [it.detach().clone() for it in arrays]
    copy(output, arrays[index])
    for root, array in enumerate(arrays):
        in_place(step, "reduce", output if root == index else array, root, op)


def reduce_scatter_single(step: Step, outputs: Tensors, inputs: Tensors, ops: list[str]) -> None:
    for output, x, op in zip(outputs, inputs, ops, strict=True):
        out, then = _vector_for(output)
        step("reduce_scatter", flat(x), op, out=out, then=then)


def gather(step: Step, outputs: Tensors, x: Tensor, root: int) -> None:
    """Only the root has outputs."""
    own = flat(x)
    if not outputs:
        return step("gather", own, root)
    gathered = own.new_empty(sum(it.numel() for it in outputs))
    step("gather", own, root, out=gathered, then=lambda _: deal(outputs, gathered))


def scatter(step: Step, output: Tensor, inputs: Tensors, root: int) -> None:
    """Only the root has inputs."""
    out, then = _vector_for(output)
    step("scatter", joined(inputs) if inputs else None, root, out=out, then=then)


def all_to_all_single(
    step: Step, output: Tensor, x: Tensor, received: list[int], sent: list[int], index: int
) -> None:
    """The counts are of elements. Members may differ in whether theirs are even, so all exchange alike."""
    out, then = _vector_for(output)
    _compare_counts(step, received, sent, index)
    step("all_to_allv", flat(x), sent, out=out, then=then)


def all_to_all(step: Step, outputs: Tensors, inputs: Tensors, index: int) -> None:
    sent = [it.numel() for it in inputs]
    received = [it.numel() for it in outputs]
    x = joined(inputs)
    out = x.new_empty(sum(received))
    _compare_counts(step, received, sent, index)
    step("all_to_allv", x, sent, out=out, then=lambda _: deal(outputs, out))


def _compare_counts(step: Step, received: list[int], sent: list[int], index: int) -> None:
    """Fails on every member unless each expects what the others send it.

    A sender adds a digest of each count, and its receiver takes one away.
    """

    def check(balance: int) -> None:
        if balance:
            raise InvalidArgumentError(
                "all_to_all: a member does not expect the sizes that the others send it; "
                f"this one sends {sent} elements and expects {received}"
            )

    balance = sum(_digest(index, to, count) for to, count in enumerate(sent))
    balance -= sum(_digest(source, index, count) for source, count in enumerate(received))
    step("all_reduce", balance, then=check)


def _digest(*numbers: int) -> int:
    """It has 40 bits, so that sums of many fit in an int64."""
    return int.from_bytes(hashlib.blake2s(repr(numbers).encode(), digest_size=5).digest())


def _suits_a_step_each(parts: Tensors) -> bool:
    """Whether a step for each member's part, where that lies, is quicker than joining the parts."""
    return len(parts) <= 8 and parts[0].nbytes >= 256 << 10


def _copy_to_each(outputs: Tensors, source: Tensor) -> None:
    for output in outputs:
        copy(output, source)


def _counts(tensors: Tensors, size: int) -> list[int]:
    """The elements for each member, which all have as many of the tensors."""
    each = len(tensors) // size
    return [sum(it.numel() for it in tensors[i * each : (i + 1) * each]) for i in range(size)]


def _vector_for(output: Tensor) -> tuple[Tensor, Then]:
    """A destination for the output's elements, and what puts them in place if they are not."""
    out = flat(output)
    return out, _copy_back(output, out)
