#!/usr/bin/env python3
"""Publishes a checkpoint from rank 0. Rank 1 fetches all of it, and each later rank its shard.

    tensorlane launch -n 3 -- python examples/weight_sync.py [FOLDER]

FOLDER holds .safetensors files. With none, distilbert/distilgpt2 is downloaded from Hugging Face.
This needs torch, safetensors and huggingface_hub.
"""

import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import tensorlane


def load() -> dict[str, torch.Tensor]:
    if len(sys.argv) > 1:
        folder = Path(sys.argv[1])
    else:
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download("distilbert/distilgpt2", allow_patterns="*.safetensors"))
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        sys.exit(f"there is no .safetensors file in {folder}")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def shard(shape: tuple[int, ...], index: int, count: int) -> tuple[int, int, int] | None:
    """The axis, start and stop of a share of a matrix's columns. Other tensors are not cut."""
    return (
        (1, shape[1] * index // count, shape[1] * (index + 1) // count) if len(shape) == 2 else None
    )


def fetch(world: tensorlane.World) -> None:
    with world.open(0, "weights", at_least=1) as weights:
        cuts = {
            name: shard(shape, world.rank - 1, world.size - 1) if world.rank > 1 else None
            for name, (_, shape) in weights.list().items()
        }
        parts = {name: tensorlane.Part.slice(*cut) if cut else None for name, cut in cuts.items()}
        start = time.perf_counter()
        fetched = {name: it.torch() for name, it in weights.fetch_all(parts).items()}
        took = time.perf_counter() - start

    # Only to check what came.
    expected = load()
    for name, tensor in expected.items():
        cut = cuts[name]
        expected[name] = tensor[:, cut[1] : cut[2]] if cut else tensor
    for name, tensor in expected.items():
        ours, theirs = (
            it.reshape(-1).contiguous().view(torch.uint8) for it in (fetched[name], tensor)
        )
        if fetched[name].shape != tensor.shape or not torch.equal(ours, theirs):
            sys.exit(f"{name} differs from the file's")
    size = sum(it.nbytes for it in fetched.values()) / 1e6
    what = "all" if world.rank == 1 else "its shard"
    print(f"fetched {what} of {len(fetched)} tensors, {size:.0f} MB in {took:.2f} s, byte for byte")


def main() -> None:
    with tensorlane.join() as world:
        if world.rank == 0:
            world.publish("weights", load(), version=1)
        else:
            fetch(world)
        # The publisher takes no part in a fetch, but must stay until they are done.
        world.barrier()


if __name__ == "__main__":
    main()
