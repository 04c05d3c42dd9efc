//! The read protocol: the sender offers registered memory, and the receiver reads and releases it.

use smallvec::SmallVec;
use tensorlane_base::{Error, Result, bail};
use tensorlane_memory_registry::Commit;
use tensorlane_tensor::{Allocator, Buffer, BufferMut, DType, Heap, Shape, copy_bytes};
use tensorlane_transport::{NIC_EAGER_LIMIT, Read, Segment, Span};

use super::select::{Memory, Protocol, Target, select};
use super::transfers::Transfers;
use crate::connection::{Connection, Context};
use crate::held::Held;
use crate::job::{Job, MemoryJob, PinJob, Purpose, StagedRead};
use crate::key::{Channel, Key};
use crate::parcel::{Destination, Header, Location, Offer, Parcel, PeerId, RemoteOffer};
use crate::request::{NO_ARRIVAL, Outcome, Owner, Reading, RequestId, Source, Stage, Want};
use crate::wire::{Notice, Outgoing};

/// Registered host memory to offer.
pub struct Offering<'a> {
    pub dtype: DType,
    pub shape: &'a Shape,
    pub buffer: &'a Buffer,
    /// What keeps `buffer`.
    pub held: Held,
}

impl<'a> Offering<'a> {
    #[inline]
    pub fn new(dtype: DType, shape: &'a Shape, buffer: &'a Buffer) -> Self {
        Self { dtype, shape, buffer, held: Held::Host(buffer.clone()) }
    }
}

/// Offers memory for which a credit has been spent. `request` ends when that is no longer needed.
#[inline(always)]
pub fn offer(
    connection: &mut Connection,
    context: &mut Context,
    key: &Key<'_>,
    Offering { dtype, shape, buffer, held }: Offering<'_>,
    request: Option<RequestId>,
) -> Result<()> {
    let Some(place) = buffer.place() else { bail!(Internal, "an offer is not in the arena") };
    connection.expose(context, place.region)?;
    let capabilities = connection.capabilities();
    if capabilities.is_none_or(|it| it.maps_peer_memory) {
        buffer.note_shared();
    }
    // The holder of a lease may never read it.
    let is_eager = buffer.len() <= capabilities.map_or(NIC_EAGER_LIMIT, |it| it.eager_limit)
        && !matches!(key.channel, Channel::Publish(_));
    let span = Span { region: place.region, offset: place.offset, len: buffer.len() };
    let offer = Offer { id: connection.hold(key, held, request), span, location: Location::Host };
    context.totals.bytes_sent += span.len as u64;
    let payload = is_eager.then_some(buffer);
    connection.post_with_payload(context, Outgoing::Remote(key, dtype, shape, offer), payload);
    Ok(())
}

/// As [`offer`], for a caller's send. If it `is_tracked`, this gives the request.
#[inline(always)]
pub fn send_reserved(
    transfers: &mut Transfers,
    peer: PeerId,
    key: &Key<'_>,
    offering: Offering<'_>,
    is_tracked: bool,
) -> Result<Option<RequestId>> {
    let request = is_tracked.then(|| transfers.requests.next_id());
    let (connection, context) = transfers.connection(peer)?;
    let offered = offer(connection, context, key, offering, request);
    offered.inspect_err(|_| connection.credits().refund(1))?;
    Ok(request.map(|_| transfers.requests.insert(key.peer, Owner::Caller, Stage::Offered)))
}

