"""A whole process group, for PyTorch before 2.14, where Python cannot make a backend.

PyTorch's dispatcher is not in between, so this does what that would.
"""

from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._errors import UnimplementedError
from .calls import Calls
from .compiling import not_compiled
from .joining import Membership

# Each of our methods, with the other names that releases have for it.
_METHODS = {
    "all_gather_single": ["_allgather_base"],
    "all_gather_single_coalesced": ["allgather_into_tensor_coalesced"],
    "all_to_all_single": ["alltoall_base"],
    "reduce_scatter_single": ["_reduce_scatter_base"],
    "reduce_scatter_single_coalesced": ["reduce_scatter_tensor_coalesced"],
    "allgather_coalesced": [],
    "alltoall": [],
    "gather": [],
    "recv": [],
    "recv_anysource": [],
    "reduce": [],
    "scatter": [],
    "send": [],
}
# Those whose other forms, such as `allreduce(tensor, op)`, PyTorch can turn into the one with options.
_OVERLOADED = (
    "allgather",
    "allreduce",
    "allreduce_coalesced",
    "barrier",
    "broadcast",
    "reduce_scatter",
)


@not_compiled
class ProcessGroup(Calls, dist.ProcessGroup):  # type: ignore[misc]
    # PyTorch asks these of a backend.
    supports_splitting = False
    supports_coalescing = False
    _device_types = (torch.device("cpu"), torch.device("cuda"))

    def __init__(self, membership: Membership, timeout: timedelta | None) -> None:
        super().__init__(membership, timeout)
        self._labels = {"name": "", "desc": "undefined"}

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def split_group(self, *_: Any, **__: Any) -> NoReturn:
        raise UnimplementedError("splitting or merging a group needs PyTorch 2.14; call new_group")

    merge_remote_group = split_group

    def _set_group_name(self, name: str) -> None:
        self._labels["name"] = name

    def _set_group_desc(self, desc: str) -> None:
        self._labels["desc"] = desc

    @property
    def group_name(self) -> str:
        return self._labels["name"]

    @property
    def group_desc(self) -> str:
        return self._labels["desc"]


def _awaited(argument: Any) -> Any:
    """The result of a functional collective has no memory until it has been waited for."""
    if isinstance(argument, list | tuple):
        return [_awaited(it) for it in argument]
    return argument.trigger_wait() if hasattr(argument, "trigger_wait") else argument


def _method(name: str) -> Any:
    ours = getattr(Calls, name)

    @not_compiled
    def call(group: ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        if name in _OVERLOADED:
            options = keywords.get("opts", arguments[-1] if arguments else None)
            if not hasattr(options, "timeout"):
                return getattr(dist.ProcessGroup, name)(group, *arguments, **keywords)
        return ours(group, *_awaited(arguments), **keywords)

    return call


for _name in *_METHODS, *_OVERLOADED:
    for _alias in _name, *_METHODS.get(_name, ()):
        setattr(ProcessGroup, _alias, _method(_name))
