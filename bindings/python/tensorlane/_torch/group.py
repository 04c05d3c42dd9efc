"""A group's life, from its making to the process's exit."""

import atexit
import contextlib
import sys
import weakref
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

from .. import _exit
from .._errors import Error
from . import NAME, transfers
from .compiling import not_compiled
from .joining import Membership
from .sequence import Sequence
from .timeouts import seconds

# How long an exit, which may be a failure, waits for calls that the program did not wait for.
_LAST_CALLS = 3.0


@not_compiled
class Group:
    """It comes before a class of PyTorch's among the bases, whose constructor takes a rank and a size."""

    def __init__(self, membership: Membership, timeout: timedelta | None) -> None:
        self._membership = membership
        self._world = membership.shared.world
        self._index = membership.ranks.index(self._world.rank)
        self._size = len(membership.ranks)
        super().__init__(self._index, self._size)  # type: ignore[call-arg]
        self._sequence = Sequence(membership, seconds(timeout, None))
        self._transfers = transfers.Transfers(membership, self._sequence)
        self._is_shut_down = False
        _GROUPS.add(self)

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Any:
        """They are new each time, since a split changes them."""
        return c10d.Backend.Options(NAME, timedelta(seconds=self._sequence.timeout or 0))

    def set_timeout(self, timeout: timedelta) -> None:
        self._sequence.timeout = seconds(timeout, None)

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence.count

    def _set_sequence_number_for_group(self) -> None:
        """The members all count from zero, and have nothing to agree on."""

    def _enable_collectives_timing(self) -> None:
        """As with Gloo, only the profiler times calls."""

    def _wait_for_pending_works(self) -> None:
        self._sequence.finish(None)

    def shutdown(self) -> None:
        if self._is_shut_down:
            return
        self._is_shut_down = True
        in_use.discard(self)
        has_failed = _is_failing()
        if has_failed:
            self._sequence.give_up()
        with contextlib.suppress(Error):
            self._sequence.finish(None)
        self._membership.shared.remove_group(self._membership, self._sequence.timeout, has_failed)

    def abort(self) -> None:
        self._world.abort("its process group was aborted")

    def _finish_at_exit(self) -> None:
        if self._world.closed:
            return
        with contextlib.suppress(Error):
            self._sequence.finish(0 if hasattr(sys, "last_value") else _LAST_CALLS)
        if self._transfers.has_deferred_sends():
            why = "a send was not made, since the collective before it had not ended; wait for both"
            self._world._report_undelivered(why)


def _is_failing() -> bool:
    """Whether the caller is cleaning up after an exception."""
    error = sys.exception()
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


# Under TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch keeps only a backend's C++ part.
in_use: set[Group] = set()
_GROUPS: weakref.WeakSet[Group] = weakref.WeakSet()


def _finish_all() -> None:
    for group in list(_GROUPS):
        group._finish_at_exit()


_exit.before_closing.append(_finish_all)


@atexit.register
def _stop_all() -> None:
    """A thread that is inside PyTorch as the interpreter ends would abort the process."""
    _exit.close_worlds()
    for group in list(_GROUPS):
        group._sequence.leave_thread()
    transfers.exiting.set()
    for thread in list(transfers.watchers):
        thread.join()
