"""The backend of torch.distributed. These run on each release of PyTorch that is tested."""

import json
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


def test_programs_give_what_they_give_on_gloo():
    assert torchrun(3, RANKS.with_name("torch_beside_gloo.py")).count("finished") == 3


def test_it_is_found_with_no_import_and_mixes_with_other_backends():
    program = """
import sys, torch, torch.distributed as dist
assert "tensorlane" not in sys.modules and "tensorlane" not in dist.Backend.backend_list
dist.init_process_group("cpu:tensorlane,cuda:gloo")
def names(group):
    return [group._get_backend(torch.device(it)).name() for it in ("cpu", "cuda")]
is_native = torch.__version__ >= (2, 14)
# PyTorch 2.13 would drop a Gloo that comes before us, while its peers may still be connecting.
other = "cpu:gloo,cuda:tensorlane" if is_native else "cpu:gloo"
groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend=other)]
if is_native:
    assert [*map(names, groups)] == [["tensorlane", "gloo"]] * 2 + [["gloo", "tensorlane"]]
    assert isinstance(groups[0]._get_backend(torch.device("cpu")), torch._C._distributed_c10d.Backend)
x = torch.ones(1)
for group in groups:
    dist.all_reduce(x, group=group)
print(int(x))
dist.destroy_process_group()
"""
    assert launch(2, "-c", program, GLOO_SOCKET_IFNAME="lo").count("] 8\n") == 2


def test_subgroups_of_a_gloo_job_come_and_go_under_pytorchs_debugging_wrapper():
    program = """
import gc, tensorlane, torch, torch.distributed as dist
dist.init_process_group("gloo")
for round in range(4):
    ranks = [round % 3, (round + 1) % 3]
    group = dist.new_group(ranks, backend="tensorlane")
    gc.collect()
    if dist.get_rank() in ranks:
        dist.all_reduce(x := torch.tensor(dist.get_rank()), group=group, async_op=True).wait()
        assert x == sum(ranks)
        dist.destroy_process_group(group)
        assert all(it.closed for it in tensorlane._exit._worlds[1:])
print("finished")
"""
    assert launch(3, "-c", program, TORCH_DISTRIBUTED_DEBUG="DETAIL").count("finished") == 3


def test_a_rank_that_dies_fails_ddp_and_futures_on_the_other():
    program = """
import os, tensorlane, torch, torch.distributed as dist
dist.init_process_group("tensorlane")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
future = dist.irecv(torch.zeros(1), 1 - dist.get_rank()).get_future()
if dist.get_rank() == 1:
    os._exit(0)
for call in model(torch.ones(2)).sum().backward, future.wait:
    try:
        call()
    except RuntimeError as error:
        print("named" if "rank 1" in str(error) else error)
"""
    assert launch(2, "-c", program).count("named") == 2


def test_an_exit_with_futures_that_never_end():
    program = """
import tensorlane, torch, torch.distributed as dist
dist.init_process_group("tensorlane")
dist.barrier()
dist.irecv(torch.zeros(1), 1 - dist.get_rank()).get_future().then(lambda _: torch.ones(9).sum())
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: torch.ones(9).sum())
print("finished")
"""
    assert launch(2, "-c", program).count("finished") == 2


def test_a_failing_rank_does_not_wait_for_the_future_of_its_send():
    program = """
import time, tensorlane, torch, torch.distributed as dist
dist.init_process_group("tensorlane")
if dist.get_rank() == 0:
    assert not dist.isend(torch.zeros(257 << 20, dtype=torch.uint8), 1).get_future().done()
    raise SystemExit(3)
time.sleep(1000)
"""
    launch(2, "-c", program, status=3)


def test_results_that_are_not_yet_waited_for_take_no_room_in_the_arena():
    program = """
import tensorlane, torch, torch.distributed as dist
dist.init_process_group("tensorlane")
rows = [[torch.zeros(1 << 20) for _ in range(2)] for _ in range(24)]
parts = [torch.ones(1 << 20)] * 2
aside = dist.new_group()
if dist.get_rank() == 1:
    dist.barrier(aside)
works = [dist.all_to_all(it, parts, async_op=True) for it in rows]
if dist.get_rank() == 0:
    dist.barrier(aside)
else:
    works[-1].wait()
dist.barrier(aside)
print(all(it.wait() for it in works) and all(it.all() for pair in rows for it in pair))
"""
    assert launch(2, "-c", program, TENSORLANE_ARENA_LIMIT="128MiB").count("True") == 2


def test_distributed_data_parallel_matches_gloo():
    def losses(backend):
        said = torchrun(2, ROOT / "examples/ddp.py", "--backend", backend)
        return json.loads(re.search(r"^\[\d.*", said, re.MULTILINE)[0])

    ours = losses("tensorlane")
    theirs = losses("gloo")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)
    assert ours[-1] < ours[0] / 2


def test_a_sender_that_finishes_waits_for_a_late_receiver():
    program = """
import time, torch, torch.distributed as dist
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
