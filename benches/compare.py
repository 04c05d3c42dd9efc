#!/usr/bin/env python3
"""Runs tensorlane's benchmarks interleaved with its peers', and prints the ratios.

`make bench` runs this in a network namespace of its own, because the peers would otherwise use
every interface. docs/benchmarks.md explains the method.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from contest import (
    SIZES,
    Contestant,
    Results,
    Times,
    best,
    measure,
    options,
    ours,
    ratio,
    show_size,
)
from rivals import compile_c, harness, peers, untuned
from tables import Lines, Ratio, Row, median, publish

IN_PLACE = "limit, view"
SHM = ["--transport", "shm"]


def limits() -> Iterator[Contestant]:
    program = compile_c("limit.c", "limit", "cc")

    def run(how: str, _: str, size: int) -> Times:
        return harness([program, how, str(size)])

    for how in ("memcpy", "stream", "rotate", "view"):
        yield Contestant(f"limit, {how}", ("latency",), partial(run, how))


def versus(times: dict[str, list[float]], size: int, peer: str) -> Row:
    return [show_size(size), median(times["copy"]), median(times[peer]), peer]


HEADINGS = ["Size", "Ours, µs", "Best peer, µs", "Best peer"]


def report_latency(
    results: Results, touch: bool, others: list[Contestant], bounds: list[Contestant]
) -> Lines:
    rows: list[Row] = []
    lines: Lines = defaultdict(dict)
    for size in SIZES:
        times = results["latency", size, touch]
        peer = best(times, others)
        limit = best(times, [it for it in bounds if it.name != IN_PLACE])
        drawn = {"tensorlane": "copy", "limit": limit} | ({"view": "view"} if touch else {})
        for label, name in drawn.items():
            lines[label][show_size(size)] = ratio(times, name, peer)
        row = [*versus(times, size, peer), median(times[limit])]
        row.append(Ratio(ratio(times, "copy", peer)))
        row.append(Ratio(ratio(times, "copy", limit), is_race=False))
        if touch:
            row.append(Ratio(ratio(times, "view", peer)))
            row.append(Ratio(ratio(times, "view", IN_PLACE), is_race=False))
        rows.append(row)
    headings = [*HEADINGS, "Limit, µs", "Ours / peer", "Ours / limit"]
    headings += ["`view` / peer", "`view` / its limit"] * touch
    title = f"`bench latency{' --touch' * touch}`"
    publish(f"latency{'-touch' * touch}", title, headings, rows, lines)
    return lines


def report_headline(alone: Lines, touched: Lines) -> None:
    lines = {
        "The transfer alone": alone["tensorlane"],
        "With every byte written and read": touched["tensorlane"],
        "The same, received as a view": touched["view"],
    }
    rows: list[Row] = [[title, *map(Ratio, line.values())] for title, line in lines.items()]
    publish("headline", "Our latency over the best peer's", ["", *map(show_size, SIZES)], rows)


def report_foreign(results: Results, others: list[Contestant]) -> None:
    rows: list[Row] = []
    for size in SIZES:
        alone, touched = (results["latency", size, touch] for touch in (False, True))
        row: Row = [show_size(size), median(alone["foreign"]), median(alone["untuned"])]
        row.append(Ratio(ratio(alone, "foreign", "untuned")))
        row.append(Ratio(ratio(touched, "foreign", "untuned")))
        rows.append([*row, Ratio(ratio(alone, "foreign", best(alone, others)))])
    headings = ["Size", "Ours, µs", "Open MPI's defaults, µs", "Ours / defaults"]
    headings += ["The same with `--touch`", "Ours / best peer"]
    publish("foreign", "`bench latency --mode foreign`", headings, rows)


def report_plain(results: Results, bench: str, others: list[Contestant]) -> None:
    rows: list[Row] = []
    for size in SIZES:
        times = results[bench, size, False]
        peer = best(times, others)
        rows.append([*versus(times, size, peer), Ratio(ratio(times, "copy", peer))])
    publish(bench, f"`bench {bench}`", [*HEADINGS, "Ours / peer"], rows)


def report_step(rounds: int) -> None:
    steps = [ours(SHM, "view", "step", 4)[True] for _ in range(rounds)]
    publish("step", "`bench step`", ["Step", "Ours, µs"], [["100 hops", median(steps)]])


def main() -> None:
    # These runs are so short that one spell of a busy host spoils a whole one.
    args = options(__doc__, ["latency", "bandwidth", "get", "step"], rounds=5)
    chosen = args.only
    benches = [bench for bench in chosen if bench != "step"]
    others = list(peers("shm"))
    bounds = list(limits())
    us = [Contestant("copy", tuple(benches), partial(ours, SHM, "copy"))]
    modes = [
        Contestant(mode, ("latency",), partial(ours, SHM, mode)) for mode in ("foreign", "view")
    ]
    middle = len(others) // 2
    order = others[:middle] + bounds[:1] + us + bounds[1:] + others[middle:] + modes + [untuned()]
    results = measure(order, benches, SIZES, args.rounds)
    for bench in benches:
        if bench == "latency":
            report_headline(*(report_latency(results, it, others, bounds) for it in (False, True)))
            report_foreign(results, others)
        else:
            report_plain(results, bench, others)
    if "step" in chosen:
        report_step(args.rounds)


if __name__ == "__main__":
    main()
