//! The half of a reliable queue pair that carries out the peer's requests (9.7.4).

use std::collections::VecDeque;
use std::time::Duration;

use super::checks::{apply, check_length, check_payload, grant, invalid, out_of_order};
use super::memory::Access;
use super::response::{Content, Response};
use super::shared::{Config, Shared, Step, Stop};
use super::work::{Opcode, ReceiveRequest, Status, Violation, WorkCompletion};
use crate::batch::Batch;
use crate::packet::{Body, Packet, Part, Psn, RemoteRange, Syndrome, packets_for};

/// The most READs and atomics that a peer may have in flight on one queue pair. It is what rxe
/// has, since perftest asks its own device for as many as its peer's.
pub const MAX_READS_IN_FLIGHT: usize = 128;
/// The fewest responses that are kept. The chunks of one READ may be more than the peer's limit.
const MIN_KEPT: usize = 16;

/// Where ACKs are delayed, one serves at most this many requests for one.
const ACK_EVERY: usize = 8;

/// A message whose last part is yet to come.
enum Partial {
    Send { receive: ReceiveRequest, len: usize },
    Write { rest: RemoteRange, len: usize },
}

/// Whether a request was carried out, or must wait for a receive to be posted.
enum Taken {
    Yes,
    NotReady,
}

pub struct Responder {
    expected: Psn,
    msn: u32,
    responses: VecDeque<Response>,
    /// How many at the front of `responses` have nothing to send.
    sent: usize,
    partial: Option<Partial>,
    /// The latest packet of a SEND or a WRITE.
    last_data: Option<Psn>,
    unacknowledged: usize,
    /// When an ACK is to go, at the latest.
    ack_at: Option<Duration>,
    nak: Option<Syndrome>,
    /// A NAK has been sent for the expected PSN, so later packets are dropped silently.
    has_sent_nak: bool,
    /// What was wrong with the expected request. The queue pair fails once the responses before it
    /// and its NAK have been sent.
    violation: Option<Violation>,
}

impl Responder {
    pub fn new(expected: Psn) -> Self {
        Self {
            expected,
            msn: 0,
            responses: VecDeque::new(),
            sent: 0,
            partial: None,
            last_data: None,
            unacknowledged: 0,
            ack_at: None,
            nak: None,
            has_sent_nak: false,
            violation: None,
        }
    }

