"""Building and running Open MPI, MPICH and UCX, tuned for shared memory or for TCP, and Gloo."""

import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from contest import KIB, ROOT, TARGET, Contestant, Times, output, serving

BUILD = TARGET / "peers"
# A newer Open MPI and UCX than Debian's, from scripts/setup.sh.
NEWER = ROOT / "target/mpi"
UCX_ENV = {
    "shm": {"UCX_TLS": "sm,self", "UCX_LOG_LEVEL": "error"},
    "tcp": {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "error"},
}


def version_of(command: list[str]) -> str:
    return str(re.findall(r"\d+\.\d+\.\d+", output(command))[0])


def compile_c(source: str, name: str, compiler: str, *flags: str) -> str:
    BUILD.mkdir(parents=True, exist_ok=True)
    path = ROOT / "benches/peers" / source
    output([compiler, "-O3", "-Wall", str(path), "-o", str(BUILD / name), *flags])
    return str(BUILD / name)


def harness(command: list[str], env: dict[str, str] | None = None) -> Times:
    """Runs a program built on peers/harness.h. Of several ways to do one thing, its best counts."""
    rows = (line.split() for line in output(command, env).splitlines())
    times = [(row[1] == "1", float(row[3])) for row in rows if len(row) == 4]
    return dict(sorted(times, reverse=True))


def mpi(name: str, command: list[str], env: dict[str, str]) -> Contestant:
    def run(bench: str, size: int) -> Times:
        return harness([*command, bench, str(size)], env)

    return Contestant(name, ("latency", "bandwidth", "get", "allreduce", "broadcast"), run)


def open_mpi(medium: str, launcher: str, program: str, ranks: int) -> Iterator[Contestant]:
    version = version_of([launcher, "--version"])
    no_cma = "smsc ^cma" if version >= "5" else "btl_vader_single_copy_mechanism none"
    on_ucx = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
    on_tcp = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
    eager = "--mca btl_tcp_eager_limit 131072 --mca btl_tcp_rndv_eager_limit 131072"
    tunings = {
        "shm": {"": "--mca pml ob1", ", no CMA": f"--mca pml ob1 --mca {no_cma}"},
        "tcp": {"": on_tcp, ", eager": f"{on_tcp} {eager}"},
    }[medium] | {", on UCX": on_ucx}
    for tuning, flags in tunings.items():
        command = [launcher, "-n", str(ranks), "--allow-run-as-root", "--oversubscribe"]
        command += ["--bind-to", "none", "--mca", "mpi_yield_when_idle", str(int(ranks > 2))]
        name = f"Open MPI {version}{tuning}"
        yield mpi(name, [*command, *flags.split(), program], UCX_ENV[medium])
        if not tuning:
            ring = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 5"
            command += [*flags.split(), *ring.split(), program]
            yield replace(mpi(f"{name}, ring", command, {}), benches=("allreduce",))


def ucx(name: str, perftest: str, env: dict[str, str]) -> Contestant:
    def run(_: str, size: int) -> Times:
        cores = sorted(os.sched_getaffinity(0))
        count = min(20_000, max(10, (1 << 29) // max(size, 8 * KIB)))
        test = ["-t", "tag_lat", "-s", str(size), "-n", str(count), "-f", "-v"]
        test += ["-w", str(count // 10 + 3)]
        with serving([perftest, "-c", str(cores[1])], 13337, env):
            client = [perftest, "127.0.0.1", "-c", str(cores[0]), *test]
            return {False: float(output(client, env).split()[-1].split(",")[1])}

    return Contestant(name, ("latency",), run)


def gloo(ranks: int) -> Contestant:
    program = compile_c("gloo.cc", "gloo", "c++", "-lgloo")
    launcher = ["mpirun.openmpi", "-n", str(ranks), "--allow-run-as-root", "--oversubscribe"]

    def run(bench: str, size: int) -> Times:
        with tempfile.TemporaryDirectory() as folder:
            return harness([*launcher, "--bind-to", "none", program, folder, bench, str(size)])

    return Contestant("Gloo", ("allreduce", "broadcast"), run)


def untuned() -> Contestant:
    """Open MPI as it is installed, on memory straight from malloc."""
    program = compile_c("mpi.c", "openmpi-untuned", "mpicc.openmpi", "-DPLAIN_MEMORY")
    launcher = ["mpirun.openmpi", "-n", "2", "--allow-run-as-root", "--oversubscribe"]
    return replace(mpi("untuned", [*launcher, program], {}), benches=("latency",))


def peers(medium: str, ranks: int = 2) -> Iterator[Contestant]:
    """Everyone's tunings for `medium`, which is shm or tcp."""
    program = compile_c("mpi.c", "openmpi", "mpicc.openmpi")
    yield from open_mpi(medium, "mpirun.openmpi", program, ranks)
    # MPICH never yields its core, so with more ranks than two a call takes whole time slices.
    if medium == "shm" and ranks == 2:
        version = version_of(["mpichversion", "--version"])
        command = ["mpiexec.mpich", "-n", "2", compile_c("mpi.c", "mpich", "mpicc.mpich")]
        yield mpi(f"MPICH {version}", command, UCX_ENV[medium])
    for folder in Path("/usr/bin"), NEWER / "bin":
        version = version_of([str(folder / "ucx_info"), "-v"])
        yield ucx(f"UCX {version}", str(folder / "ucx_perftest"), UCX_ENV[medium])
    flags = [f"-I{NEWER}/include", f"-L{NEWER}/lib", f"-Wl,-rpath,{NEWER}/lib"]
    program = compile_c("mpi.c", "openmpi-newer", "cc", *flags, "-lmpi")
    yield from open_mpi(medium, str(NEWER / "bin/mpirun"), program, ranks)
