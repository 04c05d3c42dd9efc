//! Large tensors, in pieces.
//!
//! Each piece has one keeper on each island, and the keepers take turns from piece to piece, so
//! that all cores and NICs work. A keeper sums its island's parts straight from their memory, adds
//! the sum of the islands before, and passes that round the ring; the result goes round once more,
//! and each keeper shows it to its island. On one island that is a reduce-scatter and an
//! all-gather, and between islands of one member each it is the usual ring.
//!
//! All members go through the batches, and the hops of each, in the same order, and a hop needs
//! only what earlier ones sent. So none can wait for another in a circle.

use std::ops::Range;

use tensorlane_base::Result;
use tensorlane_tensor::{Buffer, BufferMut, copy_bytes};

use crate::arithmetic::Arithmetic;
use crate::call::Kind;
use crate::layout::Layout;
use crate::session::Session;

/// A piece, with the sum that it becomes, stays in a core's second cache.
pub const PIECE: usize = 256 << 10;
const LEAST_PIECE: usize = 4 << 10;
const BATCH: usize = 8 << 20;

struct Piece {
    /// Its bytes in a member's input, and where they start in an output.
    input: Range<usize>,
    output: usize,
    /// The member that has the result first.
    home: usize,
    /// Which member of each other island keeps it.
    turn: usize,
}

impl Piece {
    /// The keeper that is so many islands after the home.
    fn keeper(&self, layout: &Layout, ahead: usize) -> usize {
        let count = layout.islands.len();
        let island = &layout.islands[(layout.island_of[self.home] + ahead) % count];
        if ahead.is_multiple_of(count) { self.home } else { island[self.turn % island.len()] }
    }

    /// How many islands this member's is after the home's.
    fn distance(&self, layout: &Layout) -> usize {
        let count = layout.islands.len();
        (layout.island_of[layout.me] + count - layout.island_of[self.home]) % count
    }

    fn output(&self) -> Range<usize> {
        self.output..self.output + self.input.len()
    }
}

