#!/usr/bin/env python3
"""Draws docs/schedules.svg from the ratios that the collectives' simulator has written."""

import argparse
import csv
import re
from collections import defaultdict
from pathlib import Path

import matplotlib as mpl
from contest import ROOT
from matplotlib.figure import Figure

TICKS = {8: "8 B", 4 << 10: "4 KiB", 2 << 20: "2 MiB", 1 << 30: "1 GiB"}
SHOWN_RANKS = {16: "#e69f00", 64: "#009e73", 512: "#0072b2", 4096: "#d55e00"}
STYLES = {1: "-", 8: "--"}

# The sizes and ratios of each number of ranks, with the number on each host.
Curves = dict[tuple[int, int], list[tuple[int, float]]]


def read(path: Path) -> dict[str, Curves]:
    patterns: dict[str, Curves] = defaultdict(lambda: defaultdict(list))
    with path.open() as file:
        for row in csv.DictReader(file):
            job = int(row["ranks"]), int(row["per_host"])
            patterns[row["pattern"]][job].append((int(row["bytes"]), float(row["ratio"])))
    return patterns


def draw(patterns: dict[str, Curves]) -> Figure:
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    panels = figure.subplots(3, 3, sharex=True, sharey=True)
    for panel, (pattern, curves) in zip(panels.flat, patterns.items(), strict=True):
        panel.axhline(1, color="black", linewidth=1)
        for (ranks, per_host), points in curves.items():
            if ranks in SHOWN_RANKS:
                label = f"{ranks:,} ranks, {per_host} a host"
                sizes, ratios = zip(*points, strict=True)
                panel.plot(sizes, ratios, STYLES[per_host], color=SHOWN_RANKS[ranks], label=label)
        panel.set_title(re.sub(r"(?<=.)([A-Z])", r"-\1", pattern).capitalize(), fontsize=9)
        panel.set_xscale("log", base=2)
        panel.set_xticks(list(TICKS), list(TICKS.values()))
        panel.set_ylim(0, 1.4)
        panel.grid(alpha=0.25)
    handles, labels = panels.flat[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, fontsize=8)
    figure.suptitle("Simulated, not measured: time over the best textbook algorithm's", fontsize=11)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratios", type=Path)
    figure = draw(read(parser.parse_args().ratios))
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "plots"}):
        figure.savefig(ROOT / "docs/schedules.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
