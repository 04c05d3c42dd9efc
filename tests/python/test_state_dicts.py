"""Publishing a state_dict, and fetching it into one that is sharded in another way."""

import itertools
import math
import os
import signal

import numpy as np
from harness import ROOT, job, launch, raises

import tensorlane
from tensorlane import Part


@job(2, ["shm"])
def test_plain_values_and_nested_entries(world):
    plain = {
        "name": "run é",
        "nothing": None,
        "huge": 2**70,
        "groups": [{"betas": (0.9, math.inf), "params": [0, 1], 3: {"dict": True}}],
    }
    state = plain | {"step": 7, "state": {0: {"mean": np.arange(3.0), "count": 2.5}}}
    world.publish("s", state, 1)
    with world.open(1 - world.rank, "s", at_least=1) as held:
        assert held.fetch_all(list(plain)) == plain and held.fetch("name") == "run é"
        assert held.fetch("state.0.count").item() == 2.5
        mean = np.zeros(3)
        out = dict.fromkeys(plain, "") | {"step": 0, "state": {0: {"mean": mean, "count": 0}}}
        assert held.fetch_all(out=out)["step"] == 7
        assert out.pop("state") == {0: {"mean": mean, "count": 2.5}} and mean.tolist() == [0, 1, 2]
        assert out == plain | {"step": 7}
        loop = []
        loop.append(loop)
        for call, error, words in [
            (lambda: held.fetch("name", out=np.zeros(7, "u1")), ValueError, "a plain value"),
            (lambda: held.fetch("name", Part.at([0], [1])), ValueError, "a plain value"),
            (lambda: world.publish("t", {"a": "x" * 2**20}, 1), ValueError, "as an array"),
            (lambda: world.publish("t", {"a": loop}, 1), ValueError, "nested more than"),
            (lambda: world.publish("t", {"a": [object()]}, 1), TypeError, "got object"),
            (lambda: world.publish("t", {"a": {b"k": 1}}, 1), TypeError, "'a' is neither"),
            (lambda: world.publish("t", {0: mean}, 1), TypeError, "the name 0"),
            (lambda: world.publish("t", {}, 1, keep=0), ValueError, "keep must be"),
        ]:
            with raises(error, words):
                call()
    world.barrier()


@job(1, ["shm"])
def test_what_can_be_published_is_fetched_into_its_like(world):
    def state(seed):
        numbers = [np.int64(seed), np.float32(seed), seed * 1j, b"a" * seed, seed]
        return {"numbers": numbers, "rng": np.random.RandomState(seed).get_state()}

    world.publish("s", state(2) | {"model": {"w": np.arange(2.0), "b": np.ones(2)}}, 1)
    with world.open(0, "s") as held:
        out = state(1)
        held.fetch_all(out=out)
        assert repr(out) == repr(state(2)) and out["rng"][1].tolist() == state(2)["rng"][1].tolist()
        out = {"numbers": [0, 0]}
        assert held.fetch_all(out=out) == out == {"numbers": [2, 2.0]}

        # Names as they are listed reach into a nested destination.
        out = {"model": {"w": np.zeros(2), "b": np.zeros(2)}}
        got = held.fetch_all({"model.w": Part.blocks(0, [1, 0])}, out=out)
        assert got["model.w"] is out["model"]["w"]
        assert [it.tolist() for it in out["model"].values()] == [[1, 0], [0, 0]]
        with raises(ValueError, "give parts for its entries"):
            held.fetch_all({"model": Part.blocks(0, [1, 0])}, out=out)
        with raises(LookupError, "'model' is empty in `out`"):
            held.fetch_all(out={"model": {}})


@job(2, ["tcp"])
def test_an_interrupt_ends_a_relayed_fetch(world):
    if world.rank == 0:
        world.publish("w", {"x": np.ones(2**28, "u1")}, 1)
    else:
        out = np.zeros(2**28, "u1")

        def interrupt_once_begun(*_):
            if out[0] and not out[-1]:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt_once_begun)
        with world.open(0, "w", at_least=1, relay=True) as held:
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
            with raises(KeyboardInterrupt, ""):
                held.fetch("x", out=out)
    world.barrier()


