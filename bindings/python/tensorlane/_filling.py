"""Fetching into a `state_dict`, whose arrays are filled in place and whose plain values are replaced."""

import functools
import sys
import time
from collections.abc import Mapping, MutableMapping
from typing import Any

from . import _native
from ._errors import InvalidArgumentError, NotFoundError
from ._state_dicts import CONTAINERS, is_dtensor, is_plain, items

Parts = dict[str, _native.Part | None]


def _is_numpy_scalar(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic)


def _in_place_of(old: Any, fetched: Any) -> Any:
    """Numbers and bytes travel as tensors."""
    if not isinstance(fetched, _native.Tensor):
        return fetched
    if fetched.shape == ():
        return fetched.numpy()[()] if _is_numpy_scalar(old) else fetched.item()
    return bytes(fetched) if isinstance(old, bytes) else fetched


class _Filling:
    """What is to be read for the entries of `out` that `parts` names."""

    def __init__(self, held: _native.PublishedSet, parts: Parts) -> None:
        self.held = held
        self.parts = parts
        # By name: the entries at any depth that `parts` asks for, and the containers of other entries.
        self.found: set[str] = set()
        self.opened: set[str] = set()
        # By name: what to read into arrays, those arrays, and the plain values to read.
        self.wanted: Parts = {}
        self.arrays: dict[str, Any] = {}
        self.values: Parts = {}

    @functools.cached_property
    def published_containers(self) -> set[str]:
        names = self.held._names()
        return {name[:at] for name in names for at, it in enumerate(name) if it == "."} - {*names}

    def add(self, name: str, value: Any, is_wanted: bool = False, depth: int = 0) -> None:
        if name in self.parts:
            self.found.add(name)
            is_wanted = True
        part = self.parts.get(name)
        if isinstance(value, CONTAINERS) and (
            not is_plain(value, depth) or name in self.published_containers
        ):
            if part is not None:
                raise InvalidArgumentError(f"{name!r} is a container; give parts for its entries")
            if is_wanted and not value:
                raise NotFoundError(
                    f"{name!r} is empty in `out`, so the arrays that are published in it have no "
                    "place; for an optimizer that has not stepped, make `out` with "
                    "torch.distributed.checkpoint.state_dict.get_state_dict"
                )
            self.opened.add(name)
            for key, inner in items(value):
                self.add(f"{name}.{key}", inner, is_wanted, depth + 1)
        elif is_wanted:
            self._add_leaf(name, value, part)

    def _add_leaf(self, name: str, value: Any, part: _native.Part | None) -> None:
        if is_dtensor(value):
            from ._dtensors import destination

            if local := destination(self.held, name, value, part):
                self.wanted[name], self.arrays[name] = local
        elif is_plain(value, 0) or isinstance(value, bytes | complex) or _is_numpy_scalar(value):
            self.values[name] = part
        else:
            self.wanted[name] = part
            self.arrays[name] = value

    def replace(self, name: str, old: Any, values: dict[str, Any], results: dict[str, Any]) -> Any:
        """Gives the entry with its plain values replaced. Only a tuple is made anew for that."""
        new = _in_place_of(old, values[name]) if name in values else old
        if name in self.opened and isinstance(old, CONTAINERS):
            inner = {
                key: self.replace(f"{name}.{key}", it, values, results) for key, it in items(old)
            }
            if isinstance(old, tuple) and any(it is not old[key] for key, it in inner.items()):
                new = getattr(old, "_make", tuple)(inner.values())
            else:
                _store(old, inner)
        results[name] = new
        return new


def _store(container: Any, entries: Mapping[Any, Any]) -> None:
    for key, value in entries.items():
        if value is not container[key]:
            if not isinstance(container, MutableMapping | list):
                raise TypeError(f"{key!r} is no array, and its container cannot be changed")
            container[key] = value


def fetch_into(
    held: _native.PublishedSet,
    parts: Parts,
    out: Mapping[str, Any],
    device: Any,
    timeout: float | None,
) -> dict[str, Any]:
    """`fetch_all`, for the names in `parts`."""
    filling = _Filling(held, parts)
    for name, value in out.items():
        filling.add(name, value)
    fresh = {name: part for name, part in parts.items() if name not in filling.found}
    start = time.monotonic()
    values = held._fetch_all(filling.values, {}, None, timeout)
    if timeout is not None:
        timeout = max(0.0, timeout - (time.monotonic() - start))
    fetched = held._fetch_all(fresh | filling.wanted, filling.arrays, device, timeout)
    results: dict[str, Any] = {}
    _store(out, {name: filling.replace(name, it, values, results) for name, it in out.items()})
    return {name: fetched[name] if name in fresh else results[name] for name in parts}
