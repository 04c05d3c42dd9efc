//! The half of a queue pair that takes in SENDs and answers READs (9.7.4).

use std::collections::VecDeque;
use std::time::Duration;

use tensorlane_base::{Error, Result, error};

use super::batch::Batch;
use super::machine::{Shared, Turn};
use super::packet::{Body, Extent, Packet, Part, Psn, Syndrome, packets_for};
use crate::MAX_MESSAGE;
use crate::rc::device::{READ_DEPTH, Terms};

/// The most messages that wait to be polled.
pub const RECEIVES: usize = 32;
/// The most bytes in one READ.
pub const MAX_READ: usize = 16 << 20;

/// One acknowledgement serves this many messages, or as many as come in this time.
const ACK_EVERY: usize = 8;
const ACK_DELAY: Duration = Duration::from_micros(100);
/// The code for a wait of 0.64 ms.
const NOT_READY: Syndrome = Syndrome::NotReady(12);

/// A READ that may be asked for again. Its bytes stay in their region until they are sent.
struct Answer {
    psn: Psn,
    extent: Extent,
    messages: u32,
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
    /// The peer's queue pair.
    queue: u32,
    mtu: usize,
    expected: Psn,
    messages: u32,
    answers: VecDeque<Answer>,
    /// A SEND whose last part is yet to come.
    partial: Option<Vec<u8>>,
    pub undelivered: usize,
    last_send: Option<Psn>,
    unacknowledged: usize,
    /// When an ACK is to go, at the latest.
    ack_at: Option<Duration>,
    nak: Option<Syndrome>,
    /// The expected packet has had its NAK, and those behind it need none.
    has_complained: bool,
}

