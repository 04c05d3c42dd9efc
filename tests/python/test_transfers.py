"""Arrays of every kind and layout, and what is not one."""

import gc
import os

import ml_dtypes
import numpy as np
from harness import PATIENCE, eventually, job, raises

import tensorlane

DTYPES = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16]


def sample(shape, dtype="f", seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def same(got, want):
    got = np.asarray(got)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()


def layouts(make):
    """Arrays of one shape, whose elements lie in different ways."""
    unaligned = np.frombuffer(bytearray(make((6, 50, 8)).nbytes + 1), np.uint8)[1:]
    unaligned = unaligned.view(make(()).dtype).reshape(6, 50, 8)
    unaligned[...] = make((6, 50, 8))
    return [
        make((6, 50, 8)),
        make((8, 50, 6)).T,
        make((12, 50, 8))[::2],
        make((6, 50, 20))[::-1, :, 3:11],
        make((6, 100, 24))[:, ::-2, ::3],
        unaligned,
    ]


@job(2, ("shm", "tcp", "soft-roce"))
def test_every_dtype_size_and_layout(world):
    other = 1 - world.rank
    shapes = [(), (0, 3), (5,), (100, 3), (300, 1000)]
    for dtype in DTYPES:
        for shape in shapes:
            theirs = sample(shape, dtype, other)
            registered = world.empty(shape, np.dtype(dtype))
            for out in (None, np.empty_like(theirs), registered, np.asarray(registered)):
                world.send(other, "x", sample(shape, dtype, world.rank))
                got = world.recv(other, "x", out)
                assert out is None or got is out
                same(got, np.asarray(theirs))
        for sent in layouts(lambda shape, dtype=dtype: sample(shape, dtype)):
            for out in layouts(lambda shape, dtype=dtype: np.zeros(shape, dtype)):
                world.send(other, "y", sent)
                same(world.recv(other, "y", out), sent)
    world.send(other, "bytes", b"abc")
    assert bytes(world.recv(other, "bytes")) == b"abc"


@job(2)
def test_a_sent_array_may_be_written_at_once_unless_it_was_lent(world):
    size = 1 << 20
    x = world.zeros([2, size], "uint8").numpy()
    if world.rank == 0:
        for number in (1, 2):
            x[:] = number
            world.send(1, "copied", x)
        world.barrier()
        eventually(lambda: world.counters()["arena.in_use"] < 3 * size)
        peak = world.counters()["arena.peak"]
        lent = []
        for _ in range(20):
            lent.append(world.start_send(1, "lent", x[1], copy=False))
        assert world.counters()["arena.peak"] == peak and not lent[0].is_ready()
        with raises(TimeoutError, "sending 'lent' to rank 1"):
            lent[0].wait(0.01)
        world.barrier()
        assert [it.wait() for it in lent] == [None] * 20
        for number in range(3, 20):
            x[:] = number
            world.send(1, "awaited", x, copy=False)
    else:
        world.barrier()
        assert [set(world.recv(0, "copied", x).flat) for _ in range(2)] == [{1}, {2}]
        world.barrier()
        x[:] = 0
        for _ in range(20):
            world.start_recv(0, "lent", x[0]).wait()
        assert x[0].min() == 2 and x[1].max() == 0
        for number in range(3, 20):
            assert (world.recv(0, "awaited", x) == number).all()
        assert world.counters()["arena.peak"] < 2.5 * size, "a receive took memory of its own"


@job(1, ["shm"])
def test_a_tensor_is_shared_with_no_copy_and_freed_with_its_last_view(world):
    tensor = world.zeros((500, 3), np.int64)
    assert (tensor.dtype, tensor.shape, tensor.nbytes) == ("int64", (500, 3), 12000)
    views = [tensor.numpy(), np.from_dlpack(tensor), np.asarray(memoryview(tensor))]
    copy = np.from_dlpack(tensor, copy=True)
    unused = tensor.__dlpack__()
    views[0][499, 1] = 7
    assert [it[499, 1] for it in [*views, copy]] == [7, 7, 7, 0]
    del tensor, views
    assert world.counters()["arena.in_use"] >= 12000
    del unused
    gc.collect()
    assert world.counters()["arena.in_use"] == 0
    with raises(BufferError, "bfloat16"):
        memoryview(world.empty(3, "bfloat16"))


@job(2)
def test_started_receives(world):
    other = 1 - world.rank
    out = np.zeros((3000, 2), "f").T
    dropped = world.start_recv(other, "x", world.empty((2, 3000)))
    del dropped
    first = world.start_recv(other, "x", out)
    second = world.start_recv(other, "x")
    with raises(tensorlane.DeadlineExceededError, f"receiving 'x' from rank {other}"):
        first.wait(0.01)
    world.barrier()
    for seed in (1, 2):
        world.start_send(other, "x", sample((2, 3000), seed=seed), timeout=PATIENCE)
    eventually(second.is_ready)
    assert first.wait() is out and second.wait() is second.wait()
    same(out, sample((2, 3000), seed=1))
    same(second.wait(), sample((2, 3000), seed=2))


@job(1, ["shm"])
def test_bad_input_is_a_clear_exception(world):
    for wrong, words in [
        (np.array([None]), "an array of objects"),
        (np.array(["a"]), "is not supported"),
        (np.zeros(2, "i,O"), "is not supported"),
        (np.zeros(2, ">f"), "byte order"),
        (np.zeros(2, np.longdouble), "is not supported"),
        ([1, 2], "expected an array"),
        (None, "but got NoneType"),
    ]:
        with raises(TypeError, words):
            world.send(0, "x", wrong)
    x = sample((40, 30))
    frozen = np.zeros((40, 30), "f")
    frozen.flags.writeable = False
    world.send(0, "x", x)
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(30, "f"), (40, 30), (0, 4))
    for out, words in [
        (frozen, "read-only"),
        (b"abc", "read-only"),
        (overlapping, "share memory"),
        (np.lib.stride_tricks.as_strided(np.zeros(70, "f"), (40, 30), (4, 4)), "share memory"),
        (np.zeros((30, 40), "f"), "it is float32[40, 30], but the destination is float32[30, 40]"),
        (world.zeros((40, 30), "int32"), "the destination is int32[40, 30]"),
    ]:
        with raises(ValueError, words):
            world.recv(0, "x", out)
    same(world.recv(0, "x"), x)
    for call, error, words in [
        (lambda: world.send(1, "x", x), ValueError, "to must be from 0 to 0"),
        (lambda: world.send(-1, "x", x), ValueError, "-1"),
        (lambda: world.send(0, "n" * 2000, x), ValueError, "1024"),
        (lambda: world.recv(0, "x", timeout=float("nan")), ValueError, "NaN"),
        (lambda: world.empty([1 << 62, 8]), tensorlane.Error, "4611686018427387904"),
        (lambda: world.empty(1 << 50), tensorlane.ResourceExhaustedError, "ARENA_LIMIT"),
        (lambda: world.empty(3, object), TypeError, "float32"),
        (lambda: world.group("g", range(1 << 40)), ValueError, "more than"),
        (tensorlane.Tensor, TypeError, "cannot create"),
    ]:
        with raises(error, words):
            call()
    assert np.asarray(world.empty([0, 1 << 40])).size == 0

    group = world.group()
    tensor = world.zeros(9)
    world.publish("w", {"x": x}, 0)
    held = world.open(0, "w")
    waiting = world.start_recv(0, "never")
    world.close()
    assert world.closed and not tensor.numpy().any()
    for call in [
        lambda: world.send(0, "x", x),
        lambda: world.recv(0, "x"),
        lambda: world.start_recv(0, "x"),
        lambda: world.empty(3),
        lambda: world.publish("w", {}, 1),
        lambda: world.open(0, "w"),
        lambda: held.fetch("x"),
        lambda: group.all_reduce(x),
        lambda: tensorlane.Server(world).session(os.devnull),
        waiting.wait,
        world.barrier,
    ]:
        with raises(tensorlane.FailedPreconditionError, "closed"):
            call()


@job(2)
def test_a_posted_receive_lets_a_lent_array_go_before_it_is_waited_for(world):
    other = 1 - world.rank
    lent = world.zeros(1 << 18).numpy()
    lent[:] = world.rank
    receive = world.start_recv(other, "x", np.empty_like(lent))
    world.send(other, "x", lent, copy=False)
    lent[:] = 9
    assert (receive.wait() == other).all()
    with raises(TypeError, "datetime64"):
        world.send(other, "x", np.zeros(2, "datetime64[s]"))
