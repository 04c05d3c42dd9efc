//! Offers of GPU memory. They are made, matched and released as others are, but the machine cannot
//! move their bytes, since it must never wait for CUDA. It leaves that as [`Errand`]s and [`Job`]s.
//!
//! A reader may request a piece of such an offer, which comes back as an offer of host memory. A
//! request for no bytes is answered, once the tensor is written, with the ways to read it directly.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tensorlane_base::{Rank, Result, Transport, error};
use tensorlane_gpu::{GpuBuffer, GpuTensor, Mark};
use tensorlane_tensor::{Buffer, BufferMut, DType, Shape};
use tensorlane_transport::{Segment, Span};

use super::Machine;
use super::peer::{Offered, Stage};
use super::request::{self, Owner, RequestId, Source, Want};
use super::send::reported;
use super::table::Table;
use crate::key::{Channel, Key};
use crate::parcel::{Destination, Header, OfferId};
use crate::wire::{INLINE_LIMIT, Outgoing};

/// The most bytes in a piece.
pub const PIECE: usize = 4 << 20;

/// The answers that may go past the limit on offers, so that a reader can catch up with those.
const ANSWERS: usize = 4096;

/// Flags in the region of a span: it is a GPU's, and kernels may still be writing it.
const ON_GPU: u64 = 1 << 63;
const UNFINISHED: u64 = 1 << 62;

#[inline]
pub fn is_on_gpu(span: Span) -> bool {
    span.region & ON_GPU != 0
}

/// A GPU's span without its flags, and whether its bytes were already written when it was offered.
pub fn unflag(span: Span) -> (Span, bool) {
    (Span { region: span.region & !(ON_GPU | UNFINISHED), ..span }, span.region & UNFINISHED == 0)
}

pub struct GpuOffer {
    pub buffer: GpuBuffer,
    /// Behind the kernels that write it, unless they had finished.
    pub written: Option<Mark>,
}

/// A receive into host memory that has matched an offer of GPU memory.
pub struct Errand {
    pub id: RequestId,
    pub from: Rank,
    pub offer: OfferId,
    pub into: BufferMut,
}

/// A peer's request, which must be [answered](Machine::answer).
pub struct Job {
    pub reader: Rank,
    pub token: u64,
    pub offer: Arc<GpuOffer>,
    pub range: Range<usize>,
}

#[derive(Default)]
pub struct State {
    pub(super) answers: Table,
    requests_made: u64,
    pub errands: VecDeque<Errand>,
    pub jobs: VecDeque<Job>,
}

fn key(peer: Rank, token: u64) -> Key<'static> {
    Key { peer, channel: Channel::Errand(token), name: "" }
}

impl Machine {
    /// Offers another rank a tensor that has some bytes.
    pub fn send_gpu(
        &mut self,
        key: Key<'_>,
        tensor: &GpuTensor,
        written: Option<Mark>,
    ) -> Result<()> {
        self.check(key)?;
        self.check_step(key.channel)?;
        self.reserve(key.peer)?;
        let buffer = tensor.buffer().clone();
        let peer = &mut self.peers[key.peer];
        let place = buffer.place();
        let flags = ON_GPU | written.as_ref().map_or(0, |_| UNFINISHED);
        let span = Span { region: place.region | flags, offset: place.offset, len: buffer.len() };
        let gpu = Some(Arc::new(GpuOffer { buffer, written }));
        let name = reported(key);
        let offer =
            Offered { buffer: Buffer::default(), gpu, set: None, owed: true, name, request: None };
        peer.owed += 1;
        let id = peer.offers.insert(offer) as OfferId;
        self.totals.bytes_sent += span.len as u64;
        self.post(key.peer, Outgoing::Remote(&key, tensor.dtype(), tensor.shape(), id, span));
        Ok(())
    }

    /// Asks for a piece of an offer. Gives the key under which the answer is awaited.
    pub fn request(
        &mut self,
        (owner, offer): (Rank, OfferId),
        range: Range<usize>,
        want: Want,
    ) -> (Key<'static>, RequestId) {
        self.gpu.requests_made += 1;
        let key = key(owner, self.gpu.requests_made);
        let id = self.receive(key, want, Owner::Caller);
        if !self.requests.is_done(id) {
            self.post(owner, Outgoing::Request(&key, offer, &range));
        }
        (key, id)
    }

