//! The receiver's side: matching items with receives, and releasing.

use tensorlane_base::settings::OFFER_LIMIT;
use tensorlane_base::{Error, Rank, Result, ensure, error, list_names};
use tensorlane_os::limits::memory_shortage;
use tensorlane_tensor::{Buffer, BufferMut, Heap, copy_bytes};

use super::Machine;
use super::gpu::is_on_gpu;
use super::peer::Stage as PeerStage;
use super::request::{Arrival, NO_ARRIVAL, Outcome, Owner, RequestId, Source, Stage, Want};
use super::table::Table;
use crate::key::{Channel, Key};
use crate::parcel::{Body, Destination, Header, Item, OfferId, Parcel};
use crate::wire::{CONSUMED_BATCH, INLINE_LIMIT, Notice};

/// The release of this much memory does not wait for a message to carry it.
const RELEASE_AT_ONCE: usize = 256 << 10;
/// The room on the heap is looked at once in this many items that wait from one rank.
const HEAP_CHECK: usize = 1024;
/// The most names that an error looks through, since a program may poll with timeouts.
const MOST_SEARCHED: usize = 4096;

impl Machine {
    /// Posts a receive. Whatever goes wrong is in its outcome.
    #[inline]
    pub fn receive(&mut self, key: Key<'_>, want: Want, owner: Owner) -> RequestId {
        let stage = Stage::Posted(want);
        let id = self.requests.insert(key.peer, owner, stage);
        if let Err(error) = self.post_receive(key, id) {
            self.fail(id, error);
        }
        id
    }

    #[inline]
    fn post_receive(&mut self, key: Key<'_>, id: RequestId) -> Result<()> {
        self.check(key)?;
        self.check_step(key.channel)?;
        self.connect(key.peer);
        // A rank that is closing still answers for what it has offered.
        let has_ended = match (key.channel, &self.peers[key.peer]) {
            (Channel::Errand(_), peer) => peer.stage == PeerStage::Down,
            (_, peer) => peer.ended,
        };
        if self.accept_waiting(key, id) {
            return Ok(());
        }
        if has_ended {
            return Err(self.cause(key.peer));
        }
        self.requests.all[id].posted = self.tick();
        self.table_of(key.channel).push_receive(key, id);
        Ok(())
    }

    /// Offers a new receive the next item under `key`, and says whether there was one.
    #[inline]
    pub(super) fn accept_waiting(&mut self, key: Key<'_>, id: RequestId) -> bool {
        let Some((arrival, item)) = self.table_of(key.channel).pop_item(key) else { return false };
        let counted = usize::from(!matches!(item, Item::GivenBack(_)));
        match self.accept(id, key.peer, arrival, item) {
            Ok(()) => self.peers[key.peer].unmatched -= counted,
            Err(item) => self.table_of(key.channel).return_item(key, arrival, item),
        }
        true
    }

    /// The next number of those that order arrivals and posted receives.
    #[inline]
    pub(super) fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// The bytes of the next tensor under a step's `key`, if it has come with them and no receive
    /// was posted for it.
    #[inline]
    pub fn take_waiting(&mut self, key: Key<'_>) -> Option<Buffer> {
        let Channel::Step(step) = key.channel else { return None };
        let table = self.steps.table_if_any(step)?;
        match table.pop_item(key)? {
            (_, Item::Tensor(_, Body::Here(bytes))) => {
                self.peers[key.peer].unmatched -= 1;
                self.count_consumed(key.peer);
                Some(bytes)
            }
            (arrival, other) => {
                table.return_item(key, arrival, other);
                None
            }
        }
    }

    #[inline]
    pub(super) fn table_of(&mut self, channel: Channel) -> &mut Table {
        match channel {
            Channel::Step(step) => self.steps.table(step),
            Channel::Errand(_) => &mut self.gpu.answers,
            _ => &mut self.table,
        }
    }

