#!/usr/bin/env python3
"""Has the command write one of each kind of file that users keep: checkpoints, dumps and `--out`.

Every later release must open them, so a folder that has been committed is never written again.

usage: record_stored.py TENSORLANE FOLDER    (needs tensorflow-cpu; FOLDER must not exist)
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import tensorflow.compat.v1 as tf

NUMBERS = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
]
DEBUG_OPS = "identity,nan-count,numeric-summary"
COUNT = np.arange(6).reshape(2, 3)
GRID = np.arange(12, dtype=np.int32).reshape(4, 3)


def save(prefix: str, *parts: tuple[str, str, object]) -> tf.Operation:
    names, slices, tensors = zip(*parts, strict=True)
    return tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=tensors
    )


def build() -> None:
    with tf.device("/task:1"):
        tensors = {
            name: tf.constant(COUNT.astype(tf.as_dtype(name).as_numpy_dtype), name=name)
            for name in NUMBERS
        }
        tensors["string"] = tf.constant([b"", b"one", b"\0\xff"], name="string")
        tensors["scalar"] = tf.constant(7, tf.int64, name="scalar")
        tensors["empty"] = tf.constant(np.zeros([0, 4], np.float32), name="empty")
        tf.negative(tensors["float32"], name="scope/negative")
    top = ("grid", "4 3 0,1:-", GRID[:1])
    bottom = ("grid", "4 3 1,3:-", GRID[1:])
    saves = [
        save("plain", *((name, "", tensor) for name, tensor in tensors.items())),
        save("sliced", top, bottom),
    ]
    with tf.device("/task:0"):
        saves.append(save("parts/0", top, ("scalar", "", tensors["scalar"])))
    with tf.device("/task:1"):
        saves.append(save("parts/1", bottom, ("string", "", tensors["string"])))
    with tf.control_dependencies(saves):
        merge = tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=["parts/0", "parts/1"], destination_prefix="sharded"
        )
    with tf.control_dependencies([merge]):
        tf.constant(1, name="saved")


def main() -> None:
    command = os.path.abspath(sys.argv[1])
    folder = Path(sys.argv[2])
    folder.mkdir(parents=True)
    with tf.Graph().as_default() as graph, tempfile.NamedTemporaryFile(suffix=".pb") as model:
        build()
        Path(model.name).write_bytes(graph.as_graph_def().SerializeToString())
        storable = [name for name in [*NUMBERS, "scalar", "empty"] if name != "complex128"]
        for flags in [
            "--fetch saved",
            " ".join(f"--fetch {name}" for name in storable) + " --out out.safetensors",
            f"--fetch scope/negative --fetch string --dump dumps --debug-op {DEBUG_OPS}",
        ]:
            subprocess.run([command, "run", model.name, *flags.split()], cwd=folder, check=True)


if __name__ == "__main__":
    main()
