#!/usr/bin/env python3
"""Times attaching, resharding, readers that relay, and the transport for Ray.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from contest import options, output
from links import Host, hosts_on_a_bridge, throttle
from placement import quotient
from tables import Ratio, Row, publish, ratio

PEERS = Path(__file__).parent / "peers"
COMMAND = str(Path(sys.executable).with_name("tensorlane"))
READERS = 8
MBIT = 200
RELAYED_MIB = 64

Process = subprocess.Popen[str]
Times = dict[str, list[float]]


def millis(times: list[float]) -> str:
    return f"{1e3 * statistics.median(times):,.1f}"


@contextmanager
def role(host: Host, *words: str) -> Iterator[Process]:
    """One of peers/attached.py, which ends when its input does."""
    command = [*host, sys.executable, str(PEERS / "attached.py"), *words]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield process


def tell(process: Process, line: str) -> None:
    print(line, file=process.stdin, flush=True)


def hear(process: Process) -> str:
    assert process.stdout
    return process.stdout.readline().strip() or sys.exit(f"{process.args!r} failed")


def attach(rounds: int) -> None:
    times = []
    with role([], "publish", "1") as publisher:
        ticket = hear(publisher)
        for _ in range(10 * rounds):
            with role([], "attach") as reader:
                tell(reader, ticket)
                times.append(float(hear(reader)))
    row: Row = [millis(times), millis([max(times)]), str(len(times))]
    publish("attach", "Attaching and reading 1 MiB", ["Median, ms", "Slowest, ms", "Runs"], [row])


def relay(rounds: int) -> None:
    def once(readers: list[Process], way: str) -> float:
        for reader in readers:
            tell(reader, way)
        spans = [json.loads(hear(it)) for it in readers]
        for reader in readers:
            tell(reader, "check")
            hear(reader)
        return float(max(it[1] for it in spans) - min(it[0] for it in spans))

    times: Times = {"one": [], "direct": [], "relay": []}
    with hosts_on_a_bridge(1 + READERS) as hosts, ExitStack() as stack:
        throttle(hosts, MBIT)
        ticket = hear(stack.enter_context(role(hosts[0], "publish", str(RELAYED_MIB), "eth0")))
        readers = [stack.enter_context(role(it, "read")) for it in hosts[1:]]
        for reader in readers:
            tell(reader, ticket)
            hear(reader)
        for _ in range(rounds):
            times["one"].append(once(readers[:1], "direct"))
            times["direct"].append(once(readers, "direct"))
            times["relay"].append(once(readers, "relay"))
    names = {"direct": "Each from the publisher", "relay": "With `relay=True`"}
    rows: list[Row] = [
        [name, millis(times["one"]), millis(times[way]), against(times, way, "one")]
        for way, name in names.items()
    ]
    headings = ["", "One reader, ms", f"All {READERS}, ms", "Ratio"]
    publish("relay", f"{RELAYED_MIB} MiB over links of {MBIT} Mbit/s", headings, rows)


def against(times: Times, name: str, other: str) -> Ratio:
    """A ratio of two of our own times."""
    return Ratio.of(quotient(times[name], times[other]), is_race=False)


def last_json(text: str) -> Times:
    times: Times = json.loads(text[text.rindex("{") : text.rindex("}") + 1])
    return times


def reshard(rounds: int) -> None:
    rows: list[Row] = []
    for transport in ("shm", "tcp"):
        for layout, name in [("parallel", "Tensor-parallel"), ("columns", "All by columns")]:
            program = [sys.executable, str(PEERS / "resharding.py"), layout, str(3 * rounds)]
            env = {"TENSORLANE_TRANSPORT": transport}
            times = last_json(output([COMMAND, "launch", "-n", "2", "--", *program], env, 900))
            times["ours"] = [sum(it) for it in zip(times["publish"], times["fetch"], strict=True)]
            row: Row = [f"`{transport}`", name, millis(times["fetch"])]
            row += [against(times, "fetch", "plain"), millis(times["ours"])]
            rows.append([*row, ratio(times, "checkpoint", "ours", is_gain=True)])
    headings = ["Transport", "Into", "Fetch, ms", "Over a plain fetch", "Publish and fetch, ms"]
    headings.append("Saving and loading over that")
    publish("reshard", "distilgpt2 from two ranks' rows to two others", headings, rows)


def ray(rounds: int) -> None:
    rows: list[Row] = []
    for transport in ("shm", "tcp"):
        program = [sys.executable, str(PEERS / "ray_actors.py"), str(7 * rounds)]
        times = last_json(output(program, {"TENSORLANE_TRANSPORT": transport}))
        gains = [ratio(times, it, "tensorlane", is_gain=True) for it in ("gloo", "store")]
        rows.append([f"`{transport}`", millis(times["tensorlane"]), *gains])
    headings = ["Transport", "Ours, ms", "Gloo over ours", "The object store over ours"]
    publish("ray", "64 MiB between two Ray actors", headings, rows)


def main() -> None:
    benches = {"attach": attach, "reshard": reshard, "relay": relay, "ray": ray}
    args = options(__doc__, list(benches))
    for name in args.only:
        benches[name](args.rounds)


if __name__ == "__main__":
    main()
