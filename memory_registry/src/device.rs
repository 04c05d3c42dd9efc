//! An arena of a GPU's memory.
//!
//! Kernels may still be using a block when its last holder drops it. The next kernel can have it at
//! once, being behind them in the stream. A copy or a NIC can have it only when the stream has passed
//! an event that was recorded after the drop.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tensorlane_base::settings::{GPU_LIMIT, show_bytes};
use tensorlane_base::{ErrorKind, Result, ensure, error};
use tensorlane_gpu::{Allocation, CudaEvent, Gpu, GpuAllocator, GpuBuffer};
use tensorlane_os::Origin;
use tensorlane_tensor::Place;
use tensorlane_transport::{DeviceMemory, Region};

use crate::annex::Annex;
use crate::classes::block_size;
use crate::space::FreeSpace;
use crate::{Arena, GpuExports, MemoryUsage};

/// What CUDA aligns its own allocations to, and cuBLAS works best with.
const ALIGN: usize = 256;
/// A GPU's page. The driver puts anything smaller in a page with others, which IPC would expose.
const PAGE: usize = 2 << 20;
/// The longest wait for NICs to give up a chunk.
const LETTING_GO: Duration = Duration::from_secs(1);

/// A block's place and size.
type Extent = (Place, usize);

/// Has the processes that have mapped a region unmap it, and says whether they all have.
type Recall = Box<dyn Fn(u64) -> bool + Send + Sync>;

/// An allocator of a GPU's memory. Its buffers may outlive it.
pub struct DeviceArena {
    gpu: Arc<Gpu>,
    /// It makes the chunks known to providers.
    main: Arena,
    pool: Mutex<Pool>,
    dropped: Arc<Dropped>,
    exports: Arc<GpuExports>,
    recall: Recall,
}

/// Blocks are dropped under other locks, so all that a drop does is to come here.
struct Dropped(Origin, Mutex<Vec<Extent>>);

struct Pool {
    chunks: BTreeMap<u64, (Arc<Allocation>, Annex)>,
    idle: FreeSpace,
    /// Dropped blocks that kernels may still use, in the order of their events.
    awaiting_event: VecDeque<(CudaEvent, Vec<Extent>)>,
    /// Its `in_use` counts what is in `Dropped` too.
    usage: MemoryUsage,
    is_closed: bool,
}

impl Pool {
    fn free_empty_chunks(&mut self, recall: &Recall) {
        let mut empty = Vec::new();
        self.chunks.retain(|&id, (allocation, _)| {
            let len = allocation.extent().1;
            if !self.idle.take_whole(id, len) {
                return true;
            }
            if allocation.is_exported() && !recall(id) {
                self.idle.give(Place { region: id, offset: 0 }, len);
                return true;
            }
            allocation.end_export();
            empty.push(allocation.clone());
            false
        });
        self.usage.reserved -= empty.iter().map(|it| it.extent().1).sum::<usize>();
        self.usage.chunks = self.chunks.len();
        // Providers let go on another thread, which must not be the one that waits for the device.
        let start = Instant::now();
        while empty.iter().any(|it| Arc::strong_count(it) > 1) && start.elapsed() < LETTING_GO {
            thread::sleep(LETTING_GO / 1000);
        }
    }
}

struct Chunk(Arc<Allocation>);

impl DeviceMemory for Chunk {
    fn extent(&self) -> (u64, usize) {
        self.0.extent()
    }

    fn dmabuf(&self) -> Option<OwnedFd> {
        self.0.dmabuf().ok()
    }
}

struct Block(Extent, Arc<Dropped>);

impl Drop for Block {
    fn drop(&mut self) {
        if !self.1.0.is_inherited() {
            self.1.1.lock().push(self.0);
        }
    }
}

fn take_size(extents: &mut Vec<Extent>, size: usize) -> Option<Place> {
    extents.iter().rposition(|it| it.1 == size).map(|at| extents.swap_remove(at).0)
}

