"""A `state_dict` as the flat list of arrays that a published set is.

Containers are flattened into dotted names. A DTensor becomes its local tensor and that one's place in
the whole. What holds no array travels as JSON, and never as a pickle, which could run code.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from . import _native
from ._errors import InternalError, InvalidArgumentError

JSON = "json"
_MAX_VALUE = 1 << 20
_MAX_DEPTH = 64
_SCALARS = (type(None), bool, int, float, str)
CONTAINERS = (Mapping, list, tuple)


class Entry(NamedTuple):
    name: str
    array: Any
    # The index of its first element in the whole tensor, and that one's shape.
    shard: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    encoding: str = ""


def items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def is_plain(value: Any, depth: int) -> bool:
    """Whether it holds no array."""
    if depth > _MAX_DEPTH:
        raise InvalidArgumentError(f"an entry is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, CONTAINERS):
        return all(is_plain(it, depth + 1) for _, it in items(value))
    return isinstance(value, _SCALARS)


def _leaves(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if not isinstance(name, str):
        raise TypeError(f"the name {name!r} is not a string")
    if isinstance(value, CONTAINERS) and not is_plain(value, depth):
        for key, inner in items(value):
            yield from _leaves(f"{name}.{key}", inner, depth + 1)
    else:
        yield name, value


def _tagged(value: Any) -> Any:
    """JSON has no tuples, and only strings as keys."""
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged(it)] for key, it in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_tagged(it) for it in value]}
    return [_tagged(it) for it in value] if isinstance(value, list) else value


def _untagged(tagged: dict[str, Any]) -> Any:
    return tuple(tagged["tuple"]) if "tuple" in tagged else dict(tagged["dict"])


def _encode(name: str, value: Any) -> bytes:
    try:
        text = json.dumps(_tagged(value)).encode()
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name!r} is neither an array nor a plain value: {error}") from None
    if len(text) > _MAX_VALUE:
        raise InvalidArgumentError(
            f"{name!r} takes {len(text)} bytes; past {_MAX_VALUE}, publish it as an array"
        )
    return text


def decode(name: str, encoding: str, text: _native.Tensor) -> Any:
    try:
        if encoding != JSON:
            raise ValueError(f"the encoding {encoding!r} is unknown")
        return json.loads(bytes(text), object_hook=_untagged)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InternalError(f"the value of {name!r} is malformed: {error}") from None


def _is_number(value: Any) -> bool:
    """Whether a scalar tensor can hold it."""
    return isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63)


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _memory_of(array: Any) -> Any:
    """What tied weights have in common, although a `state_dict` has an object for each."""
    torch = sys.modules.get("torch")
    if torch is None or type(array) is not torch.Tensor or array.layout != torch.strided:
        return id(array)
    view = (array.dtype, array.shape, array.stride(), array.is_conj(), array.is_neg())
    return (array.device, array.data_ptr(), view)


def entries(state: Mapping[str, Any]) -> list[Entry]:
    """What to publish. Entries that are the same memory have the same object."""
    found = []
    arrays: dict[Any, Any] = {}
    for name, value in (leaf for item in state.items() for leaf in _leaves(*item)):
        shard = None
        if is_dtensor(value):
            from ._dtensors import local_shard

            if (local := local_shard(name, value)) is None:
                continue
            shard = (local.offset, tuple(value.shape))
            value = local.tensor
        elif is_plain(value, 0) and not _is_number(value):
            found.append(Entry(name, _encode(name, value), encoding=JSON))
            continue
        found.append(Entry(name, arrays.setdefault(_memory_of(value), value), shard))
    return found
