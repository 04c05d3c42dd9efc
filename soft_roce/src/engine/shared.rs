//! The state that all queue pairs of a device share, and what the parts of one queue pair do.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use slab::Slab;

use super::completion_queue::{CompletionQueue, Frees};
use super::congestion::{CongestionWindow, Direction};
use super::memory::MemoryTable;
use super::receive_queue::ReceiveQueue;
use super::work::{
    Event, Opcode, QpAttributes, QpInit, ReceiveRequest, Status, Violation, WorkCompletion,
};

/// A device's objects other than its queue pairs. A queue may be removed only when no queue pair
/// uses it.
pub struct Shared {
    /// The time since any fixed moment. The caller keeps it current.
    pub now: Duration,
    /// How long an ACK may wait for more messages to cover.
    pub ack_delay: Duration,
    /// The regions.
    pub memory: MemoryTable,
    /// The completion queues.
    pub completion_queues: Slab<CompletionQueue>,
    /// The receive queues, shared or not.
    pub receive_queues: Slab<ReceiveQueue>,
    /// What has happened, for the caller to take.
    pub events: VecDeque<Event>,
    /// Running totals.
    pub counters: Counters,
    /// By [`Direction`].
    pub(crate) windows: [CongestionWindow; 2],
    /// Completion queues that have overrun, and whose queue pairs have yet to fail.
    pub(super) overruns: Vec<usize>,
}

impl Shared {
    pub(super) fn new(receive_buffer: usize) -> Self {
        Self {
            now: Duration::ZERO,
            ack_delay: Duration::ZERO,
            memory: MemoryTable::default(),
            completion_queues: Slab::new(),
            receive_queues: Slab::new(),
            events: VecDeque::new(),
            counters: Counters::default(),
            windows: Direction::BOTH.map(|_| CongestionWindow::new(receive_buffer)),
            overruns: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn complete(&mut self, cq: usize, entry: WorkCompletion, frees: Frees) {
        if let Some(event) = self.completion_queues[cq].push(cq, entry, frees) {
            self.overruns.extend(matches!(event, Event::Overrun(_)).then_some(cq));
            self.events.push_back(event);
        }
    }

    /// The next receive for a message to `qp`.
    #[inline]
    pub(super) fn take_receive(&mut self, qp: &Config) -> Option<ReceiveRequest> {
        let queue = &mut self.receive_queues[qp.init.receive_queue];
        let request = queue.take()?;
        if queue.has_reached_limit() {
            self.events.push_back(Event::LimitReached(qp.init.receive_queue));
        }
        Some(request)
    }

    /// Writes part of a message into a receive of `qp`, from `offset`.
    #[inline]
    pub(super) fn fill_receive(
        &self,
        qp: &Config,
        request: &ReceiveRequest,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let id = request.id;
        let room: usize = request.buffer.iter().map(|entry| entry.len).sum();
        let len = offset + bytes.len();
        if len > room {
            let rule = format_args!(
                "a message of at least {len} bytes came for receive {id}, which holds {room}"
            );
            return Err(Violation::new(Status::LocalLength, rule));
        }
        let domain = self.receive_queues[qp.init.receive_queue].domain;
        self.memory.scatter(domain, &request.buffer, offset, bytes).map_err(|denial| {
            Violation::new(Status::LocalProtection, format_args!("in receive {id}, {denial}"))
        })
    }

    #[inline]
    pub(super) fn complete_receive(&mut self, qp: &Config, entry: WorkCompletion) {
        self.complete(qp.init.recv_cq, entry, Frees::Receive(qp.init.receive_queue));
        // The completion has been lost, so no poll will free its place.
        if self.completion_queues[qp.init.recv_cq].is_overrun() {
            self.receive_queues[qp.init.receive_queue].free();
        }
    }

    pub(super) fn fail_receive(&mut self, qp: &Config, id: u64, status: Status) {
        self.complete_receive(qp, WorkCompletion::new(id, qp.qpn, Opcode::Receive, status));
    }

    /// Counts a packet for `qpn` that was well formed and could not be taken.
    #[cold]
    pub(super) fn drop_packet(&mut self, qpn: u32, why: &'static str) {
        self.counters.refused += 1;
        self.events.push_back(Event::Dropped(qpn, why));
    }
}

/// A queue pair's number and attributes.
pub struct Config {
    pub qpn: u32,
    pub init: QpInit,
    pub attributes: QpAttributes,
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
    /// Requests that found no receive posted.
    pub not_ready: u64,
}

impl Counters {
    /// Each total, by name.
    pub fn named(&self) -> [(&'static str, u64); 6] {
        [
            ("packets", self.packets),
            ("retransmits", self.retransmits),
            ("duplicates", self.duplicates),
            ("out_of_order", self.out_of_order),
            ("refused", self.refused),
            ("not_ready", self.not_ready),
        ]
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.named().map(|(name, total)| format!("{name}={total}")).join(" "))
    }
}

/// Why a queue pair has stopped adding packets to a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// It has nothing more that may be sent.
    Done,
    BatchFull,
    /// This congestion window has no room for its next request.
    WindowFull(Direction),
}

/// A violation, and the work request of the send queue that it falls on.
pub struct Failure {
    pub violation: Violation,
    /// `None` if a request of the peer's caused it.
    pub culprit: Option<u64>,
}

impl Violation {
    #[cold]
    pub(super) fn blame(self, culprit: Option<u64>) -> Box<Failure> {
        Box::new(Failure { violation: self, culprit })
    }
}

/// The outcome of a step that may put a queue pair in an error state.
pub type Step<T = ()> = Result<T, Box<Failure>>;
