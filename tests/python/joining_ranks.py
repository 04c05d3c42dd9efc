"""The ranks of test_joining.py. The first argument names the function to run."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import time
from array import array
from datetime import timedelta
from pathlib import Path

import tensorlane

MPICH_WORLD = 0x44000000


def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def count(world):
    """The number of ranks that answer."""
    ones = array("i", [1])
    world.group().all_reduce(ones, "sum")
    return ones[0]


class Mpi:
    def __init__(self, path):
        self.library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        assert self.library.MPI_Init(None, None) == 0
        self.world = ctypes.c_int(MPICH_WORLD)
        if hasattr(self.library, "ompi_mpi_comm_world"):
            self.world = ctypes.byref(ctypes.c_char.in_dll(self.library, "ompi_mpi_comm_world"))

    def count(self):
        size = ctypes.c_int()
        assert self.library.MPI_Barrier(self.world) == 0
        assert self.library.MPI_Comm_size(self.world, ctypes.byref(size)) == 0
        return size.value

    def close(self):
        assert self.library.MPI_Finalize() == 0


def beside_mpi(library, opens_first, closes_first, folder):
    """A file that is opened between the two closes would get a descriptor that either had lost."""
    mpi = Mpi(library) if opens_first == "mpi" else None
    world = tensorlane.join()
    mpi = mpi or Mpi(library)
    counts = [count(world), mpi.count()]
    results = Path(folder, str(world.rank))
    first, second = (mpi, world) if closes_first == "mpi" else (world, mpi)
    first.close()
    assert (count(world) if second is world else mpi.count()) > 0
    with results.open("w"):
        second.close()
    assert results.read_bytes() == b""
    say("counted", *counts)


def fail_beside_mpi(library, opens_first, how):
    """Only the launcher can end the wait of rank 1."""
    mpi = Mpi(library) if opens_first == "mpi" else None
    with tensorlane.join() as world:
        rank = world.rank
    mpi = mpi or Mpi(library)
    if rank == 0:
        say("failing")
        {"exit": sys.exit, "_exit": os._exit}[how](3)
    time.sleep(600)


def abrupt_exit():
    with tensorlane.join() as world:
        say("counted", count(world))
        rank = world.rank
    time.sleep(rank / 2)
    say("outlived")
    os._exit(0)


def _join_as_child():
    try:
        tensorlane.join()
    except tensorlane.FailedPreconditionError as error:
        say("refused:", error)


def _spawn_child():
    child = multiprocessing.get_context("spawn").Process(target=_join_as_child)
    child.start()
    child.join()


def spawn_children():
    """Rank 0 does so while its world is open, and rank 1 afterwards."""
    with tensorlane.join() as world:
        rank = world.rank
        if rank == 0:
            _spawn_child()
        world.barrier()
    if rank == 1:
        _spawn_child()


def spawn_children_of_default_group():
    import torch.distributed as dist

    dist.init_process_group("tensorlane")
    _spawn_child()
    dist.barrier()
    dist.destroy_process_group()


def say_size():
    say("size", tensorlane.join().size)


def start_helpers(*settings):
    with tensorlane.join() as world:
        subprocess.run(["env", *settings, sys.executable, __file__, "say_size"], check=True)
        world.barrier()


def after_mpi_singleton(library):
    mpi = Mpi(library)
    with tensorlane.join() as world:
        say("counted", count(world), mpi.count())
    mpi.close()


def torch_count(group=None):
    import torch
    import torch.distributed as dist

    ones = torch.ones(1)
    dist.all_reduce(ones, group=group)
    return int(ones)


def both_ways():
    """Joins, and meets through PyTorch's store, in both orders."""
    import torch.distributed as dist

    mask = os.sched_getaffinity(0)
    with tensorlane.join() as world:
        assert world.rank == int(os.environ["RANK"])
        counts = [count(world)]
    dist.init_process_group("gloo")
    with tensorlane.join() as world:
        counts += [count(world), torch_count()]
        world.barrier()
    say("counted", *counts, "unbound" if os.sched_getaffinity(0) == mask else "bound")


def default_group():
    import torch.distributed as dist

    mask = os.sched_getaffinity(0)
    dist.init_process_group("tensorlane")
    world = tensorlane.join()
    assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size())
    counts = [torch_count()]
    dist.destroy_process_group()
    say("counted", *counts, count(world), "unbound" if os.sched_getaffinity(0) == mask else "bound")


def other_default_groups(folder):
    """Groups of some of the world's three ranks, of all in another order, and of all as they are."""
    import torch.distributed as dist

    world = tensorlane.join()
    for number, order in enumerate([[0, 1], [0, 2, 1], [0, 1, 2], [0, 1, 2]]):
        if world.rank in order:
            place = {"rank": order.index(world.rank), "world_size": len(order)}
            dist.init_process_group("tensorlane", f"file://{folder}/{number}", **place)
            assert tensorlane.join() is world
            pair = dist.new_group([0, 1])
            ranks = [None] * len(order)
            dist.all_gather_object(ranks, world.rank)
            assert ranks == order and (dist.get_rank() == 2 or torch_count(pair) == 2)
            dist.destroy_process_group()
        assert count(world) == 3
    say("finished")


def pairs_on_one_store():
    """Each pair of four ranks has a default group. The second pair starts when the first has one."""
    import torch.distributed as dist

    world = tensorlane.join()
    pair, rank = divmod(world.rank, 2)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    for turn in range(2):
        if turn == pair:
            own = dist.PrefixStore(f"pair {pair}", store)
            dist.init_process_group("tensorlane", store=own, rank=rank, world_size=2)
        world.barrier()
    say("counted", torch_count(), count(world))
    dist.destroy_process_group()


def second_attempt():
    """Rank 1 comes only once rank 0 has given up."""
    import torch.distributed as dist

    world = tensorlane.join()
    if world.rank == 0:
        try:
            dist.init_process_group("tensorlane", timeout=timedelta(seconds=1))
        except tensorlane.DeadlineExceededError:
            say("gave up")
    count(world)
    dist.init_process_group("tensorlane", timeout=timedelta(seconds=100))
    say("counted", torch_count())
    dist.destroy_process_group()
    world.barrier()


def one_rank_takes_the_world(taker):
    import torch.distributed as dist

    dist.init_process_group("tensorlane")
    if dist.get_rank() == int(taker):
        tensorlane.join()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("tensorlane")
    say("counted", torch_count(), count(tensorlane.join()))
    dist.destroy_process_group()


def wait_in_vain(method, rank):
    """The other rank never calls."""
    import torch.distributed as dist

    place = {"rank": int(rank), "world_size": 2} if method.startswith("file") else {}
    try:
        dist.init_process_group("tensorlane", method, timedelta(seconds=1), **place)
    except tensorlane.DeadlineExceededError as error:
        say(error)


def restarted(folder, agent):
    """Agent b's worker fails once, and a's is restarted for that with no failure of its own."""
    import torch.distributed as dist

    failed = Path(folder, "failed")
    is_first_round = not failed.exists()
    if not is_first_round and os.environ["RANK"] == "0":
        # The other rank finds the first round's keys before this one can replace them.
        time.sleep(2)
    with tensorlane.join() as world:
        counts = [count(world)]
    dist.init_process_group("tensorlane")
    counts.append(torch_count())
    if is_first_round:
        idle = Path(folder, "idle")
        if agent == "a":
            idle.touch()
            time.sleep(600)
        while not idle.exists():
            time.sleep(0.01)
        failed.touch()
        os._exit(1)
    dist.destroy_process_group()
    say("counted", *counts, "after", os.environ["TORCHELASTIC_RESTART_COUNT"])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
