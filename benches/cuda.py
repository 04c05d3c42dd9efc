"""Times PyTorch's CUDA tensors between two ranks on one GPU, and DDP beside Gloo.

    tensorlane launch -n 2 -- python benches/cuda.py

Each figure is the median of rounds that take turns with what it is compared to.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tensorlane

LARGE = 256 << 20
ROUNDS = 7
# The sends that are under way at once, as in `tensorlane bench bandwidth`.
WINDOW = 16


def seconds(world: tensorlane.World, times: int, work: Callable[[], object]) -> float:
    """The mean time of `work`, until both ranks' GPU work has finished."""
    work()
    torch.cuda.synchronize()
    world.barrier()
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    world.barrier()
    return (time.perf_counter() - start) / times


def compare(
    world: tensorlane.World,
    what: str,
    times: int,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    each: int = 1,
) -> None:
    rounds = [(seconds(world, times, ours), seconds(world, times, theirs)) for _ in range(ROUNDS)]
    own, other = [statistics.median(it) * 1e6 / each for it in zip(*rounds, strict=True)]
    ratio = statistics.median(first / second for first, second in rounds)
    if world.rank == 0:
        print(f"{what}: {own:.0f} µs against {other:.0f} µs, {ratio:.2f} of its time", flush=True)


def transfers(world: tensorlane.World, whose: str, source: Any, out: Any, copy: bool) -> None:
    wanted = torch.randint(256, [LARGE], generator=torch.manual_seed(0), dtype=torch.uint8).cuda()
    source.copy_(wanted)
    spare = torch.empty_like(wanted)

    def copies(count: int) -> None:
        for _ in range(count if world.rank == 0 else 0):
            spare.copy_(wanted)

    def stream() -> None:
        if world.rank == 0:
            tensorlane.wait_all(
                [world.start_send(1, "x", source, copy=copy) for _ in range(WINDOW)]
            )
        else:
            tensorlane.wait_all([world.start_recv(0, "x", out) for _ in range(WINDOW)])

    def round_trip() -> None:
        for sender in range(2):
            if sender == world.rank:
                world.send(1 - sender, "x", source, copy=copy)
            else:
                world.recv(sender, "x", out)

    beside = "beside a device-to-device copy"
    out.zero_()
    compare(world, f"256 MiB {whose}, one way, {beside}", 2, stream, lambda: copies(WINDOW), WINDOW)
    assert world.rank == 0 or torch.equal(out, wanted)
    out.zero_()
    compare(world, f"256 MiB {whose}, to and fro, {beside}", 10, round_trip, lambda: copies(2), 2)
    assert torch.equal(out, wanted)


def all_reduce(world: tensorlane.World, gloo: Any, size: int) -> None:
    def on(group: Any) -> Callable[[], object]:
        x = torch.full([size // 4], float(world.rank), device="cuda")
        dist.all_reduce(x, group=group)
        assert (x == 1).all()
        return lambda: dist.all_reduce(x, dist.ReduceOp.MAX, group)

    compare(world, f"all-reduce of {size >> 10} KiB, beside Gloo", 5, on(None), on(gloo))


def training(world: tensorlane.World, gloo: Any) -> None:
    def trainer(group: Any, losses: list[torch.Tensor]) -> Callable[[], object]:
        torch.manual_seed(0)
        layers = [it for _ in range(6) for it in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
        model = DistributedDataParallel(torch.nn.Sequential(*layers).cuda(), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        torch.manual_seed(world.rank)
        batch, target = torch.rand(2, 8, 1024, device="cuda")

        def step() -> None:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(batch), target)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())

        return step

    ours: list[torch.Tensor] = []
    theirs: list[torch.Tensor] = []
    what = "a DDP step of six 1024-wide layers, beside Gloo"
    compare(world, what, 10, trainer(None, ours), trainer(gloo, theirs))
    assert torch.equal(torch.stack(ours), torch.stack(theirs)) and ours[-1] < ours[0]
    if world.rank == 0:
        print(f"  All {len(ours)} losses are equal, from {ours[0]:.4f} to {ours[-1]:.4f}.")


def main() -> None:
    dist.init_process_group("tensorlane")
    gloo = dist.new_group(backend="gloo")
    world = tensorlane.join()
    theirs = torch.empty(2, LARGE, dtype=torch.uint8, device="cuda")
    transfers(world, "of PyTorch's", theirs[0], theirs[1], copy=True)
    ours = world.empty((2, LARGE), "uint8", device="cuda").torch()
    transfers(world, "of ours", ours[0], ours[1], copy=False)
    for size in (4 << 10, 1 << 20, 64 << 20):
        all_reduce(world, gloo, size)
    training(world, gloo)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
