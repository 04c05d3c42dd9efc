#!/usr/bin/env python3
"""Times the backend of torch.distributed beside Gloo, with two ranks on one host.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import argparse
import os
import sys

import rivals
from contest import KIB, MIB, ROOT, parse
from standings import Table, print_turns, report
from turns import Job, Race, parser_of_races, player, run, samples_in_a_turn

LAUNCH = [sys.executable, "-m", "tensorlane", "launch", "-n", "2", "--"]
RANK = [sys.executable, str(ROOT / "benches/peers/pytorch_rank.py")]
TITLES = {
    "collectives": "Blocking calls on float32; the size is a rank's part",
    "ddp": "A DDP step of six 1024-wide layers at batch 8; the size is the gradients'",
    "fsdp": "An FSDP2 step of distilgpt2, on 64 tokens a rank; the size is the gradients'",
}
COLLECTIVES = ["all_reduce", "all_gather_single", "all_gather", "reduce_scatter_single"]
COLLECTIVES += ["reduce_scatter"]
SIZES = {"collectives": [4 * KIB, MIB, 16 * MIB], "ddp": [24 * MIB], "fsdp": [312 * MIB]}
BINDINGS = {"": "off", ", bound": "on"}


def launched(backend: str, **env: str) -> Job:
    return Job([*LAUNCH, *RANK, backend], 2, {"GLOO_SOCKET_IFNAME": "lo", **env})


def hold(bench: str, args: argparse.Namespace) -> None:
    ours = launched("tensorlane")
    theirs = {
        f"Gloo{suffix}": launched("gloo", TENSORLANE_BIND=bind) for suffix, bind in BINDINGS.items()
    }
    races = [
        Race(player(way, ours, way), rivals.playing(theirs, way, f", {way}"))
        for way in (COLLECTIVES if bench == "collectives" else [bench])
    ]
    sizes = (bench == "collectives" and args.sizes) or SIZES[bench]
    results = run(races, sizes, lambda size: samples_in_a_turn(size, 1, 200), args)
    if args.verbose:
        print_turns(results)
    report(Table(f"pytorch-{bench}", TITLES[bench], races), results, not args.sizes)


def main() -> None:
    args = parse(parser_of_races(__doc__, list(TITLES)), list(TITLES))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for bench in args.only:
        hold(bench, args)


if __name__ == "__main__":
    main()
