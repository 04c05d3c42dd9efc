"""What asynchronous calls give, and the thread that makes collective ones."""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _exit
from .._errors import DeadlineExceededError
from .._native import Pending

Tensors = list[torch.Tensor]


def seconds(timeout: timedelta | None, default: float | None) -> float | None:
    """PyTorch says that there is no timeout with zero or less."""
    return timeout.total_seconds() if timeout and timeout > timedelta() else default


class Work(dist.Work):  # type: ignore[misc]
    """A call that ends in `tensors`. `give_up` is called if a wait for it is interrupted."""

    def __init__(self, tensors: Tensors, give_up: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._tensors, self._give_up = tensors, give_up
        self._error: BaseException | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._future: Any = None

    def perform(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:  # noqa: BLE001
            self._error = error
        with self._lock:
            self._ended.set()
            future = self._future
        if future:
            future.set_result(None)

    def settle(self, timeout: float | None = None) -> None:
        try:
            has_ended = self._ended.wait(timeout)
        except BaseException:
            self._give_up()
            raise
        if not has_ended:
            raise DeadlineExceededError(f"the call has not ended after {timeout} s")

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.settle(seconds(timeout, None))
        self.result()
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> Tensors:
        if self._error:
            raise self._error
        return self._tensors

    def get_future(self) -> Any:
        with self._lock:
            if self._future is None:
                self._future = torch.futures.Future()
                if self._ended.is_set():
                    self._future.set_result(None)
        # C++ sees the error of a callback, but would take that of `set_exception` for a result.
        return self._future.then(lambda _: self.result())


class Transfer(Work):
    """It needs no thread. `finish` takes a timeout, and gives the other end's rank."""

    def __init__(
        self, tensors: Tensors, finish: Callable[[float | None], int], timeout: float | None
    ) -> None:
        super().__init__(tensors)
        self._finish, self._timeout, self._source = finish, timeout, -1
        self._turn = threading.Lock()

    def settle(self, timeout: float | None = None) -> None:
        with self._turn:
            if self._ended.is_set():
                return
            try:
                self._source = self._finish(self._timeout if timeout is None else timeout)
            except DeadlineExceededError:
                raise
            except Exception as error:  # noqa: BLE001
                self._error = error
            self.perform(lambda: None)

    def is_completed(self) -> bool:
        try:
            self.settle(0)
        except DeadlineExceededError:
            return False
        return True

    def get_future(self) -> Any:
        raise NotImplementedError("a send or a receive has no future; wait for it")

    def _source_rank(self) -> int:
        return self._source


def first_ready(receives: dict[int, Pending], timeout: float | None) -> int:
    """The rank whose receive has ended."""
    start, nap = time.monotonic(), 1e-5
    while True:
        for rank, receive in receives.items():
            if receive.is_ready():
                return rank
        if timeout is not None and time.monotonic() - start >= timeout:
            raise DeadlineExceededError(f"receiving from any rank: timed out after {timeout} s")
        time.sleep(nap := min(2 * nap, 1e-3))


class Background:
    """Makes calls in order, on a thread that starts with the first.

    The callbacks of a call's future run there too, and the calls that they make come next.
    """

    def __init__(self) -> None:
        self._calls: queue.Queue[tuple[Work, Callable[[], object]] | None] = queue.Queue()
        self._thread: threading.Thread | None = None
        _ALL.add(self)

    def start(self, work: Work, call: Callable[[], object]) -> None:
        if threading.current_thread() is self._thread:
            return work.perform(call)
        if self._thread is None:
            # An ordinary thread would be waited for before the world is closed, which ends its call.
            self._thread = threading.Thread(target=self._serve, name="tensorlane", daemon=True)
            self._thread.start()
        return self._calls.put((work, call))

    def drain(self) -> None:
        if self._calls.unfinished_tasks and threading.current_thread() is not self._thread:
            self._calls.join()

    def stop(self) -> None:
        if self._thread:
            self._calls.put(None)
            self._thread.join()
            self._thread = None

    def _serve(self) -> None:
        while item := self._calls.get():
            item[0].perform(item[1])
            del item
            self._calls.task_done()
        self._calls.task_done()


_ALL: weakref.WeakSet[Background] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is inside PyTorch as the interpreter ends would abort the process."""
    _exit.close_worlds()
    for background in list(_ALL):
        background.stop()
