//! What the connection protocol needs from one port of one device.

use std::os::fd::RawFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorlane_base::{Error, Rank, Result};

use super::address::Path;
use crate::{MessageBuffer, Region};

/// The most SENDs that a queue pair has posted and not seen complete.
pub const SEND_DEPTH: usize = 32;
/// The most of those that are too long to go inline.
pub const STAGED_DEPTH: usize = 8;
/// The most READs in flight on a queue pair, whatever the device allows.
pub const READ_DEPTH: usize = 16;
/// The bounds of [`Limits::receives`].
pub const RECEIVES: std::ops::RangeInclusive<usize> = 8..=32;

/// A port, as the protocol sees it.
#[derive(Clone, Debug)]
pub struct Port {
    /// For people.
    pub name: String,
    pub path: Path,
    pub limits: Limits,
    /// The longest message that is copied into its work request.
    pub inline: usize,
}

/// What a peer must know of a port's abilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub mtu: usize,
    /// The most bytes in one READ.
    pub max_message: usize,
    /// The most READs in flight, both as requester and as responder.
    pub reads: usize,
    /// The receives kept posted for each peer that sends here.
    pub receives: usize,
}

/// Our end of a new queue pair, or the peer's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Numbers {
    pub queue: u32,
    pub first_psn: u32,
}

/// The far end of a queue pair, and what both ends have agreed.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub path: Path,
    pub numbers: Numbers,
    pub mtu: usize,
    pub reads: usize,
}

/// What a READ must present to get a region's first byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteKey {
    pub address: u64,
    pub rkey: u32,
}

/// Names a work request, and says whether its success is to be reported. Ids count up.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub id: u64,
    pub signalled: bool,
}

/// One RDMA READ.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub ticket: Ticket,
    pub from: RemoteKey,
    /// The registered region that it lands in, and where.
    pub region: u64,
    pub offset: usize,
    pub len: usize,
}

/// What a device has to report about the queue pair to a peer.
#[derive(Debug)]
pub enum Completion {
    /// A SEND has arrived, and its receive is posted again.
    Message { immediate: u32, len: usize },
    /// This work request has succeeded, and so have all before it.
    Done(u64),
    /// The queue pair can do no more.
    Failed(Error),
    /// Nothing more will come of a queue pair that was destroyed.
    Destroyed,
    /// Nothing has ended, but a device made of software has done work and may have more.
    Busy,
}

/// A port that makes reliable connections, at most one to each peer.
pub trait Device: Send {
    fn port(&self) -> &Port;

    /// Makes a region readable by peers, and writable by our own READs.
    fn register(&mut self, region: &Arc<Region>) -> Result<RemoteKey>;

    fn deregister(&mut self, region: u64);

    /// Makes a queue pair, which does nothing until it is connected.
    fn create(&mut self, peer: Rank) -> Result<Numbers>;

    /// Makes the queue pair ready to receive and to send.
    fn connect(&mut self, peer: Rank, terms: &Terms) -> Result<()>;

    /// Provides for messages on a connected queue pair, which so far could only carry READs.
    fn carry_messages(&mut self, peer: Rank) -> Result<()>;

    /// Posts a SEND of a copy of `message`.
    fn send(&mut self, peer: Rank, ticket: Ticket, immediate: u32, message: &[u8]) -> Result<()>;

    /// Posts a chain of READs. After an error, some may have been posted.
    ///
    /// # Safety
    ///
    /// Nothing else may use a piece's destination, nor deregister it, until the piece is done or
    /// `destroy` has succeeded. Other READs may, if nobody will look at what they leave.
    #[allow(unsafe_code)]
    unsafe fn read(&mut self, peer: Rank, chain: &[Piece]) -> Result<()>;

    /// Ends a queue pair. If this succeeds, no READ lands here or is served from now on. Either way
    /// what had completed is still reported, and then [`Completion::Destroyed`].
    fn destroy(&mut self, peer: Rank) -> Result<()>;

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<(Rank, Completion)>;

    /// Asks for an edge on one of the `wake_fds` at the next completion.
    fn arm(&mut self);

    fn wake_fds(&self) -> Vec<RawFd>;

    /// Has an edge when there is something for `handle_control`.
    fn control_fd(&self) -> Option<RawFd> {
        None
    }

    /// Turns asynchronous events into completions.
    fn handle_control(&mut self) {}

    /// Running totals, by name.
    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}
