"""A rank of weight_syncs.py's resharding. It is a trainer's rank and, attached to that job, a reader's."""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tensorlane

sys.path.append(str(Path(__file__).parents[2] / "examples/resharding"))
import gpt2

State = dict[str, Any]


def tensor_parallel(name: str, weight: torch.Tensor) -> Any:
    """As Megatron-LM splits a transformer."""
    layer = name.split(".")[-2]
    if layer in ("query", "key", "value", "up", "wte"):
        return Shard(0)
    return Shard(1) if layer in ("mix", "down") and weight.ndim == 2 else Replicate()


def by_columns(_: str, weight: torch.Tensor) -> Any:
    return Shard(weight.ndim - 1)


def main(layout: str, rounds: int) -> None:
    dist.init_process_group("tensorlane")
    world = tensorlane.join()
    mesh = init_device_mesh("cpu", (world.size,))
    torch.manual_seed(0)
    # The tied weight is here once, so that every contestant moves the same bytes.
    whole = {name: torch.randn(it.shape) for name, it in gpt2.Gpt2().named_parameters()}

    def spread(place: Callable[[str, torch.Tensor], Any]) -> State:
        return {
            name: distribute_tensor(it.clone(), mesh, [place(name, it)], src_data_rank=None)
            for name, it in whole.items()
        }

    trained = spread(lambda *_: Shard(0))
    wanted = spread(tensor_parallel if layout == "parallel" else by_columns)
    local = {name: it.to_local() for name, it in wanted.items()}
    expected = {name: it.clone() for name, it in local.items()}
    world.publish("plain", expected, 0)
    # A checkpoint is fastest in memory.
    shared = [world.invite(), tempfile.mkdtemp(dir="/dev/shm") if world.rank == 0 else ""]
    dist.broadcast_object_list(shared)
    reader = tensorlane.attach(shared[0])
    times: dict[str, list[float]] = {}

    def timed(name: str, work: Callable[[int], object], number: int) -> None:
        for tensor in local.values():
            tensor.zero_()
        dist.barrier()
        start = time.perf_counter()
        work(number)
        dist.barrier()
        times.setdefault(name, []).append(time.perf_counter() - start)
        if name != "publish" and not all(torch.equal(local[it], expected[it]) for it in local):
            sys.exit(f"{name} gave wrong bytes")

    def fetch(version: int) -> None:
        with reader.open(range(world.size), "w", version=version) as held:
            held.fetch_all(out=wanted)

    def plain(_: int) -> None:
        with reader.open(world.rank, "plain") as held:
            held.fetch_all(out=local)

    def checkpoint(number: int) -> None:
        dcp.save(trained, checkpoint_id=f"{shared[1]}/{number}")
        dcp.load(wanted, checkpoint_id=f"{shared[1]}/{number}")

    warm_up = 2
    try:
        for number in range(warm_up + rounds):
            timed("publish", lambda version: world.publish("w", trained, version), number)
            timed("fetch", fetch, number)
            timed("plain", plain, number)
            timed("checkpoint", checkpoint, number)
            if world.rank == 0:
                shutil.rmtree(f"{shared[1]}/{number}")
    finally:
        if world.rank == 0:
            shutil.rmtree(shared[1])
    if world.rank == 0:
        print(json.dumps({name: it[warm_up:] for name, it in times.items()}))
    reader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
