"""The backend of torch.distributed, and the examples."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
from harness import ROOT, launch, run

RANKS = Path(__file__).with_name("torch_ranks.py")


def torchrun(size, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    return run(*launcher, "--nproc-per-node", size, *arguments)


def test_every_call_under_torchrun():
    assert torchrun(3, RANKS, "last").count("finished") == 3


def test_every_call_under_mpirun():
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    said = run(*mpirun, sys.executable, RANKS, "first", TENSORLANE_TRANSPORT="tcp")
    assert said.count("finished") == 2


def test_distributed_data_parallel_matches_gloo():
    def losses(backend):
        said = torchrun(2, ROOT / "examples/ddp.py", "--backend", backend)
        return json.loads(re.search(r"^\[\d.*", said, re.MULTILINE)[0])

    ours = losses("tensorlane")
    theirs = losses("gloo")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    assert ours[-1] < ours[0] / 2


def test_weight_sync_of_a_real_checkpoint():
    said = launch(3, ROOT / "examples/weight_sync.py", os.environ["CHECKPOINT"])
    assert said.count("byte for byte") == 2 and "its shard" in said, said


def test_a_sender_that_finishes_waits_for_a_late_receiver_and_only_users_get_the_backend():
    program = """
import sys, time, torch, torch.distributed as dist
assert "tensorlane" not in sys.modules and "tensorlane" not in dist.Backend.backend_list
import tensorlane
dist.init_process_group("tensorlane")
x = torch.full([1 << 18], dist.get_rank() + 5)
dist.barrier()
if dist.get_rank() == 0:
    dist.send(x, 1)
else:
    time.sleep(4)
    dist.recv(x, 0)
    print(int(x.max()))
dist.destroy_process_group()
"""
    assert "[1] 5\n" in launch(2, "-c", program, TENSORLANE_PEER_TIMEOUT="3s")


def test_a_send_that_follows_a_collective_is_made_at_exit_or_fails_it():
    program = """
import sys, time, tensorlane, torch, torch.distributed as dist
dist.init_process_group("tensorlane")
x = torch.ones(2)
if dist.get_rank() == 0:
    dist.all_reduce(x, async_op=True), dist.isend(x, 1)
elif sys.argv[1] == "comes":
    time.sleep(0.2)
    dist.all_reduce(torch.ones(2)), dist.recv(x, 0)
    print(int(x[0]))
else:
    time.sleep(1000)
"""
    assert "[1] 2\n" in launch(2, "-c", program, "comes")
    assert "a send was not made" in launch(2, "-c", program, "never comes", status=1)
