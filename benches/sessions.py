#!/usr/bin/env python3
"""Times a TensorFlow client's steps on `tensorlane serve` and on TensorFlow's own servers.

Each has two tasks, and shares two cores with the client. TensorFlow's graph optimisation is off, so
that nothing is folded or moved. `make bench` runs this in a network namespace of its own.
docs/benchmarks.md explains the method.
"""

import os
import secrets
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow.compat.v1 as tf
from contest import (
    KIB,
    MIB,
    TENSORLANE,
    Contestant,
    Times,
    measure,
    options,
    serving,
)
from tables import Row, median, publish, ratio
from tensorflow.python.ops import collective_ops

PORTS = {"shm": 2220, "tcp": 2221}
THEIR_PORTS = [2222, 2223]
THEIR_SERVER = f"""
import sys
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
cluster = {{"worker": [f"127.0.0.1:{{port}}" for port in {THEIR_PORTS}]}}
config = tf.ConfigProto(experimental={{"collective_group_leader": "/job:worker/replica:0/task:0"}})
tf.distribute.Server(cluster, "worker", int(sys.argv[1]), config=config).join()
"""
WARM_STEPS = 5
FEWEST_STEPS = 11
SECONDS = 0.5


@dataclass
class Step:
    fetches: list[Any]
    feeds: dict[Any, Any] = field(default_factory=dict)
    # What the step changes, if its fetches do not show it.
    state: list[Any] = field(default_factory=list)


def on(device: str, make: Callable[..., Any], *args: Any) -> Any:
    with tf.device(device):
        return make(*args)


def filled(size: int, value: float) -> Any:
    return tf.Variable(tf.fill([size // 4], value), use_resource=True).read_value()


def last(x: Any) -> Any:
    return tf.gather(x, x.shape[0] - 1)


def floor(near: str, far: str) -> Step:
    return Step([on(near, tf.no_op)])


def noop_both(near: str, far: str) -> Step:
    return Step([on(near, tf.no_op), on(far, tf.no_op)])


def scalar_cross(near: str, far: str) -> Step:
    return Step([on(near, tf.negative, on(far, filled, 4, 3.0))])


def transfer(size: int, near: str, far: str) -> Step:
    return Step([on(near, last, on(far, filled, size, 3.0))])


def ping_pong(near: str, far: str) -> Step:
    x = on(near, filled, 4, 3.0)
    for hop in range(100):
        x = on((far, near)[hop % 2], tf.negative, x)
    return Step([x])


def all_reduce(size: int, near: str, far: str) -> Step:
    # A server remembers keys from one session to the next.
    group, instance = (1 + secrets.randbelow(2**30) for _ in range(2))

    def member(value: float) -> Any:
        return last(collective_ops.all_reduce(filled(size, value), 2, group, instance, "Add", "Id"))

    return Step([on(near, member, 1.0), on(far, member, 2.0)])


def ps_mlp(near: str, far: str) -> Step:
    """SGD on a fed batch of 64, through layers of 784, 512 and 10 whose 1.6 MB are on `far`."""
    rng = np.random.default_rng(0)
    with tf.device(far):
        w1, b1, w2, b2 = (
            tf.Variable(rng.normal(0, 0.05, shape).astype(np.float32), use_resource=True)
            for shape in ((784, 512), 512, (512, 10), 10)
        )
    with tf.device(near):
        x = tf.placeholder(tf.float32, [64, 784])
        y = tf.placeholder(tf.int32, [64])
        logits = tf.nn.relu(x @ w1 + b1) @ w2 + b2
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits)
        train = tf.train.GradientDescentOptimizer(1e-4).minimize(tf.reduce_mean(losses))
    feeds = {x: rng.random((64, 784), np.float32), y: np.arange(64, dtype=np.int32) % 10}
    return Step([train], feeds, [w1, b1, w2, b2])


BENCHES: dict[str, Callable[[str, str], Step]] = {
    "floor": floor,
    "noop_both": noop_both,
    "scalar_cross": scalar_cross,
    "transfer_4KiB": partial(transfer, 4 * KIB),
    "transfer_1MiB": partial(transfer, MIB),
    "transfer_64MiB": partial(transfer, 64 * MIB),
    "ping_pong_100": ping_pong,
    "all_reduce_1MiB": partial(all_reduce, MIB),
    "all_reduce_64MiB": partial(all_reduce, 64 * MIB),
    "ps_mlp": ps_mlp,
}


def run(target: str, bench: str, seconds: float) -> tuple[list[Any], float]:
    """The values after the warm-up, and a step's median microseconds. No target is this process."""
    config = tf.ConfigProto(isolate_session_state=True)
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    if target:
        devices = [f"/job:worker/task:{task}/cpu:0" for task in range(2)]
        config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
    else:
        devices = ["/cpu:0", "/cpu:1"]
        config.device_count["CPU"] = 2
    with tf.Graph().as_default(), tf.Session(target, config=config) as session:
        step = BENCHES[bench](*devices)
        session.run(tf.global_variables_initializer())
        # A list costs the client more than a single fetch does.
        fetches = step.fetches[0] if len(step.fetches) == 1 else step.fetches
        for _ in range(WARM_STEPS):
            first = session.run(fetches, step.feeds)
        values = [it for it in tf.nest.flatten([first, session.run(step.state)]) if it is not None]
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < FEWEST_STEPS or time.perf_counter() < end:
            start = time.perf_counter()
            result = session.run(fetches, step.feeds)
            times.append(time.perf_counter() - start)
        np.testing.assert_equal(result, first)
    return values, statistics.median(times) * 1e6


@cache
def expected(bench: str) -> list[Any]:
    return run("", bench, 0)[0]


def verified(port: int, bench: str, _size: int) -> Times:
    values, micros = run(f"grpc://127.0.0.1:{port}", bench, SECONDS)
    for got, want in zip(values, expected(bench), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-6, err_msg=f"{bench} at port {port}")
    return {False: micros}


def set_up() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    tf.disable_eager_execution()
    tf.logging.set_verbosity(tf.logging.ERROR)


def start_their_servers(servers: ExitStack) -> None:
    for task, port in enumerate(THEIR_PORTS):
        servers.enter_context(serving([sys.executable, "-c", THEIR_SERVER, str(task)], port))


def main() -> None:
    args = options(__doc__, list(BENCHES))
    set_up()
    with ExitStack() as servers:
        for transport, port in PORTS.items():
            flags = ["--transport", transport, "--listen", f"127.0.0.1:{port}"]
            servers.enter_context(serving([TENSORLANE, "serve", *flags], port))
        start_their_servers(servers)
        ports = {"shm": PORTS["shm"], "TensorFlow": THEIR_PORTS[0], "tcp": PORTS["tcp"]}
        contestants = [
            Contestant(name, tuple(args.only), partial(verified, port))
            for name, port in ports.items()
        ]
        results = measure(contestants, args.only, [0], args.rounds)
    rows: list[Row] = []
    for bench in args.only:
        times = results[bench, 0, False]
        gains = [ratio(times, "TensorFlow", it, is_gain=True) for it in PORTS]
        rows.append([f"`{bench}`", *(median(times[it]) for it in ("TensorFlow", *PORTS)), *gains])
    headings = ["Step", "TensorFlow, µs", "`shm`, µs", "`tcp`, µs"]
    headings += [f"TensorFlow / `{transport}`" for transport in PORTS]
    publish("sessions", f"`Session.run`, from TensorFlow {tf.__version__}", headings, rows)


if __name__ == "__main__":
    main()
