//! The half of a queue pair that receives SENDs and responds to READs (9.7.4).

use std::collections::VecDeque;
use std::time::Duration;

use tensorlane_base::{Error, Result, error};

use crate::batch::Batch;
use crate::packet::{Body, Packet, Part, Psn, RemoteRange, Syndrome, packets_for};
use crate::shared::{Shared, Stop};
use crate::work::QpAttributes;

/// The most received SENDs that wait to be polled on one queue pair. One more gets an RNR NAK.
pub const RECEIVES: usize = 32;
/// The most READs that a peer may have in flight on one queue pair.
pub const MAX_READS_IN_FLIGHT: usize = 16;
/// The most bytes in one READ.
pub const MAX_READ: usize = 16 << 20;

/// One acknowledgement serves this many messages, or as many as come in this time.
const ACK_EVERY: usize = 8;
const ACK_DELAY: Duration = Duration::from_micros(100);
/// An RNR NAK that asks for a wait of 0.64 ms.
const NOT_READY: Syndrome = Syndrome::NotReady(12);

/// The response to a READ, kept in case the READ is retransmitted. It holds no copy of the bytes.
struct Response {
    psn: Psn,
    range: RemoteRange,
    msn: u32,
    /// In packets: where the latest request for it began, the next to send, and the end.
    start: usize,
    next: usize,
    end: usize,
}

/// A whole SEND.
pub struct Message {
    pub immediate: u32,
    pub bytes: Vec<u8>,
}

pub struct Responder {
    dest_qpn: u32,
    mtu: usize,
    expected: Psn,
    msn: u32,
    responses: VecDeque<Response>,
    /// A SEND whose last part is yet to come.
    partial: Option<Vec<u8>>,
    /// SENDs that have been received and not yet polled.
    undelivered: usize,
    last_send: Option<Psn>,
    unacknowledged: usize,
    /// When an ACK is to go, at the latest.
    ack_at: Option<Duration>,
    nak: Option<Syndrome>,
    /// A NAK has been sent for the expected PSN, so later packets are dropped silently.
    has_sent_nak: bool,
}