/// Starts the read for a receive that fits the tensor, or fails and leaves it posted.
#[inline]
pub fn start(
    transfers: &mut Transfers,
    id: RequestId,
    header: &Header,
    source: Source,
) -> Result<()> {
    let remote = source.remote().expect("only a peer's memory is read");
    let RemoteOffer { owner, offer } = remote;
    let callers = match &transfers.requests[id].stage {
        Stage::Posted(Want::Into(into)) => {
            Some((transfers.memory_of(&into.buffer), into.buffer.place()))
        }
        _ => None,
    };
    let memory = callers.map_or(Memory::Arena, |(memory, _)| memory);
    let capabilities = transfers.connection(owner)?.0.capabilities();
    let protocol =
        select(Memory::of_offer(&offer), Target::Memory(memory), offer.span.len, capabilities);
    // Nothing can interrupt a staged read, so it does not get memory that may be only borrowed.
    let is_in_place =
        callers.is_some() && (protocol == Protocol::Read || memory != Memory::Unregistered);
    let (fresh, commit) = match is_in_place {
        true => (None, None),
        false => {
            transfers.allocate(offer.span.len).map(|(buffer, commit)| (Some(buffer), commit))?
        }
    };
    let place = fresh.as_ref().map_or(callers.and_then(|(_, place)| place), BufferMut::place);
    let pin = match place.filter(|_| protocol != Protocol::Staged) {
        Some(place) => register(transfers, owner, place.region)?,
        None => None,
    };

    let prefix = transfers.requests[id].prefix.filter(|_| is_in_place);
    let destination = transfers.requests.take_destination(id);
    // An owned destination that no read can land in is replaced, which is cheaper than a copy.
    let is_callers = destination.as_ref().is_some_and(|it| is_in_place || !it.is_borrowed);
    let mut into = fresh.or(destination.map(|it| it.buffer)).unwrap_or_default();
    let reading = Reading::new(header.clone(), source, is_callers);
    let connection = transfers.peers.get(owner).expect("it was connected above");
    if let Source::Lease(_) = source {
        connection.reads().hold(offer.id);
    } else {
        let provider = &transfers.context.providers[connection.provider()];
        if transfers.payloads.take(provider, owner.rank, offer.id, &mut into) {
            succeed(transfers, id, reading, into);
            return Ok(());
        }
    }
    connection.reads().begin();
    transfers.requests[id].stage = Stage::Reading(reading);
    if protocol == Protocol::Staged {
        transfers.context.jobs.push_back(Job::ReadGpu(StagedRead {
            id,
            from: remote,
            into,
            commit,
        }));
    } else {
        let segments = [rest_of(offer.span, copied_of(prefix, offer.span))].into();
        post_when_ready(
            connection,
            &mut transfers.context,
            Read { token: id, into, segments },
            commit,
            pin,
        );
    }
    Ok(())
}

/// As [`start`], of what a lease keeps.
pub fn start_leased(
    transfers: &mut Transfers,
    id: RequestId,
    header: &Header,
    lease: RemoteOffer,
) -> Result<()> {
    transfers.check_staying(lease.owner)?;
    start(transfers, id, header, Source::Lease(lease))
}

/// How much of `span` is in a destination that has the bytes of `prefix`.
///
/// The same place means the same tensor: its memory is not reused before its offer has been
/// answered, and that offer goes to the receive that its fragments went to, unless that has ended.
#[inline]
pub fn copied_of(prefix: Option<Span>, span: Span) -> usize {
    let is_same = |it: &Span| it.region == span.region && it.offset == span.offset;
    prefix.filter(is_same).map_or(0, |it| it.len.min(span.len))
}

#[inline]
fn rest_of(span: Span, copied: usize) -> Segment {
    let from = Span { offset: span.offset.wrapping_add(copied), len: span.len - copied, ..span };
    Segment { from, at: copied }
}

/// Reads pieces of what a lease keeps, into registered memory. Whatever goes wrong is in the outcome.
pub fn start_segments(
    transfers: &mut Transfers,
    lease: RemoteOffer,
    segments: SmallVec<[Segment; 1]>,
    into: Destination,
) -> RequestId {
    let id = transfers.requests.insert(lease.owner.rank, Owner::Caller, Stage::Offered);
    let region = into.buffer.place().expect("registered memory has a place").region;
    let reached = check_reach(transfers, lease.owner, &into.buffer, &segments);
    match reached.and_then(|()| register(transfers, lease.owner, region)) {
        Err(error) => transfers.finish(id, Outcome::Failed(error, Some(into))),
        Ok(pin) => {
            let reading = Reading::new(into.header, Source::Lease(lease), true);
            transfers.requests[id].stage = Stage::Reading(reading);
            let connection = transfers.peers.get(lease.owner).expect("it was connected above");
            connection.reads().hold(lease.offer.id);
            connection.reads().begin();
            let read = Read { token: id, into: into.buffer, segments };
            post_when_ready(connection, &mut transfers.context, read, None, pin);
        }
    }
    id
}

/// Fails if `into` is in a GPU's memory, and the pair has moved to a provider that cannot reach that.
#[inline]
fn check_reach(
    transfers: &mut Transfers,
    owner: PeerId,
    into: &BufferMut,
    segments: &[Segment],
) -> Result<()> {
    let is_on_gpu = into.is_empty() && segments.iter().any(|it| it.from.len > 0);
    let reaches = |it: &mut Connection| it.capabilities().is_some_and(|it| it.reaches_gpu);
    if is_on_gpu && !transfers.peers.get(owner).is_none_or(reaches) {
        bail!(FailedPrecondition, "the pair has left the transport that reaches a GPU's memory");
    }
    Ok(())
}

