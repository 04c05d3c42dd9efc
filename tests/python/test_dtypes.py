"""Structured dtypes, float8 and plain numbers."""

import ml_dtypes
import numpy as np
from harness import job, raises

import tensorlane

PARTICLE = np.dtype([("id", "i8"), ("position", "f4", 3), ("alive", "?")])
RECORDS = [
    PARTICLE,
    np.dtype([("tag", "u1"), ("mass", "f8"), ("name", "U3")], align=True),
    np.dtype([("inner", PARTICLE, 2), ("when", "M8[s]"), ("big", ">i4"), ("é, 'x'", "S5")]),
    np.dtype({"names": ["b", "a"], "formats": ["i2", "i2"], "offsets": [4, 0], "itemsize": 9}),
    np.dtype([(("a title", "half"), ml_dtypes.bfloat16), ("eighth", ml_dtypes.float8_e5m2)]),
    np.dtype([(f"a rather long name for column {it}", "u1") for it in range(600)]),
    np.dtype("V7"),
]
FLOAT8 = [np.dtype(getattr(ml_dtypes, it)) for it in dir(ml_dtypes) if it.startswith("float8")]


def sample(shape, dtype, seed=0):
    count = int(np.prod(shape)) * dtype.itemsize
    return np.ndarray(shape, dtype, np.random.default_rng(seed).integers(0, 2, count, "u1"))


def same(got, want):
    got = np.asarray(got)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    raw = f"V{want.itemsize}"
    assert got.view(raw).tobytes() == want.view(raw).tobytes()


@job(2, ("shm", "tcp", "soft-roce"))
def test_records_and_float8_arrive_with_their_dtypes(world):
    other = 1 - world.rank
    assert len(FLOAT8) >= 8
    for shape in (), (0,), (3, 2), (5000,):
        for dtype in RECORDS + FLOAT8:
            sent = sample(shape, dtype, world.rank)
            want = sample(shape, dtype, other)
            for _ in range(3):
                world.send(other, "x", sent)
            found = world.probe(other, "x", block=True)
            assert (np.dtype(found.dtype), found.shape) == (dtype, shape)
            got = world.recv(other, "x")
            assert (got.shape, got.nbytes) == (shape, want.nbytes)
            same(got, want)
            same(world.recv(other, "x", world.empty(shape, dtype)).numpy(), want)
            same(world.start_recv(other, "x", np.zeros((*shape, 2), dtype)[..., 1]).wait(), want)
            world.send(other, "x", got)
            same(world.recv(other, "x", np.zeros(9000, dtype), prefix=True), sent)
    large = sample((400_000,), PARTICLE)
    world.send(other, "x", large[::2].view(np.recarray))
    world.send(other, "x", large[7])
    same(world.recv(other, "x", np.zeros(200_000, PARTICLE)), large[::2])
    assert world.recv(other, "x").numpy() == large[7]


@job(2, ("shm",))
def test_records_of_other_fields_are_refused(world):
    other = 1 - world.rank
    sent = np.array([(1, 2.0, 3)], "i4,f4,i4")
    for out, words in [
        (np.zeros(1, "f4,i4,i4"), "the fields"),
        (np.zeros(1, [("a", "i4"), ("b", "f4"), ("c", "i4")]), '"f0"'),
        (np.zeros((1, 12), "u1"), "it is record"),
        (np.zeros(1, "V6"), "record[1, 6]"),
        (np.zeros(1, sent.dtype)[["f0", "f2"]], "only some fields"),
        (world.zeros(1, sent.dtype).numpy()[["f0", "f2"]], "only some fields"),
        (np.zeros(3, "i4").view(sent.dtype)[["f0", "f2"]], "only some fields"),
    ]:
        world.send(other, "x", sent)
        for prefix in False, True:
            with raises(ValueError, words):
                world.recv(other, "x", out, prefix=prefix)
        assert world.recv(other, "x", np.zeros(1, "V12")).tobytes() == sent.tobytes()
    for moment in np.datetime64(1, "ns"), np.timedelta64(1, "ns"):
        with raises(TypeError, "not supported"):
            world.send(other, "x", moment)
    padded = np.dtype("u1,f8", align=True)
    spaced = np.dtype({"names": ["a"], "formats": ["u1"], "itemsize": 16})
    for out in np.zeros(2).view(padded), world.zeros(1, spaced).numpy()[:]:
        world.send(other, "x", np.ones(1, out.dtype))
        assert world.recv(other, "x", out) == np.ones(1, out.dtype)
    with raises(TypeError, "holds objects"):
        world.send(other, "x", np.zeros(1, "i4,O"))
    with raises(BufferError, "structured"):
        np.from_dlpack(world.zeros(1, PARTICLE))
    with raises(ValueError, "another shape, record"):
        world.group().all_gather(np.zeros(2, "i4,f4" if other else "f4,i4"))