impl DeviceArena {
    /// An empty arena that may grow to `limit` bytes, or else to the size of the GPU's memory.
    ///
    /// Before it frees a chunk that other processes have mapped, it gives `recall` the region's id. That
    /// says whether they have all unmapped it.
    pub fn new(
        gpu: Arc<Gpu>,
        main: Arena,
        limit: Option<usize>,
        recall: impl Fn(u64) -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        let usage = MemoryUsage { limit: limit.unwrap_or(gpu.memory()?.1), ..Default::default() };
        let pool = Pool {
            chunks: BTreeMap::new(),
            idle: FreeSpace::default(),
            awaiting_event: VecDeque::new(),
            usage,
            is_closed: false,
        };
        let dropped = Arc::new(Dropped(Origin::here(), Mutex::default()));
        let exports = GpuExports::new();
        Ok(Self { gpu, main, pool: Mutex::new(pool), dropped, exports, recall: Box::new(recall) })
    }

    /// The GPU whose memory it is.
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// Its blocks that other libraries are using.
    pub fn exports(&self) -> &Arc<GpuExports> {
        &self.exports
    }

    /// The present figures; all zero in a forked child.
    pub fn usage(&self) -> MemoryUsage {
        if self.dropped.0.is_inherited() {
            return MemoryUsage::default();
        }
        let pool = self.pool.lock();
        MemoryUsage { in_use: self.in_use(&pool), ..pool.usage }
    }

    /// Lets go of every chunk, so that each is freed with its last buffer. No block is reused from now
    /// on: each later one is an allocation of its own.
    pub fn close(&self) {
        if self.dropped.0.is_inherited() {
            return;
        }
        let mut pool = self.pool.lock();
        pool.is_closed = true;
        pool.awaiting_event.clear();
        pool.chunks.clear();
        pool.usage.reserved = 0;
        pool.usage.chunks = 0;
    }

    fn in_use(&self, pool: &Pool) -> usize {
        pool.usage.in_use - self.dropped.1.lock().iter().map(|it| it.1).sum::<usize>()
    }

    /// Whether its limit allows a block of `len` bytes.
    pub fn could_hold(&self, len: usize) -> bool {
        len <= self.pool.lock().usage.limit
    }

    /// As [`allocate_idle`](GpuAllocator::allocate_idle), but gives `None` where that would wait for kernels.
    pub fn try_allocate_idle(&self, len: usize) -> Result<Option<GpuBuffer>> {
        self.try_take(len, false)
    }

    fn take(&self, len: usize, is_for_kernels: bool) -> Result<GpuBuffer> {
        let start = Instant::now();
        loop {
            match self.try_take(len, is_for_kernels)? {
                Some(block) => return Ok(block),
                None => tensorlane_gpu::pause(start.elapsed()),
            }
        }
    }

    fn try_take(&self, len: usize, is_for_kernels: bool) -> Result<Option<GpuBuffer>> {
        let is_ours = !self.dropped.0.is_inherited();
        ensure!(is_ours, FailedPrecondition, "a forked child cannot use its parent's GPU");
        let size = block_size(len).and_then(|it| it.checked_next_multiple_of(ALIGN));
        let size = size.unwrap_or(usize::MAX);
        let mut pool = self.pool.lock();
        if pool.is_closed {
            let place = Place { region: 0, offset: 0 };
            return Allocation::new(&self.gpu, size)?.part(place, len, ()).map(Some);
        }
        let warm = if is_for_kernels { take_size(&mut self.dropped.1.lock(), size) } else { None };
        let place = match warm {
            Some(place) => place,
            None => {
                let Some(place) = self.carve(&mut pool, size, is_for_kernels)? else {
                    return Ok(None);
                };
                pool.usage.in_use += size;
                place
            }
        };
        pool.usage.peak = pool.usage.peak.max(self.in_use(&pool));
        let block = Block((place, size), self.dropped.clone());
        pool.chunks[&place.region].0.part(place, len, block).map(Some)
    }

