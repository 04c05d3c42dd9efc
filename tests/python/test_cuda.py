"""CUDA arrays by DLPack, from a producer that runs late and reuses its blocks at once."""

import asyncio
import ctypes
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import late_arrays
import numpy as np
import pytest
from harness import COMMAND, ROOT, eventually, job, raises, run
from late_arrays import LateArray, call, held, stream, values_of
from numpy.testing import assert_array_equal as same

import tensorlane
from tensorlane import InvalidArgumentError, Part

# A collective on this many columns of float32 does not go through the host.
LARGE = 70_001
steers_the_double = pytest.mark.skipif(
    late_arrays.IS_REAL, reason="it steers the double of CUDA, and this run has a real GPU"
)


def gpu_job(size, transports=("shm", "tcp"), **options):
    """The double has two GPUs, and the producer uses the first."""
    return job(
        size, transports, LD_LIBRARY_PATH=late_arrays.library_path, LOCAL_RANK="0", **options
    )


def numbers(seed, shape=(6, 1000), dtype=np.float32):
    return np.random.default_rng(seed).integers(1, 4, shape).astype(dtype)


@gpu_job(2)
def test_a_send_has_what_earlier_kernels_wrote_and_not_later_ones(world):
    peer = 1 - world.rank
    for tells_stream in (True, False):
        overwritten = LateArray.of(numbers(1), tells_stream)
        world.send(peer, "x", overwritten)
        overwritten.assign(numbers(0))
        world.send(peer, "x", LateArray.of(numbers(2), tells_stream))
        started = world.start_send(peer, "x", LateArray.of(numbers(3), tells_stream))
        world.send(world.rank, "x", LateArray.of(numbers(4), tells_stream))
        same(world.recv(peer, "x").numpy(), numbers(1))
        same(values_of(world.recv(peer, "x", device="cuda")), numbers(2))
        same(world.recv(peer, "x", np.empty_like(numbers(0))), numbers(3))
        same(values_of(world.recv(world.rank, "x", device="cuda:0")), numbers(4))
        started.wait()


@gpu_job(2)
def test_a_receive_lands_after_earlier_kernels_and_before_later_ones(world):
    peer = 1 - world.rank
    receives = [
        lambda out: world.recv(peer, "x", out),
        lambda out: world.start_recv(peer, "x", out).wait(),
        lambda out: world.recv_any("x", out)[1],
        lambda out: world.start_recv_any("x", out).wait()[1],
    ]
    for tells_stream in (True, False):
        for seed, receive in enumerate(receives):
            for make in (LateArray.of, np.array):
                world.send(peer, "x", make(numbers(seed)))
                # The tensor is ready, and so a receive that did not wait would land too soon.
                call("cuStreamSynchronize", stream())
                world.barrier()
                out = LateArray.of(numbers(9), tells_stream)
                assert receive(out) is out
                same(out.numpy(), numbers(seed))


@steers_the_double
@gpu_job(2)
def test_no_call_waits_for_its_own_stream_unless_it_needs_the_result(world):
    peer = 1 - world.rank
    group = world.group()
    world.send(peer, "early", LateArray.of(numbers(1)))
    world.publish("early", {"w": LateArray.of(numbers(2))}, 0)
    early = world.open(peer, "early", at_least=0)
    x, received, fetched, started, summed = [LateArray.of(numbers(3)) for _ in range(5)]
    x.numpy()
    world.barrier()
    with held():
        x.assign(numbers(4))
        world.send(peer, "x", x)
        world.publish("late", {"w": x}, 0)
        world.recv(peer, "early", received)
        early.fetch("w", out=fetched)
        pendings = [world.start_recv(peer, "x", started), group.start_all_reduce(summed)]
        pendings.append(group.start_all_reduce(on_host := np.ones(3)))
        assert not any(it.is_ready() for it in pendings)
        world.barrier()
    tensorlane.wait_all(pendings)
    got = [it.numpy() for it in (received, fetched, started, summed)]
    same(got, [numbers(1), numbers(2), numbers(4), 2 * numbers(3)])
    same(on_host, [2, 2, 2])
    same(world.open(peer, "late", at_least=0).fetch("w").numpy(), numbers(4))
    world.barrier()


@gpu_job(2, ["shm"])
def test_an_array_is_released_once_it_has_been_copied_with_no_further_call(world):
    array = LateArray.of(numbers(1))
    block = weakref.ref(array._block)
    world.send(1 - world.rank, "x", array)
    del array
    eventually(lambda: block() is None)
    same(world.recv(1 - world.rank, "x").numpy(), numbers(1))


