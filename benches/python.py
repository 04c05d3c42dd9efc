#!/usr/bin/env python3
"""Times the Python package beside mpi4py and NIXL, on one host.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import argparse
import os
import re
import sys
from pathlib import Path

import rivals
from contest import (
    BUILD,
    ROOT,
    SIZES,
    Contestant,
    Times,
    measure,
    output,
    parse,
)
from standings import Table, print_turns, publish_against_best, report
from turns import Job, Race, batch, parser_of_races, player, run, samples_in_a_turn

RANK = [sys.executable, str(ROOT / "benches/peers/python_rank.py")]
FETCH = [sys.executable, str(ROOT / "benches/peers/python_fetch.py")]
LAUNCH = [sys.executable, "-m", "tensorlane", "launch", "-n", "2", "--"]
TITLES = {
    "latency": "Half a round trip in Python",
    "allreduce": "All-reduce of a float32 NumPy array, in place",
    "fetch": "Fetching distilgpt2 on one host",
    "fetch-tcp": "Fetching distilgpt2 over TCP",
}
BINDINGS = {"": "off", ", bound": "on"}


def mpi4py_env(library: str) -> dict[str, str]:
    """What makes mpi4py load this MPI."""
    if library == "openmpi":
        return {"MPI4PY_MPIABI": "openmpi"}
    if library == "openmpi-newer":
        path = rivals.NEWER / "lib/libmpi.so.40"
        return {"MPI4PY_MPIABI": "openmpi", "LD_PRELOAD": str(path)}
    # mpi4py's wheel knows MPICH's library by another name than Debian gives it.
    link = BUILD / "mpich-abi/libmpi.so.12"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": str(link.parent)}


def launched(library: str, **env: str) -> Job:
    return Job([*LAUNCH, *RANK, library], 2, {"TENSORLANE_TRANSPORT": "shm", **env})


def numpy_races(bench: str) -> list[Race]:
    jobs = {}
    for it in rivals.tunings("shm", 2, bench):
        settings = [f"{name}={value}" for name, value in mpi4py_env(it.library).items()]
        jobs[it.name] = Job([*it.launcher, "env", *settings, *RANK, "mpi4py"], 2, it.env)
    peers = rivals.playing(jobs, bench)
    if bench == "allreduce":
        peers += rivals.playing(jobs, "inplace", ", in place")
        return [Race(player("ordinary", launched("ordinary"), "inplace"), peers)]
    return [Race(player(it, launched(it), bench), peers) for it in ("registered", "ordinary")]


def hold(bench: str, args: argparse.Namespace) -> None:
    def samples(size: int) -> int:
        return samples_in_a_turn(size, batch(size) * (2 if bench == "latency" else 1), 1)

    races = numpy_races(bench)
    results = run(races, args.sizes or SIZES, samples, args)
    if args.verbose:
        print_turns(results)
    report(Table(f"python-{bench}", TITLES[bench], races), results, not args.sizes)


def fetcher(name: str, which: str, **env: str) -> Contestant:
    def fetch(_bench: str, _size: int) -> Times:
        said = output([*LAUNCH, *FETCH, which], env)
        return {False: float(re.findall(r"median (\S+)", said)[0])}

    return Contestant(name, ("fetch",), fetch)


def report_fetch(bench: str, rounds: int) -> None:
    """Each run is a job of its own, since NIXL's progress thread would disturb the others' turns."""
    is_tcp = bench == "fetch-tcp"
    transport = "tcp" if is_tcp else "shm"
    ours = [fetcher(it, it, TENSORLANE_TRANSPORT=transport) for it in ("registered", "ordinary")]
    env = {"UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "error"}
    env["UCX_TLS"] = "tcp,self" if is_tcp else "sm,tcp,self"
    peers = [
        fetcher(f"NIXL{suffix}", "nixl", TENSORLANE_BIND=bind, **env)
        for suffix, bind in BINDINGS.items()
    ]
    (times,) = measure(ours + peers, ["fetch"], [0], rounds).values()
    publish_against_best(f"python-{bench}", TITLES[bench], times, ours, peers)


def main() -> None:
    args = parse(parser_of_races(__doc__, list(TITLES)), list(TITLES))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for bench in args.only:
        if bench.startswith("fetch"):
            report_fetch(bench, args.rounds)
        else:
            hold(bench, args)


if __name__ == "__main__":
    main()
