//! The streamed protocol, for a large tensor in memory that its receiver cannot read. The sender copies it
//! chunk by chunk through a few blocks of its arena, which stay in the cache. A receive that is waiting copies
//! each out and releases it, and ends with the last. Any other chunk is declined.
//!
//! Until then the stream has matched nothing, so the receive can be given up as ever. A sender whose chunk
//! is declined, or is not answered soon, offers a copy of the whole tensor instead. If its last chunk had
//! gone, that offer is marked as a repeat, and a receiver that has had the tensor ignores it.

use tensorlane_base::Result;
use tensorlane_tensor::{Buffer, BufferMut, SharedBytes};
use tensorlane_transport::{Region, Span, copy_shared_piece};

use super::transfers::Transfers;
use crate::held::Held;
use crate::job::{Job, MemoryJob, Purpose};
use crate::key::Key;
use crate::parcel::{Chunk, Header, Location, Offer, Parcel, PeerId, StreamId};
use crate::request::{Inflow, Outcome, Owner, Request, RequestId, Sink, Stage, Want};
use crate::wire::Outgoing;

/// The most that a receiver copies for one chunk, under the lock.
pub const LARGEST_CHUNK: usize = 1 << 20;

/// A send that has its credit, and its connection's turn to stream. It must be ended.
pub struct Outflow<'a> {
    peer: PeerId,
    key: Key<'a>,
    header: Header,
    id: StreamId,
    /// The bytes of the chunks that have been sent.
    pub sent: usize,
}

impl<'a> Outflow<'a> {
    /// `None` if another thread is streaming to that peer.
    pub fn begin(transfers: &mut Transfers, key: Key<'a>, header: Header) -> Result<Option<Self>> {
        transfers.check_key(key)?;
        let peer = transfers.peers.connect(&mut transfers.context, key.peer)?.id();
        if transfers.streams.sending.contains(&peer) {
            return Ok(None);
        }
        transfers.reserve(key.peer)?;
        transfers.streams.sending.insert(peer);
        Ok(Some(Self { peer, key, header, id: Region::new_id(), sent: 0 }))
    }

    /// Offers the next chunk, which is in the arena. Its request fails if it is declined.
    pub fn send(&mut self, transfers: &mut Transfers, bytes: Buffer) -> Result<RequestId> {
        let start = self.sent;
        let (offer, request) = self.hold(transfers, bytes, false)?;
        let (connection, context) = transfers.connection(self.peer)?;
        let chunk = Chunk { stream: self.id, start, offer };
        connection.post(context, Outgoing::Chunk(&self.key, &self.header, chunk));
        self.sent += offer.span.len;
        Ok(request)
    }

    /// Ends a stream that has delivered its tensor, or still may.
    pub fn succeed(self, transfers: &mut Transfers) {
        transfers.context.totals.bytes_sent += self.sent as u64;
        transfers.streams.sending.remove(&self.peer);
    }

    /// Ends a stream that cannot deliver its tensor: a chunk has been declined, or the last has not gone.
    pub fn abandon(self, transfers: &mut Transfers) {
        transfers.peers.get(self.peer).into_iter().for_each(|it| it.credits().refund(1));
        transfers.streams.sending.remove(&self.peer);
    }

    /// Ends a stream that may yet deliver its tensor, by offering a copy of that. The request ends when the
    /// copy is no longer needed.
    pub fn repeat(self, transfers: &mut Transfers, copy: Buffer) -> Result<RequestId> {
        transfers.streams.sending.remove(&self.peer);
        let (offer, request) = self.hold(transfers, copy, true)?;
        let (connection, context) = transfers.connection(self.peer)?;
        context.totals.bytes_sent += offer.span.len as u64;
        connection.post(context, Outgoing::Repeat(&self.key, &self.header, self.id, offer));
        Ok(request)
    }

    fn hold(
        &self,
        transfers: &mut Transfers,
        bytes: Buffer,
        is_whole: bool,
    ) -> Result<(Offer, RequestId)> {
        transfers.check_staying(self.peer)?;
        let request = transfers.requests.next_id();
        let (connection, context) = transfers.connection(self.peer)?;
        let place = bytes.place().expect("the arena's buffers have places");
        connection.expose(context, place.region)?;
        if connection.capabilities().is_some_and(|it| it.maps_peer_memory) {
            bytes.note_shared();
        }
        let span = Span { region: place.region, offset: place.offset, len: bytes.len() };
        let id = match is_whole {
            true => connection.hold(&self.key, Held::Host(bytes), Some(request)),
            false => connection.hold_piece(Held::Host(bytes), Some(request)),
        };
        transfers.requests.insert(self.peer.rank, Owner::Caller, Stage::Offered);
        Ok((Offer { id, span, location: Location::Host }, request))
    }
}

