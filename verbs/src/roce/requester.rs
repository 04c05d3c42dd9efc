//! The half of a queue pair that sends SENDs and READs, and sends them again until they are answered.
//!
//! Answers are taken strictly in order. After a loss it goes back to the first packet that is
//! unanswered (9.7.6).
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::settings::RDMA_MTU;
use tensorlane_base::{Result, bail, ensure};

use super::batch::Batch;
use super::machine::{Shared, Turn};
use super::packet::{Body, Extent, Packet, Part, Psn, Syndrome, not_ready_wait, packets_for};
use crate::Region;
use crate::rc::device::{Terms, Ticket};

/// The bounds of the wait for an answer. The least allows for a peer that has lost its core.
const TIMEOUTS: (Duration, Duration) = (Duration::from_millis(4), Duration::from_secs(1));
/// How often it goes back with neither progress nor a timeout between.
const QUICK_RETRIES: u8 = 7;

pub enum Work {
    Send { immediate: u32, message: Vec<u8> },
    Read { extent: Extent, into: Arc<Region>, offset: usize },
}

/// Work that has its sequence numbers.
struct Request {
    psn: Psn,
    end: Psn,
    work: Work,
    /// What to report when it is answered.
    done: Option<u64>,
}

pub struct Requester {
    /// The peer's queue pair.
    queue: u32,
    mtu: usize,
    max_reads: usize,
    waiting: VecDeque<(Ticket, Work)>,
    flight: VecDeque<Request>,
    /// The READs in `flight`, and their bytes that have not landed.
    reads: usize,
    missing: usize,
    /// The first number that is unanswered, the next to send, and the first never yet sent.
    oldest: Psn,
    cursor: Psn,
    unsent: Psn,
    /// The latest signalled request that has been answered, until it is taken.
    pub done: Option<u64>,
    recovery: Recovery,
    deadline: Option<Duration>,
    round_trip: Duration,
    /// A packet whose answer is being timed, and when it left.
    timed: Option<(Psn, Duration)>,
}

/// What has been tried since the last progress.
#[derive(Default)]
struct Recovery {
    /// The latest packet that showed a gap.
    gap: Option<Psn>,
    quick_retries: u8,
    timeouts: u32,
    /// The waits that have run out. Time for which this process was suspended is not among them.
    waited: Duration,
    /// The peer had no receive posted, and asked for this long.
    pause: Option<Duration>,
}

