"""How ranks reach each other, and where they run."""

import os
import signal
import socket
import threading
from pathlib import Path

from harness import eventually, job, raises

import tensorlane


@job(2, ("shm", "tcp", "soft-roce"))
def test_a_route_names_its_transport(world):
    route = world.route(1 - world.rank)
    assert isinstance(route, tensorlane.Route)
    assert route.transport == os.environ["TENSORLANE_TRANSPORT"] and route.reason
    assert route == world.route(peer=1 - world.rank, timeout=60)
    assert repr(route).startswith(f"<tensorlane.Route: transport={route.transport!r}, reason=")
    world.barrier()


@job(2, ["shm"])
def test_a_locality_is_what_its_rank_was_bound_to(world):
    ours = world.locality(world.rank)
    assert isinstance(ours, tensorlane.Locality)
    assert ours.host == socket.gethostname() and ours.cpus == sorted(os.sched_getaffinity(0))
    assert f"numa={ours.numa}, cpus={ours.cpus}, nics={ours.nics}, gpu={ours.gpu!r}" in repr(ours)
    world.send(1 - world.rank, "locality", repr(ours).encode())
    theirs = world.locality(1 - world.rank)
    assert repr(theirs).encode() == bytes(world.recv(1 - world.rank, "locality"))
    assert theirs.host_id == ours.host_id and (theirs == ours) == (repr(theirs) == repr(ours))
    world.barrier()


@job(2, ["shm"])
def test_a_wrong_argument_is_named(world):
    for call, name in [(world.route, "peer"), (world.locality, "rank")]:
        for number in [-1, 2, 1 << 40]:
            with raises(tensorlane.InvalidArgumentError, f"{name} must be from 0 to 1"):
                call(number)
        with raises(TypeError, "") as caught:
            call("1")
        assert name in str([caught.value, getattr(caught.value, "__notes__", None)])
        with raises(tensorlane.InvalidArgumentError, "timeout"):
            call(1 - world.rank, timeout=-1)
    with raises(tensorlane.InvalidArgumentError, "no transport to itself"):
        world.route(world.rank)
    world.barrier()


def is_stopped(process):
    threads = Path(f"/proc/{process}/task").iterdir()
    return all((it / "stat").read_text().rpartition(") ")[2][0] == "T" for it in threads)


@job(3, ["shm"])
def test_waits_for_a_stopped_rank_end_at_a_timeout_or_an_interrupt(world):
    # Rank 0 passes the number on, so that ranks 1 and 2 have not met.
    if world.rank == 2:
        world.send(0, "process", str(os.getpid()).encode())
    elif world.rank == 0:
        world.send(1, "process", world.recv(2, "process"))
    else:
        process = int(bytes(world.recv(0, "process")))
        os.kill(process, signal.SIGSTOP)
        eventually(lambda: is_stopped(process))
        for call in [world.route, world.locality]:
            with raises(tensorlane.DeadlineExceededError, "timed out"):
                call(2, timeout=0.05)
            # The timer's thread needs the GIL.
            with raises(KeyboardInterrupt, ""):
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                call(2)
        os.kill(process, signal.SIGCONT)
        assert world.route(2).transport == "shm" and world.locality(2).cpus
    world.barrier()
