"""Ops that read and write by index."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .common import (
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


def index(values: Any) -> Array:
    return ints(values, pick([I32, I64]))


def octets(dims: Dims) -> Array:
    return rand(dims, np.uint8)


def coordinates() -> Iterator[Case]:
    for dtype in WIDTHS:
        x = rand((2, 2), dtype)
        yield "Gather", [x, index([1])], {}
        yield "GatherNd", [x, index([[1, 0]])], {}
        yield "TensorScatterUpdate", [x, index([[1, 0]]), rand((1,), dtype)], {}
        yield "SparseToDense", [ints([1]), ints([3]), rand((1,), dtype), rand((), dtype)], {}
    for dtype in [np.bool_, I32, np.float16, np.complex64]:
        yield "ScatterNd", [ints([[1], [1], [0]]), rand((3,), dtype), ints([3])], {}
    for kind, dtype in itertools.product(["Add", "Sub", "Min", "Max"], [np.int8, F32]):
        yield (
            f"TensorScatter{kind}",
            [rand((3,), dtype), index([[1], [2], [1]]), rand((3,), dtype)],
            {},
        )
    for lists, updates in [
        ([[1], [0]], (2, 3, 2)),
        ([[[1, 2]], [[0, 1]]], (2, 1, 2)),
        ([[1, 2, 1]], (1,)),
        ([1, 0], (2, 3, 2)),
        (np.zeros((0, 2)), (0, 2)),
        ([[2, 0], [1, 1]], (2, 2)),
        ([[0, -1]], (1, 2)),
        ([[0, 0, 0, 0]], (1,)),
        ([[0]], (1, 2, 3)),
        (0, (3, 2)),
    ]:
        for policy in ["", "IGNORE"]:
            x = octets((2, 3, 2))
            attrs = {"bad_indices_policy": policy}
            yield "GatherNd", [x, index(lists)], attrs
            yield "ScatterNd", [ints(lists), octets(updates), ints(x.shape)], attrs
            yield "TensorScatterUpdate", [x, index(lists), octets(updates)], attrs
    for dims, shape in [((2,), (2, 0)), ((0, 2), (1, 1)), ((0, 2), (0, 1)), ((), (0,))]:
        yield "GatherNd", [octets(dims), np.zeros(shape, I32)], {}
    yield "ScatterNd", [ints([[0]]), rand((1,)), ints([0])], {}

    for places, size, values in [
        (2, [3], ()),
        ([[0, 1], [1, 0]], [2, 2], (2,)),
        ([[1, 0], [0, 1]], [2, 2], ()),
        ([1, 1], [2], (2,)),
        ([2], [2], ()),
        ([0], [2, 2], ()),
        ([0], [2], (2,)),
        ([], [2], (0,)),
    ]:
        for validate in [False, True]:
            inputs = [ints(places, I64), ints(size, I64), octets(values), octets(())]
            yield "SparseToDense", inputs, {"validate_indices": validate}


def partitions() -> Iterator[Case]:
    stitches = ["DynamicStitch", "ParallelDynamicStitch"]
    for dtype in WIDTHS:
        yield "DynamicPartition", [rand((3,), dtype), ints([2, 0, 2])], {"num_partitions": 3}
        yield pick(stitches), [[ints([2, 0]), ints(1)], [rand((2,), dtype), rand((), dtype)]], {}
    for dims, ids in [
        ((2, 2, 3), [[0, 1], [1, 1]]),
        ((2, 3), [1, 0]),
        ((3,), 1),
        ((0, 2), []),
        ((2, 0), [0, 1]),
        ((2,), [0, 2]),
        ((2,), [-1, 0]),
        ((2,), [0]),
    ]:
        yield "DynamicPartition", [octets(dims), ints(ids)], {"num_partitions": 2}
    parts: list[tuple[list[Any], list[Dims]]] = [
        ([[[3, 0]], [1, 2]], [(1, 2, 2), (2, 2)]),
        ([[], []], [(0, 2), (0, 2)]),
        ([[0], [1]], [(1, 2), (1, 3)]),
        ([[0, 1]], [(1,)]),
        ([[-1, 0]], [(2,)]),
    ]
    for op, (indices, shapes) in itertools.product(stitches, parts):
        yield op, [[ints(it) for it in indices], [octets(dims) for dims in shapes]], {}
    yield "DynamicStitch", [[ints([0, 1]), ints([0])], [octets((2,)), octets((1,))]], {}


def sets() -> Iterator[Case]:
    for dtype in [np.int8, np.uint64, I32, np.float16, F32, object]:
        x = rand((4,), dtype)[RNG.integers(4, size=6)]
        yield from (
            (op, [x], {"out_idx": pick([I32, I64])}) for op in ["Unique", "UniqueWithCounts"]
        )
        yield "ListDiff", [x, x[:2]], {"out_idx": pick([I32, I64])}
    special = np.array([np.nan, 0.0, -0.0, np.nan, 1], F32)
    yield from (
        ("Unique", [x], {}) for x in [special, rand((5,), np.bool_), octets((0,)), octets((2, 2))]
    )
    yield from (("ListDiff", [special, x], {}) for x in [special[:2], special[:0], special[0]])


def cases() -> Iterator[Case]:
    yield from coordinates()
    yield from partitions()
    yield from sets()
