"""What the families make their cases of."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Dims = Sequence[int]
# An op, its arguments in order (a list of arrays for a list argument), and its attributes.
Case = tuple[str, list[Any], dict[str, Any]]

RNG = np.random.default_rng()

F32 = np.float32
I32 = np.int32
I64 = np.int64
SIGNED: list[Any] = [np.int8, np.int16, I32, I64]
INTS: list[Any] = [*SIGNED, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS: list[Any] = [np.float16, ml_dtypes.bfloat16, F32, np.float64]
COMPLEX: list[Any] = [np.complex64, np.complex128]
REALS = INTS + FLOATS
NUMBERS = REALS + COMPLEX
EVERY = [*NUMBERS, np.bool_, object]
# Ops that only move elements tell dtypes apart by width alone.
WIDTHS: list[Any] = [np.bool_, np.float16, F32, I64, np.complex128, object]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-3, -0.29, 0.31, 100.0, -100.0]

BROADCASTS: list[tuple[Dims, Dims]] = [
    ((), ()),
    ((), (3,)),
    ((2, 3), ()),
    ((1,), (1, 1)),
    ((2, 3), (3,)),
    ((3,), (2, 3)),
    ((2, 1), (1, 3)),
    ((2, 3), (2, 1)),
    ((2, 1, 3), (2, 1)),
    ((2, 1, 2, 1, 2), (2, 1, 2, 1)),
    ((0, 3), (1, 3)),
    ((2, 0), ()),
    ((2, 3), (2,)),
    ((0,), (2,)),
]


def rand(dims: Dims, dtype: Any = F32) -> Array:
    """Integers span their whole range, so that arithmetic on them wraps around."""
    if dtype in INTS:
        limits = np.iinfo(dtype)
        return np.asarray(RNG.integers(limits.min, limits.max, dims, dtype, endpoint=True))
    if dtype is object:
        words = [RNG.bytes(int(RNG.integers(4))) for _ in range(int(np.prod(dims)))]
        return np.array(words, object).reshape(dims)
    values: Array = RNG.standard_normal(dims)
    if dtype in COMPLEX:
        values = values + 1j * RNG.standard_normal(dims)
    return np.asarray(values > 0 if dtype is np.bool_ else values).astype(dtype)


def ints(values: Any, dtype: Any = I32) -> Array:
    return np.array(values, dtype)


def pick(options: Sequence[Any]) -> Any:
    return options[int(RNG.integers(len(options)))]


def reseed(seed: int) -> None:
    RNG.bit_generator.state = np.random.default_rng(seed).bit_generator.state