@gpu_job(2, ["shm"])
def test_strided_arrays_prefixes_and_odd_shapes(world):
    peer = 1 - world.rank
    views = [
        lambda it: it.T,
        lambda it: it[::-2, 1::3],
        lambda it: it[2:4],
        lambda it: it[:, 5:5],
        lambda it: it[1, 2, ...],
    ]
    for dtype in (np.uint8, np.float16, np.float32, np.complex128):
        for view in views:
            sent = numbers(1, (6, 10), dtype)
            want = numbers(2, (6, 10), dtype)
            out = LateArray.of(want)
            view(want)[...] = view(sent)
            world.send(peer, "x", LateArray.of(sent).view(view))
            world.recv(peer, "x", out.view(view))
            same(out.numpy(), want)
    for receive in (world.recv, lambda *it, prefix: world.start_recv(*it, prefix=prefix).wait()):
        world.send(peer, "x", LateArray.of(np.arange(4).reshape(2, 2)))
        with raises(InvalidArgumentError, "more than the destination"):
            receive(peer, "x", LateArray.of(np.arange(3)), prefix=True)
        out = LateArray.of(np.full(12, 9))
        same(receive(peer, "x", out[::2], prefix=True).numpy(), [[0, 1], [2, 3]])
        same(out.numpy(), [0, 9, 1, 9, 2, 9, 3, 9, 9, 9, 9, 9])


@gpu_job(2)
def test_our_own_tensors_are_sent_with_no_copy_and_outlive_their_users_kernels(world):
    if world.rank == 1:
        for seed in (1, 2):
            same(world.recv(0, "x").numpy(), numbers(seed))
        return
    tensor = world.zeros((6, 1000), "float32", device="cuda")
    assert (tensor.shape, tensor.nbytes, tensor.device) == ((6, 1000), 24000, "cuda:0")
    array = LateArray.from_dlpack(tensor)
    same(array.numpy(), 0)
    for seed, given in [(1, tensor), (2, array)]:
        array.assign(numbers(seed))
        world.send(1, "x", given, copy=False)
    assert world.counters()["gpu.peak"] < 2 * tensor.nbytes
    array.assign(numbers(3))
    del tensor, array, given
    same(values_of(world.zeros((6, 1000), "float32", device="cuda")), 0)


def collective_calls(group, columns):
    """Each call's name, rows, and other arguments."""
    size = len(group.ranks)
    me = group.index
    uneven = list(range(size))
    reducing = [("all_reduce", "sum"), ("all_reduce", "mean"), ("reduce_scatter", "max")]
    calls = [(name, size, (op,), {}) for name, op in reducing]
    calls += [
        ("reduce", 1, (1, "product"), {}),
        ("scan", 1, ("sum",), {}),
        ("scan", 1, ("mean",), {}),
        ("scan", 1, ("sum",), {"exclusive": True}),
        ("broadcast", 1, (1,), {}),
        ("all_gather", 1, (), {}),
        ("gather", 1, (1,), {}),
        ("scatter", size, (1,), {}),
        ("all_to_all", size, (), {}),
        ("all_gatherv", me, (), {}),
        ("gatherv", me, (1,), {}),
        ("scatterv", sum(uneven), (1, uneven), {}),
        ("reduce_scatterv", sum(uneven), (uneven,), {}),
        ("all_to_allv", sum(uneven) + size * me, ([it + me for it in uneven],), {}),
        ("all_reduce_loc", 1, ("max",), {}),
    ]
    for name, rows, arguments, options in calls:
        yield name, numbers(me, (rows, columns)), arguments, options


def plain(result):
    if isinstance(result, tuple):
        return tuple(plain(it) for it in result)
    if isinstance(result, tensorlane.GpuTensor):
        return values_of(result).tolist()
    return result.numpy().tolist() if hasattr(result, "numpy") else result


@gpu_job(4)
def test_every_collective_gives_what_it_does_on_the_host(world):
    everyone = world.group(ranks=[2, 0, 3, 1])
    pair = everyone.split(world.rank % 2)
    rounds = [(everyone, 3, False), (everyone, LARGE, True), (everyone, LARGE, False)]
    for group, columns, is_started in [*rounds, (pair, LARGE, True)]:
        for name, values, arguments, options in collective_calls(group, columns):
            # The blocking calls get arrays with gaps.
            array = (
                LateArray.of(values) if is_started else LateArray.of(values.T).view(np.transpose)
            )
            if is_started:
                got = getattr(group, f"start_{name}")(array, *arguments, **options).wait()
            else:
                got = getattr(group, name)(array, *arguments, **options)
            want = getattr(group, name)(values, *arguments, **options)
            assert not isinstance(got, tensorlane.Tensor) and plain(got) == plain(want), name
            same(array.numpy(), values, name)
    assert world.counters().get("gpu.ipc_reads", 0) + world.counters().get("gpu.staged_reads", 0)


