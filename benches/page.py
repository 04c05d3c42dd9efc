#!/usr/bin/env python3
"""Writes the results that the other scripts have saved into the docs, and draws the plots.

In a page, `<!-- NAME -->` and `<!-- end -->` enclose the place of the table called NAME. A table or
plot that has no saved results stays as it is.
"""

import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import matplotlib as mpl
from contest import ROOT, SIZES, show_size
from matplotlib.figure import Figure
from tables import SAVED, Row, markdown

PAGES = [ROOT / "docs/benchmarks.md", ROOT / "README.md"]
PLACE = re.compile(r"^<!-- (?!end)(\S+) -->\n(.*?)^<!-- end -->$", re.MULTILINE | re.DOTALL)
# The tables whose lines each plot shows, side by side.
PLOTS = {
    "latency": ["latency-shm-2", "latency-shm-2-touch"],
    "allreduce": ["allreduce-shm-2", "allreduce-tcp-2"],
}
COLOURS = {"registered": "#0072b2", "foreign": "#d55e00", "touch": "#cc79a7", "view": "#009e73"}
# The table and line that each row of the README's table repeats.
HEADLINE = {
    "Send, ordinary memory": ("latency-shm-2", "foreign"),
    "Send, registered memory": ("latency-shm-2", "registered"),
    "The same, with every byte written and read": ("latency-shm-2-touch", "touch"),
    "The same, received as a view": ("latency-shm-2-touch", "view"),
    "All-reduce, ordinary memory": ("allreduce-shm-2", "foreign"),
    "All-reduce, registered memory": ("allreduce-shm-2", "registered"),
}

# What the scripts saved, by the table's name.
Saved = dict[str, Any]


def machine() -> str:
    models = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = (models or [platform.machine()])[0]
    cores = len(os.sched_getaffinity(0))
    return f"Each table is from one run on {cores} logical processors ({processor}).\n"


def headline(saved: Saved, old: str) -> str:
    """A row is refreshed when the table that it repeats is."""
    sizes = [show_size(it) for it in SIZES]
    rows: dict[str, Row] = {title: [title, *cells] for title, *cells in cells_of(old)[2:]}
    for title, (name, label) in HEADLINE.items():
        if name in saved:
            line = saved[name]["lines"][label]
            rows[title] = [title, *(line[it]["text"] if it in line else "" for it in sizes)]
    return markdown(["", *sizes], [rows[it] for it in HEADLINE if it in rows])


def cells_of(text: str) -> list[list[str]]:
    lines = (it for it in text.splitlines() if it.startswith("|"))
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]


def losses(page: str) -> str:
    """Lists the rows that have a bold figure. It reads the page, so older tables count too."""
    rows: list[Row] = []
    for name, text in PLACE.findall(page):
        cells = cells_of(text)
        if name == "losses" or not cells:
            continue
        width = cells[0].index("Size") + 1 if "Size" in cells[0] else 1
        lost = [" at ".join(row[:width]) for row in cells if any("**" in it for it in row)]
        if lost:
            rows.append([text.strip().splitlines()[0].removesuffix(":"), ", ".join(lost)])
    return markdown(["Table", "Rows"], rows)


def replaced(page: str, texts: dict[str, str]) -> str:
    def fill(place: re.Match[str]) -> str:
        name = place[1]
        return f"<!-- {name} -->\n\n{texts[name]}\n<!-- end -->" if name in texts else place[0]

    return PLACE.sub(fill, page)


def filled(page: str, saved: Saved) -> str:
    old = dict(PLACE.findall(page))
    stale = [it for it in old if it not in {*saved, "machine", "losses", "headline"}]
    if stale and old["machine"].strip() != machine().strip():
        sys.exit("the page is from another machine, so measure these too: " + ", ".join(stale))
    if stale:
        print("These have no saved results, and stay as they are:", ", ".join(stale))
    texts = {name: f"{it['title']}:\n\n{it['table']}" for name, it in saved.items()}
    texts["machine"] = machine()
    texts["headline"] = headline(saved, old.get("headline", ""))
    page = replaced(page, texts)
    return replaced(page, {"losses": losses(page)})


def draw(tables: list[Any]) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(tables), sharey=True)
    for panel, saved in zip(panels, tables, strict=True):
        panel.axhline(1, color="black", linewidth=1, label="best peer")
        for label, line in saved["lines"].items():
            values = [it["value"] for it in line.values()]
            panel.plot(list(line), values, "o-", color=COLOURS[label], label=label)
        panel.legend(fontsize=8)
        panel.set_title(saved["title"].replace("`", ""), fontsize=8)
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("Time over the best peer's; lower is better")
    return figure


def main() -> None:
    saved = {it.stem: json.loads(it.read_text()) for it in SAVED.glob("*.json")}
    if not saved:
        sys.exit("there are no saved results; `make bench` measures them all")
    # Nothing is written until everything is ready.
    texts = {page: filled(page.read_text(), saved) for page in PAGES}
    figures = {
        name: draw([saved[it] for it in tables])
        for name, tables in PLOTS.items()
        if all(it in saved for it in tables)
    }
    for page, text in texts.items():
        page.write_text(text)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "plots"}):
        for name, figure in figures.items():
            figure.savefig(ROOT / f"docs/{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
