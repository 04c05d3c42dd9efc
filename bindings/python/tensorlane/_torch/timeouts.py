"""PyTorch's timeouts, in seconds."""

import threading
import time
from datetime import timedelta

_ZERO = timedelta()


def seconds(timeout: timedelta | None, default: float | None) -> float | None:
    """PyTorch says that there is no timeout with zero or less."""
    return timeout.total_seconds() if timeout and timeout > _ZERO else default


class Deadline:
    """One timeout for several waits."""

    def __init__(self, timeout: float | None, start: float | None = None) -> None:
        start = time.monotonic() if start is None else start
        self.timeout = timeout
        self.end = start + (threading.TIMEOUT_MAX if timeout is None else timeout)

    def left(self) -> float | None:
        if self.timeout is None:
            return None
        return min(max(0, round(self.end - time.monotonic(), 3)), threading.TIMEOUT_MAX)
