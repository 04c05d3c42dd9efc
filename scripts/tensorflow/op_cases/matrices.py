"""Diagonals and decompositions, which initialisers use, and the gradients of sparse embeddings."""

import itertools
from collections.abc import Iterator

import numpy as np

from .common import F32, I32, I64, Case, Dims, ints, pick, rand


def cases() -> Iterator[Case]:
    for dtype in [F32, I64, np.complex128]:
        yield "Diag", [rand((2, 3), dtype)], {}
        yield "DiagPart", [rand((2, 3, 2, 3), dtype)], {}
    shapes: list[Dims] = [(), (0,), (3,), (3, 3), (2, 3), (0, 0)]
    yield from ((op, [rand(dims)], {}) for op in ["Diag", "DiagPart"] for dims in shapes)

    shapes = [(3,), (1, 1), (4, 4), (5, 2), (2, 5), (2, 3, 2), (0, 2, 2), (0, 3)]
    for dims, full in itertools.product(shapes, [False, True]):
        yield "Qr", [rand(dims, pick([F32, np.float64]))], {"full_matrices": full}
    yield "Qr", [np.triu(rand((3, 3)))], {}

    for name, version in itertools.product(["Mean", "SqrtN", "Sum"], ["", "V2"]):
        op = f"SparseSegment{name}Grad{version}"
        ids = ints([0, 0, 0, 2], pick([I32, I64]))
        for dtype in [np.float16, F32, np.float64]:
            yield op, [rand((3, 2), dtype), ints([4, 1, 4, 0], pick([I32, I64])), ids, ints(6)], {}
        yield op, [rand((3,)), ints([4, 1, 6, 0]), ids, ints(6)], {}
        yield op, [rand((2, 2)), ints([4, 1, 4, 0]), ids, ints(6)], {}
        yield op, [rand((3, 2)), ints([4, 1]), ids, ints(6)], {}
