#!/usr/bin/env python3
"""Trains distilgpt2 with FSDP2, and publishes each step's weights for readers that come and go.

    tensorlane launch -n 2 -- python examples/resharding/trainer.py ticket.txt

Then start reader.py, at any time. This needs torch, safetensors and huggingface_hub.
"""

import argparse
import os
from pathlib import Path

import gpt2
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorlane


def save_ticket(ticket: str, path: Path) -> None:
    """Only this user can read it, and it appears whole."""
    partial = path.with_name(f"{path.name}.partial")
    with open(partial, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        print(ticket, file=file)
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ticket", type=Path, help="the file to write the ticket to")
    parser.add_argument("--checkpoint", type=Path, help="a folder with model.safetensors")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    dist.init_process_group("tensorlane")
    world = tensorlane.join()
    model = gpt2.pretrained(args.checkpoint)
    mesh = init_device_mesh("cpu", (world.size,))
    for module in [*model.h, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if world.rank == 0:
        save_ticket(world.invite(), args.ticket)

    torch.manual_seed(world.rank)
    for step in range(1, args.steps + 1):
        loss = model(torch.randint(gpt2.VOCABULARY, (1, 16)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        # The digest is only for the readers to check what they get.
        state = {"model": model.state_dict(), "sha256": gpt2.digest(model)}
        world.publish("policy", state, version=step, keep=2)
        if world.rank == 0:
            print(f"step {step}: loss {loss.item():.2f}, readers {world.attached()}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