def bytes_of(tensor):
    import torch

    return tensor.reshape(-1).contiguous().view(torch.uint8).tolist()


@job(4, ["tcp"])
def test_any_sharding_is_fetched_into_any_other(world):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    dist.init_process_group("tensorlane")
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2))
    layouts = [
        (line, [Shard(0)]),
        (line, [Shard(1)]),
        (line, [Shard(2)]),
        (line, [Replicate()]),
        (grid, [Shard(0), Shard(1)]),
        (grid, [Shard(0), Shard(0)]),
        (grid, [Replicate(), Shard(2)]),
        (grid, [_StridedShard(1, split_factor=2), Shard(1)]),
    ]

    def spread(tensor, mesh, placements):
        return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)

    # Five rows leave the last of four ranks none.
    torch.manual_seed(0)
    wholes = [torch.randn(5, 12, 7).to(it) for it in (torch.bfloat16, torch.float8_e4m3fn)]
    cases = {str(at): it for at, it in enumerate(itertools.product(wholes, layouts))}
    world.publish("w", {name: spread(it, *layout) for name, (it, layout) in cases.items()}, 1)
    with world.open(range(4), "w", at_least=1) as held:
        assert held.list()["0"] == ("bfloat16", (5, 12, 7))
        for name, (whole, _) in cases.items():
            assert bytes_of(held.fetch(name).torch()) == bytes_of(whole)
        for layout in layouts:
            out = {name: spread(torch.zeros_like(it), *layout) for name, (it, _) in cases.items()}
            held.fetch_all(out=out)
            for name, (whole, _) in cases.items():
                assert bytes_of(out[name].to_local()) == bytes_of(spread(whole, *layout).to_local())
        short = spread(wholes[0][:4], line, [Shard(0)])
        with raises(ValueError, "the destination has [4, 12, 7]"):
            held.fetch("0", out=short)
    with raises(ValueError, "redistribute"):
        world.publish("p", {"x": DTensor.from_local(torch.ones(2), line, [Partial()])}, 1)
    with raises(ValueError, "not one block"):
        world.publish("p", {"x": spread(wholes[0], line, [_StridedShard(1, split_factor=3)])}, 1)

    # Tied weights are copied once and read once, and only the bytes that are needed move.
    rows = spread(torch.randn(1024, 1024), line, [Shard(0)])
    before = world.counters()["arena.in_use"]
    world.publish("tied", {"in": rows, "out": rows.detach()}, 1)
    assert 2**20 <= world.counters()["arena.in_use"] - before < 1.5 * 2**20
    columns = spread(torch.zeros(1024, 1024), line, [Shard(1)])
    with world.open(range(4), "tied", at_least=1) as held:
        before = world.counters()["bytes_read"]
        held.fetch_all(out={"in": columns, "out": columns.detach()})
        assert world.counters()["bytes_read"] - before == 0.75 * 2**20
    assert torch.equal(columns.full_tensor(), rows.full_tensor())
    copies = spread(torch.ones(1024, 256), grid, [Replicate(), Shard(0)])
    world.publish("copies", {"in": copies, "out": copies.detach()}, 1)
    whole = torch.zeros(1024, 256)
    with world.open(range(4), "copies", at_least=1) as held:
        before = world.counters()["bytes_read"]
        held.fetch_all(out={"in": whole, "out": whole.detach()})
        assert world.counters()["bytes_read"] - before == 2**19 and whole.all()
    with world.open(0, "tied") as held, raises(tensorlane.NotFoundError, "all the ranks"):
        held.fetch("in")
    world.barrier()


def test_weight_sync_of_a_real_checkpoint():
    said = launch(3, ROOT / "examples/weight_sync.py", os.environ["CHECKPOINT"])
    assert said.count("byte for byte") == 2 and "its shard" in said, said