impl Responder {
    pub fn new(terms: &Terms) -> Self {
        Self {
            queue: terms.numbers.queue,
            mtu: terms.mtu,
            expected: Psn::new(terms.numbers.first_psn),
            messages: 0,
            answers: VecDeque::new(),
            partial: None,
            undelivered: 0,
            last_send: None,
            unacknowledged: 0,
            ack_at: None,
            nak: None,
            has_complained: false,
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.ack_at
    }

    #[inline]
    pub fn has_work(&self, now: Duration) -> bool {
        self.owes_word(now) || self.answers.iter().any(|answer| answer.next < answer.end)
    }

    #[inline]
    fn owes_word(&self, now: Duration) -> bool {
        self.nak.is_some() || self.ack_at.is_some_and(|at| at <= now)
    }

    /// Has an ACK that is being held back go at once.
    pub fn hurry(&mut self) {
        self.ack_at = self.ack_at.and(Some(Duration::ZERO));
    }

    /// Takes in a request. After an error only [`word`](Self::word) is of use.
    #[inline]
    pub fn handle(&mut self, shared: &mut Shared, psn: Psn, body: Body) -> Result<Option<Message>> {
        if psn.is_before(self.expected) {
            self.handle_duplicate(shared, psn, body);
            return Ok(None);
        }
        if psn != self.expected {
            shared.counters.out_of_order += 1;
            if !std::mem::replace(&mut self.has_complained, true) {
                self.nak = Some(Syndrome::OutOfSequence);
            }
            return Ok(None);
        }
        self.nak = None;
        self.has_complained = false;
        match body {
            Body::Send { part, immediate, payload } => {
                self.handle_send(shared, part, immediate.unwrap_or(0), payload)
            }
            Body::Read(extent) => self.handle_read(shared, extent).map(|()| None),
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
            self.has_complained = true;
            return Ok(None);
        }
        let mut bytes = self.partial.take().unwrap_or_default();
        let is_sized =
            if part.last { payload.len() <= self.mtu } else { payload.len() == self.mtu };
        if !is_sized || bytes.len() + payload.len() > MAX_MESSAGE {
            return Err(self.invalid("a SEND of a wrong length"));
        }
        bytes.extend_from_slice(payload);
        self.last_send = Some(self.expected);
        self.expected = self.expected + 1;
        if !part.last {
            self.partial = Some(bytes);
            return Ok(None);
        }
        self.messages = self.messages.wrapping_add(1);
        self.undelivered += 1;
        self.unacknowledged += 1;
        self.ack_at.get_or_insert(shared.now + ACK_DELAY);
        if self.unacknowledged >= ACK_EVERY {
            self.hurry();
        }
        Ok(Some(Message { immediate, bytes }))
    }

    #[inline]
    fn handle_read(&mut self, shared: &Shared, extent: Extent) -> Result<()> {
        if self.partial.is_some() || extent.len > MAX_READ {
            return Err(self.invalid("a READ within a SEND, or one that is too long"));
        }
        if shared.memory.find(extent).is_none() {
            self.nak = Some(Syndrome::AccessError);
            return Err(error!(Internal, "it sent a READ with a wrong key or range"));
        }
        // The peer cannot lack the oldest answer, or it would have too many READs in flight.
        if self.answers.len() == READ_DEPTH {
            self.answers.pop_front();
        }
        self.messages = self.messages.wrapping_add(1);
        let psn = self.expected;
        let messages = self.messages;
        let end = packets_for(extent.len, self.mtu);
        self.answers.push_back(Answer { psn, extent, messages, start: 0, next: 0, end });
        self.expected = psn + end;
        // The answer acknowledges all that came before.
        self.unacknowledged = 0;
        self.ack_at = None;
        Ok(())
    }

    /// A SEND is acknowledged again. A READ must be for the rest of an earlier one, and says that
    /// the peer has gone back: it will ask again for whatever followed (9.7.5.1.1).
    #[cold]
    fn handle_duplicate(&mut self, shared: &mut Shared, psn: Psn, body: Body) {
        shared.counters.duplicates += 1;
        let Body::Read(extent) = body else {
            self.ack_at = self.last_send.and(Some(Duration::ZERO));
            return;
        };
        let place = |answer: &Answer| {
            let start =
                usize::try_from(psn.since(answer.psn)).ok().filter(|&it| it < answer.end)?;
            (answer.extent.skip(start * self.mtu) == extent).then_some(start)
        };
        let mut places = self.answers.iter().map(place).enumerate();
        let Some((index, start)) = places.find_map(|(index, start)| Some((index, start?))) else {
            return;
        };
        self.answers[index].start = start;
        self.answers[index].next = start;
        self.answers.range_mut(index + 1..).for_each(|later| later.next = later.end);
    }

    /// The ACK or NAK that is owed, now or soon.
    #[inline]
    pub fn word(&self) -> Option<Packet<'static>> {
        let (psn, syndrome) = match self.nak {
            Some(nak) => (self.expected, nak),
            None => (self.ack_at.and(self.last_send)?, Syndrome::Ack),
        };
        let body = Body::Acknowledge { syndrome, messages: self.messages };
        Some(Packet { queue: self.queue, psn, body })
    }

    /// Adds to `batch` what is to be sent now. An ACK must not overtake the answers before it.
    #[inline]
    pub fn transmit(&mut self, shared: &Shared, batch: &mut Batch) -> Turn {
        for answer in self.answers.iter_mut().filter(|answer| answer.next < answer.end) {
            // Only a stray duplicate can ask for a region that has gone since.
            let Some(bytes) = shared.memory.find(answer.extent) else {
                answer.next = answer.end;
                continue;
            };
            while answer.next < answer.end {
                let Answer { psn, messages, start, next, end, .. } = *answer;
                let payload = bytes.part(next * self.mtu..bytes.len().min((next + 1) * self.mtu));
                let part = Part { first: next == start, last: next + 1 == end };
                let body = Body::Response { part, messages, payload: &[] };
                let packet = Packet { queue: self.queue, psn: psn + next, body };
                if !batch.push_with(&packet, payload) {
                    return Turn::More;
                }
                answer.next += 1;
            }
        }
        if self.owes_word(shared.now) {
            if self.word().is_some_and(|word| !batch.push(&word)) {
                return Turn::More;
            }
            self.nak = None;
            self.ack_at = None;
            self.unacknowledged = 0;
        }
        Turn::Done
    }
}
