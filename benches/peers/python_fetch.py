"""One of the two ranks of a fetch in python.py. Rank 1 prints the median microseconds.

python_fetch.py registered|ordinary|nixl
"""

import pickle
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import tensorlane

CHECKPOINT = Path(__file__).parents[2] / "target/distilgpt2/model.safetensors"
WARM_FETCHES = 2
TIMED_FETCHES = 3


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


def fetch(contestant: str) -> None:
    """Every tensor of the checkpoint, into arrays that are used again."""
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
        start = time.perf_counter()
        read()
        took = time.perf_counter() - start
        if not all(np.array_equal(arrays[name], it) for name, it in weights.items()):
            sys.exit(f"{contestant} fetched the wrong bytes")
        return took

    if world.rank == 1:
        times = [sample() for _ in range(WARM_FETCHES + TIMED_FETCHES)]
        print("median", statistics.median(times[WARM_FETCHES:]) * 1e6, flush=True)
    world.barrier()


if __name__ == "__main__":
    fetch(sys.argv[1])
