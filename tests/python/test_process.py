"""Threads, signals, forks, deaths and exits; and the package as it is installed."""

import concurrent.futures
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
from harness import COMMAND, ROOT, job, launch, raises, run

import tensorlane


@job(2)
def test_a_duplicate_shares_no_names_and_outlives_its_original(world):
    other = 1 - world.rank
    second = world.duplicate()
    x = second.zeros(9999).numpy()
    x += 1
    world.send(other, "x", x, copy=False)
    second.send(other, "x", x + 1)
    assert (second.recv(other, "x").numpy() == 2).all()
    assert (world.recv(other, "x", x) == 1).all()
    world.close()
    second.group().all_reduce(x)
    assert (x == 2).all()


@job(2)
def test_waits_release_the_gil_and_answer_ctrl_c(world):
    server = tensorlane.Server(world)
    if world.rank == 0:
        with concurrent.futures.ThreadPoolExecutor() as threads:
            waiting = threads.submit(world.recv, 1, "last")
            pending = world.start_recv(1, "later")
            for call in [
                lambda: world.recv(1, "later"),
                lambda: world.recv(1, "later", world.empty(9999)),
                lambda: world.send(1, "lent", world.empty(9999), copy=False),
                lambda: world.open(1, "w", at_least=0),
                lambda: world.group("g").barrier(),
                pending.wait,
                world.barrier,
                server.join,
            ]:
                # The timer's thread needs the GIL.
                with raises(KeyboardInterrupt, ""):
                    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                    call()
            # A handler that raises nothing leaves the wait going on, and may make calls of its own.
            signal.signal(signal.SIGALRM, lambda *_: world.send(1, "go", b""))
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            assert bytes(pending.wait()) == b"1" and bytes(waiting.result()) == b"2"
        server.stop()
    else:
        world.recv(0, "go")
        world.recv(0, "lent")
        world.send(0, "later", b"1")
        world.send(0, "last", b"2")
    server.join()


@job(2, flags=["--keep-going"], status=128 + signal.SIGKILL)
def test_a_death_is_an_exception_that_names_the_rank(world):
    world.barrier()
    if world.rank == 1:
        world.recv(0, "go")
        os.kill(os.getpid(), signal.SIGKILL)
    world.send(1, "go", b"")
    with raises(tensorlane.UnavailableError, "rank 1") as caught:
        world.recv(1, "x")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, ConnectionError) and (copy.rank, str(copy)) == (1, str(caught.value))
    assert world.alive() == [0]


@job(2)
def test_a_forked_child_does_no_harm(world):
    other = 1 - world.rank
    x = world.zeros(1 << 18).numpy()
    x[:] = world.rank
    world.publish("w", {"x": x}, 0)
    kept = [world.start_recv(other, "x", world.empty(x.shape)), world.open(other, "w", at_least=0)]
    kept += [world.group(), tensorlane.Server(world)]
    if (child := os.fork()) == 0:
        assert (x == world.rank).all()
        x[:] = 9
        for call in (tensorlane.join, world.barrier, kept[0].wait, kept[1].fetch_all):
            with raises(tensorlane.FailedPreconditionError, "forked child"):
                call()
        kept.clear()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(np.sum, [x, x]) == [x.sum()] * 2
    world.send(other, "x", x, copy=False)
    assert (kept[0].wait().numpy() == other).all() and (kept[1].fetch("x").numpy() == other).all()
    world.barrier()


def test_the_job_is_closed_at_exit():
    opening = "import tensorlane, time; w = tensorlane.join(); assert w is tensorlane.join()\n"
    sends = "if w.rank == 0: w.send(1, 'x', bytes(1 << 20))\n"
    late = "else: time.sleep(0.5); print(w.recv(0, 'x').nbytes)"
    assert launch(2, "-c", opening + sends + late, TENSORLANE_TRANSPORT="tcp") == "[1] 1048576\n"
    assert "not delivered" in launch(2, "-c", opening + sends + "w.barrier()", status=1)
    fails = "if w.rank == 0: 1 / 0\ntime.sleep(1000)"
    said = launch(2, "-c", opening + sends + fails, status=1, TENSORLANE_PEER_TIMEOUT="1h")
    assert "ZeroDivisionError" in said


def test_the_wheel_needs_nothing_else(tmp_path):
    (wheel,) = Path(os.environ["WHEELS"]).glob("tensorlane-*-cp311-abi3-manylinux_*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    python = tmp_path / "bin/python"
    command = tmp_path / "bin/tensorlane"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    maps = run(python, "-c", "import tensorlane; print(open('/proc/self/maps').read())")
    hwloc = {line.split()[-1] for line in maps.splitlines() if "hwloc" in line}
    assert len(hwloc) == 1 and hwloc.pop().startswith(str(tmp_path))
    assert list(tmp_path.glob("lib/*/site-packages/tensorlane-*/licenses/**/*hwloc*"))
    digits = ROOT / "examples/digits"
    flags = ["--feed", f"pixels={digits / 'pixels.npy'}", "--fetch", "digit", "--json"]
    assert "[7,6,3,2,8,9,4,5,1,0]" in run(command, "run", digits / "model.pb", *flags)
    assert "NUMA" in run(command, "topo")
    run(command, "launch", status=2)
    on_device = [command, "soft-roce", "--address", "127.0.0.1", "--"]
    assert "verified, by verbs" in run(*on_device, command, "doctor", "--transport", "verbs")
    assert "usage: guest.sh" in run(tmp_path / "bin/tensorlane-guest", status=125)


def test_the_stubs_match_the_module():
    run(sys.executable, "-m", "mypy.stubtest", "tensorlane._native")
    assert run(COMMAND, "--version").split() == ["tensorlane", tensorlane.__version__]


@job(2, ["shm"])
def test_a_signal_handler_may_close_a_world_that_is_closing(world):
    if world.rank == 0:
        world.send(1, "never received", bytes(1 << 20))
        signal.signal(signal.SIGALRM, lambda *_: world.close())
        with raises(tensorlane.Error, "not delivered"):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            world.close()
    else:
        with raises(tensorlane.UnavailableError, "has left"):
            world.recv(0, "never sent")
        time.sleep(1)


def test_each_kind_of_error_has_an_exported_class_of_its_own():
    classes = {type(tensorlane._errors.of(code, "", None)) for code in [1, *range(3, 16)]}
    assert len(classes) == 14 and tensorlane.Error not in classes
    for it in classes:
        assert it.__name__ in tensorlane.__all__ and getattr(tensorlane, it.__name__) is it
