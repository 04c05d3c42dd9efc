//! Ranges of addresses that may overlap.

use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::Range;

/// Names one range of a [`Ranges`]. Ids are in order of size class and then of address, so a search
/// need look back in each class only by that class's greatest length.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RangeId {
    /// The base-2 logarithm of the length, rounded down.
    class: u32,
    start: usize,
    serial: u64,
}

/// Ranges that are not empty, each with a value.
pub struct Ranges<T> {
    /// Each range's end and value.
    all: BTreeMap<RangeId, (usize, T)>,
    inserted: u64,
}

impl<T> Ranges<T> {
    pub const fn new() -> Self {
        Self { all: BTreeMap::new(), inserted: 0 }
    }

    pub fn insert(&mut self, range: Range<usize>, value: T) -> RangeId {
        self.inserted += 1;
        let class = range.len().checked_ilog2().unwrap_or(0);
        let id = RangeId { class, start: range.start, serial: self.inserted };
        self.all.insert(id, (range.end, value));
        id
    }

    pub fn remove(&mut self, id: RangeId) {
        self.all.remove(&id);
    }

    /// Those that share an address with `range`.
    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &T)> {
        let Range { start, end } = range;
        let first_class_from = |class| {
            self.all.range(RangeId { class, ..RangeId::default() }..).next().map(|it| it.0.class)
        };
        let near = move |class| {
            let longest = usize::MAX >> (usize::BITS - 1 - class);
            let id = |start| RangeId { class, start, serial: 0 };
            self.all.range(id(start.saturating_sub(longest))..id(end))
        };
        successors(first_class_from(0), move |class| first_class_from(class + 1))
            .flat_map(near)
            .map(|(id, (end, value))| (id.start..*end, value))
            .filter(move |(found, _)| found.end > start)
    }

    pub fn overlaps(&self, range: Range<usize>) -> bool {
        self.overlapping(range).next().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_what_a_scan_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random_range = || {
            let start = rng.usize(..1000);
            let longest = 1 << rng.u32(..10);
            start..start + rng.usize(1..=longest)
        };
        let mut ranges = Ranges::new();
        let mut plain = Vec::new();
        for turn in 0..2000 {
            let range = random_range();
            plain.push((ranges.insert(range.clone(), turn), range, turn));
            if plain.len() > 30 {
                ranges.remove(plain.remove(turn % 30).0);
            }
            let wanted = random_range();
            let mut found = Vec::from_iter(ranges.overlapping(wanted.clone()).map(|it| *it.1));
            found.sort_unstable();
            let scanned =
                plain.iter().filter(|it| it.1.start < wanted.end && wanted.start < it.1.end);
            assert_eq!(found, Vec::from_iter(scanned.map(|it| it.2)));
        }
    }
}
