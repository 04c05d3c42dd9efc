//! The allocator, and the blocks that it gives out.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use parking_lot::Mutex;
use tensorlane_base::{Result, ensure};
use tensorlane_os::{Birth, Origin};
use tensorlane_tensor::{Allocator, BufferMut, Memory, Place};
use tensorlane_transport::Region;

use crate::classes::block_size;
use crate::limit::Limit;
use crate::pool::{Extent, MemoryUsage, Pool};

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
    pub pool: Mutex<Pool>,
}

impl Arena {
    /// An empty arena that may grow to `limit`. Its pages come from the NUMA node `node`, if one is
    /// given. It wakes `on_retire` when [`take_retired`](Self::take_retired) has something to give.
    pub fn new(limit: impl Into<Limit>, node: Option<usize>, on_retire: Waker) -> Self {
        let pool = Mutex::new(Pool::new(limit.into(), node, on_retire));
        Self(Arc::new(Shared { origin: Origin::here(), pool }))
    }

    /// The region with this id, if it is this arena's.
    pub fn region(&self, id: u64) -> Option<Arc<Region>> {
        let pool = self.0.pool.lock();
        pool.chunk(id).or(pool.adoptions.live.get(&id)).or(pool.annexes.get(&id)).cloned()
    }

    /// Which kind of this arena's regions `place` is in, if any.
    pub fn home(&self, place: Option<Place>) -> Option<Home> {
        let region = place?.region;
        let pool = self.0.pool.lock();
        if pool.chunk(region).is_some() || pool.annexes.contains_key(&region) {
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
        }
    }
}

impl Allocator for Arena {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        let forked = self.0.origin.is_inherited();
        ensure!(!forked, FailedPrecondition, "a forked child cannot use its parent's job");
        let extent = self.0.pool.lock().take(block_size(len).unwrap_or(usize::MAX))?;
        Ok(BufferMut::owning(Block {
            extent,
            len,
            birth: Birth::now(),
            is_shared: AtomicBool::new(false),
            arena: ManuallyDrop::new(self.clone()),
        }))
    }
}

struct Block {
    extent: Extent,
    len: usize,
    birth: Birth,
    is_shared: AtomicBool,
    arena: ManuallyDrop<Arena>,
}

// SAFETY: an extent is in the free space, in a class, at rest, kept for children or in one block,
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
        let is_inherited = self.birth.has_heirs() && !self.arena.0.origin.is_inherited();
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
    use crate::pool::CHUNKS_FOR_REST;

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
    fn a_buffer_outlives_its_arena() {
        let mut buffer = arena(8 * MIB).allocate(MIB).unwrap();
        buffer.fill(3);
        assert_eq!(buffer[MIB - 1], 3);
    }
}
