//! The half of a queue pair that sends SEND and READ requests, and retransmits them until they are
//! answered.
//!
//! ACKs and READ responses are accepted strictly in order. Recovery is go-back-N, from the first
//! unanswered packet (9.7.6).
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::settings::RDMA_MTU;
use tensorlane_base::{Result, bail, ensure};

use crate::batch::Batch;
use crate::memory::MemoryRegion;
use crate::packet::{Body, Packet, Part, Psn, RemoteRange, Syndrome, not_ready_wait, packets_for};
use crate::shared::{Shared, Stop};
use crate::work::{QpAttributes, WrId};

/// The bounds of the retransmission timeout. The lower allows for a peer that is descheduled.
const MIN_TIMEOUT: Duration = Duration::from_millis(4);
const MAX_TIMEOUT: Duration = Duration::from_secs(1);
/// The most fast retransmissions in a row, with neither progress nor a timeout between them.
const FAST_RETRIES: u8 = 7;

pub enum Work {
    Send { immediate: u32, message: Vec<u8> },
    Read { range: RemoteRange, into: Arc<MemoryRegion>, offset: usize },
}

/// A work request that has been assigned the PSNs `psn..end`.
struct Request {
    psn: Psn,
    end: Psn,
    work: Work,
    /// The `wr_id` to report when it is answered, if it is signalled.
    done: Option<u64>,
}

pub struct Requester {
    dest_qpn: u32,
    mtu: usize,
    max_reads: usize,
    send_queue: VecDeque<(WrId, Work)>,
    in_flight: VecDeque<Request>,
    /// The READs in `in_flight`, and their bytes that have not landed.
    reads: usize,
    missing: usize,
    /// The first unanswered PSN, the next to send, and the first that has never been sent.
    oldest: Psn,
    cursor: Psn,
    unsent: Psn,
    /// The `wr_id` of the latest signalled request that has been answered, until it is taken.
    done: Option<u64>,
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
    /// The delay that an RNR NAK asked for, while it lasts.
    rnr_delay: Option<Duration>,
}

impl Requester {
    pub fn new(first: Psn, attributes: &QpAttributes) -> Self {
        Self {
            dest_qpn: attributes.dest_qpn,
            mtu: attributes.mtu,
            max_reads: attributes.max_reads,
            send_queue: VecDeque::new(),
            in_flight: VecDeque::new(),
            reads: 0,
            missing: 0,
            oldest: first,
            cursor: first,
            unsent: first,
            done: None,
            recovery: Recovery::default(),
            deadline: None,
            round_trip: Duration::ZERO,
            timed: None,
        }
    }

    /// # Safety
    ///
    /// A READ's destination must lie in its region, and nothing else may use it until the READ is
    /// done or this is dropped.
    #[inline]
    pub unsafe fn post(&mut self, wr_id: WrId, work: Work) {
        self.send_queue.push_back((wr_id, work));
    }

    #[inline]
    pub fn take_completed(&mut self) -> Option<u64> {
        self.done.take()
    }

    /// The bytes that count against the congestion window. After a timeout none do, so that a
    /// silent peer does not hold up the others.
    #[inline]
    pub fn bytes_in_flight(&self) -> usize {
        if self.is_stalled() { 0 } else { self.missing }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.send_queue.is_empty() || self.cursor != self.next_psn()
    }

    #[inline]
    fn is_stalled(&self) -> bool {
        self.recovery.timeouts > 0
    }

    /// The first PSN that is not assigned to a request.
    #[inline]
    fn next_psn(&self) -> Psn {
        self.in_flight.back().map_or(self.oldest, |request| request.end)
    }

    #[inline]
    fn timeout(&self) -> Duration {
        let first = (3 * self.round_trip).max(MIN_TIMEOUT);
        (first * (1 << self.recovery.timeouts.min(8))).min(MAX_TIMEOUT)
    }

