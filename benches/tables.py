"""Printing results, and saving them for page.py."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from contest import TARGET
from placement import Quotient, quotient

SAVED = TARGET / "bench"


def figure(value: float) -> str:
    return f"{value:.{0 if value >= 20 else 2 if abs(value) >= 0.02 else 3}f}"


@dataclass(frozen=True)
class Ratio:
    """Our time over another's or, if it `is_gain`, the other's over ours."""

    value: float
    is_gain: bool = False
    # Whether the other is a peer, to which we can lose, and not a limit or ourselves.
    is_race: bool = True
    unit: str = ""
    spread: tuple[float, float] | None = None

    @staticmethod
    def of(times: Quotient, is_gain: bool = False, is_race: bool = True) -> "Ratio":
        return Ratio(times.ratio, is_gain, is_race, spread=(times.low, times.high))

    def is_loss(self) -> bool:
        shown = float(figure(self.value))
        return self.is_race and (shown < 1 if self.is_gain else shown > 1)

    def __str__(self) -> str:
        text = figure(self.value) + self.unit
        text = f"**{text}**" if self.is_loss() else text
        return f"{text} ({'–'.join(map(figure, self.spread))})" if self.spread else text


Row = list[str | Ratio]
# By line and then by size, a time over the best peer's.
Lines = dict[str, dict[str, Ratio]]


def ratio(times: dict[str, list[float]], name: str, other: str, is_gain: bool = False) -> Ratio:
    """The median time of `name` over that of `other`, with the spread over the rounds."""
    return Ratio.of(quotient(times[name], times[other]), is_gain)


def micros(value: float) -> str:
    """To three figures, or to a whole number."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def median(times: list[float]) -> str:
    return micros(statistics.median(times))


def markdown(headings: list[str], rows: list[Row]) -> str:
    lines: list[Sequence[object]] = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def publish(
    name: str | None, title: str, headings: list[str], rows: list[Row], lines: Lines | None = None
) -> None:
    """Prints a table, and saves it under the name by which the docs ask for it, if it has one."""
    table = markdown(headings, rows)
    print(f"\n{title}\n\n{table}", end="", flush=True)
    if name:
        points = {
            label: {size: {"value": it.value, "text": str(it)} for size, it in line.items()}
            for label, line in (lines or {}).items()
        }
        SAVED.mkdir(parents=True, exist_ok=True)
        saved = {"title": title, "table": table, "lines": points}
        (SAVED / f"{name}.json").write_text(json.dumps(saved))