    /// Fails only if the sender has broken the protocol.
    #[inline]
    pub(super) fn handle_item(&mut self, key: Key<'_>, item: Item<'_>) -> Result<()> {
        if self.closing || self.check_step(key.channel).is_err() {
            self.decline(key.peer, item);
            return Ok(());
        }
        if let (Item::Tensor(_, body), true) = (&item, key.peer != self.config.rank) {
            self.totals.bytes_received = self.totals.bytes_received.wrapping_add(body.len() as u64);
        }
        if let (Channel::Errand(_), Item::Tensor(_, Body::Offered(_, span))) = (key.channel, &item)
        {
            ensure!(!is_on_gpu(*span), Internal, "it answered a request with GPU memory");
        }
        // A receive on any other channel is given up only along with its step or its lookup.
        let arrival = match key.channel {
            Channel::User | Channel::Control => self.tick(),
            _ => NO_ARRIVAL,
        };
        let Err(item) = self.offer_to_receives(key, arrival, item) else { return Ok(()) };
        if let Channel::Publish(_) | Channel::Errand(_) = key.channel {
            self.decline(key.peer, item);
            return Ok(());
        }
        let limit = self.config.offer_limit;
        let room = self.peers[key.peer].unmatched < limit;
        ensure!(room, ResourceExhausted, "{limit} of its tensors are waiting ({OFFER_LIMIT})");
        if self.peers[key.peer].unmatched % HEAP_CHECK == HEAP_CHECK - 1 {
            self.check_heap(key.peer)?;
        }
        let kept = match item {
            Item::Tensor(header, Body::Inline(bytes)) => {
                Item::Tensor(header, Body::Here(BufferMut::copy_of(&Heap, bytes)?.freeze()))
            }
            Item::Tensor(header, Body::Here(buffer)) => Item::Tensor(header, Body::Here(buffer)),
            Item::Tensor(header, Body::Offered(id, span)) => {
                self.keep_enclosure(key.peer, id);
                Item::Tensor(header, Body::Offered(id, span))
            }
            Item::Error(error) => Item::Error(error),
            Item::GivenBack(id) => Item::GivenBack(id),
        };
        self.peers[key.peer].unmatched += 1;
        self.table_of(key.channel).push_item(key, arrival, kept);
        Ok(())
    }

