//! A tensor that a receive has matched, and bringing it to the host or the GPU.

use tensorlane_base::{Result, Wait};
use tensorlane_gpu::{GpuAllocator, GpuBuffer, GpuTensor};
use tensorlane_tensor::{Tensor, raw};

use super::local::LocalGpu;
use super::remote::Remote;
use crate::endpoint::conclude::into_tensor;
use crate::endpoint::handle::Endpoint;
use crate::key::Key;
use crate::parcel::Header;
use crate::request::{Outcome, Receipt};

/// A tensor that has been received, and that may still be on its sender's GPU.
pub struct Delivery(Arrived);

enum Arrived {
    Here(Tensor),
    OnOffer(Box<Remote>),
}

/// Bytes that this rank's kernels can read, and that may be a neighbour's own.
pub struct GpuView {
    // It drops first, since the owner may ask for the mapping back once the offer is released.
    bytes: GpuBuffer,
    mapped: Option<Box<Remote>>,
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

    pub(super) fn here(tensor: Tensor) -> Self {
        Self(Arrived::Here(tensor))
    }

    pub(super) fn header(&self) -> Header {
        match &self.0 {
            Arrived::Here(tensor) => {
                Header { dtype: tensor.dtype(), shape: raw::shape(tensor).clone() }
            }
            Arrived::OnOffer(remote) => remote.header.clone(),
        }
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
        let Header { dtype, shape } = self.header();
        let tensor = GpuTensor::new(dtype, &shape, |len| gpu.memory(wait).allocate_idle(len))?;
        self.fill(tensor.buffer(), gpu, wait).map(|()| tensor)
    }

    /// Its bytes where they are if they can be mapped, and otherwise a copy on this rank's GPU.
    pub(super) fn view(mut self, gpu: &LocalGpu, wait: Wait<'_>) -> Result<GpuView> {
        let mapped = match &mut self.0 {
            Arrived::OnOffer(remote) => remote.map(gpu, wait)?,
            Arrived::Here(_) => None,
        };
        match (mapped, self.0) {
            (Some(bytes), Arrived::OnOffer(remote)) => Ok(GpuView { bytes, mapped: Some(remote) }),
            (_, arrived) => {
                let bytes = Self(arrived).on_gpu(gpu, wait)?.buffer().clone();
                Ok(GpuView { bytes, mapped: None })
            }
        }
    }

    /// No kernel may be using `into`.
    pub(super) fn fill(self, into: &GpuBuffer, gpu: &LocalGpu, wait: Wait<'_>) -> Result<()> {
        match self.0 {
            Arrived::Here(tensor) => gpu.pinned.upload(into, raw::buffer(&tensor)),
            Arrived::OnOffer(mut remote) => remote.read_to_gpu(into, gpu, wait),
        }
    }
}

impl GpuView {
    /// They must not be written, nor be kept past [`finish`](Self::finish).
    pub fn bytes(&self) -> &GpuBuffer {
        &self.bytes
    }

    /// Ends the view, once the kernels that read it have finished. If this fails, they may have read wrong bytes.
    pub fn finish(self) -> Result<()> {
        drop(self.bytes);
        self.mapped.map_or(Ok(()), |mut remote| remote.finish_mapped())
    }
}
