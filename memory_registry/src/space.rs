//! The free ranges of all chunks: best fit, with neighbours merged, in logarithmic time.

use std::collections::{BTreeMap, BTreeSet};

use tensorlane_tensor::Place;

#[derive(Default)]
pub struct FreeSpace {
    /// (region, offset) to length.
    by_place: BTreeMap<(u64, usize), usize>,
    /// (length, region, offset).
    by_len: BTreeSet<(usize, u64, usize)>,
}

impl FreeSpace {
    /// Carves `len` bytes from the start of the smallest range that has them.
    pub fn take(&mut self, len: usize) -> Option<Place> {
        self.take_within(len, usize::MAX)
    }

    /// As `take`, unless that range is longer than `most`.
    pub fn take_within(&mut self, len: usize, most: usize) -> Option<Place> {
        let &(found, region, offset) =
            self.by_len.range((len, 0, 0)..).next().filter(|it| it.0 <= most)?;
        self.remove(region, offset);
        if found > len {
            self.insert(region, offset + len, found - len);
        }
        Some(Place { region, offset })
    }

    pub fn give(&mut self, Place { region, mut offset }: Place, mut len: usize) {
        len += self.remove(region, offset + len).unwrap_or(0);
        let before = self.by_place.range((region, 0)..(region, offset)).next_back();
        if let Some((&(_, start), &more)) = before.filter(|&(&(_, at), len)| at + len == offset) {
            self.remove(region, start);
            offset = start;
            len += more;
        }
        self.insert(region, offset, len);
    }

    /// Takes a region of `len` bytes out of use, if all of it is free.
    pub fn take_whole(&mut self, region: u64, len: usize) -> bool {
        self.by_place.get(&(region, 0)) == Some(&len) && self.remove(region, 0).is_some()
    }

    fn insert(&mut self, region: u64, offset: usize, len: usize) {
        self.by_place.insert((region, offset), len);
        self.by_len.insert((len, region, offset));
    }

    fn remove(&mut self, region: u64, offset: usize) -> Option<usize> {
        let len = self.by_place.remove(&(region, offset))?;
        self.by_len.remove(&(len, region, offset));
        Some(len)
    }
}
