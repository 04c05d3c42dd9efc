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
from .collectives import Collective, Follower, Footprint, Queued, Started
from .joining import Membership
from .plans import Then
from .profiling import Event, is_profiling
from .streams import after_current_stream, gpu_of
from .tensors import Tensors, overlap
from .timeouts import Deadline, seconds
from .watches import HELD_UP, Watch, Watches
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
        self._watches = Watches(self._check_time, self.give_up)
        # The number of the last asynchronous call, and of the last that came before the running callback.
        self._last = 0
        self._horizon = 0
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
        may_copy: bool = True,
    ) -> Work:
        """Has `plan(step, *arguments)` performed. It says if that `may_copy` its inputs as it begins."""
        timeout = seconds(getattr(options, "timeout", None), self.timeout)
        is_async = getattr(options, "asyncOp", True)
        event = Event(call, reads or writes) if is_profiling() else None
        self.count += 1
        results = writes if results is None else results
        if not is_async:
            work = Work(results, event)
            try:
                self._perform(timeout, plan, arguments)
            finally:
                work.end()
            return work
        if self.is_own_thread():
            # A callback's calls come next, so that every member has them in one order.
            error = self.attempt(lambda: self._perform(timeout, plan, arguments))
            return Work(results, event).end(error)
        footprint = Footprint(writes, reads)
        gpu = gpu_of([*writes, *reads])
        wrap = partial(after_current_stream, gpu, self._membership.name)
        with self._calling:
            try:
                members = self._resolve(timeout)
                # There is no telling what a callback will write.
                if self._must_wait(footprint) or (may_copy and self._watches):
                    queued = Queued(self, results, footprint, timeout, event)
                    later = wrap(lambda: self._perform(timeout, plan, arguments))
                    return self._queue(queued, self._last, later)
                work = Started(self, results, footprint, timeout, event)
                work.begin(members, lambda step: plan(step, *arguments), wrap)
            except BaseException as error:
                self.give_up()
                if not isinstance(error, Error):
                    raise
                return Work(results, event).end(error)
            self._add(work)
        if event:
            # The event ends with the call, and not when the program comes to wait.
            self.watch(work, lambda: None)
        return work

    def all_reduce_at_once(self, options: Any, tensor: Tensor, op: Any) -> bool:
        """The short cut for the commonest blocking call, if that has nothing to wait for."""
        members = self._members
        if options.asyncOp or not members or is_profiling() or options.timeout != _UNSET:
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
        """The core's group, which the first call makes."""
        if self._members is None:
            shared, name, ranks = self._membership
            self._members = shared.world.group(name, ranks, timeout=timeout)
        return self._members

    def _perform(
        self, timeout: float | None, plan: Callable[..., object], arguments: tuple[Any, ...]
    ) -> None:
        members = self._resolve(timeout)

        def step(call: str, *arguments: Any, then: Then = None, **options: Any) -> None:
            result = getattr(members, call)(*arguments, timeout=timeout, **options)
            if then:
                then(result)

        try:
            if members._is_started_work():
                self.settle_through(self._horizon, Deadline(timeout))
                plan(step, *arguments)
                return
            with self._calling:
                if self._unfinished or self._watches:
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

    def _add(self, work: Collective) -> None:
        self._last = work.number = self._last + 1
        self._unfinished.append(work)

    def _queue(self, work: Queued, after: int, call: Callable[[], object]) -> Queued:
        """Has `call` made once the calls up to the number `after` have ended."""

        def settle_and_call() -> None:
            self.settle_through(after, Deadline(None))
            call()

        members = self._resolve(work.time_allowed)
        self._add(work)
        try:
            work.begin(members, settle_and_call)
        except Error as error:
            work.end(error)
        return work

    def writer_of(self, tensors: Tensors) -> Collective | None:
        """The last call that comes before the caller's next, and may still write to one of these."""
        if not self._unfinished:
            return None
        last = self._horizon if self.is_own_thread() else self._last
        used = Footprint([], tensors).used
        earlier = (it for it in reversed(self._unfinished.copy()) if it.number <= last)
        writers = (it for it in earlier if overlap(it.footprint.written, used))
        return next((it for it in writers if not it.has_ended), None)

    def follow(
        self, earlier: Collective, tensors: Tensors, call: Callable[[], object], event: Event | None
    ) -> Collective:
        """Has `call`, which reads `tensors`, made after `earlier`, unless that fails."""

        def call_unless_failed() -> None:
            earlier.result()
            call()

        work = Follower(self, tensors, Footprint([], tensors), self.timeout, event)
        later = after_current_stream(gpu_of(tensors), self._membership.name, call_unless_failed)
        with self._calling:
            after = 0 if isinstance(earlier, Follower) else earlier.number
            return self._queue(work, after, later)

    def refuse(self) -> None:
        """A wrong call still takes its turn, or the others would match the next one with it."""
        with contextlib.suppress(Error):
            members = self._resolve(self.timeout)
            take_turn = partial(members._refuse, self.timeout)
            if self.is_own_thread():
                return take_turn()
            with self._calling:
                self._queue(Queued(self, [], Footprint([], []), self.timeout, None), 0, take_turn)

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
        if work.number > self._horizon and limit.timeout != 0 and self.is_own_thread():
            self.run_queue_until(work.is_ready)
        while not work.has_ended and (first := self._first()):
            self._await(first, limit)

    def run_queue_until(self, is_done: Callable[[], bool]) -> None:
        """Lets later calls go ahead of the callback that the group's thread is in, which waits for one."""
        while not is_done() and self._members and self._members._run_next():
            pass

    def settle_through(self, number: int, limit: Deadline) -> None:
        while (first := self._first()) and first.number <= number:
            self._await(first, limit)

    def _deadline_of(self, first: Collective) -> Deadline:
        """A call's own time runs from when the one before it has ended."""
        return Deadline(first.time_allowed, max(first.start, self._last_end))

    def _check_time(self) -> None:
        """Fails the group if the call that is under way has had its time, though nobody waits for it."""
        first = self._first()
        if first and self._deadline_of(first).left() == 0 and not first.is_ready():
            self._time_out(first.time_allowed)

    def _time_out(self, timeout: float | None) -> None:
        why = "" if self._watches.running_since is None else " " + HELD_UP
        if self._members:
            self._members._time_out(f"timed out after {timeout} s{why}")

    def _await(self, first: Collective, limit: Deadline) -> None:
        own = self._deadline_of(first)
        try:
            if first.ends_within(own if own.end < limit.end else limit):
                return
            if own.timeout is not None and own.end < limit.end:
                self._time_out(own.timeout)
                limit = own
                if first.ends_within(Deadline(_GRACE)):
                    return
        except BaseException:
            self.give_up()
            raise
        raise DeadlineExceededError(f"the call has not ended after {limit.timeout} s")

    def watch(self, work: Collective, announce: Callable[[], object]) -> None:
        """Later calls wait for `announce`, so that the calls that it makes come first."""

        watch = Watch(work, announce)
        horizon = self._last

        def settle_and_announce() -> None:
            self._horizon = max(self._horizon, horizon)
            self._conclude(work)
            self._watches.announce(watch)

        if self.is_own_thread():
            self._conclude(work)
            announce()
            return
        self._watches.add(watch)
        try:
            self._resolve(self.timeout)._start(settle_and_announce)
        except Error:
            settle_and_announce()

    def _conclude(self, work: Collective) -> None:
        """Ends it, with the error of the wait for it if that fails."""
        error = self.attempt(lambda: work.settle(Deadline(None)))
        if not work.has_ended:
            work.end(error)

    def finish(self, timeout: float | None) -> None:
        """Waits for the asynchronous calls so far, and for their callbacks."""
        limit = Deadline(timeout)
        if self.is_own_thread():
            return
        while first := self._first():
            self._await(first, limit)
        try:
            if self._members:
                self._members._drain(limit.left())
        except DeadlineExceededError:
            raise DeadlineExceededError(f"timed out after {timeout} s {HELD_UP}") from None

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
