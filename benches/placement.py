"""Comparing times that were taken while the two cores were equally far apart.

A probe is the time that a cache line takes to cross between the cores. Probes are compared only
with each other, so a machine may have any number of placements, at any distances.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, quantiles

# The probes of one placement are within this factor of each other.
WIDTH = 1.4
FEWEST_PAIRS = 3
# A peer is left out once its fastest sample is this many times another peer's median. A process
# can be unlucky in its memory, so the margin is wide until the peer has been restarted.
MARGIN_IN_ONE_ROUND = 1.5
MARGIN_OVER_ROUNDS = 1.1


@dataclass(frozen=True)
class Sample:
    """One turn of a contestant, with the probes on either side of it."""

    round: int
    lap: int
    micros: float
    before: float
    after: float


Samples = Mapping[str, Sequence[Sample]]


@dataclass(frozen=True)
class Placement:
    low: float
    high: float

    def select(self, samples: Iterable[Sample]) -> list[Sample]:
        """The samples that both began and ended in this placement."""
        return [it for it in samples if self.has(it.before) and self.has(it.after)]

    def has(self, probe: float) -> bool:
        return self.low <= probe <= self.high


@dataclass(frozen=True)
class Quotient:
    """Two median times, and the middle half of the ratios of the pairs that they come from."""

    ours: float
    theirs: float
    low: float
    high: float
    pairs: int

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


@dataclass(frozen=True)
class Comparison:
    peer: str
    probe: float
    times: Quotient


def quotient(ours: Sequence[float], theirs: Sequence[float]) -> Quotient:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    quartiles = quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios
    # A quotient of medians can fall outside the quartiles of the quotients.
    spread = [*quartiles, median(ours) / median(theirs)]
    return Quotient(median(ours), median(theirs), min(spread), max(spread), len(ratios))


def placements(samples: Samples, *more_probes: float) -> list[Placement]:
    """Takes the densest range of probes again and again, so strays cannot join two placements."""
    every = [it for own in samples.values() for it in own]
    left = sorted([*(it.before for it in every), *(it.after for it in every), *more_probes])
    found: list[Placement] = []
    while left:
        low = max(left, key=lambda it: bisect_right(left, it * WIDTH) - bisect_left(left, it))
        start = bisect_left(left, low)
        end = bisect_right(left, low * WIDTH)
        found.append(Placement(low, left[end - 1]))
        del left[start:end]
    return found


def contenders(samples: Samples, peers: Sequence[str], placement: Placement) -> list[str]:
    """The peers that may yet be the best in this placement. Other placements say nothing of it."""
    seen = {peer: placement.select(samples.get(peer, [])) for peer in peers}
    judged = {peer: own for peer, own in seen.items() if len(own) > 1}
    fastest = min((median(it.micros for it in own) for own in judged.values()), default=0)

    def is_hopeless(own: list[Sample]) -> bool:
        was_restarted = len({it.round for it in own}) > 1
        margin = MARGIN_OVER_ROUNDS if was_restarted else MARGIN_IN_ONE_ROUND
        return min(it.micros for it in own) > fastest * margin

    return [peer for peer in peers if peer not in judged or not is_hopeless(judged[peer])]


def paired(samples: Samples, ours: str, peer: str, placement: Placement) -> Comparison | None:
    """Compares the laps in which both had this placement, if there are enough."""
    theirs = {(it.round, it.lap): it.micros for it in placement.select(samples.get(peer, []))}
    own = [it for it in placement.select(samples.get(ours, [])) if (it.round, it.lap) in theirs]
    if len(own) < FEWEST_PAIRS:
        return None
    times = quotient([it.micros for it in own], [theirs[it.round, it.lap] for it in own])
    return Comparison(peer, median(it.before for it in own), times)


def compare(samples: Samples, ours: str, peers: Sequence[str]) -> list[Comparison]:
    """Our time beside the best peer's in each placement, starting with the one with most pairs.

    A placement is left out if any contender has too few pairs there, since it may be the best.
    """
    found: list[Comparison] = []
    for placement in placements(samples):
        each = [
            paired(samples, ours, it, placement) for it in contenders(samples, peers, placement)
        ]
        if all(each):
            found.append(max(filter(None, each), key=lambda it: it.times.ratio))
    return sorted(found, key=lambda it: -it.times.pairs)
