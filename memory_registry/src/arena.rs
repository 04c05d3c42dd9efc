//! The allocator, and the blocks that it gives out.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use tensorlane_base::{Result, ensure};
use tensorlane_os::{Birth, Origin};
use tensorlane_tensor::{Allocator, BufferMut, Memory, Place};
use tensorlane_transport::Region;

use crate::classes::block_size;
use crate::limit::Limit;
use crate::pool::{Extent, Pool, Retired};
use crate::usage::MemoryUsage;

/// A kind of region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// The arena's own memory, which every transport can offer.
    Chunk,
    /// A caller's, which peers on this host cannot map.
    Adopted,
}

/// An allocator of registered memory. Clones share it, and its buffers may outlive them all.
#[derive(Clone)]
pub struct Arena(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub origin: Origin,
    /// Nothing slow happens under this lock, since progress takes it too.
    pub pool: Mutex<Pool>,
    /// What keeps retired chunks' memory, until it is dropped with `freeing` held.
    unfreed: Mutex<Vec<Box<dyn Send>>>,
    freeing: Mutex<()>,
}

/// The slow half of an allocation: getting huge pages for memory that was never used before. If it
/// is dropped instead, small pages arrive on first touch.
pub struct Commit {
    arena: Arena,
    region: Arc<Region>,
    pages: Range<usize>,
    is_huge: bool,
}

impl Commit {
    /// How many bytes it will touch.
    pub fn bytes(&self) -> usize {
        self.pages.len()
    }

    /// Gets the pages. The buffer may be in use meanwhile.
    pub fn run(mut self) {
        self.is_huge = self.region.shared().is_some_and(|it| it.make_huge(self.pages.clone()));
    }
}

impl Drop for Commit {
    fn drop(&mut self) {
        self.arena.0.pool.lock().chunks.end_commit(self.region.id(), self.bytes(), self.is_huge);
    }
}

impl Arena {
    /// How often to call [`trim`](Self::trim). Memory goes back once a whole period has not needed it.
    pub const TRIM_PERIOD: Duration = Duration::from_secs(4);

    /// An empty arena that may grow to `limit`. Its pages come from the NUMA node `node`, if one is
    /// given. It wakes `on_change` when it grows, and when [`take_retired`](Self::take_retired) has
    /// something to give.
    pub fn new(limit: impl Into<Limit>, node: Option<usize>, on_change: Waker) -> Self {
        Self(Arc::new(Shared {
            origin: Origin::here(),
            pool: Mutex::new(Pool::new(limit.into(), node, on_change)),
            unfreed: Mutex::default(),
            freeing: Mutex::default(),
        }))
    }

    /// The quick half of [`allocate`](Allocator::allocate), for a caller who holds a lock.
    #[inline]
    pub fn reserve(&self, len: usize) -> Result<(BufferMut, Option<Commit>)> {
        let size = self.size_for(len)?;
        let reused = self.0.pool.lock().reuse(size);
        let (extent, commit) = match reused {
            Some(extent) => (extent, None),
            None => self.carve(size)?,
        };
        Ok((self.block(extent, len), commit))
    }

    /// The size of the block for `len` bytes, if this process may allocate.
    #[inline(always)]
    fn size_for(&self, len: usize) -> Result<usize> {
        let forked = self.0.origin.is_inherited();
        ensure!(!forked, FailedPrecondition, "a forked child cannot use its parent's job");
        Ok(block_size(len).unwrap_or(usize::MAX))
    }

    #[inline(always)]
    fn block(&self, extent: Extent, len: usize) -> BufferMut {
        BufferMut::owning(Block {
            extent,
            len,
            birth: Birth::now(),
            is_shared: AtomicBool::new(false),
            arena: ManuallyDrop::new(self.clone()),
        })
    }

    #[inline(never)]
    fn carve_and_commit(&self, size: usize) -> Result<Extent> {
        let (extent, commit) = self.carve(size)?;
        commit.into_iter().for_each(Commit::run);
        Ok(extent)
    }

    #[inline(never)]
    fn carve(&self, size: usize) -> Result<(Extent, Option<Commit>)> {
        let mut pool = self.0.pool.lock();
        let (extent, pages) = pool.carve(size)?;
        let region = pool.chunks.region(extent.place.region).filter(|_| !pages.is_empty()).cloned();
        let commit = |region| Commit { arena: self.clone(), region, pages, is_huge: false };
        Ok((extent, region.map(commit)))
    }

    /// The region with this id, if it is this arena's.
    pub fn region(&self, id: u64) -> Option<Arc<Region>> {
        let pool = self.0.pool.lock();
        pool.chunks.region(id).or(pool.adoptions.live.get(&id)).or(pool.annexes.get(&id)).cloned()
    }

