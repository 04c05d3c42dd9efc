//! Memory that another allocator carves, and that an arena makes known to providers with its own.

use std::sync::{Arc, Weak};

use tensorlane_transport::Region;

use crate::arena::{Arena, Shared};

/// Retires its region when dropped.
pub struct Annex {
    arena: Weak<Shared>,
    region: u64,
}

impl Annex {
    pub fn new(arena: &Arena, region: &Arc<Region>) -> Self {
        arena.0.pool.lock().annexes.insert(region.id(), region.clone());
        Self { arena: Arc::downgrade(&arena.0), region: region.id() }
    }
}

impl Drop for Annex {
    fn drop(&mut self) {
        let arena = self.arena.upgrade().filter(|it| !it.origin.is_inherited());
        let Some(arena) = arena else { return };
        let mut pool = arena.pool.lock();
        let region = pool.annexes.remove(&self.region);
        pool.retire(self.region, None);
        drop(pool);
        drop(region);
    }
}
