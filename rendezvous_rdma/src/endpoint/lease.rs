//! Publishing tensors, and reading those that other ranks have published.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::{Context, Error, Rank, Result, Wait, error};
use tensorlane_memory_registry::{Descriptor, DescriptorMut};
use tensorlane_tensor::{DType, Shape, Tensor, raw};
use tensorlane_transport::Span;

use super::completion::Completion;
use super::conclude::{Reclaim, conclude, failure, into_tensor};
use super::handle::Endpoint;
use super::send::copy_of;
use crate::held::{GpuMemory, Publication, Set};
use crate::key::{Channel, Key, OwnedKey};
use crate::machine::{DIRECT_LIMIT, Machine};
use crate::parcel::{Header, Offer, Parcel, PeerId, RemoteOffer};
use crate::protocol::{Transfers, local, read, view};
use crate::request::{Outcome, Owner, RequestId, Stage, Want};
use crate::wire::Wanted;

/// A hold on one published tensor, whose owner keeps it unchanged until this drops.
pub struct Lease {
    pub(super) endpoint: Endpoint,
    pub(super) key: OwnedKey,
    pub(super) header: Header,
    pub(super) bytes: LeasedBytes,
}

/// A lease, with the set if it is one of this rank's own.
pub(super) type Found = (Lease, Option<Arc<Set>>);

pub(super) enum LeasedBytes {
    Remote(Arc<Hold>, Span),
    Local(Parcel),
    /// Only a set has such tensors, and it reads them itself.
    OnGpu(GpuBytes),
}

pub(super) enum GpuBytes {
    Remote(Arc<Hold>, Span),
    Local(Arc<dyn GpuMemory>, Span),
}

/// An offer that is kept, for the leases on all that it holds.
pub(super) struct Hold {
    endpoint: Endpoint,
    remote: RemoteOffer,
}

impl Hold {
    /// One more hold on an offer that is held already.
    pub fn again(endpoint: &Endpoint, remote: RemoteOffer) -> Result<Self> {
        Self::add(endpoint, &remote).map(|()| Self { endpoint: endpoint.clone(), remote })
    }

    /// The same, for a caller who will end it.
    pub fn add(endpoint: &Endpoint, remote: &RemoteOffer) -> Result<()> {
        let mut state = endpoint.lock()?;
        state.machine.transfers.connection(remote.owner)?.0.reads().hold(remote.offer.id);
        Ok(())
    }

    /// The offer, as if it were of `span`.
    #[inline]
    pub fn of(&self, span: Span) -> RemoteOffer {
        RemoteOffer { offer: Offer { span, ..self.remote.offer }, ..self.remote }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Ok(mut state) = self.endpoint.lock() {
            state.machine.transfers.end_lease(&self.remote);
        }
    }
}

