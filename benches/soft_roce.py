#!/usr/bin/env python3
"""Runs perftest on the device of `tensorlane soft-roce`, interleaved with the `soft-roce` transport.

It also measures what the device costs when idle, and its memory at two message sizes.
"""

import argparse
import os
import subprocess
import time
from functools import partial
from pathlib import Path

from contest import KIB, MIB, TENSORLANE, Contestant, Times, measure, ours, serving, show_size
from placement import quotient
from rdma import PORT, perftest, perftest_command
from tables import Ratio, Row, figure, median, publish

ON_DEVICE = [TENSORLANE, "soft-roce", "--"]
IDLE_SECONDS = 10


def transport(bench: str, _: str, size: int) -> Times:
    return ours(["--transport", "soft-roce"], "copy", bench, size)


def race(program: str, benches: list[str], size: int, rounds: int) -> Row:
    """A row for `program` beside the quickest of the transport's benchmarks."""
    device = Contestant(program, ("get",), partial(perftest, ON_DEVICE, program, []))
    rivals = [Contestant(it, ("get",), partial(transport, it)) for it in benches]
    (times,) = measure([device, *rivals], ["get"], [size], rounds).values()
    best = min(benches, key=lambda it: sorted(times[it])[rounds // 2])
    title = f"`{program}` at {show_size(size)}"
    share = Ratio.of(quotient(times[program], times[best]), is_race=False)
    return [title, median(times[program]), f"`bench {best}`", median(times[best]), share]


def idle_percent() -> float:
    """The processor time of a server that has the device open and waits for a client."""

    def used(process: int) -> float:
        stats = Path(f"/proc/{process}/task").glob("*/schedstat")
        return sum(int(it.read_text().split()[0]) for it in stats) / 1e9

    with subprocess.Popen([*ON_DEVICE, "rping", "-s"]) as server:
        time.sleep(1)
        before = used(server.pid)
        time.sleep(IDLE_SECONDS)
        after = used(server.pid)
        server.kill()
    return 100 * (after - before) / IDLE_SECONDS


def spare_memory(size: int) -> float:
    """The peak MiB of `ib_read_bw`'s client besides its own buffer, which is of two messages."""
    command = [*ON_DEVICE, *perftest_command("ib_read_bw", size, 8), "-t", "4"]
    with serving(command, PORT):
        quiet = subprocess.DEVNULL
        client = subprocess.Popen([*command, "127.0.0.1"], stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(client.pid, 0)
    if status != 0:
        raise SystemExit(f"{' '.join(command)} failed")
    return (usage.ru_maxrss * KIB - 2 * size) / MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="how often to run each contestant")
    rounds = parser.parse_args().rounds
    rows = [race("ib_read_lat", ["get"], size, rounds) for size in (8, 4 * KIB, 64 * KIB, MIB)]
    rows.append(race("ib_read_bw", ["get", "bandwidth"], MIB, rounds))
    headings = ["On the device", "µs", "On the transport", "µs", "Device / transport"]
    publish("soft-roce-device", "perftest beside the `soft-roce` transport", headings, rows)
    costs: list[Row] = [["Idle, % of a core", figure(idle_percent())]]
    for size in 16 * MIB, 512 * MIB:
        title = f"`ib_read_bw` at {show_size(size)}: peak MiB besides its buffer"
        costs.append([title, figure(spare_memory(size))])
    publish("soft-roce-costs", "What the device costs", ["", "Measured"], costs)


if __name__ == "__main__":
    main()
