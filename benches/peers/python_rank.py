"""One of the two ranks of a contestant of python.py. Rank 1 prints the median microseconds.

python_rank.py CONTESTANT latency|allreduce|fetch SIZE
"""

import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tensorlane

CHECKPOINT = Path(__file__).parents[2] / "target/distilgpt2/model.safetensors"


def median(samples: int, sample: Callable[[], float]) -> float:
    times = [sample() for _ in range(samples + samples // 10 + 2)]
    return statistics.median(times[-samples:]) * 1e6


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def latency(contestant: str, size: int) -> tuple[int, float]:
    """Half a round trip, between arrays that are used again."""
    count = 16 if size <= 4096 else 1
    if contestant == "mpi4py":
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        ours = np.empty(size, "B")
        theirs = np.empty(size, "B")
        rank = comm.rank
        other = 1 - comm.rank
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])

        def trips() -> None:
            for _ in range(count):
                if rank == 0:
                    comm.Send(ours, other)
                comm.Recv(theirs, other)
                if rank == 1:
                    comm.Send(ours, other)
    else:
        world = tensorlane.join()
        copy = contestant == "ordinary"
        rank = world.rank
        other = 1 - world.rank
        ours, theirs = (
            np.empty(size, "B") if copy else world.empty(size, "uint8").numpy() for _ in range(2)
        )

        def trips() -> None:
            for _ in range(count):
                if rank == 0:
                    world.send(other, "x", ours, copy=copy)
                world.recv(other, "x", theirs)
                if rank == 1:
                    world.send(other, "x", ours, copy=copy)

    ours[:] = np.arange(size) + rank
    theirs[:] = 0
    micros = median(min(2000, (1 << 30) // size), lambda: timed(trips) / count / 2)
    np.testing.assert_array_equal(theirs, (np.arange(size) + other).astype("B"))
    return rank, micros


def allreduce(backend: str, size: int) -> tuple[int, float]:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group(backend)
    rank = dist.get_rank()
    x = torch.empty(size // 4)

    def sample() -> float:
        x.fill_(rank + 1)
        dist.barrier()
        took = timed(lambda: dist.all_reduce(x))
        if x.min() != 3 or x.max() != 3:
            sys.exit(f"{backend} gave the wrong sum")
        return took

    micros = median(min(200, (1 << 29) // size), sample)
    dist.barrier()
    dist.destroy_process_group()
    return rank, micros


def nixl_reader(world: tensorlane.World, arrays: dict[str, Any]) -> Callable[[], None]:
    """Registers the arrays and prepares one read of them all. That is not timed."""
    from nixl_cu12 import nixl_agent, nixl_agent_config

    # The publisher's progress thread serves reads over TCP.
    agent = nixl_agent(str(world.rank), nixl_agent_config(enable_prog_thread=world.rank == 0))
    spans = [(it.ctypes.data, it.nbytes, 0) for it in arrays.values()]
    agent.register_memory([(*it, "") for it in spans], "DRAM")
    world.send(1 - world.rank, "nixl", pickle.dumps((agent.get_agent_metadata(), spans)))
    metadata, theirs = pickle.loads(bytes(world.recv(1 - world.rank, "nixl")))
    ends = [agent.get_xfer_descs(it, "DRAM") for it in (spans, theirs)]
    handle = agent.initialize_xfer("READ", *ends, agent.add_remote_agent(metadata))

    def read() -> None:
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        if state != "DONE":
            sys.exit(f"NIXL's read ended in {state}")

    return read


def fetch(contestant: str, _: int) -> tuple[int, float]:
    """Every tensor of the checkpoint, into arrays that are used again."""
    from safetensors.numpy import load_file

    world = tensorlane.join()
    weights = load_file(CHECKPOINT)

    def like(array: Any) -> Any:
        if contestant == "registered":
            return world.empty(array.shape, array.dtype).numpy()
        return np.empty_like(array)

    arrays = {name: like(it) for name, it in weights.items()}
    for name, array in arrays.items():
        array[...] = 0 if world.rank else weights[name]
    if contestant == "nixl":
        read = nixl_reader(world, arrays)
    else:
        if world.rank == 0:
            world.publish("weights", arrays, 0, copy=False)

        def read() -> None:
            with world.open(0, "weights", at_least=0) as held:
                held.fetch_all(out=arrays)

    def sample() -> float:
        for array in arrays.values():
            array.fill(0)
        took = timed(read)
        if not all(np.array_equal(arrays[name], it) for name, it in weights.items()):
            sys.exit(f"{contestant} fetched the wrong bytes")
        return took

    micros = median(3, sample) if world.rank else 0
    world.barrier()
    return world.rank, micros


if __name__ == "__main__":
    bench = {"latency": latency, "allreduce": allreduce, "fetch": fetch}[sys.argv[2]]
    own_rank, result = bench(sys.argv[1], int(sys.argv[3]))
    if own_rank == 1:
        print("median", result, flush=True)
