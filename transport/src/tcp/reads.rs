//! The reader's side of reads: cutting batches into requests, and landing their answers.
//!
//! Each stream's answers come in the order of its requests, so they carry no names.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::ops::Range;

use slab::Slab;
use smallvec::SmallVec;
use tensorlane_base::{Error, Result, ensure};
use tensorlane_tensor::{BufferMut, copy_bytes};

use super::frame::{SMALL, Way};
use super::stream::Stream;
use super::{DEPTH, GATHER, SLICE};
use crate::{Event, Read, Segment, Span};

/// The most batches in flight to one peer.
const BATCHES: usize = 256;

#[derive(Default)]
pub struct Reads {
    batches: Slab<Batch>,
    /// By way: batches with requests still to make, and requests still to be answered.
    unasked: [VecDeque<usize>; 2],
    awaited: [VecDeque<Piece>; 2],
}

struct Batch {
    read: Read,
    /// The segment being asked for, and how much of it has been.
    segment: usize,
    asked: usize,
    /// Bytes that have not landed yet.
    missing: usize,
}

struct Piece {
    batch: usize,
    /// What is still to be filled of the batch's destination.
    into: Range<usize>,
}

impl Reads {
    pub fn has_room(&self) -> bool {
        self.batches.len() < BATCHES
    }

    pub fn destination(&mut self, token: usize) -> Option<&mut BufferMut> {
        let mut reads = self.batches.iter_mut().map(|(_, batch)| &mut batch.read);
        reads.find(|read| read.token == token).map(|read| &mut read.into)
    }

    #[inline]
    pub fn awaits_bulk(&self) -> bool {
        !self.awaited[Way::Bulk as usize].is_empty()
    }

    /// Queues a batch, or gives its completion if it is wrong or empty.
    pub fn add(&mut self, mut read: Read) -> Option<Event> {
        read.segments.retain(|segment| segment.from.len > 0);
        let lengths = read.segments.iter().map(|it| it.within(read.into.len()).map(|it| it.len()));
        match lengths.sum::<Result<usize>>() {
            Ok(missing @ 1..) => {
                let way = if missing <= SMALL { Way::Quick } else { Way::Bulk };
                let batch = self.batches.insert(Batch { read, segment: 0, asked: 0, missing });
                self.unasked[way as usize].push_back(batch);
                None
            }
            ended => Some(read.end(ended.map(drop))),
        }
    }

    /// The next request to make of `way`, for at most `max_read` bytes.
    #[inline]
    pub fn next_request(&mut self, way: Way, max_read: usize) -> Option<Span> {
        let unasked = &mut self.unasked[way as usize];
        let awaited = &mut self.awaited[way as usize];
        let index = *unasked.front().filter(|_| awaited.len() < DEPTH)?;
        let batch = &mut self.batches[index];
        let Segment { from, at } = batch.read.segments[batch.segment];
        let done = batch.asked;
        let len = max_read.min(from.len - done);
        awaited.push_back(Piece { batch: index, into: at + done..at + done + len });
        batch.asked += len;
        if batch.asked == from.len {
            batch.segment += 1;
            batch.asked = 0;
            if batch.segment == batch.read.segments.len() {
                unasked.pop_front();
            }
        }
        Some(Span { offset: from.offset.saturating_add(done), len, ..from })
    }

    /// Takes an answer from the quick stream.
    pub fn handle_answer(&mut self, bytes: &[u8], events: &mut VecDeque<Event>) -> Result<()> {
        let piece = self.awaited[Way::Quick as usize].front();
        let piece = piece.filter(|piece| piece.into.len() == bytes.len()).ok_or_else(unasked)?;
        copy_bytes(&mut self.batches[piece.batch].read.into[piece.into.clone()], bytes);
        self.landed(Way::Quick, bytes.len(), events);
        Ok(())
    }

    /// Reads from the bulk stream straight into the oldest batch. Says whether anything came.
    pub fn receive(&mut self, bulk: &mut Stream, events: &mut VecDeque<Event>) -> Result<bool> {
        let awaited = &self.awaited[Way::Bulk as usize];
        let Some(&Piece { batch, .. }) = awaited.front() else {
            ensure!(bulk.read(&mut [IoSliceMut::new(&mut [0])])? == 0, Internal, "{}", unasked());
            return Ok(false);
        };
        let mut rest = &mut self.batches[batch].read.into[..];
        let mut start = 0;
        let mut parts = SmallVec::<[_; 4]>::new();
        let mut room = SLICE;
        for piece in awaited.iter().take(GATHER) {
            if piece.batch != batch || piece.into.start < start || room == 0 {
                break;
            }
            let len = piece.into.len().min(room);
            let part = &mut rest[piece.into.start - start..];
            let (part, after) = part.split_at_mut(len);
            parts.push(IoSliceMut::new(part));
            rest = after;
            start = piece.into.start + len;
            room -= len;
        }
        let len = bulk.read(&mut parts)?;
        drop(parts);
        self.landed(Way::Bulk, len, events);
        Ok(len > 0)
    }

    fn landed(&mut self, way: Way, mut len: usize, events: &mut VecDeque<Event>) {
        let awaited = &mut self.awaited[way as usize];
        while let (1.., Some(piece)) = (len, awaited.front_mut()) {
            let index = piece.batch;
            let part = piece.into.len().min(len);
            piece.into.start += part;
            len -= part;
            if piece.into.is_empty() {
                awaited.pop_front();
            }
            self.batches[index].missing -= part;
            if self.batches[index].missing == 0 {
                events.push_back(self.batches.remove(index).read.end(Ok(())));
            }
        }
    }

    /// The completion of every batch that is left.
    pub fn fail(self, error: &Error) -> impl Iterator<Item = Event> {
        self.batches.into_iter().map(|(_, batch)| batch.read.end(Err(error.clone())))
    }
}

fn unasked() -> Error {
    tensorlane_base::error!(Internal, "it sent bytes that were not asked for")
}