@job(2)
def test_records_and_float8_in_collectives_and_sets(world):
    group = world.group()
    for dtype in PARTICLE, np.dtype(ml_dtypes.float8_e4m3fn):
        both = sample((2, 4), dtype)
        ours = both[world.rank].copy()
        same(group.all_gather(ours), both)
        same(group.all_to_all(ours), both[:, 2 * world.rank :][:, :2].ravel())
        rows, counts = group.start_all_gatherv(ours[: 4 - world.rank]).wait()
        same(rows, both.ravel()[:7])
        group.broadcast(ours, 1)
        same(ours, both[1])
        assert counts == [4, 3]

        world.publish(dtype.name, {"x": both}, 1)
        with world.open(1 - world.rank, dtype.name, at_least=1) as published:
            assert published.list()["x"][1] == (2, 4)
            same(published.fetch("x", tensorlane.Part.slice(1, 1, 3)), both[:, 1:3])
            same(published.fetch("x", out=np.zeros((2, 4), dtype)), both)
            if dtype.names:
                with raises(ValueError, "the fields"):
                    published.fetch("x", out=np.zeros((2, 4), [("a", "V21")]))
                with raises(ValueError, "only whole"):
                    published.fetch("x", tensorlane.Part.slice(2, 0, 1))
        world.barrier()
        with raises(ValueError, "record" if dtype.names else "float8_e4m3fn"):
            world.group(dtype.name).all_reduce(ours)
    # A rank refuses that call by itself, and must stay until the other has made the group.
    world.barrier()


@job(1, ("shm",))
def test_float8_passes_between_pytorch_and_numpy(world):
    import torch

    for name in "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz":
        sent = torch.tensor([0.5, -2, 3]).to(getattr(torch, name))
        world.send(0, "x", sent)
        got = world.recv(0, "x")
        assert got.dtype == name and got.torch().dtype == sent.dtype
        assert got.numpy().astype("f").tolist() == got.torch().float().tolist() == [0.5, -2, 3]


@job(1, ("shm",))
def test_a_plain_number_arrives_as_a_scalar_that_acts_as_one(world):
    for number, dtype in [
        (-(2**63), "int64"),
        (0, "int64"),
        (2.5, "float64"),
        (False, "bool"),
        (1 - 2j, "complex128"),
        (np.float16(1.5), "float16"),
    ]:
        world.send(0, "n", number)
        got = world.recv(0, "n")
        assert (got.dtype, got.shape, got.numpy()) == (dtype, (), number)
        assert got == number and got != number + 1 and bool(got) == bool(number)
        assert got.item() == complex(got) == number and bytes(got) == np.array(number).tobytes()
    assert (int(got), float(got), got < 2) == (1, 1.5, True)
    world.publish("state", {"step": 7}, 1)
    assert world.open(0, "state").fetch("step") == 7
    with raises(ValueError, "int64"):
        world.send(0, "n", 2**63)
    with raises(TypeError, "not one number"):
        int(world.zeros(2))
    with raises(TypeError, "expected an array"):
        world.recv(0, "n", 5)