/// Registers a destination's region if the provider needs that, or gives the job that must come first.
#[inline]
fn register(transfers: &mut Transfers, owner: PeerId, region: u64) -> Result<Option<PinJob>> {
    let (connection, context) = transfers.connection(owner)?;
    if connection.capabilities().is_some_and(|it| it.reads_into_unregistered)
        || context.providers.is_registered(connection.provider(), region)
    {
        return Ok(None);
    }
    match context.providers.pin_job(connection.provider(), region) {
        None => context.providers.register(connection.provider(), region).map(|()| None),
        job => Ok(job),
    }
}

#[inline]
fn post_when_ready(
    connection: &mut Connection,
    context: &mut Context,
    read: Read,
    commit: Option<Commit>,
    pin: Option<PinJob>,
) {
    if commit.is_none() && pin.is_none() {
        return connection.post_read(context, read);
    }
    let purpose = Purpose::Read { id: read.token, into: read.into, segments: read.segments };
    context.jobs.push_back(Job::Memory(MemoryJob { commit, pins: Vec::from_iter(pin), purpose }));
}

/// Posts a read that has waited for a new wire.
pub fn post_again(transfers: &mut Transfers, owner: PeerId, read: Read) {
    let place = read.into.place().filter(|_| !read.into.is_empty());
    let pin = place.and_then(|it| register(transfers, owner, it.region).ok().flatten());
    match transfers.connection(owner) {
        Ok((connection, context)) if pin.is_some() => {
            post_when_ready(connection, context, read, None, pin)
        }
        _ => post_prepared(transfers, read),
    }
}

/// Posts a read whose destination a job has made ready.
pub fn post_prepared(transfers: &mut Transfers, read: Read) {
    let Stage::Reading(reading) = &transfers.requests[read.token].stage else { unreachable!() };
    let owner = reading.source.remote().expect("only a peer's memory is read").owner;
    if let Err(error) = check_reach(transfers, owner, &read.into, &read.segments) {
        return leave_unread(transfers, read.token, read.into, error);
    }
    let Ok((connection, context)) = transfers.connection(owner) else {
        return fail(transfers, read.token, read.into);
    };
    let needs_registration =
        connection.capabilities().is_some_and(|it| !it.reads_into_unregistered);
    let place = read.into.place().filter(|_| needs_registration);
    match place.map_or(Ok(()), |it| context.providers.register(connection.provider(), it.region)) {
        Ok(()) => connection.post_read(context, read),
        Err(error) => leave_unread(transfers, read.token, read.into, error),
    }
}

/// Takes the state of a read whose destination has come back.
#[inline]
fn end(transfers: &mut Transfers, id: RequestId) -> Reading {
    let reading = transfers.requests.take_reading(id);
    if let Some(connection) = reading.source.remote().and_then(|it| transfers.peers.get(it.owner)) {
        connection.end_read(&mut transfers.context, id);
    }
    reading
}

/// Every byte that was asked for has landed.
#[inline]
pub fn complete(transfers: &mut Transfers, id: RequestId, into: BufferMut) {
    let request = &mut transfers.requests[id];
    if let Stage::Reading(Reading { is_partial: is_partial @ true, source, .. }) =
        &mut request.stage
        && let Some(remote) = source.remote()
        && !matches!(request.owner, Owner::Nobody)
    {
        *is_partial = false;
        let segments = [rest_of(remote.offer.span, 0)].into();
        return post_prepared(transfers, Read { token: id, into, segments });
    }
    let reading = end(transfers, id);
    succeed(transfers, id, reading, into);
}

/// Ends a receive whose tensor is now in `buffer`.
#[inline]
pub fn succeed(transfers: &mut Transfers, id: RequestId, reading: Reading, buffer: BufferMut) {
    let_go(transfers, id, reading.source);
    let outcome = match reading.is_callers {
        true => Outcome::Filled(Destination::owned(reading.header, buffer)),
        false => Outcome::Received(Parcel { header: reading.header, buffer: buffer.freeze() }),
    };
    transfers.finish(id, outcome);
}

/// Tells the owner that a request has finished with what it was reading.
#[inline]
fn let_go(transfers: &mut Transfers, id: RequestId, source: Source) {
    let request = &transfers.requests[id];
    // It was given back, and this rank has begun to close since.
    let is_unwanted = matches!(request.owner, Owner::Nobody) && request.arrival != NO_ARRIVAL;
    match source {
        Source::Offer(remote) if is_unwanted => {
            if let Some(connection) = transfers.peers.get(remote.owner) {
                connection.notify(&mut transfers.context, Notice::Declined(remote.offer.id));
            }
        }
        Source::Unread(remote) if is_unwanted => decline_unread(transfers, &remote),
        Source::Offer(remote) => match request.owner {
            Owner::Schedule(schedule) => transfers.release_for(schedule, remote.into(), true),
            _ => transfers.release(remote.into()),
        },
        Source::Local(Some(release)) => transfers.release(release),
        Source::Unread(remote) | Source::Lease(remote) => transfers.end_lease(&remote),
        Source::Local(None) => {}
    }
}

