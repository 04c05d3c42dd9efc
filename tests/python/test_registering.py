"""`world.register`. Starting a job costs more than any check here, so each job makes many."""

import mmap
import os
import sys
import weakref

import numpy as np
import pytest
from harness import eventually, job, launch, raises, run

import tensorlane

COUNT = 1 << 18
BYTES = 4 * COUNT


def numbers(start=0):
    return np.arange(start, start + COUNT, dtype=np.float32)


def is_freed(world, reference):
    """A call of the world's releases the arrays that transfers have finished with."""
    world.alive()
    return reference() is None


def pass_on(world, source, into, expected):
    if world.rank == 0:
        world.send(1, "x", source, copy=False)
    else:
        assert world.start_recv(0, "x", into).wait() is into
        assert np.array_equal(getattr(into, "array", into), expected)


def handles_and_views_are_recognised(world):
    array = numbers() if world.rank == 0 else np.zeros(COUNT, np.float32)
    with world.register(array) as handle, world.register(array[1000:9000]):
        assert handle.array is array and "float32[262144]" in repr(handle)
        pass_on(world, handle, handle, numbers())
        array += 1
        pass_on(world, array[:-5000], array[5000:], numbers(1)[:-5000])
        if world.rank == 0:
            world.send(1, "x", array, copy=False)
        else:
            assert world.recv(0, "x", handle) is handle and np.array_equal(array, numbers(1))
    assert handle.closed
    with raises(tensorlane.FailedPreconditionError, "registration has been closed"):
        world.send(0, "x", handle)


def collectives_move_them_in_place(world):
    group = world.group()
    array = numbers(world.rank)
    both = np.zeros((2, COUNT), np.float32)
    with world.register(array), world.register(both):
        group.all_gather(array, out=both)
        group.broadcast(array, 1)
    assert np.array_equal(both, [numbers(0), numbers(1)]) and np.array_equal(array, numbers(1))


def read_only_arrays_are_sent(world):
    frozen = numbers(7).tobytes()
    into = bytearray(BYTES)
    with world.register(frozen) as source, world.register(into) as destination:
        pass_on(world, source, destination, bytearray(frozen))
        with raises(tensorlane.InvalidArgumentError, "read-only"):
            world.recv(0, "x", source)


def transfers_and_sets_keep_the_memory(world):
    array = numbers(3) if world.rank == 0 else np.zeros(COUNT, np.float32)
    reference = weakref.ref(array)
    handle = world.register(array)
    if world.rank == 0:
        pending = world.start_send(1, "x", handle, copy=False)
        world.publish("set", {"w": array, "small": np.arange(3)}, 1, copy=False)
        del array, handle
        world.barrier()
        pending.wait()
        world.barrier()
        world.withdraw("set")
        assert not is_freed(world, reference)
        world.barrier()
        eventually(lambda: is_freed(world, reference))
        return
    world.barrier()
    assert np.array_equal(world.recv(0, "x", array), numbers(3))
    array[:] = 0
    with world.open(0, "set") as weights:
        world.barrier()
        world.barrier()
        fetched = weights.fetch_all(["w", "small"], out={"w": handle})
    assert np.array_equal(array, numbers(3)) and list(fetched["small"].numpy()) == [0, 1, 2]


@job(2, ["tcp", "soft-roce", "shm"])
def test_registered_arrays_cross_a_network_with_no_copy(world):
    handles_and_views_are_recognised(world)
    collectives_move_them_in_place(world)
    read_only_arrays_are_sent(world)
    transfers_and_sets_keep_the_memory(world)
    transport = os.environ["TENSORLANE_TRANSPORT"]
    is_network = transport != "shm"
    assert world.counters()["arena.peak"] < BYTES // 4 or not is_network

    # Another world has its own registrations.
    array = numbers(world.rank)
    with world.duplicate() as other, world.register(array) as handle:
        with other.register(handle):
            pass_on(other, handle, handle, numbers())
            assert other.counters()["arena.peak"] < BYTES // 4 or not is_network
        pass_on(other, handle, handle, numbers())
        assert other.counters()["arena.peak"] >= BYTES or transport != "soft-roce"
        world.group().all_reduce(handle)
        assert np.array_equal(array, 2 * numbers())

    # A receive that is given up leaves the array alone, even once its handle has gone.
    with world.register(array):
        pending = world.start_recv(1 - world.rank, "never", array)
    reference = weakref.ref(array)
    del array, pending
    eventually(lambda: is_freed(world, reference))