impl Requester {
    pub fn new(first: Psn, terms: &Terms) -> Self {
        Self {
            queue: terms.numbers.queue,
            mtu: terms.mtu,
            max_reads: terms.reads,
            waiting: VecDeque::new(),
            flight: VecDeque::new(),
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
    pub unsafe fn post(&mut self, ticket: Ticket, work: Work) {
        self.waiting.push_back((ticket, work));
    }

    /// The bytes that are on their way here. A peer that has gone quiet must not hold up the others.
    #[inline]
    pub fn expected(&self) -> usize {
        if self.is_stalled() { 0 } else { self.missing }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.waiting.is_empty() || self.cursor != self.fresh()
    }

    #[inline]
    fn is_stalled(&self) -> bool {
        self.recovery.timeouts > 0
    }

    /// The first number that no request has.
    #[inline]
    fn fresh(&self) -> Psn {
        self.flight.back().map_or(self.oldest, |request| request.end)
    }

    #[inline]
    fn timeout(&self) -> Duration {
        let first = (3 * self.round_trip).max(TIMEOUTS.0);
        (first * (1 << self.recovery.timeouts.min(8))).min(TIMEOUTS.1)
    }

    /// Adds to `batch` what may be sent now. That is no new READ unless `may_read`.
    #[inline]
    pub fn transmit(&mut self, shared: &mut Shared, batch: &mut Batch, may_read: bool) -> Turn {
        let before = self.missing;
        while self.recovery.pause.is_none() {
            let next = self.flight.iter().position(|request| self.cursor.is_before(request.end));
            // Until the peer answers again, only the first request is tried.
            if self.is_stalled() && next != Some(0) {
                break;
            }
            let Some(index) = next else {
                match self.admit(shared, self.missing - before, may_read) {
                    Some(turn) => return turn,
                    None => continue,
                }
            };
            let Request { psn, end, ref work, .. } = self.flight[index];
            let skipped = self.cursor.since(psn) as usize * self.mtu;
            let (body, after) = match *work {
                Work::Send { immediate, ref message } => {
                    let part = Part { first: skipped == 0, last: self.cursor + 1 == end };
                    let payload = &message[skipped..message.len().min(skipped + self.mtu)];
                    let immediate = part.last.then_some(immediate);
                    (Body::Send { part, immediate, payload }, self.cursor + 1)
                }
                Work::Read { extent, .. } => (Body::Read(extent.skip(skipped)), end),
            };
            if !batch.push(&Packet { queue: self.queue, psn: self.cursor, body }) {
                return Turn::More;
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
        Turn::Done
    }

    /// Numbers the next piece of work, or says why not. The pace has yet to hear of `just_asked`.
    #[inline]
    fn admit(&mut self, shared: &Shared, just_asked: usize, may_read: bool) -> Option<Turn> {
        let psn = self.fresh();
        let Some((_, work)) = self.waiting.front_mut() else { return Some(Turn::Done) };
        let (len, portion) = match work {
            Work::Send { message, .. } => (message.len(), None),
            Work::Read { .. } if self.reads == self.max_reads => return Some(Turn::Done),
            Work::Read { extent, into, offset } => {
                let len = extent.len.min(shared.pace.portion(self.mtu));
                if !may_read || !shared.pace.allows(just_asked + len) {
                    return Some(Turn::Starved);
                }
                self.reads += 1;
                self.missing += len;
                let portion = (len < extent.len).then(|| {
                    let whole = *extent;
                    let start = *offset;
                    *extent = whole.skip(len);
                    *offset = start + len;
                    Work::Read {
                        extent: Extent { len, ..whole },
                        into: into.clone(),
                        offset: start,
                    }
                });
                (len, portion)
            }
        };
        let (work, done) = match portion {
            Some(work) => (work, None),
            None => {
                let (ticket, work) = self.waiting.pop_front()?;
                (work, ticket.signalled.then_some(ticket.id))
            }
        };
        self.flight.push_back(Request { psn, end: psn + packets_for(len, self.mtu), work, done });
        None
    }

    /// Whether `psn` is among the numbers that await an answer. Any other is counted.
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
        let Some(Request { psn: first, work: Work::Read { extent, into, offset }, .. }) =
            self.flight.front()
        else {
            bail!(Internal, "it answered a SEND with bytes")
        };
        let at = psn.since(*first) as usize * self.mtu;
        let len = payload.len();
        let due = (extent.len - at).min(self.mtu);
        ensure!(len == due, Internal, "it answered a READ with {len} bytes where {due} were due");
        // SAFETY: these bytes lie in the READ's destination, which by `post`'s contract is ours.
        unsafe {
            let to = into.bytes().cast::<u8>().add(offset + at);
            to.as_ptr().copy_from_nonoverlapping(payload.as_ptr(), len);
        }
        self.missing -= len;
        shared.pace.handle_landing(len);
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
            Syndrome::NotReady(code) if self.recovery.pause.is_none() => {
                let pause = not_ready_wait(code);
                self.recovery.pause = Some(pause);
                self.deadline = Some(shared.now + pause);
                self.go_back();
            }
            Syndrome::NotReady(_) => {}
            Syndrome::InvalidRequest => bail!(Unavailable, "it found a request invalid"),
            Syndrome::AccessError => bail!(Unavailable, "it refused a READ's key or range"),
            Syndrome::OperationalError => bail!(Unavailable, "it could not carry out a request"),
        }
        Ok(())
    }

    /// Takes the SENDs before `end` as having arrived. Says false if a READ before it lacks bytes.
    #[inline]
    fn acknowledge_before(&mut self, shared: &Shared, end: Psn) -> bool {
        while self.oldest != end
            && let Some(&Request { work: Work::Send { .. }, end: own, .. }) = self.flight.front()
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
        if self.flight.front().is_some_and(|request| request.end == end)
            && let Some(request) = self.flight.pop_front()
        {
            self.reads -= usize::from(matches!(request.work, Work::Read { .. }));
            self.done = request.done.or(self.done);
        }
        if let Some((_, left)) = self.timed.take_if(|(psn, _)| psn.is_before(end)) {
            let sample = (shared.now - left).min(TIMEOUTS.1);
            self.round_trip = (7 * self.round_trip + sample) / 8;
        }
        self.recovery = Recovery::default();
        self.deadline = (end != self.unsent).then(|| shared.now + self.timeout());
    }

    /// An answer to `psn` has come before one that was due. Those that were sent after it will show
    /// the same gap, so only a step backwards says that the second try has been lost too.
    #[cold]
    fn handle_gap(&mut self, shared: &mut Shared, psn: Psn) {
        let is_new = self.recovery.gap.replace(psn).is_none_or(|last| psn.is_before(last));
        if is_new && self.recovery.quick_retries < QUICK_RETRIES {
            self.recovery.quick_retries += 1;
            self.handle_loss(shared);
        }
    }

    fn handle_loss(&mut self, shared: &mut Shared) {
        if self.expected() > 0 {
            shared.pace.handle_loss();
        }
        self.go_back();
    }

    fn go_back(&mut self) {
        // An answer could now be to either try, so it would say nothing of the round trip.
        self.cursor = self.oldest;
        self.timed = None;
    }

    pub fn handle_timeout(&mut self, shared: &mut Shared) -> Result<()> {
        if self.deadline.take_if(|deadline| *deadline <= shared.now).is_none() {
            return Ok(());
        }
        let pause = self.recovery.pause.take();
        self.recovery.waited += pause.unwrap_or(self.timeout());
        if pause.is_none() {
            self.handle_loss(shared);
            self.recovery.timeouts += 1;
        }
        self.recovery.gap = None;
        self.recovery.quick_retries = 0;
        let waited = self.recovery.waited;
        let tries = self.recovery.timeouts;
        match pause {
            _ if waited < shared.patience => Ok(()),
            Some(_) => bail!(Unavailable, "it has had no room for a message for {waited:.1?}"),
            None => bail!(
                Unavailable,
                "it has answered none of {tries} tries in {waited:.1?}; check for a firewall that \
                 drops UDP, and for a switch that needs a lower {RDMA_MTU}"
            ),
        }
    }
}
