"""What asynchronous calls give."""

import sys
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import DeadlineExceededError, InvalidArgumentError
from . import holders
from .compiling import not_compiled
from .profiling import Event
from .streams import gpu_of
from .tensors import Tensors
from .timeouts import Deadline, seconds


@not_compiled
class Work(dist.Work):  # type: ignore[misc]
    """A call that ends in `tensors`. Each kind has its own `settle` and `watch`."""

    is_transfer = False

    def __init__(self, tensors: Tensors, event: Event | None = None) -> None:
        super().__init__()
        self.tensors = tensors
        self.has_ended = False
        self._event = event
        self._error: BaseException | None = None
        self._future: Any = None
        # It is set once the future has its result, before any callback of the program's runs.
        self._announced: threading.Event | None = None

    def settle(self, limit: Deadline) -> None:
        """Waits until the call has ended, or raises `DeadlineExceededError` and leaves it going on."""

    def watch(self, announce: Any) -> None:
        """Has another thread call `announce()` once the call has ended."""
        raise NotImplementedError

    def may_await_future(self) -> bool:
        """Whether the thread that watches the call is another."""
        return True

    def end(self, error: BaseException | None = None) -> "Work":
        self._error = error
        if self._event:
            self._event.end()
        self.has_ended = True
        return self

    def _settle_and_announce(self, limit: Deadline) -> None:
        """As with Gloo, a call that is seen to have ended has a future that is done."""
        self.settle(limit)
        if self._announced and self.may_await_future() and not self._announced.wait(limit.left()):
            raise DeadlineExceededError(f"the call has not ended after {limit.timeout} s")

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._settle_and_announce(Deadline(seconds(timeout, None)))
        self.result()
        return True

    def is_completed(self) -> bool:
        try:
            self._settle_and_announce(Deadline(0))
        except DeadlineExceededError:
            return False
        return True

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> Tensors:
        if self._error:
            raise self._error
        return self.tensors

    def source_rank(self) -> int:
        raise InvalidArgumentError("only a receive has a source")

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> Any:
        if holders.is_asked_for(self):
            return holders.NO_FUTURE
        is_half = bool(self.tensors) and self.tensors[0].dtype is torch.float16
        if is_half and not self.is_transfer and _is_asked_by_cpp():
            # DDP's C++ hook for float16 needs a future of a list of tensors. Python can make only one
            # that is done already.
            self.wait()
            return torch._C.fork(self.result)
        return self.future()

    def has_future(self, future: Any) -> bool:
        return future is self._future

    def future(self) -> Any:
        with _MAKING_FUTURES:
            if self._future is not None:
                return self._future
            # With a device, PyTorch orders its callbacks' kernels after those that were queued when it was
            # given tensors, and before a waiter's.
            gpu = gpu_of(self.tensors)
            ended: Any = torch.futures.Future(devices=[gpu] if gpu else None)
            # C++ sees the error of a callback, but would take that of `set_exception` for a result.
            # Until then the callback holds this work, in a circle that Python cannot see.
            self._future = ended.then(lambda _: self.result())
            if self.has_ended:
                ended.set_result(self.tensors)
                return self._future
            announced = self._announced = threading.Event()
            self._future.add_done_callback(lambda _: announced.set())
        self.watch(lambda: ended.set_result(self.tensors))
        return self._future


_MAKING_FUTURES = threading.RLock()


def _is_asked_by_cpp() -> bool:
    """Whether the nearest Python code that has led to `get_future`, if any has, makes no such call."""
    caller = sys._getframe(1).f_back
    return caller is None or "get_future" not in caller.f_code.co_names
