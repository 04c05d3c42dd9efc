"""Receives from any rank, probes, prefixes, and waiting for several calls."""

import array
import os
import signal
import threading

import numpy as np
from harness import PATIENCE, eventually, job, raises

import tensorlane


@job(4)
def test_recv_any_takes_turns_and_keeps_each_senders_order(world):
    if world.rank > 0:
        for count in range(8):
            world.send(0, "x", np.full(3000, 10 * world.rank + count))
        world.send(0, "done", True)
        world.close()
        return
    for sender in 1, 2, 3:
        assert world.recv(sender, "done")
    forms = [
        lambda: world.recv_any("x"),
        lambda: world.recv_any("x", np.zeros(3000, int), sources=range(1, 4)),
        lambda: world.start_recv_any("x", np.zeros((3000, 2), int)[:, 0]).wait(),
        lambda: world.recv_any("x", np.zeros(9000, int), prefix=True),
    ]
    for count in range(8):
        senders = []
        for _ in range(3):
            found = world.probe_any("x")
            source, got = forms[count % 4]()
            assert found == (source, "int64", (3000,)) and found.source == source
            assert np.array_equal(got, np.full(3000, 10 * source + count))
            senders.append(source)
        assert sorted(senders) == [1, 2, 3]
    with raises(tensorlane.UnavailableError, "no sender is left"):
        world.recv_any("x")


@job(3, ("shm",), flags=["--keep-going"], status=137)
def test_a_dead_rank_fails_only_those_who_ask(world):
    if world.rank == 2:
        world.recv(0, "die")
        os.kill(os.getpid(), signal.SIGKILL)
    if world.rank == 1:
        world.send(0, "x", world.recv(0, "go"))
        return
    patient = world.start_recv_any("x")
    others = [world.start_recv(1, "never"), None, world.start_recv(2, "never")]
    world.send(2, "die", 0)
    with raises(tensorlane.UnavailableError, "rank 2") as lost:
        world.recv_any("y", fail_on_loss=True)
    assert lost.value.rank == 2 and not patient.is_ready()
    with raises(tensorlane.UnavailableError, "rank 2") as lost:
        tensorlane.wait_all(others)
    assert lost.value.__notes__ == ["in pendings[2]"] and tensorlane.wait_any(others) == 2
    with raises(tensorlane.UnavailableError, "rank 2"):
        world.probe(2, "x")
    world.send(1, "go", 2.5)
    assert patient.wait() == (1, 2.5)


@job(2)
def test_probe_gives_what_a_receive_needs(world):
    if world.rank == 1:
        world.recv(0, "go")
        world.send(0, "x", np.ones((700, 3), "f"))
        return
    assert world.probe(1, "x") is None and world.probe_any("x") is None
    with raises(TimeoutError, "'x' from rank 1"):
        world.probe(1, "x", block=True, timeout=0.01)
    world.send(1, "go", 0)
    dtype, shape = found = world.probe(1, "x", block=True)
    assert (found.dtype, found.shape) == ("float32", (700, 3)) == world.probe(1, "x")
    assert world.recv(1, "x", np.empty(shape, dtype)).all()


@job(2, ("shm", "tcp", "soft-roce"))
def test_a_prefix_fills_the_start_of_any_array(world):
    import torch

    other = 1 - world.rank
    for rows in 0, 2, 40_000:
        sent = np.arange(1, rows * 3 + 1, dtype="d").reshape(rows, 3)
        room = rows * 3 + 5
        registered = world.register(np.zeros(room))
        for out in [
            np.zeros(room),
            np.zeros((room, 2))[:, 1],
            np.zeros((2, room)),
            np.zeros((2, room)).view(np.matrix),
            memoryview(np.zeros((room, 4))[:, :2]),
            torch.zeros(room, dtype=torch.float64),
            world.zeros(room, "float64"),
            array.array("d", [0] * room),
            registered,
        ]:
            world.send(other, "x", sent)
            world.send(other, "x", 2 * sent)
            assert np.array_equal(
                np.asarray(world.recv(other, "x", out, prefix=True)).ravel(), sent.ravel()
            )
            got = world.start_recv(other, "x", out, prefix=True).wait()
            whole = np.asarray(getattr(out, "array", out)).ravel()
            assert rows == 0 or np.array_equal(got, 2 * sent)
            assert (
                np.array_equal(whole[: sent.size], 2 * sent.ravel())
                and not whole[sent.size :].any()
            )
    world.send(other, "x", b"hello")
    with raises(ValueError, "more than the destination"):
        world.recv(other, "x", bytearray(4), prefix=True)
    with raises(ValueError, "the destination is uint8[64]"):
        world.recv(other, "x", bytearray(64))
    assert world.recv(other, "x", bytearray(64), prefix=True) == b"hello"


