//! The connection to one peer.

use std::collections::VecDeque;

use compact_str::CompactString;
use foldhash::HashSet;
use tensorlane_base::settings::OFFER_LIMIT;
use tensorlane_base::{Error, Result, contain, ensure, error};
use tensorlane_cluster::coordination::left;
use tensorlane_tensor::BufferMut;
use tensorlane_transport::{Capabilities, Line, Payload, Read};

use super::backlog::Backlog;
use super::context::Context;
use super::credits::Credits;
use super::negotiation::{Negotiation, Route};
use super::offers::{Offered, Offers};
use super::reads::Reads;
use super::signal::{Handshake, Signal};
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
    Negotiating,
    Ready,
    /// It has ended, and keeps what was on offer until the peer's access is revoked.
    Down,
}

pub struct Connection {
    id: PeerId,
    state: State,
    /// Those of the provider, once that has connected.
    capabilities: Option<Capabilities>,
    negotiation: Negotiation,
    /// Why the peer has gone or is going. The first cause is kept.
    cause: Option<Error>,
    /// Every item that the peer will ever send has arrived.
    has_ended: bool,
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
    pub reads: VecDeque<Read>,
}

/// The name under which to report a tensor that is never received.
#[inline]
fn reported(key: &Key<'_>) -> Option<CompactString> {
    (key.channel == Channel::User).then(|| key.name.into())
}

impl Connection {
    /// Starts to connect. It fails if no provider can reach the peer.
    pub(super) fn open(id: PeerId, context: &mut Context) -> Result<Self> {
        let is_loopback = id.rank == context.config.rank;
        let mut negotiation = Negotiation::new(id.rank);
        if !is_loopback {
            negotiation.start(context)?;
        }
        Ok(Self {
            id,
            state: if is_loopback { State::Loopback } else { State::Negotiating },
            capabilities: None,
            negotiation,
            cause: None,
            has_ended: false,
            credits: Credits::default(),
            outbox: Outbox::default(),
            offers: Offers::default(),
            reads: Reads::default(),
        })
    }

    #[inline]
    pub fn id(&self) -> PeerId {
        self.id
    }

    /// The index of its provider.
    #[inline]
    pub fn provider(&self) -> usize {
        self.negotiation.provider()
    }

