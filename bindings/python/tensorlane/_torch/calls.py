"""The methods that PyTorch calls by name. Each checks its arguments, and leaves the rest to a plan."""

import inspect
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import InvalidArgumentError
from . import plans
from .compiling import not_compiled
from .group import Group
from .tensors import Tensors, describe, is_lazy
from .work import Work

_ALL_REDUCE = inspect.unwrap(torch.distributed.all_reduce).__code__

_SUMS = {ReduceOp.SUM: "sum", ReduceOp.PRODUCT: "product"}
_EXTREMES = {ReduceOp.MIN: "min", ReduceOp.MAX: "max"}
_BITWISE = {ReduceOp.BAND: "band", ReduceOp.BOR: "bor", ReduceOp.BXOR: "bxor"}
_MEAN = {ReduceOp.AVG: "mean"}
_INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
# Dtypes, and the core's name for each op that they have.
_OPS = [
    ([torch.bool], {ReduceOp.SUM: "max", ReduceOp.PRODUCT: "min"} | _EXTREMES | _BITWISE),
    (_INTEGERS, _SUMS | _EXTREMES | _BITWISE),
    ([torch.float16, torch.bfloat16, torch.float32, torch.float64], _SUMS | _EXTREMES | _MEAN),
    ([torch.complex64, torch.complex128], _SUMS | _MEAN),
]
# The same by the hash of a `ReduceOp`, which is its number and the quickest thing to ask it for.
_CORE_OPS = {
    (hash(ReduceOp(op)), dtype): name
    for dtypes, ops in _OPS
    for dtype in dtypes
    for op, name in ops.items()
}


