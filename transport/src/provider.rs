//! The interface that every transport implements. `verbs/tests/conformance` holds each to it.

use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;

use smallvec::SmallVec;
use subtle::ConstantTimeEq;
use tensorlane_base::{Error, Rank, Result, Transport, ensure, error};
use tensorlane_tensor::{Buffer, BufferMut, SharedBytes};

use crate::{Capabilities, Journal, Region};

/// The most bytes in one message. Anything larger travels by read. It is a whole number of the
/// shared-memory ring's lines, and with its headers fits a 4096-byte packet.
pub const MAX_MESSAGE: usize = 72 * 56;

/// Room for one message.
pub type MessageBuffer = [u8; MAX_MESSAGE];

/// Room for a message that fits one cache line of a ring, in little-endian words.
pub type Line = [[u8; 8]; 7];

/// What the two ends of a connection show each other to prove that they belong to the job.
#[derive(Clone, Copy)]
pub struct Proofs {
    /// What we show.
    pub ours: [u8; 32],
    /// What the peer must show.
    pub theirs: [u8; 32],
}

impl Proofs {
    /// Fails unless `shown`, which came from the peer, is the proof that we expect of it.
    pub fn check(&self, shown: &[u8]) -> Result<()> {
        let proven = bool::from(shown.ct_eq(&self.theirs));
        ensure!(proven, PermissionDenied, "its address is stale, or is of another job");
        Ok(())
    }
}

/// Bytes in one of a peer's regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The region's id in its owner.
    pub region: u64,
    /// The distance from the region's start.
    pub offset: usize,
    /// The number of bytes.
    pub len: usize,
}

impl Span {
    /// Its range in a region of `size` bytes, if it fits.
    #[inline]
    pub fn within(self, size: usize) -> Result<Range<usize>> {
        let end = self.offset.checked_add(self.len).filter(|&end| end <= size);
        Ok(self.offset..end.ok_or_else(|| self.outside(size))?)
    }

    #[cold]
    fn outside(self, size: usize) -> Error {
        let Self { offset, len, .. } = self;
        error!(Internal, "{len} bytes at {offset} lie outside a region of {size}")
    }

    /// The error for reading it when its region is not exposed.
    #[cold]
    pub fn not_exposed(self) -> Error {
        not_exposed(self.region)
    }
}

/// The error for a connection that is no longer there.
pub fn ended() -> Error {
    error!(Unavailable, "the connection has ended")
}

/// The error for a region of ours that the provider was never given.
pub fn not_registered(region: u64) -> Error {
    error!(Internal, "region {region} is not registered")
}

/// The error for a region that its owner has not let us read.
pub fn not_exposed(region: u64) -> Error {
    error!(Internal, "region {region} is not exposed to this rank")
}

/// One piece of a [`Read`].
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// What to read.
    pub from: Span,
    /// Where in the destination it goes.
    pub at: usize,
}

impl Segment {
    /// Its range in a destination of `size` bytes, if it fits.
    #[inline]
    pub fn within(self, size: usize) -> Result<Range<usize>> {
        let end = self.at.checked_add(self.from.len).filter(|&end| end <= size);
        Ok(self.at..end.ok_or_else(|| error!(Internal, "a read overruns its destination"))?)
    }
}

/// A batch of one-sided reads that completes once. The provider owns the destination until then,
/// so nothing else can use memory in which a read may still land.
pub struct Read {
    /// Comes back in the completion.
    pub token: usize,
    /// The destination, in a registered region unless the provider
    /// [`reads_into_unregistered`](Capabilities::reads_into_unregistered) memory. In a device's
    /// region it has a place and no bytes, and the caller must make sure that the segments fit.
    pub into: BufferMut,
    /// The pieces. The provider splits any that is longer than its device can move at once.
    pub segments: SmallVec<[Segment; 1]>,
}

impl Read {
    /// Makes the event that completes it.
    #[inline]
    pub fn end(self, result: Result<()>) -> Event {
        Event::Read { token: self.token, into: self.into, result }
    }

    /// Leaves out all but the last `len` bytes of its segments.
    pub fn keep_last(&mut self, mut len: usize) {
        for Segment { from, at } in self.segments.iter_mut().rev() {
            let kept = from.len.min(len);
            let skipped = from.len - kept;
            *from = Span { offset: from.offset.saturating_add(skipped), len: kept, ..*from };
            *at += skipped;
            len -= kept;
        }
        self.segments.retain(|segment| segment.from.len > 0);
    }
}

