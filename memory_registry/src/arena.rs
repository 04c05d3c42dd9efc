//! Chunks, the blocks carved from them, and the limit on both.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use parking_lot::Mutex;
use tensorlane_base::settings::{ARENA_LIMIT, show_bytes};
use tensorlane_base::{Result, ensure, error};
use tensorlane_os::{HUGE_PAGE, Origin};
use tensorlane_tensor::{Allocator, BufferMut, Memory, Place};
use tensorlane_verbs::Region;

use crate::adopted::Adoptions;
use crate::classes::{Classes, block_size};
use crate::rest::{LARGEST_RESTING, Resting};
use crate::space::FreeSpace;

/// An arena with this many of the smallest chunks adds no other for the sake of resting blocks.
const CHUNKS_FOR_REST: usize = 3;

/// How much registered memory a rank has. All figures but the counts are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// Held by tensors, including those that a peer has yet to release.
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

/// A kind of region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// The arena's own memory, which every transport can offer.
    Chunk,
    /// A caller's, which peers on this host cannot map.
    Adopted,
}

/// Is shown each new chunk, and gives what to keep for as long as the chunk.
pub(crate) type OnGrowth = Box<dyn Fn(&Arc<Region>) -> Result<Box<dyn Send>> + Send>;

/// An allocator of registered memory. Clones share it, and its buffers may outlive them all.
#[derive(Clone)]
pub struct Arena(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub origin: Origin,
    pub on_retire: Waker,
    pub pool: Mutex<Pool>,
}

pub(crate) struct Pool {
    pub adoptions: Adoptions,
    /// The regions of the arenas that lend this one their memory.
    pub annexes: BTreeMap<u64, Arc<Region>>,
    pub on_growth: Option<OnGrowth>,
    chunks: BTreeMap<u64, Chunk>,
    classes: Classes<Extent>,
    resting: Resting<Extent>,
    space: FreeSpace,
    pub retired: Vec<u64>,
    usage: MemoryUsage,
    pub node: Option<usize>,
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
struct Extent {
    place: Place,
    start: NonNull<u8>,
    size: usize,
}

// SAFETY: an extent only names memory; a `Block` decides who may touch it.
unsafe impl Send for Extent {}
// SAFETY: as for `Send`.
unsafe impl Sync for Extent {}

impl Arena {
    /// An empty arena that may grow to `limit` bytes, or else to the size of the machine's memory.
    /// Its pages come from the NUMA node `node`, if one is given.
    /// It wakes `on_retire` when [`take_retired`](Self::take_retired) has something to give.
    pub fn new(limit: Option<usize>, node: Option<usize>, on_retire: Waker) -> Self {
        let machine = || {
            let info = rustix::system::sysinfo();
            info.totalram as usize * info.mem_unit as usize
        };
        let pool = Pool {
            adoptions: Adoptions::default(),
            annexes: BTreeMap::new(),
            on_growth: None,
            chunks: BTreeMap::new(),
            classes: Classes::new(),
            resting: Resting::new(),
            space: FreeSpace::default(),
            retired: Vec::new(),
            node,
            usage: MemoryUsage { limit: limit.unwrap_or_else(machine), ..Default::default() },
        };
        Self(Arc::new(Shared { origin: Origin::here(), on_retire, pool: Mutex::new(pool) }))
    }

    /// The region with this id, if it is this arena's.
    pub fn region(&self, id: u64) -> Option<Arc<Region>> {
        let pool = self.0.pool.lock();
        let own = pool.chunks.get(&id).map(|chunk| &chunk.region);
        own.or(pool.adoptions.live.get(&id)).or(pool.annexes.get(&id)).cloned()
    }

    /// Which kind of this arena's regions `place` is in, if any.
    pub fn home(&self, place: Option<Place>) -> Option<Home> {
        let (region, pool) = (place?.region, self.0.pool.lock());
        if pool.chunks.contains_key(&region) || pool.annexes.contains_key(&region) {
            return Some(Home::Chunk);
        }
        pool.adoptions.live.contains_key(&region).then_some(Home::Adopted)
    }

    /// The ids of regions given up since the last call, for providers to deregister.
    pub fn take_retired(&self) -> Vec<u64> {
        std::mem::take(&mut self.0.pool.lock().retired)
    }

    /// The present figures; all zero in a forked child.
    pub fn usage(&self) -> MemoryUsage {
        if self.0.origin.is_inherited() { MemoryUsage::default() } else { self.0.pool.lock().usage }
    }
}

impl Allocator for Arena {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        let forked = self.0.origin.is_inherited();
        ensure!(!forked, FailedPrecondition, "a forked child cannot use its parent's job");
        let size = block_size(len).unwrap_or(usize::MAX);
        let mut pool = self.0.pool.lock();
        let extent = match pool.classes.pop(size) {
            Some(extent) => extent,
            None => pool.carve(size, &self.0.on_retire)?,
        };
        pool.usage.in_use += size;
        pool.usage.peak = pool.usage.peak.max(pool.usage.in_use);
        let arena = ManuallyDrop::new(self.0.clone());
        Ok(BufferMut::owning(Block { extent, len, is_shared: AtomicBool::new(false), arena }))
    }
}

