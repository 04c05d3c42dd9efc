"""What each way of ending does for the arrays that a program has sent."""

import os
import socket
import subprocess
import sys

import pytest
from harness import PATIENCE, launch, run

PROGRAM = """
import multiprocessing, os, signal, sys, time, tensorlane
ending, fate = sys.argv[1:]

def send():
    tensorlane.join().send(1, "x", bytes(1 << 20))

def send_and_fail():
    send()
    sys.exit(3)

def in_child(method, target):
    child = multiprocessing.get_context(method).Process(target=target)
    child.start()
    child.join()
    sys.exit(child.exitcode)

def receive():
    world = tensorlane.join()
    try:
        world.recv(0, "other")
    except tensorlane.UnavailableError:
        time.sleep({"late": 0.8, "never": 0, "asleep": 1000}[fate])
    if fate == "late":
        assert world.recv(0, "x").nbytes == 1 << 20

if __name__ == "__main__":
    receive() if os.environ["TENSORLANE_RANK"] == "1" else exec(ending)
"""
GOOD = [
    "send()",
    "send(); sys.exit()",
    "with tensorlane.join(): send(); sys.exit(0)",
    "import contextlib\nwith contextlib.suppress(KeyError), tensorlane.join(): send(); {}[0]",
    "in_child('fork', send)",
    "in_child('forkserver', send)",
    "in_child('spawn', send)",
]
BAD = [
    ("send(); 1 / 0", 1),
    ("send_and_fail()", 3),
    ("with tensorlane.join(): send_and_fail()", 3),
    ("in_child('fork', send_and_fail)", 3),
]


def sender_of(folder, ending, fate):
    """Gives rank 0's status and what it wrote to standard error."""
    (folder / "program.py").write_text(PROGRAM)
    with socket.socket() as port:
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        env = os.environ | {
            "TENSORLANE_SIZE": "2",
            "TENSORLANE_ADDR": f"127.0.0.1:{port.getsockname()[1]}",
            "TENSORLANE_SECRET": "a test's secret",
            "TENSORLANE_PEER_TIMEOUT": "1h",
        }
        command = [sys.executable, folder / "program.py", ending, fate]
        with subprocess.Popen(command, env=env | {"TENSORLANE_RANK": "1"}) as receiver:
            try:
                sender = subprocess.run(
                    command,
                    env=env | {"TENSORLANE_RANK": "0"},
                    stderr=subprocess.PIPE,
                    text=True,
                    timeout=PATIENCE,
                    check=False,
                )
                assert fate == "asleep" or receiver.wait(PATIENCE) == 0
            finally:
                receiver.kill()
    return sender.returncode, sender.stderr


@pytest.mark.parametrize("ending", GOOD)
def test_a_program_that_ends_well_delivers_or_says_that_it_did_not(tmp_path, ending):
    assert sender_of(tmp_path, ending, "late") == (0, "")
    status, said = sender_of(tmp_path, ending, "never")
    assert status == 1 and "not delivered: 'x' to rank 1" in said, said


@pytest.mark.parametrize(("ending", "status"), BAD)
def test_a_failing_program_waits_for_nobody(tmp_path, ending, status):
    assert sender_of(tmp_path, ending, "asleep")[0] == status


@pytest.mark.parametrize("ending", ["pass", "world.close(); time.sleep(0.1)"])
def test_a_thread_that_was_waiting_prints_nothing_at_exit(ending):
    program = f"""
import threading, time, tensorlane
world = tensorlane.join()
for wait in (
    lambda: world.recv(1 - world.rank, "never"),
    lambda: world.start_recv(world.rank, "never", world.empty(9999)).wait(),
    lambda: world.group(str(world.rank)).barrier(),
):
    threading.Thread(target=wait, daemon=True).start()
time.sleep(0.2)
world.barrier()
time.sleep(0.1 * world.rank)
{ending}
"""
    assert launch(2, "-c", program) == ""


def test_a_child_that_waits_for_its_receiver_still_answers_signals(tmp_path):
    alarm = "signal.signal(signal.SIGALRM, signal.default_int_handler), signal.alarm(2)"
    ending = f"in_child('fork', lambda: (send(), {alarm}))"
    status, said = sender_of(tmp_path, ending, "asleep")
    assert status == 1 and "interrupted" in said, said


CALLBACKS = """
import sys, threading, time, tensorlane
world = tensorlane.join()
began = threading.Event()

def slow(pending):
    began.set()
    for _ in range(int(sys.argv[1])):
        time.sleep(0.001)
    print("returned", int(pending.wait()))

for number in range(2):
    world.start_recv(0, "x").on_completion(slow)
    world.send(0, "x", number)
began.wait()
"""


def test_an_exit_waits_for_callbacks_that_are_running_or_due():
    assert run(sys.executable, "-c", CALLBACKS, 700) == "returned 0\nreturned 1\n"


def test_a_callback_that_never_returns_fails_the_exit():
    said = run(sys.executable, "-c", CALLBACKS, 10**9, status=1, TENSORLANE_PEER_TIMEOUT="1s")
    assert "waiting at exit for a callback" in said
