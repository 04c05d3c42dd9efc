"""Contestants that take short turns between probes. docs/benchmarks.md explains the method."""

import argparse
import os
import random
import re
import select
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

from contest import KIB, MIB, compile_c, output, parser_of
from placement import Sample, Samples, compare, contenders, placements

# The laps of a round. In a lap, each contestant takes one turn.
LAPS = 5
# Larger sizes are slow, and have one lap a round until the last, when few peers are left.
LARGE = 8 * MIB
LAST_LARGE_LAPS = 3
# How many more laps the last round may have, while a row has too few pairs.
EXTRA_LAPS = 12
TURN_MICROS = 10_000
PATIENCE_SECONDS = 30


class Job:
    """Ranks that stay running and sleep between turns. peers/harness.h describes the protocol."""

    def __init__(self, command: list[str], ranks: int, env: dict[str, str]) -> None:
        self._command = command
        self._ranks = ranks
        self._env = env
        self._process: subprocess.Popen[bytes] | None = None
        self._pipes: list[int] = []

    def start(self, stack: ExitStack) -> None:
        """Starts the ranks unless they are running. They end when `stack` does."""
        if self._process:
            return
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for rank in range(self._ranks):
            os.mkfifo(f"{folder}/{rank}")
            # Opening it for writing alone would wait for the rank.
            self._pipes.append(os.open(f"{folder}/{rank}", os.O_RDWR))
        self._process = subprocess.Popen(
            [*self._command, folder],
            env=os.environ | self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        stack.callback(self._stop, self._process)
        self._expect(r"(ready)\n")

    def play(self, way: str, size: int, samples: int) -> float:
        for pipe in self._pipes:
            os.write(pipe, f"{way} {size} {samples}\n".encode())
        return float(self._expect(r"median (\S+)\n"))

    def _expect(self, pattern: str) -> str:
        assert self._process and self._process.stdout
        pipe = self._process.stdout.fileno()
        said = ""
        while not (found := re.search(pattern, said)):
            is_ready = select.select([pipe], [], [], PATIENCE_SECONDS)[0]
            more = os.read(pipe, 64 * KIB) if is_ready else b""
            if not more:
                self._process.terminate()
                sys.exit(f"{' '.join(self._command)} failed or hung:\n{said}")
            said += more.decode(errors="replace")
        return found[1]

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        self._process = None
        while self._pipes:
            os.close(self._pipes.pop())
        try:
            process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            # A launcher that is killed outright leaves its ranks behind.
            process.terminate()
            process.communicate()


@dataclass(frozen=True)
class Player:
    name: str
    # Takes a size and a number of samples, and gives their median in microseconds.
    play: Callable[[int, int], float]
    job: Job | None = None


def player(name: str, job: Job, way: str) -> Player:
    return Player(name, lambda size, samples: job.play(way, size, samples), job)


@dataclass(frozen=True)
class Race:
    """One of ours against the best of some others. It has a row for each size."""

    ours: Player
    peers: list[Player]

    def peer_names(self) -> list[str]:
        return [it.name for it in self.peers]


def batch(size: int) -> int:
    """How many round trips or calls make one sample, as in `tensorlane bench`."""
    return 16 if size <= 4 * KIB else 1


def samples_in_a_turn(size: int, operations: int, least_micros: float) -> int:
    """Guesses how many fill a turn, if each has `operations` that take at least `least_micros`."""
    micros = operations * (least_micros + size / 10_000)
    return max(4, int(TURN_MICROS / micros))


@cache
def probe_program() -> str:
    return compile_c("probe.c", "probe", "cc", "-pthread")


def probe() -> float:
    return float(output([probe_program()]))


def wait_for_probe(most: float) -> None:
    """Gives the host some time to bring the cores this near. A lap is run even if it does not."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while probe() > most and time.monotonic() < deadline:
        time.sleep(0.02)


def players(races: list[Race], seen: Samples) -> list[Player]:
    """Ours, and the peers that are not known to be hopeless where the cores are now."""
    now = probe()
    here = next(it for it in placements(seen, now) if it.has(now))
    chosen = {race.ours.name: race.ours for race in races}
    for race in races:
        names = contenders(seen, race.peer_names(), here)
        chosen |= {it.name: it for it in race.peers if it.name in names}
    return list(chosen.values())


def run(
    races: list[Race], sizes: Iterable[int], samples: Callable[[int], int], args: argparse.Namespace
) -> dict[int, Samples]:
    """Every turn's sample, by size and contestant. Each round has new jobs."""
    # Large sizes go first, because small messages can slow the large ones that follow on TCP.
    results: dict[int, dict[str, list[Sample]]] = {
        size: defaultdict(list) for size in sorted(sizes, reverse=True)
    }

    def run_lap(number: int, lap: int, size: int, jobs: ExitStack) -> None:
        if args.near:
            wait_for_probe(args.near)
        order = players(races, results[size])
        random.shuffle(order)
        for it in order:
            if it.job:
                it.job.start(jobs)
        before = probe()
        for it in order:
            micros = it.play(size, samples(size))
            after = probe()
            results[size][it.name].append(Sample(number, lap, micros, before, after))
            before = after

    def is_settled(size: int) -> bool:
        return all(compare(results[size], it.ours.name, it.peer_names()) for it in races)

    rounds = args.rounds
    for number in range(rounds):
        is_last = number == rounds - 1
        start = time.monotonic()
        with ExitStack() as jobs:
            for size in results:
                laps = LAPS if size <= LARGE else LAST_LARGE_LAPS if is_last else 1
                for lap in range(laps + EXTRA_LAPS):
                    if lap >= laps and (not is_last or is_settled(size)):
                        break
                    run_lap(number, lap, size, jobs)
        took = time.monotonic() - start
        print(f"round {number + 1} of {rounds} took {took:.0f} s", file=sys.stderr)
    return dict(results)


def parse_sizes(text: str) -> list[int]:
    units = {"": 1, "B": 1, "KiB": KIB, "MiB": MIB}
    sizes = []
    for word in text.split(","):
        found = re.fullmatch(r"(\d+)(B|KiB|MiB|)", word)
        size = int(found[1]) * units[found[2]] if found else 0
        if size % 8 or not 0 < size <= 1024 * MIB:
            raise argparse.ArgumentTypeError(f"'{word}' is not a multiple of 8 B up to 1024MiB")
        sizes.append(size)
    return sizes


def parser_of_races(description: str, benches: list[str]) -> argparse.ArgumentParser:
    parser = parser_of(description, benches)
    parser.add_argument("--sizes", type=parse_sizes, help="just these, such as 8,4KiB,64MiB")
    parser.add_argument("--near", type=float, metavar="NS", help="wait for a probe under this")
    parser.add_argument("--verbose", action="store_true", help="also print every turn")
    return parser
