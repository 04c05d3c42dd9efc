"""Printing results, and saving them for page.py."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from contest import TARGET

SAVED = TARGET / "bench"


@dataclass(frozen=True)
class Ratio:
    """Our time over another's or, if it `is_gain`, the other's over ours."""

    value: float
    is_gain: bool = False
    # Whether the other is a peer, to which we can lose, and not a limit or ourselves.
    is_race: bool = True
    unit: str = ""

    def is_loss(self) -> bool:
        shown = float(self.figure())
        return self.is_race and (shown < 1 if self.is_gain else shown > 1)

    def figure(self) -> str:
        return f"{self.value:.{0 if self.value >= 20 else 2 if abs(self.value) >= 0.02 else 3}f}"

    def __str__(self) -> str:
        text = self.figure() + self.unit
        return f"**{text}**" if self.is_loss() else text


Row = list[str | Ratio]
# By line and then by size, a time over the best peer's.
Lines = dict[str, dict[str, float]]


def median(times: list[float]) -> str:
    """To three figures, or to a whole number."""
    value = statistics.median(times)
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def markdown(headings: list[str], rows: list[Row]) -> str:
    lines: list[Sequence[object]] = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def publish(
    name: str, title: str, headings: list[str], rows: list[Row], lines: Lines | None = None
) -> None:
    """Prints a table, and saves it under the name by which the docs ask for it."""
    table = markdown(headings, rows)
    print(f"\n{title}\n\n{table}", end="", flush=True)
    lost = {
        heading: [str(row[0]) for row in rows if isinstance(it := row[at], Ratio) and it.is_loss()]
        for at, heading in enumerate(headings)
    }
    saved = {"title": title, "table": table, "lost": lost, "lines": lines}
    SAVED.mkdir(parents=True, exist_ok=True)
    (SAVED / f"{name}.json").write_text(json.dumps(saved))
