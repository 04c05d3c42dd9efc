"""What asynchronous calls give."""

import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import DeadlineExceededError, InvalidArgumentError
from .streams import gpu_of

Tensors = list[torch.Tensor]


def seconds(timeout: timedelta | None, default: float | None) -> float | None:
    """PyTorch says that there is no timeout with zero or less."""
    return timeout.total_seconds() if timeout and timeout > timedelta() else default


def copy(into: torch.Tensor, source: torch.Tensor) -> None:
    if into.dtype != source.dtype or into.numel() != source.numel():
        shown = [f"{it.dtype}{list(it.shape)}" for it in (source, into)]
        raise InvalidArgumentError(f"it is {shown[0]}, but the destination is {shown[1]}")
    # That mode is the calling thread's, and this may be another.
    with torch.inference_mode(into.is_inference()):
        into.detach().copy_(source.reshape(into.shape))


class Deadline:
    """One timeout for all the steps of a call."""

    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        return None if self._end is None else max(0, round(self._end - time.monotonic(), 3))


def _extent(tensor: torch.Tensor) -> range:
    """The addresses among which its elements are."""
    if tensor.layout is not torch.strided or not tensor.numel():
        return range(0)
    last = sum(
        (count - 1) * step for count, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


class Work(dist.Work):  # type: ignore[misc]
    """A call that ends in `tensors`. `give_up` is called if a wait for it is interrupted."""

    def __init__(self, tensors: Tensors, give_up: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._tensors, self._give_up = tensors, give_up
        self.is_read_only = False
        self._error: BaseException | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._future: Any = None
        self._followers: deque[tuple[Work, Callable[[], object]]] = deque()

    def perform(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:  # noqa: BLE001
            self._error = error
        while True:
            with self._lock:
                if not self._followers:
                    self._ended.set()
                    future = self._future
                    break
                follower, next_call = self._followers.popleft()
            # After a failure, its input is not what the program meant.
            follower.perform(self.result if self._error else next_call)
        if future:
            future.set_result(None)

    def fail(self, error: Exception) -> None:
        self._error = error
        self.perform(lambda: None)

    def follow_with(self, follower: "Work", call: Callable[[], object]) -> bool:
        """Has `follower` performed as the last part of this, unless this has ended."""
        with self._lock:
            if not self._ended.is_set():
                self._followers.append((follower, call))
            return not self._ended.is_set()

    def may_write(self, tensor: torch.Tensor) -> bool:
        theirs = _extent(tensor)
        is_writing = not self.is_read_only and not self._ended.is_set()
        extents = [_extent(it) for it in self._tensors if is_writing]
        return any(max(it.start, theirs.start) < min(it.stop, theirs.stop) for it in extents)

    def has_followers(self) -> bool:
        return bool(self._followers)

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
                # With a device, PyTorch orders the kernels of its callbacks before a waiter's.
                gpu = gpu_of(self._tensors)
                self._future = torch.futures.Future(devices=[gpu] if gpu else None)
                if self._ended.is_set():
                    self._future.set_result(None)
        # C++ sees the error of a callback, but would take that of `set_exception` for a result.
        return self._future.then(lambda _: self.result())
