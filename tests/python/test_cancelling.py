"""A receive that is given up consumes nothing, whenever that is."""

import itertools
import os
import signal
import threading

import numpy as np
from harness import eventually, job, raises

import tensorlane

SIZE = 1 << 20
TRANSPORTS = ("shm", "tcp", "soft-roce")


def destinations(world, size=SIZE):
    return [
        None,
        np.empty(size, "uint8"),
        np.empty(2 * size, "uint8")[::2],
        world.empty(size, "uint8").numpy(),
    ]


def send_numbers(world, count, size=SIZE):
    for number in range(count):
        world.send(1, "x", np.full(size, number, "uint8"))


def assert_number(got, number):
    assert (np.asarray(got) == number).all()


@job(2, TRANSPORTS, TENSORLANE_MAX_READ="512")
def test_polling_with_timeouts_gets_each_array_once(world):
    if world.rank == 0:
        send_numbers(world, 8)
    else:
        outs = itertools.cycle(destinations(world))
        spare = None
        for number in range(8):
            for out in outs:
                try:
                    assert_number(world.recv(0, "x", out, timeout=0), number)
                    break
                except TimeoutError:
                    # Nothing may land there now, and nothing may be taken from there.
                    assert spare is None or spare is out or (spare == 99).all()
                    if (spare := out) is not None:
                        spare[:] = 99
            spare = None


@job(2, TRANSPORTS)
def test_a_dropped_receive_gives_back_its_own_copy(world):
    if world.rank == 0:
        send_numbers(world, 4)
        return
    outs = destinations(world)
    receives = [world.start_recv(0, "x", out) for out in outs]
    eventually(lambda: all(it.is_ready() for it in receives))
    receives.clear()
    for out in outs[1:]:
        out[:] = 99
    for number, out in enumerate(reversed(outs)):
        assert_number(world.recv(0, "x", out), number)


@job(2)
def test_a_signal_that_comes_as_a_receive_ends_consumes_nothing(world):
    """The signal comes before the array is sent, and so before the call returns."""
    rounds = list(itertools.product([8, SIZE], range(4), [False, True]))
    if world.rank == 0:
        pid = int(bytes(world.recv(1, "pid")))
        for number, (size, _, _) in enumerate(rounds):
            world.recv(1, "waiting")
            os.kill(pid, signal.SIGINT)
            world.send(1, "x", np.full(size, number, "uint8"))
        return
    world.send(0, "pid", b"%d" % os.getpid())
    for number, (size, way, is_started) in enumerate(rounds):
        out = destinations(world, size)[way]
        with raises(KeyboardInterrupt, ""):
            threading.Timer(0.01, world.send, (0, "waiting", b"")).start()
            world.start_recv(0, "x", out).wait() if is_started else world.recv(0, "x", out)
        if out is not None:
            out[:] = 99
        assert_number(world.recv(0, "x", timeout=20), number)


@job(2)
def test_overlapping_transfers_never_share_a_writable_range(world):
    x = world.zeros(2 * SIZE, "uint8").numpy()
    if world.rank == 0:
        world.barrier()
        send_numbers(world, 2)
        assert_number(world.recv(1, "lent"), 7)
        return
    x[:] = 7
    lent = world.start_send(0, "lent", x[:SIZE], copy=False)
    first = world.start_recv(0, "x", x[:SIZE])
    second = world.start_recv(0, "x", x[SIZE // 2 : -SIZE // 2])
    world.barrier()
    lent.wait()
    assert_number(first.wait(), 0)
    assert_number(second.wait(), 1)


@job(2, TENSORLANE_ARENA_LIMIT="8MiB")
def test_a_sender_at_the_limit_waits_for_its_receiver(world):
    x = np.ones(SIZE, "uint8")
    if world.rank == 0:
        for _ in range(8):
            world.send(1, "x", x)
        with raises(tensorlane.ResourceExhaustedError, "TENSORLANE_ARENA_LIMIT"):
            world.send(1, "x", x, timeout=0.05)
    world.barrier()
    for _ in range(40 if world.rank == 0 else 48):
        world.send(1, "x", x) if world.rank == 0 else assert_number(world.recv(0, "x", x), 1)


@job(2, TRANSPORTS, TENSORLANE_ARENA_LIMIT="8MiB")
def test_an_array_that_was_given_back_leaves_room_for_its_own_retry(world):
    out = np.empty(6 * SIZE, "uint8")
    if world.rank == 0:
        world.send(1, "x", np.full_like(out, 5))
        return
    eventually(world.start_recv(0, "x", out).is_ready)
    assert_number(world.start_recv(0, "x", out).wait(), 5)
