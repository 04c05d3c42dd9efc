#!/usr/bin/env python3
"""Data-parallel training that loses a rank, takes its replacement, and goes on.

    tensorlane launch -n 3 --restart 1 -- python examples/replacing_a_rank.py

The last rank kills itself halfway. This needs NumPy.
"""

import hashlib
import os
import signal
import sys
from typing import Any

import numpy as np

import tensorlane

STEPS = 200
FEATURES = 64
BATCH = 32
RATE = 0.05
TRUTH = np.random.default_rng(0).normal(size=FEATURES)


def gradient(weights: Any, step: int, rank: int) -> Any:
    """Of a linear model's squared error, on this rank's batch."""
    inputs = np.random.default_rng([step, rank]).normal(size=(BATCH, FEATURES))
    return inputs.T @ (inputs @ (weights - TRUTH)) / BATCH


def train(world: tensorlane.World, weights: Any, step: Any) -> None:
    group = world.group("all")
    # A replacement has no state, and survivors may be a step apart. So all start from rank 0's.
    group.broadcast(step, root=0)
    group.broadcast(weights, root=0)
    while step < STEPS:
        if step == STEPS // 2 and world.rank == world.size - 1 > 0 and world.restarts == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        change = gradient(weights, int(step), world.rank)
        group.all_reduce(change, "mean")
        weights -= RATE * change
        step += 1


def main() -> None:
    weights = np.zeros(FEATURES)
    step = np.zeros((), np.int64)
    with tensorlane.join() as world:
        while True:
            try:
                train(world, weights, step)
                break
            except tensorlane.UnavailableError as error:
                print(f"at step {step}: {error}", file=sys.stderr)
                # This returns at once for each rank that is alive.
                for rank in range(world.size):
                    world.accept(rank)
        digest = hashlib.sha256(weights).hexdigest()[:16]
        print(f"weights {digest} after {step} steps, error {abs(weights - TRUTH).max():.0e}")


if __name__ == "__main__":
    main()
