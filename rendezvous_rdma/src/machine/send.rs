//! The sender's side: offers going out, the backlog behind a full wire, and notices both ways.

use compact_str::CompactString;
use tensorlane_base::settings::OFFER_LIMIT;
use tensorlane_base::{Rank, Result, bail, ensure, error};
use tensorlane_tensor::{Buffer, DType, Place, Shape, Tensor, raw};
use tensorlane_transport::Span;

use super::connect::Protocol;
use super::peer::{Offered, Queued, Stage, left};
use super::request::{self, Outcome, Owner, RequestId};
use super::{Goal, Machine};
use crate::key::{Channel, Key};
use crate::parcel::{Body, Item, OfferId, Parcel};
use crate::wire::{self, CONSUMED_BATCH, INLINE_LIMIT, MAX_NOTICES, Notice, Outgoing};

/// A caller who may wait does so while this many messages are behind a full wire.
const BACKLOG: usize = 64;

/// The name under which to report a tensor that is never received.
#[inline]
pub fn reported(key: Key<'_>) -> Option<CompactString> {
    (key.channel == Channel::User).then(|| key.name.into())
}

impl Machine {
    /// Whether `buffer` is plainly fit to [`send`](Self::send) to `rank`. Others may be too.
    #[inline(always)]
    pub fn is_fit_for(&self, rank: Rank, buffer: &Buffer) -> bool {
        let is_exposed = |place: Place| self.peers[rank].exposed.contains(&place.region);
        rank != self.config.rank
            && (buffer.len() <= INLINE_LIMIT || buffer.place().is_some_and(is_exposed))
    }

    /// Offers `tensor`, which must be ours to keep and, if too large to ride inline, in the arena.
    /// If `track` is set and the tensor's memory is still needed, gives a request that ends when it
    /// no longer is.
    #[inline]
    pub fn send(
        &mut self,
        key: Key<'_>,
        tensor: &Tensor,
        track: bool,
    ) -> Result<Option<RequestId>> {
        self.check(key)?;
        self.check_step(key.channel)?;
        self.reserve(key.peer)?;
        let dtype = tensor.dtype();
        let shape = raw::shape(tensor);
        let buffer = raw::buffer(tensor);
        if key.peer == self.config.rank {
            let Parcel { header, buffer } = tensor.clone().into();
            self.handle_item(key, Item::Tensor(header, Body::Here(buffer)))?;
        } else if buffer.len() <= INLINE_LIMIT {
            self.totals.bytes_sent += buffer.len() as u64;
            self.post(key.peer, Outgoing::Inline(&key, dtype, shape, buffer));
        } else {
            return self.offer_reserved(key, dtype, shape, buffer, track);
        }
        Ok(None)
    }

    /// The rest of a send that is too large to ride inline, after [`reserve`](Self::reserve).
    #[inline]
    pub(super) fn offer_reserved(
        &mut self,
        key: Key<'_>,
        dtype: DType,
        shape: &Shape,
        buffer: &Buffer,
        track: bool,
    ) -> Result<Option<RequestId>> {
        let request = track.then(|| self.requests.all.vacant_key());
        let offered = self.offer(key, dtype, shape, buffer, request);
        offered.inspect_err(|_| self.peers[key.peer].unconsumed -= 1)?;
        if track {
            self.requests.insert(key.peer, Owner::Caller, request::Stage::Offered);
        }
        Ok(request)
    }

    /// Sends another rank a vector of at most `INLINE_LIMIT` bytes.
    #[inline]
    pub fn send_inline(&mut self, key: Key<'_>, bytes: &[u8]) -> Result<()> {
        self.check(key)?;
        self.check_step(key.channel)?;
        self.reserve(key.peer)?;
        self.totals.bytes_sent += bytes.len() as u64;
        self.post(key.peer, Outgoing::Inline(&key, DType::U8, &Shape::new(&[bytes.len()])?, bytes));
        Ok(())
    }

