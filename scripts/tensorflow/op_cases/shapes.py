"""Ops that describe, change and fill shapes."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .common import (
    BROADCASTS,
    F32,
    I32,
    I64,
    NUMBERS,
    RNG,
    WIDTHS,
    Array,
    Case,
    Dims,
    ints,
    pick,
    rand,
)

SHAPES: list[Dims] = [(), (0,), (1, 3), (2, 1, 0), (2, 1, 3, 1)]


def index(values: Any) -> Array:
    return ints(values, pick([I32, I64]))


def octets(dims: Dims) -> Array:
    return rand(dims, np.uint8)


def descriptions() -> Iterator[Case]:
    for dims in SHAPES:
        x = rand(dims, pick([np.uint8, np.float32, object]))
        yield from ((op, [x], {"out_type": pick([I32, I64])}) for op in ["Shape", "Size"])
        yield "Rank", [x], {}
    yield from (
        ("ShapeN", [[octets(dims) for dims in SHAPES]], {"out_type": it}) for it in [I32, I64]
    )
    pairs = [*BROADCASTS, ((1, 2), (1, 2)), ((1, 1, 2), (1, 2)), ((0, 1), (1, 0))]
    for op, (a, b) in itertools.product(["BroadcastArgs", "BroadcastGradientArgs"], pairs):
        dtype = pick([I32, I64])
        yield op, [ints(a, dtype), ints(b, dtype)], {}
    yield "BroadcastArgs", [ints(2), ints([2])], {}
    for axis, dtype in itertools.product([0, 1, -1, 2], [I32, I64]):
        yield "ConcatOffset", [ints(axis), list(ints([[2, 3], [2, 0], [2, 5]], dtype))], {}
    yield "ConcatOffset", [ints(0), [ints([2]), ints([2, 1])]], {}
    for order in [RNG.permutation(9), [], [0, 0], [0, 2], [-1, 0], 0]:
        yield "InvertPermutation", [index(order)], {}


def reshapings() -> Iterator[Case]:
    for dims in SHAPES:
        yield from (("ExpandDims", [octets(dims), index(at)], {}) for at in [0, -1, 2, -3, [1]])
        for listed in [[], [1], [0], [-1, 1, 3]]:
            yield "Squeeze", [octets(dims)], {"squeeze_dims": listed}
        yield from (("EnsureShape", [octets(dims)], {"shape": it}) for it in [None, [None, 3]])
    yield "ExpandDims", [octets((2,)), ints([0, 1])], {}
    yield from ((op, [rand((2,))], {}) for op in ["Snapshot", "PreventGradient"])
    for dims, (source, target) in itertools.product(
        [(), (2, 4), (0, 4), (3,)],
        [(F32, I32), (I64, np.int16), (np.uint8, I32), (np.complex64, I32)],
    ):
        yield "Bitcast", [rand(dims, source)], {"type": target}


def fills() -> Iterator[Case]:
    for dtype in WIDTHS:
        yield "Fill", [index([2, 2]), rand((), dtype)], {}
        yield "ZerosLike", [rand((2,), dtype)], {}
        yield "Tile", [rand((2, 1), dtype), index([2, 2])], {}
        yield "BroadcastTo", [rand((2, 1), dtype), index([2, 2])], {}
        yield "OneHot", [ints([1, 0]), ints(2), rand((), dtype), rand((), dtype)], {}
        yield "Empty", [ints([2])], {"dtype": dtype, "init": True}
    yield from (("OnesLike", [rand((2,), dtype)], {}) for dtype in [*NUMBERS, np.bool_])
    yield from (
        (op, [octets(dims)], {}) for op in ["OnesLike", "ZerosLike"] for dims in [(), (0, 2)]
    )
    for size in [[], [0, 2], [-1], 3, [[2]]]:
        yield "Fill", [index(size), rand(())], {}
    yield from (("Fill", [ints([2]), rand(dims)], {}) for dims in [(1,), (2,)])
    yield "Empty", [ints([-1])], {"dtype": F32, "init": True}
    for dims in SHAPES:
        for _ in range(4):
            yield "Tile", [octets(dims), index(RNG.choice([0, 1, 1, 2, 2, 3], len(dims)))], {}
    yield from (("Tile", [octets((2,)), ints(counts)], {}) for counts in [[-1], [1, 1], 2, [9]])
    for a, b in BROADCASTS:
        yield from (("BroadcastTo", [octets(x), index(y)], {}) for x, y in [(a, b), (b, a)])
    yield "BroadcastTo", [octets((3, 1)), ints([2, 3, 7])], {}
    for dims, axis in itertools.product([(), (4,), (2, 3), (0,)], [-1, 0, 1, 2, -2]):
        indices = ints(RNG.integers(-1, 4, dims)).astype(pick([np.uint8, np.int8, I32, I64]))
        yield "OneHot", [indices, ints(3), octets(()), octets(())], {"axis": axis}
    for depth in [0, -1, [2]]:
        yield "OneHot", [ints([0]), ints(depth), rand(()), rand(())], {}


def joins() -> Iterator[Case]:
    for dtype in WIDTHS:
        x = rand((2, 2), dtype)
        yield "Pack", [list(x)], {"axis": 1}
        yield "Unpack", [x], {"num": 2, "axis": pick([0, 1])}
        yield "SplitV", [x, index([1, -1]), ints(1)], {"num_split": 2}
        yield "Slice", [x, *index([[0, 1], [-1, 1]])], {}
        yield "ReverseV2", [x, index([1])], {}
        yield "Roll", [x, index([1]), index([1])], {}
        yield "Select", [rand((2,), np.bool_), x, x[::-1]], {}
        yield "ConjugateTranspose", [x, index([1, 0])], {}
    for dims, axis in itertools.product([*SHAPES[:3], (7, 2)], [0, 1, -1, -3]):
        yield "Pack", [[octets(dims) for _ in range(pick([1, 2, 3]))]], {"axis": axis}
        yield "Unpack", [octets((*dims, 2))], {"num": 2, "axis": axis}
    yield "Pack", [[octets((2,)), octets((1, 2))]], {}
    yield from (("Concat", [ints(at), [octets((6, 2)), octets((6, 1))]], {}) for at in [0, 1])
    for sizes, axis in itertools.product(
        [[1, 0, 3], [-1, 4], [2, -1, 1], [4], [-1, -1], [1, 2], [5, -1], [-2, 6]], [0, -1]
    ):
        yield "SplitV", [octets((4, 4)), index(sizes), ints(axis)], {"num_split": len(sizes)}
    yield "SplitV", [octets((4,)), ints([4]), ints(0)], {"num_split": 2}
    for _ in range(30):
        dims = list(RNG.integers(1, 5, RNG.integers(4)))
        begin = RNG.integers(0, 2, len(dims))
        size = RNG.choice([-1, -1, 0, 1, 1, 2, 3], len(dims))
        yield "Slice", [octets(dims), ints(begin), ints(size)], {}
    for spec in [([-1], [1]), ([0], [-2]), ([3], [0]), ([0, 0], [1, 1]), (0, 1)]:
        yield "Slice", [octets((2,)), *map(ints, spec)], {}
    for dims, axes in itertools.product(
        [(2, 3, 5), (2, 0, 1)], [[], [0], [-1], [0, 2], [1, -2], [3]]
    ):
        yield "ReverseV2", [octets(dims), ints(axes)], {}
    for shift, at in [(1, 0), (-7, -1), ([1, 2, 2], [0, 1, 1]), (1, 2), ([1], [0, 1])]:
        yield "Roll", [octets((2, 3)), ints(shift), ints(at)], {}
    for flags, no in itertools.product([(), (2,), (3,), (2, 3), (2, 1)], [(2, 3), (3,)]):
        yield "Select", [rand(flags, np.bool_), octets((2, 3)), octets(no)], {}


def margins() -> Iterator[Case]:
    modes = [{"mode": "REFLECT"}, {"mode": "SYMMETRIC"}]
    for dtype in WIDTHS:
        x = rand((2,), dtype)
        paddings = index([[1, 1]])
        yield "Pad", [x, paddings], {}
        yield "PadV2", [x, paddings, rand((), dtype)], {}
        yield "MirrorPad", [x, paddings], pick(modes)
    for _ in range(25):
        dims = RNG.integers(1, 5, RNG.integers(4))
        paddings = ints(RNG.choice([0, 0, 1, 1, 2], (len(dims), 2)))
        yield "Pad", [octets(list(dims)), paddings], {}
        yield "MirrorPad", [octets(list(dims)), paddings], pick(modes)
        yield "MirrorPadGrad", [octets(list(dims + paddings.sum(1))), paddings], pick(modes)
    yield "MirrorPadGrad", [rand((6,)), index([[1, 2]])], modes[0]
    yield "Pad", [octets((0, 2)), ints([[1, 1], [0, 1]])], {}
    for op, wrong in itertools.product(["Pad", "MirrorPad"], [[[-1, 0]], [1, 1], [[0, 0]] * 2]):
        yield op, [octets((2,)), ints(wrong)], {} if op == "Pad" else modes[0]
    yield "PadV2", [rand((2,)), ints([[1, 0]]), rand((1,))], {}


def blocks() -> Iterator[Case]:
    for dims, block, edges in [
        ((2, 4, 1), [2], [[0, 0]]),
        ((4, 3, 2, 2), [2, 2], [[1, 0], [1, 1]]),
        ((6, 2, 5), [1, 3], [[0, 1], [0, 1]]),
        ((3, 3), [2], [[0, 0]]),
        ((2, 2), [2], [[3, 3]]),
        ((0, 2), [2], [[0, 0]]),
        ((2, 2), [0], [[0, 0]]),
        ((2, 2), [2], [[-1, 1]]),
        ((2,), [2], [[0, 0]]),
    ]:
        for op in ["SpaceToBatchND", "BatchToSpaceND"]:
            yield op, [rand(dims, pick([np.uint8, np.float16])), index(block), index(edges)], {}
    for op, shape in itertools.product(
        ["SpaceToDepth", "DepthToSpace"], [(1, 2, 4, 4), (2, 1, 3, 8), (1, 2, 2, 3), (2, 2, 4)]
    ):
        yield op, [octets(shape)], {"block_size": 2}
    for lens, (batch, time) in itertools.product(
        [[3, 0, 2], [1, 4, 1], [1, 2]], [(0, 1), (2, 0), (1, 1)]
    ):
        yield (
            "ReverseSequence",
            [octets((3, 3, 3)), index(lens)],
            {"batch_dim": batch, "seq_dim": time},
        )


def diagonals() -> Iterator[Case]:
    for below, above in [(0, 0), (-1, 0), (0, -1), (1, 2), (3, 4), (4, 0), (0, 5)]:
        yield "MatrixBandPart", [octets((2, 3, 4)), *index([below, above])], {}
    yield from (
        ("MatrixBandPart", [rand(dims), ints(0), ints(0)], {}) for dims in [(2,), (0, 2), (4, 2)]
    )
    for k, packed in [
        (0, (3,)),
        ([-1], (2,)),
        ([-1, 2], (4, 3)),
        ([2, 3], (2, 2)),
        (4, (1,)),
        ([1, 0], (2, 3)),
    ]:
        for align in ["RIGHT_LEFT", pick(["LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"])]:
            x = octets((2, 3, 4))
            values = octets((2, *packed))
            attrs = {"align": align}
            yield "MatrixDiagPartV3", [x, ints(k), octets(())], attrs
            yield "MatrixSetDiagV3", [x, values, ints(k)], attrs
            sizes = pick([[-1, -1], [3, 4], [-1, 5], [3, -1]])
            yield "MatrixDiagV3", [values, ints(k), *ints(sizes), octets(())], attrs
    yield "MatrixDiagV3", [rand((3,)), *ints([0, -1, -1]), rand(())], {}


def cases() -> Iterator[Case]:
    yield from descriptions()
    yield from reshapings()
    yield from fills()
    yield from joins()
    yield from margins()
    yield from blocks()
    yield from diagonals()
