"""Building and running Open MPI, MPICH and UCX, tuned for shared memory or for TCP, and Gloo."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from contest import ROOT, compile_c, output, serving
from turns import Job, Player, batch, player

# A newer Open MPI and UCX than Debian's, from scripts/setup.sh.
NEWER = ROOT / "target/mpi"
UCX_ENV = {
    "shm": {"UCX_TLS": "sm,self", "UCX_LOG_LEVEL": "error"},
    "tcp": {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "error"},
}
# These shorten the start of the newer two. libfabric, which no tuning uses, sleeps for a second,
# and UCX's usual way of hooking mmap takes nearly half of one. Debian's MPICH hangs with them.
QUICK_START = {
    "OMPI_MCA_btl": "^ofi,usnic",
    "OMPI_MCA_mtl": "^ofi",
    "UCX_MEM_MMAP_HOOK_MODE": "reloc",
}
LAUNCHERS = {"openmpi": "mpirun.openmpi", "openmpi-newer": str(NEWER / "bin/mpirun")}
COMPILERS = {
    "openmpi": ["mpicc.openmpi"],
    "mpich": ["mpicc.mpich"],
    "openmpi-newer": [
        "cc",
        f"-I{NEWER}/include",
        f"-L{NEWER}/lib",
        f"-Wl,-rpath,{NEWER}/lib",
        "-lmpi",
    ],
}


@dataclass(frozen=True)
class Tuning:
    """One way to launch a program on one MPI."""

    name: str
    # A key of COMPILERS.
    library: str
    launcher: list[str]
    env: dict[str, str]


@cache
def version_of(*command: str) -> str:
    return str(re.findall(r"\d+\.\d+\.\d+", output(list(command), QUICK_START))[0])


def mpirun(library: str, ranks: int) -> list[str]:
    return [LAUNCHERS[library], "-n", str(ranks), "--allow-run-as-root", "--oversubscribe"]


def open_mpi(library: str, medium: str, ranks: int, bench: str) -> Iterator[Tuning]:
    version = version_of(LAUNCHERS[library], "--version")
    no_cma = "smsc ^cma" if version >= "5" else "btl_vader_single_copy_mechanism none"
    on_ucx = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
    on_tcp = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
    eager = "--mca btl_tcp_eager_limit 131072 --mca btl_tcp_rndv_eager_limit 131072"
    ring = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 5"
    flags = {
        "shm": {"": "--mca pml ob1", ", no CMA": f"--mca pml ob1 --mca {no_cma}"},
        "tcp": {"": on_tcp, ", eager": f"{on_tcp} {eager}"},
    }[medium] | {", on UCX": on_ucx}
    if bench == "allreduce":
        flags[", ring"] = f"{flags['']} {ring}"
    command = mpirun(library, ranks)
    command += ["--bind-to", "none", "--mca", "mpi_yield_when_idle", str(int(ranks > 2))]
    env = UCX_ENV[medium] | (QUICK_START if library == "openmpi-newer" else {})
    for suffix, own in flags.items():
        yield Tuning(f"Open MPI {version}{suffix}", library, command + own.split(), env)


def tunings(medium: str, ranks: int, bench: str) -> Iterator[Tuning]:
    """Every MPI's tunings for `medium`, which is shm or tcp."""
    for library in LAUNCHERS:
        yield from open_mpi(library, medium, ranks, bench)
    # MPICH never yields its core, so with more ranks than two a call takes whole time slices.
    if medium == "shm" and ranks == 2:
        name = f"MPICH {version_of('mpichversion', '--version')}"
        yield Tuning(name, "mpich", ["mpiexec.mpich", "-n", "2"], UCX_ENV[medium])


def mpi_jobs(medium: str, ranks: int, bench: str) -> dict[str, Job]:
    """peers/mpi.c under each tuning, by the tuning's name."""
    jobs = {}
    for it in tunings(medium, ranks, bench):
        program = compile_c("mpi.c", it.library, *COMPILERS[it.library])
        jobs[it.name] = Job([*it.launcher, program], ranks, it.env)
    return jobs


def playing(jobs: dict[str, Job], way: str, suffix: str = "") -> list[Player]:
    return [player(name + suffix, job, way) for name, job in jobs.items()]


def untuned() -> Job:
    """Open MPI as it is installed, on memory straight from malloc."""
    program = compile_c("mpi.c", "openmpi-untuned", "mpicc.openmpi", "-DPLAIN_MEMORY")
    return Job([*mpirun("openmpi", 2), program], 2, {})


def perftest(program: str, env: dict[str, str], size: int, samples: int) -> float:
    cores = sorted(os.sched_getaffinity(0))
    count = samples * batch(size)
    test = ["-t", "tag_lat", "-s", str(size), "-n", str(count), "-f", "-v"]
    test += ["-w", str(count // 10 + 3)]
    with serving([program, "-c", str(cores[1])], 13337, env):
        client = [program, "127.0.0.1", "-c", str(cores[0]), *test]
        return float(output(client, env).split()[-1].split(",")[1])


def ucx(medium: str) -> Iterator[Player]:
    for folder, env in (Path("/usr/bin"), {}), (NEWER / "bin", QUICK_START):
        name = f"UCX {version_of(str(folder / 'ucx_info'), '-v')}"
        yield Player(name, partial(perftest, str(folder / "ucx_perftest"), UCX_ENV[medium] | env))


def gloo(ranks: int, bench: str) -> Player:
    program = compile_c("gloo.cc", "gloo", "c++", "-lgloo")
    job = Job([*mpirun("openmpi", ranks), "--bind-to", "none", program], ranks, {})
    return player("Gloo", job, bench)


def limit(how: str, size: int, samples: int, touch: bool) -> float:
    program = compile_c("limit.c", "limit", "cc")
    return float(output([program, how, str(int(touch)), str(size), str(samples)]))


def limits(hows: list[str], touch: bool) -> list[Player]:
    suffix = ", touching" * touch
    return [Player(f"limit, {how}{suffix}", partial(limit, how, touch=touch)) for how in hows]