impl Pool {
    fn carve(&mut self, size: usize, on_retire: &Waker) -> Result<Extent> {
        let is_beside_rest = size <= LARGEST_RESTING && !self.resting.is_empty();
        let found =
            if is_beside_rest { self.take_beside_rest(size) } else { self.space.take(size) };
        let found = found.or_else(|| {
            self.free_classes();
            while let Some(extent) = self.resting.pop() {
                self.space.give(extent.place, extent.size);
            }
            self.space.take(size)
        });
        let place = match found {
            Some(place) => place,
            None => self.grow(size, on_retire)?,
        };
        let chunk = self.chunks.get_mut(&place.region).expect("free space lies in a chunk");
        let end = (place.offset + size).next_multiple_of(HUGE_PAGE);
        if end > chunk.committed {
            if chunk.region.shared().is_some_and(|it| it.make_huge(chunk.committed..end)) {
                chunk.huge += end - chunk.committed;
                self.usage.huge += end - chunk.committed;
            }
            chunk.committed = end;
        }
        // SAFETY: free space lies within its chunk.
        let start = unsafe { chunk.region.bytes().cast().add(place.offset) };
        Ok(Extent { place, start, size })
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

    #[inline]
    fn recycle(&mut self, extent: Extent) {
        if let Err(extent) = self.classes.push(extent.size, extent) {
            self.space.give(extent.place, extent.size);
        }
    }

    /// Adds a chunk with `size` bytes taken at its start.
    fn grow(&mut self, size: usize, on_retire: &Waker) -> Result<Place> {
        let MemoryUsage { limit, in_use, .. } = self.usage;
        let needed = size.checked_next_multiple_of(HUGE_PAGE).unwrap_or(usize::MAX);
        if needed <= limit {
            self.retire_empty_chunks(on_retire);
        }
        let room = (limit - self.usage.reserved) / HUGE_PAGE * HUGE_PAGE;
        if needed > room {
            let [size, in_use, limit] = [size, in_use, limit].map(show_bytes);
            return Err(error!(
                ResourceExhausted,
                "no room for {size} of registered memory: {in_use} is in use and the limit is \
                 {limit}; drop tensors, receive those that were sent, or raise {ARENA_LIMIT}"
            ));
        }
        // Growing by a fraction keeps the number of chunks, and so of descriptors, logarithmic.
        let len = (self.usage.reserved / 8).next_multiple_of(HUGE_PAGE).clamp(needed, room);
        self.add_chunk(len, size)
    }

    fn add_chunk(&mut self, len: usize, size: usize) -> Result<Place> {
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
    fn retire_empty_chunks(&mut self, on_retire: &Waker) {
        self.chunks.retain(|&id, chunk| {
            let len = chunk.region.bytes().len();
            let empty = self.space.take_whole(id, len);
            if empty {
                self.usage.reserved -= len;
                self.usage.huge -= chunk.huge;
                self.usage.chunks -= 1;
                // An annex's regions are retired by the arena that it lends them to.
                self.retired.extend(self.on_growth.is_none().then_some(id));
                on_retire.wake_by_ref();
            }
            !empty
        });
    }
}

struct Block {
    extent: Extent,
    len: usize,
    is_shared: AtomicBool,
    arena: ManuallyDrop<Arc<Shared>>,
}

// SAFETY: an extent is in the free space, in a class, at rest or in one block, never two of these.
// Its chunk was zeroed, and stays mapped while the arena lives and any of the chunk is taken.
unsafe impl Memory for Block {
    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.extent.start, self.len)
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn place(&self) -> Option<Place> {
        Some(self.extent.place)
    }

    fn note_shared(&self) {
        self.is_shared.store(true, Relaxed);
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.arena.origin.is_inherited() {
            return;
        }
        // SAFETY: the field is not used again.
        let arena = unsafe { ManuallyDrop::take(&mut self.arena) };
        let mut pool = arena.pool.lock();
        pool.usage.in_use -= self.extent.size;
        if !*self.is_shared.get_mut() || self.extent.size > LARGEST_RESTING {
            return pool.recycle(self.extent);
        }
        pool.resting.push(self.extent.size, self.extent);
        while let Some(extent) = pool.resting.pop_rested() {
            pool.recycle(extent);
        }
    }
}

#[cfg(test)]
mod tests {
    use tensorlane_base::ErrorKind;
    use tensorlane_tensor::Buffer;

