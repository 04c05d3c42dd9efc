#!/usr/bin/env python3
"""Counts the instructions of an 8 B send and an 8 B read, beside perftest's on the same device.

Callgrind counts those between one `ibv_post_send` and the next, outside the software device. That
waits in `ibv_poll_cq` until it has a completion, so that no spinning is counted.
"""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from contest import TENSORLANE, output, serving
from rdma import PORT, perftest_command
from tables import Ratio, Row, publish

OPERATIONS = 480
DEVICE = "tensorlane_soft_verbs::verbs::"
POST = f"{DEVICE}post::post_send"
CALLS = [POST, f"{DEVICE}post::post_recv", f"{DEVICE}shared_receive::post_srq_recv"]
CALLS += [f"{DEVICE}completion::poll_cq"]
ON_DEVICE = [TENSORLANE, "soft-roce", "--"]


def count(command: list[str], env: dict[str, str] | None = None) -> int:
    """The median over the command's operations."""
    with tempfile.TemporaryDirectory() as folder:
        dumps = Path(folder) / "dumps"
        callgrind = ["valgrind", "--tool=callgrind", "--fair-sched=yes", "--combine-dumps=yes"]
        callgrind += [f"--toggle-collect={it}" for it in CALLS]
        callgrind += ["--collect-atstart=yes", f"--dump-before={POST}"]
        callgrind += [f"--callgrind-out-file={dumps}"]
        output([TENSORLANE, "soft-roce", "--poll-wait=50ms", "--", *callgrind, *command], env)
        lines = dumps.read_text().splitlines()
    counts = [int(it.split()[1]) for it in lines if it.startswith("totals:")]
    if len(counts) < OPERATIONS:
        raise SystemExit(f"{command[0]} posted only {len(counts)} work requests")
    return statistics.median_low(counts)


def ours(bench: str) -> int:
    command = [TENSORLANE, "bench", bench, "--transport=verbs", "--sizes=8", "--mode=copy"]
    # A sample is 16 operations.
    command += [f"--samples={OPERATIONS // 16}"]
    job = {"TENSORLANE_SIZE": "2", "TENSORLANE_ADDR": f"127.0.0.1:{PORT}"}
    job |= {"TENSORLANE_SECRET": os.urandom(16).hex(), "TENSORLANE_BIND": "off"}
    other = os.environ | job | {"TENSORLANE_RANK": "1"}
    with subprocess.Popen([*ON_DEVICE, *command], env=other) as peer:
        try:
            return count(command, job | {"TENSORLANE_RANK": "0"})
        finally:
            peer.kill()


def perftest(program: str) -> int:
    command = [*perftest_command(program, 8, OPERATIONS), "--use_old_post_send"]
    with serving([*ON_DEVICE, *command], PORT):
        return count([*command, "127.0.0.1"])


def main() -> None:
    rows: list[Row] = []
    for what, bench, program in [
        ("A send and a receive", "latency", "ib_send_lat"),
        ("A read", "get", "ib_read_lat"),
    ]:
        counts = ours(bench), perftest(program)
        share = Ratio(counts[0] / counts[1], is_race=False)
        rows.append([what, f"{counts[0]:,}", f"`{program}`", f"{counts[1]:,}", share])
    headings = ["8 B", "Ours", "Beside", "Its", "Ours / its"]
    publish("rdma-instructions", "Instructions outside the device", headings, rows)


if __name__ == "__main__":
    main()
