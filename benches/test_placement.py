"""The statistics, on made-up samples. Run it with `python3 -m unittest discover benches`."""

import unittest

from placement import Placement, Sample, compare, contenders, placements, quotient

NEAR = 40.0
FAR = 220.0


def laps(*turns: tuple[float, float], round: int = 0) -> list[Sample]:
    """Samples in successive laps, each given as its time and a probe that did not change."""
    return [Sample(round, lap, it[0], it[1], it[1]) for lap, it in enumerate(turns)]


class Statistics(unittest.TestCase):
    def test_laps_in_different_placements_are_not_paired(self) -> None:
        ours = laps(*[(1, NEAR)] * 8)
        theirs = laps(*[(2, NEAR)] * 3, *[(6, FAR)] * 5)
        (found,) = compare({"ours": ours, "peer": theirs}, "ours", ["peer"])
        self.assertEqual((found.times.ratio, found.times.pairs), (0.5, 3))

    def test_a_sample_whose_placement_changed_is_dropped(self) -> None:
        moved = [Sample(0, 3, 9, NEAR, FAR), Sample(0, 4, 9, FAR, NEAR)]
        samples = {"ours": laps(*[(1, NEAR)] * 3) + moved, "peer": laps(*[(2, NEAR)] * 5)}
        (found,) = compare(samples, "ours", ["peer"])
        self.assertEqual((found.times.high, found.times.pairs), (0.5, 3))

    def test_each_placement_has_its_own_best_peer_at_any_scale(self) -> None:
        for scale in 0.1, 1, 30:
            probes = [scale * it for it in [20] * 3 + [60] * 5 + [200] * 4]
            times = {
                "ours": [1] * 12,
                "a": [2] * 3 + [8] * 5 + [4] * 4,
                "b": [4] * 3 + [5] * 5 + [9] * 4,
            }
            samples = {name: laps(*zip(own, probes, strict=True)) for name, own in times.items()}
            found = [(it.peer, it.times.ratio) for it in compare(samples, "ours", ["a", "b"])]
            self.assertEqual(found, [("b", 0.2), ("a", 0.25), ("a", 0.5)])

    def test_a_slow_peer_does_not_stand_in_for_one_that_was_not_seen(self) -> None:
        samples = {
            "ours": laps(*[(1, NEAR)] * 4),
            "slow": laps(*[(9, NEAR)] * 4),
            "unseen": laps(*[(1, FAR)] * 4),
        }
        self.assertEqual(compare(samples, "ours", ["slow", "unseen"]), [])

    def test_stray_probes_do_not_join_two_placements(self) -> None:
        probes = [NEAR] * 5 + [52, 68, 88, 115, 150, 190] + [FAR] * 5
        found = placements({"ours": laps(*((1, it) for it in probes))})
        self.assertFalse(any(it.has(NEAR) and it.has(FAR) for it in found))

    def test_a_peer_is_hopeless_only_where_it_lost_more_than_once(self) -> None:
        samples = {
            "best": laps((1, NEAR), (1, NEAR), (3, FAR), (3, FAR)),
            "slow": laps((2, NEAR), (2, NEAR)),
            "unlucky": laps((9, NEAR)),
            "close": laps((1.3, NEAR), (1.3, NEAR)),
            "restarted": laps((1.3, NEAR)) + laps((1.3, NEAR), round=1),
        }
        peers = list(samples)
        near = contenders(samples, peers, Placement(NEAR, NEAR))
        self.assertEqual(near, ["best", "unlucky", "close"])
        self.assertEqual(contenders(samples, peers, Placement(FAR, FAR)), peers)

    def test_a_ratio_agrees_with_its_times_and_lies_in_its_spread(self) -> None:
        times = quotient([1, 2, 6, 7, 8], [1, 2, 3, 7, 8])
        self.assertEqual((times.ours, times.theirs, times.ratio), (6, 3, 2))
        self.assertEqual((times.low, times.high), (1, 2))
