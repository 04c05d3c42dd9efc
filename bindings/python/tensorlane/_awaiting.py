"""Awaiting a `Pending` under asyncio."""

import asyncio
import contextlib
from typing import Any

from ._native import Pending


async def result(pending: Pending) -> Any:
    if not pending.is_ready():
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake() -> None:
            # The loop may have closed since.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(ended.set)

        subscription = pending._subscribe(wake)
        try:
            if not pending.is_ready():
                await ended.wait()
        except asyncio.CancelledError:
            # A traceback can keep the receive alive, and it would then take the next one's array.
            pending._cancel_receive()
            raise
        finally:
            del subscription
    return pending.wait()
