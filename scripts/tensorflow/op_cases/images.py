"""Convolutions, pooling and batch normalisation, with their gradients."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .common import F32, FLOATS, I32, REALS, Case, Dims, ints, pick, rand

PADDINGS = ["SAME", "VALID", "EXPLICIT"]


def window(
    image: Dims, size: Dims, strides: Dims, dilations: Dims, padding: str
) -> tuple[list[int], dict[str, Any]]:
    """The batch, rows and columns of the output, and the attributes."""
    attrs: dict[str, Any] = {"strides": [1, *strides, 1], "padding": padding}
    pads = [pick(range(size[at // 2])) if padding == "EXPLICIT" else 0 for at in range(4)]
    if padding == "EXPLICIT":
        attrs["explicit_paddings"] = [0, 0, *pads, 0, 0]
    output = [image[0]]
    for axis in range(2):
        lost = 0 if padding == "SAME" else (size[axis] - 1) * dilations[axis]
        room = image[1 + axis] + sum(pads[2 * axis : 2 * axis + 2]) - lost
        output.append(max(0, -(-room // strides[axis])))
    return output, attrs


def convolution(
    op: str,
    image: Dims,
    kernel: Dims,
    strides: Dims = (1, 1),
    dilations: Dims = (1, 1),
    padding: str = "SAME",
    dtype: Any = F32,
) -> list[Case]:
    """The op and its two gradients."""
    output, attrs = window(image, kernel, strides, dilations, padding)
    attrs["dilations"] = [1, *dilations, 1]
    filters = kernel[3] if op == "Conv2D" else kernel[2] * kernel[3]
    # Small weights keep sums, and so their rounding errors, small.
    x, w, g = (rand(dims, dtype) for dims in [image, kernel, [*output, filters]])
    if dtype is not I32:
        w = (w / 4).astype(dtype)
        g = (g / 4).astype(dtype)
    return [
        (op, [x, w], attrs),
        (f"{op}BackpropInput", [ints(image), w, g], attrs),
        (f"{op}BackpropFilter", [x, ints(kernel), g], attrs),
    ]


def convolutions() -> Iterator[Case]:
    plain = "Conv2D"
    depthwise = "DepthwiseConv2dNative"
    for padding in PADDINGS * 3:
        image = (pick([1, 2]), pick([5, 6]), pick([5, 7]), pick([1, 2, 3]))
        size = (pick([1, 2, 3]), pick([1, 2, 3]), image[3])
        strides = (pick([1, 2]), pick([1, 3]))
        dilations = (pick([1, 2]), pick([1, 2]))
        kernel = (*size, pick([1, 3]))
        yield from convolution(plain, image, kernel, strides, (1, 1), padding)
        yield convolution(plain, image, kernel, strides, dilations, padding)[0]
        yield from convolution(depthwise, image, kernel, [pick([1, 2])] * 2, (1, 1), padding)
    for op, dtype in itertools.product([plain, depthwise], FLOATS):
        yield from convolution(op, (1, 2, 2, 2), (2, 1, 2, 1), dtype=dtype)
    yield from convolution(plain, (1, 2, 2, 2), (2, 1, 2, 1), dtype=I32)[:2]
    for depth, filters in [(2, 4), (1, 8), (3, 2), (2, 3)]:
        yield convolution(plain, (1, 3, 3, 4), (2, 2, depth, filters))[0]
    for op in [plain, depthwise]:
        # With no output, TensorFlow leaves the filter's gradient unwritten.
        yield from convolution(op, (0, 3, 3, 2), (2, 2, 2, 2))[: 3 if op == plain else 2]
        yield from convolution(op, (1, 2, 3, 1), (3, 2, 1, 1), padding="VALID")[:2]
        yield from convolution(op, (1, 2, 3, 1), (4, 2, 1, 1), padding="VALID")
        for name, arguments, attrs in convolution(op, (1, 3, 3, 2), (2, 2, 2, 2)):
            yield name, [*arguments[:-1], rand((1, 2, 3, 5))], attrs
            yield name, [*arguments[:-1], rand((3, 3, 2))], attrs
            yield name, arguments, attrs | {"strides": [1, 1, 1]}
            yield name, arguments, attrs | {"padding": "EXPLICIT"}
    yield convolution(plain, (1, 2, 3, 1), (3, 2, 1, 1), (2, 2), padding="VALID")[0]
    yield convolution(plain, (1, 2, 3, 1), (4, 2, 1, 1), (2, 2), padding="VALID")[0]
    forward, backward, _ = convolution(plain, (1, 3, 3, 2), (2, 2, 2, 2))
    yield backward[0], [ints([3, 3]), *backward[1][1:]], backward[2]
    changes: list[dict[str, Any]] = [
        {"strides": [2, 1, 1, 1]},
        {"strides": [1, 0, 1, 1]},
        {"dilations": [1, 1, 1, 2]},
        {"padding": "EXPLICIT", "explicit_paddings": [0, 0, -1, 0, 0, 0, 0, 0]},
        {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 9, 0, 0, 7, 0, 0]},
    ]
    for change in changes:
        yield plain, forward[1], forward[2] | change


def pooling(image: Dims, size: Dims, strides: Dims, padding: str, dtype: Any = F32) -> list[Case]:
    output, attrs = window(image, size, strides, (1, 1), padding)
    attrs["ksize"] = [1, *size, 1]
    # Rounding makes ties.
    x = np.round(rand(image) * 2).astype(dtype)
    g = rand([*output, image[3]], dtype)
    found: list[Case] = [("MaxPool", [x], attrs)]
    if padding != "EXPLICIT":
        given = [ints(attrs["ksize"]), ints(attrs["strides"])]
        found += [("MaxPoolV2", [x, *given], attrs), ("MaxPoolGrad", [x, g, g], attrs)]
        found += [("MaxPoolGradV2", [x, g, g, *given], attrs)]
        found += [("AvgPool", [x], attrs), ("AvgPoolGrad", [ints(image), g], attrs)]
    return found


def pools() -> Iterator[Case]:
    for padding in PADDINGS * 3:
        image = (pick([1, 2]), pick([3, 4]), pick([4, 5]), pick([1, 2]))
        size = (pick([1, 2, 3]), pick([2, 4]))
        strides = (pick([1, 2]), pick([1, 3]))
        yield from pooling(image, size, strides, padding)
    for dtype in REALS:
        found = pooling((1, 2, 2, 1), (2, 1), (1, 1), "SAME", dtype)
        yield from found if dtype in FLOATS else found[:1] if np.dtype(dtype).kind == "i" else []
    yield from pooling((0, 2, 2, 1), (2, 2), (1, 1), "VALID")
    yield from pooling((1, 2, 2, 1), (9, 9), (1, 1), "SAME")
    yield from pooling((1, 2, 2, 1), (4, 1), (1, 1), "VALID")[:1]
    x = rand((1, 2, 2, 4))
    for op, ksize in itertools.product(
        ["MaxPool", "AvgPool"], [[1, 1, 1, 2], [1, 1, 1, 3], [1, 2, 1, 2], [2, 1, 1, 1], [1, 1]]
    ):
        yield op, [x], {"ksize": ksize, "strides": ksize, "padding": "VALID"}
    attrs = {"ksize": [1, 2, 2, 1], "strides": [1, 1, 1, 1], "padding": "VALID"}
    yield "MaxPool", [rand((2, 2, 4))], attrs
    yield "MaxPoolGrad", [x, x, x], attrs


def norms(training: bool) -> Iterator[Case]:
    def both(version: str, dims: Dims, dtype: Any, attrs: dict[str, Any]) -> Iterator[Case]:
        channels = [dims[1 if attrs.get("data_format", "NH").startswith("NC") else -1]]
        x = rand(dims, dtype)
        scale = rand(channels)
        mean = rand(channels)
        variance = rand(channels) ** 2 + 0.5
        yield f"FusedBatchNorm{version}", [x, scale, rand(channels), mean, variance], attrs
        spare = [rand(())] * (version == "V3")
        # In inference TensorFlow has no gradient for channels first.
        if training or not attrs.get("data_format", "").startswith("NC"):
            arguments = [rand(dims, dtype), x, scale, mean, variance, *spare]
            yield f"FusedBatchNormGrad{version}", arguments, attrs

    attrs: dict[str, Any] = {"is_training": training}
    for version, layout in itertools.product(["", "V2", "V3"], ["NHWC", "NCHW"]):
        yield from both(version, (2, 3, 2, 2), F32, attrs | {"data_format": layout})
    for layout in ["NDHWC", "NCDHW"]:
        yield from both("V3", (2, 2, 1, 2, 3), F32, attrs | {"data_format": layout})
    for dtype in FLOATS[:2]:
        yield from both("V3", (2, 2, 1, 2), dtype, attrs | {"epsilon": 0.01})
    for dims in [(1, 1, 1, 2), (2, 2, 2), (1, 9, 11, 3)]:
        yield from both("V3", dims, F32, attrs | {"exponential_avg_factor": 0.25})
    x = rand((2, 1, 2, 2))
    two = rand((2,))
    none = rand((0,))
    yield "FusedBatchNormV3", [x, two, two, none, none], attrs
    yield "FusedBatchNormV3", [x, rand((3,)), two, two, two], attrs


def cases() -> Iterator[Case]:
    yield from convolutions()
    yield from pools()
    # In inference TensorFlow leaves some results unwritten, so record_calls.py has those cases.
    yield from norms(training=True)
