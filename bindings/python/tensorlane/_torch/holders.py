"""Reaching our work through the holder that PyTorch's C++ gives the program in its place.

Before PyTorch 2.16 a holder passes on only `wait` and `get_future`. So `is_completed` would never be true,
and a receive from any rank would not know its source. `is_success` and `exception` are still not passed on.
"""

import contextlib
import functools
import threading
from typing import Any

import torch
import torch.distributed as dist

from .compiling import not_compiled

# Each method of a holder's, and our work's for it. A future must stay the same object.
_METHODS = {
    "is_completed": "is_completed",
    "is_success": "is_success",
    "exception": "exception",
    "result": "result",
    "source_rank": "source_rank",
    "_source_rank": "source_rank",
    "get_future": "future",
}
_get_future = dist.Work.get_future
# `OpType::UNKNOWN`, which a holder has and the works of PyTorch's own backends do not.
_NO_OP_TYPE = 100

NO_FUTURE: Any = torch.futures.Future()


class _Asking(threading.local):
    # While `_held_by` asks, what has answered.
    found: list[Any] | None = None


_asking = _Asking()


def is_asked_for(work: Any) -> bool:
    """Whether this call of the work's `get_future` is only to find it."""
    if _asking.found is None:
        return False
    _asking.found.append(work)
    return True


def _held_by(holder: Any) -> Any:
    if type(holder) is not dist.Work or holder._get_op_type() != _NO_OP_TYPE:
        return None
    found: list[Any] = []
    _asking.found = found
    try:
        # Another backend's work may have no future.
        with contextlib.suppress(Exception):
            _get_future(holder)
    finally:
        _asking.found = None
    return found[0] if found else None


@functools.cache
def forward_methods() -> None:
    for name in _METHODS:
        setattr(dist.Work, name, _forwarded(name))


def _forwarded(name: str) -> Any:
    theirs = getattr(dist.Work, name)

    @not_compiled
    @functools.wraps(theirs)
    def method(work: Any) -> Any:
        ours = _held_by(work)
        return getattr(ours, _METHODS[name])() if ours is not None else theirs(work)

    return method
