"""Matrix products and layers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .common import (
    COMPLEX,
    F32,
    FLOATS,
    I32,
    I64,
    NUMBERS,
    REALS,
    SPECIAL,
    Array,
    Case,
    Dims,
    ints,
    pick,
    rand,
)


def activations() -> Iterator[Case]:
    for op, dtypes in (
        dict.fromkeys(["Relu", "Relu6"], REALS)
        | dict.fromkeys(["Softmax", "LogSoftmax", "LeakyRelu", "Elu", "Selu"], FLOATS)
        | dict.fromkeys(["Softplus", "Softsign", "L2Loss"], FLOATS)
    ).items():
        yield from ((op, [rand((2, 5), dtype)], {}) for dtype in dtypes)
        yield from ((op, [rand(dims)], {}) for dims in [(), (0,), (0, 2), (2, 0), (2, 1, 19)])
        yield from ((op, [np.array(SPECIAL, dtype)], {}) for dtype in FLOATS)
        yield op, [rand((2,), np.bool_)], {}
    yield "Softmax", [rand((3,), I32)], {}
    yield (
        "Softmax",
        [np.array([[1e4, 9999], [-np.inf, 0], [-np.inf] * 2, [-1e9, 2]], F32)],
        {},
    )
    yield "LeakyRelu", [rand((5,))], {"alpha": 1.5}
    yield "LeakyReluGrad", [rand((5,)), rand((5,))], {"alpha": -0.5}
    features = np.array([*SPECIAL[1:], 6.0], F32)
    for name in ["Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign"]:
        op = f"{name}Grad"
        for dtype in REALS if name.startswith("Relu") else FLOATS:
            yield op, [rand((2, 3), dtype), rand((2, 3), dtype)], {}
        yield op, [rand(features.shape), features], {}
        yield from ((op, [rand(a), rand(b)], {}) for a, b in [((0,), (0,)), ((2,), (3,))])


def losses() -> Iterator[Case]:
    dense = "SoftmaxCrossEntropyWithLogits"
    sparse = "SparseSoftmaxCrossEntropyWithLogits"
    for dtype in FLOATS:
        yield dense, [rand((2, 3), dtype), np.eye(2, 3).astype(dtype)], {}
        yield sparse, [rand((2, 3), dtype), ints([2, 0], pick([I32, I64]))], {}
    shapes: list[tuple[Dims, Dims]] = [((3, 11), (3, 11)), ((0, 2), (0, 2)), ((2, 2), (3, 2))]
    shapes += [((2, 3), (3,)), ((1, 3), (2, 3)), ((2, 3), (2, 1)), ((3,), (3,))]
    yield from ((dense, [rand(a), rand(b)], {}) for a, b in shapes)
    far = np.array([[1e4, -1e4, 9999]], F32)
    yield dense, [far, np.array([[0, 0.5, 0.5]], F32)], {}
    yield from ((sparse, [far, ints(it)], {}) for it in [[1], [3], [-1], [0, 0], [[0]], 0])
    yield from ((sparse, [rand(it), ints([0] * it[0])], {}) for it in [(0, 2), (2, 0), (1,)])


def biases() -> Iterator[Case]:
    yield from (("BiasAdd", [rand((2, 3), dtype), rand((3,), dtype)], {}) for dtype in NUMBERS)
    values: list[Dims] = [
        (3,),
        (2, 3),
        (2, 3, 2),
        (1, 2, 2, 3),
        (2, 3, 1, 2),
        (0, 3),
        (3, 1),
    ]
    for dims, layout in itertools.product(values, ["NHWC", "NCHW"]):
        yield "BiasAdd", [rand(dims), rand((3,))], {"data_format": layout}
        yield "BiasAddGrad", [rand(dims)], {"data_format": layout}
    yield from (("BiasAddGrad", [rand((2, 3), dtype)], {}) for dtype in NUMBERS)
    yield from (("BiasAdd", [rand((2, 3)), rand(dims)], {}) for dims in [(1,), (1, 3), ()])


def products() -> Iterator[Case]:
    def operands(a: Dims, b: Dims, flips: Sequence[bool], dtype: Any) -> list[Array]:
        pair = zip([rand(a, dtype), rand(b, dtype)], flips, strict=True)
        return [x.swapaxes(-1, -2) if flip else x for x, flip in pair]

    for op, names in {
        "MatMul": ["transpose_a", "transpose_b"],
        "BatchMatMulV2": ["adj_x", "adj_y"],
    }.items():
        shapes: list[tuple[Dims, Dims]] = [
            ((1, 5), (5, 3)),
            ((3, 5), (5, 1)),
            ((3, 1), (1, 2)),
            ((2, 0), (0, 3)),
            ((0, 2), (2, 3)),
            ((2, 3), (2, 3)),
            ((2, 2, 3), (3, 2)),
        ]
        if op != "MatMul":
            shapes += [
                ((2, 3), (2, 3, 2)),
                ((2, 1, 2, 3), (3, 3, 1)),
                ((2, 1, 3), (1, 1, 3, 2)),
            ]
            shapes += [((0, 2, 3), (1, 3, 2)), ((2, 1, 1), (3, 1, 1))]
        for flips in itertools.product([False, True], repeat=2):
            attrs = dict(zip(names, flips, strict=True))
            yield from ((op, operands(a, b, flips, F32), attrs) for a, b in shapes)
            for dtype in [*FLOATS, *COMPLEX, I32, I64]:
                yield op, operands((2, 3), (3, 2), flips, dtype), attrs
        yield op, [rand((3,)), rand((3, 2))], {}
        yield op, [rand((1, 1), np.bool_)] * 2, {}
    yield "BatchMatMulV2", [rand((2, 2, 2), np.int16)] * 2, {}
    yield "MatMul", [rand((19, 21)), rand((17, 21))], {"transpose_b": True}
    yield "BatchMatMulV2", [rand((18, 17), np.complex64)] * 2, {"adj_x": True}
    for a, b in [((2, 2, 3), (2, 3, 1)), ((2, 3), (3, 1)), ((2, 2, 3), (1, 3, 1))]:
        yield "BatchMatMul", [rand(a), rand(b)], {}
    for left, right, out in [(F32, F32, F32), (np.int8, np.int8, I32), (np.uint8, np.int8, I32)]:
        yield "BatchMatMulV3", [rand((2, 2, 3), left), rand((3, 2), right)], {"Tout": out}


def einsums() -> Iterator[Case]:
    lengths = {"a": 2, "b": 3, "c": 4, "d": 2, "e": 1, "z": 0}
    for equation in [
        "ab,bc->ac",
        "ab,cb->ca",
        "dab,dbc->dac",
        "a,a->",
        "a,b->ba",
        "ab,ab->ab",
        "abc,cd->abd",
        "ab,cd->d",
        "aab,be->ae",
        "az,zb->ab",
        "az,ab->zb",
        "ab->ba",
        "ab->ab",
        "aa->a",
        "aa->",
        "a->aa",
        "abc->b",
        "ab,b->aa",
        ",a->a",
        "a->b",
        "ab,b",
    ]:
        terms = equation.split("->")[0].split(",")
        operands = [rand([lengths[label] for label in term]) for term in terms]
        yield "Einsum", [operands], {"equation": equation}
    shapes: list[tuple[str, list[Dims]]] = [
        ("...ab,...bc->...ac", [(2, 1, 2, 3), (3, 3, 2)]),
        ("a...b,bc->c...a", [(2, 3, 2, 3), (3, 2)]),
        ("...a,...a->...", [(2, 3), (3, 3)]),
        ("...a->a", [(2, 3)]),
        ("...a->a", [(3,)]),
        ("ab,bc->ac", [(2, 3), (2, 3)]),
        ("ab,bc->ac", [(2, 1), (2, 3)]),
        ("ab->a", [(2,)]),
        ("a,a->a", [(2,)]),
    ]
    yield from (("Einsum", [list(map(rand, dims))], {"equation": it}) for it, dims in shapes)
    for dtype in [*FLOATS, *COMPLEX, I32, I64]:
        yield "Einsum", [[rand((2, 3), dtype), rand((2, 3), dtype)]], {"equation": "ab,cb->ac"}


def cases() -> Iterator[Case]:
    yield from activations()
    yield from biases()
    yield from products()
    yield from losses()
    yield from einsums()
