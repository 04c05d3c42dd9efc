//! Giving up a request, and giving back what a receive had matched.
//!
//! A receive that is given up consumes nothing. If it had matched, the request itself goes into the
//! table in its tensor's old place, with its read still under way or its bytes landed. The next
//! receive inherits it, so a caller who polls with short timeouts never starts a read again.

use tensorlane_base::{Error, Rank, Result};
use tensorlane_tensor::{Allocator, BufferMut, OrHeap, copy_bytes};
use tensorlane_transport::Span;

use super::Machine;
use super::gpu::is_on_gpu;
use super::peer::Stage as PeerStage;
use super::receive::fill;
use super::request::{Arrival, NO_ARRIVAL, Outcome, Owner, RequestId, Source, Stage, Want};
use crate::key::Key;
use crate::parcel::{Destination, Header, Item, OfferId, Parcel};
use crate::wire::Notice;

/// Says where a received tensor stood in its sender's order, so that it can be put back there.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    /// The rank that sent it.
    pub source: Rank,
    arrival: Arrival,
}

impl Machine {
    /// Removes a finished request that was made under `key`.
    #[inline]
    pub fn collect(&mut self, key: Key<'_>, id: RequestId) -> (Outcome, Receipt) {
        let request = &self.requests.all[id];
        let receipt = Receipt { source: request.peer, arrival: request.arrival };
        if let Some(claim) = request.claim {
            self.return_to_table(key, claim);
        }
        (self.requests.take(id), receipt)
    }

    /// The receipt for a tensor that has just been taken directly from `source`.
    #[inline]
    pub fn direct_receipt(&self, source: Rank) -> Receipt {
        Receipt { source, arrival: self.clock }
    }

    /// Gives up the request made under `key`, and gives its destination unless that holds the
    /// tensor or a read may still land there. An offer stays readable.
    pub fn abandon(&mut self, key: Key<'_>, id: RequestId) -> Option<Destination> {
        let request = &mut self.requests.all[id];
        let is_returnable = request.arrival != NO_ARRIVAL;
        if let Some(claim) = request.claim.take() {
            let stage = self.requests.all.remove(id).stage;
            self.return_to_table(key, claim);
            return destination_in(stage);
        }
        let mut destination = None;
        match &mut request.stage {
            Stage::Posted(_) => {
                match key.peer {
                    Key::ANY_PEER => self.wildcards.remove(key.name, id),
                    _ => self.table_of(key.channel).remove_receive(key, id),
                }
                return destination_in(self.requests.all.remove(id).stage);
            }
            // The failure takes the tensor's place, or the next receive would skip one in silence.
            Stage::Done(Outcome::Failed(_, into)) => destination = into.take(),
            _ => {}
        }
        match is_returnable {
            true => self.return_to_table(key, id),
            false => self.disown(id),
        }
        destination
    }

    /// Undoes [`collect`](Self::collect), for a caller who could not use the outcome.
    pub fn give_back(&mut self, key: Key<'_>, receipt: Receipt, outcome: Outcome) {
        if receipt.arrival == NO_ARRIVAL {
            return self.dispose(receipt.source, outcome);
        }
        let id = self.requests.insert(receipt.source, Owner::Table, Stage::Done(outcome));
        self.requests.all[id].arrival = receipt.arrival;
        self.return_to_table(key, id);
    }

    /// Whether a read may still land in the destination that the caller brought.
    pub fn is_landing(&self, id: RequestId) -> bool {
        matches!(self.requests.all[id].stage, Stage::Reading { callers: true, .. })
    }

    /// Whether a request has ended with its tensor in the destination that the caller brought.
    pub fn is_filled(&self, id: RequestId) -> bool {
        matches!(self.requests.all[id].stage, Stage::Done(Outcome::Filled(_)))
    }

