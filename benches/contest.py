"""What the scripts share: options, running programs, and rounds of contestants that are slow."""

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
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
TENSORLANE = str(TARGET / "release/tensorlane")
BUILD = TARGET / "peers"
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


def names_among(known: list[str]) -> Callable[[str], list[str]]:
    def parse_names(text: str) -> list[str]:
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"'{name}' is not one of {', '.join(known)}")
        return text.split(",")

    return parse_names


def parser_of(description: str, benches: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", type=names_among(benches), help=",".join(benches))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contestant")
    return parser


def parse(parser: argparse.ArgumentParser, benches: list[str]) -> argparse.Namespace:
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("the benchmarks need two cores")
    args.only = args.only or benches
    return args


def options(description: str, benches: list[str]) -> argparse.Namespace:
    return parse(parser_of(description, benches), benches)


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


@cache
def compile_c(source: str, name: str, compiler: str, *flags: str) -> str:
    """Builds a program in peers/ unless it is up to date, and gives its path."""
    BUILD.mkdir(parents=True, exist_ok=True)
    path = ROOT / "benches/peers" / source
    program = BUILD / name
    included = [
        *path.parent.glob("*.h"),
        *ROOT.glob("examples/c/*.c"),
        *ROOT.glob("bindings/c/*/*.h"),
    ]
    changed = max(it.stat().st_mtime for it in (path, *included))
    if not program.exists() or program.stat().st_mtime <= changed:
        output([compiler, "-O3", "-Wall", str(path), "-o", str(program), *flags])
    return str(program)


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
    (row,) = json.loads(output(command))
    return {row["touch"]: row["median_us"]}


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
