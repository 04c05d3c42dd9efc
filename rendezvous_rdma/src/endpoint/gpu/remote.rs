//! Reading a tensor that is on another rank's GPU, by the best path that works.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use tensorlane_base::settings::GPU_PATH;
use tensorlane_base::{ErrorKind, Rank, Result, Transport, Wait, error};
use tensorlane_gpu::{Allocation, GpuBuffer};
use tensorlane_tensor::{Allocator, BufferMut, Memory, Place, Tensor};
use tensorlane_transport::Span;

use super::LocalGpu;
use super::paths::{Access, GpuPath, Way};
use super::staging::{self, Request};
use crate::endpoint::Endpoint;
use crate::endpoint::transfer::failure;
use crate::key::OwnedKey;
use crate::machine::gpu::unflag;
use crate::machine::request::{Outcome, Owner, Want};
use crate::machine::{Goal, Receipt};
use crate::parcel::{Header, OfferId, Parcel};

/// An offer that has been matched. Dropping this releases it, or gives it back if it is `unread`.
pub struct Remote {
    pub endpoint: Endpoint,
    pub offer: (Rank, OfferId),
    pub header: Header,
    pub span: Span,
    pub unread: Option<(OwnedKey, Receipt)>,
}

impl Drop for Remote {
    fn drop(&mut self) {
        let Ok(mut state) = self.endpoint.lock() else { return };
        let (owner, offer) = self.offer;
        match &self.unread {
            Some((key, receipt)) => {
                let outcome = Outcome::Leased(self.header.clone(), offer, self.span);
                state.machine.give_back(key.get(), *receipt, outcome);
            }
            None => state.machine.end_lease(owner, offer),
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

impl Remote {
    pub fn read_to_host(&mut self, wait: Wait<'_>) -> Result<Tensor> {
        let mut buffer = self.endpoint.allocate(self.span.len)?;
        staging::to_host(&self.endpoint, self.offer, &mut buffer, wait)?;
        self.unread = None;
        Parcel { header: self.header.clone(), buffer: buffer.freeze() }.into_tensor()
    }

    /// `into` must be as long as the offer.
    pub fn read_to_gpu(&mut self, into: &GpuBuffer, gpu: &LocalGpu, wait: Wait<'_>) -> Result<()> {
        let carried = self.carry(into, gpu, wait);
        let (path, why) = carried.inspect_err(|_| self.endpoint.forget_the_departed())?;
        self.unread = None;
        gpu.paths.note_read(self.offer.0, path, why);
        Ok(())
    }

    fn carry(
        &self,
        into: &GpuBuffer,
        gpu: &LocalGpu,
        wait: Wait<'_>,
    ) -> Result<(GpuPath, Option<Arc<str>>)> {
        let owner = self.offer.0;
        let (span, mut is_written) = unflag(self.span);
        let way = match gpu.paths.way(owner, span.region) {
            Some(way) => way,
            None if self.endpoint.settings().stages_gpu => {
                Way::Staged(format!("{GPU_PATH} says so").into())
            }
            None => {
                let access = self.ask_access(wait)?;
                is_written = true;
                self.endpoint.forget_the_departed();
                gpu.paths.learn(owner, span.region, || self.open(access, gpu))
            }
        };
        let way = match way {
            Way::Exposed => self.register(into, gpu).map_or_else(Way::Staged, |()| Way::Exposed),
            way => way,
        };
        if !is_written && !matches!(way, Way::Staged(_)) {
            self.ask_access(wait)?;
        }
        match way {
            Way::Mapped(allocation) => {
                let place = Place { region: span.region, offset: span.offset };
                into.copy_from(&allocation.part(place, span.len, ())?)?;
                // An owner that has given this rank up may have used the memory again meanwhile.
                self.endpoint.lock()?.machine.check_connected(owner).map(|()| (GpuPath::Ipc, None))
            }
            Way::Exposed => self.read_by_nic(span, into, wait).map(|()| (GpuPath::GpuDirect, None)),
            Way::Staged(why) => staging::to_gpu(&self.endpoint, self.offer, into, gpu, wait)
                .map(|()| (GpuPath::Staged, Some(why))),
        }
    }

    /// The answer comes only once the tensor is written.
    fn ask_access(&self, wait: Wait<'_>) -> Result<Access> {
        let answer = Request::start(&self.endpoint, self.offer, 0..0, Want::Copy)?.finish(wait)?;
        postcard::from_bytes(&answer.bytes)
            .map_err(|_| error!(Internal, "rank {}'s answer is malformed", self.offer.0))
    }

    fn open(&self, access: Access, gpu: &LocalGpu) -> Way {
        let import = |handle: Vec<u8>| {
            let handle =
                handle.try_into().map_err(|_| error!(Internal, "its handle is malformed"))?;
            Allocation::import(&gpu.device, handle)
        };
        let rank = self.endpoint.rank();
        match access {
            Access::Ipc(handle) => import(handle).map_or_else(
                |error| Way::Staged(format!("not ipc, because on rank {rank}, {error}").into()),
                Way::Mapped,
            ),
            Access::Exposed => Way::Exposed,
            Access::Neither(why) => Way::Staged(why.into()),
        }
    }

    /// Gives the reason if this rank's NICs cannot write to `into`.
    fn register(&self, into: &GpuBuffer, gpu: &LocalGpu) -> Result<(), Arc<str>> {
        let owner = self.offer.0;
        let region = into.place().region;
        gpu.paths.refusal(region).map_or(Ok(()), Err)?;
        let registered =
            self.endpoint.lock().and_then(|mut state| match state.machine.transport(owner) {
                Some(Transport::Verbs) => state.machine.register_gpu(owner, region, false),
                _ => Err(error!(FailedPrecondition, "the transport is not verbs")),
            });
        registered.map_err(|error| {
            let why: Arc<str> =
                format!("not gpudirect, because on rank {}, {error}", self.endpoint.rank()).into();
            if error.kind() != ErrorKind::Unavailable {
                gpu.paths.note_refusal(region, why.clone());
            }
            why
        })
    }

    fn read_by_nic(&self, span: Span, into: &GpuBuffer, wait: Wait<'_>) -> Result<()> {
        let target = BufferMut::owning(Target(into.slice(0..span.len)?));
        let mut state = self.endpoint.lock()?;
        let id = state.machine.read_to_gpu(self.offer, span, target)?;
        if let Err(error) = state.wait(Goal::Request(id), wait) {
            state.machine.requests.all[id].owner = Owner::Nobody;
            return Err(error);
        }
        let outcome = state.machine.requests.take(id);
        drop(state);
        match outcome {
            Outcome::Filled(_) => into.gpu().flush_nic_writes(),
            outcome => Err(failure(outcome)),
        }
    }
}
