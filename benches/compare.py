#!/usr/bin/env python3
"""Races `tensorlane bench` against Open MPI, MPICH, UCX and Gloo on two cores.

`make bench` runs this in a network namespace of its own, because the peers would otherwise use
every interface. docs/benchmarks.md explains the method.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import rivals
from contest import MIB, SIZES, TENSORLANE, names_among, output, parse
from standings import Table, print_turns, report
from tables import median, publish
from turns import LARGE, Job, Player, Race, batch, parser_of_races, player, run, samples_in_a_turn

WITH_PARTS = ["allgather", "reducescatter", "alltoall"]
COLLECTIVES = ["allreduce", "broadcast", *WITH_PARTS]
# The benchmarks of each layout, which is a transport and a number of ranks.
PLAN = {
    "shm-2": ["latency", "bandwidth", "get", *COLLECTIVES, "step"],
    "shm-4": ["allreduce", "broadcast"],
    "tcp-2": ["latency", "mixed", "bandwidth", "allreduce", "broadcast"],
}
MODES = {
    "registered": ["--mode", "copy"],
    "foreign": ["--mode", "foreign"],
    "touch": ["--mode", "copy", "--touch"],
    "view": ["--mode", "view"],
}
# Each of these picks a table in which the others are not the tuned peers.
EXTRAS = ["limit", "defaults", "gloo", "soft-roce"]
# NumPy asks for huge pages from this size, and so does `foreign`.
HUGE_PAGES_FROM = 4 * MIB
# In `mixed`, the number of samples of 8 B, and then of the size that is timed.
MIXED_SAMPLES = 400


@dataclass(frozen=True)
class Contest:
    """One benchmark in one layout."""

    binary: str
    bench: str
    transport: str
    ranks: int

    def samples(self, size: int) -> int:
        if self.bench == "mixed":
            return MIXED_SAMPLES
        operations = batch(size) * (2 if self.bench in ("latency", "broadcast") else 1)
        if self.bench == "bandwidth":
            operations = 64 if size <= MIB else 1
        is_direct = self.transport == "shm" and self.ranks == 2
        return samples_in_a_turn(size, operations, 0.3 if is_direct else 5)

    def time(self, flags: list[str], may_advise: bool, size: int, samples: int) -> float:
        bench = self.bench
        # A new process has cold memory and sockets, so a short run is done twice.
        sizes = [size, size] if size <= LARGE else [size]
        if bench == "mixed":
            bench = "latency"
            sizes = [8, size]
        command = [self.binary, "bench", bench, "--json", "--transport", self.transport]
        command += ["-n", str(self.ranks), "--samples", str(samples)]
        command += ["--sizes", ",".join(map(str, sizes)), *flags]
        command += ["--huge-pages"] * (may_advise and size >= HUGE_PAGES_FROM)
        return float(json.loads(output(command))[-1]["median_us"])

    def ours(self, line: str) -> Player:
        return Player(line, partial(self.time, MODES[line], line == "foreign"))

    def races(self, lines: list[str], peers: list[Player]) -> list[Race]:
        return [Race(self.ours(line), peers) for line in lines]

    def title(self, suffix: str = "") -> str:
        return f"`bench {self.bench} --transport {self.transport} -n {self.ranks}`{suffix}"


def after_small_messages(name: str, job: Job) -> Player:
    def play(size: int, samples: int) -> float:
        job.play("latency", 8, samples)
        return job.play("latency", size, samples)

    return Player(name, play, job)


def against_defaults(contest: Contest) -> Table:
    job = rivals.untuned()
    races = []
    for way, flags in ("latency", []), ("touch", ["--touch"]):
        suffix = ", touching" * bool(flags)
        ours = Player(f"plain{suffix}", partial(contest.time, MODES["foreign"] + flags, False))
        races.append(Race(ours, [player(f"Open MPI's defaults{suffix}", job, way)]))
    return Table("defaults", contest.title(" on plain heap memory, beside an untuned MPI"), races)


def against_limits(contest: Contest) -> Table:
    races = [
        Race(contest.ours("registered"), rivals.limits(["memcpy", "stream"], touch=False)),
        Race(contest.ours("touch"), rivals.limits(["memcpy", "stream", "rotate"], touch=True)),
        Race(contest.ours("view"), rivals.limits(["view"], touch=True)),
    ]
    return Table("latency-limit", contest.title(" beside the limit"), races, is_race=False)


def tables(contest: Contest) -> Iterator[Table]:
    """The tables against the tuned peers, with all their lines."""
    bench = contest.bench
    jobs = rivals.mpi_jobs(contest.transport, contest.ranks, bench)
    both = ["registered", "foreign"]
    name = f"{bench}-{contest.transport}-{contest.ranks}"
    if bench == "mixed":
        peers = [after_small_messages(*it) for it in jobs.items()]
        title = replace(contest, bench="latency").title(" after a run of 8 B messages")
        yield Table(name, title, contest.races(both, peers))
        return
    peers = rivals.playing(jobs, bench)
    if bench == "allreduce":
        peers += rivals.playing(jobs, "inplace", ", in place")
    if bench == "reducescatter":
        peers += rivals.playing(jobs, "counts", ", with counts")
    if bench == "latency":
        peers += rivals.ucx(contest.transport)
    yield Table(name, contest.title(), contest.races(both[:1] if bench == "get" else both, peers))
    if bench == "latency":
        peers = rivals.playing(jobs, "touch", ", touching")
        peers += rivals.playing(jobs, "rotate", ", rotating")
        races = contest.races(["touch", "view"] if contest.transport == "shm" else ["touch"], peers)
        yield Table(f"{name}-touch", contest.title(", writing and reading every byte"), races)


def extra_tables(contest: Contest, lines: list[str]) -> Iterator[Table]:
    bench = contest.bench
    is_tcp = contest.transport == "tcp"
    if "limit" in lines and bench == "latency" and not is_tcp:
        yield against_limits(contest)
    if "defaults" in lines and bench == "latency" and not is_tcp:
        yield against_defaults(contest)
    if "gloo" in lines and bench in ("allreduce", "broadcast") and is_tcp:
        races = contest.races(["foreign"], [rivals.gloo(contest.ranks, bench)])
        yield Table(f"{bench}-gloo", contest.title(" beside Gloo"), races)
    if "soft-roce" in lines and bench in ("latency", "bandwidth") and is_tcp:
        roce = replace(contest, transport="soft-roce")
        race = Race(
            replace(roce.ours("registered"), name="soft-roce"), [contest.ours("registered")]
        )
        yield Table(f"{bench}-soft-roce", roce.title(" beside `tcp`"), [race], is_race=False)


def hold(contest: Contest, args: argparse.Namespace) -> bool:
    """Runs and reports the chosen lines of a contest. Gives whether it has any."""
    chosen: list[tuple[Table, bool]] = []
    for table in tables(contest):
        races = [it for it in table.races if it.ours.name in args.lines]
        if races:
            chosen.append((replace(table, races=races), races == table.races))
    chosen += [(table, True) for table in extra_tables(contest, args.lines)]
    is_mixed = contest.bench == "mixed"
    sizes = [MIB] if is_mixed else args.sizes or SIZES
    if not chosen or (is_mixed and MIB not in (args.sizes or SIZES)):
        return False
    races = [race for table, _ in chosen for race in table.races]
    results = run(races, sizes, contest.samples, args)
    if args.verbose:
        print_turns(results)
    for table, has_all_lines in chosen:
        report(table, results, has_all_lines and not args.sizes)
    return True


def report_step(contest: Contest, rounds: int) -> None:
    steps = [contest.time([], False, 4, 1000) for _ in range(rounds)]
    publish("step", "`bench step`", ["Step", "Ours, µs"], [["100 hops", median(steps)]])


def main() -> None:
    benches = list(dict.fromkeys(bench for own in PLAN.values() for bench in own))
    parser = parser_of_races(__doc__, benches)
    for flag, names in ("--layouts", list(PLAN)), ("--lines", [*MODES, *EXTRAS]):
        parser.add_argument(flag, type=names_among(names), default=names, help=",".join(names))
    parser.add_argument("--binary", default=TENSORLANE, help="the tensorlane command to time")
    args = parse(parser, benches)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    has_measured = False
    for layout in args.layouts:
        transport, ranks = layout.split("-")
        for bench in (it for it in PLAN[layout] if it in args.only):
            contest = Contest(args.binary, bench, transport, int(ranks))
            if bench != "step":
                has_measured |= hold(contest, args)
            elif "view" in args.lines and not args.sizes:
                report_step(contest, args.rounds)
                has_measured = True
    if not has_measured:
        sys.exit("no table has those benchmarks, layouts, lines and sizes together")


if __name__ == "__main__":
    main()