impl Endpoint {
    /// Lets every rank read a tensor under `name`, in place of whatever had that name. Unless it is in
    /// this world's registered memory, it is copied there.
    pub fn publish<'a>(&self, name: &str, source: impl Into<Descriptor<'a>>) -> Result<()> {
        self.check_origin()?;
        let tensor = match source.into() {
            Descriptor::Owned(it) if self.0.arena.home(raw::buffer(it).place()).is_some() => {
                it.clone()
            }
            source => copy_of(source, self, Wait::FOREVER)?,
        };
        let old = self.replace(name, Some(Publication { parcel: tensor.into(), set: None }));
        old.map(drop).context(|| format!("publishing '{name:.80}'"))
    }

    /// Gives what is no longer published, to be dropped with no lock held.
    pub(super) fn replace(
        &self,
        name: &str,
        new: Option<Publication>,
    ) -> Result<VecDeque<Publication>> {
        let mut state = self.lock()?;
        let (publisher, mut receiver) = state.machine.publisher();
        publisher.publish(&mut receiver, name, new)
    }

    /// Ends the publishing of `name`, and says whether it was published. Leases on it go on.
    pub fn withdraw(&self, name: &str) -> Result<bool> {
        Ok(!self.replace(name, None)?.is_empty())
    }

    /// Takes a lease on what `owner` publishes as `name`.
    pub fn lease(&self, owner: Rank, name: &str, wait: Wait<'_>) -> Result<Lease> {
        self.find(owner, name, Wanted::Tensor, wait).map(|(lease, _)| lease)
    }

    /// Looks up what `owner` publishes as `name`.
    pub(super) fn find(
        &self,
        owner: Rank,
        name: &str,
        wanted: Wanted,
        wait: Wait<'_>,
    ) -> Result<Found> {
        self.await_lookup(owner, name, wanted, None, wait)
    }

    /// The same at several ranks, which are all asked before any is waited for.
    pub(super) fn find_at_all(
        &self,
        owners: &[Rank],
        name: &str,
        wanted: Wanted,
        wait: Wait<'_>,
    ) -> Result<Vec<Found>> {
        let mut state = self.lock()?;
        let (publisher, mut receiver) = state.machine.publisher();
        let post = |&owner| {
            let is_remote = owner != self.rank() && receiver.transfers.check_rank(owner).is_ok();
            (owner, is_remote.then(|| publisher.look_up(&mut receiver, owner, name, wanted)))
        };
        let mut lookups = Vec::from_iter(owners.iter().map(post));
        drop(state);
        if owners.len() > 1 {
            let watch = |(_, posted): &(_, Option<(_, RequestId)>)| {
                Completion::of_request(self, posted.map(|it| it.1))
            };
            let completions = Vec::from_iter(lookups.iter().map(watch));
            // One that fails need not wait for those before it. If the wait ends, the first that is left says so.
            if let Ok(Some(failed)) = Completion::wait_all(&Vec::from_iter(&completions), wait) {
                lookups.swap(0, failed);
            }
        }
        let mut lookups = lookups.into_iter();
        let finish = |(owner, posted), wait| self.await_lookup(owner, name, wanted, posted, wait);
        let found = lookups.by_ref().map(|it| finish(it, wait)).collect();
        // After an error, this ends the lookups that are left.
        lookups.for_each(|it| drop(finish(it, Wait::within(Duration::ZERO))));
        found
    }

    /// Posts the lookup, unless that has been `posted`, and waits for its answer.
    fn await_lookup<'a>(
        &self,
        owner: Rank,
        name: &'a str,
        wanted: Wanted,
        mut posted: Option<(Key<'a>, RequestId)>,
        wait: Wait<'_>,
    ) -> Result<Found> {
        let key = Key { peer: owner, channel: Channel::Publish(0), name };
        let mut find = || loop {
            let mut state = self.lock()?;
            let (publisher, mut receiver) = state.machine.publisher();
            if posted.is_none() {
                receiver.transfers.check_rank(owner)?;
            }
            if owner == self.rank()
                && let Some(Publication { parcel, set }) = publisher.find(owner, name, wanted)?
            {
                return Ok((parcel.header.clone(), LeasedBytes::Local(parcel), set));
            }
            let post = || publisher.look_up(&mut receiver, owner, name, wanted);
            let (key, id) = posted.take().unwrap_or_else(post);
            match conclude(state, key, id, wait, Reclaim::Nothing).0 {
                Outcome::Leased(header, remote) => {
                    let hold = Arc::new(Hold { endpoint: self.clone(), remote });
                    return Ok((header, LeasedBytes::Remote(hold, remote.offer.span), None));
                }
                Outcome::Received(_) if owner == self.rank() => {}
                outcome => {
                    if wait.check().is_err() {
                        let mut state = self.lock()?;
                        let (publisher, mut receiver) = state.machine.publisher();
                        publisher.send_lookup(&mut receiver, key, Wanted::Nothing);
                    }
                    return Err(failure(outcome));
                }
            }
        };
        let (header, bytes, set) = find().map_err(|error| self.receive_error(key, error))?;
        Ok((Lease { endpoint: self.clone(), key: (&key).into(), header, bytes }, set))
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
    pub fn shape(&self) -> &Shape {
        &self.header.shape
    }

    /// Where it is in its owner's memory, unless it is this rank's own host memory.
    pub(super) fn span(&self) -> Option<Span> {
        match self.bytes {
            LeasedBytes::Remote(_, span)
            | LeasedBytes::OnGpu(GpuBytes::Remote(_, span) | GpuBytes::Local(_, span)) => {
                Some(span)
            }
            LeasedBytes::Local(_) => None,
        }
    }

    /// Whether both are the same host memory of the same rank.
    pub(super) fn has_same_bytes(&self, other: &Self) -> bool {
        match (&self.bytes, &other.bytes) {
            (LeasedBytes::Remote(hold, span), LeasedBytes::Remote(other_hold, other_span)) => {
                hold.remote.owner == other_hold.remote.owner && span == other_span
            }
            (LeasedBytes::Local(parcel), LeasedBytes::Local(other)) => {
                std::ptr::eq::<[u8]>(&*parcel.buffer, &*other.buffer)
            }
            _ => false,
        }
    }

    /// Fails if it can no longer be read. A closing owner withdraws what it has published, but serves what it has sent.
    pub(super) fn check_owner(&self, transfers: &mut Transfers, owner: PeerId) -> Result<()> {
        match self.key.get().channel {
            Channel::User => transfers.connection(owner).map(drop),
            _ => transfers.check_staying(owner),
        }
    }

    pub(super) fn explain(&self, error: Error) -> Error {
        match self.key.get() {
            // The receive that holds it does that.
            Key { channel: Channel::User, .. } => error,
            key => self.endpoint.receive_error(key, error),
        }
    }

    /// Reads the tensor into this rank's registered memory.
    pub fn read(&self, wait: Wait<'_>) -> Result<Tensor> {
        let attempt = || self.read_once(wait);
        attempt().or_else(|error| self.endpoint.retry_with_room(error, wait, attempt))
    }

    fn read_once(&self, wait: Wait<'_>) -> Result<Tensor> {
        let outcome = match &self.bytes {
            LeasedBytes::Local(parcel) => Outcome::Received(parcel.clone()),
            LeasedBytes::Remote(..) | LeasedBytes::OnGpu(_) => {
                let mut state = self.endpoint.lock()?;
                let id = self.start(&mut state.machine, Want::Copy);
                conclude(state, self.key.get(), id, wait, Reclaim::Nothing).0
            }
        };
        into_tensor(&self.endpoint, outcome).map_err(|error| self.explain(error))
    }

    /// Reads the tensor into host memory of the same dtype and shape.
    #[inline]
    pub fn read_into<'a>(&self, into: impl Into<DescriptorMut<'a>>, wait: Wait<'_>) -> Result<()> {
        let mut into = into.into();
        let mut state = self.endpoint.lock()?;
        if let LeasedBytes::Remote(hold, span) = &self.bytes
            && span.len <= DIRECT_LIMIT
            && self.dtype() == into.dtype()
            && into.fields().is_none()
            && self.shape().iter().eq(into.dims())
            && view::peek(&mut state.machine.transfers, &hold.of(*span))
                .is_some_and(|it| into.overwrite(it))
        {
            return Ok(());
        }
        let start = |machine: &mut Machine, want| self.start(machine, want);
        self.endpoint.fill(state, self.key.get(), into, wait, start).map(drop)
    }

    /// Starts to read all of it. Whatever goes wrong is in the outcome.
    fn start(&self, machine: &mut Machine, want: Want) -> RequestId {
        let transfers = &mut machine.transfers;
        let fits = want.check_fit(&self.header);
        let id = transfers.requests.insert(self.key.get().peer, Owner::Caller, Stage::Posted(want));
        let started = fits.and_then(|()| match &self.bytes {
            LeasedBytes::Local(parcel) => {
                local::receive(transfers, id, &self.header, &parcel.buffer, None)
            }
            LeasedBytes::Remote(hold, span) => {
                read::start_leased(transfers, id, &self.header, hold.of(*span))
            }
            LeasedBytes::OnGpu(_) => Err(error!(Internal, "it is in a GPU's memory")),
        });
        if let Err(error) = started {
            transfers.fail(id, error);
        }
        id
    }
}
