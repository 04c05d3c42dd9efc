//! Rectangular blocks of a tensor: the shards that ranks publish, and the parts that others want.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tensorlane_base::{Result, ensure};

/// Where a published tensor lies in a larger one, of which other ranks publish the rest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub(crate) offset: Vec<usize>,
    pub(crate) whole: Vec<usize>,
}

impl Shard {
    /// Its first element has the index `offset` in a tensor of the shape `whole`.
    pub fn new(offset: impl Into<Vec<usize>>, whole: impl Into<Vec<usize>>) -> Self {
        Self { offset: offset.into(), whole: whole.into() }
    }

    /// The indexes that it has, if its shape is `dims`.
    pub(crate) fn block(&self, dims: &[usize]) -> Result<Block> {
        Block::within(&self.offset, dims, &self.whole)
    }
}

/// A range of indexes along each axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block(pub SmallVec<[Range<usize>; 4]>);

impl Block {
    pub fn all_of(dims: &[usize]) -> Self {
        Self(dims.iter().map(|&len| 0..len).collect())
    }

    /// The one of the shape `dims` at `offset`, which must fit in a tensor of the shape `whole`.
    pub fn within(offset: &[usize], dims: &[usize], whole: &[usize]) -> Result<Self> {
        let range = |((&start, &len), &size): ((&usize, &usize), &usize)| {
            let end = start.checked_add(len).filter(|&end| end <= size)?;
            Some(start..end)
        };
        let ranges = Option::from_iter(offset.iter().zip(dims).zip(whole).map(range));
        ensure!(
            ranges.is_some() && offset.len() == whole.len() && dims.len() == whole.len(),
            InvalidArgument,
            "a block of the shape {dims:?} at {offset:?} does not fit in a tensor of the shape {whole:?}"
        );
        Ok(Self(ranges.unwrap_or_default()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().any(Range::is_empty)
    }

    pub fn elements(&self) -> usize {
        if self.is_empty() { 0 } else { self.0.iter().map(Range::len).product() }
    }

    /// The indexes that both have, if there are any.
    pub fn overlap(&self, other: &Self) -> Option<Self> {
        let common =
            |(a, b): (&Range<usize>, &Range<usize>)| a.start.max(b.start)..a.end.min(b.end);
        Some(Self(self.0.iter().zip(&other.0).map(common).collect())).filter(|it| !it.is_empty())
    }

    /// The indexes that it has if `from`, which contains it, is moved to `to`.
    pub fn moved(&self, from: &Self, to: &Self) -> Self {
        let axes = self.0.iter().zip(&from.0).zip(&to.0);
        let start = |((it, from), to): ((&Range<usize>, &Range<usize>), &Range<usize>)| {
            let start = it.start - from.start + to.start;
            start..start + it.len()
        };
        Self(axes.map(start).collect())
    }
}

/// Whether any two of these blocks have, along each axis, either the same indexes or none in common.
/// Different blocks of a grid never overlap.
pub fn is_grid(blocks: &[&Block]) -> bool {
    let axes = blocks.first().map_or(0, |it| it.0.len());
    (0..axes).all(|axis| {
        let mut ranges = Vec::from_iter(blocks.iter().map(|it| &it.0[axis]));
        ranges.sort_unstable_by_key(|it| it.start);
        ranges.windows(2).all(|pair| pair[0] == pair[1] || pair[0].end <= pair[1].start)
    })
}
