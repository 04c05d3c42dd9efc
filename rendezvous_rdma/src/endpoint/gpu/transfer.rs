//! Sending GPU memory, and receiving to it.

use std::ops::Range;
use std::sync::Arc;

use tensorlane_base::{Error, Result, Wait, ensure};
use tensorlane_gpu::{CudaEvent, GpuAllocator, GpuBuffer, GpuTensor};
use tensorlane_tensor::{Place, Tensor, raw};

use super::local::LocalGpu;
use super::remote::{Remote, forget_the_departed};
use crate::endpoint::conclude::{Reclaim, conclude, into_tensor};
use crate::endpoint::handle::Endpoint;
use crate::held::GpuMemory;
use crate::key::Key;
use crate::parcel::{Header, Location};
use crate::protocol::staged;
use crate::request::{Outcome, Owner, Receipt, RequestId, Want};

struct CudaMemory {
    buffer: GpuBuffer,
    /// Recorded after the kernels that write it, unless they had finished.
    written: Option<CudaEvent>,
}

impl GpuMemory for CudaMemory {
    fn place(&self) -> Place {
        self.buffer.place()
    }

    fn byte_len(&self) -> usize {
        self.buffer.len()
    }

    fn is_written(&self) -> bool {
        // An error is met again, and reported, by the wait.
        self.written.as_ref().is_none_or(|event| event.is_complete().unwrap_or(true))
    }

    fn wait_until_written(&self, wait: Wait<'_>) -> Result<()> {
        self.written.as_ref().map_or(Ok(()), |event| event.wait(wait))
    }

    fn read(&self, range: Range<usize>, into: &mut [u8]) -> Result<()> {
        self.buffer.slice(range)?.read(into)
    }

    fn export(&self) -> Result<Vec<u8>> {
        self.buffer.allocation().export().map(Vec::from)
    }
}

/// Offers another rank a tensor that has some bytes, as it will be when the kernels launched so far
/// have finished.
pub fn offer(
    endpoint: &Endpoint,
    key: Key<'_>,
    tensor: &GpuTensor,
    wait: Wait<'_>,
    is_tracked: bool,
) -> Result<Option<RequestId>> {
    let device = &endpoint.gpu()?.device;
    ensure!(
        Arc::ptr_eq(device, tensor.buffer().gpu()),
        InvalidArgument,
        "the tensor is of another world"
    );
    let written = device.record_event()?;
    let location = if written.is_some() { Location::GpuUnfinished } else { Location::Gpu };
    let memory = Arc::new(CudaMemory { buffer: tensor.buffer().clone(), written });
    let header = Header { dtype: tensor.dtype(), shape: tensor.shape().clone() };
    let mut state = endpoint.lock()?;
    endpoint.await_room(&mut state, key, wait)?;
    state.machine.check_send(key)?;
    staged::offer(&mut state.machine.transfers, &key, &header, memory, location, is_tracked)
}

/// A tensor that has been received, and that may still be on its sender's GPU.
pub struct Delivery(Arrived);

enum Arrived {
    Here(Tensor),
    OnOffer(Box<Remote>),
}

