//! The runs of bytes that a read comes to. They are made as they are needed, in the destination's order.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::block::Block;

/// So many indexes, or bytes, that are adjacent at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

impl Run {
    /// Takes in `next`, if that follows it at both ends.
    pub fn absorb(&mut self, next: Self) -> bool {
        let follows = self.from.checked_add(self.len) == Some(next.from)
            && self.to.checked_add(self.len) == Some(next.to);
        self.len += if follows { next.len } else { 0 };
        follows
    }

    fn after(self, len: usize) -> Self {
        Self { from: self.from + len, to: self.to + len, len: self.len - len }
    }
}

/// The same picks of indexes along one axis, in each of a tensor's rows.
pub struct Picks {
    pub picks: Arc<[Run]>,
    /// The product of the axes before that one, and the bytes of one index along it.
    pub rows: usize,
    pub block: usize,
    /// The length of that axis in the tensor and in the destination.
    pub sizes: (usize, usize),
    pub row: usize,
    pub pick: usize,
}

impl Picks {
    #[inline]
    fn next(&mut self) -> Option<Run> {
        let row = Some(self.row).filter(|&row| row < self.rows)?;
        let Run { from, to, len } = self.picks[self.pick];
        self.pick += 1;
        if self.pick == self.picks.len() {
            self.pick = 0;
            self.row += 1;
        }
        let [from, to, len] =
            [row * self.sizes.0 + from, row * self.sizes.1 + to, len].map(|it| it * self.block);
        Some(Run { from, to, len })
    }
}

/// One axis of a block, with the bytes between its indexes at each end.
struct Axis {
    index: usize,
    len: usize,
    from_stride: usize,
    to_stride: usize,
}

/// Runs of one length, one for each index of some axes.
struct Strided {
    next: Option<Run>,
    /// The fastest is first.
    axes: SmallVec<[Axis; 2]>,
}

impl Strided {
    #[inline]
    fn next(&mut self) -> Option<Run> {
        let run = self.next.take()?;
        let mut next = run;
        for axis in &mut self.axes {
            if axis.index + 1 < axis.len {
                axis.index += 1;
                next.from += axis.from_stride;
                next.to += axis.to_stride;
                self.next = Some(next);
                break;
            }
            next.from -= axis.index * axis.from_stride;
            next.to -= axis.index * axis.to_stride;
            axis.index = 0;
        }
        Some(run)
    }
}

enum Pattern {
    None,
    Picks(Picks),
    Strided(Strided),
}

pub struct Runs {
    pattern: Pattern,
    /// What comes before the pattern's next run.
    rest: Option<Run>,
    /// Where in the destination the runs stop, and what is added to their places there.
    end: usize,
    shift: usize,
}

impl Runs {
    fn of(pattern: Pattern) -> Self {
        Self { pattern, rest: None, end: usize::MAX, shift: 0 }
    }

    /// All of a tensor of so many bytes.
    pub fn whole(len: usize) -> Self {
        Self { rest: (len > 0).then_some(Run { from: 0, to: 0, len }), ..Self::of(Pattern::None) }
    }

    pub fn of_picks(picks: Picks) -> Self {
        Self::of(Pattern::Picks(picks))
    }

    /// From a block of one tensor to an equal block of another, each given with its tensor's shape. An
    /// element has `width` bytes.
    pub fn of_block(from: (&Block, &[usize]), to: (&Block, &[usize]), width: usize) -> Self {
        if from.0.is_empty() {
            return Self::whole(0);
        }
        let mut first = Run { from: 0, to: 0, len: width };
        let mut axes = SmallVec::<[Axis; 2]>::new();
        let mut from_stride = width;
        let mut to_stride = width;
        for axis in (0..from.1.len()).rev() {
            let len = from.0.0[axis].len();
            first.from += from.0.0[axis].start * from_stride;
            first.to += to.0.0[axis].start * to_stride;
            if from_stride == first.len && to_stride == first.len {
                first.len *= len;
            } else {
                axes.push(Axis { index: 0, len, from_stride, to_stride });
            }
            from_stride *= from.1[axis];
            to_stride *= to.1[axis];
        }
        Self::of(Pattern::Strided(Strided { next: Some(first), axes }))
    }

    /// From now on gives only what goes to `range` of the destination, as if that were at `start`. Each range
    /// must come after the last.
    pub fn confine(&mut self, range: Range<usize>, start: usize) {
        self.end = range.end;
        self.shift = start.wrapping_sub(range.start);
        let run = std::iter::from_fn(|| self.next_whole()).find(|it| it.to + it.len > range.start);
        self.rest = run.map(|it| it.after(range.start.saturating_sub(it.to)));
    }

    /// The next run, or as much of it as `most` bytes, which is not 0.
    #[inline]
    pub fn next_within(&mut self, most: usize) -> Option<Run> {
        let run = self.next_whole()?;
        let len = run.len.min(most).min(self.end.saturating_sub(run.to));
        if len < run.len {
            self.rest = Some(run.after(len));
        }
        (len > 0).then_some(Run { from: run.from, to: run.to.wrapping_add(self.shift), len })
    }

    #[inline]
    fn next_whole(&mut self) -> Option<Run> {
        self.rest.take().or_else(|| match &mut self.pattern {
            Pattern::None => None,
            Pattern::Picks(picks) => picks.next(),
            Pattern::Strided(strided) => strided.next(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The place of each of a block's elements, in order.
    fn places(block: &Block, dims: &[usize]) -> Vec<usize> {
        let deeper = |places: Vec<usize>, (range, &len): (&Range<usize>, &usize)| {
            places.into_iter().flat_map(|it| range.clone().map(move |at| it * len + at)).collect()
        };
        block.0.iter().zip(dims).fold(vec![0], deeper)
    }

    #[test]
    fn the_runs_of_a_block_are_its_elements_however_they_are_cut() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let dims = Vec::from_iter((0..rng.usize(..5)).map(|_| rng.usize(..4)));
            let [from, to] = [(); 2].map(|()| {
                let offset = Vec::from_iter(dims.iter().map(|_| rng.usize(..4) / 3));
                let whole = dims.iter().zip(&offset).map(|(len, at)| len + at + rng.usize(..4) / 3);
                let whole = Vec::from_iter(whole);
                (Block::within(&offset, &dims, &whole).unwrap(), whole)
            });
            let mut runs = Runs::of_block((&from.0, &from.1), (&to.0, &to.1), 1);
            let step = rng.usize(1..20);
            let skipped = rng.usize(..3) * step;
            let mut found = Vec::new();
            for start in (skipped..to.1.iter().product()).step_by(step) {
                runs.confine(start..start + step, 5);
                while let Some(run) = runs.next_within(3) {
                    found.extend((0..run.len).map(|at| (run.from + at, run.to + at + start - 5)));
                }
            }
            let pairs = places(&from.0, &from.1).into_iter().zip(places(&to.0, &to.1));
            assert_eq!(found, Vec::from_iter(pairs.filter(|it| it.1 >= skipped)));
        }
    }
}
