//! One queue pair of a rail, and the record of what is in its send queue.
//!
//! A completion also completes every earlier work request, so only some are signalled. They are close
//! enough together that a full queue is topped up long before it has drained.

use std::collections::VecDeque;

use tensorlane_transport::Segment;

use super::device::{OWN_READS, SEND_DEPTH, STAGING, WrId};

/// No READ is posted while this many bytes are in flight. It is more than a 400 Gb/s link holds,
/// and bounds how long a message waits behind reads.
const READ_WINDOW: usize = 4 << 20;
/// At most this many work requests, and this much of the staging ring, follow a signalled request.
const MAX_UNSIGNALLED: usize = SEND_DEPTH / 2;
const MAX_UNSIGNALLED_STAGING: usize = STAGING / 4;
/// Staged frames start on a cache line.
const STAGING_ALIGNMENT: usize = 64;

#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// A SEND that holds this much of the staging ring.
    Send { staging: usize },
    /// A READ of the peer's probe buffer.
    Probe,
    /// A READ of part of the batch with this index.
    Read { batch: usize, part: Segment },
}

pub struct Lane {
    posted: VecDeque<Work>,
    next_id: u64,
    has_sent: bool,
    sends: usize,
    reads: usize,
    read_bytes: usize,
    read_depth: usize,
    /// How much of the staging ring is in use, and where that ends.
    staging: usize,
    staging_end: usize,
    /// How many work requests, and how much of the ring, have followed the last signalled request.
    unsignalled: usize,
    unsignalled_staging: usize,
}

impl Lane {
    pub fn new(read_depth: usize) -> Self {
        Self {
            posted: VecDeque::new(),
            next_id: 0,
            has_sent: false,
            sends: 0,
            reads: 0,
            read_bytes: 0,
            read_depth,
            staging: 0,
            staging_end: 0,
            unsignalled: 0,
            unsignalled_staging: 0,
        }
    }

    /// Records a SEND that stages `staged` bytes, and gives where. `None` if there is no room.
    #[inline]
    pub fn record_send(&mut self, staged: usize, signalled: bool) -> Option<(WrId, usize)> {
        let len = staged.next_multiple_of(STAGING_ALIGNMENT);
        let start = if self.staging_end + len <= STAGING { self.staging_end } else { 0 };
        let skipped = if start == self.staging_end { 0 } else { STAGING - self.staging_end };
        let staging = skipped + len;
        if self.sends == SEND_DEPTH || self.staging + staging > STAGING {
            return None;
        }
        self.sends += 1;
        self.staging += staging;
        self.staging_end = start + len;
        self.unsignalled_staging += staging;
        let is_first = !std::mem::replace(&mut self.has_sent, true);
        Some((self.record(Work::Send { staging }, signalled || is_first), start))
    }

    /// Whether a READ may be posted, given that its device has `shared` more to spare.
    #[inline]
    pub fn can_read(&self, shared: usize) -> bool {
        self.reads < self.read_depth
            && (self.reads < OWN_READS || shared > 0)
            && self.read_bytes < READ_WINDOW
    }

    /// Records a probe or a READ, which may take one of its device's `shared`.
    #[inline]
    pub fn record_read(&mut self, work: Work, signalled: bool, shared: &mut usize) -> WrId {
        *shared -= usize::from(self.reads >= OWN_READS);
        self.reads += 1;
        if let Work::Read { part, .. } = work {
            self.read_bytes += part.from.len;
        }
        self.record(work, signalled)
    }

    #[inline]
    fn record(&mut self, work: Work, signalled: bool) -> WrId {
        self.unsignalled += 1;
        self.posted.push_back(work);
        self.next_id += 1;
        let signalled = signalled
            || self.unsignalled >= MAX_UNSIGNALLED
            || self.unsignalled_staging >= MAX_UNSIGNALLED_STAGING;
        if signalled {
            self.note_signal();
        }
        WrId { id: self.next_id - 1, signalled }
    }

    /// Notes that the last recorded work request is signalled.
    #[inline]
    pub fn note_signal(&mut self) {
        self.unsignalled = 0;
        self.unsignalled_staging = 0;
    }

    #[inline]
    pub fn read_bytes(&self) -> usize {
        self.read_bytes
    }

    /// Whether it has less than half the READs, and half the bytes, that it could have in flight.
    #[inline]
    pub fn is_low(&self) -> bool {
        2 * self.reads < self.read_depth && 2 * self.read_bytes < READ_WINDOW
    }

    pub fn has_sends(&self) -> bool {
        self.sends > 0
    }

    /// Whether the last work request is unsignalled.
    pub fn ends_unsignalled(&self) -> bool {
        self.unsignalled > 0
    }

    /// Removes the oldest work request, if the completion of `id` covers it.
    #[inline]
    pub fn pop_completed(&mut self, id: u64, shared: &mut usize) -> Option<Work> {
        if self.next_id - self.posted.len() as u64 > id {
            return None;
        }
        let work = self.posted.pop_front()?;
        if let Work::Send { staging } = work {
            self.sends -= 1;
            self.staging -= staging;
            return Some(work);
        }
        self.reads -= 1;
        *shared += usize::from(self.reads >= OWN_READS);
        if let Work::Read { part, .. } = work {
            self.read_bytes -= part.from.len;
        }
        Some(work)
    }
}
