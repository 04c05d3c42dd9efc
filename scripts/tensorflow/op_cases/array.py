"""Ops that make, move and describe elements."""

import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from .common import (
    BROADCASTS,
    EVERY,
    F32,
    I32,
    I64,
    RNG,
    WIDTHS,
    Array,
    Case,
    Dims,
    ints,
    pick,
    rand,
)


def sharing() -> Iterator[Case]:
    for op, dtype in itertools.product(["Identity", "StopGradient"], WIDTHS):
        yield op, [rand((2,), dtype)], {}
    yield "PlaceholderWithDefault", [rand((2,))], {"shape": [None]}
    yield "NoOp", [], {}
    for dtype in EVERY:
        one = rand((), dtype)
        # A whole array, one value repeated, a list whose last value repeats, and nothing.
        for value, dims in [
            (rand((2, 2), dtype), (2, 2)),
            (one, (2, 3)),
            (one, ()),
            (one, (0,)),
        ]:
            proto = tf.make_tensor_proto(value if dims != (0,) else rand(dims, dtype), shape=dims)
            yield "Const", [], {"value": proto, "dtype": dtype}
        proto = tf.make_tensor_proto(rand((2,), dtype), shape=(5,))
        yield "Const", [], {"value": proto, "dtype": dtype}


def selections() -> Iterator[Case]:
    for dtype in WIDTHS:
        yield (
            "SelectV2",
            [rand((2, 3), np.bool_), rand((3,), dtype), rand((2, 1), dtype)],
            {},
        )
    for a, b in BROADCASTS:
        for flags, yes, no in [(a, b, ()), (b, a, b), ((), a, b)]:
            yield "SelectV2", [rand(flags, np.bool_), rand(yes), rand(no)], {}


def rearrangements() -> Iterator[Case]:
    for dtype in WIDTHS:
        x = rand((2, 4), dtype)
        yield "Reshape", [x, ints([4, -1], I64)], {}
        yield "Transpose", [x, ints([1, 0], I64)], {}
        yield "ConcatV2", [[x, rand((2, 1), dtype)], ints(1, I64)], {}
        yield from (("Split", [ints(axis), x], {"num_split": 2}) for axis in [0, 1])
        yield "GatherV2", [x, ints([3, 0, 3], I64), ints(1, I64)], {}
        yield "StridedSlice", [x, *ints([[1, 3], [2, 0], [1, -2]], I64)], {}

    sizes = [
        [6],
        [-1],
        [3, -1, 1],
        [4, -1],
        [-1, -1],
        [5],
        [-2, 3],
        [[6]],
        6,
        [],
        [0, -1],
    ]
    for dims, size in itertools.product([(2, 3), (1,), (0, 3)], sizes):
        yield "Reshape", [rand(dims, np.uint8), ints(size)], {}

    orders = [
        *itertools.permutations(range(3)),
        (0, 0, 1),
        (0, 1),
        (0, 1, 3),
        (-1, 0, 1),
    ]
    for dims, order in itertools.product([(2, 3, 4), (3, 1, 2), (2, 0, 1)], orders):
        yield "Transpose", [rand(dims, np.uint8), ints(order)], {}
    yield "Transpose", [rand(()), ints([])], {}
    yield "Transpose", [rand((2, 19, 35), np.uint8), ints([0, 2, 1])], {}
    yield "Transpose", [rand((2, 3, 2, 2, 2), np.uint8), ints([4, 1, 3, 0, 2])], {}

    groups: list[list[Dims]] = [
        [(2, 3), (2, 3), (2, 3)],
        [(2, 1), (2, 0), (2, 2)],
        [(1, 2), (3, 2)],
        [(0, 2), (0, 2)],
        [(2,), (2, 1)],
        [(2, 1, 2), (2, 3, 2)],
        [(), ()],
    ]
    for group, axis in itertools.product(groups, [0, 1, -1, 2]):
        yield "ConcatV2", [[rand(dims, np.int16) for dims in group], ints(axis)], {}
    for dims, axis, ways in itertools.product(
        [(6, 4), (1, 2, 3), (0, 2), ()], [0, 1, -1], [1, 2, 3]
    ):
        yield "Split", [ints(axis), rand(dims, np.int16)], {"num_split": ways}

    picks: list[Dims] = [(), (3,), (2, 2), (2, 3, 1), (0,)]
    for shape, axis, batch in itertools.product(picks, [0, 1, -1, 3], [0, 1, 2, -1]):
        indices = ints(RNG.integers(2, size=shape), pick([np.int16, I32, I64]))
        yield (
            "GatherV2",
            [rand((2, 3, 2), np.uint8), indices, ints(axis)],
            {"batch_dims": batch},
        )
    for dims, index in [((3,), 3), ((3,), -1), ((0, 2), 0), ((2, 0), 1), ((), 0)]:
        yield "GatherV2", [rand(dims), ints([index]), ints(0)], {}


def sliced(x: Array, begin: Array, end: Array, steps: Array, masks: dict[str, int]) -> Array | None:
    try:
        return np.asarray(tf.strided_slice(x, begin, end, steps, **masks))
    except tf.errors.InvalidArgumentError:
        return None


def slices() -> Iterator[Case]:
    for _ in range(300):
        dims = RNG.choice([0, 1, 2, 3, 4], RNG.integers(5), p=[0.04, 0.16, 0.3, 0.3, 0.2])
        count = int(RNG.integers(len(dims) + 2))
        begin = RNG.integers(-3, 3, count)
        end = RNG.integers(-5, 6, count)
        steps = RNG.choice([1, 1, 1, 1, 1, 2, 3, -1, -1, -2], count)
        odds = {
            "begin": 0.5,
            "end": 0.6,
            "ellipsis": 0.12,
            "new_axis": 0.2,
            "shrink_axis": 0.15,
        }
        masks = {
            f"{name}_mask": sum(1 << bit for bit in range(count) if RNG.random() < chance)
            for name, chance in odds.items()
        }
        x = np.arange(np.prod(dims), dtype=np.uint8).reshape(dims)
        yield "StridedSlice", [x, ints(begin), ints(end), ints(steps)], masks
        if (part := sliced(x, begin, end, steps, masks)) is not None and RNG.random() < 0.3:
            yield "StridedSliceGrad", [*map(ints, [dims, begin, end, steps]), part], masks
    for dtype, shape in [*((it, (2,)) for it in WIDTHS), (F32, (3,))]:
        yield "StridedSliceGrad", [*ints([[4], [3], [0], [-2]], I64), rand(shape, dtype)], {}
    huge = 2**62
    for spec in [
        (0, 2, 0),
        (-huge, huge, 1),
        (huge, -huge, -1),
        (1, 3, huge),
        (2, 0, -huge),
    ]:
        yield "StridedSlice", [rand((3, 2)), *ints(spec, I64)[:, None]], {}
    yield "StridedSlice", [rand((3, 2)), ints([0, 0]), ints([1]), ints([1])], {}


def cases() -> Iterator[Case]:
    yield from sharing()
    yield from selections()
    yield from rearrangements()
    yield from slices()
