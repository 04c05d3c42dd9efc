//! The receiver's side: matching items with receives, reading, and releasing.

use smallvec::SmallVec;
use tensorlane_base::settings::OFFER_LIMIT;
use tensorlane_base::{Error, Rank, Result, ensure, error};
use tensorlane_tensor::{Allocator, Buffer, BufferMut, Heap};
use tensorlane_verbs::{Read, Segment, Span};

use super::Machine;
use super::drafts::copied_of;
use super::gpu::{Errand, is_on_gpu};
use super::peer::Stage as PeerStage;
use super::request::{Outcome, Owner, RequestId, Source, Stage, Want};
use super::table::Table;
use crate::key::{Channel, Key};
use crate::parcel::{Body, Destination, Header, Item, OfferId, Parcel};
use crate::wire::{CONSUMED_BATCH, Notice};

/// The release of this much memory does not wait for a message to carry it.
const RELEASE_AT_ONCE: usize = 256 << 10;

/// What giving up on a request came to.
pub enum Abandoned {
    /// It had not matched, and consumed nothing.
    Unmatched(Option<Destination>),
    /// It had matched, and what it took is lost.
    Matched,
}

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
        match self.table_of(key.channel).pop_item(key) {
            Some(item) => match self.accept(id, key.peer, item) {
                Ok(()) => self.peers[key.peer].unmatched -= 1,
                Err(item) => self.table_of(key.channel).return_item(key, item),
            },
            None if has_ended => self.peers[key.peer].check()?,
            None => self.table_of(key.channel).push_receive(key, id),
        }
        Ok(())
    }

    /// The bytes of the next tensor under a step's `key`, if it has come with them and no receive
    /// was posted for it.
    #[inline]
    pub fn take_waiting(&mut self, key: Key<'_>) -> Option<Buffer> {
        let Channel::Step(step) = key.channel else { return None };
        let table = self.steps.table_if_any(step)?;
        match table.pop_item(key)? {
            Item::Tensor(_, Body::Here(bytes)) => {
                self.peers[key.peer].unmatched -= 1;
                self.count_consumed(key.peer);
                Some(bytes)
            }
            other => {
                table.return_item(key, other);
                None
            }
        }
    }

    #[inline]
    fn table_of(&mut self, channel: Channel) -> &mut Table {
        match channel {
            Channel::Step(step) => self.steps.table(step),
            Channel::Errand(_) => &mut self.gpu.answers,
            _ => &mut self.table,
        }
    }

    /// Fails only if the sender has broken the protocol.
    #[inline]
    pub(super) fn handle_item(&mut self, key: Key<'_>, mut item: Item<'_>) -> Result<()> {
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
        while let Some(id) = self.table_of(key.channel).pop_receive(key) {
            match self.accept(id, key.peer, item) {
                Ok(()) => return Ok(()),
                Err(refused) => item = refused,
            }
        }
        if let Channel::Publish(_) | Channel::Errand(_) = key.channel {
            self.decline(key.peer, item);
            return Ok(());
        }
        let limit = self.config.offer_limit;
        let room = self.peers[key.peer].unmatched < limit;
        ensure!(room, ResourceExhausted, "{limit} of its tensors are waiting ({OFFER_LIMIT})");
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
        };
        self.peers[key.peer].unmatched += 1;
        self.table_of(key.channel).push_item(key, kept);
        Ok(())
    }

    /// Gives an item to a posted receive. If the receive cannot hold it, the receive fails and the
    /// item comes back, for the next one.
    #[inline]
    fn accept<'a>(&mut self, id: RequestId, from: Rank, item: Item<'a>) -> Result<(), Item<'a>> {
        match item {
            Item::Error(error) => self.fail(id, error),
            Item::Tensor(_, Body::Offered(..)) if self.peers[from].stage == PeerStage::Down => {
                self.fail(id, self.cause(from));
            }
            Item::Tensor(header, body) => {
                if let Err(error) = self.take(id, from, &header, &body) {
                    self.fail(id, error);
                    return Err(Item::Tensor(header, body));
                }
            }
        }
        self.count_consumed(from);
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
                match may_view.then(|| provider.view(from, span)).flatten() {
                    None => return self.read(id, from, header, Source::Offer(offer), span),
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
    fn take_destination(&mut self, id: RequestId) -> Outcome {
        let Want::Into(into) = self.requests.take_want(id) else { unreachable!() };
        Outcome::Filled(into)
    }

    /// Starts the read for a posted receive, or fails and leaves it posted.
    #[inline]
    pub(super) fn read(
        &mut self,
        id: RequestId,
        from: Rank,
        header: &Header,
        source: Source,
        span: Span,
    ) -> Result<()> {
        let Stage::Posted(want) = &mut self.requests.all[id].stage else { unreachable!() };
        let mut callers = None;
        if let Want::Into(into) = want {
            check_fit(&into.header, header)?;
            callers = Some(into.buffer.place());
        }
        // A caller's tensor outside the arena gets a new buffer, which is cheaper than a copy.
        let fresh = match callers {
            Some(place) if self.arena.home(place).is_some() => None,
            _ => Some(self.arena.allocate(span.len)?),
        };
        let place = fresh.as_ref().map_or(callers.flatten(), BufferMut::place);
        let lane = self.peers[from].lane;
        place.map_or(Ok(()), |place| self.register(lane, place.region))?;
        let copied =
            if fresh.is_some() { 0 } else { copied_of(self.requests.all[id].drafted, span) };
        let mut into = match (fresh, self.requests.take_want(id)) {
            (None, Want::Into(into)) => into.buffer,
            (fresh, _) => fresh.unwrap_or_default(),
        };
        let callers = callers.is_some();
        self.requests.all[id].stage = Stage::Reading { header: header.clone(), source, callers };
        self.peers[from].reading += 1;
        if matches!(source, Source::Offer(offer) if self.take_enclosure(from, offer, &mut into)) {
            self.handle_read(id, into, Ok(()));
            return Ok(());
        }
        match source {
            Source::Offer(offer) if is_on_gpu(span) => {
                self.gpu.errands.push_back(Errand { id, from, offer, into });
            }
            _ => {
                let (offset, len) = (span.offset.wrapping_add(copied), span.len - copied);
                let rest = Segment { from: Span { offset, len, ..span }, at: copied };
                self.post_segments(id, from, [rest].into(), into);
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn post_segments(
        &mut self,
        id: RequestId,
        from: Rank,
        segments: SmallVec<[Segment; 1]>,
        into: BufferMut,
    ) {
        self.stirred = true;
        self.totals.reads += segments.len() as u64;
        let read = Read { token: id, into, segments };
        let peer = &mut self.peers[from];
        if let Err(read) = self.lanes[peer.lane].provider.read(from, read) {
            peer.waiting_reads.push_back(read);
        }
    }

    #[inline]
    pub(super) fn handle_read(&mut self, id: RequestId, buffer: BufferMut, result: Result<()>) {
        let request = &mut self.requests.all[id];
        let from = request.peer;
        let Stage::Reading { header, source, callers } =
            std::mem::replace(&mut request.stage, Stage::Offered)
        else {
            unreachable!("only a reading request has a read")
        };
        self.peers[from].reading -= 1;
        let outcome = match result {
            Ok(()) => {
                match source {
                    Source::Offer(offer) => self.release(from, offer, buffer.len()),
                    Source::Lease(offer) => self.end_lease(from, offer),
                }
                if callers {
                    Outcome::Filled(Destination { header, buffer })
                } else {
                    Outcome::Received(Parcel { header, buffer: buffer.freeze() })
                }
            }
            Err(error) => {
                self.drop_peer(from, error.context("a read failed"));
                Outcome::Failed(self.cause(from), callers.then_some(Destination { header, buffer }))
            }
        };
        self.finish(id, outcome);
        // A provider that refuses has reads in flight to this peer, and will bring us here again.
        let peer = &mut self.peers[from];
        while let Some(read) = peer.waiting_reads.pop_front() {
            if let Err(read) = self.lanes[peer.lane].provider.read(from, read) {
                return peer.waiting_reads.push_front(read);
            }
        }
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
            self.peers[from].unmatched -= 1;
            self.decline(from, item);
        }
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

    /// Fails a posted receive that is in no table.
    pub(super) fn fail(&mut self, id: RequestId, error: Error) {
        let outcome = self.requests.take_want(id).fail(error);
        self.finish(id, outcome);
    }

    #[inline]
    pub(super) fn finish(&mut self, id: RequestId, outcome: Outcome) {
        if !self.requests.finish(id, outcome) {
            self.discard(id);
        }
    }

    /// Removes a finished request that nobody wants.
    #[cold]
    pub fn discard(&mut self, id: RequestId) {
        let from = self.requests.all[id].peer;
        match self.requests.take(id) {
            Outcome::Viewed(view, offer) => {
                let len = view.buffer.len();
                drop(view);
                self.release(from, offer, len);
            }
            Outcome::Leased(_, offer, _) => self.end_lease(from, offer),
            _ => {}
        }
    }

    /// Gives up on the request made under `key`. A read goes on into memory that nothing else can
    /// use until it ends, and an offer stays readable.
    pub fn abandon(&mut self, key: Key<'_>, id: RequestId) -> Abandoned {
        let request = &mut self.requests.all[id];
        match request.stage {
            Stage::Posted(_) => {
                self.table_of(key.channel).remove_receive(key, id);
                return match self.requests.all.remove(id).stage {
                    Stage::Posted(Want::Into(into)) => Abandoned::Unmatched(Some(into)),
                    _ => Abandoned::Unmatched(None),
                };
            }
            Stage::Reading { .. } | Stage::Offered => request.owner = Owner::Nobody,
            Stage::Done(_) => self.discard(id),
        }
        Abandoned::Matched
    }
}

#[inline]
fn check_fit(into: &Header, header: &Header) -> Result<()> {
    if into == header {
        return Ok(());
    }
    Err(error!(InvalidArgument, "it is {header}, but the destination is {into}"))
}

#[inline]
pub fn fill(into: &mut Destination, header: &Header, bytes: &[u8]) -> Result<()> {
    check_fit(&into.header, header)?;
    into.buffer.copy_from_slice(bytes);
    Ok(())
}