    pub(super) fn handle_request(&mut self, key: Key<'_>, id: OfferId, range: Range<usize>) {
        let Channel::Errand(token) = key.channel else { return };
        let reader = key.peer;
        let limit = self.config.offer_limit.saturating_add(ANSWERS);
        let peer = &mut self.peers[reader];
        let has_room = peer.unconsumed.max(peer.offers.len()) < limit;
        peer.unconsumed += 1;
        let fits = |offer: &Arc<GpuOffer>| {
            range.start <= range.end && range.end <= offer.buffer.len() && range.len() <= PIECE
        };
        let error = match peer.offers.get(id as usize).and_then(|it| it.gpu.clone()).filter(fits) {
            Some(offer) if has_room => {
                return self.gpu.jobs.push_back(Job { reader, token, offer, range });
            }
            Some(_) => error!(ResourceExhausted, "{ANSWERS} pieces of GPU tensors are under way"),
            // The release of an offer that was given up may overtake a request for it.
            None => error!(Internal, "bytes {range:?} were asked for, and are not on offer"),
        };
        self.post(reader, Outgoing::Error(&key, &error));
    }

    /// Bytes too many to ride inline must be in the arena.
    pub fn answer(&mut self, reader: Rank, token: u64, bytes: Result<Buffer>) {
        let key = key(reader, token);
        if self.peers[reader].stage == Stage::Down {
            return;
        }
        let sent = bytes.and_then(|bytes| {
            let shape = Shape::new(&[bytes.len()])?;
            if bytes.len() > INLINE_LIMIT {
                return self.offer(key, DType::U8, &shape, &bytes, None).map(drop);
            }
            self.post(reader, Outgoing::Inline(&key, DType::U8, &shape, &bytes));
            Ok(())
        });
        sent.unwrap_or_else(|error| self.post(reader, Outgoing::Error(&key, &error)));
    }

    /// Fails if the connection to `rank` has ended, after which its offers may be overwritten.
    pub fn check_connected(&self, rank: Rank) -> Result<()> {
        if self.peers[rank].stage == Stage::Down { Err(self.cause(rank)) } else { Ok(()) }
    }

    /// What carries the tensors of a rank that is connected, even while this one is closing.
    pub fn transport(&self, rank: Rank) -> Option<Transport> {
        self.lanes.get(self.peers[rank].lane).map(|lane| lane.provider.transport())
    }

    /// Registers a GPU's region with the NICs that reach `peer`, and if it `is_shown` lets that read it.
    pub fn register_gpu(&mut self, peer: Rank, region: u64, is_shown: bool) -> Result<()> {
        self.check_connected(peer)?;
        self.register(self.peers[peer].lane, region)?;
        if is_shown && !self.peers[peer].exposed.contains(&region) {
            self.expose(peer, region)?;
        }
        Ok(())
    }

    /// Has a NIC read a leased span to `into`, which stands for registered GPU memory of that length.
    pub fn read_to_gpu(
        &mut self,
        (owner, offer): (Rank, OfferId),
        span: Span,
        into: BufferMut,
    ) -> Result<RequestId> {
        self.check_rank(owner).and(self.check_connected(owner))?;
        let header = Header { dtype: DType::U8, shape: Shape::new(&[0])? };
        let stage = request::Stage::Reading { header, source: Source::Lease(offer), callers: true };
        let id = self.requests.insert(owner, Owner::Caller, stage);
        *self.peers[owner].leases.entry(offer).or_default() += 1;
        self.peers[owner].reading += 1;
        self.post_segments(id, owner, [Segment { from: span, at: 0 }].into(), into);
        Ok(id)
    }

    /// Says that an errand's bytes have landed, or why they will not.
    pub fn end_errand(&mut self, Errand { id, from, into, .. }: Errand, result: Result<()>) {
        // Closing has ended every request.
        if self.lanes.is_empty() {
            return;
        }
        let Err(error) = result else { return self.handle_read(id, into, Ok(())) };
        // No read of a provider's has failed, so the connection is as good as before.
        let stage = std::mem::replace(&mut self.requests.all[id].stage, request::Stage::Offered);
        let request::Stage::Reading { header, source, callers } = stage else {
            unreachable!("only a reading request has an errand")
        };
        self.peers[from].reading -= 1;
        let into = Destination { header, buffer: into };
        self.leave_unread(id, source, error, into, callers);
    }
}
