#!/usr/bin/env python3
"""Records the ops that keep state, and those that TensorFlow runs only with oneDNN.

The file is like those of record_ops.py, but each case is called twice. An input that is a variable
has its first value, and `_outputs` lists for each call the results and then the variables' values.
The tests read the file in the variable OP_CALLS, if that is set. Needs tensorflow-cpu.
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from op_cases import images, random
from op_cases.common import (
    COMPLEX,
    F32,
    FLOATS,
    I32,
    I64,
    WIDTHS,
    Array,
    Case,
    Dims,
    ints,
    pick,
    rand,
    reseed,
)

RECORDED = Path(__file__).resolve().parents[2] / "dataflow/kernels/tests/calls/recorded.pb"
NCHW = {"data_format": "NCHW"}
KINDS = ["", "Resource"]


def assignments() -> Iterator[Case]:
    for op in ["AssignAdd", "AssignSub", "AssignAddVariableOp", "AssignSubVariableOp"]:
        for dtype in [*FLOATS, *COMPLEX, np.int8, I32, I64]:
            yield op, [rand((2, 3), dtype), rand((2, 3), dtype)], {}
        shapes: list[tuple[Dims, Dims]] = [((), ()), ((0,), (0,)), ((40,), (40,)), ((2,), ())]
        yield from ((op, [rand(a), rand(b)], {}) for a, b in shapes)
    for kind, dtype, start in itertools.product(KINDS, [I32, I64], [1, 3, [1]]):
        yield f"{kind}CountUpTo", [ints(start, dtype)], {"limit": 3, "T": dtype}
    for dtype, out in [(F32, I32), (object, I64)]:
        yield "VariableShape", [rand((2, 0, 3), dtype)], {"out_type": out}
    for dtype in WIDTHS:
        yield "ResourceGather", [rand((3, 2), dtype), ints([[2, 0]])], {"dtype": dtype}
    for indices, batch in itertools.product([1, [], [3], [[1], [0]], [[-1], [0]]], [0, 1]):
        if np.ndim(indices) > batch or not batch:
            arguments = [rand((2, 3, 2)), ints(indices, I64)]
            yield "ResourceGather", arguments, {"dtype": F32, "batch_dims": batch}
    for op in (f"{kind}StridedSliceAssign" for kind in KINDS):
        bounds = [ints([2, 1]), ints([0, 4]), ints([-1, 2])]
        yield from ((op, [rand((3, 4), it), *bounds, rand((2, 2), it)], {}) for it in WIDTHS)
        values: list[Dims] = [(), (2,), (2, 1), (3,), (1, 2, 2), (2, 2, 2)]
        yield from ((op, [rand((3, 4)), *bounds, rand(dims)], {}) for dims in values)
        slices: list[tuple[str, Dims]] = [
            ("shrink_axis_mask", (1, 4)),
            ("begin_mask", (2, 1, 4)),
            ("end_mask", (2, 1, 4)),
            ("ellipsis_mask", (3, 3, 1)),
            ("new_axis_mask", (1, 1, 3, 4)),
        ]
        for mask, dims in slices:
            bounds = [ints([1, 1]), ints([2, 2]), ints([1, 1])]
            yield op, [rand((3, 3, 4)), *bounds, rand(dims)], {mask: 1}
        yield op, [rand((3,)), ints([2]), ints([1]), ints([1]), rand((0,))], {}


def scatters() -> Iterator[Case]:
    names = ["Update", "Add", "Sub", "Mul", "Div", "Min", "Max"]
    for kind, name in itertools.product(KINDS, names):
        op = f"{kind}Scatter{name}"
        for dtype in WIDTHS[: 6 if kind else 5] if name == "Update" else [*FLOATS, I32, I64]:
            yield op, [rand((3, 2), dtype), ints([2, 0, 2]), rand((3, 2), dtype)], {}
        picks: list[tuple[Any, Dims]] = [(1, (9,)), ([[0], [2]], (2, 1, 9)), ([1, 1], ())]
        if name in names[:2]:
            picks += [([], (0, 9)), ([0, 3], (2, 9)), ([-1], (1, 9)), ([0], (9,))]
            # By handle TensorFlow takes rows of any length.
            picks += [] if kind else [([0], (1, 8))]
        for indices, dims in picks:
            yield op, [rand((3, 9)), ints(indices, pick([I32, I64])), rand(dims)], {}
    yield "ResourceScatterDiv", [ints([4, 4]), ints([0, 1]), ints([2, 0])], {}
    yield "ScatterAdd", [rand(()), ints(0), rand(())], {}


def by_coordinates() -> Iterator[Case]:
    for kind, name in itertools.product(KINDS, ["Update", "Add", "Sub", "Min", "Max"]):
        op = f"{kind}ScatterNd{name}"
        for dtype in [F32, I64]:
            yield op, [rand((3, 2, 2), dtype), ints([[2, 1], [0, 0]]), rand((2, 2), dtype)], {}
        yield op, [rand((3, 2)), ints([[0], [3]], I64), rand((2, 2))], {}
        yield op, [rand((3, 2)), ints([[0]]), rand((1, 3))], {}
    for indices in [[[2, 1], [0, 0]], [1], [[3]]]:
        yield "ResourceGatherNd", [rand((3, 2, 2)), ints(indices)], {"dtype": F32}


def generators() -> Iterator[Case]:
    for state in [[1, 2, 3], [-1, 0, 5], [1, 2]]:
        yield "RngReadAndSkip", [ints(state, I64), ints(1), ints(7, np.uint64)], {}


def followers() -> Iterator[Case]:
    forms = itertools.product(KINDS, ["", "Sparse"], ["", "V2"], [False, True], [-0.5, -0.7])
    for kind, sparse, version, multiply, power in forms:
        state = [rand((3, 4)), np.abs(rand((3, 4))) + 0.1, rand((3, 4))]
        given = [rand((3, 4)), *([ints([2, 0, 2])] if sparse else [])]
        scalars = [np.array(it, F32) for it in [0.3, 0.4, 0.2, *([0.1] if version else []), power]]
        op = f"{kind}{sparse}ApplyFtrl{version}"
        yield op, [*state, *given, *scalars], {"multiply_linear_by_lr": multiply}


def optimizers() -> Iterator[Case]:
    # The variables, the scalars before and after the gradient, and the attribute.
    layouts = {
        "GradientDescent": (1, 1, 0, ""),
        "Momentum": (2, 1, 1, "use_nesterov"),
        "KerasMomentum": (2, 1, 1, "use_nesterov"),
        "Adam": (3, 6, 0, "use_nesterov"),
        "Adagrad": (2, 1, 0, "update_slots"),
        "AdagradV2": (2, 2, 0, "update_slots"),
        "RMSProp": (3, 4, 0, ""),
        "CenteredRMSProp": (4, 4, 0, ""),
        "Adadelta": (3, 3, 0, ""),
    }

    def arguments(name: str, dims: Dims, dtype: Any, given: list[Array]) -> list[Array]:
        count, before, after, _ = layouts[name]
        # Each slot is greater than the square of the last, so that every root is real.
        variables = [(np.tanh(rand(dims)) / 4 + 3**at / 3).astype(dtype) for at in range(count)]
        scalars = [np.asarray(np.tanh(rand(())) / 4 + 0.5, dtype) for _ in range(before + after)]
        return [*map(np.asarray, variables), *scalars[:before], *given, *scalars[before:]]

    for name, kind, sparse in itertools.product(layouts, KINDS, ["", "Sparse"]):
        if (sparse and name in ["GradientDescent", "Adam"]) or (not kind and "Keras" in name):
            continue
        op = f"{kind}{sparse}Apply{name}"
        option = layouts[name][3]
        indices = [ints([2, 0, 2], pick([I32, I64]))] if sparse else []
        for attrs in [{}, {option: option == "use_nesterov"}] if option else [{}]:
            yield op, arguments(name, (3, 3), F32, [rand((3, 3)), *indices]), attrs
        if kind and not sparse:
            for dtype in [np.float16, np.float64, np.complex64]:
                yield op, arguments(name, (3,), dtype, [rand((3,), dtype)]), {}
        if name == "Momentum":
            yield op, arguments(name, (3,), F32, [rand((3,)), *indices]), {}
            yield op, arguments(name, (2, 2), F32, [rand((3, 2)), *indices]), {}
            yield op, arguments(name, (3, 2), F32, [rand((3, 1)), *indices]), {}
            for at in [1, 2]:
                wrong = arguments(name, (3,), F32, [rand((3,)), *indices])
                yield op, [*wrong[:at], rand((2,)), *wrong[at + 1 :]], {}
    yield "ResourceApplyAdam", arguments("Adam", (0,), F32, [rand((0,))]), {}
    yield "ApplyAdam", arguments("Adam", (), F32, [rand(())]), {}


def channels_first(case: Case) -> Case:
    op, arguments, attrs = case
    order = [0, 3, 1, 2]

    def turn(at: int, x: Array) -> Array:
        if "Conv" in op and at == 1:
            return x
        return x.transpose(order) if x.ndim == 4 else x[order]

    lists = {name: [attrs[name][at] for at in order] for name in attrs if name != "padding"}
    return op, list(itertools.starmap(turn, enumerate(arguments))), attrs | lists | NCHW


def with_onednn() -> Iterator[Case]:
    image = (2, 5, 6, 2)
    kernel = (2, 3, 2, 3)
    for op, padding in itertools.product(["Conv2D", "DepthwiseConv2dNative"], ["SAME", "VALID"]):
        yield from map(
            channels_first, images.convolution(op, image, kernel, (2, 2), (1, 1), padding)
        )
    for padding in ["SAME", "VALID"]:
        yield from images.convolution("Conv2D", image, kernel, (1, 1), (2, 2), padding)
    yield from images.norms(training=False)
    pools = images.pooling(image, (2, 3), (1, 2), "SAME")
    yield from (
        channels_first(it) for it in pools if it[0] in ["MaxPool", "AvgPool", "AvgPoolGrad"]
    )


def record(op: str, arrays: list[Array], attrs: dict[str, Any]) -> Any:
    import tensorflow.compat.v1 as tf
    from op_cases.record import attr_value
    from tensorflow.python.framework import op_def_registry

    definition = op_def_registry.get(op)
    node = tf.NodeDef(op=op)
    for attr in (attr for attr in definition.attr if attr.name in attrs):
        node.attr[attr.name].CopyFrom(attr_value(attr.type, attrs[attr.name]))
    node.attr["_inputs"].list.tensor.extend(map(tf.make_tensor_proto, arrays))
    with tf.Graph().as_default() as graph:
        inputs = []
        feeds = {}
        assigns = []
        reads = []
        for at, (parameter, array) in enumerate(zip(definition.input_arg, arrays, strict=True)):
            dtype = tf.as_dtype(array.dtype)
            if parameter.type_attr:
                node.attr[parameter.type_attr].type = dtype.as_datatype_enum
            # With no static shapes, it is the kernel that judges them.
            value = tf.placeholder(dtype)
            feeds[value] = array
            if parameter.is_ref:
                inputs.append(tf.raw_ops.VariableV2(shape=None, dtype=dtype))
                assigns.append(tf.raw_ops.Assign(ref=inputs[-1], value=value, validate_shape=False))
                reads.append(tf.raw_ops.DeepCopy(x=inputs[-1]))
            elif parameter.type == tf.resource.as_datatype_enum:
                inputs.append(tf.raw_ops.VarHandleOp(dtype=dtype, shape=None, shared_name=str(at)))
                assigns.append(tf.raw_ops.AssignVariableOp(resource=inputs[-1], value=value))
                reads.append(tf.raw_ops.ReadVariableOp(resource=inputs[-1], dtype=dtype))
            else:
                inputs.append(value)
        node.attr["_variables"].i = len(reads)
        config = tf.ConfigProto(inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        try:
            own = {name: attr for name, attr in node.attr.items() if not name.startswith("_")}
            call = graph.create_op(op, inputs, attrs=own)
            results = [] if any(it.is_ref for it in definition.output_arg) else call.outputs
            if op.startswith("FusedBatchNorm"):
                results = results[: 3 if "Grad" in op else 1]  # The rest are for its own use.
            node.attr["_results"].i = len(results)
            with tf.Session(config=config) as session:
                session.run(assigns, {name: array.copy() for name, array in feeds.items()})
                for _ in range(2):
                    values = session.run([results, call], feeds)[0] + session.run(reads)
                    for value, tensor in zip(values, [*results, *reads], strict=True):
                        typed = np.asarray(value, tensor.dtype.as_numpy_dtype)
                        node.attr["_outputs"].list.tensor.append(tf.make_tensor_proto(typed))
        except tf.errors.OpError as error:
            node.attr["_error"].i = error.error_code
        except ValueError:
            node.attr["_error"].i = tf.errors.INVALID_ARGUMENT
    return node


def main() -> None:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "1"
    import tensorflow.compat.v1 as tf

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RECORDED, help="the file to write")
    args = parser.parse_args()
    reseed(args.seed)
    families = [assignments, scatters, optimizers, random.stateful, with_onednn]
    families += [by_coordinates, generators, followers]
    cases = [record(*case) for family in families for case in family()]
    args.out.write_bytes(tf.GraphDef(node=cases).SerializeToString(deterministic=True))
    refused = sum("_error" in node.attr for node in cases)
    print(f"{len(cases)} cases, {refused} refused by TensorFlow {tf.__version__}")


if __name__ == "__main__":
    main()
