"""Closing the process's worlds at its exit.

Python does not tell its handlers the exit status. So they only begin to close, and the library waits
for the receivers inside `exit`, if the status is 0.
"""

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from . import _native
from ._errors import FailedPreconditionError, UnavailableError

# How long a daemon thread's traceback is held back, in case this rank is about to leave too.
_LAST_MOMENTS = 2.0

_worlds: list[_native.World] = []
_process = 0
# What may still have something to send.
before_closing: list[Callable[[], None]] = []


def close_at_exit(world: _native.World) -> None:
    global _process
    _worlds[:] = [*(it for it in _worlds if not it.closed and _process == os.getpid()), world]
    _process = os.getpid()
    _quiet_daemon_threads()
    multiprocessing = sys.modules.get("multiprocessing")
    if _native.is_forked_child() or (multiprocessing and multiprocessing.parent_process()):
        _close_in_os_exit()


@atexit.register
def close_worlds() -> None:
    if _process != os.getpid():
        return
    for finish in before_closing:
        finish()
    for world in _worlds:
        if not world.closed:
            world._close_unattended()
    if not _worlds[-1]._finish_callbacks():
        # The interpreter cannot be finalised under a callback.
        _worlds[-1]._report_undelivered("waiting at exit for a callback to return: timed out")
        sys.stdout.flush()
        os._exit(1)


@functools.cache
def _close_in_os_exit() -> None:
    """A child of `multiprocessing` leaves by `os._exit`, which calls no handler of any kind."""
    leave = os._exit

    def _exit(status: int) -> NoReturn:
        try:
            if status == 0 and _process == os.getpid():
                close_worlds()
                # Unlike the library's own wait, this one lets signal handlers run.
                for world in _worlds:
                    world._serve(None)
            status = _native.close_before_exit(status)
        except BaseException:  # noqa: BLE001
            _worlds[-1]._report_undelivered("its wait for its receivers was interrupted")
            status = 1
        leave(status)

    os._exit = _exit


@functools.cache
def _quiet_daemon_threads() -> None:
    """A daemon thread that waits for a rank is meant to end with the job, and needs no traceback."""
    report = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if failure.thread and failure.thread.daemon:
            error = failure.exc_value
            if isinstance(error, FailedPreconditionError | UnavailableError):
                time.sleep(0 if _has_left() else _LAST_MOMENTS)
                if _has_left():
                    return
        report(failure)

    threading.excepthook = hook


def _has_left() -> bool:
    return all(world.closed for world in _worlds)
