#!/usr/bin/env python3
"""Writes the results that the other scripts have saved into the docs, and draws the plots.

In a page, `<!-- NAME -->` and `<!-- end -->` enclose the place of the table called NAME.
"""

import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import matplotlib as mpl
from contest import ROOT
from matplotlib.figure import Figure
from tables import SAVED, Row, markdown

PAGES = [ROOT / "docs/benchmarks.md", ROOT / "README.md"]
PLACE = re.compile(r"^<!-- (?!end)(\S+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)
# The tables whose lines each plot shows, side by side.
PLOTS = {
    "latency": ["latency", "latency-touch"],
    "allreduce": ["allreduce-shm-2", "allreduce-tcp-2"],
}
COLOURS = {"tensorlane": "#0072b2", "view": "#009e73", "foreign": "#d55e00", "limit": "#888888"}


def load(name: str) -> Any:
    path = SAVED / f"{name}.json"
    if not path.exists():
        sys.exit(f"there are no results for '{name}'; `make bench` measures them all")
    return json.loads(path.read_text())


def machine() -> str:
    models = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = (models or [platform.machine()])[0]
    cores = len(os.sched_getaffinity(0))
    return f"Each table is from one run on {cores} logical processors ({processor}).\n"


def losses(page: str) -> str:
    # The headline only repeats other tables.
    names = [it for it in PLACE.findall(page) if it not in SUMMARIES and it != "headline"]
    rows: list[Row] = [
        [saved["title"], heading, ", ".join(lost)]
        for saved in map(load, names)
        for heading, lost in saved["lost"].items()
        if lost
    ]
    return markdown(["Table", "Column", "Rows"], rows)


SUMMARIES = {"machine": lambda _: machine(), "losses": losses}


def filled(page: str) -> str:
    def fill(place: re.Match[str]) -> str:
        name = place[1]
        text = SUMMARIES[name](page) if name in SUMMARIES else load(name)["table"]
        return f"<!-- {name} -->\n\n{text}\n<!-- end -->"

    return PLACE.sub(fill, page)


def draw(names: list[str]) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True)
    for panel, saved in zip(panels, map(load, names), strict=True):
        panel.axhline(1, color="black", linewidth=1, label="best peer")
        for label, line in saved["lines"].items():
            style = ":" if label == "limit" else "o-"
            panel.plot(list(line), list(line.values()), style, color=COLOURS[label], label=label)
        panel.set_title(saved["title"].replace("`", ""), fontsize=10)
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("Time over the best peer's; lower is better")
    figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside right center")
    return figure


def main() -> None:
    # Nothing is written until everything has been found.
    texts = {page: filled(page.read_text()) for page in PAGES}
    figures = {name: draw(tables) for name, tables in PLOTS.items()}
    for page, text in texts.items():
        page.write_text(text)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "plots"}):
        for name, figure in figures.items():
            figure.savefig(ROOT / f"docs/{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
