"""The futures of a group's collectives that have yet to be given their results."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._errors import DeadlineExceededError
from .collectives import Collective
from .compiling import not_compiled

# How often the guard looks.
_PERIOD = 0.25
HELD_UP = (
    "behind a future's callback. The group's later calls begin once that has returned, so it must "
    "wait for them only by their own works or futures"
)


class Watch(NamedTuple):
    work: Collective
    # It gives the future its result, and so runs its callbacks.
    announce: Callable[[], object]


class _Running(threading.local):
    # Those whose callback this thread is in.
    watches: "Watches | None" = None


_running = _Running()


class Watches:
    """The group's thread takes them in order.

    A wait for a future has no timeout, and that thread may be held up by a call or by a callback. So a guard
    thread calls `check_time` while any is waiting, and fails those that a callback holds up for too long.
    """

    def __init__(self, check_time: Callable[[], None], give_up: Callable[[], None]) -> None:
        self._check_time = check_time
        self._give_up = give_up
        self._waiting: deque[Watch] = deque()
        self._lock = threading.RLock()
        # When the callback that is running began.
        self.running_since: float | None = None
        self._is_guarded = False

    def __bool__(self) -> bool:
        return bool(self._waiting) or self.running_since is not None

    def add(self, watch: Watch) -> None:
        with self._lock:
            if not self._is_guarded:
                threading.Thread(target=self._guard, name="tl-guard", daemon=True).start()
                self._is_guarded = True
            self._waiting.append(watch)

    def announce(self, watch: Watch) -> None:
        """Unless the guard has. It may be called inside another's callback."""
        outer = self.running_since, _running.watches
        with self._lock:
            if watch not in self._waiting:
                return
            self.running_since = time.monotonic()
            self._waiting.remove(watch)
        _running.watches = self
        try:
            watch.announce()
        finally:
            self.running_since, _running.watches = outer

    def work_of(self, future: Any) -> Collective | None:
        with self._lock:
            return next((it.work for it in self._waiting if it.work.has_future(future)), None)

    def _guard(self) -> None:
        while True:
            time.sleep(_PERIOD)
            with self._lock:
                if not self._waiting:
                    self._is_guarded = False
                    return
                since = self.running_since
                allowed = self._waiting[0].work.time_allowed
                overdue = []
                if since is not None and allowed is not None and time.monotonic() > since + allowed:
                    overdue = list(self._waiting)
                    self._waiting.clear()
            if overdue:
                self._fail(overdue, f"timed out after {allowed} s {HELD_UP}")
            else:
                self._check_time()

    def _fail(self, overdue: list[Watch], why: str) -> None:
        try:
            raise DeadlineExceededError(why)
        except DeadlineExceededError as error:
            for watch in overdue:
                if not watch.work.has_ended:
                    watch.work.end(error)
            self._give_up()
        for watch in overdue:
            watch.announce()


@functools.cache
def let_callbacks_await_later_futures() -> None:
    """Only the thread that is in the callback can end those, so its wait must do that first."""
    theirs = torch._C.Future.wait

    @not_compiled
    @functools.wraps(theirs)
    def wait(future: Any) -> Any:
        watches = _running.watches
        if watches is not None and (work := watches.work_of(future)):
            work.run_queue_until(future.done)
        return theirs(future)

    torch._C.Future.wait = wait
