"""Sends and receives. The library matches them, in the order in which they were posted."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from .._errors import DeadlineExceededError, Error
from .._native import Pending
from .work import Deadline, Tensors, Work, copy, seconds


class Transfer(Work):
    """It needs no thread. Whoever waits for it finishes it."""

    def __init__(self, tensors: Tensors, pending: Pending, timeout: float | None) -> None:
        super().__init__(tensors)
        self._pending = pending
        self._timeout = timeout
        self._turn = threading.Lock()

    def _finish(self, timeout: float | None) -> None:
        self._pending.wait(timeout)

    def settle(self, timeout: float | None = None) -> None:
        deadline = Deadline(self._timeout if timeout is None else timeout)
        left = deadline.left()
        if not self._turn.acquire(timeout=-1 if left is None else min(left, threading.TIMEOUT_MAX)):
            raise DeadlineExceededError(f"the transfer has not ended after {left} s")
        try:
            if not self._ended.is_set():
                self._finish(deadline.left())
                self._ended.set()
        except DeadlineExceededError:
            raise
        except Error as error:
            # What a signal's handler raises passes by, and the transfer goes on.
            self._error = error
            self._ended.set()
        finally:
            self._turn.release()

    def is_completed(self) -> bool:
        try:
            self.settle(0)
        except DeadlineExceededError:
            return False
        return True

    def get_future(self) -> Any:
        raise NotImplementedError("a send or a receive has no future; wait for it")


class Receive(Transfer):
    """`post` starts a receive into a vector. `ranks` are the members' ranks in the world."""

    def __init__(
        self,
        tensors: Tensors,
        post: Callable[[torch.Tensor], Pending],
        ranks: list[int],
        timeout: float | None,
    ) -> None:
        out = tensors[0].detach()
        self._is_in_place = out.is_contiguous()
        self._vector = out.view(-1) if self._is_in_place else out.new_empty(out.numel())
        self._post = post
        self._ranks = ranks
        self._is_posted = True
        super().__init__(tensors, post(self._vector), timeout)

    def _finish(self, timeout: float | None) -> None:
        if not self._is_posted:
            self._pending = self._post(self._vector)
            self._is_posted = True
        self._pending.wait(timeout)
        if not self._is_in_place:
            copy(self._tensors[0], self._vector)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A traceback keeps its frames' variables, and must not keep a receive ahead of the retry."""
        is_bounded = seconds(timeout, None) is not None
        had_ended = self._ended.is_set()
        try:
            return super().wait(timeout)
        except BaseException as error:  # noqa: BLE001
            if not had_ended and self._turn.acquire(blocking=False):
                # With no timeout this may be `dist.recv`, whose frame has the work.
                has_arrived = self._pending._source() is not None
                if (has_arrived or not is_bounded) and self._pending._cancel():
                    # Another wait posts it again.
                    self._is_posted = False
                    self._ended.clear()
                self._turn.release()
            del self
            raise error.with_traceback(None) from None

    def _source_rank(self) -> int:
        source = self._pending._source()
        return -1 if source is None else self._ranks.index(source)
