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
POST = "tensorlane_soft_verbs::verbs::post::post_send"
ON_DEVICE = [TENSORLANE, "soft-roce", "--"]
CALLGRIND = ["valgrind", "--tool=callgrind", "--fair-sched=yes", "--separate-threads=yes"]
CALLGRIND += ["--compress-strings=no", "--compress-pos=no", f"--dump-before={POST}"]


def outside_device(dump: str, device: str) -> int:
    """A dump's instructions, less those of its calls into the library `device`."""
    total = 0
    library = callee = ""
    lines = iter(dump.splitlines())
    for line in lines:
        key, _, value = line.partition("=")
        if key == "ob":
            library = value
        elif key == "cob":
            callee = value
        elif key == "calls":
            # The next line has the calls' position and their inclusive cost.
            cost = next(lines).split()[1:]
            if cost and callee == device != library:
                total -= int(cost[0])
            callee = ""
        elif line.startswith("totals:"):
            total += int(line.split()[1])
    return total


def library_of(function: str, dump: str) -> str:
    before = dump[: dump.index(f"\ncfn={function}\n")]
    return before.rpartition("\ncob=")[2].splitlines()[0]


def count(command: list[str], env: dict[str, str] | None = None) -> int:
    """The median over the operations of the command's main thread."""
    with tempfile.TemporaryDirectory() as folder:
        callgrind = [*CALLGRIND, f"--callgrind-out-file={folder}/dump"]
        output([TENSORLANE, "soft-roce", "--poll-wait=50ms", "--", *callgrind, *command], env)
        dumps = [it.read_text() for it in Path(folder).glob("dump.*-01")]
    dumps = [it for it in dumps if f"\ncfn={POST}\n" in it]
    if len(dumps) < OPERATIONS - 1:
        raise SystemExit(f"{command[0]} posted only {len(dumps)} work requests")
    device = library_of(POST, dumps[0])
    return statistics.median_low(outside_device(it, device) for it in dumps)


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
