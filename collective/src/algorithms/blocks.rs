//! Which elements are whose.

use std::ops::Range;

use smallvec::SmallVec;
use tensorlane_base::Result;

use super::wire::Wire;

/// A block for each member, one after another.
#[derive(Clone, Copy)]
pub enum Blocks<'a> {
    /// So many elements, shared as equally as can be among so many members.
    Even(usize, usize),
    /// Where each starts, and then where the last ends.
    Offsets(&'a [usize]),
}

impl Blocks<'_> {
    #[inline]
    pub fn of(self, member: usize) -> Range<usize> {
        self.start(member)..self.start(member + 1)
    }

    #[inline]
    fn start(self, member: usize) -> usize {
        match self {
            Self::Even(len, members) => len / members * member + len % members * member / members,
            Self::Offsets(offsets) => offsets[member],
        }
    }

    /// The length of the longest.
    pub fn longest(self) -> usize {
        match self {
            Self::Even(len, members) => len.div_ceil(members),
            Self::Offsets(offsets) => offsets.windows(2).map(|it| it[1] - it[0]).max().unwrap_or(0),
        }
    }
}

/// Piece `index` of a range that is cut in pieces of `len`. It is empty past the end.
#[inline]
pub fn cut(whole: Range<usize>, len: usize, index: usize) -> Range<usize> {
    let start = whole.end.min(whole.start + index * len);
    start..whole.end.min(start + len)
}

/// One unit's block for each host.
#[derive(Clone, Copy)]
pub enum Shares<'a> {
    /// Equal parts of the elements from `start`.
    Even { start: usize, parts: Blocks<'a> },
    /// Piece `row` of the block of each host's member in `lane`. A host without one has none.
    Rows { hosts: &'a [Vec<usize>], blocks: Blocks<'a>, lane: usize, row: usize, len: usize },
}

/// Ranges, none of which starts where the one before it ends.
pub type Runs = SmallVec<[Range<usize>; 2]>;

impl Shares<'_> {
    #[inline]
    pub fn of(self, host: usize) -> Range<usize> {
        match self {
            Self::Even { start, parts } => start + parts.start(host)..start + parts.start(host + 1),
            Self::Rows { hosts, blocks, lane, row, len } => {
                hosts[host].get(lane).map_or(0..0, |&member| cut(blocks.of(member), len, row))
            }
        }
    }

    /// The shares of `count` of the `hosts` from `first`, going round from the last to host 0.
    pub fn runs(self, hosts: usize, first: usize, count: usize) -> Runs {
        let first = first % hosts;
        let before_end = count.min(hosts - first);
        let mut runs = Runs::new();
        for span in [first..first + before_end, 0..count - before_end] {
            match self {
                Self::Even { start, parts } => {
                    add(&mut runs, start + parts.start(span.start)..start + parts.start(span.end));
                }
                Self::Rows { .. } => span.for_each(|host| add(&mut runs, self.of(host))),
            }
        }
        runs
    }
}

/// Appends a range, as a part of the last if it can be.
#[inline]
pub fn add(runs: &mut Runs, range: Range<usize>) {
    match runs.last_mut() {
        _ if range.is_empty() => {}
        Some(last) if last.end == range.start => last.end = range.end,
        _ => runs.push(range),
    }
}

pub fn total(runs: &Runs) -> usize {
    runs.iter().map(Range::len).sum()
}

/// Up to so many runs go as a message each, which saves copying them into one.
const SENT_APART: usize = 2;

/// Some of the input, as one piece.
pub fn gather_input<W: Wire>(wire: W, runs: Runs) -> Result<W::Piece> {
    wire.concat(&Vec::from_iter(runs.into_iter().map(|run| wire.input(run))))
}

/// Sends some of the output, for [`recv_runs`].
pub fn send_runs<W: Wire>(
    wire: W,
    to: impl Iterator<Item = usize> + Clone,
    runs: Runs,
) -> Result<()> {
    let is_apart = runs.len() <= SENT_APART;
    let mut pieces = runs.into_iter().map(|run| wire.output(run));
    match is_apart {
        true => pieces.try_for_each(|piece| wire.send(to.clone(), &piece)),
        false => wire.send(to, &wire.concat(&Vec::from_iter(pieces))?),
    }
}

pub async fn recv_runs<W: Wire>(wire: W, from: usize, runs: Runs) -> Result<()> {
    if runs.len() > SENT_APART {
        return store_runs(wire, &wire.recv(from, total(&runs)).await?, runs);
    }
    for run in runs {
        wire.recv_into(from, run).await?;
    }
    Ok(())
}

/// Spreads a piece over some of the output.
pub fn store_runs<W: Wire>(wire: W, piece: &W::Piece, runs: Runs) -> Result<()> {
    let mut at = 0;
    for run in runs {
        wire.store(run.start, &wire.slice(piece, at..at + run.len()))?;
        at += run.len();
    }
    Ok(())
}
