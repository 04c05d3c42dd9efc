//! What a caller and the machine exchange: attributes, work requests, completions and events.

use std::fmt;
use std::time::Duration;

use smallvec::SmallVec;

use super::memory::Access;
use crate::icrc::Flow;
use crate::packet::{Atomic, MIN_MTU};

pub use super::memory::Sge;

/// What is fixed when a queue pair is made.
#[derive(Clone, Copy, Debug)]
pub struct QpInit {
    /// Whether it is a reliable connection, and not a datagram queue pair.
    pub is_reliable: bool,
    /// Its protection domain.
    pub domain: u32,
    /// The completion queue of its send queue.
    pub send_cq: usize,
    /// The completion queue of its receives.
    pub recv_cq: usize,
    /// Where its receives come from.
    pub receive_queue: usize,
    /// The most work requests in its send queue.
    pub send_depth: usize,
}

/// A queue pair's state (10.3.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// As it was made.
    Reset,
    /// Receives may be posted.
    Init,
    /// It takes packets.
    ReadyToReceive,
    /// It also sends.
    ReadyToSend,
    /// It finishes the work requests that it has begun, and begins no others.
    SendDrained,
    /// A datagram's work request has failed. It still receives.
    SendError,
    /// All its work is flushed.
    Error,
}

/// What is set as a queue pair changes state.
#[derive(Clone, Copy, Debug)]
pub struct QpAttributes {
    /// The port on which a datagram queue pair receives, counted from 0.
    pub port: usize,
    /// The key that its datagrams must carry.
    pub qkey: u32,
    /// From our address to the peer's.
    pub flow: Flow,
    /// The peer sends from the UDP port that we send to. A NIC varies its source port.
    pub peer_is_software: bool,
    /// The peer's queue pair number.
    pub dest_qpn: u32,
    /// The sequence number of the peer's first request.
    pub rq_psn: u32,
    /// The sequence number of our first request.
    pub sq_psn: u32,
    /// The most payload in a packet: a power of two from 256 to 4096.
    pub mtu: usize,
    /// The most bytes in a message.
    pub max_message: usize,
    /// What the peer may do through this queue pair.
    pub access: Access,
    /// The most READs and atomics that we may have in flight: `max_rd_atomic`.
    pub max_reads: usize,
    /// The most that the peer may: `max_dest_rd_atomic`.
    pub max_dest_reads: usize,
    /// The longest wait before a retransmission. The first ones come sooner.
    pub ack_timeout: Duration,
    /// How long an unanswered request is retried.
    pub retry_for: Duration,
    /// How often a message is sent again after an RNR NAK. `None` is for ever.
    pub rnr_retries: Option<u64>,
    /// The code of the wait that our RNR NAKs ask for.
    pub rnr_timer: u8,
}

impl Default for QpAttributes {
    fn default() -> Self {
        Self {
            port: 0,
            qkey: 0,
            flow: Flow::NONE,
            peer_is_software: false,
            dest_qpn: 0,
            rq_psn: 0,
            sq_psn: 0,
            mtu: MIN_MTU,
            max_message: 1 << 31,
            access: Access::empty(),
            max_reads: 0,
            max_dest_reads: 0,
            ack_timeout: Duration::from_secs(1),
            retry_for: Duration::MAX,
            rnr_retries: None,
            rnr_timer: 0,
        }
    }
}

/// The local memory of a work request.
pub type ScatterList = SmallVec<[Sge; 1]>;

/// What a work request sends, or where its result lands.
#[derive(Clone, Debug)]
pub enum Buffer {
    /// Memory whose keys are checked at each access.
    Registered(ScatterList),
    /// A copy that was made when it was posted.
    Inline(Vec<u8>),
}

impl Buffer {
    /// Its bytes in all.
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Registered(list) => list.iter().map(|entry| entry.len).sum(),
            Self::Inline(bytes) => bytes.len(),
        }
    }
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// From our address to the receiver's.
    pub flow: Flow,
    /// The receiver's queue pair.
    pub qpn: u32,
    /// Its key. With the highest bit set, the sender's own is used (10.2.5).
    pub qkey: u32,
}

/// What a work request of the send queue does.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Operation {
    Send { immediate: Option<u32> },
    Write { address: u64, rkey: u32, immediate: Option<u32> },
    Read { address: u64, rkey: u32 },
    Atomic { address: u64, rkey: u32, operation: Atomic },
    Datagram { to: Box<Destination>, immediate: Option<u32> },
}

impl Operation {
    /// Whether its response brings data.
    #[inline]
    pub fn fetches(&self) -> bool {
        matches!(self, Self::Read { .. } | Self::Atomic { .. })
    }