    /// Counts one more item against the receiver's table, so that it never has to refuse one.
    #[inline]
    pub(super) fn reserve(&mut self, rank: Rank) -> Result<()> {
        self.connect(rank);
        let limit = self.config.offer_limit;
        let peer = &mut self.peers[rank];
        peer.check()?;
        ensure!(
            peer.unconsumed.max(peer.offers.len()) < limit,
            ResourceExhausted,
            "rank {rank} has yet to receive about {limit} tensors from this rank, which is the \
             limit; let it catch up, or raise {OFFER_LIMIT}"
        );
        peer.unconsumed += 1;
        Ok(())
    }

    #[inline]
    pub(super) fn offer(
        &mut self,
        key: Key<'_>,
        dtype: DType,
        shape: &Shape,
        buffer: &Buffer,
        request: Option<RequestId>,
    ) -> Result<OfferId> {
        let Some(place) = buffer.place() else { bail!(Internal, "an offer is not in the arena") };
        if !self.peers[key.peer].exposed.contains(&place.region) {
            self.expose(key.peer, place.region)?;
        }
        let peer = &mut self.peers[key.peer];
        if self.lanes[peer.lane].protocol == Protocol::Shm {
            buffer.note_shared();
        }
        let owed = !matches!(key.channel, Channel::Publish(_));
        peer.owed += usize::from(owed);
        let offer = Offered {
            buffer: buffer.clone(),
            gpu: None,
            set: None,
            owed,
            name: reported(key),
            request,
        };
        let id = peer.offers.insert(offer) as OfferId;
        let span = Span { region: place.region, offset: place.offset, len: buffer.len() };
        self.totals.bytes_sent += span.len as u64;
        // The holder of a lease may never read it.
        let enclosure = if owed { &buffer[..] } else { &[] };
        self.post_enclosing(key.peer, Outgoing::Remote(&key, dtype, shape, id, span), enclosure);
        Ok(id)
    }

    /// Once the lane is known, memory that it cannot register costs this call and not the
    /// connection.
    #[cold]
    pub(super) fn expose(&mut self, rank: Rank, region: u64) -> Result<()> {
        if let Stage::Ready | Stage::Trying { ours: true, .. } = self.peers[rank].stage {
            self.register(self.peers[rank].lane, region)?;
        }
        self.peers[rank].exposed.insert(region);
        self.peers[rank].backlog.push_back(Queued::Expose(region));
        Ok(())
    }

    /// Sends a message and the notices due to `rank`, now or when there is room. Nothing is refused
    /// here: what comes this way is bounded by the offer limit.
    #[inline(always)]
    pub(super) fn post(&mut self, rank: Rank, message: Outgoing<'_>) {
        self.post_enclosing(rank, message, &[]);
    }

    /// As `post`. Only a message that goes at once can take its enclosure along.
    #[inline(always)]
    fn post_enclosing(&mut self, rank: Rank, message: Outgoing<'_>, enclosure: &[u8]) {
        let peer = &mut self.peers[rank];
        let bytes = wire::encode(&mut self.outbound, &mut peer.names, &peer.notices, message);
        peer.notices.clear();
        let clear = peer.stage == Stage::Ready && peer.backlog.is_empty();
        if !(clear && self.lanes[peer.lane].provider.send_with_payload(rank, bytes, enclosure)) {
            let len = bytes.len();
            self.queue(
                rank,
                len,
                if let Outgoing::Inline(key, ..) = message { Some(key) } else { None },
            );
        }
    }

    /// Puts the `len` bytes that were just encoded in the backlog.
    #[cold]
    fn queue(&mut self, rank: Rank, len: usize, inline: Option<&Key<'_>>) {
        if self.peers[rank].stage != Stage::Down {
            let message =
                Queued::Message(self.outbound[..len].into(), inline.copied().and_then(reported));
            self.peers[rank].backlog.push_back(message);
            self.list(rank);
            self.send_backlog(rank);
        }
    }

    /// Queues a notice, to go with the next message or at the next idle moment.
    #[inline]
    pub(super) fn notify(&mut self, rank: Rank, notice: Notice) {
        let peer = &mut self.peers[rank];
        if peer.stage != Stage::Down {
            peer.notices.push(notice);
            if peer.notices.len() == MAX_NOTICES {
                self.send_notices(rank);
            }
            self.list(rank);
        }
    }