    /// Has the rest of a read land in `spare`, and gives the caller's destination. If the transport
    /// cannot do that, `spare` comes back.
    pub fn redirect(
        &mut self,
        id: RequestId,
        mut spare: Destination,
    ) -> Result<Destination, Destination> {
        let from = self.requests.all[id].peer;
        let lane = self.peers[from].lane;
        // A read that has yet to be posted needs registered memory.
        let place = spare.buffer.place();
        let is_registered = place.is_some_and(|at| self.register(lane, at.region).is_ok());
        let waiting = self.peers[from]
            .waiting_reads
            .iter_mut()
            .filter(|_| is_registered)
            .find(|read| read.token == id);
        let provider = &mut self.lanes[lane].provider;
        let landing = waiting.map(|read| &mut read.into).or_else(|| provider.destination(from, id));
        let Some(landing) = landing.filter(|it| it.len() == spare.buffer.len()) else {
            return Err(spare);
        };
        copy_bytes(&mut spare.buffer, landing);
        std::mem::swap(&mut spare.buffer, landing);
        if let Stage::Reading { callers, .. } = &mut self.requests.all[id].stage {
            *callers = false;
        }
        Ok(spare)
    }

    /// A destination like that of a request that [`is_landing`](Self::is_landing).
    pub fn spare_destination(&self, id: RequestId) -> Option<Destination> {
        let Stage::Reading { header, .. } = &self.requests.all[id].stage else { return None };
        let len = header.shape.bytes(header.dtype).ok()?;
        let buffer = OrHeap(&self.arena).allocate(len).ok()?;
        Some(Destination { header: header.clone(), buffer })
    }

    #[cold]
    fn return_to_table(&mut self, key: Key<'_>, id: RequestId) {
        if self.closing {
            return self.decline_given_back(id);
        }
        let request = &mut self.requests.all[id];
        request.owner = Owner::Table;
        let key = Key { peer: request.peer, ..key };
        let arrival = request.arrival;
        if self.offer_to_receives(key, arrival, Item::GivenBack(id)).is_err() {
            self.table.insert_item(key, arrival, Item::GivenBack(id));
        }
    }

    fn disown(&mut self, id: RequestId) {
        self.requests.all[id].owner = Owner::Nobody;
        if self.requests.is_done(id) {
            self.discard(id);
        }
    }

    /// Lets go of a tensor that no receive will take, and tells its sender so if it is still waiting.
    pub(super) fn decline_given_back(&mut self, id: RequestId) {
        let request = &self.requests.all[id];
        let from = request.peer;
        match request.stage {
            Stage::Done(Outcome::Leased(_, offer, _))
                if self.peers[from].leases.get(&offer) == Some(&1) =>
            {
                self.requests.all.remove(id);
                self.peers[from].leases.remove(&offer);
                self.notify(from, Notice::Declined(offer));
            }
            _ => self.disown(id),
        }
    }

    /// Ends a read that this rank could not make, as for want of memory. The connection is as good
    /// as before, and the tensor is still on offer.
    pub(super) fn leave_unread(
        &mut self,
        id: RequestId,
        source: Source,
        error: Error,
        into: Destination,
        callers: bool,
    ) {
        let from = self.requests.all[id].peer;
        let arrival = self.requests.all[id].arrival;
        let header = into.header.clone();
        let failed = Outcome::Failed(error, callers.then_some(into));
        let (offer, span) = match source {
            Source::Offer { offer, span, is_leased } if arrival != NO_ARRIVAL => {
                if !is_leased {
                    self.peers[from].leases.insert(offer, 1);
                }
                (offer, span)
            }
            _ => {
                self.end_read_of(id, source);
                return self.finish(id, failed);
            }
        };
        let unread = Outcome::Leased(header, offer, span);
        match self.requests.all[id].owner {
            Owner::Caller => {
                let claim = self.requests.insert(from, Owner::Table, Stage::Done(unread));
                self.requests.all[claim].arrival = arrival;
                self.requests.all[id].claim = Some(claim);
                self.finish(id, failed);
            }
            Owner::Nobody => {
                self.requests.all[id].stage = Stage::Done(unread);
                self.decline_given_back(id);
            }
            _ => self.finish(id, unread),
        }
    }

