#!/usr/bin/env python3
"""Attaches to trainer.py, and keeps a model up to date with it.

    python examples/resharding/reader.py ticket.txt
    tensorlane launch -n 2 -- python examples/resharding/reader.py ticket.txt --tensor-parallel

Kill it and start it again at any time. The trainer makes no call for it.
"""

import argparse
import sys
import time
from pathlib import Path

import gpt2
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorlane


def split(model: gpt2.Gpt2) -> None:
    """Shards the model over this reader's own job, in another way than the trainer does."""
    dist.init_process_group("tensorlane")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= {name: RowwiseParallel() for name in ("mix", "down")}
    for block in model.h:
        parallelize_module(block, mesh, plan, src_data_rank=None)


def open_next(trainer: tensorlane.World, least: int) -> tensorlane.PublishedSet:
    """The latest version from `least` on. A reader's ranks must all have the same."""
    while True:
        weights = trainer.open(range(trainer.size), "policy", at_least=least)
        versions = [weights.version]
        if dist.is_initialized():
            versions *= dist.get_world_size()
            dist.all_gather_object(versions, weights.version)
        least = max(versions)
        if min(versions) == least:
            return weights
        weights.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ticket", type=Path, help="the file that the trainer has written")
    parser.add_argument("--tensor-parallel", action="store_true")
    args = parser.parse_args()

    model = gpt2.Gpt2()
    if args.tensor_parallel:
        split(model)
    while not args.ticket.exists():
        time.sleep(0.1)
    trainer = tensorlane.attach(args.ticket.read_text())
    version = 0
    try:
        while True:
            state = {"model": model.state_dict(), "sha256": ""}
            with open_next(trainer, version + 1) as weights:
                start = time.perf_counter()
                weights.fetch_all(out=state)
                took = time.perf_counter() - start
                version = weights.version
            if gpt2.digest(model) != state["sha256"]:
                sys.exit(f"version {version} differs from the trainer's")
            print(f"version {version} in {took:.2f} s, byte for byte", flush=True)
    except tensorlane.UnavailableError as error:
        print(f"stopping: {error}")


if __name__ == "__main__":
    main()
