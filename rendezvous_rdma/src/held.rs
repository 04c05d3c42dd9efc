//! What a rank keeps unchanged for its readers.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{Result, Wait};
use tensorlane_gpu::GpuBuffer;
use tensorlane_tensor::{Buffer, Place, Tensor};

use crate::parcel::Parcel;

/// The memory behind one offer.
pub enum Held {
    Host(Buffer),
    /// A set's manifest, and the tensors that it lists.
    Set(Buffer, Arc<Set>),
    Gpu(Arc<dyn GpuMemory>),
    /// The provider has the bytes, as the loan with this id.
    Loan(u64),
}

impl Held {
    /// What it keeps of a GPU's memory.
    pub fn gpu_memory(&self) -> Option<&Arc<dyn GpuMemory>> {
        match self {
            Self::Gpu(memory) => Some(memory),
            Self::Set(_, set) => set.on_gpu.as_ref(),
            Self::Host(_) | Self::Loan(_) => None,
        }
    }
}

/// A GPU's memory, with the event at which it is ready. The machine only holds it: the methods that
/// may wait for CUDA are called by a [`Job`](crate::job::Job).
pub trait GpuMemory: Send + Sync {
    fn place(&self) -> Place;

    fn byte_len(&self) -> usize;

    /// Whether the kernels that write it have finished.
    fn is_written(&self) -> bool;

    fn wait_until_written(&self, wait: Wait<'_>) -> Result<()>;

    /// Copies some of it to the host.
    fn read(&self, range: Range<usize>, into: &mut [u8]) -> Result<()>;

    /// A handle by which another process on this host can map the allocation that it is in.
    fn export(&self) -> Result<Vec<u8>>;

    /// Its bytes, for this rank's own copies. A simulation has none.
    fn buffer(&self) -> Option<&GpuBuffer> {
        None
    }
}

/// What a published name stands for.
#[derive(Clone)]
pub struct Publication {
    /// The tensor, or the set's manifest.
    pub parcel: Parcel,
    pub set: Option<Arc<Set>>,
}

/// Which publication of a set it is.
#[derive(Clone, Copy)]
pub struct Edition {
    pub version: u64,
    /// A random number.
    pub id: u64,
    /// How many versions are to stay published, with this one.
    pub keep: usize,
}

pub struct Set {
    pub edition: Edition,
    /// Those on the host. They are in registered memory, and in the manifest's order.
    pub tensors: Vec<Tensor>,
    /// The one block that has the others.
    pub on_gpu: Option<Arc<dyn GpuMemory>>,
    /// The regions that the host's tensors are in.
    pub regions: Vec<u64>,
    /// False if any is in a caller's own memory, which a peer on this host cannot map.
    pub is_in_chunks: bool,
    /// For such peers. It is made when the first of them asks.
    pub copy_in_chunks: Mutex<Option<Publication>>,
}

impl Publication {
    pub fn version(&self) -> Option<u64> {
        self.set.as_ref().map(|set| set.edition.version)
    }

    /// Every region that a reader needs.
    pub fn regions(&self) -> impl Iterator<Item = u64> {
        let in_set = self.set.iter().flat_map(|set| &set.regions).copied();
        in_set.chain(self.parcel.buffer.place().map(|place| place.region))
    }
}