    /// Sends the notices due to `rank` without waiting for a message to carry them.
    pub(super) fn send_notices(&mut self, rank: Rank) -> bool {
        let any = !self.peers[rank].notices.is_empty();
        if any {
            self.post(rank, Outgoing::Notices);
        }
        any
    }

    #[inline]
    pub(super) fn list(&mut self, rank: Rank) {
        self.stirred = true;
        if !std::mem::replace(&mut self.peers[rank].listed, true) {
            self.unflushed.push(rank);
        }
    }

    /// Sends all the notices and backlog that will go, and says whether any did.
    pub fn flush(&mut self) -> bool {
        let mut progress = false;
        for index in (0..self.unflushed.len()).rev() {
            let rank = self.unflushed[index];
            progress |= self.send_backlog(rank) | self.send_notices(rank);
            let peer = &mut self.peers[rank];
            if peer.backlog.is_empty() && peer.notices.is_empty() {
                peer.listed = false;
                self.unflushed.swap_remove(index);
            }
        }
        progress
    }

    fn send_backlog(&mut self, rank: Rank) -> bool {
        let lane = self.peers[rank].lane;
        let mut progress = false;
        while self.peers[rank].stage == Stage::Ready {
            let sent = match self.peers[rank].backlog.front() {
                None => break,
                Some(Queued::Message(bytes, _)) => Ok(self.lanes[lane].provider.send(rank, bytes)),
                Some(&Queued::Expose(region)) => self
                    .register(lane, region)
                    .and_then(|()| self.lanes[lane].provider.expose(rank, region)),
            };
            match sent {
                Ok(true) => drop(self.peers[rank].backlog.pop_front()),
                Ok(false) => break,
                Err(error) => self.drop_peer(rank, self.own_if_limit(error)),
            }
            progress = true;
        }
        progress
    }

    #[inline]
    pub fn has_room(&self, rank: Rank) -> bool {
        let peer = &self.peers[rank];
        peer.backlog.len() < BACKLOG || peer.cause.is_some() || self.closing
    }

    #[inline]
    pub fn is_far_ahead(&self, rank: Rank) -> bool {
        let peer = &self.peers[rank];
        peer.unconsumed >= self.send_window && peer.cause.is_none() && !self.closing
    }

    /// The live ranks that hold some of this rank's memory by way of the user's sends, each with
    /// the name of one.
    pub(super) fn holders(&self) -> impl Iterator<Item = (Rank, &str)> {
        self.peers.ranks().filter(|&rank| self.peers[rank].stage != Stage::Down).filter_map(
            |rank| {
                let on_host = self.peers[rank].offers.iter().filter(|(_, it)| it.gpu.is_none());
                on_host.filter_map(|(_, it)| it.name.as_deref()).map(|name| (rank, name)).next()
            },
        )
    }

    /// What to wait for until a receiver frees some memory, if any can.
    pub fn next_release(&self) -> Option<Goal> {
        let may_come = !self.closing && self.holders().next().is_some();
        may_come.then_some(Goal::Release(self.releases))
    }

    #[inline]
    pub(super) fn handle_notice(&mut self, rank: Rank, notice: Notice) -> Result<()> {
        let peer = &mut self.peers[rank];
        let (Notice::Released(id) | Notice::Declined(id) | Notice::Viewed(id)) = notice else {
            peer.unconsumed = peer.unconsumed.saturating_sub(CONSUMED_BATCH);
            return Ok(());
        };
        let unknown = || error!(Internal, "it answered an offer that was never made");
        let offer = peer.offers.get_mut(id as usize).ok_or_else(unknown)?;
        peer.owed -= usize::from(std::mem::take(&mut offer.owed));
        if let Notice::Viewed(_) = notice {
            return Ok(());
        }
        let Offered { name, request, .. } = peer.offers.remove(id as usize);
        self.releases += u64::from(name.is_some());
        let outcome = if let Notice::Declined(_) = notice {
            // A user's tensor is declined only by a rank that is closing.
            let cause = self.first_cause(left(rank));
            name.inspect(|name| self.undelivered.add(name, rank, &cause));
            Outcome::Failed(cause, None)
        } else {
            Outcome::Released
        };
        if let Some(request) = request {
            self.finish(request, outcome);
        }
        Ok(())
    }
}