    /// Which kind of this arena's regions `place` is in, if any.
    pub fn home(&self, place: Option<Place>) -> Option<Home> {
        let region = place?.region;
        let pool = self.0.pool.lock();
        if pool.chunks.region(region).is_some() || pool.annexes.contains_key(&region) {
            return Some(Home::Chunk);
        }
        pool.adoptions.live.contains_key(&region).then_some(Home::Adopted)
    }

    /// The regions given up since the last call, for providers to deregister.
    pub fn take_retired(&self) -> Vec<Retired> {
        self.0.pool.lock().take_retired()
    }

    /// Keeps what holds a retired chunk's memory until [`free_retired`](Self::free_retired).
    pub fn free_later(&self, holder: impl Send + 'static) {
        self.0.unfreed.lock().push(Box::new(holder));
    }

    /// Frees all that was given to `free_later`, or waits for the thread that is doing so. Until
    /// then, that memory counts against the limits of the process.
    pub fn free_retired(&self) {
        let _freeing = self.0.freeing.lock();
        let holders = std::mem::take(&mut *self.0.unfreed.lock());
        drop(holders);
    }

    /// Whether it is large enough that [`trim`](Self::trim) should be called.
    pub fn is_trimmable(&self) -> bool {
        self.0.pool.lock().is_trimmable()
    }

    /// Retires the chunks that have not been needed since the last call.
    pub fn trim(&self) {
        self.0.pool.lock().trim();
    }

    /// How many more bytes the limit lets tensors hold; none in a forked child.
    #[inline]
    pub fn available(&self) -> usize {
        if self.0.origin.is_inherited() { 0 } else { self.0.pool.lock().available() }
    }

    /// The present figures; all zero in a forked child.
    pub fn usage(&self) -> MemoryUsage {
        if self.0.origin.is_inherited() {
            return MemoryUsage::default();
        }
        self.0.pool.lock().usage()
    }

    /// Gives up the empty chunks now, each other one as it empties, and the waker. Call it once the
    /// providers have gone.
    ///
    /// From now on no block is reused, so one may be freed while a peer or a forked child still reads
    /// it. Each later allocation gets a chunk of its own.
    pub fn close(&self) {
        if !self.0.origin.is_inherited() {
            self.0.pool.lock().close();
            self.free_retired();
        }
    }
}

impl Allocator for Arena {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        let size = self.size_for(len)?;
        let reused = self.0.pool.lock().reuse(size);
        let extent = reused.map_or_else(|| self.carve_and_commit(size), Ok)?;
        Ok(self.block(extent, len))
    }
}

struct Block {
    extent: Extent,
    len: usize,
    birth: Birth,
    is_shared: AtomicBool,
    arena: ManuallyDrop<Arena>,
}

// SAFETY: an extent is in the free space, in a class, in quarantine, kept for children or in one block,
// never two of these. Its chunk was zeroed, and stays mapped while the arena lives and any of the
// chunk is taken.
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

    fn allocator_if_inherited(&self) -> Option<&dyn Allocator> {
        // In the child itself, writes are private.
        let is_inherited = self.birth.has_live_children() && !self.arena.0.origin.is_inherited();
        is_inherited.then_some(&*self.arena)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let forks = self.birth.forks_since();
        if forks.is_some() && self.arena.0.origin.is_inherited() {
            return;
        }
        // SAFETY: the field is not used again.
        let Arena(arena) = unsafe { ManuallyDrop::take(&mut self.arena) };
        match forks.filter(|forks| forks.have_survivors()) {
            None => arena.pool.lock().give(self.extent, *self.is_shared.get_mut()),
            Some(forks) => arena.pool.lock().keep_for_children(self.extent, forks),
        }
    }
}

#[cfg(test)]
mod tests {
    use tensorlane_base::ErrorKind;
    use tensorlane_base::settings::ARENA_LIMIT;
    use tensorlane_tensor::Buffer;

    use super::*;
    use crate::pool::CHUNKS_FOR_QUARANTINE;

    const MIB: usize = 1 << 20;

    fn arena(limit: usize) -> Arena {
        Arena::new(Some(limit), None, Waker::noop().clone())
    }

