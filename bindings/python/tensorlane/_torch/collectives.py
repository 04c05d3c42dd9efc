"""The works of asynchronous collectives."""

import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._errors import DeadlineExceededError, Error
from .._native import Group, Pending
from .plans import Then
from .profiling import Event
from .tensors import Extents, Tensors, extents_of, overlap
from .timeouts import Deadline
from .work import Work

if TYPE_CHECKING:
    from .sequence import Sequence


class Footprint:
    """The tensors that a call writes, and those that it only reads."""

    def __init__(self, writes: Tensors, reads: Tensors) -> None:
        self._writes = writes
        self._reads = reads

    @functools.cached_property
    def written(self) -> Extents:
        return extents_of(self._writes)

    @functools.cached_property
    def used(self) -> Extents:
        return sorted(self.written + extents_of(self._reads))

    def conflicts_with(self, other: "Footprint") -> bool:
        return overlap(self.written, other.used) or overlap(self.used, other.written)


class Collective(Work):
    """One of a sequence's calls, which end in order."""

    def __init__(
        self,
        sequence: "Sequence",
        results: Tensors,
        footprint: Footprint,
        timeout: float | None,
        event: Event | None,
    ) -> None:
        super().__init__(results, event)
        self._sequence = sequence
        self.footprint = footprint
        self.time_allowed = timeout
        self.start = time.monotonic()
        # Its place in the sequence.
        self.number = 0

    def is_ready(self) -> bool:
        """Whether it would end with no wait."""
        return self.has_ended

    def run_queue_until(self, is_done: Callable[[], bool]) -> None:
        self._sequence.run_queue_until(is_done)

    def ends_within(self, limit: Deadline) -> bool:
        """Waits for it, once the calls before it have ended."""
        raise NotImplementedError

    def settle(self, limit: Deadline) -> None:
        self._sequence.settle(self, limit)

    def watch(self, announce: Callable[[], object]) -> None:
        self._sequence.watch(self, announce)

    def may_await_future(self) -> bool:
        return not self._sequence.is_own_thread()


class Started(Collective):
    """Its steps are the core's schedules. Whoever first waits for it gives their results to the plan."""

    def begin(self, members: Group, plan: Callable[[Any], object], wrap: Any) -> None:
        """`wrap` makes a function of the caller's fit to be called on any thread."""
        self._members = members
        self._steps: list[tuple[Pending, Then]] = []
        self._concluding = threading.Lock()
        plan(self._start_step)
        has_more = any(then for _, then in self._steps)
        self._conclude = wrap(self._hand_over) if has_more else self._hand_over

    def _start_step(self, call: str, *arguments: Any, then: Then = None, **options: Any) -> None:
        pending = getattr(self._members, "start_" + call)(*arguments, **options)
        self._steps.append((pending, then))

    def _hand_over(self) -> None:
        for pending, then in self._steps:
            result = pending.wait()
            if then:
                then(result)

    def is_ready(self) -> bool:
        return self.has_ended or all(pending.is_ready() for pending, _ in self._steps)

    def ends_within(self, limit: Deadline) -> bool:
        if self.has_ended:
            return True
        if not all(_is_ready_within(pending, limit) for pending, _ in self._steps):
            return False
        with self._concluding:
            if not self.has_ended:
                self.end(self._sequence.attempt(self._conclude))
                self._steps = []
                del self._conclude
        return True


def _is_ready_within(pending: Pending, limit: Deadline) -> bool:
    try:
        pending.wait(limit.left())
    except DeadlineExceededError:
        # That may be the call's own failure.
        return pending.is_ready()
    except Error:
        pass
    return True


class Queued(Collective):
    """It is made on the group's thread, since it must not begin before some calls have ended."""

    def begin(self, members: Group, call: Callable[[], object]) -> None:
        self._done = threading.Event()

        def run() -> None:
            self.end(self._sequence.attempt(call))
            self._done.set()

        members._start(run)

    def ends_within(self, limit: Deadline) -> bool:
        return self.has_ended or self._done.wait(limit.left())


class Follower(Queued):
    """A send. It may end before calls that it does not depend on, which may depend on it."""

    def settle(self, limit: Deadline) -> None:
        if self._sequence.is_own_thread():
            return super().settle(limit)
        if limit.timeout is None:
            limit = Deadline(self.time_allowed)
        if not self.ends_within(limit):
            raise DeadlineExceededError(
                f"the collective before the send has not ended after {limit.timeout} s"
            )