/// Tells the owner of an offer that is held unread that it will never be received.
pub fn decline_unread(transfers: &mut Transfers, remote: &RemoteOffer) {
    if let Some(connection) = transfers.peers.get(remote.owner) {
        connection.end_lease(&mut transfers.context, remote.offer.id, Notice::Declined);
    }
}

/// Ends a read whose connection has ended.
pub fn fail(transfers: &mut Transfers, id: RequestId, buffer: BufferMut) {
    let reading = end(transfers, id);
    let request = &transfers.requests[id];
    // A failure that waits in the table has nobody to give the destination to.
    let has_caller = reading.is_callers && !matches!(request.owner, Owner::Table);
    let into = has_caller.then(|| Destination::owned(reading.header, buffer));
    transfers.finish(id, Outcome::Failed(transfers.loss(request.peer), into));
}

/// Ends a read that this rank could not make, as for want of memory. The connection is as good as
/// before, and the tensor stays on offer for the next receive.
pub fn leave_unread(transfers: &mut Transfers, id: RequestId, buffer: BufferMut, error: Error) {
    let Reading { header, source, is_callers, .. } = end(transfers, id);
    let failed =
        Outcome::Failed(error, is_callers.then(|| Destination::owned(header.clone(), buffer)));
    let arrival = transfers.requests[id].arrival;
    let remote = match source {
        Source::Offer(remote) if arrival != NO_ARRIVAL => {
            transfers
                .peers
                .get(remote.owner)
                .into_iter()
                .for_each(|it| it.reads().hold(remote.offer.id));
            remote
        }
        Source::Unread(remote) if arrival != NO_ARRIVAL => remote,
        _ => {
            let_go(transfers, id, source);
            return transfers.finish(id, failed);
        }
    };
    let unread = Outcome::Leased(header, remote);
    match transfers.requests[id].owner {
        Owner::Caller | Owner::Callback => {
            let claim =
                transfers.requests.insert(remote.owner.rank, Owner::Table, Stage::Done(unread));
            transfers.requests[claim].arrival = arrival;
            transfers.requests[id].claim = Some(claim);
            transfers.finish(id, failed);
        }
        Owner::Nobody => {
            transfers.requests.remove(id);
            decline_unread(transfers, &remote);
        }
        _ => transfers.finish(id, unread),
    }
}

/// Whether a read may still land in the destination that the caller brought.
pub fn is_landing(transfers: &Transfers, id: RequestId) -> bool {
    matches!(transfers.requests[id].stage, Stage::Reading(Reading { is_callers: true, .. }))
}

/// A destination like that of a request that [`is_landing`].
pub fn spare_destination(transfers: &mut Transfers, id: RequestId) -> Option<Destination> {
    let Stage::Reading(Reading { header, .. }) = &transfers.requests[id].stage else { return None };
    let header = header.clone();
    let len = header.shape.bytes(header.dtype).ok()?;
    let (buffer, commit) =
        transfers.allocate(len).or_else(|_| Heap.allocate(len).map(|it| (it, None))).ok()?;
    let prefault = |commit| MemoryJob { commit: Some(commit), ..MemoryJob::of(Purpose::Prefault) };
    transfers.context.jobs.extend(commit.map(prefault).map(Job::Memory));
    Some(Destination::owned(header, buffer))
}

/// Has the rest of a read land in `spare`, and gives the caller's destination. If the provider
/// cannot do that, `spare` comes back.
pub fn redirect(
    transfers: &mut Transfers,
    id: RequestId,
    mut spare: Destination,
) -> Result<Destination, Destination> {
    let Transfers { peers, context, requests, .. } = transfers;
    let is_slow = spare.buffer.len() > context.config.slow_from;
    let Stage::Reading(reading) = &mut requests[id].stage else { return Err(spare) };
    let region = spare.buffer.place().map(|place| place.region);
    let connection = reading.source.remote().and_then(|it| peers.get(it.owner));
    let landing = connection.and_then(|it| it.swappable_destination(context, id, region));
    let Some(landing) = landing.filter(|it| it.len() == spare.buffer.len()) else {
        return Err(spare);
    };
    // Copying much would hold the lock for long, so a large tensor is read a second time instead.
    if !is_slow {
        copy_bytes(&mut spare.buffer, landing);
    }
    std::mem::swap(&mut spare.buffer, landing);
    reading.is_callers = false;
    reading.is_partial = is_slow;
    Ok(spare)
}
