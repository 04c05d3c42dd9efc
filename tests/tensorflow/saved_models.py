#!/usr/bin/env python3
"""Runs SavedModels with `tensorlane run` and with TensorFlow, and compares the results.

usage: saved_models.py BINARY MODEL_FOLDER [unittest's arguments]

MODEL_FOLDER is basic-pitch's SavedModel, or a folder that its wheel was unpacked in.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# oneDNN's results depend on the processor, and differ from TensorFlow's own by up to 2e-4.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
BINARY = sys.argv[1]
UNPACKED = Path(sys.argv[2])
DTYPES = {"F32": "<f4", "I64": "<i8", "I32": "<i4", "BOOL": "?"}


def read_safetensors(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[start:][slice(*it["data_offsets"])], DTYPES[it["dtype"]]).reshape(
            it["shape"]
        )
        for name, it in json.loads(data[8:start]).items()
    }


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.model = self.folder / "model"

    def call(self, *flags, feeds=None, status=0):
        command = [BINARY, "run", str(self.model), *flags]
        for number, (name, value) in enumerate((feeds or {}).items()):
            np.save(self.folder / f"{number}.npy", value)
            command += ["--feed", f"{name}={self.folder}/{number}.npy"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stderr if status else done.stdout

    def check(self, want, *flags, feeds=None):
        """Checks that just the tensors in `want` come out, and gives the report."""
        out = self.folder / "out.safetensors"
        report = json.loads(self.call("--json", "--out", str(out), *flags, feeds=feeds))
        got = read_safetensors(out)
        self.assertEqual(sorted(got), sorted(want))
        for name, value in want.items():
            np.testing.assert_allclose(
                got[name], np.asarray(value), rtol=0, atol=1e-4, err_msg=name, strict=True
            )
        return report


class BasicPitch(Case):
    @classmethod
    def setUpClass(cls):
        inside = sorted(UNPACKED.glob("**/nmp/saved_model.pb"))
        cls.source = inside[0].parent if inside else UNPACKED
        # Two seconds of a chord whose notes come in one after another, with a little noise.
        time = np.arange(43844) / 22050
        notes = [(220.0, 0.0), (277.18, 0.5), (329.63, 1.0)]
        audio = sum(np.sin(2 * np.pi * pitch * time) * (time >= start) for pitch, start in notes)
        audio = 0.2 * audio + np.random.default_rng(0).normal(0, 0.01, time.shape)
        cls.feeds = {"input_2": audio.astype(np.float32).reshape(1, -1, 1)}
        # tf.saved_model.load cannot rebuild this model's optimiser under Keras 3.
        with tf.Graph().as_default(), v1.Session() as session:
            meta = v1.saved_model.load(session, ["serve"], str(cls.source))
            signature = meta.signature_def["serving_default"]
            fetches = {key: it.name for key, it in signature.outputs.items()}
            feeds = {it.name: cls.feeds[key] for key, it in signature.inputs.items()}
            cls.want = session.run(fetches, feeds)

    def setUp(self):
        super().setUp()
        self.model = self.source

    def test_one_worker(self):
        self.assertGreater(np.max(self.want["note"]), 0.5, "the model hears no note")
        self.check(self.want, "-n", "1", feeds=self.feeds)

    def test_spread_over_two_workers(self):
        flags = ["-n", "2", "--place", "auto", "--explain", "--steps", "2"]
        report = self.check(self.want, *flags, feeds=self.feeds)
        self.assertEqual([it["rank"] for it in report["placement"]], [0, 1])
        for it in report["placement"]:
            convolutions = [n for n in it["nodes"] if re.search(r"/(conv1d|Conv2D)(_\d+)?$", n)]
            self.assertTrue(convolutions, f"rank {it['rank']} has only {it['nodes']}")
        self.assertEqual({(it["from"], it["to"]) for it in report["links"]}, {(0, 1), (1, 0)})


X = np.array([[1, -2], [3, 4], [0, 0.5]], np.float32)
TWO = tf.constant(2.0)


class Scorer(tf.Module):
    def __init__(self, words):
        self.weights = tf.Variable(np.arange(6, dtype=np.float32).reshape(2, 3))
        self.steps = tf.Variable(np.int64(40))
        self.words = tf.saved_model.Asset(str(words))

    @tf.function(input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([])], autograph=False)
    def score(self, x, scale=TWO):
        scores = tf.matmul(x, self.weights) * scale
        return {"scores": scores, "best": tf.argmax(scores, 1)}

    @tf.function(input_signature=[], autograph=False)
    def count(self):
        steps = self.steps.assign(self.steps + 1)
        return {"steps": steps, "words": tf.identity(self.words.asset_path)}


class TensorFlow2(Case):
    def setUp(self):
        super().setUp()
        (self.folder / "words.txt").write_text("one\n")
        self.scorer = Scorer(self.folder / "words.txt")
        signatures = {"serving_default": self.scorer.score, "count": self.scorer.count}
        tf.saved_model.save(self.scorer, str(self.model), signatures)

    def test_signatures_are_listed(self):
        listed = json.loads(self.call("--json"))["signatures"]
        self.assertEqual([it["name"] for it in listed], ["count", "serving_default"])
        x = {"name": "x", "tensor": "serving_default_x:0", "dtype": "float32", "shape": [None, 2]}
        self.assertEqual(listed[1]["inputs"][1], x | {"optional": False})
        self.assertEqual([it["name"] for it in listed[1]["outputs"]], ["best", "scores"])
        self.assertRegex(self.call(), r"x +float32 +\[\?, 2\] +serving_default_x:0")

    def test_keys_defaults_and_tensor_names(self):
        self.check(self.scorer.score(X), feeds={"x": X})
        want = {"scores": self.scorer.score(X, -1.0)["scores"]}
        self.check(want, "--fetch", "scores", feeds={"x": X, "scale": np.float32(-1)})
        feeds = {"serving_default_x": X, "serving_default_scale:0": np.float32(-1)}
        self.check(want, "--fetch", "scores", "--place", "auto", feeds=feeds)

    def test_variables_last_from_step_to_step_and_assets_are_found(self):
        flags = ["--signature", "count", "--fetch", "steps", "--fetch", "words", "--steps", "3"]
        steps, words = json.loads(self.call("--json", *flags))["fetches"]
        self.assertEqual(steps["values"], [43])
        self.assertEqual(words["values"], [str(self.model / "assets/words.txt")])

    def test_the_text_format(self):
        from tensorflow.python.saved_model.loader_impl import parse_saved_model

        (self.model / "saved_model.pbtxt").write_text(str(parse_saved_model(str(self.model))))
        (self.model / "saved_model.pb").unlink()
        self.check(self.scorer.score(X), feeds={"x": X})

    def test_mistakes_are_explained(self):
        for flags, feeds, hint in [
            ([], {"y": X}, "its inputs are 'scale', 'x'"),
            (["--fetch", "score"], {"x": X}, "its outputs are 'best', 'scores'"),
            (["--fetch", "scores"], {}, "no --feed for 'x'"),
            (["--signature", "other"], {"x": X}, "'count', 'serving_default'"),
            (["--tag", "train"], {"x": X}, "there is 'serve'"),
        ]:
            self.assertIn(hint, self.call(*flags, feeds=feeds, status=1))
        data = self.model / "variables/variables.data-00000-of-00001"
        data.write_bytes(bytes(byte ^ 1 for byte in data.read_bytes()))
        self.assertIn("checksum", self.call(feeds={"x": X}, status=1))


class TensorFlow1(Case):
    def export(self, as_text):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [None, 2], name="x")
            halves = v1.fixed_size_partitioner(2, axis=1)
            weights = v1.get_variable("weights", [2, 5], partitioner=halves, use_resource=False)
            # No checkpoint holds this one, so only the main op can set it.
            offset = v1.Variable(0.5, collections=[v1.GraphKeys.LOCAL_VARIABLES])
            hidden = tf.matmul(x, weights, name="hidden")
            y = tf.nn.relu(hidden + offset)
            session.run([v1.global_variables_initializer(), offset.initializer])
            builder = v1.saved_model.Builder(str(self.model))
            builder.add_meta_graph_and_variables(
                session,
                ["serve", "cpu"],
                {"predict": v1.saved_model.predict_signature_def({"rows": x}, {"y": y})},
                main_op=v1.local_variables_initializer(),
                strip_default_attrs=True,
            )
            builder.save(as_text)
            return session.run({"y": y, "hidden": hidden}, {x: X})

    def test_partitioned_variables_a_main_op_and_the_only_signature(self):
        want = self.export(as_text=False)
        self.check({"y": want["y"]}, "--tag", "cpu,serve", feeds={"rows": X})
        flags = ["--tag", "serve", "--tag", "cpu", "--fetch", "y", "--fetch", "hidden"]
        self.check(want, *flags, feeds={"x:0": X})

    def test_the_text_format(self):
        want = self.export(as_text=True)
        self.check({"y": want["y"]}, "--tag", "cpu,serve", feeds={"rows": X})


class Checkpoints(Case):
    def test_an_index_of_several_blocks_goes_both_ways(self):
        names = [f"{number}/{'x' * 2000}" for number in range(300)]
        values = [np.full(number % 7, number, np.int32) for number in range(300)]
        theirs = str(self.folder / "theirs")
        ours = str(self.folder / "ours")
        keys = {"tensor_names": names, "shape_and_slices": [""] * len(names)}
        tf.raw_ops.SaveV2(prefix=theirs, tensors=values, **keys)
        with tf.Graph().as_default() as graph:
            read = tf.raw_ops.RestoreV2(prefix=theirs, dtypes=[tf.int32] * len(names), **keys)
            with tf.control_dependencies([tf.raw_ops.SaveV2(prefix=ours, tensors=read, **keys)]):
                tf.constant(0, name="done")
        self.model.write_bytes(graph.as_graph_def().SerializeToString())
        self.call("--fetch", "done")
        reader = tf.train.load_checkpoint(ours)
        for name, value in zip(names, values, strict=True):
            np.testing.assert_array_equal(reader.get_tensor(name), value, strict=True)


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *sys.argv[3:]])