/// What is left of a wire that has broken.
#[derive(Default)]
pub struct Remains {
    /// How many messages `send` accepted.
    pub sent: u64,
    /// How many messages `poll` gave.
    pub received: u64,
    /// It ends with the last message that was accepted, and has all that the peer may lack.
    pub journal: Journal,
    /// The reads that had not ended, none of which can still land. Segments that have landed may
    /// have been taken out.
    pub reads: Vec<Read>,
}

/// Bytes that go along with a message.
#[derive(Clone, Copy, Default)]
pub struct Payload<'a> {
    /// At most the [`eager_limit`](Capabilities::eager_limit), or they are left behind.
    pub bytes: &'a [u8],
    /// The message means nothing without them, and is then at most 256 bytes itself. Otherwise they
    /// only save a read, and are not kept for sending again.
    pub is_needed: bool,
}

impl<'a> Payload<'a> {
    /// The bytes that a journal must keep.
    #[inline]
    pub fn kept(self) -> &'a [u8] {
        if self.is_needed { self.bytes } else { &[] }
    }
}

/// Slow work of a provider's, to be run once on any thread and with no lock held. It announces its
/// end on the provider's `control_fd`. It may be dropped instead once the provider has been.
pub type Task = Box<dyn FnOnce() + Send>;

/// What a poll found.
pub enum Event {
    /// The connection works from this end.
    Connected {
        /// The other end.
        peer: Rank,
    },
    /// A message is in the caller's buffer. A peer's messages arrive once each and in order.
    Message {
        /// Who sent it.
        peer: Rank,
        /// Its length.
        len: usize,
    },
    /// A read has ended, and no more of it can land.
    Read {
        /// As posted.
        token: usize,
        /// The destination. After an error its bytes are unspecified.
        into: BufferMut,
        /// Whether every byte arrived.
        result: Result<()>,
    },
    /// The network has failed the wire or kept it from connecting, or the caller has
    /// [cut](Provider::cut) it. Messages that had arrived come first. The peer may be opened again.
    Broken {
        /// The other end.
        peer: Rank,
        /// Why.
        error: Error,
        /// What another wire needs to go on from here.
        remains: Box<Remains>,
    },
    /// The connection has ended or could not be made, for a cause that another wire would not cure:
    /// the peer has gone or broken a rule, or this process has met a limit. It is now as after
    /// `disconnect`. Messages that had arrived come first, and the reads that it fails come after.
    Failed {
        /// The other end.
        peer: Rank,
        /// Why.
        error: Error,
    },
    /// The peer can no longer read our memory through a wire that has ended. It comes once for each
    /// `Connected`, and what was offered to the peer may be reused when all have come.
    Revoked {
        /// The other end.
        peer: Rank,
    },
    /// Bytes for the [`handle_signal`](Provider::handle_signal) of the wire's other end. The caller
    /// carries them in order, by whatever carried the address.
    Signal {
        /// The other end.
        peer: Rank,
        /// At most 64 KiB.
        bytes: Vec<u8>,
    },
    /// The wire goes on, but by other paths than before. The user is told.
    Changed {
        /// The other end.
        peer: Rank,
        /// A sentence that says how.
        how: String,
    },
    /// Something for the caller to run.
    Task(Task),
    /// Nothing has ended, but work was done and more remains: poll again before sleeping.
    Busy,
}

/// Keeps a region's pages pinned. Dropping the last one unpins them, which is slow too.
pub type Pinned = Box<dyn Send>;

/// Pins memory for a provider, on any thread and without that provider's lock.
pub trait Registrar: Send + Sync {
    /// While the result lives, [`Provider::register`] and [`Provider::deregister`] of the region
    /// are quick. A failure is not reported here: `register` then tries for itself, and says why.
    fn pin(&self, region: &Arc<Region>) -> Pinned;
}

