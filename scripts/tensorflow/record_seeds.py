"""Writes tests/fuzz/seeds: small graphs with control flow and state, for the fuzzer to start from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

v1 = tf.compat.v1
FOLDER = Path(__file__).parents[2] / "tests/fuzz/seeds"


def loop() -> Any:
    return tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, x * x), (0, tf.ones([2])))[1]


def branch() -> Any:
    x = tf.constant([1.0, 2.0])
    return tf.cond(x[0] < x[1], lambda: x + x, lambda: -x)


def array() -> Any:
    rows = tf.TensorArray(tf.float32, 2, dynamic_size=True).unstack(tf.ones([2, 3]))
    return rows.write(2, tf.zeros([3])).gather([2, 0])


def queue() -> Any:
    pairs = tf.queue.FIFOQueue(4, [tf.int32, tf.string], [[2], []])
    with tf.control_dependencies([pairs.enqueue_many(([[1, 2], [3, 4]], ["a", "b"]))]):
        return pairs.dequeue_many(2)[0]


def variable() -> Any:
    w = v1.Variable(tf.ones([3, 2]))
    with tf.control_dependencies([w.initializer]):
        return v1.scatter_add(w, [2, 0], tf.ones([2, 2]))


def function() -> Any:
    return tf.function(lambda x: tf.matmul(x, x))(tf.eye(2))


def collective() -> Any:
    return tf.raw_ops.CollectiveReduceV2(
        input=tf.ones([4]),
        group_size=1,
        group_key=1,
        instance_key=1,
        ordering_token=[],
        merge_op="Add",
        final_op="Div",
    )


def record(build: Callable[[], Any], version: int) -> None:
    with tf.Graph().as_default() as graph:
        tf.identity(build())
    (FOLDER / f"{build.__name__}_v{version}.pb").write_bytes(
        graph.as_graph_def().SerializeToString()
    )


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for case in (loop, branch, array, queue, variable, function, collective):
        record(case, 2)
    v1.disable_v2_behavior()
    for case in (loop, branch, array, variable):
        record(case, 1)
