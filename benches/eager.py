#!/usr/bin/env python3
"""Times remote eager calls beside TensorFlow's scalar step across tasks.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import statistics
from contextlib import ExitStack
from functools import partial

from contest import Contestant, Times, measure, options, ours, print_table, ratio
from sessions import THEIR_PORTS, set_up, start_their_servers, verified

BENCHES = ["eager", "function"]
TRANSPORTS = ["shm", "tcp"]
# How many times faster than TensorFlow `shm` should be.
TARGET = 30


def theirs(_bench: str, size: int) -> Times:
    return {True: verified(THEIR_PORTS[0], "scalar_cross", size)[False]}


def main() -> None:
    args = options(__doc__, BENCHES)
    set_up()
    contestants = [Contestant("TensorFlow", tuple(BENCHES), theirs)]
    for name in TRANSPORTS:
        run = partial(ours, ["--transport", name], "view")
        contestants.append(Contestant(name, tuple(BENCHES), run))
    with ExitStack() as servers:
        start_their_servers(servers)
        results = measure(contestants, args.only, [4], args.rounds)
    rows = []
    for bench in args.only:
        times = results[bench, 4, True]
        shm, tcp = (ratio(times, "TensorFlow", transport) for transport in TRANSPORTS)
        medians = [f"{statistics.median(times[it.name]):.1f}" for it in contestants]
        verdict = f"**{shm:.0f}** ({TARGET}, {'met' if shm >= TARGET else 'MISSED'})"
        rows.append([f"`{bench}`", *medians, verdict, f"{tcp:.0f}"])
    headings = ["Call", "TensorFlow, µs", "`shm`, µs", "`tcp`, µs"]
    headings += [f"TensorFlow / `{transport}`" for transport in TRANSPORTS]
    print_table("A scalar to another worker and back", headings, rows)


if __name__ == "__main__":
    main()
