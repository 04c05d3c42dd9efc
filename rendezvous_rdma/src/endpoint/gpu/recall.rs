//! Asking neighbours to unmap a chunk of this rank's GPU memory, which CUDA requires before it is freed.

use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::{Result, Wait};
use tensorlane_tensor::Buffer;

use super::local::LocalGpu;
use super::staging::Request;
use crate::endpoint::handle::Endpoint;
use crate::job::UnmapRequest;
use crate::parcel::PeerId;
use crate::protocol::staged;

/// Unmapping may wait for the neighbour's kernels. After this long the chunk is kept.
const PATIENCE: Duration = Duration::from_secs(10);

impl Endpoint {
    /// Opens this rank's GPU, with an arena that recalls its chunks through this endpoint.
    pub(in crate::endpoint) fn open_gpu(&self) -> Result<&LocalGpu> {
        let shared = Arc::downgrade(&self.0);
        let recall = move |region| shared.upgrade().is_some_and(|it| recall(&Self(it), region));
        self.0.gpu.open(&self.0.arena, self.settings(), recall)
    }
}

/// Says whether no neighbour has `region` mapped any longer. None of it may be on offer.
fn recall(endpoint: &Endpoint, region: u64) -> bool {
    let Some(gpu) = endpoint.0.gpu.if_open() else { return false };
    let wait = Wait::within(PATIENCE);
    let ask = |&reader: &PeerId| Request::unmap(endpoint, reader, region);
    let requests = Vec::from_iter(gpu.paths.importers(region).iter().map(ask));
    // A rank that was lost may only be silent, and still have the chunk mapped.
    let is_unmapped = requests.into_iter().all(|it| it.and_then(|it| it.finish(wait)).is_ok());
    if is_unmapped {
        gpu.paths.forget_importers(region);
    }
    is_unmapped
}

/// The neighbour's half.
pub fn unmap(endpoint: &Endpoint, UnmapRequest { owner, token, region }: UnmapRequest) {
    endpoint.0.gpu.if_open().inspect(|gpu| gpu.paths.forget_region(owner, region));
    let transfers = &mut endpoint.0.engine.lock().machine.transfers;
    staged::answer(transfers, owner, token, Ok(Buffer::default()));
}
