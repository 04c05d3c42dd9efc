//! Large tensors, in chunks.
//!
//! Each chunk has one owner on each host, and ownership rotates from chunk to chunk, so that all
//! cores and NICs work. An owner sums its host's parts straight from their memory, adds the sum of the
//! hosts before, and passes that round the ring. The result goes round once more, and each owner gives
//! it to its host's other members. On one host that is a reduce-scatter and an all-gather, and between
//! hosts of one member each it is the usual ring.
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

/// A chunk, with the sum that it becomes, stays in a core's L2 cache.
pub const CHUNK: usize = 256 << 10;
const LEAST_CHUNK: usize = 4 << 10;
const BATCH: usize = 8 << 20;

struct Chunk {
    /// Its bytes in a member's input, and where they start in an output.
    input: Range<usize>,
    output: usize,
    /// The member that has the result first.
    home: usize,
    /// Which member of each other host owns it.
    turn: usize,
}

impl Chunk {
    /// The owner that is so many hosts after the home.
    fn owner(&self, layout: &Layout, ahead: usize) -> usize {
        let count = layout.hosts.len();
        let host = &layout.hosts[(layout.host_of[self.home] + ahead) % count];
        if ahead.is_multiple_of(count) { self.home } else { host[self.turn % host.len()] }
    }

    /// How many hosts this member's is after the home's.
    fn distance(&self, layout: &Layout) -> usize {
        let count = layout.hosts.len();
        (layout.host_of[layout.me] + count - layout.host_of[self.home]) % count
    }

    fn output(&self) -> Range<usize> {
        self.output..self.output + self.input.len()
    }
}

