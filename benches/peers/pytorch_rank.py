"""One of the two ranks of a contestant of pytorch.py. harness.h describes how it takes turns.

pytorch_rank.py gloo|tensorlane FOLDER
"""

import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from python_rank import Call, all_reduce, median, ramp, require_equal, take_turns
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = Path(__file__).parents[2] / "target/distilgpt2"


def timed(call: Call, samples: int) -> float:
    def sample() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return median(samples, sample)


def layers() -> tuple[torch.nn.Module, Callable[[Any, int], Any]]:
    """A model, and its loss on a rank's batch."""
    torch.manual_seed(0)
    parts = [it for _ in range(6) for it in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    batches = torch.rand(2, 8, 1024)
    return torch.nn.Sequential(*parts), lambda model, rank: model(batches[rank]).square().mean()


def distilgpt2() -> tuple[torch.nn.Module, Callable[[Any, int], Any]]:
    import transformers

    torch.manual_seed(0)
    tokens = torch.randint(50_000, (2, 1, 64))
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT).eval()
    return model, lambda model, rank: model(tokens[rank], labels=tokens[rank]).loss


@functools.cache
def training_step(way: str) -> Call:
    """Its first gradients are checked against those of one process that has both batches."""
    model, loss = layers() if way == "ddp" else distilgpt2()
    (loss(model, 0) / 2 + loss(model, 1) / 2).backward()
    wanted = [it.grad for it in model.parameters()]
    model.zero_grad()
    if way == "ddp":
        model = DistributedDataParallel(model)
    else:
        for part in *model.transformer.h, model:
            fully_shard(part)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss(model, dist.get_rank()).backward()
        optimizer.step()

    step()
    got = [it.grad if way == "ddp" else it.grad.full_tensor() for it in model.parameters()]
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)
    return step


class Backend:
    def __init__(self, name: str) -> None:
        torch.set_num_threads(1)
        dist.init_process_group(name)
        self.rank: int = dist.get_rank()

    def barrier(self) -> None:
        dist.barrier()

    def play(self, way: str, size: int, samples: int) -> float:
        if way in ("ddp", "fsdp"):
            return timed(training_step(way), samples)
        count = size // 4
        part = torch.zeros(count)
        if way == "all_reduce":
            x = part.numpy()
            return all_reduce(self.rank, x, x, lambda: dist.all_reduce(part), 1, samples)
        values = torch.from_numpy(ramp(2 * count, "float32"))
        own = values.chunk(2)[self.rank]
        whole = torch.zeros(2 * count)
        side = whole if way.endswith("single") else list(whole.chunk(2))
        call = getattr(dist, way)
        if way.startswith("all_gather"):
            part.copy_(own)
            micros = timed(lambda: call(side, part), samples)
            require_equal(whole.numpy(), values.numpy())
        else:
            whole.copy_(values + self.rank)
            micros = timed(lambda: call(part, side), samples)
            require_equal(part.numpy(), 2 * own.numpy() + 1)
        return micros


if __name__ == "__main__":
    take_turns(Backend(sys.argv[1]), sys.argv[2])
