//! An arena's chunks, and where each range of them is when no tensor has it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Waker;

use tensorlane_base::settings::{ARENA_LIMIT, show_bytes};
use tensorlane_base::{Error, Result, error};
use tensorlane_os::{Forks, HUGE_PAGE};
use tensorlane_tensor::Place;
use tensorlane_transport::Region;

use crate::classes::Classes;
use crate::limit::Limit;
use crate::rest::{LARGEST_RESTING, Resting};
use crate::space::FreeSpace;

/// An arena with this many of the smallest chunks adds no other for the sake of resting blocks.
pub const CHUNKS_FOR_REST: usize = 3;

/// How much registered memory a rank has. All figures but the counts are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// Held by tensors, including those that a peer has yet to release or a forked child can read.
    pub in_use: usize,
    /// The most that was ever in use.
    pub peak: usize,
    /// In chunks, whether in use or kept for reuse.
    pub reserved: usize,
    /// The part of `reserved` that the kernel has backed with huge pages.
    #[doc(hidden)]
    pub huge: usize,
    /// The most that may be reserved.
    pub limit: usize,
    /// The number of chunks.
    #[doc(hidden)]
    pub chunks: usize,
    /// The number of chunks ever made. It stands still once a program is warm.
    #[doc(hidden)]
    pub chunks_made: usize,
}

/// Is shown each new chunk, and gives what to keep for as long as the chunk.
pub type OnGrowth = Box<dyn Fn(&Arc<Region>) -> Result<Box<dyn Send>> + Send>;

#[derive(Default)]
pub struct Adoptions {
    pub live: BTreeMap<u64, Arc<Region>>,
    /// Their buffers have gone. Dropping one runs the caller's code, so it is left to a thread that
    /// holds no lock, for as long as there is one.
    pub disowned: Vec<Arc<Region>>,
    pub closed: bool,
}

pub struct Pool {
    pub adoptions: Adoptions,
    /// The regions of the arenas that lend this one their memory.
    pub annexes: BTreeMap<u64, Arc<Region>>,
    pub on_growth: Option<OnGrowth>,
    pub retired: Vec<u64>,
    pub limit: Limit,
    pub node: Option<usize>,
    /// `None` once the arena is closed.
    on_retire: Option<Waker>,
    chunks: BTreeMap<u64, Chunk>,
    classes: Classes<Extent>,
    resting: Resting<Extent>,
    /// Freed blocks, by the forks at which they were live. They still count as in use.
    inherited: BTreeMap<Forks, Vec<Extent>>,
    space: FreeSpace,
    usage: MemoryUsage,
}

struct Chunk {
    _kept: Option<Box<dyn Send>>,
    region: Arc<Region>,
    /// Blocks are carved from the front, and the pages before this have been asked for.
    committed: usize,
    huge: usize,
}

/// A range of a chunk that is not in the free space.
#[derive(Clone, Copy)]
pub struct Extent {
    pub place: Place,
    pub start: NonNull<u8>,
    size: usize,
}

// SAFETY: an extent only names memory; a `Block` decides who may touch it.
unsafe impl Send for Extent {}
// SAFETY: as for `Send`.
unsafe impl Sync for Extent {}

impl Pool {
    pub fn new(limit: Limit, node: Option<usize>, on_retire: Waker) -> Self {
        Self {
            usage: MemoryUsage { limit: limit.bytes, ..Default::default() },
            adoptions: Adoptions::default(),
            annexes: BTreeMap::new(),
            on_growth: None,
            retired: Vec::new(),
            limit,
            node,
            on_retire: Some(on_retire),
            chunks: BTreeMap::new(),
            classes: Classes::new(),
            resting: Resting::new(),
            inherited: BTreeMap::new(),
            space: FreeSpace::default(),
        }
    }

    pub fn chunk(&self, id: u64) -> Option<&Arc<Region>> {
        self.chunks.get(&id).map(|chunk| &chunk.region)
    }

    pub fn usage(&mut self) -> MemoryUsage {
        self.free_inherited();
        self.usage
    }

