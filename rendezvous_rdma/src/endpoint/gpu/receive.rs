//! Blocking receives to this rank's GPU.

use std::sync::Arc;

use tensorlane_base::{Error, Result, Wait, ensure};
use tensorlane_gpu::GpuTensor;
use tensorlane_memory_registry::GpuArray;

use super::delivery::{Delivery, GpuView};
use super::local::LocalGpu;
use super::offer::unpack_later;
use super::remote::forget_the_departed;
use crate::endpoint::conclude::{Reclaim, conclude};
use crate::endpoint::handle::Endpoint;
use crate::endpoint::request::Fit;
use crate::key::Key;
use crate::machine::Machine;
use crate::parcel::Header;
use crate::request::{Outcome, Owner, Receipt, RequestId, Want};
use crate::sources::{Envelope, Sources};

/// Where on the GPU a user's receive puts its tensor.
#[derive(Clone)]
pub enum GpuTarget {
    /// In a new block of the arena.
    New,
    /// In a caller's array, after the work that the caller had queued.
    Array(GpuArray, Fit),
}

/// What a user's receive has brought to the GPU.
pub struct Landed {
    /// The tensor's source, dtype and shape.
    pub envelope: Envelope,
    /// With which it can be given back.
    pub receipt: Receipt,
    /// The tensor, if the receive had no destination.
    pub tensor: Option<GpuTensor>,
}

/// Which thread lands a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lander {
    /// It can queue the last copy on the caller's stream, and so does not wait for that.
    Caller,
    /// The destination is ready.
    Background,
}

impl GpuTarget {
    pub(super) fn check(&self, gpu: &LocalGpu) -> Result<()> {
        let Self::Array(array, _) = self else { return Ok(()) };
        array.extent().check_device(&gpu.device)?;
        array.check_destination()
    }

    pub(super) fn want(&self) -> Want {
        Want::Anywhere(match self {
            Self::Array(array, Fit::Exact) => Some(header_of(array).into()),
            _ => None,
        })
    }

    /// Brings what a receive has matched to its place. After an error it stays for the next receive.
    pub(super) fn land(
        &self,
        endpoint: &Endpoint,
        key: Key<'_>,
        (outcome, receipt): (Outcome, Receipt),
        lander: Lander,
        wait: Wait<'_>,
    ) -> Result<Landed> {
        deliver(endpoint, key, (outcome, receipt), |delivery| {
            let gpu = endpoint.gpu()?;
            let envelope = Envelope { source: receipt.source, header: delivery.header() };
            let tensor = match self {
                Self::New => Some(delivery.on_gpu(gpu, wait)?),
                Self::Array(array, _) => {
                    fill_array(endpoint, delivery, array, lander, wait).map(|()| None)?
                }
            };
            Ok(Landed { envelope, receipt, tensor })
        })
    }
}

pub fn header_of(array: &GpuArray) -> Header {
    Header { dtype: array.dtype(), shape: array.shape().clone() }
}

fn fill_array(
    endpoint: &Endpoint,
    delivery: Delivery,
    array: &GpuArray,
    lander: Lander,
    wait: Wait<'_>,
) -> Result<()> {
    let gpu = endpoint.gpu()?;
    let len = header_of(array).check_start_fit(&delivery.header())?;
    if let Some(bytes) = array.contiguous()
        && array.is_ready()?
    {
        return delivery.fill(&bytes.slice(0..len)?, gpu, wait);
    }
    let block = delivery.on_gpu(gpu, wait)?.buffer().clone();
    if lander == Lander::Background {
        return array.store(&block);
    }
    unpack_later(endpoint, array, block)
}