/// A transport. No call blocks: queues are finite and say when they are full, and outcomes come
/// from [`poll`](Self::poll), even those that could be known at once.
///
/// To connect, both ends call `open`, swap the addresses by other means, and call `connect`; each
/// calls `greet` when it hears that the other has. They send only when both have seen
/// [`Event::Connected`].
///
/// That makes a wire. One that has been opened ends with one [`Event::Broken`] or [`Event::Failed`],
/// unless the caller disconnects first, and only then may the peer be opened again. Nothing of an old
/// wire reaches a new one, and regions must be exposed afresh.
pub trait Provider: Send {
    /// Which transport this is, for reports.
    fn transport(&self) -> Transport;

    /// What it can do.
    fn capabilities(&self) -> Capabilities;

    /// Opens its devices now, which can be slow, instead of in the first `open` or `register`. If
    /// that fails, those calls try again and say why.
    fn open_devices(&mut self) {}

    /// What can do the slow part of [`register`](Self::register) on another thread, if it has one.
    /// It may be `None` until the provider's devices are open, and does not change after that.
    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        None
    }

    /// Whether this host has an RDMA device of this provider's kind, usable or not.
    fn has_rdma_device(&self) -> bool {
        false
    }

    /// Makes our end of a connection to `peer`, and gives its opaque address.
    fn open(&mut self, peer: Rank, proofs: Proofs) -> Result<Vec<u8>>;

    /// Joins our end to the peer's. The error says why this transport cannot reach it, and is
    /// `Unavailable` only if a later try may do better. The wire must still be ended.
    fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()>;

    /// Says that `peer` has connected its end too.
    fn greet(&mut self, _peer: Rank) {}

    /// Takes the bytes of an [`Event::Signal`] from the other end of the present wire.
    fn handle_signal(&mut self, _peer: Rank, _bytes: &[u8]) {}

    /// Why a GPU's memory should not be read over the present wire, if the provider
    /// [`reaches_gpu`](Capabilities::reaches_gpu) in general.
    fn why_not_gpu(&self, _peer: Rank) -> Option<String> {
        None
    }

    /// The RDMA devices that carry the connection, such as `mlx5_0:1`.
    fn nics(&self, _peer: Rank) -> Vec<String> {
        Vec::new()
    }

    /// Lines that describe the connection in a report, such as the ports that it uses.
    fn describe(&self, _peer: Rank) -> Vec<String> {
        Vec::new()
    }

    /// The error of each path to `peer` that is left out, or `None` while some are still being
    /// tried.
    fn troubles(&self, _peer: Rank) -> Option<Vec<String>> {
        Some(Vec::new())
    }

    /// Stops sending to and reading from `peer`, for good. Reads in flight complete with an error.
    /// It may have no wire at the time.
    fn disconnect(&mut self, peer: Rank);

    /// Ends the wire to `peer` as if it had broken, on a provider that
    /// [`can_break`](Capabilities::can_break). All that the peer counts as flushed is still delivered.
    fn cut(&mut self, _peer: Rank) {}

    /// Says that memory is on offer to a `peer` that has been disconnected. A provider for which
    /// revoking is costly need not give [`Event::Revoked`] until it is asked in this way.
    fn revoke(&mut self, _peer: Rank) {}

    /// Says that a connected `peer` is known to have gone. The messages that have arrived from it
    /// are still delivered, and then [`Event::Failed`]. Not every transport finds out for itself.
    fn hang_up(&mut self, peer: Rank);

    /// Makes a region usable as a source or a destination.
    fn register(&mut self, region: &Arc<Region>) -> Result<()>;

    /// Forgets a region that holds nothing on offer and no destination, and has peers forget it.
    fn deregister(&mut self, region: u64);

    /// Lets `peer` read a registered region from the time our next message reaches it. Says false,
    /// having done nothing, if the wire is full.
    fn expose(&mut self, peer: Rank, region: u64) -> Result<bool>;

    /// Lets `peer` read `bytes` as the region `loan`, which is a [new id](Region::new_id), until
    /// [`end_loan`](Self::end_loan) or `disconnect` drops them, whatever becomes of the wire. Lending under that id again
    /// drops them too, and reads go on from the new bytes, which must be a copy.
    ///
    /// It does nothing unless the provider [`lends_unregistered`](Capabilities::lends_unregistered) memory.
    fn lend(&mut self, _peer: Rank, _loan: u64, _bytes: Buffer) {}

    /// How many bytes of a loan have been sent to `peer`, if it has asked for any.
    fn served_of_loan(&self, _peer: Rank, _loan: u64) -> Option<usize> {
        None
    }

    /// Drops the bytes of a loan. A peer that is still reading them loses its connection.
    fn end_loan(&mut self, _peer: Rank, _loan: u64) {}

    /// Sends a copy of up to [`MAX_MESSAGE`] bytes. Says false, having sent nothing, if the wire is
    /// full or the connection is gone.
    fn send(&mut self, peer: Rank, message: &[u8]) -> bool;

    /// As [`send`](Self::send), of the first `len` bytes of a line.
    fn send_line(&mut self, peer: Rank, line: &Line, len: usize) -> bool {
        self.send(peer, &line.as_flattened()[..len])
    }

    /// Looks up to `polls` times for the next message from `peer`, and at nothing else. If that has come and
    /// fits a line, it is copied to `line` and this gives its length. It stays the next until it is
    /// [taken](Self::take_line). A provider may always give `None`, and does if it has other work.
    fn peek_line(&mut self, _peer: Rank, _polls: u32, _line: &mut Line) -> Option<usize> {
        None
    }

    /// Removes the message that the last call of `peek_line` has given.
    fn take_line(&mut self, _peer: Rank) {}

    /// As [`send`](Self::send), with an eager payload, which arrives if the message does. One that is
    /// not needed may be left behind if the message is over 512 bytes, or has to be sent again.
    fn send_with_payload(&mut self, peer: Rank, message: &[u8], _payload: Payload<'_>) -> bool {
        self.send(peer, message)
    }

    /// The eager payload of the message that the last `poll` gave. It is empty if there was none.
    fn eager_payload(&self) -> &[u8] {
        &[]
    }

    /// Says that the caller is closing, and will wait for [`is_flushed`](Self::is_flushed).
    fn begin_close(&mut self) {}

    /// Whether all that was sent has reached the peer's provider, so that we may exit. A wire that has
    /// broken is not flushed.
    fn is_flushed(&self, peer: Rank) -> bool;

    /// Posts a read of `peer`'s memory, or gives it back if too many are in flight to it, or if a
    /// wire that can break is not there. A range
    /// that the peer has not exposed, or that does not fit the destination, fails in the
    /// completion. One that fails as `ResourceExhausted` has met a limit of this process, and may
    /// be posted again.
    fn read(&mut self, peer: Rank, read: Read) -> Result<(), Read>;

    /// The destination of a read in flight, if only `poll` writes to it. The caller may swap it for
    /// any other buffer with the same bytes.
    fn destination(&mut self, _peer: Rank, _token: usize) -> Option<&mut BufferMut> {
        None
    }

    /// The peer's bytes in place, or `None` if this transport cannot map them. While the buffer
    /// lives the peer's access is not revoked, even if the provider is dropped.
    ///
    /// # Safety
    ///
    /// The peer must have `span` on offer to us for as long as the buffer's bytes are read, since
    /// that is all that keeps it from writing there.
    #[allow(unsafe_code)]
    unsafe fn view(&mut self, _peer: Rank, _span: Span) -> Option<Result<Buffer>> {
        None
    }

    /// The peer's bytes in place, to be copied at once. Any failure gives `None`, and a read says
    /// why.
    fn peek(&mut self, _peer: Rank, _span: Span) -> Option<SharedBytes<'_>> {
        None
    }

    /// Does a bounded amount of work and gives one event. While idle it makes no system call,
    /// unless it [`polls_by_system_call`](Capabilities::polls_by_system_call).
    fn poll(&mut self, message: &mut MessageBuffer) -> Option<Event>;

    /// Asks for an edge on [`wake_fd`](Self::wake_fd) at the next event, or when a full wire has
    /// room. To miss nothing, poll and retry sends after this and before sleeping.
    fn arm(&mut self);

    /// What to sleep on after [`arm`](Self::arm).
    fn wake_fd(&self) -> Option<RawFd>;

    /// Has an edge when a rare event needs [`handle_control`](Self::handle_control), such as a
    /// connection coming or going. It needs no arming, and must always be watched.
    fn control_fd(&self) -> Option<RawFd> {
        None
    }

    /// Handles what `control_fd` announced. The outcome comes from `poll`.
    fn handle_control(&mut self) {}

    /// Running totals, by name.
    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}
