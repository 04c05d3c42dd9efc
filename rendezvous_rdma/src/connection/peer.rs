//! The connection to one peer.

use compact_str::CompactString;
use foldhash::HashSet;
use tensorlane_base::settings::OFFER_LIMIT;
use tensorlane_base::{Error, Result, ensure, error};
use tensorlane_cluster::coordination::left;
use tensorlane_tensor::{Buffer, BufferMut, Fields};
use tensorlane_transport::{Capabilities, Line, NIC_EAGER_LIMIT, Payload, Read, Remains};

use super::backlog::Backlog;
use super::context::Context;
use super::credits::Credits;
use super::link::Link;
use super::offers::{Offered, Offers};
use super::reads::Reads;
use super::repair::{Ending, Repair};
use super::route::Route;
use super::wires::Wires;
use crate::held::Held;
use crate::key::{Channel, Key};
use crate::parcel::{OfferId, PeerId};
use crate::request::{Outcome, RequestId};
use crate::wire::{self, CONSUMED_BATCH, MAX_NOTICES, Names, Notice, Outgoing};

/// A caller who may wait does so while this many messages are behind a full wire.
const BACKLOG: usize = 64;
/// The release of this much memory does not wait for a message to carry it.
const RELEASE_AT_ONCE: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// A rank's connection to itself, which only counts credits.
    Loopback,
    Open,
    /// The peer has gone, and its last messages are being delivered.
    HungUp,
    /// It has ended, and keeps what was on offer until the peer's access is revoked.
    Down,
}

pub struct Connection {
    id: PeerId,
    state: State,
    link: Link,
    /// Why the peer has gone or is going. The first cause is kept.
    cause: Option<Error>,
    /// Every item that the peer will ever send has arrived.
    has_ended: bool,
    /// False for a rank's replacement, until the program has accepted it.
    is_accepted: bool,
    credits: Credits,
    outbox: Outbox,
    offers: Offers,
    reads: Reads,
}

/// The state of our direction of the wire.
#[derive(Default)]
struct Outbox {
    names: Names,
    backlog: Backlog,
    notices: Vec<Notice>,
    exposed: HashSet<u64>,
    /// The one of those that was last offered from, which saves a lookup.
    last_exposed: Option<u64>,
    /// It is in the context's `unflushed` list.
    is_listed: bool,
    has_sent_closing: bool,
}

/// What was waiting on a connection when it ended, for the caller to fail.
#[derive(Default)]
pub struct Stranded {
    pub sends: Vec<RequestId>,
    pub reads: Vec<Read>,
}

/// The name under which to report a tensor that is never received.
#[inline]
fn reported(key: &Key<'_>) -> Option<CompactString> {
    (key.channel == Channel::User).then(|| key.name.into())
}

impl Connection {
    /// Starts to connect. It fails if no provider can reach the peer.
    pub(super) fn open(id: PeerId, is_accepted: bool, context: &mut Context) -> Result<Self> {
        let is_loopback = id.rank == context.config.rank;
        let mut connection = Self {
            id,
            state: if is_loopback { State::Loopback } else { State::Open },
            link: Link::new(id),
            cause: None,
            has_ended: false,
            is_accepted,
            credits: Credits::default(),
            outbox: Outbox::default(),
            offers: Offers::default(),
            reads: Reads::default(),
        };
        if !is_loopback {
            connection.repair(context, Repair::start)?;
        }
        Ok(connection)
    }

    #[inline]
    pub fn id(&self) -> PeerId {
        self.id
    }

    /// The index of its provider.
    #[inline]
    pub fn provider(&self) -> usize {
        self.link.provider()
    }

    /// `None` until a provider has connected from this end.
    #[inline]
    pub fn capabilities(&self) -> Option<&Capabilities> {
        self.link.capabilities()
    }

