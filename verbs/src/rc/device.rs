//! What the connection protocol needs from one port of one device.

use std::os::fd::RawFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorlane_base::{Error, Rank, Result};

use super::path::Path;
use tensorlane_transport::{MessageBuffer, Region};

/// The most SENDs that a queue pair has posted and not seen complete.
pub const SEND_DEPTH: usize = 32;
/// The most of those that are too long to go inline, and so are staged in a registered buffer.
pub const STAGED_DEPTH: usize = 8;
/// The most READs in flight on a queue pair, whatever the device allows.
pub const READ_DEPTH: usize = 16;
/// The bounds of [`Limits::receives`].
pub const RECEIVES: std::ops::RangeInclusive<usize> = 8..=32;

/// A port, as the protocol sees it.
#[derive(Clone, Debug)]
pub struct Port {
    /// For errors and reports.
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

/// A queue pair's number, and the sequence number of its first request.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QpInfo {
    pub qpn: u32,
    pub psn: u32,
}

/// The remote queue pair, and the parameters that both ends have agreed.
#[derive(Clone, Copy, Debug)]
pub struct QpAttributes {
    pub path: Path,
    pub remote: QpInfo,
    pub mtu: usize,
    /// `max_rd_atomic`, and `max_dest_rd_atomic`.
    pub reads: usize,
}

/// The remote address of a region's first byte, and its rkey.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteKey {
    pub address: u64,
    pub rkey: u32,
}

/// A work request's `wr_id`, and whether its success is reported. Ids count up on each queue pair.
#[derive(Clone, Copy, Debug)]
pub struct WrId {
    pub id: u64,
    pub signalled: bool,
}

/// One RDMA READ.
#[derive(Clone, Copy, Debug)]
pub struct ReadRequest {
    pub wr_id: WrId,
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
    /// The queue pair is in the error state.
    Failed(Error),
    /// The queue pair was destroyed, and this is its last completion.
    Destroyed,
    /// Nothing has completed, but a software device has done work and may have more.
    Busy,
}

/// A port that makes reliable connections, at most one to each peer.
pub trait Device: Send {
    fn port(&self) -> &Port;

    /// Makes a region readable by peers, and writable by our own READs.
    fn register(&mut self, region: &Arc<Region>) -> Result<RemoteKey>;

    fn deregister(&mut self, region: u64);

    /// Makes a queue pair, which does nothing until it is connected.
    fn create(&mut self, peer: Rank) -> Result<QpInfo>;

    /// Makes the queue pair ready to receive and to send.
    fn connect(&mut self, peer: Rank, attributes: &QpAttributes) -> Result<()>;

    /// Sets aside receives and send buffers for a connected queue pair. Until then it carries only
    /// READs.
    fn enable_messages(&mut self, peer: Rank) -> Result<()>;

    /// Posts a SEND of a copy of `message`.
    fn send(&mut self, peer: Rank, wr_id: WrId, immediate: u32, message: &[u8]) -> Result<()>;

    /// Posts a chain of READs. After an error, some may have been posted.
    ///
    /// # Safety
    ///
    /// Nothing else may use a READ's destination, nor deregister it, until the READ is done or
    /// `destroy` has succeeded. Other READs may share a destination whose bytes are never looked
    /// at.
    #[allow(unsafe_code)]
    unsafe fn read(&mut self, peer: Rank, chain: &[ReadRequest]) -> Result<()>;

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
