#!/usr/bin/env python3
"""Times the Python package beside mpi4py, PyTorch's Gloo and NIXL, on one host.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import re
import sys
from pathlib import Path

from contest import (
    KIB,
    MIB,
    ROOT,
    Contestant,
    Times,
    best,
    measure,
    options,
    output,
    ratio,
    show_size,
)
from rivals import BUILD
from tables import Ratio, Row, median, publish

RANK = [sys.executable, str(ROOT / "benches/peers/python_rank.py")]
LAUNCH = [sys.executable, "-m", "tensorlane", "launch", "-n", "2", "--"]
OPEN_MPI = "mpirun.openmpi -n 2 --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1"
# By benchmark. A fetch is of the whole checkpoint, and has no size.
SIZES = {
    "latency": [8, 4 * KIB, MIB],
    "allreduce": [4 * KIB, MIB, 64 * MIB],
    "fetch": [0],
    "fetch-tcp": [0],
}
TITLES = {
    "latency": "Half a round trip in Python",
    "allreduce": "`torch.distributed.all_reduce` of float32",
    "fetch": "Fetching distilgpt2 on one host",
    "fetch-tcp": "Fetching distilgpt2 over TCP",
}


def contestant(name: str, which: str, launcher: list[str], **env: str) -> Contestant:
    def run(bench: str, size: int) -> Times:
        said = output([*launcher, *RANK, which, bench.removesuffix("-tcp"), str(size)], env)
        return {False: float(re.findall(r"median (\S+)", said)[0])}

    return Contestant(name, tuple(SIZES), run)


def mpich_abi() -> dict[str, str]:
    """mpi4py's wheel knows MPICH's library by another name than Debian gives it."""
    link = BUILD / "mpich-abi/libmpi.so.12"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": str(link.parent)}


def field(bench: str) -> tuple[list[Contestant], list[Contestant]]:
    """Ours, and the peers."""
    is_tcp = bench == "fetch-tcp"
    transport = "tcp" if is_tcp else "shm"
    kinds = ["tensorlane"] if bench == "allreduce" else ["registered", "ordinary"]
    ours = [contestant(it, it, LAUNCH, TENSORLANE_TRANSPORT=transport) for it in kinds]
    if bench == "latency":
        no_cma = f"{OPEN_MPI} --mca btl_vader_single_copy_mechanism none"
        return ours, [
            contestant("mpi4py, Open MPI", "mpi4py", OPEN_MPI.split(), MPI4PY_MPIABI="openmpi"),
            contestant("mpi4py, no CMA", "mpi4py", no_cma.split(), MPI4PY_MPIABI="openmpi"),
            contestant("mpi4py, MPICH", "mpi4py", ["mpiexec.mpich", "-n", "2"], **mpich_abi()),
        ]
    name, which = ("Gloo", "gloo") if bench == "allreduce" else ("NIXL", "nixl")
    env = {"GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "error"}
    env["UCX_TLS"] = "tcp,self" if is_tcp else "sm,tcp,self"
    bindings = {name: "off", f"{name}, bound": "on"}
    return ours, [
        contestant(title, which, LAUNCH, TENSORLANE_BIND=bind, **env)
        for title, bind in bindings.items()
    ]


def main() -> None:
    args = options(__doc__, list(SIZES))
    for bench in args.only:
        ours, peers = field(bench)
        results = measure(ours + peers, [bench], SIZES[bench], args.rounds)
        rows: list[Row] = []
        for size in SIZES[bench]:
            times = results[bench, size, False]
            peer = best(times, peers)
            ratios = [Ratio(ratio(times, it.name, peer)) for it in ours]
            rows.append(
                [show_size(size) if size else "All of it", peer, median(times[peer]), *ratios]
            )
        headings = ["Size", "Best peer", "Its time, µs", *(f"{it.name} / peer" for it in ours)]
        publish(f"python-{bench}", TITLES[bench], headings, rows)


if __name__ == "__main__":
    main()