    /// `None` if there is no room, but kernels have yet to finish with some blocks.
    fn carve(&self, pool: &mut Pool, size: usize, is_for_kernels: bool) -> Result<Option<Place>> {
        let awaits_exports = self.exports.sweep(&self.gpu)?;
        self.sweep(pool)?;
        let mut awaiting_event = pool.awaiting_event.iter_mut().filter(|_| is_for_kernels);
        let found = awaiting_event.find_map(|it| take_size(&mut it.1, size));
        if let Some(place) = found.or_else(|| pool.idle.take(size)) {
            return Ok(Some(place));
        }
        // Growing by a fraction keeps the number of chunks, and so of registrations, logarithmic.
        if let Some(place) = self.grow(pool, size, pool.usage.reserved / 8)? {
            return Ok(Some(place));
        }
        if awaits_exports || !pool.awaiting_event.is_empty() {
            return Ok(None);
        }
        pool.free_empty_chunks(&self.recall);
        self.grow(pool, size, 0)?.map(Some).ok_or_else(|| {
            let (free, total) = self.gpu.memory().unwrap_or_default();
            let MemoryUsage { reserved, limit, .. } = pool.usage;
            let [size, in_use, reserved, limit, free, total] =
                [size, self.in_use(pool), reserved, limit, free, total].map(show_bytes);
            error!(
                ResourceExhausted,
                "no room for {size} on the GPU: this rank's tensors hold {in_use} of the {reserved} \
                 that it has reserved, its limit is {limit} ({GPU_LIMIT}), and {free} of the GPU's \
                 {total} is free"
            )
        })
    }

    /// Records an event behind the blocks that have been dropped, and frees those whose event has been passed.
    fn sweep(&self, pool: &mut Pool) -> Result<()> {
        let mut passed = std::mem::take(&mut *self.dropped.1.lock());
        pool.usage.in_use -= passed.iter().map(|it| it.1).sum::<usize>();
        if !passed.is_empty()
            && let Some(event) = self.gpu.compute().record()?
        {
            pool.awaiting_event.push_back((event, std::mem::take(&mut passed)));
        }
        while pool.awaiting_event.front().map_or(Ok(false), |it| it.0.is_complete())? {
            passed.extend(pool.awaiting_event.pop_front().into_iter().flat_map(|it| it.1));
        }
        passed.into_iter().for_each(|(place, size)| pool.idle.give(place, size));
        Ok(())
    }

    /// Adds a chunk of about `usual` bytes with `size` taken at its start, if there is room.
    fn grow(&self, pool: &mut Pool, size: usize, usual: usize) -> Result<Option<Place>> {
        let room = (pool.usage.limit - pool.usage.reserved) / PAGE * PAGE;
        if size > room {
            return Ok(None);
        }
        let len = usual.clamp(size, room).next_multiple_of(PAGE);
        let allocation = match Allocation::new(&self.gpu, len) {
            Err(error) if error.kind() == ErrorKind::ResourceExhausted => return Ok(None),
            allocation => allocation?,
        };
        let region = Arc::new(Region::on_device(Chunk(allocation.clone())));
        let place = Place { region: region.id(), offset: 0 };
        if len > size {
            pool.idle.give(Place { offset: size, ..place }, len - size);
        }
        pool.chunks.insert(region.id(), (allocation, Annex::new(&self.main, &region)));
        pool.usage.reserved += len;
        pool.usage.chunks += 1;
        pool.usage.chunks_made += 1;
        Ok(Some(place))
    }
}

impl GpuAllocator for DeviceArena {
    fn allocate(&self, len: usize) -> Result<GpuBuffer> {
        self.take(len, true)
    }

    fn allocate_idle(&self, len: usize) -> Result<GpuBuffer> {
        self.take(len, false)
    }
}
