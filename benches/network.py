#!/usr/bin/env python3
"""Compares `tcp` with Open MPI and UCX over TCP, and `soft-roce` with `tcp`, on loopback.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

from functools import partial

from contest import SIZES, Contestant, Results, best, measure, options, ours, ratio, show_size
from rivals import peers
from tables import Ratio, Row, median, publish


def report(results: Results, bench: str, touch: bool, others: list[Contestant]) -> None:
    rows: list[Row] = []
    for size in SIZES:
        times = results[bench, size, touch]
        peer = best(times, others)
        tcp, theirs, roce = (median(times[it]) for it in ("tcp", peer, "soft-roce"))
        over_peer = Ratio(ratio(times, "tcp", peer))
        over_tcp = Ratio(ratio(times, "soft-roce", "tcp"), is_race=False)
        rows.append([show_size(size), tcp, theirs, peer, over_peer, roce, over_tcp])
    headings = ["Size", "`tcp`, µs", "Best peer, µs", "Best peer", "`tcp` / peer"]
    headings += ["`soft-roce`, µs", "`soft-roce` / `tcp`"]
    title = f"`bench {bench}{' --touch' * touch}` on sockets"
    publish(f"sockets-{bench}{'-touch' * touch}", title, headings, rows)


def main() -> None:
    args = options(__doc__, ["latency", "bandwidth"])
    others = list(peers("tcp"))
    us = [
        Contestant(name, tuple(args.only), partial(ours, ["--transport", name], "copy"))
        for name in ("tcp", "soft-roce")
    ]
    middle = len(others) // 2
    results = measure(others[:middle] + us + others[middle:], args.only, SIZES, args.rounds)
    for bench in args.only:
        for touch in (False, True)[: 1 + (bench == "latency")]:
            report(results, bench, touch, others)


if __name__ == "__main__":
    main()
