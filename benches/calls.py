#!/usr/bin/env python3
"""Times what an MPI program would move: the halo example beside MPI, C beside Rust, and `recv_any`.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial

import rivals
from contest import KIB, MIB, TARGET, TENSORLANE, compile_c, parse
from placement import compare
from standings import Table, print_turns, report
from tables import Ratio, Row, publish
from turns import Job, Race, batch, parser_of_races, player, run, samples_in_a_turn

PREFIX = (TARGET / "bench-prefix").resolve()
INSTALLED = [f"-I{PREFIX}/include", f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib", "-ltensorlane"]
RUST = str(TARGET / "release/examples/calls")
EDGES = [KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB]
ORDERS = {"-posted": ", receives first", "-blocking": ", sends first"}
PACKINGS = {"rows": {"": ""}, "columns": {"-typed": ", vector type", "-packed": ", packed"}}
# Each with its way, its ranks and the calls that it makes on its critical path.
CALLS = {
    "A send and a receive, to itself": ("exchange", 1, 2),
    "A probe": ("probe", 1, 1),
    "An all-reduce, alone": ("allreduce", 1, 1),
    "A round trip": ("exchange", 2, 4),
    "An all-reduce of two ranks": ("allreduce", 2, 1),
}
RECEIVES = {
    "64 senders, all with tensors waiting": ("queued", 65),
    "A round trip with one of 64 senders": ("awaited", 65),
    "A round trip with the only sender": ("awaited", 2),
}


def launched(program: str, ranks: int) -> Job:
    return Job([TENSORLANE, "launch", "-n", str(ranks), "--", program], ranks, {})


def halo(edges: str, args: argparse.Namespace) -> None:
    peers = []
    for it in rivals.tunings("shm", 2, "halo"):
        program = compile_c("halo_mpi.c", f"halo-{it.library}", *rivals.COMPILERS[it.library])
        job = Job([*it.launcher, program], 2, it.env)
        for packing, packed in PACKINGS[edges].items():
            for order, ordered in ORDERS.items():
                peers.append(player(it.name + packed + ordered, job, edges + packing + order))
    ours = launched(compile_c("halo_ours.c", "halo-ours", "cc", *INSTALLED), 2)
    ways = {"registered": edges, "ordinary": f"{edges}-ordinary"}
    races = [Race(player(name, ours, way), peers) for name, way in ways.items()]

    def samples(size: int) -> int:
        return samples_in_a_turn(size, batch(size) * (4 if edges == "rows" else 16), 0.3)

    results = run(races, args.sizes or EDGES, samples, args)
    if args.verbose:
        print_turns(results)
    title = f"A halo exchange of two {edges} each way"
    report(Table(f"halo-{edges}", title, races), results, not args.sizes)


def duel(race: Race, samples: int, args: argparse.Namespace) -> tuple[float, float, Ratio]:
    """The nanoseconds of each, and the ratio."""
    found = compare(run([race], [8], lambda _: samples, args)[8], race.ours.name, race.peer_names())
    if not found:
        raise SystemExit(f"{race.ours.name} had too few pairs in one placement; run this again")
    times = found[0].times
    return 1000 * times.ours, 1000 * times.theirs, Ratio.of(times, is_race=False)


def c_beside_rust(args: argparse.Namespace) -> None:
    program = compile_c("calls.c", "calls", "cc", *INSTALLED)
    rows: list[Row] = []
    for title, (way, ranks, calls) in CALLS.items():
        rust = player("Rust", launched(RUST, ranks), way)
        c, theirs, _ = duel(Race(player("C", launched(program, ranks), way), [rust]), 1000, args)
        rows.append([title, f"{c:.0f}", f"{theirs:.0f}", str(calls), f"{(c - theirs) / calls:.0f}"])
    headings = ["8 B", "C, ns", "Rust, ns", "Calls", "More for each call, ns"]
    publish("c-calls", "C's calls beside Rust's", headings, rows)


def any_beside_named(args: argparse.Namespace) -> None:
    rows: list[Row] = []
    for title, (way, ranks) in RECEIVES.items():
        job = launched(RUST, ranks)
        race = Race(player("any", job, f"{way}-any"), [player("named", job, way)])
        ours, named, ratio = duel(race, 5 if way == "queued" else 200, args)
        rows.append([title, f"{ours:.0f}", f"{named:.0f}", ratio])
    headings = ["8 B", "From any rank, ns", "From a named rank, ns", "Ratio (spread)"]
    publish("recv-any", "`recv_any` beside `recv`", headings, rows)


BENCHES: dict[str, Callable[[argparse.Namespace], None]] = {
    "rows": partial(halo, "rows"),
    "columns": partial(halo, "columns"),
    "c": c_beside_rust,
    "any": any_beside_named,
}


def main() -> None:
    args = parse(parser_of_races(__doc__, list(BENCHES)), list(BENCHES))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for bench in args.only:
        BENCHES[bench](args)


if __name__ == "__main__":
    main()