@not_compiled
class Calls(Group):
    def _refuse(self, why: str) -> NoReturn:
        self._sequence.refuse()
        raise InvalidArgumentError(why)

    def _op(self, opts: Any, tensor: Tensor) -> str:
        given = ReduceOp(ReduceOp.SUM) if opts is None else opts.reduceOp
        op = _CORE_OPS.get((hash(given), tensor.dtype))
        if op is None:
            self._refuse(f"ReduceOp.{given.op.name} is not supported for {tensor.dtype}")
        if op != "sum" and tensor.is_sparse:
            self._refuse("sparse tensors can only be summed")
        return op

    def _root(self, opts: Any) -> int:
        root: int = 0 if opts is None else opts.rootRank
        if not 0 <= root < self._size:
            self._refuse(f"the root must be from 0 to {self._size - 1}, but is {root}")
        return root

    def _check_count(self, call: str, what: str, given: list[Any], count: int) -> None:
        if len(given) != count:
            self._refuse(f"{call} needs {count} {what}, but has {len(given)}")

    def _check_alike(self, call: str, tensors: Tensors, same_size: bool = False) -> None:
        """Refuses tensors that are not dense, on one device and of one dtype."""
        if not tensors:
            self._refuse(f"{call} needs a tensor")
        first = tensors[0]
        for it in tensors:
            if it.layout is not torch.strided:
                self._refuse(f"{call} needs dense tensors, but one is {it.layout}")
            if it.device != first.device:
                self._refuse(f"{call} has tensors on both {first.device} and {it.device}")
            if it.dtype != first.dtype or (same_size and it.numel() != first.numel()):
                self._refuse(f"{call} has tensors of both {describe(first)} and {describe(it)}")

    def _check_parts(self, call: str, wholes: Tensors, parts: Tensors) -> None:
        """Refuses a whole that is not made of one such part for each member."""
        self._check_count(call, "tensors on each side", parts, len(wholes) or 1)
        for whole, part in zip(wholes, parts, strict=True):
            self._check_alike(call, [whole, part])
            if whole.numel() != self._size * part.numel():
                self._refuse(f"{call}: {describe(whole)} is not {self._size} of {describe(part)}")

    def barrier(self, opts: Any = None) -> Work:
        return self._sequence.run("barrier", opts, [], [], plans.barrier)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work | None:
        if len(tensors) != 1:
            return self._all_reduce_together(tensors, opts)
        x = tensors[0]
        op = self._op(opts, x)
        is_plain = not (x.is_sparse or is_lazy(x)) and x.is_contiguous()
        if is_plain and opts and self._sequence.all_reduce_at_once(opts, x, op):
            # Making and awaiting a work would slow a small call, and `dist.all_reduce` needs none.
            caller = sys._getframe().f_back
            is_unwanted = caller is not None and caller.f_code is _ALL_REDUCE
            return None if is_unwanted else Work(tensors).end()
        plan = plans.all_reduce, tensors, [op]
        return self._sequence.run("all_reduce", opts, tensors, [], *plan, may_copy=not is_plain)

    def _all_reduce_together(self, tensors: Tensors, opts: Any) -> Work:
        if not (tensors and all(it.is_sparse for it in tensors)):
            self._check_alike("all_reduce", tensors, same_size=True)
        plan = plans.all_reduce_together, tensors, self._op(opts, tensors[0])
        return self._sequence.run("all_reduce", opts, tensors, [], *plan)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        ops = [self._op(opts, it) for it in tensors]
        return self._sequence.run("all_reduce", opts, tensors, [], plans.all_reduce, tensors, ops)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        self._check_count("reduce", "tensor", tensors, 1)
        self._check_alike("reduce", tensors)
        root = self._root(opts)
        writes = tensors if root == self._index else []
        plan = plans.in_place, "reduce", tensors[0], root, self._op(opts, tensors[0])
        return self._sequence.run("reduce", opts, writes, tensors, *plan, results=tensors)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        self._check_alike("broadcast", tensors, same_size=True)
        root = self._root(opts)
        index = 0 if opts is None else opts.rootTensor
        if not 0 <= index < len(tensors):
            self._refuse(f"broadcast has {len(tensors)} tensors, but its rootTensor is {index}")
        run = self._sequence.run
        if len(tensors) > 1:
            plan = plans.broadcast_to_several
            return run("broadcast", opts, tensors, [], plan, tensors, root, index)
        writes = [] if root == self._index else tensors
        arguments = "broadcast", tensors[0], root
        return run("broadcast", opts, writes, tensors, plans.in_place, *arguments, results=tensors)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        self._check_count("all_gather", "lists of outputs", outputs, len(inputs))
        return self._all_gather(outputs, inputs, opts)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """Each list of outputs is one member's."""
        self._check_count("all_gather_coalesced", "lists of outputs", outputs, self._size)
        for tensors in outputs:
            self._check_count("all_gather_coalesced", "outputs a member", tensors, len(inputs))
        return self._all_gather([[it for tensors in outputs for it in tensors]], inputs, opts)

    def _all_gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        writes = [it for tensors in outputs for it in tensors]
        self._check_alike("all_gather", inputs + writes)
        for tensors in outputs:
            self._check_count("all_gather", "outputs", tensors, self._size * len(inputs))
            for output, x in zip(tensors[self._index * len(inputs) :], inputs, strict=False):
                self._check_alike("all_gather", [output, x], same_size=True)
        plan = plans.all_gather, outputs, inputs, self._size, self._index
        return self._sequence.run("all_gather", opts, writes, inputs, *plan)

    def all_gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return Calls.all_gather_single_coalesced(self, [output], [x], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        self._check_parts("all_gather", outputs, inputs)
        plan = plans.all_gather_single, outputs, inputs, self._size
        return self._sequence.run("all_gather", opts, outputs, inputs, *plan)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        reads = [it for tensors in inputs for it in tensors]
        self._check_alike("reduce_scatter", outputs + reads)
        self._check_count("reduce_scatter", "lists of inputs", inputs, len(outputs))
        for output, tensors in zip(outputs, inputs, strict=True):
            self._check_count("reduce_scatter", "inputs", tensors, self._size)
            self._check_alike("reduce_scatter", [output, tensors[self._index]], same_size=True)
        plan = plans.reduce_scatter, outputs, inputs, self._op(opts, outputs[0]), self._index
        return self._sequence.run("reduce_scatter", opts, outputs, reads, *plan)

    def reduce_scatter_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return Calls.reduce_scatter_single_coalesced(self, [output], [x], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        self._check_parts("reduce_scatter", inputs, outputs)
        plan = plans.reduce_scatter_single, outputs, inputs, [self._op(opts, it) for it in inputs]
        return self._sequence.run("reduce_scatter", opts, outputs, inputs, *plan)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        root = self._root(opts)
        writes = self._roots_list("gather", outputs, inputs, root)
        return self._sequence.run(
            "gather", opts, writes, inputs, plans.gather, writes, *inputs, root
        )

    def gather_single(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        root = self._root(opts)
        writes = [output] if root == self._index else []
        self._check_alike("gather", [x])
        if writes:
            self._check_parts("gather", writes, [x])
        return self._sequence.run("gather", opts, writes, [x], plans.gather, writes, x, root)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        root = self._root(opts)
        reads = self._roots_list("scatter", inputs, outputs, root)
        plan = plans.scatter, outputs[0], reads, root
        return self._sequence.run("scatter", opts, outputs, reads, *plan)

    def _roots_list(self, call: str, lists: list[Tensors], own: Tensors, root: int) -> Tensors:
        """The tensor for each member, on the root. The others have none."""
        self._check_count(call, "tensor of its own", own, 1)
        tensors = [it for each in lists for it in each]
        self._check_count(call, "tensors in its list", tensors, self._size * (root == self._index))
        self._check_alike(call, own + tensors, same_size=True)
        return tensors

    def all_to_all_single(
        self,
        output: Tensor,
        x: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Work:
        self._check_alike("all_to_all", [output, x])
        received = self._elements_of_parts(output, output_splits)
        sent = self._elements_of_parts(x, input_splits)
        plan = plans.all_to_all_single, output, x, received, sent, self._index
        return self._sequence.run("all_to_all", opts, [output], [x], *plan)

    def _elements_of_parts(self, tensor: Tensor, splits: list[int]) -> list[int]:
        if tensor.dim() == 0:
            self._refuse("all_to_all_single needs tensors with rows")
        rows = len(tensor)
        if not splits and rows % self._size:
            self._refuse(f"{rows} rows do not make {self._size} equal parts")
        splits = splits or [rows // self._size] * self._size
        self._check_count("all_to_all_single", "split sizes", splits, self._size)
        if sum(splits) != rows or min(splits) < 0:
            self._refuse(f"{rows} rows do not make parts of {splits}")
        row = tensor.shape[1:].numel()
        return [int(it) * row for it in splits]

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        self._check_count("all_to_all", "inputs", inputs, self._size)
        self._check_count("all_to_all", "outputs", outputs, self._size)
        self._check_alike("all_to_all", inputs + outputs)
        plan = plans.all_to_all, outputs, inputs, self._index
        return self._sequence.run("all_to_all", opts, outputs, inputs, *plan)

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        self._check_transfer("send", tensors, rank)
        return self._transfers.send(tensors, rank, tag)

    def recv(self, tensors: Tensors, rank: int, tag: int) -> Work:
        self._check_transfer("recv", tensors, rank)
        return self._transfers.receive(tensors, rank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        self._check_transfer("recv", tensors, self._index)
        return self._transfers.receive(tensors, None, tag)

    def _check_transfer(self, call: str, tensors: Tensors, rank: int) -> None:
        """A transfer has no turn to take."""
        if len(tensors) != 1 or tensors[0].layout is not torch.strided:
            raise InvalidArgumentError(f"{call} needs one dense tensor")
        if not 0 <= rank < self._size:
            raise InvalidArgumentError(
                f"the peer must be from 0 to {self._size - 1}, but is {rank}"
            )
