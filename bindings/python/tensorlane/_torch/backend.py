"""The backend inside one of PyTorch's own process groups, from PyTorch 2.14."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

from . import joining, plans
from .calls import Calls
from .compiling import not_compiled
from .timeouts import seconds


@not_compiled
class Backend(Calls, c10d.Backend):  # type: ignore[misc]
    # In PyTorch 2.14, reading one of these that is not set here overflows the stack.
    supports_coalescing = False
    supports_reconfigure = False
    supports_shrinking = False
    supports_splitting = False
    supports_time_estimate = False
    supports_window = False

    # The last backend that was split off or merged, with its store.
    _derived: tuple[Any, "Backend"] | None = None

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        """Any barrier that times out names the ranks that have not come."""
        options = c10d.BarrierOptions()
        options.asyncOp = False
        options.timeout = getattr(opts, "timeout", opts) or timedelta()
        self._sequence.run("monitored_barrier", options, [], [], plans.barrier)

    def split(self, store: Any, ranks: list[int], opts: Any) -> "Backend | None":
        """PyTorch splits a group that also has NCCL, when that is bound to a device."""
        if self._index not in ranks:
            return None
        shared, _, members = self._membership
        name = f"{opts.group_name} {ranks}"
        part = [members[it] for it in ranks]
        return self._derive(store, opts, lambda: shared.add_group(name, part))

    def merge(self, store: Any, opts: Any, rank: int, size: int) -> "Backend":
        arguments = store, opts.group_name, rank, size, seconds(opts._timeout, None)
        return self._derive(store, opts, lambda: joining.join_apart(*arguments))

    def _derive(self, store: Any, opts: Any, join: Callable[[], joining.Membership]) -> "Backend":
        """PyTorch asks once for each kind of device, and keeps the first."""
        if self._derived is None or self._derived[0] is not store:
            self._derived = store, Backend(join(), opts._timeout)
        return self._derived[1]