    /// Fails if a limit of the process is about to refuse the table a small allocation, which aborts.
    #[cold]
    fn check_heap(&self, from: Rank) -> Result<()> {
        let waiting = self.peers[from].unmatched;
        // Its queue may double too.
        let need = 4 * HEAP_CHECK * INLINE_LIMIT + 2 * waiting * size_of::<(Arrival, Item<'_>)>();
        let Some(limit) = memory_shortage(need) else { return Ok(()) };
        let error = error!(ResourceExhausted, "{waiting} of its tensors are waiting, and {limit}");
        Err(self.own_if_limit(error))
    }

    /// Gives an item to the first posted receive that can hold it. If none can, it comes back.
    #[inline(always)]
    pub(super) fn offer_to_receives<'a>(
        &mut self,
        key: Key<'_>,
        arrival: Arrival,
        mut item: Item<'a>,
    ) -> Result<(), Item<'a>> {
        while let Some(id) = self.pop_receive(key) {
            match self.accept(id, key.peer, arrival, item) {
                Ok(()) => return Ok(()),
                Err(refused) => item = refused,
            }
        }
        Err(item)
    }

    #[inline(always)]
    fn pop_receive(&mut self, key: Key<'_>) -> Option<RequestId> {
        let may_be_wildcard = !self.wildcards.is_empty() && key.channel == Channel::User;
        let wildcard = if may_be_wildcard { self.pop_wildcard(key) } else { None };
        wildcard.or_else(|| self.table_of(key.channel).pop_receive(key))
    }

    /// Gives an item to a posted receive. If the receive cannot hold it, the receive fails and the
    /// item comes back, for the next one.
    #[inline]
    fn accept<'a>(
        &mut self,
        id: RequestId,
        from: Rank,
        arrival: Arrival,
        item: Item<'a>,
    ) -> Result<(), Item<'a>> {
        let request = &mut self.requests.all[id];
        request.peer = from;
        if let Owner::Caller = request.owner {
            request.arrival = arrival;
        }
        let taken = match &item {
            Item::GivenBack(given_up) => self.inherit(id, *given_up),
            Item::Error(error) => {
                self.fail(id, error.clone());
                Ok(())
            }
            Item::Tensor(_, Body::Offered(..)) if self.peers[from].stage == PeerStage::Down => {
                self.fail(id, self.cause(from));
                Ok(())
            }
            Item::Tensor(header, body) => self.take(id, from, header, body),
        };
        if let Err(error) = taken {
            self.requests.all[id].arrival = NO_ARRIVAL;
            self.fail(id, error);
            return Err(item);
        }
        if !matches!(item, Item::GivenBack(_)) {
            self.count_consumed(from);
        }
        Ok(())
    }

    /// Moves a posted receive on, or fails and leaves it posted.
    #[inline]
    fn take(&mut self, id: RequestId, from: Rank, header: &Header, body: &Body<'_>) -> Result<()> {
        let Stage::Posted(want) = &mut self.requests.all[id].stage else { unreachable!() };
        let parcel = |buffer| Parcel { header: header.clone(), buffer };
        if let Want::Anywhere(expected) = want {
            expected.as_ref().map_or(Ok(()), |it| check_fit(it, header))?;
            let is_leased = matches!(body, &Body::Offered(_, span) if is_on_gpu(span));
            *want = if is_leased { Want::Lease } else { Want::View };
        }
        let outcome = match (want, body) {
            (Want::Lease, &Body::Offered(offer, span)) => {
                self.peers[from].leases.insert(offer, 1);
                Outcome::Leased(header.clone(), offer, span)
            }
            (want, &Body::Offered(offer, span)) => {
                let provider = &mut self.lanes[self.peers[from].lane].provider;
                let may_view = matches!(want, Want::View) && !is_on_gpu(span);
                // SAFETY: the offer is released only when the view drops.
                #[allow(unsafe_code)]
                let view = may_view.then(|| unsafe { provider.view(from, span) });
                match view.flatten() {
                    None => {
                        let source = Source::Offer { offer, span, is_leased: false };
                        return self.read(id, from, header, source, span);
                    }
                    Some(view) => {
                        let view = parcel(view?);
                        self.notify(from, Notice::Viewed(offer));
                        Outcome::Viewed(view, offer)
                    }
                }
            }
            (Want::Into(into), Body::Inline(bytes)) => {
                fill(into, header, bytes)?;
                self.take_destination(id)
            }
            (Want::Into(into), Body::Here(buffer)) => {
                fill(into, header, buffer)?;
                self.take_destination(id)
            }
            (_, Body::Inline(bytes)) => {
                Outcome::Received(parcel(BufferMut::copy_of(&self.arena, bytes)?.freeze()))
            }
            (_, Body::Here(buffer)) => Outcome::Received(parcel(buffer.clone())),
        };
        self.finish(id, outcome);
        Ok(())
    }

    #[inline]
    pub(super) fn take_destination(&mut self, id: RequestId) -> Outcome {
        let Want::Into(into) = self.requests.take_want(id) else { unreachable!() };
        Outcome::Filled(into)
    }

    /// Tells `owner` that we have finished with the `len` bytes of an offer.
    #[inline]
    pub fn release(&mut self, owner: Rank, offer: OfferId, len: usize) {
        self.notify(owner, Notice::Released(offer));
        if len >= RELEASE_AT_ONCE {
            self.send_notices(owner);
        }
    }

    fn decline(&mut self, from: Rank, item: Item<'_>) {
        if let Item::Tensor(_, Body::Offered(offer, _)) = item {
            self.enclosures.remove(from, offer);
            self.notify(from, Notice::Declined(offer));
        }
        self.count_consumed(from);
    }

    /// Fails a table's receives and declines its items.
    pub(super) fn clear(&mut self, mut table: Table, error: &Error) {
        table.take_receives(None).into_iter().for_each(|id| self.fail(id, error.clone()));
        for (from, item) in table.into_items() {
            if let Item::GivenBack(id) = item {
                self.decline_given_back(id);
            } else {
                self.peers[from].unmatched -= 1;
                self.decline(from, item);
            }
        }
    }

    /// Says what of the user's `key.peer` has sent under other names, and no receive has taken.
    pub fn list_unreceived(&self, key: Key<'_>) -> Option<String> {
        let is_listed = |other: &Key<'_>| {
            let is_sender = key.peer == other.peer || key.peer == Key::ANY_PEER;
            is_sender && other.channel == Channel::User && other.name != key.name
        };
        let keys = self.table.item_keys().take(MOST_SEARCHED).filter(is_listed);
        let names = Vec::from_iter(keys.map(|it| it.name));
        (!names.is_empty()).then(|| list_names(names.into_iter()))
    }

    #[inline(always)]
    pub(super) fn count_consumed(&mut self, from: Rank) {
        let peer = &mut self.peers[from];
        if from == self.config.rank {
            peer.unconsumed -= 1;
            return;
        }
        peer.consumed = (peer.consumed + 1) % CONSUMED_BATCH;
        if peer.consumed == 0 {
            self.notify(from, Notice::Consumed);
        }
    }
}

#[inline]
pub fn check_fit(into: &Header, header: &Header) -> Result<()> {
    if into == header {
        return Ok(());
    }
    Err(error!(InvalidArgument, "it is {header}, but the destination is {into}"))
}

#[inline]
pub fn fill(into: &mut Destination, header: &Header, bytes: &[u8]) -> Result<()> {
    check_fit(&into.header, header)?;
    copy_bytes(&mut into.buffer, bytes);
    Ok(())
}
