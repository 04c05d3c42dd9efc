//! The rules of matching. As in MPI, a tensor goes to the earliest posted receive that it matches, and
//! a receive takes the tensor that has waited longest.
//!
//! A receive that is given up consumes nothing. If it had matched, the request itself goes into the
//! table in its tensor's old place, with its read still under way or its bytes landed. The next
//! receive takes that over, so a caller who polls with short timeouts starts a read again at most once:
//! what a large one had put in the first caller's buffer is read again, and not copied under the lock.

use std::ops::Range;

use tensorlane_base::settings::OFFER_LIMIT;
use tensorlane_base::{Error, Rank, Result, ensure, error};
use tensorlane_os::limits::memory_shortage;
use tensorlane_tensor::{BufferMut, Heap};

use super::queues::Queues;
use super::steps::ended;
use super::table::Table;
use crate::connection::{Connection, Context};
use crate::key::{Channel, Key, StepId, closed};
use crate::parcel::{Body, Destination, Item, PeerId, RemoteOffer};
use crate::piece::{Label, PieceBody};
use crate::protocol::{Transfers, deliver, read, staged};
use crate::request::{Arrival, NO_ARRIVAL, Outcome, Owner, Receipt, RequestId, Stage, Want};
use crate::wire::{INLINE_LIMIT, Notice, Outgoing};

/// The room on the heap is looked at once in this many items that wait from one rank.
const HEAP_CHECK: usize = 1024;

/// The queues, with the transfers that a match starts.
pub struct Receiver<'a> {
    pub queues: &'a mut Queues,
    pub transfers: &'a mut Transfers,
}

