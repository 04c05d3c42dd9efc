"""What CUDA arrays need that DLPack does not give. It is imported when the first one is seen."""

import contextlib
import ctypes
import sys
from pathlib import Path
from typing import Any

# DLPack's number for the default stream, which is also the driver's.
_DEFAULT_STREAM = 1


def stream_of(array: Any) -> int | None:
    """The stream on which the program is using the array's library, if that says."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return int(torch.cuda.current_stream(array.device).cuda_stream) or _DEFAULT_STREAM
    try:
        stream = array.__cuda_array_interface__.get("stream")
    except (AttributeError, TypeError, ValueError, RuntimeError):
        # That interface has no bfloat16 or float8.
        return None
    return None if stream is None else int(stream) or _DEFAULT_STREAM


def _load_nvrtc() -> None:
    """PyTorch and CuPy install it beside themselves, where the library path does not lead."""
    for name in "libnvrtc-builtins.so.1[23].*", "libnvrtc.so.1[23]":
        for folder in sys.path:
            for path in Path(folder).glob(f"nvidia/*/lib/{name}"):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(path))


_load_nvrtc()