    #[inline]
    pub fn cause(&self) -> Option<&Error> {
        self.cause.as_ref()
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    #[inline]
    pub fn is_down(&self) -> bool {
        self.state == State::Down
    }

    /// Whether it waits for a wire.
    pub fn is_negotiating(&self) -> bool {
        matches!(self.state, State::Open | State::HungUp) && !self.link.is_flowing()
    }

    /// Whether it is connected, and its peer is not known to be going.
    #[inline]
    pub fn is_healthy(&self) -> bool {
        self.link.is_flowing() && self.cause.is_none()
    }

    /// Whether it is healthy, and may also carry sends and receives.
    #[inline]
    pub fn is_usable(&self) -> bool {
        self.is_healthy() && self.is_accepted
    }

    pub(super) fn accept(&mut self) {
        self.is_accepted = true;
    }

    /// `None` unless it is connected.
    pub fn route(&self, context: &Context) -> Option<Route> {
        let route = || self.link.repair.reasons.route(context, self.id.rank, self.provider());
        self.link.is_flowing().then(route)
    }

    /// Fails unless a NIC should read to or from a GPU's memory over the present wire.
    pub fn check_reaches_gpu(&self, context: &Context) -> Result<()> {
        let reaches_gpu = self.capabilities().is_some_and(|it| it.reaches_gpu);
        ensure!(reaches_gpu, Unavailable, "the transport is not verbs");
        let why_not = context.providers[self.provider()].why_not_gpu(self.id.rank);
        why_not.map_or(Ok(()), |why| Err(error!(Unavailable, "{why}")))
    }

    #[inline]
    pub fn credits(&mut self) -> &mut Credits {
        &mut self.credits
    }

    pub fn offers(&self) -> &Offers {
        &self.offers
    }

    #[inline]
    pub fn reads(&mut self) -> &mut Reads {
        &mut self.reads
    }

    /// Applies `action` to the repair, and acts on what comes of that. An error ends the connection.
    pub fn repair(
        &mut self,
        context: &mut Context,
        action: impl FnOnce(&mut Repair, &mut Context) -> Result<()>,
    ) -> Result<()> {
        if self.state != State::Open {
            return Ok(());
        }
        let outcome = action(&mut self.link.repair, context);
        outcome.and_then(|()| self.advance_link(context).map(drop))
    }

    /// Says whether anything was sent.
    fn advance_link(&mut self, context: &mut Context) -> Result<bool> {
        let was_flowing = self.link.is_flowing();
        let Outbox { exposed, backlog, .. } = &mut self.outbox;
        let has_sent = self.link.advance(context, exposed.iter().copied(), backlog)?;
        if !self.link.can_read() {
            self.reads.postpone(None);
        }
        if self.link.repair.needs_ticks() {
            context.needs_timer |= context.ticking.is_empty();
            context.ticking.insert(self.id.rank);
        }
        let has_begun = self.link.is_flowing() && !was_flowing;
        if has_begun {
            self.tell_of_closing(context);
        }
        if has_begun || self.link.has_preamble() {
            self.list(context);
        }
        Ok(has_sent || has_begun)
    }

    pub fn wires(&mut self) -> &mut Wires {
        &mut self.link.repair.wires
    }

    /// A provider's wire has ended, with its `remains` if it has only broken.
    pub fn handle_ended(
        &mut self,
        context: &mut Context,
        provider: usize,
        error: Error,
        remains: Option<Remains>,
    ) -> Result<()> {
        let ending = if remains.is_some() { Ending::Broken } else { Ending::Failed };
        if let Some(remains) = remains {
            self.link.handle_remains(provider, &remains);
            if !remains.reads.is_empty() {
                self.reads.postpone(remains.reads);
            }
        }
        // What a wire had sent is lost with it unless it has only broken.
        let is_lost = ending == Ending::Failed && self.link.has_flowed();
        if provider == self.provider() && (is_lost || self.state == State::HungUp) {
            let error = context.own_if_limit(error);
            return Err(error.context(format_args!("lost rank {}", self.id.rank)));
        }
        self.repair(context, |repair, context| {
            repair.handle_ended(context, provider, ending, error)
        })
    }

    /// The peer's first message over the wire of `provider` says that `count` of ours have arrived.
    pub fn handle_resume(
        &mut self,
        context: &mut Context,
        provider: usize,
        count: u64,
    ) -> Result<()> {
        self.link.handle_count(provider, count)?;
        self.repair(context, |_, _| Ok(()))
    }

    /// Says whether it needs more ticks.
    pub fn handle_tick(&mut self, context: &mut Context) -> Result<bool> {
        let may_upgrade = self.cause.is_none() && !context.is_closing;
        self.repair(context, |repair, context| repair.handle_tick(context, may_upgrade))?;
        Ok(self.state == State::Open && self.link.repair.needs_ticks())
    }

    /// The reads that have waited for a new wire, once it can take them.
    pub fn take_postponed_reads(&mut self) -> Vec<Read> {
        if self.link.can_read() { self.reads.take_postponed() } else { Vec::new() }
    }

    /// Whether the wire can take another tensor, or never will.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.outbox.backlog.len() < BACKLOG || self.cause.is_some()
    }