    #[test]
    fn random_blocks_never_overlap_and_all_come_back() {
        let arena = arena(256 * MIB);
        let mut rng = fastrand::Rng::with_seed(1);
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
    fn a_shared_block_is_quarantined_and_any_other_is_reused_at_once() {
        let arena = arena(256 * MIB);
        let places: Vec<_> = (0..100).map(|_| share(&arena, MIB / 16)).collect();
        let turn = crate::quarantine::depth().div_ceil(MIB / 16);
        assert!(!places[1..turn].contains(&places[0]) && places[..100 - turn] == places[turn..]);
        let plain = || arena.allocate(MIB / 16).unwrap().as_ptr().addr();
        assert_eq!((plain(), arena.usage().in_use), (plain(), 0));
    }

    #[test]
    fn quarantine_never_costs_an_error_or_a_large_chunk() {
        let small = arena(2 * MIB);
        (0..50).for_each(|round| _ = share(&small, MIB / (1 + round % 5)));
        let roomy = arena(256 * MIB);
        drop(roomy.allocate(64 * MIB));
        share(&roomy, 4096);
        drop(roomy.allocate(64 * MIB));
        assert_eq!(roomy.usage().chunks_made, 1);
    }

    #[test]
    fn quarantine_pushes_no_small_tensor_into_a_large_chunk_and_takes_few_chunks() {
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
        assert!(arena.usage().chunks <= CHUNKS_FOR_QUARANTINE + 1);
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
        assert!(arena.take_retired().iter().map(|it| it.region).eq([outgrown]));
        assert!(arena.region(outgrown).is_none());
        assert!(arena.region(whole.place().unwrap().region).is_some());
        assert_eq!((arena.usage().reserved, arena.usage().peak), (8 * MIB, 8 * MIB));
    }

    #[test]
    fn a_closed_arena_keeps_only_chunks_with_tensors_and_reuses_nothing() {
        let arena = arena(64 * MIB);
        let [kept, dropped] = [0; 2].map(|_| arena.allocate(4096).unwrap());
        share(&arena, MIB / 16);
        drop(arena.allocate(16 * MIB));
        arena.close();
        assert_eq!(arena.usage().reserved, 2 * MIB);
        let old = dropped.place().unwrap();
        drop(dropped);
        assert_ne!(arena.allocate(4096).unwrap().place().unwrap().region, old.region);
        assert_eq!(arena.usage().reserved, 2 * MIB);
        drop(kept);
        assert_eq!((arena.usage().reserved, arena.usage().in_use), (0, 0));
    }

    #[test]
    fn a_peak_goes_back_once_a_whole_period_has_not_needed_it() {
        for (count, len) in [(1, 512 * MIB), (8, 64 * MIB), (1000, MIB / 2)] {
            let arena = arena(1024 * MIB);
            drop(Vec::from_iter((0..count).map(|_| arena.reserve(len).unwrap())));
            let peak = arena.usage();
            arena.trim();
            assert_eq!(arena.usage(), peak, "it was needed in this period");
            (0..2).for_each(|_| arena.trim());
            assert!(arena.usage().reserved <= 16 * MIB, "{:?}", arena.usage());
            assert_eq!(arena.usage().peak, peak.peak);
            assert_eq!(arena.take_retired().len(), peak.chunks - arena.usage().chunks);
        }
    }

    #[test]
    fn smaller_tensors_that_come_and_go_do_not_keep_a_large_chunk() {
        for len in [4096, MIB, 6 * MIB] {
            let arena = arena(1024 * MIB);
            drop(arena.reserve(100 * MIB));
            let mut live = arena.reserve(len).unwrap();
            for _ in 0..4 {
                (0..10).for_each(|_| live = arena.reserve(len).unwrap());
                arena.trim();
            }
            assert!(arena.usage().reserved <= 32 * MIB, "{len}: {:?}", arena.usage());
            drop(live);
        }
    }

    #[test]
    fn a_small_tensor_that_lives_on_stays_out_of_a_large_chunk_unless_nothing_else_fits() {
        for (count, peak, kept) in
            [(1, 512 * MIB + 1, 4096), (4, 64 * MIB, 4096), (1, 512 * MIB, 10 * MIB)]
        {
            let roomy = arena(1024 * MIB);
            drop(Vec::from_iter((0..count).map(|_| roomy.reserve(peak).unwrap())));
            let _kept = roomy.allocate(kept).unwrap();
            (0..2).for_each(|_| roomy.trim());
            assert_eq!(roomy.usage().reserved, kept.next_multiple_of(2 * MIB));
        }
        let tight = arena(512 * MIB);
        let _large = tight.reserve(511 * MIB).unwrap();
        assert!(tight.allocate(4096).is_ok());
    }

    #[test]
    fn memory_that_is_used_in_every_period_is_kept() {
        let arena = arena(1024 * MIB);
        for _ in 0..5 {
            drop([8, MIB, 9 * MIB, 200 * MIB].map(|len| arena.reserve(len).unwrap()));
            arena.trim();
        }
        assert!(arena.take_retired().is_empty());
    }

    #[test]
    fn a_buffer_outlives_its_arena() {
        let mut buffer = arena(8 * MIB).allocate(MIB).unwrap();
        buffer.fill(3);
        assert_eq!(buffer[MIB - 1], 3);
    }
}