    pub fn expected(&self) -> Psn {
        self.expected
    }

    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.ack_at
    }

    #[inline]
    pub fn has_work(&self, now: Duration) -> bool {
        self.is_ack_due(now) || self.sent < self.responses.len()
    }

    #[inline]
    fn is_ack_due(&self, now: Duration) -> bool {
        self.nak.is_some() || self.ack_at.is_some_and(|at| at <= now)
    }

    /// Makes a delayed ACK due now.
    pub fn flush_ack(&mut self) {
        self.ack_at = self.ack_at.and(Some(Duration::ZERO));
    }

    /// The `wr_id` of the receive that holds part of a message, and its status now that the queue
    /// pair has ended.
    pub fn unfinished_receive(&self) -> Option<(u64, Status)> {
        let Some(Partial::Send { receive, .. }) = &self.partial else { return None };
        let status = self.violation.as_ref().map(|violation| violation.status);
        let own = status.filter(|it| matches!(it, Status::LocalLength | Status::LocalProtection));
        Some((receive.id, own.unwrap_or(Status::Flushed)))
    }

    #[inline]
    pub fn handle(&mut self, qp: &Config, shared: &mut Shared, packet: &Packet) {
        if self.violation.is_some() {
            return;
        }
        if packet.psn.is_before(self.expected) {
            return self.handle_duplicate(qp, shared, packet);
        }
        if packet.psn != self.expected {
            shared.counters.out_of_order += 1;
            if !std::mem::replace(&mut self.has_sent_nak, true) {
                self.nak = Some(Syndrome::OutOfSequence);
            }
            return;
        }
        self.nak = match self.execute(qp, shared, packet) {
            Ok(Taken::Yes) => None,
            Ok(Taken::NotReady) => {
                shared.counters.not_ready += 1;
                Some(Syndrome::NotReady(qp.attributes.rnr_timer))
            }
            Err(violation) => Some(self.refuse(shared, violation)),
        };
        self.has_sent_nak = self.nak.is_some();
    }

    /// Gives the NAK for a violation (9.9.3.1).
    #[cold]
    fn refuse(&mut self, shared: &mut Shared, violation: Violation) -> Syndrome {
        shared.counters.refused += 1;
        match self.violation.insert(violation).status {
            Status::RemoteAccess => Syndrome::AccessError,
            Status::LocalProtection => Syndrome::OperationalError,
            _ => Syndrome::InvalidRequest,
        }
    }

    #[inline]
    fn execute(
        &mut self,
        qp: &Config,
        shared: &mut Shared,
        packet: &Packet,
    ) -> Result<Taken, Violation> {
        let begins = match packet.body {
            Body::Send { part, payload, .. } | Body::Write { part, payload, .. } => {
                check_payload(qp, part, payload)?;
                part.first
            }
            _ => true,
        };
        if begins == self.partial.is_some() {
            return Err(out_of_order());
        }
        match packet.body {
            Body::Send { part, immediate, payload } => {
                self.handle_send(qp, shared, packet, part, immediate, payload)
            }
            Body::Write { .. } => self.handle_write(qp, shared, packet),
            Body::Read(range) => {
                check_length(qp, range.len)?;
                let is_counted = packet.wants_ack;
                self.admit(qp, packet, is_counted)?;
                grant(qp, shared, range, Access::REMOTE_READ)?;
                let packets = packets_for(range.len, qp.attributes.mtu);
                self.respond(qp, Content::Read(range), packets, is_counted);
                Ok(Taken::Yes)
            }
            Body::Atomic { address, rkey, operation } => {
                self.admit(qp, packet, true)?;
                let original = apply(qp, shared, RemoteRange { address, rkey, len: 8 }, operation)?;
                self.respond(qp, Content::Original(original), 1, true);
                Ok(Taken::Yes)
            }
            _ => Err(invalid("a request that this device does not support")),
        }
    }

    #[inline]
    fn handle_send(
        &mut self,
        qp: &Config,
        shared: &mut Shared,
        packet: &Packet,
        part: Part,
        immediate: Option<u32>,
        payload: &[u8],
    ) -> Result<Taken, Violation> {
        if part.first {
            let Some(receive) = shared.take_receive(qp) else { return Ok(Taken::NotReady) };
            self.partial = Some(Partial::Send { receive, len: 0 });
        }
        let Some(Partial::Send { receive, len }) = &mut self.partial else {
            return Err(out_of_order());
        };
        shared.fill_receive(qp, receive, *len, payload)?;
        *len += payload.len();
        if part.last {
            let bare = WorkCompletion::new(receive.id, qp.qpn, Opcode::Receive, Status::Success);
            let solicited = packet.solicited;
            shared.complete_receive(qp, WorkCompletion { len: *len, immediate, solicited, ..bare });
        }
        self.accept_data(shared, packet, part);
        Ok(Taken::Yes)
    }

    #[inline]
    fn handle_write(
        &mut self,
        qp: &Config,
        shared: &mut Shared,
        packet: &Packet,
    ) -> Result<Taken, Violation> {
        let Body::Write { part, range, immediate, payload } = packet.body else {
            return Err(out_of_order());
        };
        let (rest, len) = match (range, &self.partial) {
            (Some(range), _) => (range, range.len),
            (None, &Some(Partial::Write { rest, len })) => (rest, len),
            (None, _) => return Err(out_of_order()),
        };
        check_length(qp, len)?;
        if payload.len() > rest.len || part.last != (payload.len() == rest.len) {
            return Err(invalid("a WRITE whose packets do not add up to its length"));
        }
        // The whole of what is left is checked, so that a WRITE that is refused changes nothing.
        grant(qp, shared, rest, Access::REMOTE_WRITE)?;
        let receive = match immediate.map(|_| shared.take_receive(qp)) {
            Some(None) => return Ok(Taken::NotReady),
            taken => taken.flatten(),
        };
        let here = RemoteRange { len: payload.len(), ..rest };
        grant(qp, shared, here, Access::REMOTE_WRITE)?.write(payload);
        if let Some(receive) = receive {
            let opcode = Opcode::ReceiveOfWrite;
            let bare = WorkCompletion::new(receive.id, qp.qpn, opcode, Status::Success);
            let solicited = packet.solicited;
            shared.complete_receive(qp, WorkCompletion { len, immediate, solicited, ..bare });
        }
        self.partial = Some(Partial::Write { rest: rest.skip(payload.len()), len });
        self.accept_data(shared, packet, part);
        Ok(Taken::Yes)
    }

    /// Moves past a packet of a SEND or a WRITE.
    #[inline]
    fn accept_data(&mut self, shared: &Shared, packet: &Packet, part: Part) {
        self.last_data = Some(self.expected);
        self.expected = self.expected + 1;
        if part.last {
            self.partial = None;
            self.msn = self.msn.wrapping_add(1);
        }
        if part.last || packet.wants_ack {
            self.unacknowledged += 1;
            self.ack_at.get_or_insert(shared.now + shared.ack_delay);
            if self.unacknowledged >= ACK_EVERY {
                self.flush_ack();
            }
        }
    }

    /// Checks that the peer may have one more READ or atomic in flight.
    #[inline]
    fn admit(&self, qp: &Config, packet: &Packet, is_counted: bool) -> Result<(), Violation> {
        let most = qp.attributes.max_dest_reads;
        let unsent = self.responses.range(self.sent..).filter(|it| it.is_outstanding).count();
        // Responses leave at once, so by those alone a peer's excess would seldom show.
        let outstanding = unsent.max(packet.outstanding.into());
        if most == 0 || is_counted && outstanding >= most {
            return Err(invalid(format_args!(
                "more READs and atomics at once than this queue pair's max_dest_rd_atomic, {most}"
            )));
        }
        Ok(())
    }

    #[inline]
    fn respond(&mut self, qp: &Config, content: Content, end: usize, is_outstanding: bool) {
        // The peer has received the oldest response, or it would have too many READs in flight.
        let kept = if self.sent > 0 { qp.attributes.max_dest_reads } else { MAX_READS_IN_FLIGHT };
        if self.responses.len() >= kept.max(MIN_KEPT) {
            self.responses.pop_front();
            self.sent = self.sent.saturating_sub(1);
        }
        self.msn = self.msn.wrapping_add(1);
        let psn = self.expected;
        let msn = self.msn;
        let response = Response { psn, content, msn, start: 0, next: 0, end, is_outstanding };
        self.responses.push_back(response);
        self.expected = psn + end;
        // The response acknowledges every earlier request.
        self.unacknowledged = 0;
        self.ack_at = None;
    }

    /// A duplicate SEND or WRITE is acknowledged again, and an atomic gets its first answer. A
    /// duplicate READ must be for the rest of an earlier one. The peer will then retransmit the
    /// later requests too, so their responses are stopped (9.7.5.1.1).
    #[cold]
    fn handle_duplicate(&mut self, qp: &Config, shared: &mut Shared, packet: &Packet) {
        shared.counters.duplicates += 1;
        if !matches!(packet.body, Body::Read(_) | Body::Atomic { .. }) {
            self.ack_at = self.last_data.and(Some(Duration::ZERO));
            return;
        }
        let place = |response: &Response| {
            let start = usize::try_from(packet.psn.since(response.psn)).ok()?;
            let is_same = start < response.end
                && match (response.content, packet.body) {
                    (Content::Read(first), Body::Read(again)) => {
                        first.skip(start * qp.attributes.mtu) == again
                    }
                    (Content::Original(_), Body::Atomic { .. }) => true,
                    _ => false,
                };
            is_same.then_some(start)
        };
        let mut places = self.responses.iter().map(place).enumerate();
        let Some((index, start)) = places.find_map(|(index, start)| Some((index, start?))) else {
            return;
        };
        self.sent = self.sent.min(index);
        self.responses[index].start = start;
        self.responses[index].next = start;
        for later in self.responses.range_mut(index + 1..) {
            later.next = later.end;
            later.is_outstanding = false;
        }
    }

    /// The ACK or NAK that is owed, now or soon.
    #[inline]
    pub fn pending_ack(&self, qp: &Config) -> Option<Packet<'static>> {
        let (psn, syndrome) = match self.nak {
            Some(nak) => (self.expected, nak),
            None => (self.ack_at.and(self.last_data)?, Syndrome::Ack),
        };
        let body = Body::Acknowledge { syndrome, msn: self.msn };
        Some(Packet::new(qp.attributes.dest_qpn, psn, body))
    }

    /// Adds to `batch` what is to be sent now. An ACK must not overtake the responses before it.
    #[inline]
    pub fn transmit(&mut self, qp: &Config, shared: &mut Shared, batch: &mut Batch) -> Step<Stop> {
        while let Some(response) = self.responses.get_mut(self.sent) {
            match response.transmit(qp, shared, batch) {
                Ok(Stop::Done) => response.is_outstanding = false,
                Ok(stop) => return Ok(stop),
                // A late duplicate may ask for a region that has been deregistered since.
                Err(_) if !response.is_outstanding => response.next = response.end,
                Err(violation) => {
                    self.expected = response.psn + response.next;
                    self.nak = Some(self.refuse(shared, violation));
                    self.responses.clear();
                    self.sent = 0;
                    break;
                }
            }
            self.sent += 1;
        }
        if self.is_ack_due(shared.now) {
            if self.pending_ack(qp).is_some_and(|ack| !batch.push(&ack)) {
                return Ok(Stop::BatchFull);
            }
            self.nak = None;
            self.ack_at = None;
            self.unacknowledged = 0;
        }
        self.violation.clone().map_or(Ok(Stop::Done), |violation| Err(violation.blame(None)))
    }
}