    #[inline]
    fn is_closed(&self) -> bool {
        self.on_retire.is_none()
    }

    #[inline]
    pub fn take(&mut self, size: usize) -> Result<Extent> {
        let extent = match self.classes.pop(size) {
            Some(extent) => extent,
            None => self.carve(size)?,
        };
        self.usage.in_use += size;
        self.usage.peak = self.usage.peak.max(self.usage.in_use);
        Ok(extent)
    }

    /// Frees a block. One that `is_shared` has been read by another core.
    #[inline]
    pub fn give(&mut self, extent: Extent, is_shared: bool) {
        self.usage.in_use -= extent.size;
        if self.is_closed() {
            self.space.give(extent.place, extent.size);
            return self.retire_if_empty(extent.place.region);
        }
        if !is_shared || extent.size > LARGEST_RESTING {
            return self.recycle(extent);
        }
        self.resting.push(extent.size, extent);
        while let Some(extent) = self.resting.pop_rested() {
            self.recycle(extent);
        }
    }

    /// Frees a block once `forks` have no survivors.
    #[cold]
    pub fn keep_for_children(&mut self, extent: Extent, forks: Forks) {
        if self.is_closed() {
            return self.give(extent, false);
        }
        self.inherited.entry(forks).or_default().push(extent);
    }

    /// Tells the providers to forget a region.
    pub fn retire(&mut self, region: u64) {
        if let Some(waker) = &self.on_retire {
            self.retired.push(region);
            waker.wake_by_ref();
        }
    }

    pub fn close(&mut self) {
        self.on_retire = None;
        self.free_inherited();
        self.free_classes();
        self.free_resting();
        self.retire_empty_chunks();
    }

    fn carve(&mut self, size: usize) -> Result<Extent> {
        let found = if self.is_closed() { None } else { self.find(size) };
        let place = match found {
            Some(place) => place,
            None => self.grow(size)?,
        };
        let chunk = self.chunks.get_mut(&place.region).expect("free space lies in a chunk");
        let end = (place.offset + size).next_multiple_of(HUGE_PAGE);
        if end > chunk.committed {
            let len = end - chunk.committed;
            self.limit.check_cgroups(len).inspect_err(|_| self.space.give(place, size))?;
            if chunk.region.shared().is_some_and(|it| it.make_huge(chunk.committed..end)) {
                chunk.huge += len;
                self.usage.huge += len;
            }
            chunk.committed = end;
        }
        // SAFETY: free space lies within its chunk.
        let start = unsafe { chunk.region.bytes().cast().add(place.offset) };
        Ok(Extent { place, start, size })
    }

    fn find(&mut self, size: usize) -> Option<Place> {
        let is_beside_rest = size <= LARGEST_RESTING && !self.resting.is_empty();
        let found =
            if is_beside_rest { self.take_beside_rest(size) } else { self.space.take(size) };
        found.or_else(|| {
            self.free_inherited();
            self.free_classes();
            self.free_resting();
            self.space.take(size)
        })
    }

    /// Rest is worth a few small chunks. It is not worth a large range, where one small tensor that
    /// lives long would keep the whole chunk from being given up.
    fn take_beside_rest(&mut self, size: usize) -> Option<Place> {
        if let Some(place) = self.space.take_within(size, HUGE_PAGE) {
            return Some(place);
        }
        self.free_classes();
        self.space.take_within(size, HUGE_PAGE).or_else(|| self.grow_for_rest(size))
    }

    fn grow_for_rest(&mut self, size: usize) -> Option<Place> {
        let small = self.chunks.values().filter(|it| it.region.bytes().len() == HUGE_PAGE);
        if small.count() >= CHUNKS_FOR_REST || self.usage.limit - self.usage.reserved < HUGE_PAGE {
            return None;
        }
        self.add_chunk(HUGE_PAGE, size).ok()
    }

    fn free_classes(&mut self) {
        self.classes.drain().for_each(|it| self.space.give(it.place, it.size));
    }

