"""Drives `tensorlane serve` with an unmodified TensorFlow client.

Run it under scripts/isolated.sh, with the Python of target/tensorflow. Each transport has a server,
and each case a fork, since a step that is blocked in TensorFlow cannot be interrupted.
"""

import argparse
import importlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import harness
from harness import CASES, PATIENCE, SLOW_CASES, Server, tf

FORK = multiprocessing.get_context("fork")


def in_child(fn, pipe):
    os.setpgid(0, 0)
    try:
        with tf.Graph().as_default():
            fn()
        pipe.send(None)
    except Exception as e:  # noqa: BLE001
        ours = traceback.extract_tb(e.__traceback__)
        places = [f"{Path(it.filename).name}:{it.lineno}" for it in ours if "_cases" in it.filename]
        text = " ".join(str(getattr(e, "message", e)).split())
        pipe.send(f"{' '.join(places)}: {type(e).__name__}: {text[-1000:]}")


def run_case(fn, timeout):
    """Gives what went wrong, if anything did."""
    results, pipe = FORK.Pipe(duplex=False)
    child = FORK.Process(target=in_child, args=(fn, pipe))
    child.start()
    pipe.close()
    try:
        return results.recv() if results.poll(timeout) else f"no result after {timeout} s"
    except EOFError:
        return "the client crashed"
    finally:
        # The group has whatever the case has started.
        os.killpg(child.pid, signal.SIGKILL)
        child.join()


def run_all(transport, names, timeout):
    os.environ["TENSORLANE_TRANSPORT"] = transport
    failed = []
    with Server() as server:
        harness.TARGET = server.target
        for name in names:
            start = time.monotonic()
            is_slow = name in SLOW_CASES
            error = run_case((CASES | SLOW_CASES)[name], timeout * (10 if is_slow else 1))
            outcome = f"FAIL {transport} {name}: {error}" if error else f"ok   {transport} {name}"
            print(f"{outcome} ({time.monotonic() - start:.1f} s)\n", end="", flush=True)
            failed += [name] if error else []
            assert server.process.poll() is None, f"the server has died: {server.said()}"
    print(f"{transport}: {len(names) - len(failed)} passed, {len(failed)} failed", *failed)
    sys.exit(1 if failed else 0)


def main():
    for path in sorted(Path(__file__).parent.glob("*_cases.py")):
        importlib.import_module(path.stem)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the tensorlane command")
    parser.add_argument("cases", nargs="*", metavar="case", help=" ".join(CASES | SLOW_CASES))
    parser.add_argument("--transport", action="append", help="by default, shm and tcp")
    parser.add_argument("--slow", action="store_true", help="run the slow cases instead")
    parser.add_argument("--timeout", type=float, default=PATIENCE, help="seconds for each case")
    args = parser.parse_intermixed_args()
    if unknown := set(args.cases) - set(CASES | SLOW_CASES):
        parser.error(f"unknown cases: {' '.join(sorted(unknown))}")
    harness.BINARY = os.path.abspath(args.binary)
    names = args.cases or list(SLOW_CASES if args.slow else CASES)
    lanes = [
        FORK.Process(target=run_all, args=(transport, names, args.timeout))
        for transport in args.transport or ["shm", "tcp"]
    ]
    for lane in lanes:
        lane.start()
        if args.slow:  # Some take many gigabytes.
            lane.join()
    for lane in lanes:
        lane.join()
    return 1 if any(lane.exitcode for lane in lanes) else 0


if __name__ == "__main__":
    sys.exit(main())