/// Says whether the posted receive `id` takes a chunk that has just been announced.
pub fn admit(transfers: &mut Transfers, id: RequestId, header: &Header, chunk: &Chunk) -> bool {
    let len = chunk.offer.span.len;
    let Ok(total) = header.shape.bytes(header.dtype) else { return false };
    let fits = (1..=LARGEST_CHUNK).contains(&len) && len <= total.saturating_sub(chunk.start);
    if !fits || transfers.requests.want(id).check_fit(header).is_err() {
        return false;
    }
    if chunk.start == 0 && !begin_inflow(transfers, id, chunk.stream, total) {
        return false;
    }
    let inflow = transfers.requests[id].inflow.as_mut();
    let inflow = inflow.filter(|it| it.stream == chunk.stream && it.announced == chunk.start);
    inflow.map(|it| it.announced += len).is_some()
}

fn begin_inflow(transfers: &mut Transfers, id: RequestId, stream: StreamId, total: usize) -> bool {
    let old = transfers.requests[id].inflow.take().unwrap_or_default().sink;
    let sink = match (transfers.requests.want(id), old) {
        (_, sink @ Sink::Array(_)) => sink,
        (Want::Into(_), _) => Sink::None,
        (Want::Copy, old) => {
            drop(old);
            let Ok((buffer, commit)) = transfers.allocate(total) else { return false };
            let prefault =
                |commit| MemoryJob { commit: Some(commit), ..MemoryJob::of(Purpose::Prefault) };
            transfers.context.jobs.extend(commit.map(prefault).map(Job::Memory));
            Sink::Fresh(buffer)
        }
        // A view of the whole copy is one copy in all, and this would be two.
        _ => return false,
    };
    let request = &mut transfers.requests[id];
    request.prefix = None;
    request.inflow = Some(Box::new(Inflow { stream, announced: 0, copied: 0, sink }));
    true
}

/// Copies a chunk that a posted receive has admitted. Says false if the receive has left that stream.
#[allow(unsafe_code)]
pub fn copy(request: &mut Request, chunk: &Chunk, bytes: SharedBytes<'_>) -> bool {
    let Request { stage: Stage::Posted(want), inflow: Some(inflow), .. } = request else {
        return false;
    };
    let range = chunk.start..chunk.start + bytes.len();
    if inflow.stream != chunk.stream || range.end > inflow.announced {
        return false;
    }
    let copy_to = |into: &mut BufferMut| {
        let total = into.len();
        into.get_mut(range).map(|part| copy_shared_piece(part, bytes, total)).is_some()
    };
    let is_copied = match (&mut inflow.sink, want) {
        (Sink::Fresh(buffer), _) => copy_to(buffer),
        (Sink::None, Want::Into(into)) => copy_to(&mut into.buffer),
        (Sink::None, _) => false,
        (Sink::Array(array), _) => array.as_mut().is_ok_and(|mut array| {
            // SAFETY: the bytes are on offer, or are this rank's own, until this returns.
            array.unpack_part(chunk.start, unsafe { bytes.assume_unchanging() });
            true
        }),
    };
    inflow.copied += bytes.len();
    is_copied
}

/// The outcome of a posted receive that has copied all of a tensor with this header.
pub fn take_if_whole(transfers: &mut Transfers, id: RequestId, header: &Header) -> Option<Outcome> {
    let total = header.shape.bytes(header.dtype).ok()?;
    let is_whole = |inflow: &mut Box<Inflow>| match &inflow.sink {
        Sink::Fresh(buffer) if buffer.len() != total => false,
        _ => inflow.copied == total,
    };
    let inflow = transfers.requests[id].inflow.take_if(is_whole)?;
    let received = &mut transfers.context.totals.bytes_received;
    *received = received.wrapping_add(total as u64);
    Some(match inflow.sink {
        Sink::None => Outcome::Filled(transfers.requests.take_destination(id)?),
        Sink::Fresh(buffer) => {
            Outcome::Received(Parcel { header: header.clone(), buffer: buffer.freeze() })
        }
        Sink::Array(_) => Outcome::Released,
    })
}