    /// What its completion says that it was.
    #[inline]
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Send { .. } | Self::Datagram { .. } => Opcode::Send,
            Self::Write { .. } => Opcode::Write,
            Self::Read { .. } => Opcode::Read,
            Self::Atomic { operation: Atomic::CompareSwap { .. }, .. } => Opcode::CompareSwap,
            Self::Atomic { operation: Atomic::FetchAdd(_), .. } => Opcode::FetchAdd,
        }
    }
}

/// A work request of the send queue.
#[derive(Clone, Debug)]
pub struct SendRequest {
    /// Its `wr_id`.
    pub id: u64,
    /// What it does.
    pub operation: Operation,
    /// Its local memory.
    pub buffer: Buffer,
    /// Whether its success gives a completion.
    pub signalled: bool,
    /// Whether it asks for an event at the receiver.
    pub solicited: bool,
    /// Whether it waits for the READs and atomics before it.
    pub fenced: bool,
}

/// A work request of a receive queue.
#[derive(Clone, Debug)]
pub struct ReceiveRequest {
    /// Its `wr_id`.
    pub id: u64,
    /// Where its message lands.
    pub buffer: ScatterList,
}

/// Why a work request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostError {
    /// The queue holds this many whose completions have not been polled, and takes no more.
    Full(usize),
    /// The queue pair takes none in this state.
    State(QpState),
}

/// A completion's status, numbered as in verbs (11.6.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Status {
    Success = 0,
    LocalLength = 1,
    LocalOperation = 2,
    LocalProtection = 4,
    Flushed = 5,
    BadResponse = 7,
    RemoteInvalidRequest = 9,
    RemoteAccess = 10,
    RemoteOperation = 11,
    RetryExceeded = 12,
    RnrRetryExceeded = 13,
    Fatal = 19,
}

/// A completion's opcode, numbered as in verbs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Opcode {
    Send = 0,
    Write = 1,
    Read = 2,
    CompareSwap = 3,
    FetchAdd = 4,
    Receive = 128,
    ReceiveOfWrite = 129,
}

/// The end of a work request.
#[derive(Clone, Copy, Debug)]
pub struct WorkCompletion {
    /// Its `wr_id`.
    pub id: u64,
    /// Its queue pair.
    pub qpn: u32,
    /// How it ended.
    pub status: Status,
    /// What it was.
    pub opcode: Opcode,
    /// The bytes that it moved. For a datagram that includes the route header.
    pub len: usize,
    /// The immediate data that came with it.
    pub immediate: Option<u32>,
    /// Who sent it, if it received a datagram.
    pub sender: Option<Sender>,
    /// Whether the sender asked for an event.
    pub solicited: bool,
}

/// Where a datagram came from.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    /// Its queue pair.
    pub qpn: u32,
    /// Whether the route header is an IPv4 one.
    pub is_ipv4: bool,
}

impl WorkCompletion {
    /// One that carries nothing.
    #[inline]
    pub fn new(id: u64, qpn: u32, opcode: Opcode, status: Status) -> Self {
        Self { id, qpn, status, opcode, len: 0, immediate: None, sender: None, solicited: false }
    }
}

/// Why a queue pair has failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// What the work request that caused it completes with, here or at the peer.
    pub status: Status,
    /// The rule that was broken, with the figures.
    pub rule: String,
}

impl Violation {
    /// One from its two parts.
    #[cold]
    pub fn new(status: Status, rule: impl fmt::Display) -> Self {
        Self { status, rule: rule.to_string() }
    }
}

/// An asynchronous event of a queue pair (11.6.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpEvent {
    /// Its first packet has come before it was ready to send.
    Established,
    /// Its send queue has drained.
    Drained,
    /// It has failed, and takes no more from its shared receive queue.
    LastReceive,
    /// The peer's request was invalid.
    RequestError,
    /// The peer's request broke a region's rights.
    AccessError,
    /// It has failed for a cause that no work request has.
    Fatal,
}

/// What the machine reports besides completions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// This completion queue was armed, and has a new entry.
    Notify(usize),
    /// This completion queue had no room for an entry, and takes no more.
    Overrun(usize),
    /// This shared receive queue has fallen below its limit.
    LimitReached(usize),
    /// An event of the queue pair with this number.
    Qp(u32, QpEvent),
    /// The queue pair with this number has entered an error state.
    Failed(u32, Violation),
    /// A packet for this queue pair number was dropped, for a reason that no completion gives.
    Dropped(u32, &'static str),
}
