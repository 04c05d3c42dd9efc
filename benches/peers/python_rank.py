"""One of the two ranks of a contestant of python.py. harness.h describes how it takes turns.

python_rank.py mpi4py|registered|ordinary FOLDER

The ways are latency, inplace and, for mpi4py, allreduce, which sums into another array.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

# Importing it also lets torch.distributed join under `tensorlane launch`, on any backend.
import tensorlane

Call = Callable[[], object]
# Each sum in place doubles the last one's result, and float32 overflows after about 120.
MOST_SUMS = 96


class Library(Protocol):
    rank: int

    def barrier(self) -> None: ...

    def play(self, way: str, size: int, samples: int) -> float: ...


def batch(size: int) -> int:
    return 16 if size <= 4096 else 1


def median(samples: int, sample: Callable[[], float]) -> float:
    times = [sample() for _ in range(samples + samples // 10 + 2)]
    return statistics.median(times[-samples:]) * 1e6


def ramp(count: int, dtype: str) -> Any:
    """Small whole numbers, whose period is a prime so that a misplaced chunk shows."""
    return np.tile(np.arange(251, dtype=dtype), count // 251 + 1)[:count]


def require_equal(got: Any, wanted: Any) -> None:
    if not np.array_equal(got, wanted):
        sys.exit(f"a result of {got.nbytes} bytes is wrong")


def latency(rank: int, ours: Any, theirs: Any, send: Call, recv: Call, samples: int) -> float:
    """Half a round trip, where `send` sends `ours` and `recv` fills `theirs`."""
    count = batch(ours.size)
    first, second = (send, recv) if rank == 0 else (recv, send)
    values = ramp(ours.size, "uint8")
    np.add(values, rank, out=ours)
    theirs.fill(0)

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(count):
            first()
            second()
        return (time.perf_counter() - start) / count / 2

    micros = median(samples, sample)
    require_equal(theirs, values + (1 - rank))
    return micros


def all_reduce(rank: int, x: Any, sums: Any, call: Call, count: int, samples: int) -> float:
    """One of `count` sums of `x` into `sums`, which may be the same array."""
    values = ramp(x.size, "float32")
    calls = MOST_SUMS

    def sample() -> float:
        nonlocal calls
        if calls >= MOST_SUMS:
            np.add(values, rank, out=x)
            calls = 0
        calls += count
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    micros = median(samples, sample)
    growth = 2.0 ** (calls - 1) if sums is x else 1.0
    require_equal(sums, (2 * values + 1) * growth)
    return micros


class Mpi:
    def __init__(self) -> None:
        from mpi4py import MPI

        self.mpi = MPI
        self.rank: int = MPI.COMM_WORLD.rank
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[self.rank]])

    def barrier(self) -> None:
        self.mpi.COMM_WORLD.Barrier()

    def play(self, way: str, size: int, samples: int) -> float:
        comm = self.mpi.COMM_WORLD
        other = 1 - self.rank
        if way == "latency":
            ours = np.empty(size, "uint8")
            theirs = np.empty(size, "uint8")
            calls = (lambda: comm.Send(ours, other), lambda: comm.Recv(theirs, other))
            return latency(self.rank, ours, theirs, *calls, samples)
        x = np.empty(size // 4, "float32")
        sums = x if way == "inplace" else np.zeros_like(x)
        source = self.mpi.IN_PLACE if way == "inplace" else x
        return all_reduce(
            self.rank, x, sums, lambda: comm.Allreduce(source, sums), batch(size), samples
        )


class Ours:
    def __init__(self, is_registered: bool) -> None:
        self.world = tensorlane.join()
        self.group = self.world.group("all")
        self.rank: int = self.world.rank
        self.is_registered = is_registered

    def barrier(self) -> None:
        self.group.barrier()

    def empty(self, count: int, dtype: str) -> Any:
        if self.is_registered:
            return self.world.empty(count, dtype).numpy()
        return np.empty(count, dtype)

    def play(self, way: str, size: int, samples: int) -> float:
        world = self.world
        group = self.group
        other = 1 - self.rank
        if way == "latency":
            ours = self.empty(size, "uint8")
            theirs = self.empty(size, "uint8")
            send = (
                (lambda: world.send(other, "x", ours, copy=False))
                if self.is_registered
                else (lambda: world.send(other, "x", ours))
            )
            return latency(
                self.rank, ours, theirs, send, lambda: world.recv(other, "x", theirs), samples
            )
        x = self.empty(size // 4, "float32")
        return all_reduce(self.rank, x, x, lambda: group.all_reduce(x, "sum"), batch(size), samples)


def take_turns(library: Library, folder: str) -> None:
    def say(line: str) -> None:
        library.barrier()
        if library.rank == 0:
            print(line, flush=True)

    with open(f"{folder}/{library.rank}") as turns:
        say("ready")
        for turn in turns:
            way, size, samples = turn.split()
            say(f"median {library.play(way, int(size), int(samples))}")


if __name__ == "__main__":
    name = sys.argv[1]
    take_turns(Mpi() if name == "mpi4py" else Ours(name == "registered"), sys.argv[2])
