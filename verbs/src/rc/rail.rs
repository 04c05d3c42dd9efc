//! One queue pair of a connection, and the account of its send queue.
//!
//! A completion retires every work request before it, so only some are signalled. Each limit has a
//! signalled request within its latest half, so a full queue always drains.

use std::collections::VecDeque;

use super::address::End;
use super::device::{SEND_DEPTH, STAGED_DEPTH, Ticket};

/// A READ is not posted behind this many bytes of others. It is more than a 400 Gb/s link holds, and
/// bounds how long a message waits behind reads.
const READ_WINDOW: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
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
    /// A READ of the peer's doormat.
    Probe,
    Piece {
        read: usize,
        len: usize,
    },
}

pub struct Rail {
    pub device: usize,
    pub health: Health,
    /// The far end, with limits that both ends can meet.
    pub far: End,
    posted: VecDeque<Work>,
    next_id: u64,
    sends: usize,
    staged: usize,
    reads: usize,
    read_bytes: usize,
    /// Work requests, and staged ones, since the last that was signalled.
    quiet: usize,
    quiet_staged: usize,
}

impl Rail {
    pub fn new(device: usize, far: End) -> Self {
        Self {
            device,
            health: Health::Untried,
            far,
            posted: VecDeque::new(),
            next_id: 0,
            sends: 0,
            staged: 0,
            reads: 0,
            read_bytes: 0,
            quiet: 0,
            quiet_staged: 0,
        }
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.health, Health::Untried | Health::Working)
    }

    #[inline]
    pub fn can_send(&self, staged: bool) -> bool {
        self.sends < SEND_DEPTH && (!staged || self.staged < STAGED_DEPTH)
    }

    #[inline]
    pub fn can_read(&self) -> bool {
        self.reads < self.far.limits.reads && self.read_bytes < READ_WINDOW
    }

    #[inline]
    pub fn read_bytes(&self) -> usize {
        self.read_bytes
    }

    pub fn has_sends(&self) -> bool {
        self.sends > 0
    }

    /// Whether the last work request will complete unannounced.
    pub fn ends_quietly(&self) -> bool {
        self.quiet > 0
    }

    /// Enters a work request that is about to be posted.
    #[inline]
    pub fn enter(&mut self, work: Work, signalled: bool) -> Ticket {
        match work {
            Work::Send { staged } => {
                self.sends += 1;
                self.staged += usize::from(staged);
                self.quiet_staged += usize::from(staged);
            }
            Work::Probe => self.reads += 1,
            Work::Piece { len, .. } => {
                self.reads += 1;
                self.read_bytes += len;
            }
        }
        self.quiet += 1;
        self.posted.push_back(work);
        self.next_id += 1;
        let signalled =
            signalled || self.quiet >= SEND_DEPTH / 2 || self.quiet_staged >= STAGED_DEPTH / 2;
        if signalled {
            self.note_signal();
        }
        Ticket { id: self.next_id - 1, signalled }
    }

    /// Says that the last work request entered is signalled after all.
    #[inline]
    pub fn note_signal(&mut self) {
        self.quiet = 0;
        self.quiet_staged = 0;
    }

    /// The oldest work request, if the completion of `id` retires it.
    #[inline]
    pub fn retire(&mut self, id: u64) -> Option<Work> {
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
            Work::Piece { len, .. } => {
                self.reads -= 1;
                self.read_bytes -= len;
            }
        }
        Some(work)
    }
}
