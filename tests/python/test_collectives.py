"""Groups, and running a graph."""

import numpy as np
from harness import ROOT, eventually, job, raises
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


@job(3)
def test_the_other_calls_and_their_started_forms(world):
    group = world.group()
    me = world.rank
    parts = np.stack([sample((6, 2000), seed=rank) for rank in range(3)])
    counts = [1, 0, 5]
    starts = np.cumsum([0, *counts])
    mine = slice(starts[me], starts[me + 1])

    def started(name):
        return lambda *given, **named: getattr(group, f"start_{name}")(*given, **named).wait()

    for call in (lambda name: getattr(group, name), started):
        own = np.asfortranarray(parts[me])
        gathered = call("gather")(own, 1)
        assert np.array_equal(gathered, parts) if me == 1 else gathered is None
        same(call("scatter")(own, 2), np.split(parts[2], 3)[me])
        out = np.empty((6, 2000), "float32")
        assert call("scatter")(parts if me == 0 else None, 0, out=out) is out
        same(out, parts[me])
        x = own.copy("F")
        assert call("scan")(x, "max") is None
        same(x, parts[: me + 1].max(0))
        call("scan")(x := own.copy(), "min", exclusive=True)
        same(x, parts[:me].min(0) if me else 0 * x)
        values, members = call("all_reduce_loc")(own, "max")
        same(values, parts.max(0))
        same(members, parts.argmax(0))

        rows, learnt = call("all_gatherv")(parts[0][mine])
        same(rows, parts[0])
        assert learnt == counts
        assert (call("gatherv")(parts[0][mine], 0) is None) == (me != 0)
        same(call("scatterv")(own, 1, counts if me == 1 else None), parts[1][mine])
        same(call("reduce_scatterv")(own, counts, "min"), parts.min(0)[mine])
        rows, learnt = call("all_to_allv")(own, counts)
        same(rows, np.concatenate([it[mine] for it in parts]))
        assert learnt == [counts[me]] * 3
        call("all_reduce")(x := np.uint8([1 << me, 3]), "bxor")
        assert x.tolist() == [7, 3]
        assert call("barrier")() is None

    half = group.split(None if me == 1 else 0, -me)
    assert half is None if me == 1 else half.ranks == [2, 0] and half.all_reduce(me) == 2


@job(2)
def test_plain_numbers_give_plain_numbers(world):
    group = world.group()
    me = world.rank
    for got, expected in [
        (group.all_reduce(me + 1), 3),
        (group.all_reduce(me + 0.25), 1.5),
        (group.all_reduce(me, "mean"), 0.5),
        (group.all_reduce(me == 1, "max"), True),
        (group.all_reduce(True), 2),
        (group.all_reduce(1j, "product"), -1 + 0j),
        (group.all_reduce(np.float32(0.5)), 1.0),
        (group.start_all_reduce(np.int8(100)).wait(), 200),
        (group.all_reduce(np.uint64(1 << 63) + np.uint64(me), "bor"), (1 << 63) + 1),
        (group.reduce(me, 1), 1 if me else None),
        (group.broadcast(10 + me, 1), 11),
        (group.scan(5, exclusive=True), 5 * me),
        (group.all_reduce_loc(3.0 - me, "min", locations=40 + me), (2.0, 41)),
    ]:
        assert (got, type(got)) == (expected, type(expected))
    assert group.all_gather(me).numpy().tolist() == [0, 1]
    assert group.all_gather(np.float32(me)).numpy().dtype == np.float32
    with raises(tensorlane.InvalidArgumentError, "fit in an int64"):
        group.all_reduce(1 << 70)


@job(2)
def test_started_calls_go_on_when_dropped_or_when_a_wait_times_out(world):
    group = world.group()
    arrays = [np.full(50_000, it, "float64") for it in range(20)]
    if world.rank == 1:
        world.recv(0, "go")
    # Nothing but the call keeps this array.
    group.start_all_reduce(np.ones(300_000))
    calls = [group.start_all_reduce(it) for it in arrays]
    if world.rank == 0:
        with raises(tensorlane.DeadlineExceededError, "timed out"):
            calls[0].wait(0.01)
        world.send(1, "go", b"")
    eventually(calls[-1].is_ready)
    for number, (call, array) in enumerate(zip(calls, arrays, strict=True)):
        assert call.wait() is None and (array == 2 * number).all()
    world.barrier()


@job(2)
def test_a_large_strided_array_needs_no_copy_of_its_size(world):
    group = world.group()
    x = np.zeros((6000, 2000), "float32")[:, ::2]
    x[...] = np.arange(1000) + world.rank
    group.all_reduce(x)
    assert (x == 2 * np.arange(1000) + 1).all() and not x.base[:, 1::2].any()
    assert world.counters()["arena.peak"] < x.nbytes / 2
    for _ in range(3):
        if world.rank == 0:
            world.send(1, "x", x.T)
        else:
            into = np.zeros((1000, 12000), "float32")[:, 1::2]
            same(world.recv(0, "x", into), x.T)
    world.barrier()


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