    /// Adds to `batch` what may be sent now. It starts new READs only if `may_read`.
    #[inline]
    pub fn transmit(&mut self, shared: &mut Shared, batch: &mut Batch, may_read: bool) -> Stop {
        let before = self.missing;
        while self.recovery.rnr_delay.is_none() {
            let next = self.in_flight.iter().position(|request| self.cursor.is_before(request.end));
            // Until the peer answers again, only the first request is tried.
            if self.is_stalled() && next != Some(0) {
                break;
            }
            let Some(index) = next else {
                match self.start_next(shared, self.missing - before, may_read) {
                    Some(stop) => return stop,
                    None => continue,
                }
            };
            let Request { psn, end, ref work, .. } = self.in_flight[index];
            let skipped = self.cursor.since(psn) as usize * self.mtu;
            let (body, after) = match *work {
                Work::Send { immediate, ref message } => {
                    let part = Part { first: skipped == 0, last: self.cursor + 1 == end };
                    let payload = &message[skipped..message.len().min(skipped + self.mtu)];
                    let immediate = part.last.then_some(immediate);
                    (Body::Send { part, immediate, payload }, self.cursor + 1)
                }
                Work::Read { range, .. } => (Body::Read(range.skip(skipped)), end),
            };
            if !batch.push(&Packet { dest_qpn: self.dest_qpn, psn: self.cursor, body }) {
                return Stop::BatchFull;
            }
            if self.cursor.is_before(self.unsent) {
                shared.counters.retransmits += 1;
            } else {
                self.timed.get_or_insert((self.cursor, shared.now));
                self.unsent = after;
            }
            self.cursor = after;
            self.deadline = self.deadline.or_else(|| Some(shared.now + self.timeout()));
        }
        Stop::Done
    }

    /// Assigns PSNs to the next work request, or to the part of a long READ that the congestion
    /// window allows. Otherwise says why not. The window does not count `just_asked` bytes yet.
    #[inline]
    fn start_next(&mut self, shared: &Shared, just_asked: usize, may_read: bool) -> Option<Stop> {
        let psn = self.next_psn();
        let Some((_, work)) = self.send_queue.front_mut() else { return Some(Stop::Done) };
        let (len, chunk) = match work {
            Work::Send { message, .. } => (message.len(), None),
            Work::Read { .. } if self.reads == self.max_reads => return Some(Stop::Done),
            Work::Read { range, into, offset } => {
                let len = range.len.min(shared.window.max_request(self.mtu));
                if !may_read || !shared.window.allows(just_asked + len) {
                    return Some(Stop::WindowFull);
                }
                self.reads += 1;
                self.missing += len;
                let chunk = (len < range.len).then(|| {
                    let whole = *range;
                    let start = *offset;
                    *range = whole.skip(len);
                    *offset = start + len;
                    Work::Read {
                        range: RemoteRange { len, ..whole },
                        into: into.clone(),
                        offset: start,
                    }
                });
                (len, chunk)
            }
        };
        let (work, done) = match chunk {
            Some(work) => (work, None),
            None => {
                let (wr_id, work) = self.send_queue.pop_front()?;
                (work, wr_id.signalled.then_some(wr_id.id))
            }
        };
        self.in_flight.push_back(Request {
            psn,
            end: psn + packets_for(len, self.mtu),
            work,
            done,
        });
        None
    }

    /// Whether `psn` awaits an answer. If not, the packet is counted as a duplicate or as refused.
    #[inline]
    fn awaits(&self, shared: &mut Shared, psn: Psn) -> bool {
        let is_old = psn.is_before(self.oldest);
        let is_sent = psn.is_before(self.unsent);
        shared.counters.duplicates += u64::from(is_old);
        shared.counters.refused += u64::from(!is_old && !is_sent);
        !is_old && is_sent
    }

    #[inline]
    pub fn handle_response(&mut self, shared: &mut Shared, psn: Psn, payload: &[u8]) -> Result<()> {
        if !self.awaits(shared, psn) {
            return Ok(());
        }
        if !self.acknowledge_before(shared, psn) {
            self.handle_gap(shared, psn);
            return Ok(());
        }
        let Some(Request { psn: first, work: Work::Read { range, into, offset }, .. }) =
            self.in_flight.front()
        else {
            bail!(Internal, "it answered a SEND with bytes")
        };
        let at = psn.since(*first) as usize * self.mtu;
        let len = payload.len();
        let due = (range.len - at).min(self.mtu);
        ensure!(len == due, Internal, "it answered a READ with {len} bytes where {due} were due");
        // SAFETY: these bytes lie in the READ's destination, which by `post`'s contract is ours.
        unsafe {
            let to = into.as_ptr().cast::<u8>().add(offset + at);
            to.as_ptr().copy_from_nonoverlapping(payload.as_ptr(), len);
        }
        self.missing -= len;
        shared.window.handle_arrival(len);
        self.advance(shared, psn + 1);
        Ok(())
    }

