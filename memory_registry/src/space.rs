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
        self.take_if(len, usize::MAX, |_| true)
    }

    /// As `take`, of the ranges that are at most `most` long and whose region is `eligible`.
    pub fn take_if(
        &mut self,
        len: usize,
        most: usize,
        eligible: impl Fn(u64) -> bool,
    ) -> Option<Place> {
        let mut fitting = self.by_len.range((len, 0, 0)..).take_while(|it| it.0 <= most);
        let &(found, region, offset) = fitting.find(|it| eligible(it.1))?;
        self.remove(region, offset);
        if found > len {
            self.insert(region, offset + len, found - len);
        }
        Some(Place { region, offset })
    }

    /// Moves a region's free ranges to `other`.
    pub fn move_region(&mut self, region: u64, other: &mut Self) {
        while let Some((&(_, offset), &len)) =
            self.by_place.range((region, 0)..(region + 1, 0)).next()
        {
            self.remove(region, offset);
            other.insert(region, offset, len);
        }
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