    use super::*;

    const MIB: usize = 1 << 20;

    fn arena(limit: usize) -> Arena {
        Arena::new(Some(limit), None, Waker::noop().clone())
    }

    #[test]
    fn random_blocks_never_overlap_and_all_come_back() {
        let (arena, mut rng) = (arena(256 * MIB), fastrand::Rng::with_seed(1));
        let mut live: Vec<(u8, Buffer)> = Vec::new();
        for round in 0..5000 {
            if live.len() == 100 || (rng.u8(..5) < 2 && !live.is_empty()) {
                let (mark, buffer) = live.swap_remove(rng.usize(..live.len()));
                assert!(buffer.iter().all(|&byte| byte == mark));
            } else {
                let scale = rng.u32(..22);
                let mut buffer = arena.allocate(rng.usize(..=1 << scale)).unwrap();
                assert_eq!(buffer.as_ptr().addr() % 64, 0);
                buffer.fill(round as u8);
                let buffer = buffer.freeze();
                rng.bool().then(|| buffer.note_shared());
                live.push((round as u8, buffer));
            }
        }
        drop(live);
        assert_eq!(arena.usage().in_use, 0);
        assert!(arena.allocate(256 * MIB).is_ok(), "every chunk is whole again");
    }

    #[test]
    fn a_warm_arena_makes_no_more_chunks() {
        let arena = arena(256 * MIB);
        let round = || [8, 5000, MIB, 9 * MIB].map(|len| arena.allocate(len).unwrap());
        (0..3).for_each(|_| drop(round()));
        let warm = arena.usage();
        (0..100).for_each(|_| drop(round()));
        assert_eq!(arena.usage(), warm);
    }

    /// Where a block was that is shared and then dropped.
    fn share(arena: &Arena, len: usize) -> usize {
        let buffer = arena.allocate(len).unwrap().freeze();
        buffer.note_shared();
        buffer.as_ptr().addr()
    }

    #[test]
    fn a_shared_block_rests_and_any_other_is_reused_at_once() {
        let arena = arena(256 * MIB);
        let places: Vec<_> = (0..100).map(|_| share(&arena, MIB / 16)).collect();
        assert!(!places[1..32].contains(&places[0]) && places[..68] == places[32..]);
        let plain = || arena.allocate(MIB / 16).unwrap().as_ptr().addr();
        assert_eq!((plain(), arena.usage().in_use), (plain(), 0));
    }

    #[test]
    fn rest_never_costs_an_error_or_a_large_chunk() {
        let small = arena(2 * MIB);
        (0..50).for_each(|round| _ = share(&small, MIB / (1 + round % 5)));
        let roomy = arena(256 * MIB);
        drop(roomy.allocate(64 * MIB));
        share(&roomy, 4096);
        drop(roomy.allocate(64 * MIB));
        assert_eq!(roomy.usage().chunks_made, 1);
    }

    #[test]
    fn rest_pushes_no_small_tensor_into_a_large_chunk_and_takes_few_chunks() {
        let arena = arena(128 * MIB);
        let mut held = vec![arena.allocate(64).unwrap()];
        drop(arena.allocate(64 * MIB));
        (0..100).for_each(|_| _ = share(&arena, MIB / 16));
        held.push(arena.allocate(100 << 10).unwrap());
        assert!(arena.allocate(100 * MIB).is_ok());
        for _ in 0..100 {
            share(&arena, MIB / 16);
            held.push(arena.allocate(MIB / 2).unwrap());
        }
        assert!(arena.usage().chunks <= CHUNKS_FOR_REST + 1);
    }

    #[test]
    fn a_full_arena_names_its_limit_and_recovers() {
        let arena = arena(8 * MIB);
        let held = arena.allocate(6 * MIB).unwrap();
        for len in [3 * MIB, usize::MAX] {
            let error = arena.allocate(len).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::ResourceExhausted);
            let figures = "6 MiB is in use and the limit is 8 MiB";
            assert!(
                error.to_string().contains(figures) && error.to_string().ends_with(ARENA_LIMIT)
            );
        }
        let outgrown = held.place().unwrap().region;
        drop(held);
        let whole = arena.allocate(8 * MIB).unwrap();
        assert_eq!(arena.take_retired(), [outgrown]);
        assert!(arena.region(outgrown).is_none());
        assert!(arena.region(whole.place().unwrap().region).is_some());
        assert_eq!((arena.usage().reserved, arena.usage().peak), (8 * MIB, 8 * MIB));
    }

    #[test]
    fn a_buffer_outlives_its_arena() {
        let mut buffer = arena(8 * MIB).allocate(MIB).unwrap();
        buffer.fill(3);
        assert_eq!(buffer[MIB - 1], 3);
    }
}
