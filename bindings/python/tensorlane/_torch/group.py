"""A process group. PyTorch calls its methods by name, some by another in each release."""

import atexit
import contextlib
import sys
import weakref
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .. import _exit, _job
from .._errors import DeadlineExceededError, Error, InvalidArgumentError
from .._native import Group, Pending, World
from . import NAME
from .streams import after_current_stream, gpu_of
from .transfers import Receive, Transfer
from .work import Deadline, Tensors, Work, copy, seconds

_OPS = {"SUM": "sum", "PRODUCT": "product", "MIN": "min", "MAX": "max", "AVG": "mean"}
_ON_BOOLS = {"sum": "max", "product": "min"}
# While more bytes than this have been sent and not received, a send waits for its receiver.
_MOST_AHEAD = 256 << 20
# How long an exit, which may be a failure, waits for calls that the program did not wait for.
_LAST_CALLS = 3.0


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """As with Gloo, two tensors match if they have as many elements."""
    return tensor.detach().reshape(-1)


def _is_failing() -> bool:
    """Whether the caller is cleaning up after an exception."""
    error = sys.exception()
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _digest(what: str, tensor: torch.Tensor | None) -> int:
    return zlib.crc32(f"{what} {tensor is not None and (tensor.dtype, tensor.numel())}".encode())


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    # PyTorch asks this of a GPU's backend, if the group has a `device_id`.
    supports_splitting = False

    def __init__(self, options: Any, world: World, owns_world: bool) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)
        self._owns_world = owns_world
        self._world, self._ranks = world, list(options.global_ranks_in_group or range(size))
        # Names start again with each default group, and a poisoned one stays so.
        self._name = f"torch {_job.generation(world)}.{options.group_id}"
        self._timeout = seconds(options.timeout, None)
        self._labels = {"name": options.group_id, "desc": "undefined"}
        self._members: Group | None = None
        # The asynchronous collectives that have not ended, which a send may have to follow.
        self._unfinished: deque[Work] = deque()
        # By rank and tag, the collective that the last send had to wait for.
        self._deferred: dict[tuple[int, int], Work] = {}
        # The large sends that may not have been received, with their bytes.
        self._ahead: list[tuple[Pending, int]] = []
        _GROUPS.add(self)

    def _run(
        self,
        options: Any,
        results: Tensors,
        call: Callable[[Group, Deadline], object],
        inputs: Sequence[torch.Tensor | None] = (),
    ) -> Work:
        """An asynchronous call's time runs from when the calls before it have ended.

        The callbacks of its future run on the group's thread too, and their own calls come next.
        """
        work = Work(results, self._give_up)
        timeout = seconds(getattr(options, "timeout", None), self._timeout)
        deadline = Deadline(timeout)
        if self._members is None:
            try:
                self._members = self._world.group(self._name, self._ranks, timeout=timeout)
            except Error as error:
                work.fail(error)
                return work
        members = self._members

        def call_or_give_up(end: Deadline) -> None:
            try:
                call(members, end)
            except BaseException:
                self._give_up()
                raise

        if getattr(options, "asyncOp", True) and not members._is_started_work():
            gpu = gpu_of([*results, *inputs])
            later = after_current_stream(
                gpu, self._name, lambda: call_or_give_up(Deadline(timeout))
            )

            def run_started() -> None:
                work.perform(later)
                self._unfinished.popleft()

            self._unfinished.append(work)
            try:
                members._start(run_started)
            except Error as error:
                self._unfinished.pop().fail(error)
            return work
        try:
            self._drain(timeout)
        except BaseException:
            self._give_up()
            raise
        work.perform(lambda: call_or_give_up(deadline))
        return work

    def _refuse(self, why: str) -> NoReturn:
        """A wrong call still takes its turn, or the others would match the next one with it."""
        self._run(None, [], lambda group, end: group._refuse(end.left()))
        raise InvalidArgumentError(why)

    def _op(self, options: Any, tensor: torch.Tensor) -> Any:
        given = getattr(options, "reduceOp", options or dist.ReduceOp.SUM)
        name = getattr(given, "op", given).name
        if name not in _OPS:
            self._refuse(f"ReduceOp.{name} is not supported; use {', '.join(_OPS)}")
        return _ON_BOOLS.get(_OPS[name], _OPS[name]) if tensor.dtype is torch.bool else _OPS[name]

    def _drain(self, timeout: float | None) -> None:
        """Waits for the asynchronous calls so far, and for their callbacks."""
        if self._members and self._unfinished:
            self._members._drain(timeout)

    def _earlier_calls(self) -> list[Work]:
        """The collectives that come before the caller's next call, from the last."""
        is_callback = self._members and self._members._is_started_work()
        return [] if is_callback else [*reversed(self._unfinished.copy())]

    def _finish_at_exit(self) -> None:
        if self._world.closed:
            return
        with contextlib.suppress(Error):
            self._drain(0 if hasattr(sys, "last_value") else _LAST_CALLS)
        if any(work.has_followers() for work in self._earlier_calls()):
            why = "a send was not made, since the collective before it had not ended; wait for both"
            self._world._report_undelivered(why)

    def _leave_thread(self) -> None:
        """Waits until the group's thread has left Python. A forked child has no such thread."""
        if self._members:
            with contextlib.suppress(Error):
                self._members._drain(None)

    def _give_up(self) -> None:
        if self._members:
            self._members._give_up(repr(sys.exception()))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = seconds(timeout, None)

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type == "cuda" else super()._get_backend(device)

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
        has_failed = _is_failing()
        if has_failed:
            self._give_up()
        self._leave_thread()
        if not self._owns_world or _job.is_programs(self._world):
            return
        # A send does not wait for its receiver, so this does, for as long as that would have.
        try:
            self._world._serve(0 if has_failed else self._timeout)
        except DeadlineExceededError:
            self._world._close_unattended()
        else:
            close = self._world._close_unattended if has_failed else self._world.close
            close()

    def abort(self) -> None:
        self._world.abort("its process group was aborted")

    def barrier(self, opts: Any = None) -> Work:
        return self._run(opts, [], lambda group, end: group.barrier(timeout=end.left()))

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        ops = [self._op(opts, it) for it in tensors]
        if any(it.is_sparse and op != "sum" for it, op in zip(tensors, ops, strict=True)):
            self._refuse("sparse tensors can only be summed")

        def call(group: Group, end: Deadline) -> None:
            for tensor, op in zip(tensors, ops, strict=True):
                if tensor.is_sparse:
                    self._sum_sparse(tensor, group, end)
                else:
                    group.all_reduce(tensor, op, timeout=end.left())

        return self._run(opts, tensors, call)

    def _sum_sparse(self, tensor: torch.Tensor, group: Group, end: Deadline) -> None:
        own = tensor.detach().coalesce()
        counts = group.all_gather(torch.tensor(own._nnz()), timeout=end.left()).torch().tolist()

        def gathered(rows: torch.Tensor) -> torch.Tensor:
            padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
            parts = group.all_gather(padded, timeout=end.left()).torch()
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        indices, values = gathered(own.indices().T).T, gathered(own.values())
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        x = tensors[0]
        op = self._op(opts, x)
        root = opts.rootRank
        work = self._run(
            opts, [x], lambda group, end: group.reduce(x, root, op, timeout=end.left())
        )
        work.is_read_only = root != self.rank()
        return work

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        x = tensors[0]
        root = opts.rootRank
        work = self._run(opts, [x], lambda group, end: group.broadcast(x, root, timeout=end.left()))
        work.is_read_only = root == self.rank()
        return work

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        def call(group: Group, end: Deadline) -> None:
            rows = group.all_gather(inputs[0], timeout=end.left()).torch()
            for output, row in zip(outputs[0], rows, strict=True):
                copy(output, row)

        return self._run(opts, outputs[0], call)

    def all_gather_single(self, output: torch.Tensor, x: torch.Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [x], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, xs: Tensors, opts: Any = None) -> Work:
        def call(out: torch.Tensor, x: torch.Tensor, group: Group, end: Deadline) -> None:
            group.all_gather(x, out=out.view(self.size(), len(x)), timeout=end.left())

        return self._fill(opts, outputs, xs, call)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        if any(it.numel() != outputs[0].numel() for it in inputs[0]):
            self._refuse("each input of reduce_scatter must have the output's size")
        op = self._op(opts, outputs[0])
        parts = list(inputs[0])

        def call(group: Group, end: Deadline) -> None:
            x = torch.cat([_flat(it) for it in parts])
            copy(outputs[0], group.reduce_scatter(x, op, timeout=end.left()).torch())

        return self._run(opts, outputs, call)

    def reduce_scatter_single(
        self, output: torch.Tensor, x: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [x], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, xs: Tensors, opts: Any = None
    ) -> Work:
        ops = {it.dtype: self._op(opts, it) for it in xs}

        def call(out: torch.Tensor, x: torch.Tensor, group: Group, end: Deadline) -> None:
            group.reduce_scatter(x, ops[x.dtype], out=out, timeout=end.left())

        return self._fill(opts, outputs, xs, call)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def all_to_all_single(
        self,
        output: torch.Tensor,
        x: torch.Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Work:
        def cut(tensor: torch.Tensor, splits: list[int]) -> Tensors:
            if tensor.dim() == 0:
                self._refuse("all_to_all_single needs tensors with rows")
            if not splits and len(tensor) % self.size():
                self._refuse(f"{len(tensor)} rows do not make {self.size()} parts")
            if splits and (sum(splits) != len(tensor) or min(splits) < 0):
                self._refuse(f"{len(tensor)} rows do not make parts of {splits}")
            return list(tensor.detach().split(splits or [len(tensor) // self.size()] * self.size()))

        # Members may differ in whether they give splits, so all exchange alike.
        sent, received = cut(x, input_splits), cut(output, output_splits)
        return self._exchange("all_to_all", opts, sent, received, [output])

    alltoall_base = all_to_all_single

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._exchange("all_to_all", opts, inputs, outputs, outputs)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        sent = [inputs[0] if it == opts.rootRank else None for it in range(self.size())]
        received = outputs[0] if outputs else []
        return self._exchange("gather", opts, sent, received or [None] * self.size(), received)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        received = [outputs[0] if it == opts.rootRank else None for it in range(self.size())]
        sent = inputs[0] if inputs else [None] * self.size()
        return self._exchange("scatter", opts, sent, received, outputs)

    def _fill(
        self,
        opts: Any,
        outputs: Tensors,
        inputs: Tensors,
        call: Callable[[torch.Tensor, torch.Tensor, Group, Deadline], None],
    ) -> Work:
        """Has `call` write each output from its input, both as vectors."""

        def fill(group: Group, end: Deadline) -> None:
            for output, x in zip(outputs, inputs, strict=True):
                call(flat := _flat(output), _flat(x), group, end)
                if flat.data_ptr() != output.data_ptr():
                    copy(output, flat)

        return self._run(opts, outputs, fill)

    def _exchange(
        self,
        what: str,
        opts: Any,
        sent: Sequence[torch.Tensor | None],
        received: Sequence[torch.Tensor | None],
        results: Tensors,
    ) -> Work:
        """Sends each member a tensor of any size, or none, and receives alike."""
        name, size = f"{self._name} exchange", self.size()
        if len(sent) != size or len(received) != size:
            self._refuse(f"{what} needs a tensor for each of {size} members")

        def call(group: Group, end: Deadline) -> None:
            compare(group, end)
            exchange(end)

        def compare(group: Group, end: Deadline) -> None:
            ours = array("I", [_digest(what, it) for it in (*sent, *received)])
            everyones = group.all_gather(ours, timeout=end.left()).torch().view(torch.int32)
            for sender, receiver in (everyones[:, :size] != everyones[:, size:].T).nonzero()[:1]:
                raise InvalidArgumentError(
                    f"{what}: rank {self._ranks[sender]} does not send what rank "
                    f"{self._ranks[receiver]} expects; compare their calls, roots, dtypes and sizes"
                )

        def exchange(end: Deadline) -> None:
            world = self._world
            for rank, tensor in zip(self._ranks, sent, strict=True):
                if tensor is not None and rank != world.rank:
                    world.send(rank, name, tensor, timeout=end.left())
            due = [
                (it, world.start_recv(rank, name, device=it.device))
                for rank, it in zip(self._ranks, received, strict=True)
                if it is not None and rank != world.rank
            ]
            arrived = [(it, receive.wait(end.left()).torch()) for it, receive in due]
            own, into = sent[self.rank()], received[self.rank()]
            if own is not None and into is not None:
                arrived.append((into, own.detach().clone()))
            for tensor, source in arrived:
                copy(tensor, source)

        return self._run(opts, results, call, sent)

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        def start() -> Pending:
            x = _flat(tensors[0])
            return self._world.start_send(
                self._ranks[rank], self._tag(tag), x, timeout=self._timeout
            )

        # It follows a collective that writes its input, and later sends must not overtake it.
        self._deferred = {key: it for key, it in self._deferred.items() if not it.is_completed()}
        work = Work(tensors)
        for earlier in self._earlier_calls():
            is_before = earlier is self._deferred.get((rank, tag)) or earlier.may_write(tensors[0])
            if not is_before:
                continue
            if earlier.follow_with(work, after_current_stream(gpu_of(tensors), self._name, start)):
                self._deferred[rank, tag] = earlier
                return work
        sending = start()
        if tensors[0].nbytes >= _MOST_AHEAD >> 10:
            self._ahead = [it for it in self._ahead if not it[0].is_ready()]
            self._ahead.append((sending, tensors[0].nbytes))
            if sum(it[1] for it in self._ahead) > _MOST_AHEAD:
                return Transfer(tensors, sending, self._timeout)
        work.perform(lambda: None)
        return work

    def recv(self, tensors: Tensors, rank: int, tag: int) -> Work:
        post = partial(self._world.start_recv, self._ranks[rank], self._tag(tag))
        return Receive(tensors, post, self._ranks, self._timeout)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        others = [rank for rank in self._ranks if rank != self._world.rank]
        post = partial(self._world.start_recv_any, self._tag(tag), sources=others)
        return Receive(tensors, post, self._ranks, self._timeout)

    def _tag(self, tag: int) -> str:
        return f"{self._name} tag {tag}"


_GROUPS: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def _finish_all() -> None:
    for group in list(_GROUPS):
        group._finish_at_exit()


_exit.before_closing.append(_finish_all)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside PyTorch as the interpreter ends would abort the process."""
    _exit.close_worlds()
    for group in list(_GROUPS):
        group._leave_thread()
