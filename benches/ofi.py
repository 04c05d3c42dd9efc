#!/usr/bin/env python3
"""Runs `tensorlane bench latency` on `ofi` interleaved with fi_pingpong, on one provider.

That is FI_PROVIDER, or else tcp, in the system's libfabric and in the one under target/libfabric.
"""

import argparse
import json
import os
import re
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

PORT = 47592
SIZES = [8, KIB, 8 * KIB, 64 * KIB, MIB, 16 * MIB]


def round_trips(size: int) -> int:
    """Enough that the time of connecting, which fi_pingpong counts, does not matter."""
    return max(100, 2048 * MIB // max(size, 40 * KIB))


def latency(_: str, size: int) -> Times:
    return ours(["--transport", "ofi"], "copy", "latency", size)


def pingpong(_: str, size: int) -> Times:
    first, second = map(str, sorted(os.sched_getaffinity(0))[:2])
    command = ["fi_pingpong", "-p", os.environ["FI_PROVIDER"], "-e", "rdm"]
    command += ["-S", str(size), "-I", str(round_trips(size))]
    with serving(["taskset", "-c", second, *command, "-B", str(PORT)], PORT):
        report = output(["taskset", "-c", first, *command, "-P", str(PORT), "127.0.0.1"])
    # The last columns are the mean µs of half a round trip, and its inverse.
    return {False: float(report.split()[-2])}


def describe() -> str:
    """Which library and provider a job gets."""
    report = json.dumps(json.loads(output([TENSORLANE, "doctor", "--transport", "ofi", "--json"])))
    found = re.search(r"libfabric ([\d.]+), provider (\S+)", report)
    if not found:
        raise SystemExit(f"doctor does not name libfabric's provider:\n{report}")
    return f"{found[1]}, `{found[2]}`"


def race(rounds: int) -> list[Row]:
    contestant = partial(Contestant, benches=("latency",))
    both = [contestant("ours", run=latency), contestant("fi_pingpong", run=pingpong)]
    library = describe()
    rows: list[Row] = []
    for (_, size, _), times in measure(both, ["latency"], SIZES, rounds).items():
        medians = [median(times[it.name]) for it in both]
        rows.append([library, show_size(size), *medians, ratio(times, "ours", "fi_pingpong")])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how often to run each contestant")
    rounds = parser.parse_args().rounds
    os.environ.setdefault("FI_PROVIDER", "tcp")
    rows = race(rounds)
    if os.environ["FI_PROVIDER"] == "tcp":
        os.environ["LD_LIBRARY_PATH"] = str(ROOT / "target/libfabric/lib")
        rows += race(rounds)
    headings = ["libfabric", "Size", "Ours, µs", "`fi_pingpong`, µs", "Ours / `fi_pingpong`"]
    publish("ofi", "`bench latency` on `ofi`", headings, rows)


if __name__ == "__main__":
    main()
