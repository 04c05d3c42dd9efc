"""Joining: beside MPI, from a rank's child, and through PyTorch and its launcher."""

import json
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import COMMAND, ROOT, launch, run

SCRIPT = Path(__file__).with_name("joining_ranks.py")
RANKS = [sys.executable, SCRIPT]
MPI_5 = ROOT / "target/mpi"
# That build needs its own libibverbs, and a process can have only one.
FLAGS_5 = ["--allow-run-as-root", "--map-by", ":oversubscribe"]
FLAGS_5 += ["-x", f"LD_PRELOAD={MPI_5}/lib/libibverbs.so.1"]
OPEN_MPI_4 = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TWO_WORKERS = [*TORCHRUN, "--master-addr", "127.0.0.1", "--nproc-per-node", 2]
# Ranks on one host then meet through their launcher, as they do on several.
AS_ON_SEVERAL_HOSTS = ["env", "TENSORLANE_INTERFACE=lo"]
SLURM = [ROOT / "scripts/isolated.sh", ROOT / "scripts/slurm.sh"]

# Each with the MPI library that it starts.
LAUNCHERS = {
    "Open MPI 4": (OPEN_MPI_4, "libmpi.so.40"),
    "Open MPI 4 by PMIx": ([*AS_ON_SEVERAL_HOSTS, *OPEN_MPI_4], "libmpi.so.40"),
    "Open MPI 5 by PMIx": (
        [*AS_ON_SEVERAL_HOSTS, MPI_5 / "bin/mpirun", *FLAGS_5],
        MPI_5 / "lib/libmpi.so.40",
    ),
    "prterun": ([MPI_5 / "bin/prterun", *FLAGS_5], MPI_5 / "lib/libmpi.so.40"),
    "MPICH": (["mpiexec.mpich"], "libmpich.so.12"),
    "MPICH by port": (["mpiexec.mpich", "-pmi-port"], "libmpich.so.12"),
}
# Which of the two starts first, and which ends first.
ORDERS = [("mpi", "ours"), ("ours", "mpi"), ("mpi", "mpi"), ("ours", "ours")]


def launcher(name):
    command, library = LAUNCHERS[name]
    if isinstance(library, Path) and not library.exists():
        assert "CI" not in os.environ, "run `scripts/setup.sh mpi`"
        pytest.skip("it needs `scripts/setup.sh mpi`")
    return [*command, "-n", 2], library


def at_once(*commands):
    with ThreadPoolExecutor(len(commands)) as pool:
        return "".join(pool.map(lambda command: run(*command), commands))


