"""PyTorch calls this as it is imported, whether or not the program uses tensorlane."""

import sys
from typing import Any


def register() -> None:
    """Has the backend registered once a program names it.

    PyTorch 2.13 treats its own backends differently once there is any other. Later releases look for
    our other entry point, but only after the ranks have met, which under mpirun takes our help.
    """
    from torch import distributed

    if not distributed.is_available():
        return
    if "tensorlane" in sys.modules:
        return _register_now()
    parse = distributed.Backend.__new__

    def parse_and_register(cls: type, name: Any) -> Any:
        if isinstance(name, str) and "tensorlane" in name.lower():
            _register_now()
        return parse(cls, name)

    distributed.Backend.__new__ = staticmethod(parse_and_register)


def _register_now() -> None:
    from tensorlane import _torch

    _torch.register()
