"""Counts primes in a task farm. Rank 0 gives a range to each worker that is free.

    tensorlane launch -n 4 -- python task_farm.py
    mpirun -n 4 python task_farm.py --mpi4py

If a worker dies and the launcher spares the rest, its range goes to another.
"""

import math
import sys
from collections import deque

import numpy as np

import tensorlane

LIMIT = 10_000_000
WIDTH = 250_000
STOP = -1


def count_primes(start: int) -> int:
    is_prime = np.ones(WIDTH, bool)
    is_prime[: max(0, 2 - start)] = False
    for factor in range(2, math.isqrt(start + WIDTH) + 1):
        first = max(factor, -(-start // factor)) * factor
        is_prime[first - start :: factor] = False
    return int(is_prime.sum())


def work(world: tensorlane.World) -> None:
    while (start := int(world.recv(0, "task"))) != STOP:
        world.send(0, "result", count_primes(start))


def lead(world: tensorlane.World) -> int:
    tasks = deque(range(0, LIMIT, WIDTH))
    idle = list(range(1, world.size))
    busy: dict[int, int] = {}
    total = 0
    while busy or (tasks and idle):
        try:
            while tasks and idle:
                worker = idle.pop()
                busy[worker] = tasks.popleft()
                world.send(worker, "task", busy[worker])
            worker, count = world.recv_any("result", sources=busy, fail_on_loss=True)
            total += int(count)
            del busy[worker]
            idle.append(worker)
        except tensorlane.UnavailableError as loss:
            assert loss.rank is not None
            print(f"going on without rank {loss.rank}", file=sys.stderr)
            tasks.append(busy.pop(loss.rank))
    for worker in set(idle) & set(world.alive()):
        world.send(worker, "task", STOP)
    # Tasks are left only if no worker is.
    return total + sum(map(count_primes, tasks))


def main() -> None:
    comm = None
    if "--mpi4py" in sys.argv:
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
    with tensorlane.join(comm=comm) as world:
        if world.rank == 0:
            print(f"{lead(world)} primes below {LIMIT}")
        else:
            work(world)


if __name__ == "__main__":
    main()