def by_variables(*command):
    """Starts two ranks as a Kubernetes operator would."""
    job = ["env", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=29511"]
    return at_once(*([*job, f"RANK={rank}", *command] for rank in range(2)))


@pytest.mark.parametrize("name", LAUNCHERS)
def test_mpi_starts_and_ends_before_or_after_us(name, tmp_path):
    command, library = launcher(name)
    for order in ORDERS:
        said = run(*command, *RANKS, "beside_mpi", library, *order, tmp_path)
        assert said.count("counted 2 2") == 2, (order, said)


def test_mpi_starts_and_ends_before_or_after_us_under_srun(tmp_path):
    steps = [
        ([], "pmix", "libmpi.so.40"),
        (AS_ON_SEVERAL_HOSTS, "pmix", "libmpi.so.40"),
        ([], "pmi2", "libmpich.so.12"),
        (AS_ON_SEVERAL_HOSTS, "pmi2", "libmpich.so.12"),
        ([], "none", "libmpich.so.12"),
    ]
    commands = [
        [*before, "srun", f"--mpi={kind}", "-n", 2, *RANKS, "beside_mpi", library, *order, tmp_path]
        for before, kind, library in steps
        for order in ORDERS[:2]
    ]
    commands.append(["srun", "--mpi=none", "-n", 2, *RANKS, "spawn_children"])
    script = "\n".join(shlex.join(map(str, command)) for command in commands)
    said = run(*SLURM, "sh", "-ec", script, HOME=str(tmp_path))
    # With no exchange of Slurm's, each task is an MPI job of its own.
    counts = [said.count(it) for it in ("counted 2 2", "counted 2 1", "has joined already")]
    assert counts == [16, 4, 2], said


@pytest.mark.parametrize("name", ["MPICH", "MPICH by port"])
@pytest.mark.parametrize(("first", "how"), [("mpi", "_exit"), ("ours", "exit"), ("ours", "_exit")])
def test_mpich_still_ends_a_job_whose_rank_exits_without_finalizing(name, first, how):
    command, library = launcher(name)
    script = shlex.join(map(str, [*command, *RANKS, "fail_beside_mpi", library, first, how]))
    said = run("sh", "-c", f"! {script}")
    assert "failing" in said and "Traceback" not in said, said


@pytest.mark.parametrize("name", [it for it in LAUNCHERS if it != "Open MPI 4 by PMIx"])
def test_a_rank_may_leave_without_running_its_exit_handlers(name):
    said = run(*launcher(name)[0], *RANKS, "abrupt_exit")
    assert said.count("counted 2") == 2 == said.count("outlived"), said


@pytest.mark.parametrize("name", [*LAUNCHERS, "launch", "torchrun", "variables"])
def test_a_ranks_child_is_told_that_it_cannot_join(name):
    """With no end to the join timeout, nothing else could stop it."""
    program = ["env", "TENSORLANE_JOIN_TIMEOUT=1h", *RANKS, "spawn_children"]
    ours = {"launch": [COMMAND, "launch", "-n", 2, "--"], "torchrun": [*TWO_WORKERS, "--no-python"]}
    if name == "variables":
        said = by_variables(*program)
    else:
        said = run(*(ours.get(name) or launcher(name)[0]), *program)
    assert said.count("refused:") == 2 == said.lower().count("process that a rank starts"), said


def test_so_is_a_child_of_a_rank_in_a_default_group():
    said = by_variables("TENSORLANE_JOIN_TIMEOUT=1h", *RANKS, "spawn_children_of_default_group")
    assert said.count("has joined already") == 2, said


def test_a_ranks_child_can_run_alone():
    said = launch(2, SCRIPT, "start_helpers", "TENSORLANE_RANK=0", "TENSORLANE_SIZE=1")
    said += by_variables(*RANKS, "start_helpers", "RANK=0", "WORLD_SIZE=1")
    assert said.count("size 1") == 4, said


@pytest.mark.parametrize("library", ["libmpi.so.40", "libmpich.so.12"])
def test_mpi_that_runs_alone_leaves_the_job_as_it_is(library, tmp_path):
    # Two of Open MPI's that start at once race to make their common folder.
    apart = ["sh", "-c", 'TMPDIR=$(mktemp -d -p "$0") exec "$@"', tmp_path]
    program = [*apart, *RANKS, "after_mpi_singleton", library]
    assert "counted 1 1" in run(*program)
    said = run(COMMAND, "launch", "-n", 2, "--", *program) + by_variables(*program)
    assert said.count("counted 2 1") == 4, said


def test_the_command_joins_under_torchrun_inside_another_launcher(tmp_path):
    report = tmp_path / "report"
    doctor = ["sh", "-c", '"$0" doctor --json >>"$1"', COMMAND, report]
    launch(1, *TWO_WORKERS[1:], "--no-python", *doctor)
    assert len(json.loads(report.read_text())["pairs"]) == 2


def test_pytorchs_variables_serve_us_and_its_store_in_either_order():
    assert by_variables(*RANKS, "both_ways").count("counted 2 2 2 unbound") == 2


def test_a_default_group_is_the_inner_launchers_and_keeps_the_cpu_mask():
    outer = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29512"}
    said = launch(2, SCRIPT, "default_group", TENSORLANE_PORTS="7100-7110", **outer)
    assert said.count("counted 2 2 unbound") == 2, said


def test_binding_under_torchrun_can_be_asked_for():
    said = run(*TWO_WORKERS, SCRIPT, "default_group", TENSORLANE_BIND="on")
    outcome = "bound" if len(os.sched_getaffinity(0)) > 1 else "unbound"
    assert said.count(f"counted 2 2 {outcome}") == 2, said


def test_a_default_group_of_other_ranks_leaves_the_programs_world_open(tmp_path):
    assert launch(3, SCRIPT, "other_default_groups", tmp_path).count("finished") == 3


def test_default_groups_of_some_ranks_can_share_torchruns_store():
    said = run(*TWO_WORKERS[:-1], 4, SCRIPT, "pairs_on_one_store")
    assert said.count("counted 2 4") == 4, said


def test_init_process_group_can_be_tried_again_after_a_timeout():
    said = launch(2, SCRIPT, "second_attempt") + run(*TWO_WORKERS, SCRIPT, "second_attempt")
    assert said.count("gave up") == 2 and said.count("counted 2") == 4, said


@pytest.mark.parametrize("taker", range(2))
def test_all_ranks_join_the_next_default_groups_world_though_one_kept_the_last(taker):
    said = run(*TWO_WORKERS, SCRIPT, "one_rank_takes_the_world", taker)
    assert said.count("counted 2 2") == 2, said


def test_the_timeout_of_init_process_group_ends_each_way_of_joining(tmp_path):
    forever = ["env", "TENSORLANE_JOIN_TIMEOUT=1h"]
    by_hand = ["TENSORLANE_RANK=0", "TENSORLANE_SIZE=2", "TENSORLANE_ADDR=127.0.0.1:29513"]
    said = at_once(
        [*forever, *RANKS, "wait_in_vain", f"file://{tmp_path}/first", 0],
        [*forever, *RANKS, "wait_in_vain", f"file://{tmp_path}/second", 1],
        [*forever, *by_hand, "TENSORLANE_SECRET=hush", *RANKS, "wait_in_vain", "env://", 0],
    )
    late = "did not join in time (the timeout of init_process_group)"
    assert [said.count(f"rank {rank} {late}") for rank in range(2)] == [1, 2], said


def test_an_elastic_job_forms_again_though_its_agents_count_restarts_differently(tmp_path):
    def agent(name):
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:29514", "--rdzv-id", "j"]
        host = ["--rdzv-conf", f"is_host={int(name == 'a')}", "--local-addr", "127.0.0.1"]
        job = ["--nnodes", 2, "--nproc-per-node", 1, "--max-restarts", 1]
        return [*TORCHRUN, *meeting, *host, *job, SCRIPT, "restarted", tmp_path, name]

    said = at_once(agent("a"), agent("b"))
    assert "counted 2 2 after 0" in said and "counted 2 2 after 1" in said, said