impl Endpoint {
    /// Waits for the user's next tensor from `sources`, and brings it to this rank's GPU.
    pub fn recv_to_gpu(
        &self,
        sources: Sources<'_>,
        name: &str,
        target: &GpuTarget,
        wait: Wait<'_>,
    ) -> Result<Landed> {
        let key = sources.key(name);
        let attempt = || {
            target.check(self.gpu()?)?;
            let post = |it: &mut Machine| it.receiver().post_from(sources, name, target.want());
            let matched = await_match(self, key, wait, post)?;
            target.land(self, key, matched, Lander::Caller, wait)
        };
        let explained = || attempt().map_err(|error| receive_error(self, key, error));
        match key.peer {
            Key::ANY_PEER => self.among_survivors(sources, name, wait, explained),
            _ => explained(),
        }
    }

    /// Waits for the next tensor under `key`, and lets this rank's kernels read it.
    pub fn view_on_gpu(&self, key: Key<'_>, wait: Wait<'_>) -> Result<GpuView> {
        receive_and(self, key, None, wait, |delivery| delivery.view(self.gpu()?, wait))
            .map(|(view, _)| view)
    }
}

/// Receives into a tensor of the same dtype and shape, once the kernels launched so far have finished.
pub fn receive_into(
    endpoint: &Endpoint,
    key: Key<'_>,
    into: &GpuTensor,
    wait: Wait<'_>,
) -> Result<Receipt> {
    let prepare = || {
        let gpu = endpoint.gpu()?;
        let is_ours = Arc::ptr_eq(&gpu.device, into.buffer().gpu());
        ensure!(is_ours, InvalidArgument, "the destination is of another world");
        gpu.device.finish(wait).map(|()| gpu)
    };
    let gpu = prepare().map_err(|error| receive_error(endpoint, key, error))?;
    let header = Header { dtype: into.dtype(), shape: into.shape().clone() };
    receive_and(endpoint, key, Some(header.into()), wait, |it| it.fill(into.buffer(), gpu, wait))
        .map(|((), receipt)| receipt)
}

fn receive_error(endpoint: &Endpoint, key: Key<'_>, error: Error) -> Error {
    forget_the_departed(endpoint);
    endpoint.receive_error(key, error)
}

fn receive_and<T>(
    endpoint: &Endpoint,
    key: Key<'_>,
    header: Option<Box<Header>>,
    wait: Wait<'_>,
    land: impl FnOnce(Delivery) -> Result<T>,
) -> Result<(T, Receipt)> {
    let post = |it: &mut Machine| it.receiver().post(key, Want::Anywhere(header), Owner::Caller);
    let received = await_match(endpoint, key, wait, post).and_then(|(outcome, receipt)| {
        Ok((deliver(endpoint, key, (outcome, receipt), land)?, receipt))
    });
    received.map_err(|error| receive_error(endpoint, key, error))
}

fn await_match(
    endpoint: &Endpoint,
    key: Key<'_>,
    wait: Wait<'_>,
    post: impl FnOnce(&mut Machine) -> RequestId,
) -> Result<(Outcome, Receipt)> {
    wait.check_cancel()?;
    let mut state = match key.peer {
        Key::ANY_PEER => endpoint.lock_for_wildcard()?,
        _ => endpoint.lock()?,
    };
    let id = post(&mut state.machine);
    Ok(conclude(state, key, id, wait, Reclaim::Nothing))
}

/// Gives `land` what a receive has matched, which stays for the next receive if that fails.
fn deliver<T>(
    endpoint: &Endpoint,
    key: Key<'_>,
    (outcome, receipt): (Outcome, Receipt),
    land: impl FnOnce(Delivery) -> Result<T>,
) -> Result<T> {
    let (Outcome::Received(parcel) | Outcome::Viewed(parcel, _)) = &outcome else {
        return land(Delivery::new(endpoint, outcome, Some((key, receipt)))?);
    };
    let landed = parcel.clone().into_tensor().and_then(|tensor| land(Delivery::here(tensor)));
    let mut state = endpoint.lock()?;
    match landed {
        Ok(_) => state.machine.transfers.dispose(outcome),
        Err(_) => state.machine.receiver().give_back(key, receipt, outcome),
    }
    drop(state);
    landed
}