impl Receiver<'_> {
    /// Posts a receive. Whatever goes wrong is in its outcome.
    #[inline]
    pub fn post(&mut self, key: Key<'_>, want: Want, owner: Owner) -> RequestId {
        let id = self.transfers.requests.insert(key.peer, owner, Stage::Posted(want));
        if let Err(error) = self.enqueue(key, id) {
            self.transfers.fail(id, error);
        }
        id
    }

    #[inline]
    fn enqueue(&mut self, key: Key<'_>, id: RequestId) -> Result<()> {
        self.transfers.check_key(key).map_err(|error| point_to_any(key, error))?;
        self.queues.check_channel(key.channel)?;
        let connection = self.transfers.peers.connect(&mut self.transfers.context, key.peer);
        // A rank that is closing still answers staging requests for what it has offered.
        let has_ended = connection.map_or(true, |connection| match key.channel {
            Channel::Staging(_) => connection.is_down(),
            _ => connection.has_ended(),
        });
        if self.accept_waiting(key, id) {
            return Ok(());
        }
        if has_ended {
            return Err(self.transfers.loss(key.peer));
        }
        self.transfers.requests[id].posted = self.queues.tick();
        self.queues.table_of(key.channel).push_receive(key, id);
        Ok(())
    }

    /// Sends a staging request for a chunk of a GPU's offer, and posts the receive of its answer.
    pub fn request_chunk(
        &mut self,
        remote: &RemoteOffer,
        range: Range<usize>,
        want: Want,
    ) -> (Key<'static>, RequestId) {
        let first = remote.offer.span.offset;
        let range = first.saturating_add(range.start)..first.saturating_add(range.end);
        self.ask(remote.owner, want, |connection, context, key| {
            connection.post(context, Outgoing::Request(key, remote.offer.id, &range));
        })
    }

    /// Asks a peer to unmap a region of this rank's GPU memory.
    pub fn request_unmap(&mut self, reader: PeerId, region: u64) -> (Key<'static>, RequestId) {
        self.ask(reader, Want::Copy, |connection, context, key| {
            connection.post(context, Outgoing::Unmap(key, region));
        })
    }

    /// Posts a receive for the answer to what `send` asks of a peer's copy thread.
    fn ask(
        &mut self,
        peer: PeerId,
        want: Want,
        send: impl FnOnce(&mut Connection, &mut Context, &Key<'_>),
    ) -> (Key<'static>, RequestId) {
        let key = staged::answer_key(peer.rank, self.queues.tick());
        if let Err(error) = self.transfers.connection(peer) {
            let failed = Stage::Done(Outcome::Failed(error, None));
            return (key, self.transfers.requests.insert(key.peer, Owner::Caller, failed));
        }
        let id = self.post(key, want, Owner::Caller);
        if !self.transfers.requests.is_done(id)
            && let Ok((connection, context)) = self.transfers.connection(peer)
        {
            send(connection, context, &key);
        }
        (key, id)
    }

    /// Offers a new receive the next item under `key`, and says whether there was one.
    #[inline]
    pub(super) fn accept_waiting(&mut self, key: Key<'_>, id: RequestId) -> bool {
        let Some((arrival, item)) = self.queues.table_of(key.channel).pop_item(key) else {
            return false;
        };
        let is_counted = !matches!(item, Item::GivenBack(_));
        match self.accept(id, key.peer, arrival, item) {
            Ok(()) if is_counted => self.remove_unexpected(key.peer),
            Ok(()) => {}
            Err(item) => self.queues.table_of(key.channel).return_item(key, arrival, item),
        }
        true
    }

    /// Takes in a piece. It fails only if the sender has broken the protocol.
    #[inline]
    pub fn handle_piece(&mut self, from: Rank, label: Label, body: PieceBody<'_>) -> Result<()> {
        if !self.transfers.context.is_closing && self.queues.steps.check(label.call.step).is_ok() {
            return self.queues.mailboxes.deliver(self.transfers, from, label, body);
        }
        if let PieceBody::Offered { offer, .. } = body
            && let Some(connection) = self.transfers.peers.of_rank_mut(from)
        {
            connection.notify(&mut self.transfers.context, Notice::Declined(offer.id));
        }
        self.count_consumed(from);
        Ok(())
    }

    /// Takes in an item. It fails only if the sender has broken the protocol.
    #[inline]
    pub fn handle_item(&mut self, key: Key<'_>, item: Item<'_>) -> Result<()> {
        if self.transfers.context.is_closing || self.queues.check_channel(key.channel).is_err() {
            self.decline(key.peer, item);
            return Ok(());
        }
        if let (Item::Tensor(_, body), true) = (&item, key.peer != self.transfers.rank()) {
            let received = &mut self.transfers.context.totals.bytes_received;
            *received = received.wrapping_add(body.len() as u64);
        }
        if let (Channel::Staging(_) | Channel::Publish(_), Item::Tensor(_, Body::Offered(offer))) =
            (key.channel, &item)
        {
            ensure!(!offer.is_on_gpu(), Internal, "it answered a request with GPU memory");
        }
        // A receive on any other channel is given up only along with its step or its lookup.
        let arrival = match key.channel {
            Channel::User | Channel::Control => self.queues.tick(),
            _ => NO_ARRIVAL,
        };
        if arrival != NO_ARRIVAL && self.transfers.peers.why_unaccepted(key.peer).is_some() {
            let item = self.keep(key, item)?;
            let withheld = self.queues.withheld.entry(key.peer).or_default();
            withheld.extend(item.map(|item| ((&key).into(), arrival, item)));
            return Ok(());
        }
        match (self.offer_to_receives(key, arrival, item), key.channel) {
            (Ok(()), _) => {}
            (Err(item), Channel::Publish(_) | Channel::Staging(_)) => self.decline(key.peer, item),
            (Err(item), _) => {
                if let Some(item) = self.keep(key, item)? {
                    self.queues.table_of(key.channel).push_item(key, arrival, item);
                }
            }
        }
        Ok(())
    }

    /// Makes an item one that can wait for its receive, and counts it against its sender's limit.
    #[inline]
    fn keep(&mut self, key: Key<'_>, item: Item<'_>) -> Result<Option<Item<'static>>> {
        let Transfers { peers, context, payloads, .. } = &mut *self.transfers;
        let Some(connection) = peers.of_rank_mut(key.peer) else { return Ok(None) };
        let limit = context.config.offer_limit;
        let waiting = connection.credits().unexpected();
        ensure!(
            waiting < limit,
            ResourceExhausted,
            "{limit} of its tensors are waiting ({OFFER_LIMIT})"
        );
        if waiting % HEAP_CHECK == HEAP_CHECK - 1 {
            check_heap(waiting).map_err(|error| context.own_if_limit(error))?;
        }
        let kept = match item {
            Item::Tensor(header, Body::Inline(bytes)) => {
                Item::Tensor(header, Body::Here(BufferMut::copy_of(&Heap, bytes)?.freeze()))
            }
            Item::Tensor(header, Body::Here(buffer)) => Item::Tensor(header, Body::Here(buffer)),
            Item::Tensor(header, Body::Offered(offer)) => {
                payloads.keep(&context.providers[connection.provider()], key.peer, offer.id);
                Item::Tensor(header, Body::Offered(offer))
            }
            Item::Error(error) => Item::Error(error),
            Item::GivenBack(id) => Item::GivenBack(id),
        };
        connection.credits().add_unexpected();
        Ok(Some(kept))
    }

    /// Gives an item to the first posted receive that can hold it. If none can, it comes back.
    #[inline(always)]
    pub(super) fn offer_to_receives<'a>(
        &mut self,
        key: Key<'_>,
        arrival: Arrival,
        mut item: Item<'a>,
    ) -> Result<(), Item<'a>> {
        while let Some(id) = self.queues.pop_receive(key, &self.transfers.requests) {
            match self.accept(id, key.peer, arrival, item) {
                Ok(()) => return Ok(()),
                Err(refused) => item = refused,
            }
        }
        Err(item)
    }

    /// Gives an item to a posted receive. If the receive cannot hold it, the receive fails and the
    /// item comes back, for the next one. It also comes back from a probe.
    #[inline]
    fn accept<'a>(
        &mut self,
        id: RequestId,
        from: Rank,
        arrival: Arrival,
        item: Item<'a>,
    ) -> Result<(), Item<'a>> {
        let request = &mut self.transfers.requests[id];
        let is_wildcard = std::mem::replace(&mut request.peer, from) == Key::ANY_PEER;
        request.inflow = None;
        if let Stage::Posted(Want::Probe) = request.stage {
            deliver::probe(self.transfers, id, &item);
            return Err(item);
        }
        if let Owner::Caller | Owner::Callback = request.owner {
            request.arrival = arrival;
        }
        let delivered = match &item {
            Item::Tensor(header, body @ Body::Offered(_)) if request.repost.is_some() => {
                deliver::by_proxy(self.transfers, id, from, header, body)
            }
            Item::Tensor(header, body) => deliver::tensor(self.transfers, id, from, header, body),
            Item::GivenBack(given_up) => deliver::given_back(self.transfers, id, *given_up),
            Item::Error(error) => {
                self.transfers.fail(id, error.clone());
                Ok(())
            }
        };
        if let Err(error) = delivered {
            self.transfers.requests[id].arrival = NO_ARRIVAL;
            let error = match is_wildcard {
                true => error.with_note(format_args!("rank {from} sent it")),
                false => error,
            };
            self.transfers.fail(id, error);
            return Err(item);
        }
        if !matches!(item, Item::GivenBack(_)) {
            self.count_consumed(from);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn count_consumed(&mut self, from: Rank) {
        if let Some(connection) = self.transfers.peers.of_rank_mut(from) {
            connection.count_consumed(&mut self.transfers.context);
        }
    }

    #[inline]
    pub(super) fn remove_unexpected(&mut self, from: Rank) {
        if let Some(connection) = self.transfers.peers.of_rank_mut(from) {
            connection.credits().remove_unexpected();
        }
    }

    pub(super) fn decline(&mut self, from: Rank, item: Item<'_>) {
        if let Item::Tensor(_, Body::Offered(offer)) = item
            && let Some(connection) = self.transfers.peers.of_rank_mut(from)
        {
            self.transfers.payloads.remove(from, offer.id);
            connection.notify(&mut self.transfers.context, Notice::Declined(offer.id));
        }
        self.count_consumed(from);
    }

    /// Runs `end`, which may end the read of request `id`, and then gives the tensor to any receive that
    /// was waiting for that.
    #[inline]
    pub fn after_read(&mut self, id: RequestId, end: impl FnOnce(&mut Transfers)) {
        let owner = self.transfers.requests[id].owner;
        end(self.transfers);
        if let Owner::Successor(successor) = owner
            && self.transfers.requests.is_done(id)
            && !self.repost_if_lost(successor, id)
        {
            deliver::hand_over(self.transfers, id, successor);
        }
    }

    /// Removes a finished request that was made under `key`.
    #[inline]
    pub fn collect(&mut self, key: Key<'_>, id: RequestId) -> (Outcome, Receipt) {
        let request = &self.transfers.requests[id];
        let receipt = Receipt { source: request.peer, arrival: request.arrival };
        if let Some(claim) = request.claim {
            self.return_to_table(key, claim);
        }
        (self.transfers.requests.take(id), receipt)
    }

    /// Gives up the request made under `key`, and gives its destination unless that holds the
    /// tensor or a read may still land there. An offer stays readable.
    pub fn abandon(&mut self, key: Key<'_>, id: RequestId) -> Option<Destination> {
        self.transfers.announce_end(id, true);
        let request = &mut self.transfers.requests[id];
        let claim = request.claim.take();
        if claim.is_none() && !matches!(request.stage, Stage::Posted(_)) {
            // A failure takes its tensor's place, or the next receive would skip one in silence.
            let destination = match &mut request.stage {
                Stage::Done(Outcome::Failed(_, into)) => into.take(),
                _ => None,
            };
            match request.arrival {
                NO_ARRIVAL => self.transfers.disown(id),
                _ => self.return_to_table(key, id),
            }
            return destination;
        }
        let stage = self.transfers.requests.remove(id);
        match (claim, key.peer) {
            (Some(claim), _) => self.return_to_table(key, claim),
            (None, Key::ANY_PEER) => self.queues.wildcards.remove(key.name, id),
            (None, _) => self.queues.table_of(key.channel).remove_receive(key, id),
        }
        match stage {
            Stage::Posted(want) => want.into_destination(),
            Stage::Done(Outcome::Failed(_, into)) => into,
            _ => None,
        }
    }

    /// Undoes [`collect`](Self::collect), for a caller who could not use the outcome.
    pub fn give_back(&mut self, key: Key<'_>, receipt: Receipt, outcome: Outcome) {
        if receipt.arrival == NO_ARRIVAL {
            return self.transfers.dispose(outcome);
        }
        let id = self.transfers.requests.insert(receipt.source, Owner::Table, Stage::Done(outcome));
        self.transfers.requests[id].arrival = receipt.arrival;
        self.return_to_table(key, id);
    }

    #[cold]
    fn return_to_table(&mut self, key: Key<'_>, id: RequestId) {
        let request = &mut self.transfers.requests[id];
        let is_stale = request.arrival < self.queues.earliest_arrival(request.peer);
        if self.transfers.context.is_closing || is_stale {
            return self.decline_given_back(id);
        }
        request.owner = Owner::Table;
        let key = Key { peer: request.peer, ..key };
        let arrival = request.arrival;
        let item = Item::GivenBack(id);
        if deliver::is_lost(self.transfers, key.peer, &item)
            || self.offer_to_receives(key, arrival, item).is_err()
        {
            self.queues.table.insert_item(key, arrival, Item::GivenBack(id));
        }
    }

    /// Lets go of a tensor that no receive will take, and tells its sender so if it is still waiting.
    pub(super) fn decline_given_back(&mut self, id: RequestId) {
        if let Stage::Done(Outcome::Leased(_, remote)) = self.transfers.requests[id].stage {
            self.transfers.requests.remove(id);
            read::decline_unread(self.transfers, &remote);
        } else {
            self.transfers.disown(id);
        }
    }

    /// Fails a table's receives and declines its items.
    fn clear(&mut self, mut table: Table, error: &Error) {
        table.take_receives(None).into_iter().for_each(|id| self.transfers.fail(id, error.clone()));
        for (from, item) in table.into_items() {
            if let Item::GivenBack(id) = item {
                self.decline_given_back(id);
            } else {
                self.remove_unexpected(from);
                self.decline(from, item);
            }
        }
    }

    /// Fails the step's present and future calls with `error`. Memory that it has on offer stays so
    /// until the receiver declines it.
    pub fn abort_step(&mut self, step: StepId, error: &Error) {
        self.queues.steps.abort(step, error).into_iter().for_each(|table| self.clear(table, error));
        self.queues.mailboxes.clear(self.transfers, |it| it == step);
    }

    /// Frees what is left of every step before `floor` in its series, but those in `spared`.
    pub fn retire_steps(&mut self, floor: StepId, spared: &[StepId]) {
        self.queues.steps.retire(floor, spared).into_iter().for_each(|it| self.clear(it, &ended()));
        let Queues { mailboxes, steps, .. } = &mut *self.queues;
        mailboxes.clear(self.transfers, |step| steps.check(step).is_err());
    }

    /// Fails the receives that nothing can match any more, now that `rank` will send nothing new.
    pub fn end_receives(&mut self, rank: Rank) {
        let Queues { table, answers, steps, .. } = &mut *self.queues;
        let peers = &self.transfers.peers;
        let tables =
            [table].into_iter().chain(steps.tables()).chain(peers.is_down(rank).then_some(answers));
        let receives = Vec::from_iter(tables.flat_map(|table| table.take_receives(Some(rank))));
        let loss = self.transfers.loss(rank);
        receives.into_iter().for_each(|id| self.transfers.fail(id, loss.clone()));
        self.end_wildcards(rank);
        self.transfers.wake_all();
    }

    /// Fails every receive and declines every item, since this rank is closing.
    pub fn close(&mut self) {
        let wildcards = self.queues.wildcards.take_where(|_| Some(closed()));
        wildcards.into_iter().for_each(|(id, error)| self.transfers.fail(id, error));
        let others =
            [std::mem::take(&mut self.queues.table), std::mem::take(&mut self.queues.answers)];
        for table in self.queues.steps.take_tables().chain(others) {
            self.clear(table, &closed());
        }
        self.decline_withheld();
        self.queues.mailboxes.clear(self.transfers, |_| true);
        self.transfers.wake_all();
    }
}

/// MPI's wildcard is a small negative number, which a cast makes a huge rank.
#[cold]
fn point_to_any(key: Key<'_>, error: Error) -> Error {
    match key.channel == Channel::User && (key.peer as i32) < 0 {
        true => error.with_note("to receive from any rank, call recv_any"),
        false => error,
    }
}

/// Fails if a limit of the process is about to refuse the table a small allocation, which aborts.
#[cold]
fn check_heap(waiting: usize) -> Result<()> {
    // Its queue may double too.
    let need = 4 * HEAP_CHECK * INLINE_LIMIT + 2 * waiting * size_of::<(Arrival, Item<'_>)>();
    let Some(limit) = memory_shortage(need) else { return Ok(()) };
    Err(error!(ResourceExhausted, "{waiting} of its tensors are waiting, and {limit}"))
}
