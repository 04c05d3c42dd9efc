#!/usr/bin/env python3
"""Times the backend of torch.distributed beside Gloo, with two ranks on one host.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import argparse
import os
import sys
from contextlib import ExitStack

import rivals
from contest import KIB, MIB, ROOT, Contestant, Times, measure, parse
from standings import Table, print_turns, publish_against_best, report
from turns import Job, Race, parser_of_races, player, run, samples_in_a_turn

LAUNCH = [sys.executable, "-m", "tensorlane", "launch", "-n", "2", "--"]
RANK = [sys.executable, str(ROOT / "benches/peers/pytorch_rank.py")]
TITLES = {
    "collectives": "Blocking calls on float32; the size is a rank's part",
    "ddp": "A DDP step of six 1024-wide layers at batch 8; the size is the gradients'",
    "fsdp": "An FSDP2 step of distilgpt2, on 64 tokens a rank",
}
COLLECTIVES = ["all_reduce", "all_gather_single", "all_gather", "reduce_scatter_single"]
COLLECTIVES += ["reduce_scatter"]
SIZES = [4 * KIB, MIB, 16 * MIB]
DDP_BYTES = 24 * MIB
# The timed steps in a turn.
DDP_STEPS = 15
FSDP_STEPS = 5
BINDINGS = {"": "off", ", bound": "on"}


def launched(backend: str, **env: str) -> Job:
    return Job([*LAUNCH, *RANK, backend], 2, {"GLOO_SOCKET_IFNAME": "lo", **env})


def gloos() -> dict[str, Job]:
    return {f"Gloo{it}": launched("gloo", TENSORLANE_BIND=bind) for it, bind in BINDINGS.items()}


def hold(bench: str, args: argparse.Namespace) -> None:
    is_ddp = bench == "ddp"
    ours = launched("tensorlane")
    theirs = gloos()
    races = [
        Race(player(way, ours, way), rivals.playing(theirs, way, f", {way}"))
        for way in ([bench] if is_ddp else COLLECTIVES)
    ]
    if is_ddp:
        results = run(races, [DDP_BYTES], lambda _: DDP_STEPS, args)
    else:
        results = run(races, args.sizes or SIZES, lambda it: samples_in_a_turn(it, 1, 200), args)
    if args.verbose:
        print_turns(results)
    report(Table(f"pytorch-{bench}", TITLES[bench], races), results, not args.sizes)


def trainer(name: str, job: Job) -> Contestant:
    def train(bench: str, size: int) -> Times:
        with ExitStack() as stack:
            job.start(stack)
            return {False: job.play(bench, size, FSDP_STEPS)}

    return Contestant(name, ("fsdp",), train)


def report_fsdp(rounds: int) -> None:
    """A step outlasts a placement of the cores, so each run is a job of its own."""
    ours = trainer("tensorlane", launched("tensorlane"))
    peers = [trainer(name, job) for name, job in gloos().items()]
    (times,) = measure([ours, *peers], ["fsdp"], [0], rounds).values()
    publish_against_best("pytorch-fsdp", TITLES["fsdp"], times, [ours], peers)


def main() -> None:
    args = parse(parser_of_races(__doc__, list(TITLES)), list(TITLES))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for bench in args.only:
        if bench == "fsdp":
            report_fsdp(args.rounds)
        else:
            hold(bench, args)


if __name__ == "__main__":
    main()
