"""What probes give."""

from typing import Any, NamedTuple


class Header(NamedTuple):
    """The dtype and shape of an array that is waiting, as a `Tensor` would have them."""

    dtype: Any
    shape: tuple[int, ...]


class Envelope(NamedTuple):
    """The same, with the rank that sent it."""

    source: int
    dtype: Any
    shape: tuple[int, ...]


Header.__module__ = Envelope.__module__ = "tensorlane"