    fn free_resting(&mut self) {
        while let Some(extent) = self.resting.pop() {
            self.space.give(extent.place, extent.size);
        }
    }

    /// Nothing tells us when a child has gone, so we ask before growing and before giving figures.
    fn free_inherited(&mut self) {
        let is_open = !self.is_closed();
        self.inherited.retain(|forks, extents| {
            if is_open && forks.have_survivors() {
                return true;
            }
            for extent in extents {
                self.usage.in_use -= extent.size;
                self.space.give(extent.place, extent.size);
            }
            false
        });
    }

    #[inline]
    fn recycle(&mut self, extent: Extent) {
        if let Err(extent) = self.classes.push(extent.size, extent) {
            self.space.give(extent.place, extent.size);
        }
    }

    /// Adds a chunk with `size` bytes taken at its start.
    fn grow(&mut self, size: usize) -> Result<Place> {
        let needed = size.checked_next_multiple_of(HUGE_PAGE).unwrap_or(usize::MAX);
        if needed <= self.usage.limit {
            self.retire_empty_chunks();
        }
        let room = (self.usage.limit - self.usage.reserved) / HUGE_PAGE * HUGE_PAGE;
        if needed > room {
            return Err(self.no_room(size));
        }
        // Growing by a fraction keeps the number of chunks, and so of descriptors, logarithmic.
        let usual = (self.usage.reserved / 8).next_multiple_of(HUGE_PAGE).min(room);
        // A limit of the process may refuse that and still allow what is needed.
        if usual > needed
            && !self.is_closed()
            && let Ok(place) = self.add_chunk(usual, size)
        {
            return Ok(place);
        }
        self.add_chunk(needed, size)
    }

    #[cold]
    fn no_room(&self, size: usize) -> Error {
        let inherited = match self.inherited.values().flatten().map(|it| it.size).sum() {
            0 => String::new(),
            bytes => format!(", and {} is kept until forked children exit", show_bytes(bytes)),
        };
        let [size, in_use, limit] = [size, self.usage.in_use, self.usage.limit].map(show_bytes);
        error!(
            ResourceExhausted,
            "no room for {size} of registered memory: {in_use} is in use and the limit is {limit} \
             ({}){inherited}; drop tensors, receive those that were sent, or raise {ARENA_LIMIT}",
            self.limit.source
        )
    }

    fn add_chunk(&mut self, len: usize, size: usize) -> Result<Place> {
        // Registering a chunk with a device allocates all its pages.
        self.limit.check_cgroups(len)?;
        let region = Arc::new(Region::new(len)?);
        if let Some((memory, node)) = region.shared().zip(self.node) {
            // Containers often forbid this. Pages then follow the thread that first touches them.
            let _ = memory.prefer_node(node);
        }
        let _kept = self.on_growth.as_ref().map(|keep| keep(&region)).transpose()?;
        let place = Place { region: region.id(), offset: 0 };
        if len > size {
            self.space.give(Place { offset: size, ..place }, len - size);
        }
        self.chunks.insert(region.id(), Chunk { _kept, region, committed: 0, huge: 0 });
        self.usage.reserved += len;
        self.usage.chunks += 1;
        self.usage.chunks_made += 1;
        Ok(place)
    }

    /// An empty chunk is kept for reuse until a request comes that it is too small for.
    fn retire_empty_chunks(&mut self) {
        Vec::from_iter(self.chunks.keys().copied())
            .into_iter()
            .for_each(|id| self.retire_if_empty(id));
    }

    #[cold]
    fn retire_if_empty(&mut self, id: u64) {
        let len = self.chunks[&id].region.bytes().len();
        if !self.space.take_whole(id, len) {
            return;
        }
        self.usage.reserved -= len;
        self.usage.huge -= self.chunks.remove(&id).map_or(0, |chunk| chunk.huge);
        self.usage.chunks -= 1;
        // An annex's regions are retired by the arena that it lends them to.
        if self.on_growth.is_none() {
            self.retire(id);
        }
    }
}
