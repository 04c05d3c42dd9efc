"""A process group. PyTorch calls its methods by name, some by another in each release."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from .. import _job
from .._errors import InvalidArgumentError, UnavailableError
from .._native import Group, Pending
from . import NAME
from .work import Background, Receive, Tensors, Work, first_ready, seconds

_OPS = {"SUM": "sum", "PRODUCT": "product", "MIN": "min", "MAX": "max", "AVG": "mean"}
_ON_BOOLS = {"sum": "max", "product": "min"}


def _op(options: Any, tensor: torch.Tensor) -> Any:
    given = getattr(options, "reduceOp", options or dist.ReduceOp.SUM)
    name = getattr(given, "op", given).name
    if name not in _OPS:
        raise InvalidArgumentError(f"ReduceOp.{name} is not supported; use {', '.join(_OPS)}")
    return _ON_BOOLS.get(_OPS[name], _OPS[name]) if tensor.dtype is torch.bool else _OPS[name]


def _copy(into: torch.Tensor, source: torch.Tensor) -> None:
    if into.dtype != source.dtype or into.numel() != source.numel():
        shown = [f"{it.dtype}{list(it.shape)}" for it in (source, into)]
        raise InvalidArgumentError(f"it is {shown[0]}, but the destination is {shown[1]}")
    into.detach().copy_(source.reshape(into.shape))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """As with Gloo, two tensors match if they have as many elements."""
    return tensor.detach().reshape(-1)


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    # Default groups so far. Names start again after each, and a poisoned one stays so.
    _generation = 0

    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        world, is_default = _job.current(), not options.global_ranks_in_group
        self._owns_world = False
        if world is None or (is_default and (world.rank, world.size) != (rank, size)):
            if not is_default:
                raise InvalidArgumentError(
                    f'a group needs init_process_group("{NAME}"), or tensorlane.join() on all ranks'
                )
            if world:
                world.close()
            world, self._owns_world = _job.join_through(options.store, rank, size), True
        ProcessGroup._generation += is_default
        self._world, self._ranks = world, list(options.global_ranks_in_group or range(size))
        self._name = f"torch {ProcessGroup._generation}.{options.group_id}"
        self._timeout = seconds(options.timeout, None)
        self._labels = {"name": options.group_id, "desc": "undefined"}
        self._background = Background()
        # By tag and rank, receives that were posted for a message from any rank.
        self._posted: dict[int, dict[int, Pending]] = {}

    @cached_property
    def _group(self) -> Group:
        return self._world.group(self._name, self._ranks, timeout=self._timeout)

    def _run(self, options: Any, results: Tensors, call: Callable[[float | None], object]) -> Work:
        work, timeout = Work(results), seconds(getattr(options, "timeout", None), self._timeout)
        if getattr(options, "asyncOp", True):
            self._background.start(work, lambda: call(timeout))
        else:
            self._background.drain()
            work.perform(lambda: call(timeout))
        return work

    def getBackendName(self) -> str:
        return NAME

    def _set_group_name(self, name: str) -> None:
        self._labels["name"] = name

    def _set_group_desc(self, desc: str) -> None:
        self._labels["desc"] = desc

    @property
    def group_name(self) -> str:
        return str(self._labels["name"])

    @property
    def group_desc(self) -> str:
        return str(self._labels["desc"])

    def shutdown(self) -> None:
        self._background.stop()
        if self._owns_world:
            self._world.close()

    def abort(self) -> None:
        self._world.abort("its process group was aborted")

    def barrier(self, opts: Any = None) -> Work:
        return self._run(opts, [], lambda timeout: self._group.barrier(timeout=timeout))

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        def call(timeout: float | None) -> None:
            for tensor in tensors:
                self._group.all_reduce(tensor, _op(opts, tensor), timeout=timeout)

        return self._run(opts, tensors, call)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        x, op = tensors[0], _op(opts, tensors[0])
        return self._run(opts, [x], lambda t: self._group.reduce(x, opts.rootRank, op, timeout=t))

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        x, root = tensors[0], opts.rootRank
        return self._run(opts, [x], lambda timeout: self._group.broadcast(x, root, timeout=timeout))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        def call(timeout: float | None) -> None:
            rows = self._group.all_gather(inputs[0], timeout=timeout).torch()
            for output, row in zip(outputs[0], rows, strict=True):
                _copy(output, row)

        return self._run(opts, outputs[0], call)

    def all_gather_single(self, output: torch.Tensor, x: torch.Tensor, opts: Any = None) -> Work:
        def call(out: torch.Tensor, timeout: float | None) -> None:
            rows = out.view(self.size(), x.numel())
            self._group.all_gather(_flat(x), out=rows, timeout=timeout)

        return self._fill(opts, output, call)

    _allgather_base = all_gather_single

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        if any(it.numel() != outputs[0].numel() for it in inputs[0]):
            raise InvalidArgumentError("each input of reduce_scatter must have the output's size")
        return self.reduce_scatter_single(outputs[0], torch.cat([*map(_flat, inputs[0])]), opts)

    def reduce_scatter_single(
        self, output: torch.Tensor, x: torch.Tensor, opts: Any = None
    ) -> Work:
        def call(out: torch.Tensor, timeout: float | None) -> None:
            self._group.reduce_scatter(_flat(x), _op(opts, x), out=out, timeout=timeout)

        return self._fill(opts, output, call)

    _reduce_scatter_base = reduce_scatter_single

    def all_to_all_single(
        self,
        output: torch.Tensor,
        x: torch.Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Work:
        def cut(tensor: torch.Tensor, splits: list[int]) -> Tensors:
            if not splits and len(tensor) % self.size():
                raise InvalidArgumentError(f"{len(tensor)} rows do not make {self.size()} parts")
            return list(tensor.detach().split(splits or [len(tensor) // self.size()] * self.size()))

        # Members may differ in whether they give splits, so all exchange alike.
        return self._exchange(opts, cut(x, input_splits), cut(output, output_splits), [output])

    alltoall_base = all_to_all_single

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._exchange(opts, inputs, outputs, outputs)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        sent = [inputs[0] if it == opts.rootRank else None for it in range(self.size())]
        received = outputs[0] if outputs else []
        return self._exchange(opts, sent, received or [None] * self.size(), received)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        received = [outputs[0] if it == opts.rootRank else None for it in range(self.size())]
        return self._exchange(
            opts, inputs[0] if inputs else [None] * self.size(), received, outputs
        )

    def _fill(
        self, opts: Any, output: torch.Tensor, call: Callable[[torch.Tensor, float | None], None]
    ) -> Work:
        """Has `call` write a vector that is the elements of `output`."""

        def fill(timeout: float | None) -> None:
            call(flat := _flat(output), timeout)
            if flat.data_ptr() != output.data_ptr():
                _copy(output, flat)

        return self._run(opts, [output], fill)

    def _exchange(
        self,
        opts: Any,
        sent: Sequence[torch.Tensor | None],
        received: Sequence[torch.Tensor | None],
        results: Tensors,
    ) -> Work:
        """Sends each member a tensor of any size, or none, and receives alike."""
        name = f"{self._name} exchange"

        def call(timeout: float | None) -> None:
            # This finds a member that is making another call, or has failed.
            self._group.barrier(timeout=timeout)
            for rank, tensor in zip(self._ranks, sent, strict=True):
                if tensor is not None:
                    self._world.send(rank, name, tensor, timeout=timeout)
            pairs = zip(self._ranks, received, strict=True)
            due = [(it, self._world.start_recv(rank, name)) for rank, it in pairs if it is not None]
            for tensor, arrived in [(it, receive.wait(timeout)) for it, receive in due]:
                _copy(tensor, arrived.torch())

        return self._run(opts, results, call)

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        work, name = Work(tensors), f"{self._name} tag {tag}"
        self._world.send(self._ranks[rank], name, _flat(tensors[0]), timeout=self._timeout)
        work.perform(lambda: None)
        return work

    def recv(self, tensors: Tensors, rank: int, tag: int) -> Work:
        receive, out = self._posted.get(tag, {}).pop(rank, None), tensors[0]
        in_place = _flat(out) if receive is None and out.is_contiguous() else None
        receive = receive or self._world.start_recv(
            self._ranks[rank], f"{self._name} tag {tag}", in_place
        )

        def finish(timeout: float | None) -> int:
            arrived = receive.wait(timeout)
            if in_place is None:
                _copy(out, arrived.torch())
            return rank

        return Receive(tensors, finish, self._timeout)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        posted, name = self._posted.setdefault(tag, {}), f"{self._name} tag {tag}"

        def finish(timeout: float | None) -> int:
            for rank in set(range(self.size())) - {self.rank(), *posted}:
                posted[rank] = self._world.start_recv(self._ranks[rank], name)
            while True:
                rank = first_ready(posted, timeout)
                try:
                    _copy(tensors[0], posted.pop(rank).wait().torch())
                except UnavailableError:
                    # One that has gone may have had nothing to send.
                    if not posted:
                        raise
                else:
                    return rank

        return Receive(tensors, finish, self._timeout)