@job(2)
def test_wait_any_and_wait_all(world):
    second = world.duplicate()
    group = world.group()
    if world.rank == 1:
        for sender, name in (world, "b"), (second, "c"), (world, "a"):
            world.recv(0, "go")
            sender.send(0, name, ord(name))
        group.all_reduce(1)
        return
    pendings = [world.start_recv(1, "a"), world.start_recv_any("b"), second.start_recv(1, "c")]
    pendings.append(group.start_all_reduce(1))
    with raises(TimeoutError, "any of 4 pending calls"):
        tensorlane.wait_any(pendings, timeout=0.01)
    left = list(pendings)
    for index in 1, 2:
        world.send(1, "go", 0)
        assert tensorlane.wait_any(iter(left)) == index and left[index].is_ready()
        left[index] = None
    with raises(TimeoutError, "2 of 4 pending calls"):
        tensorlane.wait_all(pendings, 0)
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with raises(KeyboardInterrupt, ""):
        tensorlane.wait_any(left, PATIENCE)
    world.send(1, "go", 0)
    assert tensorlane.wait_all([*pendings, None]) == [97, (1, 98), 99, 2, None]


@job(1, ("shm",))
def test_errors_name_the_wrong_argument(world):
    x = np.zeros(1)
    for call, error, words in [
        (lambda: world.recv(-1, "x"), ValueError, "is -1; to receive from any rank, call recv_any"),
        (lambda: world.recv(None, "x"), ValueError, "call recv_any"),
        (lambda: world.start_recv(-2, "x"), ValueError, "call start_recv_any"),
        (lambda: world.probe(-1, "x"), ValueError, "call probe_any"),
        (lambda: world.recv(1, "x"), ValueError, "source must be from 0 to 0, but is 1"),
        (lambda: world.send(-1, "x", x), ValueError, "to must be from 0 to 0, but is -1"),
        (lambda: world.recv_any("x", sources=[0, 3]), ValueError, "each of sources"),
        (lambda: world.recv_any("x", sources=[]), ValueError, "sources is empty"),
        (lambda: world.recv(0, "x", prefix=True), ValueError, "needs an out"),
        (lambda: world.probe(0, "x", timeout=1), ValueError, "block=True"),
        (lambda: world.open(0, "w", at_least=-1), ValueError, "at_least must be"),
        (lambda: world.publish("w", {}, -1), ValueError, "version must be"),
        (lambda: world.empty([2, -1]), ValueError, "each of shape"),
        (lambda: tensorlane.Part.slice(0, -1, 2), ValueError, "start must be"),
        (lambda: world.group("g").broadcast(x, -1), ValueError, "root must be"),
        (lambda: tensorlane.wait_any([None]), ValueError, "pendings has no Pending"),
        (lambda: tensorlane.wait_all([None, x]), TypeError, "pendings[1] must be a Pending"),
        (lambda: world.start_recv(0, "x").on_completion(3), TypeError, "callback must be"),
        (lambda: tensorlane.join(comm=3), TypeError, "comm must be an mpi4py communicator"),
        (lambda: tensorlane.join(rank=0, size=1), ValueError, "one of all_gather and broadcast"),
    ]:
        with raises(error, words):
            call()


@job(2)
def test_callbacks_need_no_call_of_the_programs(world):
    other = 1 - world.rank
    results = []
    out = np.zeros((5000, 2))[:, 0]
    world.start_recv(other, "x", out).on_completion(lambda _: results.append(out.sum()))
    held = world.start_recv_any("x")
    held.on_completion(lambda _: 1 / 0)
    held.on_completion(lambda it: world.send(other, "echo", it.wait()[1]))
    world.send(other, "x", np.ones(5000))
    world.send(other, "x", 7)
    assert held.wait() == (other, 7) and world.recv(other, "echo") == 7
    held.on_completion(lambda it: results.append(it is held))
    world.group().start_all_reduce(1).on_completion(lambda it: results.append(it.wait()))
    eventually(lambda: len(results) == 3)
    assert sorted(results) == [True, 2, 5000] and world.probe(world.rank, "x") is None
    world.barrier()
