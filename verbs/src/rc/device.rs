//! What the connection protocol needs from one port of one device.

use std::net::Ipv6Addr;
use std::os::fd::RawFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorlane_base::{Error, Result};
use tensorlane_transport::{NIC_EAGER_LIMIT, Region, Registrar};

use super::path::Path;

/// The most bytes in one SEND: an eager payload, and the message that it goes with.
pub const MAX_FRAME: usize = NIC_EAGER_LIMIT + 512;
/// The most SENDs that a queue pair has posted and not seen complete.
pub const SEND_DEPTH: usize = 32;
/// The size of the registered ring in which SENDs that are too long to go inline are staged.
pub const STAGING: usize = 36 << 10;
/// The most READs posted to a queue pair. With the SENDs they make a power of two, to which drivers
/// round a queue up.
pub const READ_DEPTH: usize = 256 - SEND_DEPTH;
/// Each queue pair can always post this many. More come out of [`Port::shared_reads`].
pub const OWN_READS: usize = 16;
/// The most of them that a device works on at once, which verbs calls `max_rd_atomic`.
pub const MAX_READS_IN_FLIGHT: usize = 16;
/// The bounds of [`Port::receives`].
pub const RECEIVES: std::ops::RangeInclusive<usize> = 8..=24;

/// Names the queue pairs of one rail, from `create` until their last completion. Ids are small, and
/// are used again.
pub type RailId = usize;

/// A port, as the protocol sees it.
#[derive(Clone, Debug)]
pub struct Port {
    /// For errors and reports.
    pub name: String,
    /// The addresses that it had when it was opened, best first. There is at least one.
    pub paths: Vec<Path>,
    /// It is in this rank's share of the host. Others are used only where those reach no peer.
    pub is_near: bool,
    /// Why it should not read or write the GPU's memory, if it should not.
    pub why_not_gpu: Option<String>,
    /// How many queue pairs it takes to fill the link.
    pub queue_pairs: usize,
    /// The receives kept posted for each peer that sends here.
    pub receives: usize,
    /// The longest message that is copied into its work request.
    pub inline: usize,
    /// The most READs posted to one queue pair.
    pub read_depth: usize,
    /// How many READs all its queue pairs together may post beyond their own.
    pub shared_reads: usize,
}

/// What a peer must know of a port's abilities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub mtu: usize,
    /// The most bytes in one READ.
    pub max_message: usize,
    /// The most READs in flight, both as requester and as responder.
    pub reads: usize,
}

/// What the other end needs to know of a queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QpInfo {
    pub qpn: u32,
    /// The sequence number of its first request.
    pub psn: u32,
    pub ece: Option<Ece>,
}

/// A vendor's options for enhanced connection establishment, such as selective repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ece {
    pub vendor: u32,
    pub options: u32,
}

/// One end of a rail.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RailEnd {
    pub path: Path,
    pub limits: Limits,
    /// The first carries any messages.
    pub qps: Vec<QpInfo>,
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

/// One SEND, of a copy of its parts.
#[derive(Clone, Copy)]
pub struct SendRequest<'a> {
    pub wr_id: WrId,
    pub immediate: u32,
    pub parts: [&'a [u8]; 2],
    /// Where in the staging ring to put them, unless they go inline. No SEND in flight is there.
    pub staged_at: Option<usize>,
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

/// What a device has to report.
#[derive(Debug)]
pub enum Completion {
    /// A SEND has arrived. Its bytes are [`Device::received`] until the next poll.
    Message { rail: RailId, immediate: u32 },
    /// This work request has succeeded, and so have all before it on its queue pair.
    Done { rail: RailId, lane: usize, id: u64 },
    /// A queue pair is in the error state. If it `is_fatal`, an end has refused a request, and would
    /// refuse it again on another rail.
    Failed { rail: RailId, error: Error, is_fatal: bool },
    /// The rail was destroyed, and this is its last completion.
    Destroyed(RailId),
    /// The port has lost its link. Its queue pairs go on retrying.
    PortDown,
    /// Nothing has completed, but a software device has done work and may have more.
    Busy,
}

/// A step of setting up a rail, which on hardware can block.
pub enum Step<T> {
    Done(Result<T>),
    /// To be run with no lock held. It is harmless if the rail has been destroyed meanwhile.
    Slow(Box<dyn FnOnce() -> Result<T> + Send>),
}

/// A port that makes reliable connections. A rail is created, connected and enabled, each once the
/// step before has succeeded, and can be destroyed at any point.
pub trait Device: Send {
    fn port(&self) -> &Port;

    /// What can do the slow part of `register` on another thread.
    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        None
    }

    /// Makes a region readable by peers, and writable by our own READs.
    fn register(&mut self, region: &Arc<Region>) -> Result<RemoteKey>;

    fn deregister(&mut self, region: u64);

    /// Makes `count` queue pairs, at the address `gid` if the port still has it.
    fn create(&mut self, rail: RailId, count: usize, gid: Ipv6Addr) -> Step<RailEnd>;

    /// Makes them ready to receive and to send, within the limits of `remote`. Gives them again, with
    /// the options that both ends have.
    fn connect(&mut self, rail: RailId, remote: &RailEnd) -> Step<Vec<QpInfo>>;

    /// Starts to report their completions. The peer can then send a frame or two.
    fn enable(&mut self, rail: RailId) -> Result<()>;

    /// Sets aside the receives for a whole window of the peer's frames, unless that has been done.
    fn reserve_receives(&mut self, rail: RailId) -> Result<()>;

    /// Makes the staging ring, without which the rail carries no frames of ours.
    fn reserve_staging(&mut self, rail: RailId) -> Result<()>;

    fn send(&mut self, rail: RailId, request: SendRequest<'_>) -> Result<()>;

    /// Posts a chain of READs to one queue pair. After an error, some may have been posted.
    ///
    /// # Safety
    ///
    /// Nothing else may use a READ's destination, nor deregister it, until the READ is done or
    /// `destroy` has succeeded. Other READs may share a destination whose bytes are never looked
    /// at.
    #[allow(unsafe_code)]
    unsafe fn read(&mut self, rail: RailId, lane: usize, chain: &[ReadRequest]) -> Result<()>;

    /// Ends a rail. If this succeeds, no READ lands here or is served from now on. Either way what
    /// had completed is still reported, and then [`Completion::Destroyed`].
    fn destroy(&mut self, rail: RailId) -> Result<()>;

    fn poll(&mut self) -> Option<Completion>;

    /// The bytes of the SEND that the last poll gave.
    fn received(&self) -> &[u8];

    /// Asks for an edge on one of the `wake_fds` at the next completion.
    fn arm(&mut self);

    fn wake_fds(&self) -> Vec<RawFd>;

    /// Has an edge when there is something for `handle_control`.
    fn control_fd(&self) -> Option<RawFd> {
        None
    }

    /// Whether it has failed for good. Its rails have then failed or are about to, and it makes no more.
    fn is_dead(&mut self) -> bool {
        false
    }

    /// Turns asynchronous events into completions.
    fn handle_control(&mut self) {}

    /// Running totals, by name.
    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}
