"""The order of a group's collectives.

A blocking call runs on its caller's thread, and an asynchronous one starts at once as the core's schedules.
The group's thread is needed only to run a future's callbacks, and for a call whose tensors an unfinished one uses.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from torch import Tensor

from .._errors import DeadlineExceededError, Error
from .._native import Group
from .collectives import Collective, Footprint, Queued, Started
from .joining import Membership
from .plans import Then
from .profiling import Event, is_profiling
from .streams import after_current_stream, gpu_of
from .tensors import Tensors, overlap
from .timeouts import Deadline, seconds
from .work import Work

# A call is compared with at most so many unfinished ones. Past that it waits for them all.
_MOST_AT_ONCE = 64
# How long a call may take to end once it has been given up.
_GRACE = 5.0
# The timeout in options that have none of their own.
_UNSET = timedelta(milliseconds=-1)


class Sequence:
    def __init__(self, membership: Membership, timeout: float | None) -> None:
        self.timeout = timeout
        # How many collectives there have been.
        self.count = 0
        self._membership = membership
        self._members: Group | None = None
        # The asynchronous calls, from the earliest that is not known to have ended.
        self._unfinished: deque[Collective] = deque()
        self._last_end = 0.0
        # The program's threads take turns at making calls.
        self._calling = threading.RLock()
        self._removing = threading.RLock()

    def run(
        self,
        call: str,
        options: Any,
        writes: Tensors,
        reads: Tensors,
        plan: Callable[..., object],
        *arguments: Any,
        results: Tensors | None = None,
    ) -> Work | None:
        """Has `plan(step, *arguments)` performed. As with NCCL, a blocking call gives no work."""
        timeout = seconds(getattr(options, "timeout", None), self.timeout)
        is_async = getattr(options, "asyncOp", True)
        event = Event(call, reads or writes) if is_profiling() else None
        self.count += 1
        if not is_async:
            try:
                self._perform(timeout, plan, arguments)
            finally:
                if event:
                    event.end()
            return None
        results = writes if results is None else results
        if self.is_own_thread():
            # A callback's calls come next, so that every member has them in one order.
            error = self.attempt(lambda: self._perform(timeout, plan, arguments))
            return Work(results, event).end(error)
        footprint = Footprint(writes, reads)
        gpu = gpu_of([*writes, *reads])
        wrap = partial(after_current_stream, gpu, self._membership.name)
        with self._calling:
            try:
                members = self._members or self._resolve(timeout)
                if self._must_wait(footprint):
                    queued = Queued(self, results, footprint, timeout, event)
                    return self._queue(
                        queued, wrap(lambda: self._perform(timeout, plan, arguments))
                    )
                work = Started(self, results, footprint, timeout, event)
                work.begin(members, lambda step: plan(step, *arguments), wrap)
            except BaseException as error:
                self.give_up()
                if not isinstance(error, Error):
                    raise
                return Work(results, event).end(error)
            self._unfinished.append(work)
        if event:
            # The event ends with the call, and not when the program comes to wait.
            self.watch(work, lambda: None)
        return work

    def all_reduce_at_once(self, options: Any, tensor: Tensor, op: Any) -> bool:
        """The short cut for the commonest blocking call, if that has nothing to wait for or to convert."""
        members = self._members
        if options.asyncOp or not members or is_profiling() or options.timeout != _UNSET:
            return False
        if tensor.is_sparse or tensor.is_neg() or tensor.is_conj():
            return False
        if not self._calling.acquire(False):
            return False
        try:
            if self._unfinished:
                return False
            self.count += 1
            members.all_reduce(tensor, op, timeout=self.timeout)
        finally:
            self._calling.release()
        return True

    def _resolve(self, timeout: float | None) -> Group:
        shared, name, ranks = self._membership
        self._members = shared.world.group(name, ranks, timeout=timeout)
        return self._members

    def _perform(
        self, timeout: float | None, plan: Callable[..., object], arguments: tuple[Any, ...]
    ) -> None:
        members = self._members or self._resolve(timeout)

        def step(call: str, *arguments: Any, then: Then = None, **options: Any) -> None:
            result = getattr(members, call)(*arguments, timeout=timeout, **options)
            if then:
                then(result)

        try:
            if members._is_started_work():
                plan(step, *arguments)
                return
            with self._calling:
                if self._unfinished:
                    self.finish(timeout)
                plan(step, *arguments)
        except BaseException:
            self.give_up()
            raise

    def _must_wait(self, footprint: Footprint) -> bool:
        while (first := self._first()) and first.ends_within(Deadline(0)):
            pass
        if len(self._unfinished) >= _MOST_AT_ONCE:
            return True
        return any(footprint.conflicts_with(it.footprint) for it in self._unfinished.copy())

    def _queue(self, work: Queued, call: Callable[[], object]) -> Queued:
        self._unfinished.append(work)
        try:
            work.begin(self._members or self._resolve(work.time_allowed), call)
        except BaseException:
            self._unfinished.pop()
            raise
        return work

    def follow(self, tensors: Tensors, call: Callable[[], object], event: Event | None) -> Work:
        """Has `call`, which reads `tensors`, made after the calls so far, unless one of those fails."""

        def call_unless_failed() -> None:
            if before:
                before.result()
            call()

        work = Queued(self, tensors, Footprint([], tensors), self.timeout, event)
        later = after_current_stream(gpu_of(tensors), self._membership.name, call_unless_failed)
        with self._calling:
            before = next(reversed(self._unfinished.copy()), None)
            return self._queue(work, later)

    def may_write(self, tensors: Tensors) -> bool:
        """Whether a call that comes before the caller's next may still write to one of these."""
        if not self._unfinished or self.is_own_thread():
            return False
        used = Footprint([], tensors).used
        unfinished = self._unfinished.copy()
        return any(overlap(it.footprint.written, used) for it in unfinished if not it.has_ended)

    def refuse(self) -> None:
        """A wrong call still takes its turn, or the others would match the next one with it."""
        with contextlib.suppress(Error):
            members = self._members or self._resolve(self.timeout)
            take_turn = partial(members._refuse, self.timeout)
            if self.is_own_thread():
                return take_turn()
            with self._calling:
                self._queue(Queued(self, [], Footprint([], []), self.timeout, None), take_turn)

    def attempt(self, call: Callable[[], object]) -> Exception | None:
        """Gives what `call` raises, after which the members' calls would be out of step."""
        try:
            call()
        except Exception as error:  # noqa: BLE001
            self.give_up()
            return error
        return None

    def _first(self) -> Collective | None:
        with self._removing:
            while self._unfinished and self._unfinished[0].has_ended:
                self._unfinished.popleft()
                self._last_end = time.monotonic()
            return self._unfinished[0] if self._unfinished else None

    def settle(self, work: Collective, limit: Deadline) -> None:
        while (first := self._first()) and not work.has_ended:
            self._await(first, limit)

    def settle_before(self, work: Collective) -> None:
        while (first := self._first()) and first is not work:
            self._await(first, Deadline(None))

    def _await(self, first: Collective, limit: Deadline) -> None:
        """A call's own time runs from when the one before it has ended."""
        own = Deadline(first.time_allowed, max(first.start, self._last_end))
        try:
            if first.ends_within(own if own.end < limit.end else limit):
                return
            if own.timeout is not None and own.end < limit.end and self._members:
                self._members._time_out(own.timeout)
                limit = own
                if first.ends_within(Deadline(_GRACE)):
                    return
        except BaseException:
            self.give_up()
            raise
        raise DeadlineExceededError(f"the call has not ended after {limit.timeout} s")

    def watch(self, work: Collective, announce: Callable[[], object]) -> None:
        """Later calls wait for `announce`, so that the calls that it makes come first."""

        def settle_and_announce() -> None:
            error = self.attempt(lambda: self.settle(work, Deadline(None)))
            if not work.has_ended:
                work.end(error)
            announce()

        if self._members and not self.is_own_thread():
            with contextlib.suppress(Error):
                return self._members._start(settle_and_announce)
        settle_and_announce()

    def finish(self, timeout: float | None) -> None:
        """Waits for the asynchronous calls so far, and for their callbacks."""
        limit = Deadline(timeout)
        if self.is_own_thread():
            return
        while first := self._first():
            self._await(first, limit)
        if self._members:
            self._members._drain(limit.left())

    def is_own_thread(self) -> bool:
        return self._members is not None and self._members._is_started_work()

    def leave_thread(self) -> None:
        """Waits until the group's thread has left Python. A forked child has no such thread."""
        if self._members:
            with contextlib.suppress(Error):
                self._members._drain(None)

    def give_up(self) -> None:
        """Has every member's calls fail, for the exception that is being handled."""
        if self._members:
            self._members._give_up(repr(sys.exception()))