    /// Whether the peer has yet to receive so much that a send of the user's should wait.
    #[inline]
    pub fn is_far_ahead(&self, context: &Context) -> bool {
        self.credits.spent() >= context.config.send_window && self.cause.is_none()
    }

    /// How many items count against the limit on offers.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.credits.spent().max(self.offers.len())
    }

    /// Spends a credit on one more item, so that the receiver never has to refuse it.
    #[inline(always)]
    pub fn reserve(&mut self, context: &Context) -> Result<()> {
        self.cause.clone().map_or(Ok(()), Err)?;
        let limit = context.config.offer_limit;
        ensure!(
            self.outstanding() < limit,
            ResourceExhausted,
            "rank {} has yet to receive about {limit} tensors from this rank, which is the limit; \
             let it catch up, or raise {OFFER_LIMIT}",
            self.id.rank
        );
        self.credits.spend();
        Ok(())
    }

    #[inline]
    pub fn is_exposed(&self, region: u64) -> bool {
        self.outbox.last_exposed == Some(region) || self.outbox.exposed.contains(&region)
    }

    /// Lets the peer read a region from our next message on.
    #[inline]
    pub fn expose(&mut self, context: &mut Context, region: u64) -> Result<()> {
        if !self.is_exposed(region) {
            self.expose_first(context, region)?;
        }
        self.outbox.last_exposed = Some(region);
        Ok(())
    }

    #[cold]
    fn expose_first(&mut self, context: &mut Context, region: u64) -> Result<()> {
        // Registering now makes a failure this call's. In the backlog it would be the connection's.
        let providers = &mut context.providers;
        if self.capabilities().is_some() && providers.pin_job(self.provider(), region).is_none() {
            providers.register(self.provider(), region)?;
        }
        self.outbox.exposed.insert(region);
        self.outbox.backlog.push_expose(region);
        self.list(context);
        Ok(())
    }

    pub(super) fn forget_region(&mut self, region: u64) {
        if self.outbox.exposed.remove(&region) {
            self.link.forget_region(region);
        }
        self.outbox.last_exposed = None;
    }

    /// Keeps memory for the peer, which must then be sent an offer with the id that this gives.
    #[inline(always)]
    pub fn hold(&mut self, key: &Key<'_>, held: Held, request: Option<RequestId>) -> OfferId {
        let is_owed = !matches!(key.channel, Channel::Publish(_));
        self.offers.insert(Offered { held, is_owed, name: reported(key), is_piece: false, request })
    }

    /// As `hold`, for a piece.
    #[inline]
    pub fn hold_piece(&mut self, held: Held, request: Option<RequestId>) -> OfferId {
        self.offers.insert(Offered { held, is_owed: true, name: None, is_piece: true, request })
    }

    /// Keeps memory that the peer has been shown, and will never be offered, until its access is revoked.
    pub fn hold_unoffered(&mut self, held: Held) {
        self.offers.insert(Offered {
            held,
            is_owed: false,
            name: None,
            is_piece: false,
            request: None,
        });
    }

    /// Sends a message and the notices that are due, now or when there is room. Nothing is refused
    /// here, since credits bound what comes this way.
    #[inline(always)]
    pub fn post(&mut self, context: &mut Context, message: Outgoing<'_>) {
        self.post_with_payload(context, message, None);
    }

    /// As `post`. If it has to wait, it keeps only a small eager payload.
    #[inline(always)]
    pub fn post_with_payload(
        &mut self,
        context: &mut Context,
        message: Outgoing<'_>,
        payload: Option<&Buffer>,
    ) {
        if let Some(shape) = message.records() {
            self.describe(context, shape.fields());
        }
        let outbox = &mut self.outbox;
        let bytes = wire::encode(&mut context.scratch, &mut outbox.names, &outbox.notices, message);
        outbox.notices.clear();
        if self.link.is_flowing() && outbox.backlog.is_empty() {
            let provider = &mut context.providers[self.link.provider()];
            let is_sent = match payload {
                None => provider.send(self.id.rank, bytes),
                Some(payload) => {
                    let payload = Payload { bytes: payload, is_needed: false };
                    provider.send_with_payload(self.id.rank, bytes, payload)
                }
            };
            if is_sent {
                return;
            }
        }
        let len = bytes.len();
        let tensor = if let Outgoing::Inline(key, ..) = message { Some(key) } else { None };
        self.enqueue(context, len, tensor, payload);
    }

    /// Tells the peer the fields of the records that follow, unless they are those of the last.
    #[cold]
    #[inline(never)]
    fn describe(&mut self, context: &mut Context, fields: Option<&Fields>) {
        if self.outbox.names.fields.as_ref() == fields {
            return;
        }
        self.outbox.names.fields = fields.cloned();
        let text = fields.map_or("", Fields::as_str).as_bytes();
        for start in (0..text.len().max(1)).step_by(wire::INLINE_LIMIT) {
            let part = &text[start..text.len().min(start + wire::INLINE_LIMIT)];
            self.post(context, Outgoing::Fields(start, text.len(), part));
        }
    }

    /// Spends a credit on a message that `write` puts in a line, given our names and the notices that are
    /// due. Says false, having done nothing, unless it fits and nothing is in its way.
    #[inline(always)]
    pub fn send_line(
        &mut self,
        context: &mut Context,
        write: impl FnOnce(&mut Line, &Names, &[Notice]) -> Option<usize>,
    ) -> bool {
        let most = context.config.offer_limit.min(context.config.send_window);
        let is_clear = self.is_usable()
            && !context.is_closing
            && self.outbox.backlog.is_empty()
            && self.outstanding() < most;
        let mut line = Line::default();
        let is_sent = is_clear
            && write(&mut line, &self.outbox.names, &self.outbox.notices).is_some_and(|len| {
                context.providers[self.provider()].send_line(self.id.rank, &line, len)
            });
        if is_sent {
            self.outbox.notices.clear();
            self.credits.spend();
        }
        is_sent
    }

    /// Sends a message that has no name, with an eager payload that it cannot do without. Says false,
    /// having done nothing, unless both go at once.
    #[inline]
    pub fn push(&mut self, context: &mut Context, message: Outgoing<'_>, payload: &[u8]) -> bool {
        let outbox = &mut self.outbox;
        if !self.link.is_flowing() || !outbox.backlog.is_empty() {
            return false;
        }
        let bytes = wire::encode(&mut context.scratch, &mut outbox.names, &outbox.notices, message);
        let provider = &mut context.providers[self.link.provider()];
        let is_sent = provider.send_with_payload(
            self.id.rank,
            bytes,
            Payload { bytes: payload, is_needed: true },
        );
        if is_sent {
            outbox.notices.clear();
        }
        is_sent
    }

    /// Puts the `len` bytes that were just encoded in the backlog.
    #[cold]
    fn enqueue(
        &mut self,
        context: &mut Context,
        len: usize,
        tensor: Option<&Key<'_>>,
        payload: Option<&Buffer>,
    ) {
        if self.is_down() {
            return;
        }
        let bytes = &context.scratch[..len];
        match payload.filter(|it| it.len() <= NIC_EAGER_LIMIT) {
            Some(payload) => self.outbox.backlog.push_offer(bytes, payload.clone()),
            None => self.outbox.backlog.push_message(bytes, tensor.and_then(reported)),
        }
        self.list(context);
        // The next `flush` meets any error again.
        let _ = self.send_backlog(context);
    }

    fn send_backlog(&mut self, context: &mut Context) -> Result<bool> {
        if !self.link.is_flowing() {
            return Ok(false);
        }
        self.outbox.backlog.send(context, self.link.provider(), self.id)
    }

    pub fn has_backlog(&self) -> bool {
        !self.outbox.backlog.is_empty() || self.link.has_preamble()
    }

    /// The region that the backlog was waiting for has been pinned.
    pub fn handle_pinned(&mut self) {
        self.outbox.backlog.handle_pinned();
        self.link.handle_pinned();
    }

    /// Queues a notice, to go with the next message or at the next idle moment.
    #[inline]
    pub fn notify(&mut self, context: &mut Context, notice: Notice) {
        if !self.is_down() {
            self.outbox.notices.push(notice);
            if self.outbox.notices.len() == MAX_NOTICES {
                self.send_notices(context);
            }
            self.list(context);
        }
    }

    /// Sends the notices that are queued, and says whether there were any.
    #[inline(never)]
    pub fn send_notices(&mut self, context: &mut Context) -> bool {
        let has_any = !self.outbox.notices.is_empty();
        if has_any {
            self.post(context, Outgoing::Notices);
        }
        has_any
    }

    #[inline]
    fn list(&mut self, context: &mut Context) {
        context.needs_poll = true;
        if !std::mem::replace(&mut self.outbox.is_listed, true) {
            context.unflushed.push(self.id.rank);
        }
    }

    /// Sends all that will go, and says whether anything did. An error ends the connection.
    pub(super) fn flush(&mut self, context: &mut Context) -> Result<bool> {
        let is_resuming = self.link.has_preamble() && self.state == State::Open;
        let mut has_sent = is_resuming && self.advance_link(context)?;
        has_sent |= self.send_backlog(context)? | self.send_notices(context);
        self.outbox.is_listed = self.has_backlog();
        Ok(has_sent)
    }

    /// Takes in a notice. Gives the send that it ends, if any; an error means that it makes no sense.
    #[inline]
    pub fn handle_notice(
        &mut self,
        context: &mut Context,
        notice: Notice,
    ) -> Result<Option<(RequestId, Outcome)>> {
        let unknown = || error!(Internal, "it answered an offer that was never made");
        let offered = match notice {
            Notice::Consumed => {
                self.credits.refund(CONSUMED_BATCH);
                return Ok(None);
            }
            Notice::Viewed(id) => {
                return self.offers.mark_received(id).map(|()| None).ok_or_else(unknown);
            }
            Notice::Released(id) | Notice::Declined(id) => {
                self.offers.remove(id).ok_or_else(unknown)?
            }
        };
        let Offered { held, name, is_piece, request, .. } = offered;
        if let Held::Loan(loan) = held {
            context.providers[self.provider()].end_loan(self.id.rank, loan);
        }
        context.totals.releases += u64::from(name.is_some() || is_piece);
        let outcome = if let Notice::Declined(_) = notice {
            // A user's tensor is declined only by a rank that is closing.
            let cause = context.first_cause(left(self.id.rank));
            name.inspect(|name| context.undelivered.add(name, self.id.rank, &cause));
            Outcome::Failed(cause, None)
        } else {
            Outcome::Released
        };
        Ok(request.map(|id| (id, outcome)))
    }

    /// Counts one of the peer's items as having left our tables, or as never needing them.
    #[inline(always)]
    pub fn count_consumed(&mut self, context: &mut Context) {
        if self.state == State::Loopback {
            self.credits.refund(1);
        } else if self.credits.consume() {
            self.notify(context, Notice::Consumed);
        }
    }

    /// Tells the peer that we have finished with one of its offers, of `len` bytes.
    #[inline]
    pub fn release(&mut self, context: &mut Context, offer: OfferId, len: usize) {
        self.notify(context, Notice::Released(offer));
        if len >= RELEASE_AT_ONCE {
            self.send_notices(context);
        }
    }

    /// Ends a lease, or one read of it. The peer gets `notice` when the last has ended.
    #[inline]
    pub fn end_lease(
        &mut self,
        context: &mut Context,
        offer: OfferId,
        notice: fn(OfferId) -> Notice,
    ) {
        if self.reads.unhold(offer) {
            self.notify(context, notice(offer));
        }
    }

    #[inline]
    pub fn post_read(&mut self, context: &mut Context, read: Read) {
        context.needs_poll = true;
        context.totals.reads += read.segments.len() as u64;
        context.totals.bytes_read += read.segments.iter().map(|it| it.from.len as u64).sum::<u64>();
        if self.link.can_read() {
            self.reads.post(&mut context.providers[self.link.provider()], self.id.rank, read);
        } else {
            self.reads.postpone([read]);
        }
    }

    /// Counts a read as ended, and posts any that were waiting for that.
    #[inline]
    pub fn end_read(&mut self, context: &mut Context, token: usize) {
        self.reads.end();
        self.link.headway.handle_read_ended(token);
        self.reads.resume(&mut context.providers[self.link.provider()], self.id.rank);
    }

    /// The destination of a read, if it can be swapped for memory in `region`, or in none.
    pub fn swappable_destination<'a>(
        &'a mut self,
        context: &'a mut Context,
        token: usize,
        region: Option<u64>,
    ) -> Option<&'a mut BufferMut> {
        let index = self.provider();
        let takes_any = self.capabilities()?.reads_into_unregistered;
        let providers = &mut context.providers;
        let waiting = self.reads.waiting_destination(token);
        if waiting.is_none() && providers[index].destination(self.id.rank, token).is_none() {
            return None;
        }
        let register = |region| {
            providers.pin_job(index, region).is_none() && providers.register(index, region).is_ok()
        };
        if !takes_any && !region.is_some_and(register) {
            return None;
        }
        waiting.or_else(|| providers[index].destination(self.id.rank, token))
    }

    /// The peer has said that it is closing. It still serves what it has offered.
    pub fn handle_closing(&mut self, context: &Context) {
        self.cause.get_or_insert_with(|| context.first_cause(left(self.id.rank)));
        self.has_ended = true;
    }

    /// Tells the peer that this rank is closing, if it is. One that never connects hears from the cluster.
    pub fn tell_of_closing(&mut self, context: &mut Context) {
        let is_due = context.is_closing && (self.link.has_flowed() || self.has_backlog());
        if is_due && !std::mem::replace(&mut self.outbox.has_sent_closing, true) {
            self.post(context, Outgoing::Closing);
        }
    }

    /// Whether nothing more is owed to the peer.
    pub fn is_settled(&self, context: &Context) -> bool {
        let is_idle = !self.offers.is_any_owed()
            && self.reads.is_idle()
            && !self.has_backlog()
            && self.outbox.notices.is_empty();
        match self.state {
            State::Loopback | State::Down => true,
            _ if self.link.is_flowing() => {
                is_idle && context.providers[self.provider()].is_flushed(self.id.rank)
            }
            _ => is_idle && !self.link.has_flowed(),
        }
    }

    /// Has the provider deliver what has arrived from a peer that has gone, and then fail. Says false
    /// if no wire could deliver anything, so that the caller must close the connection itself.
    pub fn hang_up(&mut self, context: &mut Context, cause: &Error) -> bool {
        let provider = self.provider();
        let may_deliver = self.capabilities().is_some() && self.wires().is_open(provider);
        if may_deliver {
            self.state = State::HungUp;
            self.cause.get_or_insert_with(|| cause.clone().caused_by(self.id.rank));
            context.providers[provider].hang_up(self.id.rank);
        }
        may_deliver
    }

    /// Whether the peer may have been sent an offer, and may still have a wire to read it by.
    pub(super) fn may_be_read(&self) -> bool {
        self.link.has_flowed() && !self.link.repair.wires.are_all_revoked()
    }

    /// Ends it. What was on offer stays untouched.
    pub(super) fn close(&mut self, context: &mut Context, error: Error) -> Stranded {
        let rank = self.id.rank;
        self.state = State::Down;
        self.link.pause();
        self.link.repair.close(context, self.link.has_flowed() && self.offers.len() > 0);
        self.has_ended = true;
        let cause = self.cause.get_or_insert(error);
        self.outbox.notices.clear();
        let mut undelivered = |name: &str| context.undelivered.add(name, rank, cause);
        self.outbox.backlog.discard().for_each(|name| undelivered(&name));
        self.reads.postpone(None);
        Stranded { sends: self.offers.abandon(undelivered), reads: self.reads.take_postponed() }
    }

    pub(super) fn take_offers(&mut self) -> Vec<Held> {
        self.offers.take_all()
    }
}