@gpu_job(2, ["shm"])
def test_a_collective_s_output_may_hold_its_input(world):
    group = world.group()
    rows = [numbers(rank, [LARGE]) for rank in range(2)]
    out = LateArray.of([rows[world.rank]] * 2)
    assert group.all_gather(out[world.rank], out=out) is out
    same(out.numpy(), rows)
    group.reduce_scatter(out, out=out[:1])
    same(out.numpy(), [2 * rows[world.rank], rows[1]])


@gpu_job(2)
def test_a_set_is_published_from_the_gpu_and_fetched_to_it(world):
    peer = 1 - world.rank
    weights = LateArray.of(numbers(1))
    world.publish("model", {"w": weights, "step": 7, "b": numbers(2), "t": weights[::2]}, 1)
    weights.assign(numbers(0))
    del weights
    wanted = {"w": numbers(1), "step": 7, "b": numbers(2), "t": numbers(1)[::2]}
    for source in (peer, world.rank):
        with world.open(source, "model", at_least=1) as model:
            for device, read in [("cuda", values_of), ("cpu", np.asarray)]:
                fetched = model.fetch_all(device=device)
                assert list(fetched) == list(wanted)
                for name, tensor in fetched.items():
                    same(read(tensor), wanted[name])
            for name in "wb":
                out = LateArray.of(numbers(3).T).view(np.transpose)
                same(model.fetch(name, out=out).numpy(), wanted[name])
                out = LateArray.of(numbers(3, (6, 4)))
                model.fetch(name, Part.blocks(1, [7, 5], to=[0, 3]), out=out)
                same(out.numpy()[:, [0, 3]], wanted[name][:, [7, 5]])
                same(out.numpy()[:, 1:3], numbers(3, (6, 4))[:, 1:3])
    world.barrier()


@gpu_job(2, ["shm"])
def test_a_receive_that_is_given_up_consumes_nothing_and_can_be_awaited(world):
    peer = 1 - world.rank
    world.send(peer, "x", LateArray.of(numbers(1)))
    dropped = world.start_recv(peer, "x", LateArray.of(numbers(0)))
    eventually(dropped.is_ready)
    del dropped
    cancelled = world.start_recv(peer, "x", device="cuda")
    cancelled.wait()
    assert cancelled._cancel()

    async def receive():
        return await world.start_recv_any("x", device="cuda")

    source, tensor = asyncio.run(receive())
    assert source == peer
    same(values_of(tensor), numbers(1))
    world.barrier()


@steers_the_double
@gpu_job(2)
def test_a_receive_that_waits_for_kernels_holds_up_no_other(world):
    early, late, out = [LateArray.of(numbers(seed)) for seed in range(3)]
    out.numpy()
    if world.rank == 0:
        for name in ("busy", "gpu", "host"):
            world.send(1, name, early)
        early.numpy()
    world.barrier()
    with held():
        if world.rank == 0:
            for name in ("late gpu", "late host"):
                world.send(1, name, late)
        world.barrier()
        if world.rank == 1:
            stuck = [world.start_recv(0, "busy", out), world.start_recv(0, "late host")]
            stuck.append(world.start_recv(0, "late gpu", device="cuda"))
            to_gpu = world.start_recv(0, "gpu", device="cuda").wait()
            same(world.recv(0, "host").numpy(), numbers(0))
            assert not any(it.is_ready() for it in stuck)
        world.barrier()
    if world.rank == 1:
        got = [plain(it) for it in (to_gpu, *tensorlane.wait_all(stuck))]
        same(got, [numbers(0), numbers(0), numbers(1), numbers(1)])


@steers_the_double
@gpu_job(1, ["shm"])
def test_closing_ends_a_receive_that_waits_for_its_own_stream(world):
    out = LateArray.of(numbers(1))
    world.send(0, "x", numbers(2))
    with held():
        receive = world.start_recv(0, "x", out)
        world.close()
        with raises(tensorlane.FailedPreconditionError, "closed"):
            receive.wait()


@gpu_job(2, ["shm"], TENSORLANE_GPU_LIMIT="4MiB", TENSORLANE_PEER_TIMEOUT="1000s")
def test_at_the_limit_a_call_waits_for_receivers_its_timeout_or_an_interrupt(world):
    values = numbers(1, [1 << 18])
    if world.rank == 1:
        world.barrier()
        for _ in range(20):
            same(world.recv(0, "x").numpy(), values)
        return
    array = LateArray.of(values)
    for _ in range(4):
        world.send(1, "x", array)
    with raises(TimeoutError, "waiting for 1 MiB on the GPU"):
        world.send(1, "x", array, timeout=0.05)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    with pytest.raises(KeyboardInterrupt):
        world.publish("set", {"x": array}, 1)
    with raises(tensorlane.ResourceExhaustedError, "no room for 5 MiB"):
        world.empty(5 << 20, "uint8", device="cuda")
    world.barrier()
    for _ in range(16):
        world.send(1, "x", array)


