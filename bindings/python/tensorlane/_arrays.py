"""The parts of handling arrays that need NumPy's own calls. NumPy is imported only for its arrays."""

import functools
import importlib
import json
import math
import struct
import sys
from typing import Any

from ._errors import InternalError, InvalidArgumentError


def describe_record(given: Any) -> tuple[int, str] | None:
    """The size of a structured dtype, and the text in which its fields travel."""
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return None
    try:
        dtype = numpy.dtype(given)
    except TypeError:
        return None
    if not issubclass(dtype.type, numpy.void) or dtype.subdtype:
        return None
    if dtype.hasobject:
        raise TypeError(f"the dtype {dtype} is not supported, since it holds objects")
    return dtype.itemsize, _text_of(dtype)


@functools.lru_cache(256)
def _text_of(dtype: Any) -> str:
    return "" if dtype.names is None else json.dumps(_plain(dtype), separators=(",", ":"))


def _plain(dtype: Any) -> Any:
    """A dtype as a name, as `[dtype, shape]`, or as the dictionary that `numpy.dtype` takes."""
    if dtype.subdtype:
        return [_plain(dtype.base), dtype.shape]
    if dtype.names is None:
        # The dtypes of ml_dtypes are known only by their names.
        return dtype.name if dtype.isbuiltin == 2 else dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    plain = {
        "names": dtype.names,
        "formats": [_plain(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }
    if any(len(field) > 2 for field in fields):
        plain["titles"] = [field[2] if len(field) > 2 else None for field in fields]
    return plain


def _dtype_of(plain: Any) -> Any:
    import numpy

    if isinstance(plain, list):
        return numpy.dtype((_dtype_of(plain[0]), tuple(plain[1])))
    if isinstance(plain, dict):
        return numpy.dtype(plain | {"formats": [_dtype_of(it) for it in plain["formats"]]})
    if plain[0].isalpha():
        importlib.import_module("ml_dtypes")
    return numpy.dtype(plain)


@functools.lru_cache(256)
def record_dtype(size: int, fields: str | None) -> Any:
    """The inverse of `describe_record`. Records from C or Rust have no fields, and are plain bytes."""
    if fields is None:
        return f"V{size}"
    dtype = _dtype_of(json.loads(fields))
    if dtype.hasobject or dtype.itemsize != size:
        raise InternalError(f"{size} bytes cannot be of the dtype {dtype}")
    return dtype


def bits_of(array: Any, is_record: bool) -> Any:
    """The same memory as unsigned integers. A record's bytes are a new last axis."""
    import numpy

    array = numpy.asarray(array)
    if is_record:
        return array[..., None].view(numpy.uint8)
    return array.view(f"u{array.itemsize}")


def from_bits(bits: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """The inverse of `bits_of`."""
    import numpy

    is_named = isinstance(dtype, str) and not dtype.startswith("V")
    return numpy.ndarray(shape, _dtype_of(dtype) if is_named else dtype, buffer=bits)


def check_whole_records(array: Any) -> None:
    """Refuses a destination like `records[["x", "z"]]`, whose gaps are other fields."""
    array = getattr(array, "__tensorlane_array__", array)
    whole = getattr(getattr(array, "base", None), "dtype", None)
    if not hasattr(whole, "names") or array.dtype.names is None or whole == array.dtype:
        return
    if _covered(array.dtype) < array.dtype.itemsize and not _has_only_padding(array.dtype, whole):
        raise InvalidArgumentError(
            "the destination has only some fields of a structured array, and the others would be "
            "overwritten; receive into a new array, and assign that"
        )


def _covered(dtype: Any) -> int:
    """The bytes of a record that are in one of its fields."""
    return sum(dtype[name].itemsize for name in dtype.names)


def _has_only_padding(dtype: Any, whole: Any) -> bool:
    """Whether the gaps in a view's records hold nothing, given the dtype of the array that it is a view of."""
    import numpy

    if whole.names is not None:
        return _has_field(whole, dtype)
    # NumPy does not remember the views in between, so only a C struct's own gaps are trusted.
    padded = numpy.dtype([(name, dtype[name]) for name in dtype.names], align=True)
    return bool(dtype.isalignedstruct and dtype == padded)


def _has_field(whole: Any, dtype: Any) -> bool:
    fields = [whole[name].base for name in whole.names or ()]
    return any(field == dtype or _has_field(field, dtype) for field in fields)


def start_of(out: Any, shape: tuple[int, ...]) -> Any:
    """The first elements of `out` under this shape. They are a view, if `out` is contiguous."""
    count = math.prod(shape)
    if type(out).__module__.startswith("numpy"):
        # A subclass such as `matrix` may not take every shape.
        out = sys.modules["numpy"].asarray(out)
    if hasattr(out, "reshape"):
        return out.reshape(-1)[:count].reshape(shape)
    view: Any = memoryview(out)
    if view.ndim == 1 and (len(shape) == 1 or count == 0 or not view.contiguous):
        return view[:count]
    if not view.c_contiguous:
        view = memoryview(view.tobytes()).cast(view.format.lstrip("@=<"))
    start = view.cast("B")[: count * view.itemsize]
    return start.cast(view.format.lstrip("@=<"), shape) if count else start


def number_in(tensor: Any, code: str) -> Any:
    """The one element of a tensor with this format in the buffer protocol."""
    if code.startswith("Z"):
        return complex(*struct.unpack(f"2{code[1]}", tensor))
    return struct.unpack(code, tensor)[0]