impl Session<'_> {
    pub fn run_in_pieces(&mut self) -> Result<()> {
        let call = self.call;
        let layout = self.wire.layout;
        let size = layout.size();
        let bytes = call.bytes();
        let order = layout.islands.concat();
        // A batch has a piece for each member, or two if the next must arrive during the work on
        // the first.
        let depth = if layout.islands.len() > 1 { 2 } else { 1 };
        let each = if call.kind == Kind::AllGather { bytes } else { bytes.div_ceil(size) };
        let piece = (each / depth).min(BATCH / size).clamp(LEAST_PIECE, PIECE).next_multiple_of(64);
        for batch in 0..each.div_ceil(piece * depth) {
            self.wire.start_batch()?;
            let slots = (batch * depth..(batch + 1) * depth)
                .flat_map(|row| (0..size).map(move |it| (row, it)));
            let cut = |whole: Range<usize>, index: usize| {
                let start = whole.end.min(whole.start + index * piece);
                start..whole.end.min(start + piece)
            };
            let describe = |(row, place): (usize, usize)| {
                let member = order[place];
                let turn = row * size + place;
                let (input, home) = match call.kind {
                    Kind::Reduce | Kind::Broadcast => (cut(0..bytes, turn), call.root),
                    Kind::ReduceScatter | Kind::AllToAll => {
                        (cut(call.part(member, size), row), member)
                    }
                    Kind::AllGather => (cut(0..bytes, row), member),
                    _ => (cut(0..bytes, turn), member),
                };
                let output = match call.kind {
                    Kind::ReduceScatter => row * piece,
                    Kind::AllToAll => member * each + row * piece,
                    Kind::AllGather => member * bytes + input.start,
                    _ => input.start,
                };
                Piece { input, output, home, turn }
            };
            let pieces: Vec<_> = slots.map(describe).filter(|it| !it.input.is_empty()).collect();
            match self.arithmetic {
                Some(arithmetic) => self.reduce(&pieces, arithmetic)?,
                None if call.kind == Kind::AllToAll => self.swap(&pieces)?,
                None => {
                    for piece in pieces.iter().filter(|piece| piece.home == layout.me) {
                        self.pass_on(piece, &self.lend(piece.input.clone())?)?;
                    }
                }
            }
            if matches!(call.kind, Kind::AllReduce | Kind::AllGather | Kind::Broadcast) {
                self.spread(&pieces)?;
            }
        }
        Ok(())
    }

    /// Brings each piece's result to its home, by way of every island in turn.
    fn reduce(&mut self, pieces: &[Piece], arithmetic: Arithmetic) -> Result<()> {
        let layout = self.wire.layout;
        let me = layout.me;
        let count = layout.islands.len();
        // An island's hop for a piece: the one after the home is first, and the home is last.
        let hop = |piece: &Piece| (piece.distance(layout) + count - 1) % count + 1;
        let mut pieces: Vec<_> = pieces.iter().collect();
        pieces.sort_by_key(|piece| hop(piece));
        for piece in pieces.iter().filter(|piece| piece.keeper(layout, hop(piece)) != me) {
            self.wire.send(piece.keeper(layout, hop(piece)), &self.lend(piece.input.clone())?)?;
        }
        pieces.retain(|piece| piece.keeper(layout, hop(piece)) == me);
        let sources = |piece: &&Piece| {
            let len = piece.input.len();
            let partial = (hop(piece) > 1)
                .then(|| (piece.keeper(layout, hop(piece) - 1), arithmetic.partial_bytes(len)));
            let others = layout.neighbours().iter().filter(|&&member| member != me);
            partial.into_iter().chain(others.map(move |&member| (member, len)))
        };
        let mut arrivals = self.wire.receive_all(pieces.iter().flat_map(sources))?;
        for piece in pieces {
            let len = piece.input.len();
            let is_last = hop(piece) == count;
            let partial = (hop(piece) > 1).then(|| arrivals.next(&self.wire)).transpose()?;
            let theirs = layout
                .neighbours()
                .iter()
                .map(|&it| (it != me).then(|| arrivals.next(&self.wire)).transpose());
            let theirs = theirs.collect::<Result<Vec<_>>>()?;
            let own = &self.input()[piece.input.clone()];
            let parts: Vec<_> = theirs.iter().map(|part| part.as_deref().unwrap_or(own)).collect();
            let mut sum = BufferMut::new(
                self.wire.endpoint,
                if is_last { len } else { arithmetic.partial_bytes(len) },
            )?;
            arithmetic.fold(&mut sum, partial.as_deref(), &parts, is_last.then_some(layout.size()));
            match (is_last, self.call.kind) {
                (false, _) => {
                    self.wire.send(piece.keeper(layout, hop(piece) + 1), &sum.freeze())?
                }
                (true, Kind::AllReduce) => self.pass_on(piece, &sum.freeze())?,
                (true, _) => copy_bytes(&mut self.output[piece.output()], &sum),
            }
        }
        Ok(())
    }

    /// What a keeper does with a result.
    fn pass_on(&mut self, piece: &Piece, result: &Buffer) -> Result<()> {
        let layout = self.wire.layout;
        let next = Some(piece.distance(layout) + 1).filter(|&next| next < layout.islands.len());
        let others = layout.neighbours().iter().copied().filter(|&member| member != layout.me);
        for member in next.map(|next| piece.keeper(layout, next)).into_iter().chain(others) {
            self.wire.send(member, result)?;
        }
        // A broadcast's root has it there already.
        if self.call.kind != Kind::Broadcast || piece.home != layout.me {
            copy_bytes(&mut self.output[piece.output()], result);
        }
        Ok(())
    }

    /// Takes each result whose home is elsewhere, from the last island or from this one's keeper.
    fn spread(&mut self, pieces: &[Piece]) -> Result<()> {
        let layout = self.wire.layout;
        let keeps = |piece: &Piece| piece.keeper(layout, piece.distance(layout)) == layout.me;
        let mut pieces: Vec<_> = pieces.iter().filter(|piece| piece.home != layout.me).collect();
        pieces.sort_by_key(|piece| (piece.distance(layout), !keeps(piece)));
        let source = |it: &&Piece| {
            (it.keeper(layout, it.distance(layout) - usize::from(keeps(it))), it.input.len())
        };
        let mut arrivals = self.wire.receive_all(pieces.iter().map(source))?;
        for piece in pieces {
            let result = arrivals.next(&self.wire)?;
            match keeps(piece) {
                true => self.pass_on(piece, &result)?,
                false => copy_bytes(&mut self.output[piece.output()], &result),
            }
        }
        Ok(())
    }

    /// Gives each piece to its home, and takes its counterpart from there.
    fn swap(&mut self, pieces: &[Piece]) -> Result<()> {
        let me = self.wire.layout.me;
        let others = || pieces.iter().filter(|piece| piece.home != me);
        for piece in others() {
            self.wire.send(piece.home, &self.lend(piece.input.clone())?)?;
        }
        let mut arrivals =
            self.wire.receive_all(others().map(|piece| (piece.home, piece.input.len())))?;
        for piece in pieces {
            let bytes = if piece.home == me {
                self.lend(piece.input.clone())?
            } else {
                arrivals.next(&self.wire)?
            };
            copy_bytes(&mut self.output[piece.output()], &bytes);
        }
        Ok(())
    }
}
