#!/usr/bin/env python3
"""Has TensorFlow write small checkpoints and SavedModels, for the tests of `formats`.

usage: checkpoint_cases.py    (needs tensorflow-cpu; rewrites dataflow/formats/tests/recorded/)
"""

import os
import shutil
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import tensorflow.compat.v1 as tf

FOLDER = Path(__file__).resolve().parents[2] / "dataflow/formats/tests/recorded"
NUMBERS = """float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64
             complex64 complex128""".split()  # noqa: SIM905


def save(prefix: str, *items: tuple[str | bytes, str, object]) -> None:
    names, slices, tensors = zip(*items, strict=True)
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=tensors)


def checkpoints() -> None:
    ramps = []
    for name in NUMBERS:
        dtype = tf.as_dtype(name)
        ramp = np.arange(6 * dtype.size, dtype=np.uint8).view(dtype.as_numpy_dtype)
        ramps.append((name, "", ramp.reshape(2, 3)))
    save(
        "dtypes",
        *ramps,
        ("bool", "", [True, False]),
        ("empty", "", np.zeros((0, 4), np.float32)),
        ("no_strings", "", tf.constant([], tf.string)),
        ("scalar", "", np.int64(7)),
        ("string", "", [[b"", b"a\0\xff"], [b"x" * 130, b"z"]]),
    )

    grid = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
    far = f"{2**63 - 1} {{}},1"
    save(
        "parts/0",
        ("grid", "3 4 5 0,1:-:-", grid[:1]),
        ("grid", "3 4 5 1,2:0,4:0,2", grid[1:, :, :2]),
        ("words", "3 0,2", [b"one", b""]),
        *((b"far\0\xff", far.format(start), [True]) for start in [63, 64, 8192, 2**55, 2**62]),
    )
    save(
        "parts/1",
        ("grid", "3 4 5 1,2:0,1:2,3", grid[1:, :1, 2:]),
        ("grid", "3 4 5 1,2:1,3:2,3", grid[1:, 1:, 2:]),
        ("words", "3 2,1", [b"three"]),
        ("whole", "2 0,2", np.array([1.5, 2.5], np.float32)),
    )
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=["parts/0", "parts/1"], destination_prefix="sharded"
    )


def model(folder: str, as_text: bool) -> None:
    """Two meta graphs in TensorFlow 1's style, with an asset, a main op and a sparse input."""
    Path("words.txt").write_text("one\n")
    builder = tf.saved_model.Builder(folder)
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, 2], name="x")
        sparse = tf.sparse_placeholder(tf.float32, name="sparse")
        scale = tf.Variable(3.0, name="scale", use_resource=False)
        y = tf.multiply(x, scale, name="y")
        info = tf.saved_model.build_tensor_info
        signature = tf.saved_model.build_signature_def(
            {"in": info(x), "few": info(sparse)}, {"out": info(y)}
        )
        session.run(scale.initializer)
        saver = tf.train.Saver()
        builder.add_meta_graph_and_variables(session, ["train", "cpu"], saver=saver)
        builder.add_meta_graph(
            ["serve"],
            {"predict": signature},
            assets_collection=[tf.constant("words.txt", name="words")],
            main_op=tf.no_op(name="main"),
            saver=saver,
        )
    builder.save(as_text)
    Path("words.txt").unlink()


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    os.chdir(FOLDER)
    checkpoints()
    model("binary", as_text=False)
    model("text", as_text=True)


if __name__ == "__main__":
    main()
