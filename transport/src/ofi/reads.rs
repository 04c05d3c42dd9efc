//! The reads in flight to one peer, cut into pieces that can each be posted again, and the regions
//! that the peer has exposed. It has no endpoint and no clock.

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;
use tensorlane_base::{Result, ensure};
use tensorlane_tensor::Place;

use super::frame::{RemoteRegion, malformed};
use crate::{Read, Segment, Span};

const MAX_BATCHES: usize = 256;
/// Each piece that lands shows that the wire works, so none may take long.
pub const MAX_PIECE: usize = 1 << 20;
/// The most that is in flight. On a provider with one stream to a peer, messages wait behind it.
const MAX_PIECES: usize = 128;
const MAX_BYTES: usize = 8 << 20;
/// The most regions that a peer may have exposed at once.
const MAX_REGIONS: usize = 1 << 20;

#[derive(Default)]
pub struct Reads {
    /// By id, with the generation of the peer's endpoint at which the key is good.
    regions: HashMap<u64, (u64, RemoteRegion)>,
    batches: Slab<Batch>,
    /// The batches that have segments to post.
    unposted: VecDeque<usize>,
    /// What is in flight, with its batch.
    pieces: Slab<(usize, Segment)>,
    bytes: usize,
    /// Batches that came once the wire was ending.
    late: Vec<Read>,
}

struct Batch {
    /// Its segments are what is neither in flight nor has landed, last first.
    read: Read,
    place: Place,
    pieces: usize,
}

/// One `fi_read`.
pub struct Piece {
    pub index: usize,
    pub into: Place,
    pub from: RemoteRegion,
}

impl Reads {
    pub fn expose(&mut self, id: u64, generation: u64, region: RemoteRegion) -> Result<()> {
        region.address.checked_add(region.len as u64).ok_or_else(|| malformed("key"))?;
        let has_room = self.regions.len() < MAX_REGIONS;
        ensure!(has_room, ResourceExhausted, "it has exposed over {MAX_REGIONS} regions");
        self.regions.insert(id, (generation, region));
        Ok(())
    }

    pub fn retire(&mut self, id: u64) {
        self.regions.remove(&id);
    }

    #[inline]
    fn containing(&self, span: Span) -> Result<(u64, RemoteRegion)> {
        let &(generation, region) =
            self.regions.get(&span.region).ok_or_else(|| span.not_exposed())?;
        span.within(region.len).map(|_| (generation, region))
    }

    pub fn has_room(&self) -> bool {
        self.batches.len() + self.late.len() < MAX_BATCHES
    }

    pub fn is_idle(&self) -> bool {
        self.batches.is_empty()
    }

    /// Whether a piece may still land.
    pub fn is_any_in_flight(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// Checks a batch's ranges, and drops its empty segments.
    #[inline]
    pub fn check(&self, read: &mut Read) -> Result<()> {
        read.segments.retain(|segment| segment.from.len > 0);
        for segment in &read.segments {
            self.containing(segment.from)?;
            segment.within(read.into.len())?;
        }
        Ok(())
    }

    /// Queues a batch that has been checked and is not empty. Its destination is at `place`.
    #[inline]
    pub fn add(&mut self, mut read: Read, place: Place) {
        read.segments.reverse();
        self.unposted.push_back(self.batches.insert(Batch { read, place, pieces: 0 }));
    }

    /// Keeps a batch for [`take_all`](Self::take_all).
    pub fn add_late(&mut self, read: Read) {
        self.late.push(read);
    }

    /// The next piece to post to the peer's endpoint of this generation, of at most `max_len` bytes.
    /// It is in flight until it has [landed](Self::land) or is [put back](Self::put_back).
    #[inline]
    pub fn next_piece(&mut self, generation: u64, max_len: usize) -> Result<Option<Piece>> {
        let has_room = self.pieces.len() < MAX_PIECES && self.bytes < MAX_BYTES;
        let Some(&slot) = self.unposted.front().filter(|_| has_room) else { return Ok(None) };
        let Some(&Segment { from, at }) = self.batches[slot].read.segments.last() else {
            return Ok(None);
        };
        // The peer may have retired the region since the batch was checked.
        let (keyed_for, region) = self.containing(from)?;
        if keyed_for != generation {
            return Ok(None);
        }
        let batch = &mut self.batches[slot];
        let len = from.len.min(max_len);
        batch.read.segments.pop();
        if len < from.len {
            let rest = Span { offset: from.offset + len, len: from.len - len, ..from };
            batch.read.segments.push(Segment { from: rest, at: at + len });
        } else if batch.read.segments.is_empty() {
            self.unposted.pop_front();
        }
        batch.pieces += 1;
        self.bytes += len;
        Ok(Some(Piece {
            index: self.pieces.insert((slot, Segment { from: Span { len, ..from }, at })),
            into: Place { offset: batch.place.offset + at, ..batch.place },
            from: RemoteRegion { address: region.address + from.offset as u64, len, ..region },
        }))
    }

    #[inline]
    fn remove(&mut self, piece: usize) -> (usize, Segment) {
        let (slot, segment) = self.pieces.remove(piece);
        self.bytes -= segment.from.len;
        self.batches[slot].pieces -= 1;
        (slot, segment)
    }

    /// Gives the piece's batch, if that is now whole.
    #[inline]
    pub fn land(&mut self, piece: usize) -> Option<Read> {
        let (slot, _) = self.remove(piece);
        let batch = &self.batches[slot];
        (batch.pieces == 0 && batch.read.segments.is_empty())
            .then(|| self.batches.remove(slot).read)
    }

    /// For a piece that was refused, has failed, or has gone with its endpoint.
    pub fn put_back(&mut self, piece: usize) {
        let (slot, segment) = self.remove(piece);
        let segments = &mut self.batches[slot].read.segments;
        if segments.is_empty() {
            self.unposted.push_front(slot);
        }
        segments.push(segment);
    }

    pub fn put_all_back(&mut self) {
        let pieces = Vec::from_iter(self.pieces.iter().map(|(index, _)| index));
        pieces.into_iter().for_each(|piece| self.put_back(piece));
    }

    /// Gives every batch, with the segments that have not landed. A destination in which a piece may
    /// still land is leaked.
    pub fn take_all(&mut self) -> Vec<Read> {
        let Self { batches, late, .. } = std::mem::take(self);
        let rest = |(_, Batch { mut read, pieces, .. })| {
            if pieces > 0 {
                std::mem::forget(std::mem::take(&mut read.into));
            }
            read.segments.reverse();
            read
        };
        batches.into_iter().map(rest).chain(late).collect()
    }
}
