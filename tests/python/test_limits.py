"""Forks, the limits of the process, and what a closed world gives back."""

import multiprocessing
import os
import resource
import sys
from pathlib import Path

import numpy as np
from harness import job, launch, raises, run

import tensorlane

MIB = 1 << 20


def exit_unless_all(array, value, go):
    go.wait()
    sys.exit(0 if (array == value).all() else 1)


@job(2, TENSORLANE_ARENA_LIMIT="16MiB")
def test_each_epochs_worker_reads_its_own_batch_in_a_bounded_arena(world):
    forking = multiprocessing.get_context("fork")
    for epoch in range(12):
        if world.rank == 0:
            for value in (epoch, 100, 101):
                world.send(1, "batch", np.full(4 * MIB, value, np.uint8))
                world.recv(1, "next")
            continue
        go = forking.Event()
        batch = world.recv(0, "batch").numpy()
        worker = forking.Process(target=exit_unless_all, args=(batch, epoch, go))
        worker.start()
        del batch
        for value in (100, 101):
            world.send(0, "next", b"")
            assert (world.recv(0, "batch").numpy() == value).all()
        go.set()
        worker.join()
        assert worker.exitcode == 0 and world.counters()["arena.in_use"] < MIB
        world.send(0, "next", b"")


@job(2)
def test_the_limit_on_file_size_is_an_exception_and_costs_no_tensor(world):
    if world.rank == 0:
        world.send(1, "x", np.full(8 * MIB, 7, np.uint8))
    else:
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MIB, usual[1]))
        words = "the file size limit is 4 MiB, and this needs a file of 8 MiB"
        with raises(tensorlane.ResourceExhaustedError, words) as caught:
            world.recv(0, "x")
        assert caught.value.rank is None
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert (world.recv(0, "x").numpy() == 7).all()
    world.barrier()


def test_joining_raises_the_soft_limit_on_descriptors():
    program = "import resource, tensorlane; tensorlane.join(); print(resource.getrlimit(7))"
    assert run("prlimit", "--nofile=32:500", sys.executable, "-c", program) == "(500, 500)\n"


def holdings():
    maps = Path("/proc/self/maps").read_text()
    return len(os.listdir("/proc/self/fd")), maps.count("memfd:tensorlane")


def close_with_everything_alive():
    descriptors, _ = holdings()
    world = tensorlane.join()
    other = 1 - world.rank
    kept = world.zeros(4096).numpy()
    group = world.group()
    group.all_reduce(np.ones(4 * MIB, np.float32))
    world.publish("weights", {"w": np.ones(MIB)}, 0)
    handles = [world.start_recv(other, "never"), world.open(other, "weights", at_least=0)]
    world.barrier()
    world.close()
    assert holdings() == (descriptors + 1, 1), holdings()
    assert not kept.any()
    del kept
    assert holdings() == (descriptors, 0), (holdings(), handles)


def test_a_closed_world_gives_back_memory_and_descriptors_while_its_handles_live():
    for transport in ("shm", "tcp"):
        launch(2, __file__, TENSORLANE_TRANSPORT=transport)


if __name__ == "__main__":
    close_with_everything_alive()
