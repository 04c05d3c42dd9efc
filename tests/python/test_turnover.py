"""Processes that attach or restart, and the examples of that."""

import contextlib
import os
import re
import subprocess
import sys

import numpy as np
from harness import COMMAND, ROOT, eventually, job, launch, raises

import tensorlane


@job(2)
def test_a_process_with_a_job_of_its_own_attaches_to_another(world):
    if world.rank == 1:
        return
    program = """
import sys, tensorlane
own = tensorlane.join()
# In turn, since those that attach at once may arrive in another order than that of their ranks.
for turn in range(own.size):
    if turn == own.rank:
        other = tensorlane.attach(sys.argv[1])
    own.barrier()
with other:
    assert (own.size, other.size) == (3, 2) and other.rank >= 2
    own.barrier()
    other.send(0, "sum", other.open(0, "w").fetch("x").item() + own.rank, copy=False)
    other.recv(0, "bye")
"""
    world.publish("w", {"x": 10}, 1)
    ticket = world.invite(expires_in=600)
    command = [COMMAND, "launch", "-n", "3", "--", sys.executable, "-c", program, ticket]
    with subprocess.Popen(command) as others:
        guests = [world.next_arrival() for _ in range(3)]
        assert guests == world.attached() == [2, 3, 4]
        assert sorted(world.recv_any("sum")[1].item() for _ in guests) == [10, 11, 12]
        for guest in guests:
            world.send(guest, "bye", np.zeros(1))
    assert others.returncode == 0 and sorted(world.next_departure() for _ in guests) == guests
    with raises(TimeoutError, "waiting for a process to attach"):
        world.next_arrival(timeout=0.01)
    world.revoke(ticket)
    with raises(tensorlane.PermissionDeniedError, "revoked"):
        tensorlane.attach(ticket)
    with raises(ValueError, "not both"):
        world.invite(address="127.0.0.1", interface="lo")


def test_training_takes_a_replacement_and_ends_as_if_it_had_lost_nothing():
    example = ROOT / "examples/replacing_a_rank.py"
    said = launch(3, example, flags=["--restart", "1"])
    digests = re.findall(r"weights (\w+) after 200 steps, error \de-0[3-9]", said)
    assert "starting it again" in said and len(digests) == 3 and len(set(digests)) == 1, said
    unharmed = (
        f"import os, runpy; os.kill = max; runpy.run_path({str(example)!r}, None, '__main__')"
    )
    assert launch(3, "-c", unharmed).count(digests[0]) == 3


def test_pytorchs_groups_are_made_again_with_a_replacement():
    program = """
import os, torch, torch.distributed as dist, tensorlane
world = tensorlane.join()
while True:
    dist.init_process_group("tensorlane")
    try:
        for group in [None, dist.new_group([0, 1])]:
            dist.all_reduce(x := torch.ones(1), group=group)
        if (world.rank, world.restarts) == (1, 0):
            os._exit(1)
        dist.all_reduce(x)
        break
    except tensorlane.UnavailableError:
        world.accept(1)
    finally:
        dist.destroy_process_group()
print("the sum is", x.item())
"""
    assert launch(2, "-c", program, flags=["--restart", "1"]).count("the sum is 4.0") == 2


def test_accept_fails_for_a_rank_that_the_launcher_will_not_start_again():
    program = """
import tensorlane
with tensorlane.join() as world:
    try:
        while world.rank == 0:
            world.accept(1)
    except tensorlane.UnavailableError as error:
        print(error)
"""
    assert "will not start it again" in launch(2, "-c", program, flags=["--restart", "1"])


@contextlib.contextmanager
def running(*command):
    """Gives its lines, and kills it at the end."""
    words = [str(it) for it in command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout
        finally:
            process.kill()


def test_readers_of_an_fsdp_trainer_start_later_are_killed_and_come_back(tmp_path):
    ticket = tmp_path / "ticket"
    folder = ROOT / "examples/resharding"
    two_ranks = [COMMAND, "launch", "-n", 2, "--"]
    trainer = [
        sys.executable,
        folder / "trainer.py",
        ticket,
        "--checkpoint",
        os.environ["CHECKPOINT"],
    ]
    reader = [sys.executable, folder / "reader.py", ticket]
    with running(*two_ranks, *trainer, "--steps", 10_000) as training:
        assert "step 1:" in next(training)
        last = 0
        for _ in range(2):
            with (
                running(*reader) as whole,
                running(*two_ranks, *reader, "--tensor-parallel") as split,
            ):
                lines = [next(whole), next(split), next(split)]
            versions = [int(re.search(r"version (\d+) .* byte for byte", it)[1]) for it in lines]
            assert min(versions) > last
            last = max(versions)
            assert any(f"step {last + 1}:" in line for line in training)
        eventually(lambda: "readers []" in next(training))
