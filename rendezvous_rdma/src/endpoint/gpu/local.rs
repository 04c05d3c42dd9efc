//! A rank's own GPU.

use std::sync::{Arc, OnceLock};

use tensorlane_base::{Rank, Result};
use tensorlane_gpu::Gpu;
use tensorlane_memory_registry::{Arena, DeviceArena, MemoryUsage, PinnedArena};

use super::choice::GpuChoice;
use super::paths::{GpuPath, Paths};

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

    /// Takes note that a collective's elements have come from these ranks' GPUs by way of their hosts.
    pub fn note_collective_on_host(&self, members: &[Rank]) {
        self.paths.note_path(members, GpuPath::Staged, "such a collective runs on the host");
    }

    pub(crate) fn counters(&self) -> impl Iterator<Item = (String, u64)> {
        let MemoryUsage { in_use, peak, reserved, .. } = self.arena.usage();
        let arena = [("gpu.in_use", in_use), ("gpu.peak", peak), ("gpu.reserved", reserved)];
        self.paths.counters().chain(arena.map(|(name, bytes)| (name.into(), bytes as u64)))
    }

    pub(crate) fn close(&self) {
        self.paths.clear();
        self.pinned.close();
        self.arena.close();
    }
}

/// A [`LocalGpu`] that is opened when it is first asked for.
pub struct LazyGpu {
    choice: GpuChoice,
    opened: OnceLock<Result<LocalGpu>>,
}

impl LazyGpu {
    pub fn new(choice: GpuChoice) -> Self {
        Self { choice, opened: OnceLock::new() }
    }

    pub fn if_open(&self) -> Option<&LocalGpu> {
        self.opened.get()?.as_ref().ok()
    }

    /// `recall` is as for [`DeviceArena::new`].
    pub fn open(
        &self,
        main: &Arena,
        limit: Option<usize>,
        recall: impl Fn(u64) -> bool + Send + Sync + 'static,
    ) -> Result<&LocalGpu> {
        let open = || {
            let device = Gpu::open(self.choice.ordinal()?)?;
            let arena = DeviceArena::new(device.clone(), main.clone(), limit, recall)?.into();
            let pinned = PinnedArena::new(device.clone(), main.clone());
            Ok(LocalGpu { device, arena, pinned, paths: Paths::default() })
        };
        self.opened.get_or_init(open).as_ref().map_err(Clone::clone)
    }
}
