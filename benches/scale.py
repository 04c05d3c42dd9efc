#!/usr/bin/env python3
"""Times joining, planning and spreading as jobs and graphs grow.

`make bench` runs this in a network namespace of its own. docs/benchmarks.md explains the method.
"""

import json
import os
import statistics
import sys
import tempfile
import time

from contest import TARGET, TENSORLANE, options, output
from tables import Row, publish

SCALE = str(TARGET / "release/examples/scale")
SIDE = 512
DEPTH = 8


def join_once(ranks: int) -> tuple[float, float]:
    """Seconds until the last rank has passed the barrier, and rank 0's private memory in KiB."""
    start = time.time()
    lines = output([TENSORLANE, "launch", "-n", str(ranks), "--", SCALE]).splitlines()
    rows = sorted((json.loads(line.split("] ", 1)[1]) for line in lines), key=lambda it: it["rank"])
    if [row["peers"] for row in rows] != [2] * ranks:
        sys.exit(f"each rank of a ring should have two connections: {rows}")
    return max(row["passed"] for row in rows) - start, rows[0]["kib"]


def join(rounds: int) -> None:
    sizes = [16, 32, 64, 160]
    runs = [[join_once(ranks) for ranks in sizes] for _ in range(rounds)]
    rows: list[Row] = []
    for ranks, results in zip(sizes, zip(*runs, strict=True), strict=True):
        seconds, kib = map(statistics.median, zip(*results, strict=True))
        rows.append([str(ranks), f"{seconds:.2f}", f"{seconds / ranks * 1e3:.1f}", f"{kib:.0f}"])
    publish("join", "Joining", ["Ranks", "Seconds", "ms a rank", "Rank 0's heap, KiB"], rows)


def plan(rounds: int) -> None:
    def once(nodes: int) -> float:
        return float(json.loads(output([SCALE, str(nodes)]))["seconds"])

    runs = [(once(10_000), once(100_000)) for _ in range(rounds)]
    row: Row = [f"{statistics.median(it) * 1e3:.0f}" for it in zip(*runs, strict=True)]
    row.append(f"{statistics.median(large / small for small, large in runs):.1f}")
    publish("plan", "Planning", ["10,000 nodes, ms", "100,000 nodes, ms", "Ratio"], [row])


def two_branches() -> str:
    """Two chains of squarings, of a matrix that is its own square; `out` is twice its sum."""

    def node(name: str, op: str, *inputs: str) -> str:
        attr = "attr { key: 'T' value { type: DT_FLOAT } }"
        return f"node {{ name: '{name}' op: '{op}' input: {list(inputs)} {attr} }}"

    def constant(name: str, dtype: str, tensor: str) -> str:
        attrs = f"attr {{ key: 'dtype' value {{ type: {dtype} }} }}"
        attrs += f" attr {{ key: 'value' value {{ tensor {{ dtype: {dtype} {tensor} }} }} }}"
        return f"node {{ name: '{name}' op: 'Const' {attrs} }}"

    square = f"tensor_shape {{ {f'dim {{ size: {SIDE} }}' * 2} }} float_val: {1 / SIDE}"
    nodes = [constant("axes", "DT_INT32", "tensor_shape { dim { size: 2 } } int_val: [0, 1]")]
    for it in "ab":
        nodes.append(constant(f"{it}0", "DT_FLOAT", square))
        nodes += [node(f"{it}{n + 1}", "MatMul", f"{it}{n}", f"{it}{n}") for n in range(DEPTH)]
    nodes += [node("both", "Add", f"a{DEPTH}", f"b{DEPTH}"), node("out", "Sum", "both", "axes")]
    return "\n".join(nodes)


def spread(rounds: int) -> None:
    def once(model: str, workers: int) -> float:
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:workers]))
        command = ["taskset", "-c", cores, TENSORLANE, "run", model, "-n", str(workers), "--json"]
        report = json.loads(output([*command, "--fetch=out", "--place=auto", "--steps=30"]))
        if report["fetches"][0]["values"] != [2 * SIDE]:
            sys.exit(f"the result is wrong: {report['fetches']}")
        return float(report["mean_step_us"])

    with tempfile.NamedTemporaryFile("w") as model:
        print(two_branches(), file=model, flush=True)
        runs = [(once(model.name, 1), once(model.name, 2)) for _ in range(rounds)]
    row: Row = [f"{statistics.median(it) / 1e3:.1f}" for it in zip(*runs, strict=True)]
    row.append(f"{statistics.median(one / two for one, two in runs):.2f}")
    publish("spread", "Two branches", ["One worker, ms", "Two workers, ms", "Speed-up"], [row])


def main() -> None:
    benches = {"join": join, "plan": plan, "spread": spread}
    args = options(__doc__, list(benches))
    for name in args.only:
        benches[name](args.rounds)


if __name__ == "__main__":
    main()
