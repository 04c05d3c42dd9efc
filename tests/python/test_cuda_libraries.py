"""PyTorch's and CuPy's own CUDA arrays, which need a real GPU."""

import importlib

import pytest
from harness import job, launch, raises
from late_arrays import IS_REAL
from test_torch import RANKS, torchrun

import tensorlane

pytestmark = pytest.mark.skipif(not IS_REAL, reason="it needs a GPU, and runs in the GPU bundle")

LENGTH = 1 << 22
# A kernel of this many cycles takes about half a second.
LONG = 1 << 30


def test_every_call_of_torch_distributed(monkeypatch):
    monkeypatch.setenv("DEVICE", "cuda")
    assert torchrun(3, RANKS, "last").count("finished") == 3


def test_beside_nccl_in_one_group():
    """NCCL takes only one rank on a GPU."""
    if importlib.import_module("torch").__version__ < (2, 14):
        pytest.skip("before PyTorch 2.14, a group that has this backend has no other")
    program = """
import torch, torch.distributed as dist
dist.init_process_group("cpu:tensorlane,cuda:nccl", device_id=0)
for group in dist.group.WORLD, dist.split_group(split_ranks=[[0]]):
    for device in "cpu", "cuda":
        dist.all_reduce(x := torch.ones(1, device=device), group=group)
        print(group._get_backend(x.device).name(), x.item())
dist.destroy_process_group()
"""
    said = launch(1, "-c", program)
    assert said.count("tensorlane 1.0") == said.count("nccl 1.0") == 2, said


@job(2)
def test_pytorch_s_stream_is_followed_and_not_waited_for(world):
    torch = importlib.import_module("torch")
    peer = 1 - world.rank
    group = world.group()
    with torch.cuda.stream(torch.cuda.Stream()):
        # The first round loads kernels, for which the driver waits until the GPU is idle.
        for value in (1.0, 2.0):
            out, summed = torch.zeros(2, LENGTH, device="cuda")
            torch.cuda._sleep(LONG)
            running = torch.cuda.current_stream().record_event()
            world.send(peer, "x", torch.full([LENGTH], value, device="cuda"))
            # This takes the block that has just been dropped, unless that is held.
            torch.full([LENGTH], -1.0, device="cuda")
            summed += value
            pendings = [world.start_recv(peer, "x", out), group.start_all_reduce(summed)]
            assert value == 1 or not running.query()
            tensorlane.wait_all(pendings)
            assert (out == value).all() and (summed == 2 * value).all()
    graph = torch.cuda.CUDAGraph()
    with raises(tensorlane.FailedPreconditionError, "CUDA graph"), torch.cuda.graph(graph):
        world.send(peer, "x", out.add_(1))


@job(2, ["shm"])
def test_a_state_dict_goes_between_gpus(world):
    torch = importlib.import_module("torch")

    def model(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Linear(999, 777)]
        whole = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
        return whole.to(memory_format=torch.channels_last).state_dict()

    world.publish("model", model(world.rank), 1)
    with world.open(1 - world.rank, "model", at_least=1) as theirs:
        fetched = theirs.fetch_all(out=model(7))
    torch.testing.assert_close(fetched, dict(model(1 - world.rank)), rtol=0, atol=0)
    assert world.counters()["gpu.ipc_reads"] == len(fetched)
    world.barrier()


@job(2, ["shm"])
def test_cupy_s_arrays_and_stream(world):
    cupy = importlib.import_module("cupy")
    peer = 1 - world.rank
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() {'
        "  for (long long start = clock64(); clock64() - start < 200000000;); }",
        "spin",
    )
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(2):
            spin((1,), (1,), ())
            x = cupy.arange(LENGTH).reshape(2048, -1)
            world.send(peer, "x", x.T)
            world.send(peer, "x", x)
            world.group().all_reduce(x)
            assert (2 * world.recv(peer, "x", device="cuda").cupy() == x.T).all()
            assert (2 * world.recv(peer, "x", cupy.zeros_like(x)) == x).all()
