"""Running contestants in turn and comparing them. docs/benchmarks.md explains the method."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
TENSORLANE = str(TARGET / "release/tensorlane")
KIB = 1 << 10
MIB = 1 << 20
SIZES = [8, 4 * KIB, 64 * KIB, MIB, 64 * MIB]

# Median microseconds, by whether every byte was touched.
Times = dict[bool, float]
# Every round's time, by benchmark, size, touch and contestant.
Results = dict[tuple[str, int, bool], dict[str, list[float]]]


@dataclass
class Contestant:
    name: str
    benches: tuple[str, ...]
    run: Callable[[str, int], Times]


def options(description: str, benches: list[str], rounds: int = 3) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", choices=benches, action="append", help="run just this benchmark")
    parser.add_argument("--rounds", type=int, default=rounds, help="runs of each contestant")
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("the benchmarks need two cores")
    args.only = args.only or benches
    return args


def output(command: list[str], env: dict[str, str] | None = None, timeout: int = 300) -> str:
    done = subprocess.run(
        command,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def serving(command: list[str], port: int, env: dict[str, str] | None = None) -> Iterator[None]:
    """Runs a peer's server, which listens on `port` when the block starts."""
    environment = os.environ | (env or {})
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as server:
        try:
            while server.poll() is None and not output(["ss", "-Hltn", f"sport {port}"]):
                time.sleep(0.01)
            yield
        finally:
            server.kill()


def ours(flags: list[str], mode: str, bench: str, size: int) -> Times:
    command = [TENSORLANE, "bench", bench, "--json", *flags]
    command += ["--sizes", str(size), "--mode", mode]
    touches = [[], ["--touch"]] if bench == "latency" and mode != "view" else [[]]
    rows = [json.loads(output(command + touch))[0] for touch in touches]
    return {row["touch"]: row["median_us"] for row in rows}


def measure(
    contestants: list[Contestant], benches: list[str], sizes: list[int], rounds: int
) -> Results:
    results: Results = defaultdict(lambda: defaultdict(list))
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for bench, size in ((bench, size) for bench in benches for size in sizes):
            running = [it for it in contestants if bench in it.benches]
            # Nobody always runs first, or always after the same contestant.
            for contestant in running[:: -1 if number % 2 else 1]:
                for touch, micros in contestant.run(bench, size).items():
                    results[bench, size, touch][contestant.name].append(micros)
    return results


def show_size(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size // unit} {name}"


def best(times: dict[str, list[float]], group: list[Contestant]) -> str:
    names = (it.name for it in group if it.name in times)
    return min(names, key=lambda name: statistics.median(times[name]))


def ratio(times: dict[str, list[float]], name: str, other: str) -> float:
    """The median of the rounds' ratios, which a change in the machine's state affects least."""
    return statistics.median(a / b for a, b in zip(times[name], times[other], strict=True))
