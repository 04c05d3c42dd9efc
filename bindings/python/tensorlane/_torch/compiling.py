"""Keeping `torch.compile` out of the backend, as it stays out of those that are written in C++."""

from types import FunctionType
from typing import Any, TypeVar

import torch

_Marked = TypeVar("_Marked")
_frames: Any = torch._C._dynamo.eval_frame


def not_compiled(entry: _Marked) -> _Marked:
    """For a function, or a class's methods, and all that they call.

    `torch.compiler.disable` would import the compiler, which takes a second, and slow each call.
    """
    skip = _frames._FrameAction.SKIP
    for function in vars(entry).values() if isinstance(entry, type) else [entry]:
        if isinstance(function, FunctionType):
            vars(function)["_torchdynamo_disable"] = True
            _frames.set_code_exec_strategy(
                function.__code__, _frames._FrameExecStrategy(skip, skip)
            )
    return entry