    /// Moves the posted receive `heir` on with what `given_up` had matched, or fails and leaves both
    /// as they were.
    #[cold]
    pub(super) fn inherit(&mut self, heir: RequestId, given_up: RequestId) -> Result<()> {
        let from = self.requests.all[given_up].peer;
        let both = self.requests.all.get2_mut(heir, given_up);
        let (receive, earlier) = both.expect("a request in the table is kept until it is taken");
        let Stage::Posted(want) = &mut receive.stage else { unreachable!() };
        // What it has copied from drafts was of a later tensor.
        receive.drafted = None;
        let outcome = match &mut earlier.stage {
            Stage::Reading { header, .. } => {
                want.check_fit(header)?;
                earlier.owner = Owner::Heir(heir);
                receive.claim = Some(given_up);
                return Ok(());
            }
            Stage::Done(outcome) => outcome,
            _ => unreachable!("only a receive that has matched is given back"),
        };
        if let Outcome::Filled(Destination { header, buffer }) = outcome {
            let buffer = std::mem::take(buffer).freeze();
            *outcome = Outcome::Received(Parcel { header: header.clone(), buffer });
        }
        let copied = match (want, &*outcome) {
            (want, &Outcome::Leased(ref header, offer, span)) => {
                want.check_fit(header)?;
                let stays_there = matches!(want, Want::Anywhere(_)) && is_on_gpu(span);
                if !stays_there || self.peers[from].stage == PeerStage::Down {
                    let header = header.clone();
                    self.read_unread(heir, from, &header, offer, span)?;
                    self.requests.all.remove(given_up);
                    return Ok(());
                }
                None
            }
            (_, Outcome::Failed(error, _)) => {
                let error = error.clone();
                Some(self.requests.take_want(heir).fail(error))
            }
            (Want::Into(into), Outcome::Received(parcel) | Outcome::Viewed(parcel, _)) => {
                fill(into, &parcel.header, &parcel.buffer)?;
                Some(self.take_destination(heir))
            }
            (Want::Copy, Outcome::Viewed(view, _)) => {
                let buffer = BufferMut::copy_of(&self.arena, &view.buffer)?.freeze();
                Some(Outcome::Received(Parcel { header: view.header.clone(), buffer }))
            }
            (want, Outcome::Received(parcel) | Outcome::Viewed(parcel, _)) => {
                want.check_fit(&parcel.header)?;
                None
            }
            (_, Outcome::Filled(_) | Outcome::Released) => unreachable!(),
        };
        let outcome = match copied {
            Some(outcome) => {
                self.discard(given_up);
                outcome
            }
            None => self.requests.take(given_up),
        };
        self.finish(heir, outcome);
        Ok(())
    }

    fn read_unread(
        &mut self,
        id: RequestId,
        from: Rank,
        header: &Header,
        offer: OfferId,
        span: Span,
    ) -> Result<()> {
        if self.peers[from].stage == PeerStage::Down {
            self.fail(id, self.cause(from));
            return Ok(());
        }
        self.read(id, from, header, Source::Offer { offer, span, is_leased: true }, span)
    }

    /// The read that `heir` has been waiting for has ended.
    pub(super) fn pass_to_heir(&mut self, heir: RequestId, given_up: RequestId) {
        self.requests.all[given_up].owner = Owner::Table;
        self.requests.all[heir].claim = None;
        if let Err(error) = self.inherit(heir, given_up) {
            self.requests.all[heir].claim = Some(given_up);
            self.fail(heir, error);
        }
    }
}

fn destination_in(stage: Stage) -> Option<Destination> {
    match stage {
        Stage::Posted(Want::Into(into)) => Some(into),
        Stage::Done(Outcome::Failed(_, into)) => into,
        _ => None,
    }
}