    #[inline]
    pub fn handle_ack(&mut self, shared: &mut Shared, psn: Psn, syndrome: Syndrome) -> Result<()> {
        if !self.awaits(shared, psn) {
            return Ok(());
        }
        // A NAK acknowledges what came before the packet that it names (9.7.5.1.2).
        let end = if syndrome == Syndrome::Ack { psn + 1 } else { psn };
        let is_whole = self.acknowledge_before(shared, end);
        match syndrome {
            Syndrome::Ack if is_whole => {}
            Syndrome::Ack | Syndrome::OutOfSequence => self.handle_gap(shared, psn),
            Syndrome::NotReady(code) if self.recovery.rnr_delay.is_none() => {
                let rnr_delay = not_ready_wait(code);
                self.recovery.rnr_delay = Some(rnr_delay);
                self.deadline = Some(shared.now + rnr_delay);
                self.go_back();
            }
            Syndrome::NotReady(_) => {}
            Syndrome::InvalidRequest => bail!(Unavailable, "it found a request invalid"),
            Syndrome::AccessError => bail!(Unavailable, "it refused a READ's key or range"),
            Syndrome::OperationalError => bail!(Unavailable, "it could not carry out a request"),
        }
        Ok(())
    }

    /// Acknowledges the SENDs before `end`. Says false if a READ before it is incomplete.
    #[inline]
    fn acknowledge_before(&mut self, shared: &Shared, end: Psn) -> bool {
        while self.oldest != end
            && let Some(&Request { work: Work::Send { .. }, end: own, .. }) = self.in_flight.front()
        {
            self.advance(shared, if own.is_before(end) { own } else { end });
        }
        self.oldest == end
    }

    /// Notes progress up to `end`, which is within the first request or just after it.
    #[inline]
    fn advance(&mut self, shared: &Shared, end: Psn) {
        self.oldest = end;
        if self.cursor.is_before(end) {
            self.cursor = end;
        }
        if self.in_flight.front().is_some_and(|request| request.end == end)
            && let Some(request) = self.in_flight.pop_front()
        {
            self.reads -= usize::from(matches!(request.work, Work::Read { .. }));
            self.done = request.done.or(self.done);
        }
        if let Some((_, left)) = self.timed.take_if(|(psn, _)| psn.is_before(end)) {
            let sample = (shared.now - left).min(MAX_TIMEOUT);
            self.round_trip = (7 * self.round_trip + sample) / 8;
        }
        self.recovery = Recovery::default();
        self.deadline = (end != self.unsent).then(|| shared.now + self.timeout());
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
        if self.bytes_in_flight() > 0 {
            shared.window.handle_loss();
        }
        self.go_back();
    }

    fn go_back(&mut self) {
        // An answer could now be to either transmission, so it gives no round-trip sample (Karn).
        self.cursor = self.oldest;
        self.timed = None;
    }

    pub fn handle_timeout(&mut self, shared: &mut Shared) -> Result<()> {
        if self.deadline.take_if(|deadline| *deadline <= shared.now).is_none() {
            return Ok(());
        }
        let rnr_delay = self.recovery.rnr_delay.take();
        self.recovery.waited += rnr_delay.unwrap_or(self.timeout());
        if rnr_delay.is_none() {
            self.handle_loss(shared);
            self.recovery.timeouts += 1;
        }
        self.recovery.gap = None;
        self.recovery.fast_retries = 0;
        let waited = self.recovery.waited;
        let tries = self.recovery.timeouts;
        match rnr_delay {
            _ if waited < shared.retry_timeout => Ok(()),
            Some(_) => bail!(Unavailable, "it has had no room for a message for {waited:.1?}"),
            None => bail!(
                Unavailable,
                "it has answered none of {tries} tries in {waited:.1?}; check for a firewall that \
                 drops UDP, and for a switch that needs a lower {RDMA_MTU}"
            ),
        }
    }
}
