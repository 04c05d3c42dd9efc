//! The reader's side of reads: cutting batches into requests, and receiving the responses.
//!
//! Each stream's responses come in the order of its requests, so they carry no ids.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::ops::Range;

use slab::Slab;
use smallvec::SmallVec;
use tensorlane_base::{Error, Result, ensure};
use tensorlane_tensor::{BufferMut, copy_bytes};

use super::frame::{SMALL, StreamKind};
use super::shared::{MAX_BULK_BYTES, MAX_IOVECS, MAX_REQUESTS};
use super::stream::Stream;
use crate::{Event, Read, Segment, Span};

/// The most batches in flight to one peer.
const BATCHES: usize = 256;

#[derive(Default)]
pub struct Reads {
    batches: Slab<Batch>,
    /// By stream: batches with requests still to send, and requests that wait for a response.
    unrequested: [VecDeque<usize>; 2],
    awaited: [VecDeque<PendingRequest>; 2],
}

struct Batch {
    read: Read,
    /// The segment being requested, and how many of its bytes have been.
    segment: usize,
    requested: usize,
    /// Bytes that have not landed yet.
    missing: usize,
}

/// A read request that has been sent, and whose response has not all arrived.
struct PendingRequest {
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
        !self.awaited[StreamKind::Bulk as usize].is_empty()
    }

    /// Queues a batch, or gives its completion if it is wrong or empty.
    pub fn add(&mut self, mut read: Read) -> Option<Event> {
        read.segments.retain(|segment| segment.from.len > 0);
        let lengths = read.segments.iter().map(|it| it.within(read.into.len()).map(|it| it.len()));
        match lengths.sum::<Result<usize>>() {
            Ok(missing @ 1..) => {
                let kind = if missing <= SMALL { StreamKind::Control } else { StreamKind::Bulk };
                let batch = self.batches.insert(Batch { read, segment: 0, requested: 0, missing });
                self.unrequested[kind as usize].push_back(batch);
                None
            }
            ended => Some(read.end(ended.map(drop))),
        }
    }

    /// The next request to be answered on `kind`, for at most `max_read` bytes.
    #[inline]
    pub fn next_request(&mut self, kind: StreamKind, max_read: usize) -> Option<Span> {
        let unrequested = &mut self.unrequested[kind as usize];
        let awaited = &mut self.awaited[kind as usize];
        let index = *unrequested.front().filter(|_| awaited.len() < MAX_REQUESTS)?;
        let batch = &mut self.batches[index];
        let Segment { from, at } = batch.read.segments[batch.segment];
        let done = batch.requested;
        let len = max_read.min(from.len - done);
        awaited.push_back(PendingRequest { batch: index, into: at + done..at + done + len });
        batch.requested += len;
        if batch.requested == from.len {
            batch.segment += 1;
            batch.requested = 0;
            if batch.segment == batch.read.segments.len() {
                unrequested.pop_front();
            }
        }
        Some(Span { offset: from.offset.saturating_add(done), len, ..from })
    }

    /// Handles a response from the control stream.
    pub fn handle_response(&mut self, bytes: &[u8], events: &mut VecDeque<Event>) -> Result<()> {
        let request = self.awaited[StreamKind::Control as usize].front();
        let request =
            request.filter(|request| request.into.len() == bytes.len()).ok_or_else(unsolicited)?;
        copy_bytes(&mut self.batches[request.batch].read.into[request.into.clone()], bytes);
        self.landed(StreamKind::Control, bytes.len(), events);
        Ok(())
    }

    /// Reads from the bulk stream straight into the oldest batch. Says whether anything came.
    pub fn receive(&mut self, bulk: &mut Stream, events: &mut VecDeque<Event>) -> Result<bool> {
        let awaited = &self.awaited[StreamKind::Bulk as usize];
        let Some(&PendingRequest { batch, .. }) = awaited.front() else {
            ensure!(
                bulk.read(&mut [IoSliceMut::new(&mut [0])])? == 0,
                Internal,
                "{}",
                unsolicited()
            );
            return Ok(false);
        };
        let mut rest = &mut self.batches[batch].read.into[..];
        let mut start = 0;
        let mut parts = SmallVec::<[_; 4]>::new();
        for range in next_ranges(awaited, batch) {
            let (part, after) = rest[range.start - start..].split_at_mut(range.len());
            parts.push(IoSliceMut::new(part));
            rest = after;
            start = range.end;
        }
        let len = bulk.read(&mut parts)?;
        drop(parts);
        self.landed(StreamKind::Bulk, len, events);
        Ok(len > 0)
    }

    fn landed(&mut self, kind: StreamKind, mut len: usize, events: &mut VecDeque<Event>) {
        let awaited = &mut self.awaited[kind as usize];
        while let (1.., Some(request)) = (len, awaited.front_mut()) {
            let index = request.batch;
            let part = request.into.len().min(len);
            request.into.start += part;
            len -= part;
            if request.into.is_empty() {
                awaited.pop_front();
            }
            self.batches[index].missing -= part;
            if self.batches[index].missing == 0 {
                events.push_back(self.batches.remove(index).read.end(Ok(())));
            }
        }
    }

    /// The batches that are left, without the bytes that have landed.
    pub fn into_rest(self) -> Vec<Read> {
        let rest = |(_, Batch { mut read, missing, .. })| {
            // A batch lands in order.
            read.keep_last(missing);
            read
        };
        self.batches.into_iter().map(rest).collect()
    }
}

/// The ranges of a batch's destination that one system call can fill, in rising order. Adjacent ones are
/// merged, since the kernel pays for each.
fn next_ranges(awaited: &VecDeque<PendingRequest>, batch: usize) -> SmallVec<[Range<usize>; 4]> {
    let mut ranges = SmallVec::<[Range<usize>; 4]>::new();
    let mut room = MAX_BULK_BYTES;
    for request in awaited.iter().take(MAX_IOVECS).take_while(|it| it.batch == batch) {
        let start = request.into.start;
        let len = request.into.len().min(room);
        match ranges.last_mut() {
            Some(last) if start < last.end || room == 0 => break,
            Some(last) if start == last.end => last.end += len,
            _ => ranges.push(start..start + len),
        }
        room -= len;
    }
    ranges
}

fn unsolicited() -> Error {
    tensorlane_base::error!(Internal, "it sent bytes that were not asked for")
}
