//! A rank's own GPU.

use std::sync::{Arc, OnceLock};

use tensorlane_base::{ErrorKind, Rank, Result, error};
use tensorlane_gpu::Gpu;
use tensorlane_memory_registry::{Arena, DeviceArena, PinnedArena};

use super::paths::{GpuPath, Paths};

/// The GPU of a rank that is `place`-th on a host where hwloc sees none, as in some sandboxes.
pub fn unlisted(place: usize) -> Option<String> {
    let all = tensorlane_gpu::visible_gpus().ok()?;
    all.iter().cycle().nth(place).cloned()
}

/// The GPU that a rank was given, and its memory.
pub struct LocalGpu {
    /// The GPU.
    pub device: Arc<Gpu>,
    /// Its own memory.
    pub arena: Arc<DeviceArena>,
    /// Host memory that it copies at full speed, and that peers can read.
    pub pinned: PinnedArena,
    pub(super) paths: Paths,
}

impl LocalGpu {
    /// How the last tensor came from the GPU of `owner`, and why by that path.
    pub fn path_from(&self, owner: Rank) -> Option<(GpuPath, String)> {
        self.paths.last_from(owner)
    }

    pub(crate) fn counters(&self) -> impl Iterator<Item = (String, u64)> {
        self.paths.counters()
    }

    pub(crate) fn close(&self) {
        self.paths.clear();
        self.pinned.close();
        self.arena.close();
    }
}

/// A [`LocalGpu`] that is opened when it is first asked for.
pub struct LazyGpu {
    /// Its PCI address, with this rank's place among its host's.
    address: Option<(String, usize)>,
    opened: OnceLock<Result<LocalGpu>>,
}

impl LazyGpu {
    pub fn new(address: Option<(String, usize)>) -> Self {
        Self { address, opened: OnceLock::new() }
    }

    pub fn if_open(&self) -> Option<&LocalGpu> {
        self.opened.get()?.as_ref().ok()
    }

    pub fn open(&self, main: &Arena, limit: Option<usize>) -> Result<&LocalGpu> {
        let open = || {
            let device = self.open_device()?;
            let arena = DeviceArena::new(device.clone(), main.clone(), limit)?.into();
            let pinned = PinnedArena::new(device.clone(), main.clone());
            Ok(LocalGpu { device, arena, pinned, paths: Paths::default() })
        };
        self.opened.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    fn open_device(&self) -> Result<Arc<Gpu>> {
        let Some((address, place)) = &self.address else {
            tensorlane_gpu::visible_gpus()?;
            return Err(error!(
                FailedPrecondition,
                "it was given none; see `tensorlane topo`, and CUDA_VISIBLE_DEVICES"
            ));
        };
        match Gpu::open(address) {
            // CUDA numbers GPUs of different models fastest first, and topology by address.
            Err(why) if why.kind() == ErrorKind::NotFound => {
                Gpu::open(&unlisted(*place).ok_or(why)?)
            }
            opened => opened,
        }
    }
}
