"""Calls on CUDA tensors that another thread makes, and that must follow their caller's kernels."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch


def gpu_of(tensors: Iterable[torch.Tensor | None]) -> torch.device | None:
    return next((it.device for it in tensors if it is not None and it.is_cuda), None)


@functools.cache
def _side_stream(device: torch.device, _group: str) -> Any:
    return torch.cuda.Stream(device)


def after_current_stream(
    device: torch.device | None, group: str, call: Callable[[], object]
) -> Callable[[], object]:
    """Gives `call` in a form for any thread. Its GPU work follows what the caller has queued by now,
    and has finished when it returns."""
    if device is None:
        return call
    queued = torch.cuda.current_stream(device).record_event()
    side = _side_stream(device, group)

    def call_on_side_stream() -> object:
        with torch.cuda.device(device), torch.cuda.stream(side):
            side.wait_event(queued)
            try:
                return call()
            finally:
                side.synchronize()

    return call_on_side_stream
