"""The tables of races: a row for each race and size."""

from dataclasses import dataclass

from contest import Contestant, best, show_size
from placement import Comparison, Samples, compare
from tables import Lines, Ratio, Row, markdown, median, micros, publish, ratio
from turns import Race

HEADINGS = [
    "Ours",
    "Size",
    "Our time, µs",
    "Theirs, µs",
    "Best of theirs",
    "Ratio (spread)",
    "Pairs",
    "Probe, ns",
    "In other placements",
]


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    races: list[Race]
    # Whether the others are peers, to which we can lose, and not limits or ourselves.
    is_race: bool = True


def cells(found: list[Comparison], is_race: bool) -> Row:
    if not found:
        return ["", "", "", "too few pairs", "", "", ""]
    first, *others = found
    times = first.times
    elsewhere = (f"{Ratio.of(it.times, is_race=is_race)} at {it.probe:.0f} ns" for it in others)
    row: Row = [micros(times.ours), micros(times.theirs), first.peer]
    row += [Ratio.of(times, is_race=is_race), str(times.pairs), f"{first.probe:.0f}"]
    return [*row, "; ".join(elsewhere)]


def report(table: Table, results: dict[int, Samples], is_whole: bool) -> None:
    """Prints the table, and saves it for the docs if it `is_whole`."""
    rows: list[Row] = []
    lines: Lines = {race.ours.name: {} for race in table.races}
    for race in table.races:
        for size, samples in sorted(results.items()):
            found = compare(samples, race.ours.name, race.peer_names())
            rows.append([race.ours.name, show_size(size), *cells(found, table.is_race)])
            if found:
                lines[race.ours.name][show_size(size)] = Ratio.of(found[0].times)
    publish(table.name if is_whole else None, table.title, HEADINGS, rows, lines)


def print_turns(results: dict[int, Samples]) -> None:
    """Each turn is its time in microseconds and, in brackets, the probes before and after."""
    rows: list[Row] = []
    for size, samples in sorted(results.items()):
        for name, own in sorted(samples.items()):
            turns = (f"{micros(it.micros)} [{it.before:.0f} {it.after:.0f}]" for it in own)
            rows.append([show_size(size), name, ", ".join(turns)])
    print(f"\n{markdown(['Size', 'Contestant', 'Turns'], rows)}", end="")


def publish_against_best(
    name: str,
    title: str,
    times: dict[str, list[float]],
    ours: list[Contestant],
    peers: list[Contestant],
) -> None:
    """For contestants that are measured in rounds, and not in turns."""
    peer = best(times, peers)
    rows: list[Row] = [
        [it.name, median(times[it.name]), median(times[peer]), peer, ratio(times, it.name, peer)]
        for it in ours
    ]
    headings = ["Ours", "Our time, µs", "Theirs, µs", "Best of theirs", "Ratio (spread)"]
    publish(name, title, headings, rows)
