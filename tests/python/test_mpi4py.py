"""Joining through the program's own collective, and the task farm."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, job, launch, raises, run

import tensorlane

LAUNCHERS = {
    "openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"],
    "mpich": ["mpiexec.mpich"],
}
PRIMES = "664579 primes below 10000000\n"


@pytest.fixture(params=LAUNCHERS)
def under_mpi(request, tmp_path):
    # mpi4py's wheel knows MPICH's library by another name than Debian gives it.
    (tmp_path / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    env = {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "target/mpi4py", ROOT / "tests/python"])),
        "MPI4PY_MPIABI": request.param,
        "LD_LIBRARY_PATH": str(tmp_path),
    }
    launcher = LAUNCHERS[request.param]
    return lambda size, *arguments: run(*launcher, "-n", size, sys.executable, *arguments, **env)


def in_each_rank():
    from mpi4py import MPI

    everyone = MPI.COMM_WORLD
    mask = os.sched_getaffinity(0)
    half = everyone.Split(everyone.rank % 2, -everyone.rank)
    comms = [everyone, half, half, MPI.COMM_SELF]
    worlds = [tensorlane.join(comm=comm) for comm in comms]
    for comm, world in zip(comms, worlds, strict=True):
        assert (world.rank, world.size) == (comm.rank, comm.size)
        assert world.group().all_gather(everyone.rank).numpy().tolist() == comm.allgather(
            everyone.rank
        )
    assert len(set(worlds)) == 4 and os.sched_getaffinity(0) == mask
    worlds[1].close()
    assert worlds[2].group().all_reduce(1) == 2

    with raises(ValueError, "COMM_NULL"):
        tensorlane.join(comm=MPI.COMM_NULL)
    with raises(ValueError, "intercommunicator"):
        tensorlane.join(comm=half.Create_intercomm(0, everyone, 3 - everyone.rank % 2))
    if everyone.rank == 2:
        os.environ["TENSORLANE_TRANSPORT"] = "pigeon"
    with raises(ValueError, "pigeon") as failure:
        tensorlane.join(comm=everyone)
    assert everyone.rank == 2 or failure.value.rank == 2
    os.environ.pop("TENSORLANE_TRANSPORT", None)

    # The launcher's own job can still be joined, and what is sent at the very end is delivered.
    assert tensorlane.join().size == 4
    if everyone.rank == 1:
        worlds[0].send(0, "last", np.ones(1 << 20))
    everyone.Barrier()
    if everyone.rank == 0:
        print("last:", worlds[0].recv(1, "last").numpy().sum())


def test_communicators_become_worlds(under_mpi):
    assert under_mpi(4, __file__) == "last: 1048576.0\n"


def test_the_task_farm_inside_mpi(under_mpi, tmp_path):
    farm = shutil.copy(ROOT / "examples/task_farm.py", tmp_path)
    assert under_mpi(3, farm, "--mpi4py") == PRIMES


def test_the_task_farm_goes_on_without_a_worker(tmp_path):
    shutil.copy(ROOT / "examples/task_farm.py", tmp_path)
    script = """
import os, task_farm
if os.environ["TENSORLANE_RANK"] == "2":
    task_farm.count_primes = lambda start: os._exit(3)
task_farm.main()
"""
    said = launch(3, "-c", script, flags=["--keep-going"], status=3, PYTHONPATH=str(tmp_path))
    assert PRIMES in said and "going on without rank 2" in said


@job(3, ("shm",))
def test_any_collective_of_the_programs_will_do(first):
    group = first.group()

    def all_gather(ours):
        return [bytes(it) for it in group.all_gather(ours).numpy()]

    def broadcast(ours):
        shared = bytearray(ours)
        group.broadcast(shared, 0)
        return shared

    for way in {"all_gather": all_gather}, {"broadcast": broadcast}:
        with tensorlane.join(rank=first.rank, size=3, **way) as world:
            assert world is not first and world.group().all_reduce(world.rank) == 3
    with raises(ZeroDivisionError, ""):
        tensorlane.join(rank=first.rank, size=3, broadcast=lambda _: 1 / 0)
    with raises(ValueError, "from each of 3 ranks"):
        tensorlane.join(rank=first.rank, size=3, all_gather=lambda ours: [ours])
    assert tensorlane.join() is first


if __name__ == "__main__":
    in_each_rank()
