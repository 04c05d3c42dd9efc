#!/usr/bin/env python3
"""Compares a step of the basic-pitch SavedModel with TensorFlow's, on the same two cores.

It needs tensorflow-cpu. docs/benchmarks.md explains the method.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

# Before any library starts its threads, which keep the cores that they start with.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import numpy.typing as npt
import tensorflow as tf
from contest import TARGET, TENSORLANE, Contestant, Times, best, measure, output
from tables import Row, median, publish, ratio

BENCH = "step"
# TensorFlow is timed with oneDNN where that is its default, which alone moves results by 2e-4.
TOLERANCE = 5e-4
# By name, the threads within an op and across ops. TensorFlow takes 0 as one for each core.
THEIRS = {"TensorFlow": (0, 0), "TensorFlow, an op at a time": (0, 1)}
OURS = ["-n 1", "-n 2 --place auto"]

Array: TypeAlias = npt.NDArray[np.float32]
Outputs = dict[str, Array]
Step = Callable[[], Outputs]


def session(model: Path, audio: Array, within: int, across: int) -> Step:
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=within,
        inter_op_parallelism_threads=across,
        use_per_session_threads=True,
    )
    opened = tf.compat.v1.Session(graph=tf.Graph(), config=config)
    with opened.graph.as_default():
        meta = tf.compat.v1.saved_model.load(opened, ["serve"], str(model))
    signature = meta.signature_def["serving_default"]
    fetches = {key: it.name for key, it in signature.outputs.items()}
    return partial(opened.run, fetches, {signature.inputs["input_2"].name: audio})


def verify(name: str, got: Outputs, want: Outputs) -> None:
    for key, value in want.items():
        error = np.max(np.abs(got[key].ravel() - value.ravel()))
        if not error <= TOLERANCE:
            sys.exit(f"{name}: '{key}' is off by {error}")


def theirs(step: Step, want: Outputs, _bench: str, steps: int) -> Times:
    """As `tensorlane run` does, gives the mean of the steps after the first."""
    got = step()
    start = time.perf_counter()
    for _ in range(steps - 1):
        got = step()
    micros = (time.perf_counter() - start) * 1e6 / (steps - 1)
    verify("TensorFlow", got, want)
    return {False: micros}


def ours(command: list[str], want: Outputs, _bench: str, steps: int) -> Times:
    report = json.loads(output([*command, "--steps", str(steps)]))
    got = {it["name"]: np.array(it["values"], np.float32) for it in report["fetches"]}
    verify(" ".join(command), got, want)
    return {False: report["mean_step_us"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    unpacked = TARGET / "basic-pitch"
    parser.add_argument("--model", type=Path, default=unpacked, help="the model, or its wheel's")
    parser.add_argument("--rounds", type=int, default=7, help="how often to run each contestant")
    parser.add_argument("--steps", type=int, default=50, help="the timed steps in a round")
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("the benchmarks need two cores")
    model = next((it.parent for it in args.model.glob("**/nmp/saved_model.pb")), args.model)

    audio = np.random.default_rng(0).normal(0, 0.1, (1, 43844, 1)).astype(np.float32)
    steps = {name: session(model, audio, *threads) for name, threads in THEIRS.items()}
    want = steps["TensorFlow"]()
    peers = [Contestant(name, (BENCH,), partial(theirs, it, want)) for name, it in steps.items()]
    with tempfile.NamedTemporaryFile(suffix=".npy") as feed:
        np.save(feed.name, audio)
        command = [TENSORLANE, "run", str(model), "--json", "--feed", f"input_2={feed.name}"]
        us = [Contestant(it, (BENCH,), partial(ours, command + it.split(), want)) for it in OURS]
        order = [peers[0], *us, peers[1]]
        (times,) = measure(order, [BENCH], [args.steps + 1], args.rounds).values()

    peer = best(times, peers)
    rows: list[Row] = [
        [f"`run {it}`", median(times[it]), median(times[peer]), ratio(times, it, peer)]
        for it in OURS
    ]
    headings = ["Command", "Ours, µs", "TensorFlow, µs", "Ours / TensorFlow"]
    publish("basic-pitch", "A step of basic-pitch", headings, rows)


if __name__ == "__main__":
    main()
