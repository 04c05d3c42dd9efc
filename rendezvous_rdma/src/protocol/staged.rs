//! The owner's half of the staged protocol. GPU memory is offered, matched and released as any other,
//! but the machine never waits for CUDA, and so leaves the copying to jobs.
//!
//! A reader sends a staging request for a chunk of the offer, which comes back as an offer of host
//! memory. A request for no bytes is answered, once the tensor is written, with how to read it directly.

use std::ops::Range;
use std::sync::Arc;

use tensorlane_base::{Rank, Result, error};
use tensorlane_tensor::{Buffer, DType, Shape};
use tensorlane_transport::Span;

use super::eager;
use super::read::{self, Offering};
use super::transfers::Transfers;
use crate::held::{GpuMemory, Held};
use crate::job::{Job, StagingRequest, UnmapRequest};
use crate::key::{Channel, Key};
use crate::parcel::{Header, Location, Offer, OfferId, PeerId};
use crate::request::{Owner, RequestId, Stage};
use crate::wire::{INLINE_LIMIT, Outgoing};

/// The most bytes in a chunk.
pub const CHUNK: usize = 4 << 20;

/// How many answers may go past the limit on offers, so that a reader can catch up with those.
const ANSWERS: usize = 4096;

/// The key under which one staging request is answered.
pub fn answer_key(peer: Rank, token: u64) -> Key<'static> {
    Key { peer, channel: Channel::Staging(token), name: "" }
}

/// Offers another rank a GPU's memory, of at least one byte. If it `is_tracked`, this gives a request
/// that ends when the memory is no longer needed.
pub fn offer(
    transfers: &mut Transfers,
    key: &Key<'_>,
    header: &Header,
    memory: Arc<dyn GpuMemory>,
    location: Location,
    is_tracked: bool,
) -> Result<Option<RequestId>> {
    let request = is_tracked.then(|| transfers.requests.next_id());
    let (connection, context) = transfers.reserve(key.peer)?;
    let place = memory.place();
    let span = Span { region: place.region, offset: place.offset, len: memory.byte_len() };
    let offer = Offer { id: connection.hold(key, Held::Gpu(memory), request), span, location };
    context.totals.bytes_sent += span.len as u64;
    connection.post(context, Outgoing::Remote(key, header.dtype, &header.shape, offer));
    Ok(request.map(|_| transfers.requests.insert(key.peer, Owner::Caller, Stage::Offered)))
}

/// `range` counts from the start of the region, since a reader of a set asks for parts of its block.
pub fn handle_request(
    transfers: &mut Transfers,
    key: Key<'_>,
    offer: OfferId,
    range: Range<usize>,
) {
    let Channel::Staging(token) = key.channel else { return };
    let Some(connection) = transfers.peers.of_rank_mut(key.peer) else { return };
    let context = &mut transfers.context;
    let has_room = connection.outstanding() < context.config.offer_limit.saturating_add(ANSWERS);
    connection.credits().spend();
    let memory = connection.offers().get(offer).and_then(|it| it.held.gpu_memory());
    let within = |memory: &Arc<dyn GpuMemory>| {
        let first = memory.place().offset;
        let range = range.start.checked_sub(first)?..range.end.checked_sub(first)?;
        let fits =
            range.start <= range.end && range.end <= memory.byte_len() && range.len() <= CHUNK;
        fits.then(|| (memory.clone(), range))
    };
    let error = match memory.and_then(within) {
        Some((memory, range)) if has_room => {
            let request = StagingRequest { reader: connection.id(), token, memory, range };
            return context.jobs.push_back(Job::ServeGpu(request));
        }
        Some(_) => {
            error!(ResourceExhausted, "{ANSWERS} chunks of GPU tensors are under way")
        }
        // The release of an offer that was given up may overtake a request for it.
        None => error!(Internal, "bytes {range:?} were asked for, and are not on offer"),
    };
    connection.post(context, Outgoing::Error(&key, &error));
}

/// The owner of a region wants to free it, and so this rank must unmap it.
pub fn handle_unmap(transfers: &mut Transfers, key: Key<'_>, region: u64) {
    let Channel::Staging(token) = key.channel else { return };
    let Some(connection) = transfers.peers.of_rank_mut(key.peer) else { return };
    connection.credits().spend();
    let request = UnmapRequest { owner: connection.id(), token, region };
    transfers.context.jobs.push_back(Job::UnmapGpu(request));
}

/// Answers a staging request. Bytes too many for the eager protocol must be in the arena.
pub fn answer(transfers: &mut Transfers, reader: PeerId, token: u64, bytes: Result<Buffer>) {
    let key = answer_key(reader.rank, token);
    let Ok((connection, context)) = transfers.connection(reader) else { return };
    let sent = bytes.and_then(|bytes| {
        let shape = Shape::new(&[bytes.len()])?;
        if bytes.len() > INLINE_LIMIT {
            return read::offer(
                connection,
                context,
                &key,
                Offering::new(DType::U8, &shape, &bytes),
                None,
            );
        }
        eager::send(connection, context, &key, DType::U8, &shape, &bytes);
        Ok(())
    });
    if let Err(error) = sent {
        connection.post(context, Outgoing::Error(&key, &error));
    }
}
