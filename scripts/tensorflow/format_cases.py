#!/usr/bin/env python3
"""Has TensorFlow write one awkward graph in binary and as text, for the tests of `formats`.

usage: format_cases.py    (needs tensorflow-cpu; rewrites dataflow/formats/tests/awkward.pb and .pbtxt)
"""

import os
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import tensorflow.compat.v1 as tf

FOLDER = Path(__file__).resolve().parents[2] / "dataflow/formats/tests"


def main() -> None:
    with tf.Graph().as_default() as graph:
        for value in [np.inf, -np.inf, np.nan, -0.0, 1e-30]:
            tf.constant(value, name="special")
        tf.constant(np.arange(256, dtype=np.uint8), name="bytes")
        tf.constant(['} library { "', "é\\", "# '"], name="words")
        x = tf.placeholder(tf.float32, [None, 2], name="x")
        tf.function(tf.negative, autograph=False)(x)  # A function library.
        tf.raw_ops.EmptyTensorList(element_shape=[2], max_num_elements=1, element_dtype=tf.int32)
    definition = graph.as_graph_def(add_shapes=True)
    definition.node[0].experimental_debug_info.original_node_names.append("folded")
    definition.debug_info.files.append("model.py")
    definition.debug_info.frames_by_id[1].line = 3
    (FOLDER / "awkward.pb").write_bytes(definition.SerializeToString(deterministic=True))
    tf.io.write_graph(definition, str(FOLDER), "awkward.pbtxt", as_text=True)


if __name__ == "__main__":
    main()
