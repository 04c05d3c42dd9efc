//! Publishing tensors, and reading those that other ranks have published.

use std::sync::Arc;

use tensorlane_base::{Context, Rank, Result, Wait};
use tensorlane_tensor::{DType, Element, Tensor, TensorMut, raw};
use tensorlane_transport::Span;

use super::Endpoint;
use super::conclude::conclude;
use super::transfer::{failure, put_together, take_apart};
use crate::key::{Channel, Key, OwnedKey};
use crate::machine::request::{Outcome, Want};
use crate::machine::{DIRECT_LIMIT, Publication, Set, fill};
use crate::parcel::{Header, OfferId, Parcel};
use crate::wire::Wanted;

/// A hold on one published tensor, whose owner keeps it unchanged until this drops.
pub struct Lease {
    pub(super) endpoint: Endpoint,
    pub(super) key: OwnedKey,
    pub(super) header: Header,
    pub(super) source: Source,
}

pub(super) enum Source {
    Remote(Arc<Hold>, Span),
    Local(Parcel),
}

/// An offer that is kept, for the leases on all that it holds.
pub(super) struct Hold {
    endpoint: Endpoint,
    pub offer: (Rank, OfferId),
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Ok(mut state) = self.endpoint.lock() {
            state.machine.end_lease(self.offer.0, self.offer.1);
        }
    }
}

impl Endpoint {
    /// Lets every rank read `tensor` under `name`, in place of whatever had that name.
    pub fn publish(&self, name: &str, tensor: &Tensor) -> Result<()> {
        self.check_origin()?;
        let registered = self.0.arena.home(raw::buffer(tensor).place()).is_some();
        let tensor = if registered { tensor.clone() } else { self.copy(tensor, self)? };
        self.replace(name, Publication { parcel: tensor.into(), set: None })
    }

    pub(super) fn replace(&self, name: &str, new: Publication) -> Result<()> {
        let old = self.lock()?.machine.publish(name, Some(new));
        old.map(drop).context(|| format!("publishing '{name:.80}'"))
    }

    /// Ends the publishing of `name`, and says whether it was published. Leases on it go on.
    pub fn withdraw(&self, name: &str) -> Result<bool> {
        Ok(self.lock()?.machine.publish(name, None)?.is_some())
    }

    /// Takes a lease on what `owner` publishes as `name`.
    pub fn lease(&self, owner: Rank, name: &str, wait: Wait<'_>) -> Result<Lease> {
        self.find(owner, name, Wanted::Tensor, wait).map(|found| found.0)
    }

    /// With the set, if it is one of this rank's own.
    pub(super) fn find(
        &self,
        owner: Rank,
        name: &str,
        wanted: Wanted,
        wait: Wait<'_>,
    ) -> Result<(Lease, Option<Arc<Set>>)> {
        let key = Key { peer: owner, channel: Channel::Publish(0), name };
        let find = || loop {
            let mut state = self.lock()?;
            if let Some(Publication { parcel, set }) = (owner == self.rank())
                .then(|| state.machine.published(name, wanted))
                .transpose()?
                .flatten()
            {
                return Ok((parcel.header.clone(), Source::Local(parcel), set));
            }
            let (key, id) = state.machine.look_up(owner, name, wanted);
            match conclude(state, key, id, wait) {
                Outcome::Leased(header, offer, span) => {
                    let hold = Arc::new(Hold { endpoint: self.clone(), offer: (owner, offer) });
                    return Ok((header, Source::Remote(hold, span), None));
                }
                Outcome::Received(_) if owner == self.rank() => {}
                Outcome::Failed(error, _) => {
                    if wait.check().is_err() {
                        self.lock()?.machine.tell_owner(key, Wanted::Nothing);
                    }
                    return Err(error);
                }
                outcome => return Err(failure(outcome)),
            }
        };
        let (header, source, set) = find().map_err(|error| self.receive_error(key, error))?;
        Ok((Lease { endpoint: self.clone(), key: (&key).into(), header, source }, set))
    }
}

impl Lease {
    /// The tensor's name.
    pub fn name(&self) -> &str {
        self.key.get().name
    }

    /// The tensor's dtype.
    pub fn dtype(&self) -> DType {
        self.header.dtype
    }

    /// The tensor's dimensions.
    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    /// Reads the tensor into this rank's registered memory.
    pub fn read(&self, wait: Wait<'_>) -> Result<Tensor> {
        let attempt = || self.read_once(wait);
        attempt().or_else(|error| self.endpoint.retry_with_room(error, wait, attempt))
    }

    fn read_once(&self, wait: Wait<'_>) -> Result<Tensor> {
        let endpoint = &self.endpoint;
        let key = self.key.get();
        let outcome = match self.source {
            Source::Local(ref parcel) => Outcome::Received(parcel.clone()),
            Source::Remote(ref hold, span) => {
                let mut state = endpoint.lock()?;
                let id = state.machine.read_lease(hold.offer, &self.header, span, Want::Copy);
                conclude(state, key, id, wait)
            }
        };
        endpoint.tensor_from(key.peer, outcome).map_err(|error| endpoint.receive_error(key, error))
    }

    /// Reads the tensor into one of the same dtype and shape.
    pub fn read_into<T: Element>(&self, into: &mut TensorMut<T>, wait: Wait<'_>) -> Result<()> {
        let endpoint = &self.endpoint;
        let key = self.key.get();
        match self.source {
            Source::Remote(ref hold, span) => {
                let mut state = endpoint.lock()?;
                let fits = self.dtype() == T::DTYPE && self.shape().iter().eq(into.shape());
                let mapped = state
                    .machine
                    .peek(key.peer, span)
                    .filter(|it| fits && it.len() <= DIRECT_LIMIT);
                if mapped.is_some_and(|bytes| raw::overwrite(into, bytes)) {
                    return Ok(());
                }
                endpoint.fill(state, key, into, wait, |machine, want| {
                    machine.read_lease(hold.offer, &self.header, span, want)
                })
            }
            Source::Local(ref parcel) => {
                let mut destination = take_apart(into);
                let filled = fill(&mut destination, &parcel.header, &parcel.buffer);
                put_together(into, Outcome::Filled(destination))?;
                filled.map_err(|error| endpoint.receive_error(key, error))
            }
        }
    }
}
