//! What the transport and its device exchange: peers, work requests and completions.

use std::net::Ipv6Addr;

use tensorlane_base::Error;

/// What the peer must be told of a new queue pair.
#[derive(Clone, Copy, Debug)]
pub struct NewQp {
    /// Its number, by which later calls name it.
    pub qpn: u32,
    /// The sequence number of its first request.
    pub psn: u32,
}

/// The remote queue pair, and the parameters that both ends have agreed.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// The peer's address, as from [`gid`](crate::gid).
    pub gid: Ipv6Addr,
    /// The peer's UDP port if it is a device like this one, and `None` if it is a NIC.
    pub udp_port: Option<u16>,
    /// The peer's queue pair number.
    pub dest_qpn: u32,
    /// The sequence number of the peer's first request.
    pub rq_psn: u32,
    /// The most payload in a packet: a power of two from 256 to 4096.
    pub mtu: usize,
    /// The most READs that we may have in flight, which verbs calls `max_rd_atomic`.
    pub max_reads: usize,
}

/// A work request's `wr_id`, and whether its success is reported.
#[derive(Clone, Copy, Debug)]
pub struct WrId {
    /// Comes back in [`Outcome::Done`].
    pub id: u64,
    /// Whether it gives a completion.
    pub signalled: bool,
}

/// One RDMA READ.
#[derive(Clone, Copy, Debug)]
pub struct ReadRequest {
    /// Its id.
    pub wr_id: WrId,
    /// The first byte to read. In a device like this one, that is an offset into the region.
    pub remote_address: u64,
    /// The key of the peer's region.
    pub rkey: u32,
    /// The key of our region in which the bytes land.
    pub lkey: u32,
    /// Where in that region they land.
    pub offset: usize,
    /// The number of bytes.
    pub len: usize,
}

/// A work completion or an event of one queue pair.
#[derive(Debug)]
pub struct Completion {
    /// The queue pair's number.
    pub qpn: u32,
    /// The value that the queue pair was created with.
    pub context: usize,
    /// What happened.
    pub outcome: Outcome,
}

/// What a [`Completion`] reports.
#[derive(Debug)]
pub enum Outcome {
    /// A SEND has arrived, and is in the caller's buffer.
    Received {
        /// Its immediate data, or 0 if it had none.
        immediate: u32,
        /// Its length.
        len: usize,
    },
    /// The work request with this id has succeeded, and so have all before it.
    Done(u64),
    /// The queue pair is in the error state. Its work requests are dropped, with no completions.
    Failed {
        /// Why.
        error: Error,
        /// The cause is more than a network that does not answer.
        is_fatal: bool,
    },
    /// The queue pair was destroyed, and this is its last completion.
    Destroyed,
}

/// What a poll found.
#[derive(Debug)]
pub enum Polled {
    /// A completion.
    Completion(Completion),
    /// Nothing has completed, but packets were handled: poll again before sleeping.
    Busy,
    /// There was nothing to do.
    Idle,
}
