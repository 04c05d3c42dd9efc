//! The half of a reliable queue pair that sends requests, and retransmits them until they are
//! answered.
//!
//! A work request is sent in chunks that fit the congestion window. Answers are accepted strictly
//! in order. Recovery is go-back-N, from the first unanswered packet (9.7.6).

use std::collections::VecDeque;
use std::time::Duration;

use super::chunk::{Chunk, check, land, push_packet};
use super::congestion::Direction;
use super::send_queue::SendQueue;
use super::shared::{Config, Shared, Step, Stop};
use super::work::{Status, Violation};
use crate::batch::Batch;
use crate::packet::{Body, Packet, Psn, Syndrome, not_ready_wait, packets_for};

/// The shortest retransmission timeout, which allows for a peer that is descheduled.
const MIN_TIMEOUT: Duration = Duration::from_millis(4);
/// The most fast retransmissions in a row, with neither progress nor a timeout between them.
const FAST_RETRIES: u8 = 7;
/// The least that a chunk counts in the congestion window, for a socket's bookkeeping.
const MIN_CHARGE: usize = 512;

pub struct Requester {
    /// The first work request that does not have all its PSNs, and its bytes that have theirs.
    next_request: u64,
    next_offset: usize,
    in_flight: VecDeque<Chunk>,
    /// The inbound chunks in `in_flight`, and those of them that end a work request.
    reads: usize,
    last_reads: u8,
    /// The charges of `in_flight`, by direction.
    charges: [usize; 2],
    /// The first unanswered PSN, the next to send, and the first that has never been sent.
    oldest: Psn,
    cursor: Psn,
    unsent: Psn,
    recovery: Recovery,
    deadline: Option<Duration>,
    round_trip: Duration,
    /// The packet whose round trip is being measured, and when it was sent.
    timed: Option<(Psn, Duration)>,
}

/// What has been tried since the last progress.
#[derive(Default)]
struct Recovery {
    /// The latest packet that showed a gap.
    gap: Option<Psn>,
    fast_retries: u8,
    timeouts: u32,
    /// The sum of the timeouts that have expired. It leaves out time for which this process was
    /// suspended.
    waited: Duration,
    rnr_retries: u64,
    /// The wait that an RNR NAK asked for has not ended.
    is_paused: bool,
}

/// What a queue pair may begin when it is its turn to send.
#[derive(Clone, Copy)]
pub struct Turn {
    /// By direction, whether no other queue pair is waiting for room in that window.
    pub is_first: [bool; 2],
    /// False while the send queue drains.
    pub may_begin: bool,
}

impl Requester {
    pub fn new(first: Psn) -> Self {
        Self {
            next_request: 0,
            next_offset: 0,
            in_flight: VecDeque::new(),
            reads: 0,
            last_reads: 0,
            charges: [0; 2],
            oldest: first,
            cursor: first,
            unsent: first,
            recovery: Recovery::default(),
            deadline: None,
            round_trip: Duration::ZERO,
            timed: None,
        }
    }

