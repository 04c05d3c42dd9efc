//! The part of a work request that is in flight: its packets, and where its responses land.

use super::congestion::Direction;
use super::send_queue::{Posted, SendQueue};
use super::shared::{Config, Shared, Step};
use super::work::{Operation, Status, Violation};
use crate::batch::Batch;
use crate::packet::{Body, Packet, Part, Psn, RemoteRange};
use crate::slot::Slot;

/// Part of a work request, which has been assigned the PSNs `psn..end`.
pub struct Chunk {
    pub psn: Psn,
    pub end: Psn,
    /// The work request's number in the send queue, and which of its bytes these are.
    pub request: u64,
    pub offset: usize,
    pub len: usize,
    pub is_last: bool,
    pub direction: Direction,
    /// For an inbound one, how many earlier READs and atomics were outstanding when it began.
    pub outstanding: u8,
    /// What it still counts in the congestion window.
    pub charge: usize,
}

/// What must hold of a work request before its first packet is sent.
#[inline]
pub fn check(qp: &Config, shared: &Shared, posted: &Posted) -> Result<(), Violation> {
    let operation = &posted.request.operation;
    if operation.fetches() && qp.attributes.max_reads == 0 {
        let rule = "a READ or an atomic was posted on a queue pair whose max_rd_atomic is 0";
        return Err(Violation::new(Status::LocalOperation, rule));
    }
    if matches!(operation, Operation::Atomic { .. }) && posted.len != 8 {
        let rule = format_args!("an atomic's result takes 8 bytes, and not {}", posted.len);
        return Err(Violation::new(Status::LocalLength, rule));
    }
    posted.check(qp, &shared.memory, qp.attributes.max_message)
}

/// Adds the packet of `chunk` that has `psn`, and gives the PSN of the next. `None` if the batch is
/// full.
#[inline]
pub fn push_packet(
    qp: &Config,
    queue: &SendQueue,
    shared: &Shared,
    batch: &mut Batch,
    chunk: &Chunk,
    psn: Psn,
) -> Step<Option<Psn>> {
    let posted = queue.get(chunk.request).expect("a chunk's work request is not complete");
    let mtu = qp.attributes.mtu;
    let skipped = psn.since(chunk.psn) as usize * mtu;
    let offset = chunk.offset + skipped;
    let ends_chunk = psn + 1 == chunk.end;
    let part = Part { first: offset == 0, last: ends_chunk && chunk.is_last };
    let mut packet = Packet::new(qp.attributes.dest_qpn, psn, Body::Unsupported(0));
    packet.wants_ack = ends_chunk;
    match posted.request.operation {
        Operation::Send { immediate } | Operation::Datagram { immediate, .. } => {
            let immediate = immediate.filter(|_| part.last);
            packet.solicited = posted.request.solicited && part.last;
            packet.body = Body::Send { part, immediate, payload: &[] };
        }
        Operation::Write { address, rkey, immediate } => {
            let range = part.first.then_some(RemoteRange { address, rkey, len: posted.len });
            let immediate = immediate.filter(|_| part.last);
            packet.solicited = posted.request.solicited && immediate.is_some();
            packet.body = Body::Write { part, range, immediate, payload: &[] };
        }
        Operation::Read { address, rkey } => {
            let whole = RemoteRange { address, rkey, len: chunk.offset + chunk.len };
            // A READ is answered whatever this bit says. It tells our own responder that a work
            // request begins, so that the chunks of one count once against `max_dest_rd_atomic`.
            packet.wants_ack = chunk.offset == 0;
            packet.body = Body::Read(whole.skip(offset));
        }
        Operation::Atomic { address, rkey, operation } => {
            packet.body = Body::Atomic { address, rkey, operation };
        }
    }
    if chunk.direction == Direction::Inbound {
        packet.outstanding = Slot::of_qpn(packet.dest_qpn).map_or(0, |_| chunk.outstanding);
        return Ok(batch.push(&packet).then_some(chunk.end));
    }
    let payload = posted.gather(qp, &shared.memory, offset, (chunk.len - skipped).min(mtu));
    let payload = payload.map_err(|violation| violation.blame(Some(chunk.request)))?;
    Ok(batch.push_with(&packet, &payload).then_some(psn + 1))
}

/// Writes the response `packet` to the local memory of `chunk`.
#[inline]
pub fn land(
    qp: &Config,
    queue: &SendQueue,
    shared: &Shared,
    chunk: &Chunk,
    packet: &Packet,
) -> Result<(), Violation> {
    let posted = queue.get(chunk.request).expect("a chunk's work request is not complete");
    let skipped = packet.psn.since(chunk.psn) as usize * qp.attributes.mtu;
    let due = (chunk.len - skipped).min(qp.attributes.mtu);
    match (&posted.request.operation, packet.body) {
        (Operation::Read { .. }, Body::Response { payload, .. }) if payload.len() == due => {
            posted.scatter(qp, &shared.memory, chunk.offset + skipped, payload)
        }
        (Operation::Read { .. }, Body::Response { payload, .. }) => {
            let len = payload.len();
            let rule = format_args!(
                "the peer answered a READ with {len} bytes where {due} were due; the two ends \
                 must have one path MTU"
            );
            Err(Violation::new(Status::BadResponse, rule))
        }
        (Operation::Atomic { .. }, Body::AtomicAcknowledge { original, .. }) => {
            posted.scatter(qp, &shared.memory, 0, &original.to_ne_bytes())
        }
        _ => {
            Err(Violation::new(Status::BadResponse, "the peer's response does not fit the request"))
        }
    }
}