@gpu_job(2, ["tcp"])
def test_a_part_of_a_set_moves_little_more_than_its_own_bytes(world):
    values = numbers(1, (64, 1 << 16))
    if world.rank == 0:
        world.publish("cache", {"x": LateArray.of(values)}, 0)
    else:
        with world.open(0, "cache", at_least=0) as cache:
            ends = cache.fetch("x", Part.blocks(0, [63, 0]), device="cuda")
            same(values_of(ends), values[[63, 0]])
            same(cache.fetch("x", Part.slice(1, 5, 9)).numpy(), values[:, 5:9])
        assert world.counters()["bytes_received"] < values.nbytes / 16
    world.barrier()


@gpu_job(2, ["shm"])
def test_threads_with_no_current_device_reduce_in_several_groups_at_once(world):
    arrays = {name: LateArray.of(numbers(1, [LARGE])) for name in "abc"}

    def double(name):
        for _ in range(5):
            world.group(name).all_reduce(arrays[name])

    with ThreadPoolExecutor() as threads:
        list(threads.map(double, arrays))
    for array in arrays.values():
        same(array.numpy(), 32 * numbers(1, [LARGE]))


@steers_the_double
@gpu_job(1, ["shm"])
def test_a_device_that_was_refused_can_still_be_made_current(world):
    with raises(InvalidArgumentError, "make that device current"):
        world.empty(1, device="cuda:1")
    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 1)
    call("cuCtxPushCurrent_v2", context)
    world.send(0, "records", np.zeros(3, "f4,i8"))
    records = world.recv(0, "records", device="cuda:1")
    assert (records.device, records.dtype, records.shape) == ("cuda:1", "uint8", (3, 12))


@gpu_job(1, ["shm"])
def test_wrong_arguments_are_named(world):
    x = LateArray.of(numbers(1))
    elsewhere = x[:]
    elsewhere.ordinal = 1
    repeated = x.view(lambda it: np.lib.stride_tricks.as_strided(it, (2, 2), (0, 4)))
    for wrong, words in [
        (lambda: world.send(0, "x", elsewhere), "the array is on cuda:1, but rank 0 uses cuda:0"),
        (lambda: world.empty(1, device="cuda:1"), "device is on cuda:1"),
        (lambda: world.empty(1, device="gpu"), 'must be "cpu" or "cuda"'),
        (lambda: world.recv(0, "x", x, device="cuda"), "either out or device"),
        (lambda: world.recv(0, "x", repeated), "share memory"),
        (lambda: world.group("a").all_gather(x[0], out=np.ones((1, 1000))), "all be on the GPU"),
        (lambda: world.group("b").all_gather(numbers(1)[0], out=x[:1]), "all be on the GPU"),
    ]:
        with raises(InvalidArgumentError, words):
            wrong()
    x.numpy()
    call("cuStreamBeginCapture_v2", stream(), 2)
    with raises(tensorlane.FailedPreconditionError, "CUDA graph"):
        world.send(0, "x", x)


def test_a_cuda_array_with_no_gpu_is_a_clear_error():
    program = """
import tensorlane
class Array:
    def __dlpack__(self, **_): raise AssertionError
    def __dlpack_device__(self): return 2, 0
tensorlane.join().send(0, "x", Array())
"""
    said = run(sys.executable, "-c", program, status=1, CUDA_VISIBLE_DEVICES="")
    assert "FailedPreconditionError: rank 0 has no GPU to use" in said, said


@steers_the_double
def test_a_nic_reads_into_an_array_through_the_arena():
    program = """
import numpy as np, tensorlane
from late_arrays import LateArray
world = tensorlane.join()
world.send(1 - world.rank, "x", LateArray.of(np.arange(5000)))
out = LateArray.of(np.zeros(5000, int))
out.numpy()
assert (world.recv(1 - world.rank, "x", out).numpy() == np.arange(5000)).all()
print("reads:", world.counters()["gpu.gpudirect_reads"])
"""
    ranks = [COMMAND, "launch", "-n", 2, "--", sys.executable, "-c", program]
    settings = {"TENSORLANE_TRANSPORT": "verbs", "CUDA_DOUBLE": "peer-memory"}
    paths = {
        "LD_LIBRARY_PATH": late_arrays.library_path(),
        "PYTHONPATH": str(ROOT / "tests/python"),
    }
    assert run(COMMAND, "soft-roce", "--", *ranks, **settings, **paths).count("reads: 1") == 2
