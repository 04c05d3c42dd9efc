"""Keeping a registered array's memory where it is.

A reference to the array does not do that. NumPy's `resize` ignores buffer exports, and PyTorch
replaces a storage's memory under every tensor that uses it.
"""

import contextlib
import sys
import weakref
from typing import Any, NoReturn

from ._errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError

# The attribute of a storage that refers, weakly, to what `_pin_storage` gave for it.
_PIN = "_tensorlane_pin"


def pin(array: Any) -> list[object]:
    """The memory under `array` is neither freed nor moved while the result lives."""
    numpy = sys.modules.get("numpy")
    torch = sys.modules.get("torch")
    pins: list[object] = []
    # Each turn goes from a view to what it is a view of.
    while array is not None and not any(array is it for it in pins):
        pins.append(array)
        if torch and isinstance(array, torch.Tensor):
            return [*pins, _pin_storage(torch, array.untyped_storage())]
        if isinstance(array, memoryview):
            array = array.obj
            continue
        if numpy and isinstance(array, numpy.ndarray):
            # NumPy never resizes an array that has a weak reference, even with refcheck=False.
            pins.append(weakref.ref(array))
        elif type(array).__name__ == "PyCapsule" and "dltensor" in repr(array):
            raise InvalidArgumentError(
                "an array from from_dlpack cannot keep its memory in place; "
                "register the array that it was made from"
            )
        else:
            # NumPy keeps no export of a buffer that it was given, so an mmap could be closed.
            with contextlib.suppress(TypeError):
                pins.append(memoryview(array))
        array = getattr(array, "base", None)
    return pins


def _pin_storage(torch: Any, storage: Any) -> object:
    if storage.nbytes() == 0:
        return None
    earlier = getattr(storage, _PIN, lambda: None)()
    if earlier is not None and earlier.data_ptr() == storage.data_ptr():
        return earlier
    pinned = _SharedStorage(storage) if storage.is_shared() else _take_memory(torch, storage)
    setattr(storage, _PIN, weakref.ref(pinned))
    return pinned


def _take_memory(torch: Any, storage: Any) -> object:
    """Gives a new storage that owns the memory, and leaves `storage` a view of that.

    A view cannot be resized, and `share_memory_` then frees only the view. This is never undone,
    because `numpy()` may since have come to rely on a storage that cannot be resized.
    """
    if not hasattr(storage, "_swap_data_ptr_"):
        raise UnimplementedError(
            f"PyTorch {torch.__version__} cannot keep a tensor's memory in place; "
            "use 2.13 or later, or make the tensor with world.empty(...).torch()"
        )
    owner = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )
    # A slice keeps the storage that it is of. In this order `storage` is whole between any two
    # steps, for other threads and after an interrupt.
    owner._swap_data_ptr_(owner[:])
    storage._swap_data_ptr_(owner)
    # The first slice had no allocator, which `storage.new()` needs.
    storage._swap_data_ptr_(owner[:])
    return owner


class _SharedStorage:
    """Keeps a storage in shared memory from moving, which only another sharing strategy makes it do.

    A view would not do here, since PyTorch would no longer know that its memory is shared.
    """

    def __init__(self, storage: Any) -> None:
        self.data_ptr = storage.data_ptr
        try:
            storage._get_shared_fd()
            moving = "_share_filename_cpu_"
        except RuntimeError:
            moving = "_share_fd_cpu_"
        setattr(storage, moving, _refuse_to_move)
        weakref.finalize(self, vars(storage).pop, moving, None)


def _refuse_to_move() -> NoReturn:
    raise FailedPreconditionError(
        "a registered tensor cannot move to another sharing strategy; close its registration first"
    )
