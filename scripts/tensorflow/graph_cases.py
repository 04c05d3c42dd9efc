#!/usr/bin/env python3
"""Exports graphs that span two tasks, with seeded feeds and TensorFlow's results.

usage: graph_cases.py    (needs tensorflow-cpu and safetensors; rewrites files in tests/data)

`cases.json` lists the runs. Each expected file holds the fetches under the names listed there.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # Its kernels depend on the processor.

import numpy as np
import tensorflow.compat.v1 as tf
from numpy.typing import NDArray
from safetensors.numpy import save

FOLDER = Path(__file__).resolve().parents[2] / "tests/data"
RNG = np.random.default_rng(7)
FIRST = "/job:worker/task:0"
SECOND = "/job:worker/task:1"


def normal(*dims: int) -> NDArray[np.float32]:
    return RNG.standard_normal(dims).astype(np.float32)


def cross_task_edges() -> None:
    """A tensor goes to the second task, and comes back as two, one of which is read twice."""
    x = tf.placeholder(tf.float32, [4, 4], name="x")
    with tf.device(FIRST):
        product = tf.matmul(x, normal(4, 4), name="product")
    with tf.device(SECOND):
        upper, lower = tf.split(product, 2, name="halves")
    with tf.device(FIRST):
        tf.add_n([upper, lower, upper], name="total")


def control_edges() -> None:
    """Nothing but control edges leads to the second task, and two nodes wait for it."""
    x = tf.placeholder(tf.float32, [None, 4], name="x")
    with tf.device(FIRST):
        squared = tf.square(x, name="squared")
    with tf.device(SECOND), tf.control_dependencies([squared]):
        gate = tf.no_op(name="gate")
    with tf.device(FIRST), tf.control_dependencies([gate]):
        tf.add(tf.negative(squared), tf.tanh(x), name="result")


def transformer_block() -> None:
    """Causal self-attention on the first task, and a GELU feed-forward layer on the second."""
    batch = 2
    length = 6
    heads = 4
    width = 16

    def layer_norm(x: Any) -> Any:
        mean, variance = tf.nn.moments(x, axes=[-1], keepdims=True)
        return (x - mean) * tf.rsqrt(variance + 1e-5)

    def dense(x: Any, units: int) -> Any:
        return tf.matmul(x, normal(x.shape[-1], units) / 4)

    def swap_heads(x: Any) -> Any:
        return tf.transpose(x, [0, 2, 1, 3])

    def project(x: Any) -> Any:
        return swap_heads(tf.reshape(dense(x, width), [batch, length, heads, -1]))

    tokens = tf.placeholder(tf.int32, [batch, length], name="tokens")
    with tf.device(FIRST):
        embedded = tf.gather(normal(20, width), tokens)
        scores = tf.matmul(project(embedded), project(embedded), transpose_b=True) / 2
        positions = tf.range(length)
        visible = positions[:, tf.newaxis] >= positions
        mixed = tf.matmul(tf.nn.softmax(tf.where_v2(visible, scores, -1e9)), project(embedded))
        attended = layer_norm(embedded + tf.reshape(swap_heads(mixed), embedded.shape))
        attended = tf.identity(attended, name="attended")
    with tf.device(SECOND):
        inner = dense(attended, 2 * width)
        gelu = inner * (tf.erf(inner / np.sqrt(2)) + 1) / 2
        tf.identity(layer_norm(attended + dense(gelu, width)), name="encoded")


def export(build: Callable[[], None]) -> Any:
    with tf.Graph().as_default() as graph:
        build()
    encoded = graph.as_graph_def().SerializeToString(deterministic=True)
    (FOLDER / f"{build.__name__}.pb").write_bytes(encoded)
    return graph


def write_feeds() -> None:
    x = normal(4, 4)
    tokens = RNG.integers(20, size=(2, 6))
    for name, array in {
        "x": x,
        "x_fortran": np.asfortranarray(x),
        "x_big_endian": x.astype(">f4"),
        "x_float64": x.astype(np.float64),
        "product": normal(4, 4),
        "lower_half": normal(2, 4),
        "tokens": tokens.astype(np.int32),
        "tokens_int64": tokens.astype(np.int64),
    }.items():
        np.save(FOLDER / f"{name}.npy", array)
    for version in (2, 3):
        with (FOLDER / f"x_v{version}.npy").open("wb") as file:
            np.lib.format.write_array(file, x, version=(version, 0))


def expect(graph: Any, name: str, feeds: dict[str, str], fetches: list[str]) -> dict[str, Any]:
    def tensor(name: str) -> str:
        return name if ":" in name else f"{name}:0"

    # Devices do not change the results, and one process has no second task.
    with tf.Session(graph=tf.Graph()) as session:
        tf.train.import_meta_graph(tf.train.export_meta_graph(graph=graph, clear_devices=True))
        arrays = {tensor(feed): np.load(FOLDER / file) for feed, file in feeds.items()}
        results = session.run({fetch: tensor(fetch) for fetch in fetches}, arrays)
    (FOLDER / f"{name}.safetensors").write_bytes(save(results))
    return {"feeds": feeds, "fetches": fetches, "expected": f"{name}.safetensors"}


def main() -> None:
    write_feeds()
    cross, control, block = map(export, [cross_task_edges, control_edges, transformer_block])
    # Output shapes are attributes that mean nothing to us, which real exports carry.
    text = cross.as_graph_def(add_shapes=True)
    tf.io.write_graph(text, str(FOLDER), "cross_task_edges.pbtxt", as_text=True)

    whole = expect(cross, "cross_task_edges", {"x": "x.npy"}, ["total", "product", "x", "total"])
    cut_feeds = {"product": "product.npy", "halves:1": "lower_half.npy"}
    cut = expect(cross, "cross_task_edges_cut", cut_feeds, ["total", "halves:0"])
    gated = expect(control, "control_edges", {"x": "x.npy"}, ["result"])
    encoded = expect(block, "transformer_block", {"tokens": "tokens.npy"}, ["encoded", "attended"])
    cases = [
        {"graph": "cross_task_edges.pb", **whole},
        {"graph": "cross_task_edges.pbtxt", **whole},
        {"graph": "cross_task_edges.pb", **cut},
        {"graph": "control_edges.pb", **gated},
        {"graph": "transformer_block.pb", **encoded},
        {
            "graph": "transformer_block.pb",
            **encoded,
            "feeds": {"tokens": "tokens_int64.npy"},
        },
    ]
    for variant in ["fortran", "big_endian", "v2", "v3", "float64"]:
        cases.append({**cases[0], "feeds": {"x": f"x_{variant}.npy"}})
    (FOLDER / "cases.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


if __name__ == "__main__":
    main()
