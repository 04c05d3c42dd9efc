"""A call's event in PyTorch's profiler."""

import torch

from . import NAME
from .tensors import Tensors

is_profiling = torch.autograd._profiler_enabled


class Event:
    """It is named as Gloo's are, such as "tensorlane:all_reduce". Any thread may end it."""

    def __init__(self, call: str, inputs: Tensors) -> None:
        self._handle = torch.autograd._record_function_with_args_enter(f"{NAME}:{call}", *inputs)

    def end(self) -> None:
        torch.autograd._record_function_with_args_exit(self._handle)
