//! The CUDA IPC protocol: a reader on the owner's host maps the allocation that a GPU's offer is in,
//! and its own GPU reads that. These calls wait for CUDA, so none is made under the lock.

use std::sync::Arc;

use tensorlane_base::{Result, error};
use tensorlane_gpu::{Allocation, Gpu, GpuBuffer};
use tensorlane_tensor::Place;
use tensorlane_transport::Span;

/// Maps the allocation of a peer's, from what [`export`](crate::held::GpuMemory::export) gave there.
pub fn import(gpu: &Arc<Gpu>, handle: Vec<u8>) -> Result<Arc<Allocation>> {
    let handle = handle.try_into().map_err(|_| error!(Internal, "its handle is malformed"))?;
    Allocation::import(gpu, handle)
}

/// An offer's bytes, in the allocation that they are in.
pub fn view(allocation: &Arc<Allocation>, span: Span) -> Result<GpuBuffer> {
    let place = Place { region: span.region, offset: span.offset };
    allocation.part(place, span.len, ())
}
