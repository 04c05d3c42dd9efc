#!/usr/bin/env python3
"""Compares all-reduce and broadcast with Open MPI's, MPICH's and Gloo's, on two cores.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import os
from collections import defaultdict
from functools import partial

from contest import SIZES, Contestant, best, measure, options, ours, ratio, show_size
from rivals import gloo, peers
from tables import Lines, Ratio, Row, median, publish

# A transport and a number of ranks.
LAYOUTS = [("shm", 2), ("shm", 4), ("tcp", 2)]
HEADINGS = [
    "Size",
    "Ours, µs",
    "Best MPI, µs",
    "Best MPI",
    "Ours / MPI",
    "`foreign` / MPI",
    "Ours / Gloo",
]


def main() -> None:
    args = options(__doc__, ["allreduce", "broadcast"])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for transport, ranks in LAYOUTS:
        others = list(peers(transport, ranks))
        flags = ["--transport", transport, "-n", str(ranks)]
        us = [
            Contestant(it, tuple(args.only), partial(ours, flags, it)) for it in ("copy", "foreign")
        ]
        results = measure(
            [*others[:2], *us, *others[2:], gloo(ranks)], args.only, SIZES, args.rounds
        )
        for bench in args.only:
            rows: list[Row] = []
            lines: Lines = defaultdict(dict)
            for size in SIZES:
                times = results[bench, size, False]
                shown = show_size(size)
                peer = best(times, others)
                own, foreign = (ratio(times, it.name, peer) for it in us)
                lines["tensorlane"][shown] = own
                lines["foreign"][shown] = foreign
                row: Row = [shown, median(times["copy"]), median(times[peer]), peer]
                row += [Ratio(own), Ratio(foreign)]
                rows.append([*row, Ratio(ratio(times, "copy", "Gloo"))])
            title = f"`bench {bench} {' '.join(flags)}`"
            publish(f"{bench}-{transport}-{ranks}", title, HEADINGS, rows, lines)


if __name__ == "__main__":
    main()