impl Session<'_> {
    pub fn run_in_chunks(&mut self) -> Result<()> {
        let call = self.call;
        let layout = self.wire.layout;
        let size = layout.size();
        let bytes = call.bytes();
        let order = layout.hosts.concat();
        // A batch has a chunk for each member, or two if the next must arrive during the work on
        // the first.
        let depth = if layout.hosts.len() > 1 { 2 } else { 1 };
        let each = if call.kind == Kind::AllGather { bytes } else { bytes.div_ceil(size) };
        let chunk = (each / depth).min(BATCH / size).clamp(LEAST_CHUNK, CHUNK).next_multiple_of(64);
        for batch in 0..each.div_ceil(chunk * depth) {
            self.wire.start_batch()?;
            let slots = (batch * depth..(batch + 1) * depth)
                .flat_map(|row| (0..size).map(move |it| (row, it)));
            let cut = |whole: Range<usize>, index: usize| {
                let start = whole.end.min(whole.start + index * chunk);
                start..whole.end.min(start + chunk)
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
                    Kind::ReduceScatter => row * chunk,
                    Kind::AllToAll => member * each + row * chunk,
                    Kind::AllGather => member * bytes + input.start,
                    _ => input.start,
                };
                Chunk { input, output, home, turn }
            };
            let chunks: Vec<_> = slots.map(describe).filter(|it| !it.input.is_empty()).collect();
            match self.arithmetic {
                Some(arithmetic) => self.reduce(&chunks, arithmetic)?,
                None if call.kind == Kind::AllToAll => self.swap(&chunks)?,
                None => {
                    for chunk in chunks.iter().filter(|chunk| chunk.home == layout.me) {
                        self.forward(chunk, &self.lend(chunk.input.clone())?)?;
                    }
                }
            }
            if matches!(call.kind, Kind::AllReduce | Kind::AllGather | Kind::Broadcast) {
                self.spread(&chunks)?;
            }
        }
        Ok(())
    }

    /// Brings each chunk's result to its home, by way of every host in turn.
    fn reduce(&mut self, chunks: &[Chunk], arithmetic: Arithmetic) -> Result<()> {
        let layout = self.wire.layout;
        let me = layout.me;
        let count = layout.hosts.len();
        // A host's hop for a chunk: the one after the home is first, and the home is last.
        let hop = |chunk: &Chunk| (chunk.distance(layout) + count - 1) % count + 1;
        let mut chunks: Vec<_> = chunks.iter().collect();
        chunks.sort_by_key(|chunk| hop(chunk));
        for chunk in chunks.iter().filter(|chunk| chunk.owner(layout, hop(chunk)) != me) {
            self.wire.send(chunk.owner(layout, hop(chunk)), &self.lend(chunk.input.clone())?)?;
        }
        chunks.retain(|chunk| chunk.owner(layout, hop(chunk)) == me);
        let sources = |chunk: &&Chunk| {
            let len = chunk.input.len();
            let partial = (hop(chunk) > 1)
                .then(|| (chunk.owner(layout, hop(chunk) - 1), arithmetic.partial_bytes(len)));
            let others = layout.neighbours().iter().filter(|&&member| member != me);
            partial.into_iter().chain(others.map(move |&member| (member, len)))
        };
        let mut arrivals = self.wire.receive_all(chunks.iter().flat_map(sources))?;
        for chunk in chunks {
            let len = chunk.input.len();
            let is_last = hop(chunk) == count;
            let partial = (hop(chunk) > 1).then(|| arrivals.next(&self.wire)).transpose()?;
            let theirs = layout
                .neighbours()
                .iter()
                .map(|&it| (it != me).then(|| arrivals.next(&self.wire)).transpose());
            let theirs = theirs.collect::<Result<Vec<_>>>()?;
            let own = &self.input()[chunk.input.clone()];
            let parts: Vec<_> = theirs.iter().map(|part| part.as_deref().unwrap_or(own)).collect();
            let mut sum = BufferMut::new(
                self.wire.endpoint,
                if is_last { len } else { arithmetic.partial_bytes(len) },
            )?;
            arithmetic.fold(&mut sum, partial.as_deref(), &parts, is_last.then_some(layout.size()));
            match (is_last, self.call.kind) {
                (false, _) => self.wire.send(chunk.owner(layout, hop(chunk) + 1), &sum.freeze())?,
                (true, Kind::AllReduce) => self.forward(chunk, &sum.freeze())?,
                (true, _) => copy_bytes(&mut self.output[chunk.output()], &sum),
            }
        }
        Ok(())
    }

    /// Forwards the reduced chunk to the next host and to local ranks.
    fn forward(&mut self, chunk: &Chunk, result: &Buffer) -> Result<()> {
        let layout = self.wire.layout;
        let next = Some(chunk.distance(layout) + 1).filter(|&next| next < layout.hosts.len());
        let others = layout.neighbours().iter().copied().filter(|&member| member != layout.me);
        for member in next.map(|next| chunk.owner(layout, next)).into_iter().chain(others) {
            self.wire.send(member, result)?;
        }
        // A broadcast's root has it there already.
        if self.call.kind != Kind::Broadcast || chunk.home != layout.me {
            copy_bytes(&mut self.output[chunk.output()], result);
        }
        Ok(())
    }

    /// Receives each result whose home is elsewhere, from the previous host or from the local owner.
    fn spread(&mut self, chunks: &[Chunk]) -> Result<()> {
        let layout = self.wire.layout;
        let owns = |chunk: &Chunk| chunk.owner(layout, chunk.distance(layout)) == layout.me;
        let mut chunks: Vec<_> = chunks.iter().filter(|chunk| chunk.home != layout.me).collect();
        chunks.sort_by_key(|chunk| (chunk.distance(layout), !owns(chunk)));
        let source = |it: &&Chunk| {
            (it.owner(layout, it.distance(layout) - usize::from(owns(it))), it.input.len())
        };
        let mut arrivals = self.wire.receive_all(chunks.iter().map(source))?;
        for chunk in chunks {
            let result = arrivals.next(&self.wire)?;
            match owns(chunk) {
                true => self.forward(chunk, &result)?,
                false => copy_bytes(&mut self.output[chunk.output()], &result),
            }
        }
        Ok(())
    }

    /// Gives each chunk to its home, and takes its counterpart from there.
    fn swap(&mut self, chunks: &[Chunk]) -> Result<()> {
        let me = self.wire.layout.me;
        let others = || chunks.iter().filter(|chunk| chunk.home != me);
        for chunk in others() {
            self.wire.send(chunk.home, &self.lend(chunk.input.clone())?)?;
        }
        let mut arrivals =
            self.wire.receive_all(others().map(|chunk| (chunk.home, chunk.input.len())))?;
        for chunk in chunks {
            let bytes = if chunk.home == me {
                self.lend(chunk.input.clone())?
            } else {
                arrivals.next(&self.wire)?
            };
            copy_bytes(&mut self.output[chunk.output()], &bytes);
        }
        Ok(())
    }
}
