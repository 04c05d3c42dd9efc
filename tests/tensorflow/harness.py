"""What cases are written with. run.py runs those of every *_cases.py beside it."""

import contextlib
import fcntl
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ["no_grpc_proxy"] = "127.0.0.1,::1"

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
tf.logging.set_verbosity(tf.logging.ERROR)

T0, T1 = (f"/job:worker/replica:0/task:{i}/device:CPU:0" for i in (0, 1))
# Seconds that only a hang reaches.
PATIENCE = 120
CASES = {}
SLOW_CASES = {}
# run.py sets these: the command, and the target of a server with two workers that cases share.
BINARY = TARGET = None


def case(fn, cases=CASES):
    assert fn.__name__ not in CASES | SLOW_CASES, f"two cases are called {fn.__name__}"
    cases[fn.__name__] = fn
    return fn


def slow_case(fn):
    """A case for `make test-full`."""
    return case(fn, SLOW_CASES)


def versus_local(fn):
    """A case `fn(session, device0, device1)` whose result must match TensorFlow's own."""

    def run():
        config = tf.ConfigProto(device_count={"CPU": 2})
        with tf.Graph().as_default(), tf.Session(config=config) as s:
            want = fn(s, "/cpu:0", "/cpu:1")
        with tf.Graph().as_default(), Remote(isolate_session_state=True) as s:
            same(fn(s, T0, T1), want, tolerance=1e-4)

    run.__name__ = fn.__name__
    case(run)
    return fn


def target():
    return TARGET


class Remote(tf.Session):
    """A session on `server`, or else on the shared one. Keywords are those of ConfigProto."""

    def __init__(self, server=None, **config):
        super().__init__(server.target if server else TARGET, config=tf.ConfigProto(**config))


class Server:
    """`tensorlane serve`. At the end of its block it must exit with `status` on `ending`."""

    def __init__(self, *flags, listen="127.0.0.1:0", under=(), env=None):
        self.status = 0
        self.ending = signal.SIGTERM
        self.log = os.memfd_create("log")
        fcntl.fcntl(self.log, fcntl.F_SETFL, os.O_APPEND)
        self.process = subprocess.Popen(
            [*under, BINARY, "serve", "--listen", listen, *flags],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )
        found = re.search(r"grpc://.*:(\d+)$", self.process.stdout.readline())
        assert found, f"the server did not start: {self.said()}"
        self.target = found[0]
        self.port = int(found[1])

    def said(self):
        """Its standard error so far."""
        return os.pread(self.log, 1 << 20, 0).decode()

    def pid(self, rank):
        launcher = self.process.pid
        for child in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split():
            if b"TENSORLANE_RANK=%d\0" % rank in Path(f"/proc/{child}/environ").read_bytes():
                return int(child)
        raise AssertionError(f"rank {rank} is not running")

    def stop(self):
        self.process.send_signal(self.ending)
        status = self.process.wait(PATIENCE)
        assert status == self.status, f"the server ended with {status}: {self.said()}"
        assert "panicked" not in self.said(), self.said()

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        try:
            if error is None:
                self.stop()
        finally:
            self.process.kill()
            self.process.wait()


def same(got, want, tolerance=0):
    got = tf.nest.flatten(got)
    want = tf.nest.flatten(want)
    assert len(got) == len(want), f"{len(got)} results, want {len(want)}"
    for g, w in zip(got, want, strict=True):
        if isinstance(w, np.ndarray | np.generic):
            alike = (g.dtype, g.shape) == (w.dtype, w.shape)
            assert alike, f"{g.dtype}{g.shape}, want {w.dtype}{w.shape}"
        if tolerance and np.asarray(w).dtype.kind in "fc":
            np.testing.assert_allclose(g, w, rtol=tolerance, atol=tolerance, equal_nan=False)
        else:
            np.testing.assert_array_equal(g, w)


@contextlib.contextmanager
def raises(error, mentions=""):
    try:
        yield
    except error as e:
        assert mentions in e.message, f"{mentions!r} is not in {e.message!r}"
    else:
        raise AssertionError(f"no {error.__name__}")


def times_out(session, fetch, feeds=None):
    """Runs a step that never ends, and returns when the server has given it up."""
    try:
        session.run(fetch, feeds, tf.RunOptions(timeout_in_ms=300))
    except tf.errors.DeadlineExceededError as e:
        # On a busy machine the client's own timer may come first, and then nothing tells it when.
        if "timed out" not in e.message:
            time.sleep(2)
    else:
        raise AssertionError("the step ended")


def on(device, fn, *args, **kwargs):
    with tf.device(device):
        return fn(*args, **kwargs)


def rand(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.5, shape).astype(np.float32)


def fresh_key():
    """Collective keys and variable names outlive sessions, so no run may reuse one."""
    return 1 + secrets.randbelow(2**30)


def eventually(condition):
    end = time.monotonic() + PATIENCE / 2
    while not condition():
        assert time.monotonic() < end, "it never came to be"
        time.sleep(0.01)


def can(possible, why):
    """Says whether a case can run here, and if not, why. In CI that is a failure."""
    if not possible:
        assert "CI" not in os.environ, why
        print(f"SKIPPED: {why}", file=sys.stderr, flush=True)
    return possible
