"""Groups, and running a graph."""

import numpy as np
from harness import ROOT, job, raises
from test_transfers import same, sample

import tensorlane


@job(3)
def test_each_call_on_plain_strided_and_registered_arrays(world):
    group = world.group()
    me = world.rank
    for shape in [(3, 1), (0, 2), (6, 40), (300, 700)]:
        parts = np.stack([sample(shape, seed=rank) for rank in range(3)])
        parts.flags.writeable = False
        for new in (np.empty, lambda *it: np.empty(*it, order="F"), world.empty):

            def own(new=new, shape=shape, parts=parts):
                x = np.asarray(new(shape, "float32"))
                x[...] = parts[me]
                return x

            group.all_reduce(x := own())
            same(x, parts.sum(0))
            group.reduce(x := own(), 1, "max")
            same(x, parts.max(0) if me == 1 else parts[me])
            group.broadcast(x := parts[2] if me == 2 else own(), 2)
            same(x, parts[2])
            same(group.all_gather(own()), parts)
            same(group.reduce_scatter(own(), "min"), np.split(parts.min(0), 3)[me])
            swapped = np.concatenate([np.split(it, 3)[me] for it in parts])
            same(group.all_to_all(x := own(), out=x), swapped)
            rows = np.asarray(new(parts.shape, "float32"))
            rows[me] = parts[me]
            same(group.all_gather(rows[me], out=rows), parts)
    if me != 1:
        pair = world.group("ends", [2, 0])
        pair.all_reduce(x := np.float64([me]), "mean")
        assert (pair.ranks, pair.index, x[0]) == ([2, 0], me == 0, 1)
    group.barrier()


@job(2, ["shm"])
def test_one_members_mistake_fails_all(world):
    for name, wrong, words in [
        ("a", lambda g: g.all_reduce(np.array([None])), "objects"),
        ("b", lambda g: g.all_reduce(np.zeros(2), "xor"), "xor"),
        ("c", lambda g: g.all_gather(np.zeros(2), out=np.zeros(4)), "float64[2, 2]"),
        ("d", lambda g: g.all_reduce(np.zeros(3)), "3 of float64"),
        ("e", lambda g: g.all_to_all(np.zeros(3)), "equal parts"),
        ("f", lambda g: g.broadcast(np.zeros(2), 5), "root"),
        ("g", lambda g: g.reduce(np.zeros(2), -1), "-1"),
        ("h", lambda g: g.all_reduce(np.zeros(2), sum), "argument 'op'"),
        ("i", lambda g: g.all_reduce(np.zeros(2), timeout=-1), "timeout"),
    ]:
        group = world.group(name)
        with raises((TypeError, tensorlane.InvalidArgumentError), words):
            wrong(group) if world.rank == 0 else group.all_reduce(np.zeros(2))
        with raises(tensorlane.Error, f"group '{name}' failed"):
            group.barrier()
    world.barrier()


@job(2)
def test_a_graph_runs_across_ranks(world):
    server = tensorlane.Server(world)
    if world.rank == 0:
        model = ROOT / "examples/digits/model.pb"
        pixels = ROOT / "examples/digits/pixels.npy"
        with raises(tensorlane.InvalidArgumentError, "place must be follow or auto"):
            server.session(model, place="anywhere")
        for graph, place in [(model, "follow"), (model.read_bytes(), "auto")]:
            session = server.session(graph, place=place)
            for _ in range(2):
                digits, bias = session.run(["digit", "logits/bias"], {"pixels": np.load(pixels)})
                assert (
                    digits.numpy().tolist() == [7, 6, 3, 2, 8, 9, 4, 5, 1, 0] and bias.numpy().any()
                )
                bias.numpy()[:] = 0
        with raises(tensorlane.NotFoundError, "nonesuch"):
            session.run(["nonesuch"])
        session.close()
        with raises(tensorlane.AbortedError, "closed"):
            session.run(["digit"])
        server.stop()
    server.join()
