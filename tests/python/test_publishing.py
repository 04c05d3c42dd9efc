"""Publishing sets, and fetching them into any arrays."""

import numpy as np
from harness import eventually, job, raises
from test_transfers import layouts, same, sample

import tensorlane
from tensorlane import Part


@job(2, ("shm", "tcp", "soft-roce"))
def test_parts_go_into_any_destination(world):
    cube = sample((6, 500, 8))
    bias = sample(7, "d")
    if world.rank == 0:
        given = {"cube": np.asfortranarray(cube), "bias": bias.copy()}
        world.publish("w", given, 4)
        given["bias"][:] = 0
    with world.open(0, "w", at_least=0) as held:
        assert held.version == 4
        assert held.list() == {"cube": ("float32", (6, 500, 8)), "bias": ("float64", (7,))}
        same(held.fetch_all()["bias"], bias)
        assert list(held.fetch_all(["bias"])) == ["bias"]
        for axis in range(3):
            same(held.fetch("cube", Part.slice(axis, 1, 4)), cube.take([1, 2, 3], axis))
            same(held.fetch("cube", Part.blocks(axis, np.array([5, 0]))), cube.take([5, 0], axis))
        for out in [*layouts(lambda shape: np.ones(shape, "f")), world.zeros((6, 50, 8)).numpy()]:
            want = out.copy()
            want[:, [9, 2]] = cube[:, [400, 7]]
            assert held.fetch("cube", Part.blocks(1, [400, 7], to=[9, 2]), out=out) is out
            same(out, want)
            got = held.fetch_all({"cube": Part.slice(1, 50, 100), "bias": None}, out={"cube": out})
            same(out, cube[:, 50:100])
            same(got["bias"], bias)

        for call, error, words in [
            (lambda: held.fetch("cub"), LookupError, "no tensor 'cub'; it has 'bias', 'cube'"),
            (lambda: held.fetch("bias", out=np.zeros(8)), ValueError, "the destination has [8]"),
            (lambda: held.fetch("bias", out=np.zeros(7, "f")), ValueError, "it is float64"),
            (lambda: held.fetch("bias", out=bytes(56)), ValueError, "read-only"),
            (lambda: held.fetch("bias", Part.slice(1, 0, 1)), ValueError, "no axis 1"),
            (lambda: held.fetch_all("bias"), ValueError, "a list of names"),
            (lambda: Part.blocks(0, [1], to=[]), ValueError, "1 blocks, but 0 places"),
            (lambda: world.open(0, "v"), tensorlane.NotFoundError, "rank 0 publishes 'w'"),
            (lambda: world.open(0, "w", version=3), LookupError, "version 3 is not published"),
            (lambda: world.open(0, "w", at_least=5, timeout=0.01), TimeoutError, "'w' from rank 0"),
            (lambda: world.publish("x", {"a": np.array([None])}, 0), TypeError, "objects"),
        ]:
            with raises(error, words):
                call()
    with raises(tensorlane.FailedPreconditionError, "closed"):
        held.fetch("bias")
    world.barrier()


@job(2)
def test_a_fetch_takes_no_memory_and_a_version_lasts_until_its_last_reader(world):
    size = 32 << 20
    if world.rank == 0:
        x = world.empty(size, "uint8").numpy()
        x[:] = sample(size, "B")
        world.publish("w", {"x": x, "tied": x}, 0, copy=False)
        del x
        world.barrier()
        assert world.withdraw("w") and world.counters()["arena.peak"] < size * 1.1
        world.barrier()
        eventually(lambda: world.counters()["arena.in_use"] == 0)
    else:
        held = world.open(0, "w", at_least=0)
        out = np.zeros(size, "B")
        world.barrier()
        world.barrier()
        same(held.fetch("x", out=out), sample(size, "B"))
        assert world.counters()["arena.peak"] < 5 << 20
        registered = world.empty(size, "uint8")
        same(held.fetch("x", out=registered), out)
        assert world.counters()["arena.peak"] < size + (64 << 10)
        tied = np.zeros(size, "B")
        held.fetch_all(out={"x": tied, "tied": tied})
        same(tied, out)
        assert world.counters()["arena.peak"] < size + (5 << 20)
        first, last = (Part.blocks(0, [7], to=[place]) for place in (0, 2))
        for shared in (np.zeros(3, "B"), np.zeros(6, "B")[::2]):
            held.fetch_all({"x": first, "tied": last}, out={"x": shared, "tied": shared})
            assert shared.tolist() == [out[7], 0, out[7]] != [0, 0, 0]
        with raises(TimeoutError, "timed out"):
            held.fetch("x", out=out, timeout=0)
        held.close()
    world.barrier()
