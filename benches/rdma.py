#!/usr/bin/env python3
"""Runs `tensorlane bench get` interleaved with perftest, through one port of one RDMA device."""

import argparse
import json
import os
import sys
from functools import partial

from contest import (
    KIB,
    MIB,
    ROOT,
    TENSORLANE,
    Contestant,
    Times,
    measure,
    ours,
    output,
    serving,
    show_size,
)
from tables import Row, median, publish, ratio

PORT = 18515
EMULATED = "SOFT_ROCE_GUEST" in os.environ


def samples(size: int) -> int:
    return max(20, (4 * MIB if EMULATED else 1024 * MIB) // max(size, 8 * KIB))


def get(_: str, size: int) -> Times:
    return ours(["--transport", "verbs", "--samples", str(samples(size))], "copy", "get", size)


def perftest_command(program: str, size: int, count: int) -> list[str]:
    return [program, "-F", "-p", str(PORT), "-s", str(size), "-n", str(count)]


def perftest(wrapper: list[str], program: str, device: list[str], _: str, size: int) -> Times:
    first, second = map(str, sorted(os.sched_getaffinity(0))[:2])
    command = [*wrapper, *perftest_command(program, size, samples(size)), *device]
    with serving(["taskset", "-c", second, *command], PORT):
        lines = output(["taskset", "-c", first, *command, "127.0.0.1"]).splitlines()
    row = next(line.split() for line in lines if line.split()[:1] == [str(size)])
    # The columns are the typical latency in µs, and the average bandwidth in MiB/s.
    return {False: float(row[4]) if program == "ib_read_lat" else size / MIB / float(row[3]) * 1e6}


def measure_here(rounds: int) -> None:
    report = json.loads(output([TENSORLANE, "doctor", "--transport", "verbs", "--json"]))
    used = next(it for it in report["ranks"][0]["devices"] if it["port"])
    os.environ["TENSORLANE_RDMA_DEVICE"] = used["name"]
    device = ["-d", used["name"], "-i", str(used["port"]), "-x", str(used["gid_index"])]
    us = Contestant("ours", ("get",), get)
    results = []
    for program, sizes in ("ib_read_lat", [8, 4 * KIB, 64 * KIB, MIB]), ("ib_read_bw", [MIB]):
        peer = Contestant(program, ("get",), partial(perftest, [], program, device))
        measured = measure([us, peer], ["get"], sizes, rounds)
        results += [(program, size, times) for (_, size, _), times in measured.items()]
    print(json.dumps({"device": None if EMULATED else used["name"], "results": results}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often to run each contestant")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        measure_here(args.rounds)
        return
    # The guest cannot write to this machine's files, so the results come back as its last line.
    command = [str(ROOT / "scripts/on-rdma.sh"), "--guest", "python3", __file__, "--here"]
    command += sys.argv[1:]
    report = json.loads(output(command, timeout=1200).splitlines()[-1])
    device = report["device"]
    rows: list[Row] = []
    for program, size, times in report["results"]:
        share = ratio(times, "ours", program)
        medians = [median(times[it]) for it in ("ours", program)]
        rows.append([f"`{program}` at {show_size(size)}", *medians, share])
    where = f"on {device}" if device else "emulated"
    headings = ["Peer", "Ours, µs", "Peer, µs", f"Ours / peer, {where}"]
    publish("rdma", "`bench get` on `verbs`", headings, rows)


if __name__ == "__main__":
    main()
