//! Regions made of callers' own memory.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use tensorlane_tensor::{BufferMut, Memory, Place};
use tensorlane_transport::Region;

use crate::Arena;

struct Adopted(ManuallyDrop<(Arc<Region>, Arena)>);

// SAFETY: the region owns its bytes, and this is the only buffer made from it.
unsafe impl Memory for Adopted {
    fn bytes(&self) -> NonNull<[u8]> {
        self.0.0.bytes()
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn place(&self) -> Option<Place> {
        Some(Place { region: self.0.0.id(), offset: 0 })
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        if self.0.1.0.origin.is_inherited() {
            return;
        }
        // SAFETY: the field is not used again.
        let (region, Arena(arena)) = unsafe { ManuallyDrop::take(&mut self.0) };
        let mut pool = arena.pool.lock();
        pool.adoptions.live.remove(&region.id());
        if !pool.adoptions.closed {
            pool.retire(region.id(), None);
            pool.adoptions.disowned.push(region);
        }
    }
}

impl Arena {
    /// Makes `buffer` a region of its own, which does not count against the arena's limit.
    pub fn adopt(&self, buffer: BufferMut) -> BufferMut {
        let region = Arc::new(Region::adopt(buffer));
        self.0.pool.lock().adoptions.live.insert(region.id(), region.clone());
        BufferMut::owning(Adopted(ManuallyDrop::new((region, self.clone()))))
    }

    /// Adopted regions that are no longer used. Drop them with no lock held, once the providers
    /// have heard of [`take_retired`](Self::take_retired). After the `last` call they drop at once.
    pub fn take_disowned(&self, last: bool) -> Vec<Arc<Region>> {
        let adoptions = &mut self.0.pool.lock().adoptions;
        adoptions.closed |= last;
        std::mem::take(&mut adoptions.disowned)
    }
}
