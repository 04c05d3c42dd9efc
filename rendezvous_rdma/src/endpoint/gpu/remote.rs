//! Reading a tensor that is on another rank's GPU, by the best path that works.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use tensorlane_base::settings::{GPU_PATH, GpuPolicy};
use tensorlane_base::{ErrorKind, Result, Wait, error};
use tensorlane_gpu::{GpuAllocator, GpuBuffer};
use tensorlane_tensor::{Allocator, BufferMut, Memory, Place, Tensor};
use tensorlane_transport::Segment;

use super::local::LocalGpu;
use super::paths::{Access, GpuPath, Way};
use super::staging::{self, Request};
use crate::endpoint::conclude::{Reclaim, conclude, failure};
use crate::endpoint::handle::Endpoint;
use crate::key::{Key, OwnedKey};
use crate::parcel::{Destination, Header, Location, Parcel, RemoteOffer};
use crate::protocol::{cuda_ipc, read};
use crate::request::{Outcome, Receipt, Want};

/// An offer that has been matched. Dropping this releases it, or gives it back if it is `unread`.
pub struct Remote {
    pub endpoint: Endpoint,
    pub remote: RemoteOffer,
    pub header: Header,
    pub unread: Option<(OwnedKey, Receipt)>,
}

impl Drop for Remote {
    fn drop(&mut self) {
        let Ok(mut state) = self.endpoint.lock() else { return };
        match &self.unread {
            Some((key, receipt)) => {
                let outcome = Outcome::Leased(self.header.clone(), self.remote);
                state.machine.receiver().give_back(key.get(), *receipt, outcome);
            }
            None => {
                state.machine.transfers.end_lease(&self.remote);
                // Beside a copy on a GPU a message is cheap, and the owner may be waiting for it.
                state.machine.flush();
            }
        }
    }
}

/// Stands for GPU memory as the destination of a read, and holds it until that ends.
struct Target(GpuBuffer);

// SAFETY: it has no bytes for the processor, and its place is that of the buffer that it keeps.
// A provider cannot see that buffer's length, so `read_by_nic` cuts it to the length of the read.
unsafe impl Memory for Target {
    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(NonNull::dangling(), 0)
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn place(&self) -> Option<Place> {
        Some(self.0.place())
    }
}

/// Unmaps the memory of the peers whose connection has ended.
pub fn forget_the_departed(endpoint: &Endpoint) {
    let Some(gpu) = endpoint.0.gpu.if_open() else { return };
    let mut gone = gpu.paths.owners();
    let Ok(mut state) = endpoint.lock() else { return };
    gone.retain(|&owner| state.machine.transfers.peers.get(owner).is_none());
    drop(state);
    gpu.paths.forget(|owner| gone.contains(&owner));
}

impl Remote {
    pub fn read_to_host(&mut self, wait: Wait<'_>) -> Result<Tensor> {
        let mut buffer = self.endpoint.allocate(self.remote.offer.span.len)?;
        staging::read_to_host(&self.endpoint, &self.remote, &mut buffer, wait)?;
        self.unread = None;
        Parcel { header: self.header.clone(), buffer: buffer.freeze() }.into_tensor()
    }

    /// `into` must be as long as the offer.
    pub fn read_to_gpu(&mut self, into: &GpuBuffer, gpu: &LocalGpu, wait: Wait<'_>) -> Result<()> {
        let (path, why) =
            self.copy(into, gpu, wait).inspect_err(|_| forget_the_departed(&self.endpoint))?;
        self.unread = None;
        gpu.paths.note_read(self.remote.owner.rank, path, why);
        Ok(())
    }

    /// The owner's own bytes, once they are written, if this process can map them.
    pub fn map(&self, gpu: &LocalGpu, wait: Wait<'_>) -> Result<Option<GpuBuffer>> {
        let way = self.find_way(gpu, wait).inspect_err(|_| forget_the_departed(&self.endpoint))?;
        let Way::Mapped(allocation) = way else { return Ok(None) };
        cuda_ipc::view(&allocation, self.remote.offer.span).map(Some)
    }

    /// Says that the bytes from [`map`](Self::map) have been read, and fails if they may have been wrong.
    pub fn finish_mapped(&mut self) -> Result<()> {
        self.check_still_held()?;
        self.unread = None;
        self.endpoint.gpu()?.paths.note_read(self.remote.owner.rank, GpuPath::Ipc, None);
        Ok(())
    }

    /// An owner that has given this rank up may have used the memory again.
    fn check_still_held(&self) -> Result<()> {
        self.endpoint.lock()?.machine.transfers.connection(self.remote.owner).map(drop)
    }

