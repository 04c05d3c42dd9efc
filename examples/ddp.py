#!/usr/bin/env python3
"""Trains a small model with DistributedDataParallel, and prints the losses.

torchrun --nproc-per-node 2 examples/ddp.py [--backend gloo]
mpirun -n 2 python examples/ddp.py
"""

import argparse
import json

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="tensorlane")
    dist.init_process_group(parser.parse_args().backend)

    torch.manual_seed(0)
    inputs = torch.randn(1024, 64)
    data = TensorDataset(inputs, (inputs @ torch.randn(64, 10)).argmax(1))
    sampler = DistributedSampler(data)
    batches = DataLoader(data, batch_size=64, sampler=sampler, num_workers=1)

    # Each rank starts with other weights, and gets rank 0's.
    torch.manual_seed(dist.get_rank())
    layers = [nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(512, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    losses = []
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for x, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            dist.all_reduce(total := loss.detach().clone())
            losses.append(float(total) / dist.get_world_size())
    if dist.get_rank() == 0:
        print(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