impl Delivery {
    /// A tensor that is still on its sender's GPU goes back by way of `receipt`, unless it is read.
    #[inline]
    pub(crate) fn new(
        endpoint: &Endpoint,
        outcome: Outcome,
        receipt: Option<(Key<'_>, Receipt)>,
    ) -> Result<Self> {
        Ok(Self(match outcome {
            Outcome::Leased(header, remote) => Arrived::OnOffer(Box::new(Remote {
                endpoint: endpoint.clone(),
                remote,
                header,
                unread: receipt.map(|(key, receipt)| ((&key).into(), receipt)),
            })),
            outcome => Arrived::Here(into_tensor(endpoint, outcome)?),
        }))
    }

    /// The tensor, if it has come to this host already.
    #[inline]
    pub fn if_here(self) -> Result<Tensor, Self> {
        if let Arrived::Here(tensor) = self.0 { Ok(tensor) } else { Err(self) }
    }

    /// The tensor in host memory.
    #[inline]
    pub fn on_host(self, wait: Wait<'_>) -> Result<Tensor> {
        match self.0 {
            Arrived::Here(tensor) => Ok(tensor),
            Arrived::OnOffer(mut remote) => remote.read_to_host(wait),
        }
    }

    /// The tensor on this rank's GPU.
    pub fn on_gpu(self, gpu: &LocalGpu, wait: Wait<'_>) -> Result<GpuTensor> {
        let (dtype, dims) = match &self.0 {
            Arrived::Here(tensor) => (tensor.dtype(), tensor.shape()),
            Arrived::OnOffer(remote) => (remote.header.dtype, &*remote.header.shape),
        };
        let tensor = GpuTensor::new(dtype, dims, |len| gpu.arena.allocate_idle(len))?;
        self.fill(&tensor, gpu, wait).map(|()| tensor)
    }

    /// No kernel may be using `into`.
    fn fill(self, into: &GpuTensor, gpu: &LocalGpu, wait: Wait<'_>) -> Result<()> {
        match self.0 {
            Arrived::Here(tensor) => into.buffer().write(raw::buffer(&tensor)),
            Arrived::OnOffer(mut remote) => remote.read_to_gpu(into.buffer(), gpu, wait),
        }
    }
}

impl Endpoint {
    /// Waits for the next tensor under `key`, and brings it to new memory on this rank's GPU.
    pub fn recv_gpu(&self, key: Key<'_>, wait: Wait<'_>) -> Result<GpuTensor> {
        let attempt = || {
            let gpu = self.gpu()?;
            receive_and(self, key, None, wait, |delivery| delivery.on_gpu(gpu, wait))
        };
        attempt().map(|(tensor, _)| tensor).map_err(|error| receive_error(self, key, error))
    }
}

/// The same into a tensor of the same dtype and shape, once the kernels launched so far have finished.
pub fn receive_into(
    endpoint: &Endpoint,
    key: Key<'_>,
    into: &GpuTensor,
    wait: Wait<'_>,
) -> Result<Receipt> {
    let attempt = || {
        let gpu = endpoint.gpu()?;
        let is_ours = Arc::ptr_eq(&gpu.device, into.buffer().gpu());
        ensure!(is_ours, InvalidArgument, "the destination is of another world");
        gpu.device.finish(wait)?;
        let header = Header { dtype: into.dtype(), shape: into.shape().clone() };
        receive_and(endpoint, key, Some(header.into()), wait, |it| it.fill(into, gpu, wait))
    };
    attempt().map(|((), receipt)| receipt).map_err(|error| receive_error(endpoint, key, error))
}

fn receive_error(endpoint: &Endpoint, key: Key<'_>, error: Error) -> Error {
    forget_the_departed(endpoint);
    endpoint.receive_error(key, error)
}

/// Waits for the next tensor under `key`, which stays for the next receive if `land` fails.
fn receive_and<T>(
    endpoint: &Endpoint,
    key: Key<'_>,
    header: Option<Box<Header>>,
    wait: Wait<'_>,
    land: impl FnOnce(Delivery) -> Result<T>,
) -> Result<(T, Receipt)> {
    wait.check_cancel()?;
    let mut state = endpoint.lock()?;
    let id = state.machine.receiver().post(key, Want::Anywhere(header), Owner::Caller);
    let (outcome, receipt) = conclude(state, key, id, wait, Reclaim::Nothing);
    let (Outcome::Received(parcel) | Outcome::Viewed(parcel, _)) = &outcome else {
        return Ok((land(Delivery::new(endpoint, outcome, Some((key, receipt)))?)?, receipt));
    };
    let landed =
        parcel.clone().into_tensor().and_then(|tensor| land(Delivery(Arrived::Here(tensor))));
    let mut state = endpoint.lock()?;
    match landed {
        Ok(_) => state.machine.transfers.dispose(outcome),
        Err(_) => state.machine.receiver().give_back(key, receipt, outcome),
    }
    Ok((landed?, receipt))
}
