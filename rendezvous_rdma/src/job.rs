//! Work that the machine leaves to other threads, because it is slow or runs a user's code.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use tensorlane_base::{Context, Result};
use tensorlane_memory_registry::{Arena, Commit};
use tensorlane_tensor::{Buffer, BufferMut};
use tensorlane_transport::{Pinned, Region, Registrar, Segment, Task, copy_piece};

use crate::ending::Callback;
use crate::held::{GpuMemory, Publication};
use crate::key::OwnedKey;
use crate::parcel::{PeerId, RemoteOffer};
use crate::publish::set::in_chunks;
use crate::request::RequestId;

pub enum Job {
    Memory(MemoryJob),
    ReadGpu(StagedRead),
    ServeGpu(StagingRequest),
    UnmapGpu(UnmapRequest),
    Callback(Callback),
    /// An executor's waker is a user's code too, but must not wait behind a callback.
    Wake(std::task::Waker),
    /// Making, connecting or destroying a wire.
    Provider(Task),
    /// Dropping these may drop a caller's own buffer.
    Unpin(Vec<Pinned>),
}

/// A receive into host memory that has matched an offer of GPU memory.
pub struct StagedRead {
    pub id: RequestId,
    pub from: RemoteOffer,
    pub into: BufferMut,
    pub commit: Option<Commit>,
}

/// A peer's request for some of a GPU's memory, which must be answered.
pub struct StagingRequest {
    pub reader: PeerId,
    pub token: u64,
    pub memory: Arc<dyn GpuMemory>,
    /// If it is empty, the reader wants to know how it can read the memory directly.
    pub range: Range<usize>,
}

/// A peer's request to unmap a region of its GPU's memory, which must be answered.
pub struct UnmapRequest {
    pub owner: PeerId,
    pub token: u64,
    pub region: u64,
}

/// Pinning one region for one provider.
pub struct PinJob {
    pub provider: usize,
    pub registrar: Arc<dyn Registrar>,
    pub region: Arc<Region>,
}

/// The result of a [`PinJob`].
pub struct Pin {
    pub provider: usize,
    pub region: u64,
    pub pinned: Pinned,
}

impl PinJob {
    pub fn run(self) -> Pin {
        let pinned = self.registrar.pin(&self.region);
        Pin { provider: self.provider, region: self.region.id(), pinned }
    }
}

/// Getting pages, pinning and copying, in that order.
pub struct MemoryJob {
    pub commit: Option<Commit>,
    pub pins: Vec<PinJob>,
    pub purpose: Purpose,
}

/// What a [`MemoryJob`] is for, and so what the machine does when that has run.
pub enum Purpose {
    /// Nothing waits for it.
    Prefault,
    /// Frees the chunks that the arena has given up.
    Free(Arena),
    /// This peer's backlog waits to expose a region.
    Expose(PeerId),
    /// A read waits for its destination.
    Read { id: RequestId, into: BufferMut, segments: SmallVec<[Segment; 1]> },
    /// A receive has matched a tensor that is on this host already. The job takes `from`.
    Copy { id: RequestId, from: Buffer, into: BufferMut },
    /// A lookup waits for its answer. The job puts any `copy` in place of the publication's bytes.
    Lend { reader: PeerId, key: OwnedKey, publication: Publication, copy: Option<BufferMut> },
    /// A lookup waits for a set that its reader cannot map. The job puts a copy in its place.
    LendCopy { reader: PeerId, key: OwnedKey, arena: Arena, found: Result<Publication> },
}

/// The result of a [`MemoryJob`], for the machine.
pub struct MemoryDone {
    pub pins: Vec<Pin>,
    pub purpose: Purpose,
}

impl MemoryJob {
    pub fn of(purpose: Purpose) -> Self {
        Self { commit: None, pins: Vec::new(), purpose }
    }

    pub fn run(self) -> MemoryDone {
        let Self { commit, pins, mut purpose } = self;
        commit.into_iter().for_each(Commit::run);
        let pins = pins.into_iter().map(PinJob::run).collect();
        match &mut purpose {
            Purpose::Free(arena) => arena.free_retired(),
            Purpose::Copy { from, into, .. } => {
                let from = std::mem::take(from);
                copy_piece(into, &from, from.len());
            }
            Purpose::Lend { publication, copy, .. } => {
                if let Some(mut copy) = copy.take() {
                    let original = &mut publication.parcel.buffer;
                    copy_piece(&mut copy, original, original.len());
                    *original = copy.freeze();
                }
            }
            Purpose::LendCopy { arena, found, .. } => {
                let copy = found.clone().and_then(|original| in_chunks(arena, &original));
                *found = copy.context(|| "copying a set for a reader on its publisher's host");
            }
            Purpose::Prefault | Purpose::Expose(_) | Purpose::Read { .. } => {}
        }
        MemoryDone { pins, purpose }
    }
}
