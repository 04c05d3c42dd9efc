//! Which elements of a published tensor to read.

use std::ops::Range;
use std::sync::Arc;

use tensorlane_base::{Result, ensure, error};
use tensorlane_tensor::{DType, Shape};

use super::block::Block;
use super::runs::{Picks, Run, Runs};

/// Some of a tensor: all of it, a rectangular block, or chosen indexes along one axis with the whole of
/// every other axis.
///
/// It takes room only for its indexes, however many rows they cut through, and those that are
/// adjacent are read as one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Part(Kind);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Kind {
    #[default]
    All,
    Choice(Choice),
    Block {
        offset: Vec<usize>,
        dims: Vec<usize>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Choice {
    axis: usize,
    picks: Arc<[Run]>,
    /// Whether the destination may have any length along the axis.
    is_placed: bool,
    is_reversed: bool,
}

impl Part {
    /// The whole tensor.
    pub fn all() -> Self {
        Self(Kind::All)
    }

    /// The indexes in `range` along `axis`.
    pub fn slice(axis: usize, range: Range<usize>) -> Self {
        let picks = [Run { from: range.start, to: 0, len: range.len() }].into();
        let is_reversed = range.start > range.end;
        Self(Kind::Choice(Choice { axis, picks, is_placed: false, is_reversed }))
    }

    /// The elements from the index `offset` on, as many along each axis as `shape` says.
    pub fn at(offset: impl Into<Vec<usize>>, shape: impl Into<Vec<usize>>) -> Self {
        Self(Kind::Block { offset: offset.into(), dims: shape.into() })
    }

    /// These indexes along `axis`, one after another in the result.
    pub fn blocks(axis: usize, indexes: impl IntoIterator<Item = usize>) -> Self {
        Self::of_pairs(axis, indexes.into_iter().zip(0..), false)
    }

    /// For each pair, the first index along `axis` goes to the second in the destination. That may
    /// have any length along the axis, and the rest of it is left as it is.
    pub fn placed_blocks(axis: usize, pairs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        Self::of_pairs(axis, pairs.into_iter(), true)
    }

    fn of_pairs(axis: usize, pairs: impl Iterator<Item = (usize, usize)>, is_placed: bool) -> Self {
        let mut picks = Vec::from_iter(pairs.map(|(from, to)| Run { from, to, len: 1 }));
        picks.sort_unstable_by_key(|it| it.to);
        picks.dedup_by(|next, last| last.absorb(*next));
        Self(Kind::Choice(Choice { axis, picks: picks.into(), is_placed, is_reversed: false }))
    }

    /// Whether it may leave some of its destination as it is.
    pub(crate) fn is_placed(&self) -> bool {
        matches!(&self.0, Kind::Choice(choice) if choice.is_placed)
    }

    /// Checks it against a tensor of the shape `whole`, and gives the shape of its destination. `into` is
    /// that of the caller's, if there is one.
    pub(crate) fn shape_in(
        &self,
        dtype: DType,
        whole: &Shape,
        into: Option<&[usize]>,
    ) -> Result<Shape> {
        let is_cut = self.0 != Kind::All;
        ensure!(
            !is_cut || dtype != DType::String,
            InvalidArgument,
            "strings can be read only whole"
        );
        let shape = match &self.0 {
            Kind::All => whole.clone(),
            Kind::Choice(choice) => choice.shape_in(dtype, whole, into)?,
            Kind::Block { offset, dims } => {
                Block::within(offset, dims, whole)?;
                ensure!(
                    dtype != DType::Record || dims.last() == whole.last(),
                    InvalidArgument,
                    "the last axis of {dtype}{whole} is the bytes of a record, which can be read only whole"
                );
                Shape::new(dims)?.with_fields(whole.fields())
            }
        };
        match into.filter(|dims| **dims != *shape) {
            Some(dims) => Err(error!(
                InvalidArgument,
                "it has the shape {shape}, but the destination has {dims:?}"
            )),
            None => Ok(shape),
        }
    }

    /// The blocks that it takes of a tensor of the shape `whole`, each with its place in the destination. It
    /// must have been checked against that.
    pub(crate) fn moves(&self, whole: &[usize]) -> Result<Vec<(Block, Block)>> {
        let all = Block::all_of(whole);
        Ok(match &self.0 {
            Kind::All => vec![(all.clone(), all)],
            Kind::Block { offset, dims } => {
                vec![(Block::within(offset, dims, whole)?, Block::all_of(dims))]
            }
            Kind::Choice(Choice { axis, picks, .. }) => {
                let at = |start, len| {
                    let mut block = all.clone();
                    block.0[*axis] = start..start + len;
                    block
                };
                picks.iter().map(|it| (at(it.from, it.len), at(it.to, it.len))).collect()
            }
        })
    }

    /// Its runs in a tensor of the shape `whole` and of so many `bytes`. `shape` is from
    /// [`shape_in`](Self::shape_in).
    pub(crate) fn runs(&self, whole: &Shape, bytes: usize, shape: &Shape) -> Result<Runs> {
        if self.0 == Kind::All || bytes == 0 {
            return Ok(Runs::whole(bytes));
        }
        let width = bytes / whole.elements();
        let Kind::Choice(Choice { axis, picks, .. }) = &self.0 else {
            let (from, to) = &self.moves(whole)?[0];
            return Ok(Runs::of_block((from, whole), (to, shape), width));
        };
        let size = whole[*axis];
        if shape.elements() == 0 || picks.is_empty() {
            return Ok(Runs::whole(0));
        }
        if shape[*axis] == size && picks[..] == [Run { from: 0, to: 0, len: size }] {
            return Ok(Runs::whole(bytes));
        }
        Ok(Runs::of_picks(Picks {
            picks: picks.clone(),
            rows: whole[..*axis].iter().product(),
            block: whole[axis + 1..].iter().product::<usize>() * width,
            sizes: (size, shape[*axis]),
            row: 0,
            pick: 0,
        }))
    }
}

impl Choice {
    fn shape_in(&self, dtype: DType, whole: &Shape, into: Option<&[usize]>) -> Result<Shape> {
        let Self { axis, picks, .. } = self;
        let mut dims = whole.to_vec();
        let &size = dims
            .get(*axis)
            .ok_or_else(|| error!(InvalidArgument, "{dtype}{whole} has no axis {axis}"))?;
        ensure!(
            dtype != DType::Record || axis + 1 < dims.len(),
            InvalidArgument,
            "axis {axis} of {dtype}{whole} is the bytes of a record, which can be read only whole"
        );
        ensure!(!self.is_reversed, InvalidArgument, "the slice ends before it starts");
        let check = |end: fn(&Run) -> usize, size: usize, of: &str| {
            let past = picks.iter().map(|it| end(it).saturating_add(it.len)).max().unwrap_or(0);
            ensure!(
                past <= size,
                InvalidArgument,
                "index {} is past {of} axis {axis}, which has {size}",
                past - 1
            );
            Ok(())
        };
        check(|it| it.from, size, "its")?;
        dims[*axis] = picks.iter().map(|it| it.len).sum();
        if self.is_placed {
            let into =
                into.ok_or_else(|| error!(InvalidArgument, "placed blocks need a destination"))?;
            dims[*axis] = into.get(*axis).copied().unwrap_or(0);
            check(|it| it.to, dims[*axis], "the destination's")?;
            let twice = picks.windows(2).find(|pair| pair[0].to + pair[0].len > pair[1].to);
            twice.map_or(Ok(()), |pair| {
                Err(error!(InvalidArgument, "two blocks go to index {}", pair[1].to))
            })?;
        }
        Ok(Shape::new(&dims)?.with_fields(whole.fields()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(part: Part, dims: &[usize], into: Option<&[usize]>) -> Result<Vec<[usize; 3]>> {
        let shape = Shape::new(dims)?;
        let mut runs =
            part.runs(&shape, shape.elements(), &part.shape_in(DType::U8, &shape, into)?)?;
        Ok(std::iter::from_fn(|| runs.next_within(100))
            .map(|it| [it.from, it.to, it.len])
            .collect())
    }

    #[test]
    fn adjacent_blocks_merge_and_long_runs_are_cut() {
        let found = |part, into| runs(part, &[2, 5, 15], into).unwrap();
        assert_eq!(found(Part::slice(2, 0..15), None), [[0, 0, 100], [100, 100, 50]]);
        assert_eq!(
            found(Part::blocks(1, [3, 4, 0]), None),
            [[45, 0, 30], [0, 30, 15], [120, 45, 30], [75, 75, 15]]
        );
        let placed = Part::placed_blocks(1, [(2, 8), (1, 7)]);
        assert_eq!(found(placed, Some(&[2, 10, 15])), [[15, 105, 30], [90, 255, 30]]);
        assert!(
            found(Part::slice(1, 5..5), None).is_empty()
                && found(Part::placed_blocks(0, []), Some(&[9, 5, 15])).is_empty()
        );
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        let huge = usize::MAX;
        for (part, into, words) in [
            (Part::slice(2, 0..1), None, "no axis 2"),
            (Part::slice(1, Range { start: 2, end: 1 }), None, "ends before"),
            (Part::slice(1, 0..huge), None, "past its axis 1"),
            (Part::blocks(0, [huge, 0]), None, "past its axis 0"),
            (Part::at([1, 1], [1, huge]), None, "does not fit"),
            (Part::at([0], [1]), None, "does not fit"),
            (Part::all(), Some(&[3, 2][..]), "the destination has [3, 2]"),
            (Part::placed_blocks(0, [(0, 0)]), None, "need a destination"),
            (Part::placed_blocks(0, [(0, huge)]), Some(&[4, 3]), "the destination's axis 0"),
            (Part::placed_blocks(0, [(0, 1), (1, 1)]), Some(&[4, 3]), "two blocks go to index 1"),
            (Part::placed_blocks(0, [(0, 1)]), Some(&[4, 2]), "the destination has [4, 2]"),
        ] {
            let error = runs(part, &[2, 3], into).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
