#!/usr/bin/env python3
"""Times remote eager calls beside TensorFlow's scalar step across tasks.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

from contextlib import ExitStack
from functools import partial

from contest import Contestant, Times, measure, options, ours
from sessions import THEIR_PORTS, set_up, start_their_servers, verified
from tables import Row, median, publish, ratio

BENCHES = ["eager", "function"]
TRANSPORTS = ["shm", "tcp"]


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
    rows: list[Row] = []
    for bench in args.only:
        times = results[bench, 4, True]
        gains = [ratio(times, "TensorFlow", it, is_gain=True) for it in TRANSPORTS]
        rows.append([f"`{bench}`", *(median(times[it.name]) for it in contestants), *gains])
    headings = ["Call", "TensorFlow, µs", "`shm`, µs", "`tcp`, µs"]
    headings += [f"TensorFlow / `{transport}`" for transport in TRANSPORTS]
    publish("eager", "Eager calls", headings, rows)


if __name__ == "__main__":
    main()