    /// The bytes that count against each congestion window. None do while the peer is silent or
    /// not ready, so that it does not hold up the others.
    #[inline]
    pub fn bytes_in_flight(&self) -> [usize; 2] {
        if self.is_stalled() { [0; 2] } else { self.charges }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    #[inline]
    pub fn has_work(&self, queue: &SendQueue) -> bool {
        self.next_request != queue.end() || self.cursor != self.next_psn()
    }

    /// Whether every work request that it has begun is complete.
    pub fn is_drained(&self) -> bool {
        self.in_flight.is_empty() && self.next_offset == 0
    }

    #[inline]
    fn is_stalled(&self) -> bool {
        self.recovery.timeouts > 0 || self.recovery.rnr_retries > 0
    }

    /// The first PSN that is not assigned to a chunk.
    #[inline]
    pub fn next_psn(&self) -> Psn {
        self.in_flight.back().map_or(self.oldest, |chunk| chunk.end)
    }

    #[inline]
    fn timeout(&self, qp: &Config) -> Duration {
        let first = (3 * self.round_trip).max(MIN_TIMEOUT);
        (first * (1 << self.recovery.timeouts.min(8))).min(qp.attributes.ack_timeout)
    }

    /// The place in `in_flight` of the chunk that has `psn`, or its length if none has.
    #[inline]
    fn place_of(&self, psn: Psn) -> usize {
        self.in_flight.partition_point(|chunk| !psn.is_before(chunk.end))
    }

    /// Adds to `batch` what may be sent now.
    #[inline]
    pub fn transmit(
        &mut self,
        qp: &Config,
        queue: &SendQueue,
        shared: &mut Shared,
        batch: &mut Batch,
        turn: Turn,
    ) -> Step<Stop> {
        let before = self.charges;
        while !self.recovery.is_paused {
            let index = self.place_of(self.cursor);
            // Until the peer answers again, only the first chunk is tried.
            if self.is_stalled() && index != 0 {
                break;
            }
            let Some(chunk) = self.in_flight.get(index) else {
                match self.begin_chunk(qp, queue, shared, before, turn)? {
                    Some(stop) => return Ok(stop),
                    None => continue,
                }
            };
            let Some(after) = push_packet(qp, queue, shared, batch, chunk, self.cursor)? else {
                return Ok(Stop::BatchFull);
            };
            if self.cursor.is_before(self.unsent) {
                shared.counters.retransmits += 1;
            } else {
                self.timed.get_or_insert((self.cursor, shared.now));
                self.unsent = after;
            }
            self.cursor = after;
            self.deadline = self.deadline.or_else(|| Some(shared.now + self.timeout(qp)));
        }
        Ok(Stop::Done)
    }

    /// Assigns PSNs to as much of the next work request as the congestion window allows. Otherwise
    /// says why not. The windows have been told of the charges `counted`, and of none since.
    #[inline]
    fn begin_chunk(
        &mut self,
        qp: &Config,
        queue: &SendQueue,
        shared: &Shared,
        counted: [usize; 2],
        turn: Turn,
    ) -> Step<Option<Stop>> {
        let Some(posted) = queue.get(self.next_request) else { return Ok(Some(Stop::Done)) };
        let fetches = posted.request.operation.fetches();
        if self.next_offset == 0 {
            if !turn.may_begin || posted.request.fenced && self.reads > 0 {
                return Ok(Some(Stop::Done));
            }
            match check(qp, shared, posted) {
                Ok(()) => {}
                // The work requests before it complete first.
                Err(_) if !self.in_flight.is_empty() => return Ok(Some(Stop::Done)),
                Err(violation) => return Err(violation.blame(Some(self.next_request))),
            }
        }
        if fetches && self.reads >= qp.attributes.max_reads {
            return Ok(Some(Stop::Done));
        }
        let direction = if fetches { Direction::Inbound } else { Direction::Outbound };
        let way = direction as usize;
        let window = &shared.windows[way];
        let offset = self.next_offset;
        let len = (posted.len - offset).min(window.max_request(qp.attributes.mtu));
        let charge = len.max(MIN_CHARGE);
        if !turn.is_first[way] || !window.allows(self.charges[way] - counted[way] + charge) {
            return Ok(Some(Stop::WindowFull(direction)));
        }
        let psn = self.next_psn();
        let end = psn + packets_for(len, qp.attributes.mtu);
        let request = self.next_request;
        let is_last = offset + len == posted.len;
        self.in_flight.push_back(Chunk {
            psn,
            end,
            request,
            offset,
            len,
            is_last,
            direction,
            outstanding: self.last_reads,
            charge,
        });
        self.reads += usize::from(fetches);
        self.last_reads += u8::from(fetches && is_last);
        self.charges[way] += charge;
        self.next_request += u64::from(is_last);
        self.next_offset = if is_last { 0 } else { offset + len };
        Ok(None)
    }

    /// Handles an ACK, a NAK or a response.
    #[inline]
    pub fn handle(
        &mut self,
        qp: &Config,
        queue: &mut SendQueue,
        shared: &mut Shared,
        packet: &Packet,
    ) -> Step {
        let psn = packet.psn;
        if psn.is_before(self.oldest) {
            shared.counters.duplicates += 1;
            return Ok(());
        }
        if !psn.is_before(self.unsent) {
            shared.counters.refused += 1;
            return Ok(());
        }
        if let Body::Acknowledge { syndrome, .. } = packet.body {
            return self.handle_ack(qp, queue, shared, psn, syndrome);
        }
        if !self.acknowledge_before(qp, queue, shared, psn) {
            self.handle_gap(shared, psn);
            return Ok(());
        }
        let chunk = &self.in_flight[0];
        land(qp, queue, shared, chunk, packet).map_err(|it| it.blame(Some(chunk.request)))?;
        self.advance(qp, queue, shared, psn + 1);
        Ok(())
    }

    #[inline]
    fn handle_ack(
        &mut self,
        qp: &Config,
        queue: &mut SendQueue,
        shared: &mut Shared,
        psn: Psn,
        syndrome: Syndrome,
    ) -> Step {
        // A NAK acknowledges what came before the packet that it names (9.7.5.1.2).
        let end = if syndrome == Syndrome::Ack { psn + 1 } else { psn };
        let is_whole = self.acknowledge_before(qp, queue, shared, end);
        let (status, rule) = match syndrome {
            Syndrome::Ack if is_whole => return Ok(()),
            Syndrome::Ack | Syndrome::OutOfSequence => {
                self.handle_gap(shared, psn);
                return Ok(());
            }
            Syndrome::NotReady(_) if self.recovery.is_paused => return Ok(()),
            // The retransmission of the missing response will meet the same NAK.
            Syndrome::NotReady(_) if !is_whole => {
                self.handle_gap(shared, psn);
                return Ok(());
            }
            Syndrome::NotReady(code) => return self.pause(qp, queue, shared, not_ready_wait(code)),
            Syndrome::InvalidRequest => (
                Status::RemoteInvalidRequest,
                "the peer found a request invalid: too long for its receive, not allowed by its \
                 queue pair, a misaligned atomic, or one READ or atomic too many",
            ),
            Syndrome::AccessError => {
                (Status::RemoteAccess, "the peer refused a request's key, range or access")
            }
            Syndrome::OperationalError => {
                (Status::RemoteOperation, "the peer could not use its own receive")
            }
        };
        let culprit = self.in_flight[self.place_of(psn)].request;
        Err(Violation::new(status, rule).blame(Some(culprit)))
    }

    /// Handles an RNR NAK (9.7.5.2.8).
    #[cold]
    fn pause(&mut self, qp: &Config, queue: &SendQueue, shared: &Shared, wait: Duration) -> Step {
        let retries = self.recovery.rnr_retries;
        if qp.attributes.rnr_retries.is_some_and(|most| retries >= most) {
            let waited = wait.mul_f64(retries as f64);
            let rule = format_args!(
                "the peer had no receive posted, and all {retries} RNR retries were used in \
                 {waited:.1?}"
            );
            return Err(Violation::new(Status::RnrRetryExceeded, rule).blame(Some(queue.start())));
        }
        self.recovery =
            Recovery { rnr_retries: retries + 1, is_paused: true, ..Recovery::default() };
        self.deadline = Some(shared.now + wait);
        self.go_back();
        Ok(())
    }

    /// Acknowledges the SENDs and WRITEs before `end`. Says false if a response before it is
    /// missing.
    #[inline]
    fn acknowledge_before(
        &mut self,
        qp: &Config,
        queue: &mut SendQueue,
        shared: &mut Shared,
        end: Psn,
    ) -> bool {
        while self.oldest != end
            && let Some(&Chunk { direction: Direction::Outbound, end: own, .. }) =
                self.in_flight.front()
        {
            self.advance(qp, queue, shared, if own.is_before(end) { own } else { end });
        }
        self.oldest == end
    }

    /// Notes progress up to `end`, which is within the first chunk or just after it.
    #[inline]
    fn advance(&mut self, qp: &Config, queue: &mut SendQueue, shared: &mut Shared, end: Psn) {
        let chunk = &mut self.in_flight[0];
        let is_done = chunk.end == end;
        let answered = end.since(self.oldest) as usize * qp.attributes.mtu;
        let released = if is_done { chunk.charge } else { answered.min(chunk.charge) };
        chunk.charge -= released;
        self.charges[chunk.direction as usize] -= released;
        shared.windows[chunk.direction as usize].handle_arrival(released);
        if is_done {
            let fetches = chunk.direction == Direction::Inbound;
            self.reads -= usize::from(fetches);
            self.last_reads -= u8::from(fetches && chunk.is_last);
            if chunk.is_last {
                queue.complete(qp, shared, Status::Success);
            }
            self.in_flight.pop_front();
        }
        self.oldest = end;
        if self.cursor.is_before(end) {
            self.cursor = end;
        }
        if let Some((_, left)) = self.timed.take_if(|(psn, _)| psn.is_before(end)) {
            let sample = (shared.now - left).min(qp.attributes.ack_timeout);
            self.round_trip = (7 * self.round_trip + sample) / 8;
        }
        self.recovery = Recovery::default();
        self.deadline = (end != self.unsent).then(|| shared.now + self.timeout(qp));
    }

    /// Handles an answer to `psn` that came while an earlier one is missing. Later answers will
    /// show the same gap, so only a lower PSN means that the retransmission has been lost too.
    #[cold]
    fn handle_gap(&mut self, shared: &mut Shared, psn: Psn) {
        let is_new = self.recovery.gap.replace(psn).is_none_or(|last| psn.is_before(last));
        if is_new && self.recovery.fast_retries < FAST_RETRIES {
            self.recovery.fast_retries += 1;
            self.handle_loss(shared);
        }
    }

    fn handle_loss(&mut self, shared: &mut Shared) {
        for (window, bytes) in shared.windows.iter_mut().zip(self.bytes_in_flight()) {
            if bytes > 0 {
                window.handle_loss();
            }
        }
        self.go_back();
    }

    fn go_back(&mut self) {
        // An answer could now be to either transmission, so it gives no round-trip sample (Karn).
        self.cursor = self.oldest;
        self.timed = None;
    }

    pub fn handle_timeout(&mut self, qp: &Config, queue: &SendQueue, shared: &mut Shared) -> Step {
        if self.deadline.take_if(|deadline| *deadline <= shared.now).is_none()
            || std::mem::take(&mut self.recovery.is_paused)
        {
            return Ok(());
        }
        self.recovery.waited += self.timeout(qp);
        self.handle_loss(shared);
        self.recovery.timeouts = self.recovery.timeouts.saturating_add(1);
        self.recovery.gap = None;
        self.recovery.fast_retries = 0;
        let Recovery { waited, timeouts: tries, .. } = self.recovery;
        if waited < qp.attributes.retry_for {
            return Ok(());
        }
        let rule = format_args!("the peer has answered none of {tries} tries in {waited:.1?}");
        Err(Violation::new(Status::RetryExceeded, rule).blame(Some(queue.start())))
    }
}