    /// Unless the way is staged, the tensor is written by the time that this returns.
    fn find_way(&self, gpu: &LocalGpu, wait: Wait<'_>) -> Result<Way> {
        let RemoteOffer { owner, offer } = self.remote;
        match gpu.paths.way(owner, offer.span.region) {
            Some(way) if offer.location == Location::Gpu || matches!(way, Way::Staged(_)) => {
                Ok(way)
            }
            Some(way) => self.ask_access(wait).map(|_| way),
            None if self.endpoint.settings().gpu_path == GpuPolicy::Staged => {
                Ok(Way::Staged(format!("{GPU_PATH} says so").into()))
            }
            None => {
                let access = self.ask_access(wait)?;
                forget_the_departed(&self.endpoint);
                Ok(gpu.paths.learn(owner, offer.span.region, || self.open(access, gpu)))
            }
        }
    }

    /// Gives the path that it took, and why if that is not the best.
    fn copy(
        &self,
        into: &GpuBuffer,
        gpu: &LocalGpu,
        wait: Wait<'_>,
    ) -> Result<(GpuPath, Option<Arc<str>>)> {
        let way = match self.find_way(gpu, wait)? {
            // A NIC can write only to the arena.
            Way::Exposed if into.is_borrowed() => {
                let bounce = gpu.memory(wait).allocate_idle(into.len())?;
                let path = self.copy(&bounce, gpu, wait)?;
                return into.copy_from(&bounce).map(|()| path);
            }
            Way::Exposed => self.register(into, gpu).map_or_else(Way::Staged, |()| Way::Exposed),
            way => way,
        };
        match way {
            Way::Mapped(allocation) => {
                into.copy_from(&cuda_ipc::view(&allocation, self.remote.offer.span)?)?;
                self.check_still_held().map(|()| (GpuPath::Ipc, None))
            }
            Way::Exposed => match self.read_by_nic(into, wait) {
                // The pair has gone on over another transport since the read was posted.
                Err(error) if error.kind() == ErrorKind::FailedPrecondition => {
                    staging::read_to_gpu(&self.endpoint, &self.remote, into, gpu, wait)?;
                    Ok((GpuPath::Staged, Some(format!("not gpudirect, because {error}").into())))
                }
                read => read.map(|()| (GpuPath::GpuDirect, None)),
            },
            Way::Staged(why) => {
                staging::read_to_gpu(&self.endpoint, &self.remote, into, gpu, wait)?;
                Ok((GpuPath::Staged, Some(why)))
            }
        }
    }

    /// The answer comes only once the tensor is written.
    fn ask_access(&self, wait: Wait<'_>) -> Result<Access> {
        let answer =
            Request::start(&self.endpoint, &self.remote, 0..0, Want::Copy)?.finish(wait)?;
        postcard::from_bytes(&answer.bytes)
            .map_err(|_| error!(Internal, "rank {}'s answer is malformed", self.remote.owner.rank))
    }

    fn open(&self, access: Access, gpu: &LocalGpu) -> Way {
        let rank = self.endpoint.rank();
        match access {
            Access::Ipc(handle) => cuda_ipc::import(&gpu.device, handle).map_or_else(
                |error| Way::Staged(format!("not ipc, because on rank {rank}, {error}").into()),
                Way::Mapped,
            ),
            Access::Exposed => Way::Exposed,
            Access::Neither(why) => Way::Staged(why.into()),
        }
    }

    /// Gives the reason if this rank's NICs cannot write to `into`.
    fn register(&self, into: &GpuBuffer, gpu: &LocalGpu) -> Result<(), Arc<str>> {
        let region = into.place().region;
        gpu.paths.refusal(region).map_or(Ok(()), Err)?;
        let register = || -> Result<()> {
            let mut state = self.endpoint.lock()?;
            let (connection, context) = state.machine.transfers.connection(self.remote.owner)?;
            connection.check_reaches_gpu(context)?;
            let provider = connection.provider();
            state.pin(provider, region);
            state
                .machine
                .transfers
                .connection(self.remote.owner)?
                .1
                .providers
                .register(provider, region)
        };
        register().map_err(|error| {
            let why: Arc<str> =
                format!("not gpudirect, because on rank {}, {error}", self.endpoint.rank()).into();
            if error.kind() != ErrorKind::Unavailable {
                gpu.paths.note_refusal(region, why.clone());
            }
            why
        })
    }

    fn read_by_nic(&self, into: &GpuBuffer, wait: Wait<'_>) -> Result<()> {
        let RemoteOffer { owner, offer } = self.remote;
        let target = BufferMut::owning(Target(into.slice(0..offer.span.len)?));
        let destination = Destination::owned(Header::of_bytes(0)?, target);
        let segments = [Segment { from: offer.span, at: 0 }].into();
        let mut state = self.endpoint.lock()?;
        state.machine.transfers.check_rank(owner.rank)?;
        let id =
            read::start_segments(&mut state.machine.transfers, self.remote, segments, destination);
        match conclude(state, Key::user(owner.rank, ""), id, wait, Reclaim::Nothing).0 {
            Outcome::Filled(_) => into.gpu().flush_nic_writes(),
            outcome => Err(failure(outcome)),
        }
    }
}
