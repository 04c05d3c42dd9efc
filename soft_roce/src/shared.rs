//! The state that all queue pairs of a device share.

use std::time::Duration;

use crate::congestion::CongestionWindow;
use crate::memory::MemoryTable;

pub struct Shared {
    /// The time since any fixed moment. The caller keeps it current.
    pub now: Duration,
    /// How long an unanswered request is retried before its queue pair fails.
    pub retry_timeout: Duration,
    /// The most bytes in a SEND that we receive.
    pub max_send: usize,
    pub memory: MemoryTable,
    pub window: CongestionWindow,
    pub counters: Counters,
}

/// Running totals, in packets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Sent, including retransmissions.
    pub packets: u64,
    /// Requests that were sent again.
    pub retransmits: u64,
    /// Received more than once.
    pub duplicates: u64,
    /// Requests that arrived ahead of a missing one.
    pub out_of_order: u64,
    /// Dropped as malformed or unexpected, or because they did not come from the peer.
    pub refused: u64,
}

/// Why a requester or a responder has stopped adding packets to a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// It has nothing more that may be sent.
    Done,
    BatchFull,
    /// The congestion window has no room for its next READ.
    WindowFull,
}