@job(1, ["tcp"])
def test_what_is_registered_stays_in_place_until_it_is_closed(world):
    for resizable in [bytearray(BYTES), mmap.mmap(-1, BYTES)]:
        shrink = getattr(resizable, "clear", None) or resizable.close
        with world.register(np.ndarray(COUNT, np.float32, resizable)), pytest.raises(BufferError):
            shrink()
        shrink()
    array = numbers()
    with world.register(memoryview(array[8:])), raises(ValueError, "cannot resize"):
        array.resize(8 * COUNT, refcheck=False)
    array.resize(8 * COUNT, refcheck=False)

    for needless in [b"", np.zeros((0, 3)), np.float32(1), world.zeros(COUNT)]:
        world.register(needless).close()
    with raises(tensorlane.InvalidArgumentError, "contiguous"):
        world.register(array[::2])
    with raises(tensorlane.InvalidArgumentError, "from_dlpack"):
        world.register(np.from_dlpack(array))
    with raises(TypeError, "expected an array"):
        world.register([1, 2])

    handle = world.register(array)
    if (child := os.fork()) == 0:
        status = 1
        try:
            with raises(tensorlane.FailedPreconditionError, "forked child"):
                world.register(array)
            handle.close()
            array.resize(1, refcheck=False)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0

    world.close()
    with raises(tensorlane.FailedPreconditionError, "closed"):
        world.register(array)
    reference = weakref.ref(array)
    del array, handle
    assert reference() is None


@job(2, ["soft-roce"])
def test_pytorch_cannot_free_what_is_registered(world):
    expected = [0, 0, 2, 5, 0]
    if world.rank == 1:
        for start in expected:
            assert np.array_equal(world.recv(0, "x").numpy(), numbers(start))
            world.barrier()
        return
    import torch

    def send_during(source, change):
        pending = world.start_send(1, "x", source, copy=False)
        change()
        litter = [torch.full((COUNT,), -1.0) for _ in range(4)]
        pending.wait()
        world.barrier()
        return litter

    tensor = torch.nn.Parameter(torch.arange(COUNT, dtype=torch.float32))
    address = tensor.data_ptr()
    handle = world.register(tensor)
    world.register(tensor[8:]).close()
    assert tensor.data_ptr() == address and tensor.untyped_storage().new().nbytes() == 0
    with raises(RuntimeError, "not resizable"):
        tensor.untyped_storage().resize_(0)
    send_during(tensor.detach().view(-1), lambda: None)
    send_during(handle, lambda: (handle.close(), tensor.share_memory_()))

    # The storage is now in shared memory, and stays so.
    with world.register(tensor) as handle:
        tensor.data += 2
        assert tensor.is_shared()
        with raises(tensorlane.FailedPreconditionError, "sharing strategy"):
            tensor.untyped_storage()._share_filename_cpu_()
        send_during(handle, lambda: None)
        assert world.counters()["arena.peak"] < BYTES // 4
        # The handle follows a tensor that is given other memory.
        with torch.no_grad():
            tensor.set_(torch.from_numpy(numbers(5)))
        send_during(handle, lambda: None)

    tensor = torch.arange(COUNT, dtype=torch.float32)
    with world.register(tensor.numpy()) as handle:
        send_during(handle, tensor.share_memory_)

    # A resize that is refused has changed the shape nonetheless.
    with world.register(tensor) as handle:
        with raises(RuntimeError, "not resizable"):
            tensor.resize_(2 * COUNT)
        with raises(TypeError, "storage"):
            world.send(1, "x", handle)


LEAVING = """
import sys, time, tensorlane
world = tensorlane.join()
if world.rank == 0:
    handle = world.register(bytearray(b"x") * (1 << 20))
    world.publish("set", {"x": handle}, 1, copy=False)
    pending = world.start_send(1, "x", handle, copy=False)
else:
    while len(world.alive()) > 1:
        time.sleep(0.01)
    # The sender's interpreter has gone by now.
    time.sleep(1)
    print(bytes(world.recv(0, "x")) == b"x" * (1 << 20))
"""


def test_an_array_is_served_after_its_interpreter_has_gone():
    assert "True" in launch(2, "-c", LEAVING, TENSORLANE_TRANSPORT="tcp")


def test_a_failing_program_leaves_with_its_registrations():
    program = "import tensorlane; handle = tensorlane.join().register(bytes(9000)); exit(3)"
    assert run(sys.executable, "-c", program, status=3) == ""