impl Responder {
    pub fn new(attributes: &QpAttributes) -> Self {
        Self {
            dest_qpn: attributes.dest_qpn,
            mtu: attributes.mtu,
            expected: Psn::new(attributes.rq_psn),
            msn: 0,
            responses: VecDeque::new(),
            partial: None,
            undelivered: 0,
            last_send: None,
            unacknowledged: 0,
            ack_at: None,
            nak: None,
            has_sent_nak: false,
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.ack_at
    }

    #[inline]
    pub fn has_work(&self, now: Duration) -> bool {
        self.is_ack_due(now) || self.responses.iter().any(|response| response.next < response.end)
    }

    #[inline]
    fn is_ack_due(&self, now: Duration) -> bool {
        self.nak.is_some() || self.ack_at.is_some_and(|at| at <= now)
    }

    /// Frees the receive of a SEND that has been polled. That SEND may have been for an earlier
    /// queue pair with the same number.
    #[inline]
    pub fn repost_receive(&mut self) {
        self.undelivered = self.undelivered.saturating_sub(1);
    }

    /// Makes a delayed ACK due now.
    pub fn flush_ack(&mut self) {
        self.ack_at = self.ack_at.and(Some(Duration::ZERO));
    }

    /// Handles a request. After an error, only [`pending_ack`](Self::pending_ack) may be called.
    #[inline]
    pub fn handle(&mut self, shared: &mut Shared, psn: Psn, body: Body) -> Result<Option<Message>> {
        if psn.is_before(self.expected) {
            self.handle_duplicate(shared, psn, body);
            return Ok(None);
        }
        if psn != self.expected {
            shared.counters.out_of_order += 1;
            if !std::mem::replace(&mut self.has_sent_nak, true) {
                self.nak = Some(Syndrome::OutOfSequence);
            }
            return Ok(None);
        }
        self.nak = None;
        self.has_sent_nak = false;
        match body {
            Body::Send { part, immediate, payload } => {
                self.handle_send(shared, part, immediate.unwrap_or(0), payload)
            }
            Body::Read(range) => self.handle_read(shared, range).map(|()| None),
            _ => Err(self.invalid("a request that is neither a SEND nor a READ")),
        }
    }

    #[cold]
    fn invalid(&mut self, what: &str) -> Error {
        self.nak = Some(Syndrome::InvalidRequest);
        error!(Internal, "it sent {what}")
    }

    #[inline]
    fn handle_send(
        &mut self,
        shared: &Shared,
        part: Part,
        immediate: u32,
        payload: &[u8],
    ) -> Result<Option<Message>> {
        if part.first == self.partial.is_some() {
            return Err(self.invalid("the parts of a SEND in a wrong order"));
        }
        if part.first && self.undelivered == RECEIVES {
            self.nak = Some(NOT_READY);
            self.has_sent_nak = true;
            return Ok(None);
        }
        let mut bytes = self.partial.take().unwrap_or_default();
        let is_sized =
            if part.last { payload.len() <= self.mtu } else { payload.len() == self.mtu };
        if !is_sized || bytes.len() + payload.len() > shared.max_send {
            return Err(self.invalid("a SEND of a wrong length"));
        }
        bytes.extend_from_slice(payload);
        self.last_send = Some(self.expected);
        self.expected = self.expected + 1;
        if !part.last {
            self.partial = Some(bytes);
            return Ok(None);
        }
        self.msn = self.msn.wrapping_add(1);
        self.undelivered += 1;
        self.unacknowledged += 1;
        self.ack_at.get_or_insert(shared.now + ACK_DELAY);
        if self.unacknowledged >= ACK_EVERY {
            self.flush_ack();
        }
        Ok(Some(Message { immediate, bytes }))
    }

    #[inline]
    fn handle_read(&mut self, shared: &Shared, range: RemoteRange) -> Result<()> {
        if self.partial.is_some() || range.len > MAX_READ {
            return Err(self.invalid("a READ within a SEND, or one that is too long"));
        }
        if shared.memory.find(range).is_none() {
            self.nak = Some(Syndrome::AccessError);
            return Err(error!(Internal, "it sent a READ with a wrong key or range"));
        }
        // The peer has received the oldest response, or it would have too many READs in flight.
        if self.responses.len() == MAX_READS_IN_FLIGHT {
            self.responses.pop_front();
        }
        self.msn = self.msn.wrapping_add(1);
        let psn = self.expected;
        let msn = self.msn;
        let end = packets_for(range.len, self.mtu);
        self.responses.push_back(Response { psn, range, msn, start: 0, next: 0, end });
        self.expected = psn + end;
        // The response acknowledges every earlier request.
        self.unacknowledged = 0;
        self.ack_at = None;
        Ok(())
    }

    /// A duplicate SEND is acknowledged again. A duplicate READ must be for the rest of an earlier
    /// one. The peer will then retransmit the later READs too, so their responses are stopped
    /// (9.7.5.1.1).
    #[cold]
    fn handle_duplicate(&mut self, shared: &mut Shared, psn: Psn, body: Body) {
        shared.counters.duplicates += 1;
        let Body::Read(range) = body else {
            self.ack_at = self.last_send.and(Some(Duration::ZERO));
            return;
        };
        let place = |response: &Response| {
            let start =
                usize::try_from(psn.since(response.psn)).ok().filter(|&it| it < response.end)?;
            (response.range.skip(start * self.mtu) == range).then_some(start)
        };
        let mut places = self.responses.iter().map(place).enumerate();
        let Some((index, start)) = places.find_map(|(index, start)| Some((index, start?))) else {
            return;
        };
        self.responses[index].start = start;
        self.responses[index].next = start;
        self.responses.range_mut(index + 1..).for_each(|later| later.next = later.end);
    }

    /// The ACK or NAK that is owed, now or soon.
    #[inline]
    pub fn pending_ack(&self) -> Option<Packet<'static>> {
        let (psn, syndrome) = match self.nak {
            Some(nak) => (self.expected, nak),
            None => (self.ack_at.and(self.last_send)?, Syndrome::Ack),
        };
        let body = Body::Acknowledge { syndrome, msn: self.msn };
        Some(Packet { dest_qpn: self.dest_qpn, psn, body })
    }

    /// Adds to `batch` what is to be sent now. An ACK must not overtake the READ responses before
    /// it.
    #[inline]
    pub fn transmit(&mut self, shared: &Shared, batch: &mut Batch) -> Stop {
        for response in self.responses.iter_mut().filter(|response| response.next < response.end) {
            // Only a late duplicate can ask for a region that has been deregistered since.
            let Some(bytes) = shared.memory.find(response.range) else {
                response.next = response.end;
                continue;
            };
            while response.next < response.end {
                let Response { psn, msn, start, next, end, .. } = *response;
                let payload = bytes.part(next * self.mtu..bytes.len().min((next + 1) * self.mtu));
                let part = Part { first: next == start, last: next + 1 == end };
                let body = Body::Response { part, msn, payload: &[] };
                let packet = Packet { dest_qpn: self.dest_qpn, psn: psn + next, body };
                if !batch.push_with(&packet, payload) {
                    return Stop::BatchFull;
                }
                response.next += 1;
            }
        }
        if self.is_ack_due(shared.now) {
            if self.pending_ack().is_some_and(|ack| !batch.push(&ack)) {
                return Stop::BatchFull;
            }
            self.nak = None;
            self.ack_at = None;
            self.unacknowledged = 0;
        }
        Stop::Done
    }
}
