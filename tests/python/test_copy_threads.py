"""The helper threads of large copies."""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
from harness import COMMAND, eventually, job, run

import tensorlane


def helpers():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        # It may have ended since it was listed.
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text())
    return names.count("tl-copy\n")


def exchange(world):
    other = (world.rank + 1) % world.size
    for count in [(1 << 16) + 1, (5 << 20) + 3]:
        world.send(other, "x", np.arange(count, dtype=np.uint32) + world.rank)
        got = world.recv(other, "x", np.empty(count, np.uint32))
        assert np.array_equal(got, np.arange(count, dtype=np.uint32) + other)


@job(2, ["shm"], TENSORLANE_COPY_THREADS="3", TENSORLANE_BIND="off")
def test_helpers_start_on_first_use_and_end_with_the_world(world):
    assert helpers() == 0
    exchange(world)
    eventually(lambda: helpers() == 2)
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.environ.update(TENSORLANE_RANK="0", TENSORLANE_SIZE="1", TENSORLANE_COPY_THREADS="2")
            # `join` itself would look for the parent's world.
            with tensorlane._native.join() as own:
                exchange(own)
                eventually(lambda: helpers() == 1)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    exchange(world)
    world.close()
    eventually(lambda: helpers() == 0)


def test_unbound_ranks_do_not_take_each_others_cores():
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    ranks = ["taskset", "-c", cpus, COMMAND, "launch", "-n", 2, "--", sys.executable, __file__]
    assert run(*ranks, TENSORLANE_BIND="off").count("0 helpers") == 2


if __name__ == "__main__":
    exchange(tensorlane.join())
    print(helpers(), "helpers")
