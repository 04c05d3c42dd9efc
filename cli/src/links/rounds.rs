//! Puts links in rounds, so that no host has two at once.

/// The pairs of `ends` ends, in rounds in which each end has at most one partner. All pairs take one
/// round fewer than there are ends, if those are even. With a limit, the rounds are spread evenly over
/// those, so that each end meets both near and far ones.
pub fn all_pairs(ends: usize, most_rounds: usize) -> Vec<Vec<[usize; 2]>> {
    // One end stays in the middle, and the others stand in a circle that turns. If the ends are odd,
    // the one in the middle is imaginary.
    let circle = ends.next_multiple_of(2).saturating_sub(1);
    // Each round then leaves an end out, so one round would never measure that.
    let rounds = circle.min(most_rounds.max(1 + ends % 2));
    let round = |number: usize| {
        let turn = number * circle / rounds;
        let across = |step| [(turn + step) % circle, (turn + circle - step) % circle];
        let pairs = (1..=circle / 2).map(across).chain([[turn, circle]]);
        pairs.filter(|it| it[1] < ends).collect()
    };
    (0..rounds).map(round).filter(|it: &Vec<_>| !it.is_empty()).collect()
}

/// Puts any `links` in rounds of at most `width`, and gives their places in that list.
pub fn pack(links: &[[usize; 2]], width: usize) -> Vec<Vec<usize>> {
    let ends = links.iter().flatten().max().map_or(0, |last| last + 1);
    let mut waiting = Vec::from_iter(0..links.len());
    let mut rounds = Vec::new();
    while !waiting.is_empty() {
        let mut is_busy = vec![false; ends];
        let mut round = Vec::new();
        waiting.retain(|&index| {
            let fits = round.len() < width && links[index].iter().all(|&end| !is_busy[end]);
            if fits {
                links[index].iter().for_each(|&end| is_busy[end] = true);
                round.push(index);
            }
            !fits
        });
        rounds.push(round);
    }
    rounds
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn is_disjoint(pairs: &[[usize; 2]]) -> bool {
        BTreeSet::from_iter(pairs.iter().flatten()).len() == 2 * pairs.len()
    }

    #[test]
    fn every_pair_meets_once_in_no_more_rounds_than_there_are_ends() {
        for ends in 0..40 {
            let rounds = all_pairs(ends, usize::MAX);
            assert!(rounds.len() <= ends && rounds.iter().all(|it| is_disjoint(it)));
            let pairs = rounds.concat();
            let distinct = BTreeSet::from_iter(pairs.iter().map(|&[a, b]| (a.min(b), a.max(b))));
            assert_eq!([pairs.len(), distinct.len()], [ends * ends.saturating_sub(1) / 2; 2]);
        }
    }

    #[test]
    fn a_few_rounds_give_each_end_as_many_partners() {
        let pairs = all_pairs(100, 7).concat();
        for end in 0..100 {
            let met = pairs.iter().filter(|it| it.contains(&end)).flatten();
            assert_eq!(BTreeSet::from_iter(met).len(), 1 + 7);
        }
    }

    #[test]
    fn the_fewest_rounds_still_measure_every_end() {
        for ends in 2..12 {
            assert_eq!(BTreeSet::from_iter(all_pairs(ends, 1).concat().concat()).len(), ends);
        }
    }

    #[test]
    fn packed_rounds_are_disjoint_and_narrow() {
        let links = all_pairs(9, 9).concat();
        let rounds = pack(&links, 3);
        assert_eq!(BTreeSet::from_iter(rounds.concat()).len(), links.len());
        for round in rounds {
            let pairs = Vec::from_iter(round.iter().map(|&it| links[it]));
            assert!(pairs.len() <= 3 && is_disjoint(&pairs));
        }
    }
}
