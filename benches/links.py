#!/usr/bin/env python3
"""Checks the benchmarks themselves: how `bench links` scales, and what `--baseline` flags.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from contest import TENSORLANE, options, output
from tables import Row, publish

RUNS = 10

# The words that go before a command which is to run on a host.
Host = list[str]


@contextmanager
def namespace() -> Iterator[int]:
    """A network namespace, by the id of a process that holds it until its input closes."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        holder.stdout.read(1)
        yield holder.pid


def shell(host: Host, script: str) -> None:
    output([*host, "sh", "-ec", script])


@contextmanager
def hosts_on_a_bridge(count: int) -> Iterator[list[Host]]:
    with ExitStack() as stack:
        holders = [stack.enter_context(namespace()) for _ in range(count + 1)]
        switch, *hosts = (["nsenter", f"--net=/proc/{it}/ns/net"] for it in holders)
        shell(switch, "ip link add switch up type bridge")
        for number, (host, holder) in enumerate(zip(hosts, holders[1:], strict=True), 1):
            port = f"ip link add port{number} master switch up type veth peer eth0 netns {holder}"
            shell(switch, port)
            address = f"ip address add 192.0.2.{number}/24 dev eth0"
            shell(host, f"ip link set lo up; ip link set eth0 up; {address}")
        yield hosts


def run(hosts: list[Host], words: list[str]) -> tuple[int, str]:
    """Rank 0's status and output, with a rank on each host or else two on this one."""
    job = {"TENSORLANE_SIZE": str(len(hosts)), "TENSORLANE_ADDR": "192.0.2.1:7000"}
    job["TENSORLANE_SECRET"] = os.urandom(16).hex()
    places = [(it, job | {"TENSORLANE_RANK": str(rank)}) for rank, it in enumerate(hosts)]
    ranks = [
        subprocess.Popen(
            [*host, TENSORLANE, "bench", *words],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
        )
        for host, variables in places or [([], {})]
    ]
    texts = [it.communicate()[0] for it in ranks]
    if not texts[0]:
        sys.exit(f"bench {' '.join(words)} printed nothing")
    return ranks[0].returncode, texts[0]


def scaling(rounds: int) -> None:
    def once(count: int) -> tuple[float, int]:
        with hosts_on_a_bridge(count) as hosts:
            start = time.monotonic()
            links = json.loads(run(hosts, ["links", "--json"])[1])
            seconds = time.monotonic() - start
        if len(links) != count * (count - 1):
            sys.exit(f"{count} hosts gave {len(links)} links")
        return seconds, sum(it["slow"] for it in links)

    runs = [(once(8), once(32)) for _ in range(rounds)]
    row: Row = [
        f"{statistics.median(it[0] for it in each):.1f}" for each in zip(*runs, strict=True)
    ]
    row.append(f"{statistics.median(large[0] / small[0] for small, large in runs):.1f}")
    row.append(str(sum(small[1] + large[1] for small, large in runs)))
    headings = ["8 hosts, s", "32 hosts, s", "Ratio", "Links called slow"]
    publish("links", "`bench links`", headings, [row])


def throttle(hosts: list[Host], mbit: int) -> None:
    for host in hosts:
        shell(host, f"tc qdisc replace dev eth0 root tbf rate {mbit}mbit burst 128k latency 50ms")


def flagged(hosts: list[Host], words: list[str], baselines: list[Path]) -> str:
    """In how many runs a regression is found, with one run for each baseline."""
    statuses = [run(hosts, [*words, "--baseline", str(it)])[0] for it in baselines]
    return f"{sum(map(bool, statuses))} of {len(statuses)}"


def baselines(_: int) -> None:
    rows: list[Row] = []
    with hosts_on_a_bridge(2) as pair, tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{number}.json") for number in range(RUNS)]
        for command, hosts, mbit in [
            ("latency", [], 0),
            ("allreduce", [], 0),
            ("latency", pair, 0),
            ("bandwidth", pair, 0),
            ("links", pair, 0),
            ("bandwidth --sizes 1M", pair, 900),
            ("links", pair, 900),
        ]:
            words = command.split()
            throttle(hosts if mbit else [], mbit)
            for file in files:
                file.write_text(run(hosts, [*words, "--json"])[1])
            link = f"{mbit} Mbit/s" if mbit else "veth" if hosts else "`shm`"
            row: Row = [f"`bench {command}`", link, flagged(hosts, words, files), ""]
            if mbit:
                throttle(hosts, mbit * 2 // 3)
                row[-1] = flagged(hosts, words, files[:3])
            rows.append(row)
    headings = ["Command", "Link", "Flagged, unchanged", "Flagged, a third slower"]
    publish("baselines", "`--baseline`", headings, rows)


def main() -> None:
    benches = {"scaling": scaling, "baselines": baselines}
    args = options(__doc__, list(benches))
    for name in args.only:
        benches[name](args.rounds)


if __name__ == "__main__":
    main()
