//! One queue pair of a connection, and the record of what is in its send queue.
//!
//! A completion also completes every earlier work request, so only some are signalled. At least one
//! is signalled in every half of each depth limit, so a full queue always drains.

use std::collections::VecDeque;

use super::address::QpAddress;
use super::device::{SEND_DEPTH, STAGED_DEPTH, WrId};

/// No READ is posted while this many bytes are in flight. It is more than a 400 Gb/s link holds,
/// and bounds how long a message waits behind reads.
const READ_WINDOW: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RailState {
    /// Its probe has not completed yet.
    Untried,
    Working,
    /// Destroyed, with completions still to come.
    Draining,
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Send {
        staged: bool,
    },
    /// A READ of the peer's probe buffer.
    Probe,
    /// A READ for the batch with this index.
    Read {
        batch: usize,
        len: usize,
    },
}

pub struct Rail {
    /// The index of its device.
    pub device: usize,
    pub state: RailState,
    /// The remote queue pair, with limits that both ends can meet.
    pub remote: QpAddress,
    posted: VecDeque<Work>,
    next_id: u64,
    sends: usize,
    staged: usize,
    reads: usize,
    read_bytes: usize,
    /// How many work requests, and how many staged SENDs, have followed the last signalled request.
    unsignalled: usize,
    unsignalled_staged: usize,
}

impl Rail {
    pub fn new(device: usize, remote: QpAddress) -> Self {
        Self {
            device,
            state: RailState::Untried,
            remote,
            posted: VecDeque::new(),
            next_id: 0,
            sends: 0,
            staged: 0,
            reads: 0,
            read_bytes: 0,
            unsignalled: 0,
            unsignalled_staged: 0,
        }
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.state, RailState::Untried | RailState::Working)
    }

    #[inline]
    pub fn can_send(&self, staged: bool) -> bool {
        self.sends < SEND_DEPTH && (!staged || self.staged < STAGED_DEPTH)
    }

    #[inline]
    pub fn can_read(&self) -> bool {
        self.reads < self.remote.limits.reads && self.read_bytes < READ_WINDOW
    }

    #[inline]
    pub fn read_bytes(&self) -> usize {
        self.read_bytes
    }

    pub fn has_sends(&self) -> bool {
        self.sends > 0
    }

    /// Whether the last work request is unsignalled.
    pub fn ends_unsignalled(&self) -> bool {
        self.unsignalled > 0
    }

    /// Records a work request that is about to be posted. It may be signalled even if the caller
    /// does not ask.
    #[inline]
    pub fn record(&mut self, work: Work, signalled: bool) -> WrId {
        match work {
            Work::Send { staged } => {
                self.sends += 1;
                self.staged += usize::from(staged);
                self.unsignalled_staged += usize::from(staged);
            }
            Work::Probe => self.reads += 1,
            Work::Read { len, .. } => {
                self.reads += 1;
                self.read_bytes += len;
            }
        }
        self.unsignalled += 1;
        self.posted.push_back(work);
        self.next_id += 1;
        let signalled = signalled
            || self.unsignalled >= SEND_DEPTH / 2
            || self.unsignalled_staged >= STAGED_DEPTH / 2;
        if signalled {
            self.note_signal();
        }
        WrId { id: self.next_id - 1, signalled }
    }

    /// Notes that the last recorded work request is signalled.
    #[inline]
    pub fn note_signal(&mut self) {
        self.unsignalled = 0;
        self.unsignalled_staged = 0;
    }

    /// Removes the oldest work request, if the completion of `id` covers it.
    #[inline]
    pub fn pop_completed(&mut self, id: u64) -> Option<Work> {
        if self.next_id - self.posted.len() as u64 > id {
            return None;
        }
        let work = self.posted.pop_front()?;
        match work {
            Work::Send { staged } => {
                self.sends -= 1;
                self.staged -= usize::from(staged);
            }
            Work::Probe => self.reads -= 1,
            Work::Read { len, .. } => {
                self.reads -= 1;
                self.read_bytes -= len;
            }
        }
        Some(work)
    }
}
