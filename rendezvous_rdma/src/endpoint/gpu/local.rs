//! A rank's own GPU.

use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Context, ErrorKind, Rank, Result, Settings, Wait};
use tensorlane_gpu::{Gpu, GpuAllocator, GpuBuffer};
use tensorlane_memory_registry::{Arena, DeviceArena, MemoryUsage, PinnedArena};

use super::choice::GpuChoice;
use super::paths::{GpuPath, Paths};

/// How often an allocation that waits for room tries again.
const RETRY: Duration = Duration::from_micros(200);

/// The GPU that a rank was given, and its memory.
pub struct LocalGpu {
    /// The GPU.
    pub device: Arc<Gpu>,
    /// Its own memory.
    pub arena: Arc<DeviceArena>,
    /// Host memory that it copies at full speed, and that peers can read.
    pub pinned: PinnedArena,
    pub(super) paths: Paths,
    /// Each send or copy that will give its block back by itself has a clone.
    pub(super) in_flight: Arc<()>,
    /// How long an allocation waits while none of those ends.
    patience: Duration,
}

/// The GPU's arena for a call that can wait. When that is full, it waits for kernels and receivers.
pub struct GpuMemoryFor<'a> {
    gpu: &'a LocalGpu,
    wait: Wait<'a>,
}

impl GpuAllocator for GpuMemoryFor<'_> {
    fn allocate(&self, len: usize) -> Result<GpuBuffer> {
        self.allocate_idle(len)
    }

    fn allocate_idle(&self, len: usize) -> Result<GpuBuffer> {
        let Self { gpu, wait } = *self;
        let mut fewest = usize::MAX;
        let mut since = Instant::now();
        loop {
            // It is counted first, so that a block that comes back meanwhile is not missed.
            let in_flight = Arc::strong_count(&gpu.in_flight) - 1;
            if in_flight < fewest {
                fewest = in_flight;
                since = Instant::now();
            }
            let may_wait =
                in_flight > 0 && since.elapsed() < gpu.patience && gpu.arena.could_hold(len);
            match gpu.arena.try_allocate_idle(len) {
                Ok(Some(block)) => return Ok(block),
                Ok(None) => {}
                Err(error) if may_wait && error.kind() == ErrorKind::ResourceExhausted => {}
                Err(error) => return Err(error),
            }
            thread::sleep(RETRY);
            wait.poll();
            wait.check().context(|| format!("waiting for {} on the GPU", show_bytes(len)))?;
        }
    }
}

impl LocalGpu {
    /// Its arena, for a call that may `wait` for room.
    pub fn memory<'a>(&'a self, wait: Wait<'a>) -> GpuMemoryFor<'a> {
        GpuMemoryFor { gpu: self, wait }
    }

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

    pub fn ordinal(&self) -> Result<usize> {
        self.if_open().map_or_else(|| self.choice.ordinal(), |gpu| Ok(gpu.device.ordinal()))
    }

    /// `recall` is as for [`DeviceArena::new`].
    pub fn open(
        &self,
        main: &Arena,
        settings: &Settings,
        recall: impl Fn(u64) -> bool + Send + Sync + 'static,
    ) -> Result<&LocalGpu> {
        let open = || {
            let device = Gpu::open(self.choice.ordinal()?)?;
            let arena =
                DeviceArena::new(device.clone(), main.clone(), settings.gpu_limit, recall)?.into();
            let pinned = PinnedArena::new(device.clone(), main.clone());
            Ok(LocalGpu {
                device,
                arena,
                pinned,
                paths: Paths::default(),
                in_flight: Arc::new(()),
                patience: settings.peer_timeout,
            })
        };
        self.opened.get_or_init(open).as_ref().map_err(Clone::clone)
    }
}
