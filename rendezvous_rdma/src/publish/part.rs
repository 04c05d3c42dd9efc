//! Which elements of a published tensor to read, and the runs of bytes that they come to.

use std::ops::Range;
use std::sync::Arc;

use tensorlane_base::{Result, ensure, error};
use tensorlane_tensor::{DType, Shape};

/// Some of a tensor: all of it, or chosen indexes along one axis with the whole of every other axis.
///
/// It takes room only for its indexes, however many rows they cut through, and those that are
/// adjacent are read as one.
#[derive(Clone, Debug, Default)]
pub struct Part(Option<Arc<Choice>>);

#[derive(Debug)]
struct Choice {
    axis: usize,
    picks: Vec<Run>,
    /// Whether the destination may have any length along the axis.
    is_placed: bool,
    is_reversed: bool,
}

/// So many indexes, or bytes, that are adjacent at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

impl Run {
    fn absorb(&mut self, next: Self) -> bool {
        let follows = self.from.checked_add(self.len) == Some(next.from)
            && self.to.checked_add(self.len) == Some(next.to);
        self.len += if follows { next.len } else { 0 };
        follows
    }
}

impl Part {
    /// The whole tensor.
    pub fn all() -> Self {
        Self(None)
    }

    /// The indexes in `range` along `axis`.
    pub fn slice(axis: usize, range: Range<usize>) -> Self {
        let picks = vec![Run { from: range.start, to: 0, len: range.len() }];
        Self(Some(Arc::new(Choice {
            axis,
            picks,
            is_placed: false,
            is_reversed: range.start > range.end,
        })))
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
        picks.shrink_to_fit();
        Self(Some(Arc::new(Choice { axis, picks, is_placed, is_reversed: false })))
    }

    /// Whether it may leave some of its destination as it is.
    pub(crate) fn is_placed(&self) -> bool {
        self.0.as_ref().is_some_and(|choice| choice.is_placed)
    }

    /// The shape of what it reads of a tensor of shape `whole`, and the runs for that. `into` is the
    /// shape of the caller's destination, if there is one. `bytes` is the tensor's size.
    pub(crate) fn lay_out(
        &self,
        dtype: DType,
        whole: &Shape,
        bytes: usize,
        into: Option<&[usize]>,
    ) -> Result<(Shape, Runs)> {
        let (shape, runs) = match &self.0 {
            None => (whole.clone(), Runs { whole: bytes, ..Runs::default() }),
            Some(choice) => choice.lay_out(dtype, whole, into)?,
        };
        let wrong = into.filter(|dims| **dims != *shape);
        let wrong = wrong.map(|dims| {
            error!(InvalidArgument, "it has the shape {shape}, but the destination has {dims:?}")
        });
        wrong.map_or(Ok((shape, runs)), Err)
    }
}

impl Choice {
    fn lay_out(
        self: &Arc<Self>,
        dtype: DType,
        whole: &Shape,
        into: Option<&[usize]>,
    ) -> Result<(Shape, Runs)> {
        let Self { axis, picks, .. } = &**self;
        let mut dims = whole.to_vec();
        let width = dtype
            .size()
            .ok_or_else(|| error!(InvalidArgument, "strings can be read only whole"))?;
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
        let shape = Shape::new(&dims)?.with_fields(whole.fields());
        let bytes = shape.bytes(dtype)?;
        if bytes == 0 || whole.elements() == 0 || picks.is_empty() {
            return Ok((shape, Runs::default()));
        }
        if dims[*axis] == size && picks[..] == [Run { from: 0, to: 0, len: size }] {
            return Ok((shape, Runs { whole: bytes, ..Runs::default() }));
        }
        let rows = dims[..*axis].iter().product();
        let block = dims[axis + 1..].iter().product::<usize>() * width;
        Ok((
            shape,
            Runs {
                choice: Some(self.clone()),
                rows,
                block,
                sizes: (size, dims[*axis]),
                ..Runs::default()
            },
        ))
    }
}

/// The runs of bytes of a part, made as they are needed.
#[derive(Default)]
pub struct Runs {
    /// The bytes of the one run, if it is the whole tensor.
    whole: usize,
    choice: Option<Arc<Choice>>,
    /// The product of the axes before the chosen one, and the bytes of one index along it.
    rows: usize,
    block: usize,
    /// The length of that axis in the tensor and in the destination.
    sizes: (usize, usize),
    row: usize,
    pick: usize,
    /// What is left of a run that was too long.
    rest: Option<Run>,
}

impl Runs {
    /// The next run, or as much of it as `most` bytes, which is not 0.
    #[inline]
    pub fn next_within(&mut self, most: usize) -> Option<Run> {
        let run = self.rest.take().or_else(|| self.next_whole())?;
        if run.len > most {
            self.rest = Some(Run { from: run.from + most, to: run.to + most, len: run.len - most });
        }
        Some(Run { len: run.len.min(most), ..run })
    }

    #[inline]
    fn next_whole(&mut self) -> Option<Run> {
        let Some(choice) = self.choice.as_ref().filter(|_| self.row < self.rows) else {
            return Some(Run { from: 0, to: 0, len: std::mem::take(&mut self.whole) })
                .filter(|it| it.len > 0);
        };
        let Run { from, to, len } = choice.picks[self.pick];
        let row = self.row;
        (self.row, self.pick) =
            if self.pick + 1 == choice.picks.len() { (row + 1, 0) } else { (row, self.pick + 1) };
        let [from, to, len] =
            [row * self.sizes.0 + from, row * self.sizes.1 + to, len].map(|it| it * self.block);
        Some(Run { from, to, len })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(part: Part, dims: &[usize], into: Option<&[usize]>) -> Result<Vec<[usize; 3]>> {
        let shape = Shape::new(dims)?;
        let mut runs = part.lay_out(DType::U8, &shape, shape.elements(), into)?.1;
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