    /// `None` until a provider has connected from this end.
    #[inline]
    pub fn capabilities(&self) -> Option<&Capabilities> {
        self.capabilities.as_ref()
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

    pub fn is_negotiating(&self) -> bool {
        self.state == State::Negotiating
    }

    /// Whether it is connected, and its peer is not known to be going.
    #[inline]
    pub fn is_healthy(&self) -> bool {
        self.state == State::Ready && self.cause.is_none()
    }

    /// `None` unless it is connected.
    pub fn route(&self, context: &Context) -> Option<Route> {
        (self.state == State::Ready).then(|| self.negotiation.route(context))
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

    /// An error means that no provider reaches the peer.
    pub fn handle_handshake(&mut self, context: &mut Context, signal: Handshake) -> Result<()> {
        if self.is_negotiating() {
            self.negotiation.handle_signal(context, signal)?;
            self.follow_negotiation(context);
        }
        Ok(())
    }

    pub fn handle_connected(&mut self, context: &mut Context, provider: usize) {
        if self.is_negotiating() && provider == self.provider() {
            self.negotiation.handle_connected(context);
            self.follow_negotiation(context);
        }
    }

    /// A provider has reported a failure. An error means that the connection cannot go on.
    pub fn handle_failed(
        &mut self,
        context: &mut Context,
        provider: usize,
        error: Error,
    ) -> Result<()> {
        if provider != self.provider() || self.is_down() {
            return Ok(());
        }
        if self.is_negotiating() && !self.negotiation.is_connected_here() {
            return self.negotiation.refuse(context, &error);
        }
        // The far end of a queue pair that has failed here may notice nothing.
        context.signals.push_back((self.id.rank, Signal::Dropped((&error).into())));
        Err(context.own_if_limit(error).context(format_args!("lost rank {}", self.id.rank)))
    }

    fn follow_negotiation(&mut self, context: &mut Context) {
        let provider = &context.providers[self.provider()];
        self.capabilities = self.negotiation.is_connected_here().then(|| provider.capabilities());
        if self.negotiation.is_complete() {
            self.state = State::Ready;
            let transport = provider.transport();
            contain(|| tracing::info!(peer = self.id.rank, %transport, "connected"));
            self.tell_of_closing(context);
            self.negotiation.announce_fallback(context);
        }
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
        if self.capabilities.is_some() && providers.pin_job(self.provider(), region).is_none() {
            providers.register(self.provider(), region)?;
        }
        self.outbox.exposed.insert(region);
        self.outbox.backlog.push_expose(region);
        self.list(context);
        Ok(())
    }

    pub(super) fn forget_region(&mut self, region: u64) {
        self.outbox.exposed.remove(&region);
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
        self.post_with_payload(context, message, &[]);
    }

    /// As `post`. Only a message that goes at once takes its eager payload along.
    #[inline(always)]
    pub fn post_with_payload(
        &mut self,
        context: &mut Context,
        message: Outgoing<'_>,
        payload: &[u8],
    ) {
        let outbox = &mut self.outbox;
        let bytes = wire::encode(&mut context.scratch, &mut outbox.names, &outbox.notices, message);
        outbox.notices.clear();
        if self.state == State::Ready && outbox.backlog.is_empty() {
            let provider = &mut context.providers[self.negotiation.provider()];
            let is_sent = match payload.is_empty() {
                true => provider.send(self.id.rank, bytes),
                false => provider.send_with_payload(
                    self.id.rank,
                    bytes,
                    Payload { bytes: payload, is_needed: false },
                ),
            };
            if is_sent {
                return;
            }
        }
        let len = bytes.len();
        let tensor = if let Outgoing::Inline(key, ..) = message { Some(key) } else { None };
        self.enqueue(context, len, tensor);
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
        let is_clear = self.is_healthy()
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
        if self.state != State::Ready || !outbox.backlog.is_empty() {
            return false;
        }
        let bytes = wire::encode(&mut context.scratch, &mut outbox.names, &outbox.notices, message);
        let provider = &mut context.providers[self.negotiation.provider()];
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
    fn enqueue(&mut self, context: &mut Context, len: usize, tensor: Option<&Key<'_>>) {
        if !self.is_down() {
            self.outbox.backlog.push_message(&context.scratch[..len], tensor.and_then(reported));
            self.list(context);
            // The next `flush` meets any error again.
            let _ = self.send_backlog(context);
        }
    }

    fn send_backlog(&mut self, context: &mut Context) -> Result<bool> {
        if self.state != State::Ready {
            return Ok(false);
        }
        self.outbox.backlog.send(context, self.negotiation.provider(), self.id)
    }

    pub fn has_backlog(&self) -> bool {
        !self.outbox.backlog.is_empty()
    }

    /// The region that the backlog was waiting for has been pinned.
    pub fn handle_pinned(&mut self) {
        self.outbox.backlog.handle_pinned();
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
        let has_sent = self.send_backlog(context)? | self.send_notices(context);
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
        self.reads.post(&mut context.providers[self.negotiation.provider()], self.id.rank, read);
    }

    /// Posts the reads that were waiting for an earlier one to end.
    #[inline]
    pub fn resume_reads(&mut self, context: &mut Context) {
        self.reads.resume(&mut context.providers[self.negotiation.provider()], self.id.rank);
    }

    /// The destination of a read, if it can be swapped for memory in `region`, or in none.
    pub fn swappable_destination<'a>(
        &'a mut self,
        context: &'a mut Context,
        token: usize,
        region: Option<u64>,
    ) -> Option<&'a mut BufferMut> {
        let index = self.provider();
        let takes_any = self.capabilities?.reads_into_unregistered;
        let providers = &mut context.providers;
        let Some(waiting) = self.reads.waiting_destination(token) else {
            return providers[index].destination(self.id.rank, token);
        };
        let register = |region| {
            providers.pin_job(index, region).is_none() && providers.register(index, region).is_ok()
        };
        (takes_any || region.is_some_and(register)).then_some(waiting)
    }

    /// The peer has said that it is closing. It still serves what it has offered.
    pub fn handle_closing(&mut self, context: &Context) {
        self.cause.get_or_insert_with(|| context.first_cause(left(self.id.rank)));
        self.has_ended = true;
    }

    /// Tells the peer that this rank is closing, if it is. One that never connects hears from the cluster.
    pub fn tell_of_closing(&mut self, context: &mut Context) {
        let is_due = context.is_closing && (self.state == State::Ready || self.has_backlog());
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
            State::Ready => is_idle && context.providers[self.provider()].is_flushed(self.id.rank),
            State::Negotiating => is_idle,
            State::Loopback | State::Down => true,
        }
    }

    /// Has the provider deliver what has arrived from a peer that has gone, and then fail. Says false
    /// if no provider has connected, so that the caller must close the connection itself.
    pub fn hang_up(&mut self, context: &mut Context, cause: &Error) -> bool {
        let is_connected = self.capabilities.is_some() && !self.is_down();
        if is_connected {
            self.cause.get_or_insert_with(|| cause.clone().caused_by(self.id.rank));
            context.providers[self.provider()].hang_up(self.id.rank);
        }
        is_connected
    }

    /// Whether the peer may have been sent an offer. Until it is ready, none leaves the backlog.
    pub(super) fn may_be_read(&self) -> bool {
        matches!(self.state, State::Ready | State::Down)
    }

    /// Ends it. What was on offer stays untouched.
    pub(super) fn close(&mut self, context: &mut Context, error: Error) -> Stranded {
        let rank = self.id.rank;
        if std::mem::replace(&mut self.state, State::Down) != State::Loopback {
            context.providers[self.provider()].disconnect(rank);
        }
        self.has_ended = true;
        let cause = self.cause.get_or_insert(error);
        self.outbox.notices.clear();
        let mut undelivered = |name: &str| context.undelivered.add(name, rank, cause);
        self.outbox.backlog.discard().for_each(|name| undelivered(&name));
        Stranded { sends: self.offers.abandon(undelivered), reads: self.reads.take_waiting() }
    }

    pub(super) fn take_offers(&mut self) -> Vec<Held> {
        self.offers.take_all()
    }
}
