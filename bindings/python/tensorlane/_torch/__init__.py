"""The backend of `torch.distributed`.

`calls` has PyTorch's methods. Each checks its arguments, and gives `sequence` one of the `plans`: the core's
collectives that make it up. `backend` puts those methods inside PyTorch's own process group, and `shell` makes
a process group of them where PyTorch is older than 2.14.
"""

from typing import Any

NAME = "tensorlane"


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    from . import joining

    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    joining.meet_under_any_launcher()


def _create(options: Any, _: Any) -> Any:
    import torch

    from . import group, holders, joining, watches
    from .backend import Backend
    from .shell import ProcessGroup

    holders.forward_methods()
    watches.let_callbacks_await_later_futures()
    # A nightly's version, such as 2.14.0.dev1, is less than its release's.
    kind = Backend if torch.__version__ >= "2.14.dev0" else ProcessGroup
    made = kind(joining.join(options), options.timeout)
    group.in_use.add(made)
    return made
