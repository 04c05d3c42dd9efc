"""PyTorch calls this as it is imported, whether or not the program uses tensorlane."""

import sys


def register() -> None:
    # PyTorch treats its own backends differently once there is any other.
    if "tensorlane" in sys.modules:
        from tensorlane import _torch

        _torch.register()
