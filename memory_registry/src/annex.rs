//! Memory that another allocator carves, and that an arena makes known to providers with its own.
#![allow(unsafe_code)]

use std::sync::{Arc, Weak};
use std::task::Waker;

use tensorlane_base::Context;
use tensorlane_base::settings::show_bytes;
use tensorlane_gpu::{Gpu, Pin};
use tensorlane_transport::Region;

use crate::Arena;
use crate::arena::Shared;

/// Retires its region when dropped.
pub struct Annex(Weak<Shared>, u64);

impl Drop for Annex {
    fn drop(&mut self) {
        let Some(arena) = self.0.upgrade().filter(|it| !it.origin.is_inherited()) else { return };
        let mut pool = arena.pool.lock();
        let region = pool.annexes.remove(&self.1);
        pool.retire(self.1);
        drop((pool, region));
    }
}

impl Arena {
    pub(crate) fn annex(&self, region: &Arc<Region>) -> Annex {
        self.0.pool.lock().annexes.insert(region.id(), region.clone());
        Annex(Arc::downgrade(&self.0), region.id())
    }

    /// An arena with the same limit, whose memory `gpu` has pinned and peers can read as this one's.
    pub fn pinned(&self, gpu: &Arc<Gpu>) -> Self {
        let pool = self.0.pool.lock();
        let pinned = Self::new(pool.limit.clone(), pool.node, Waker::noop().clone());
        drop(pool);
        let main = self.clone();
        let gpu = gpu.clone();
        pinned.0.pool.lock().on_growth = Some(Box::new(move |region| {
            let bytes = region.bytes();
            // Pinned pages can no longer be merged.
            region.shared().map(|memory| memory.make_huge(0..bytes.len()));
            // SAFETY: a region keeps its bytes mapped and writable.
            let pin = unsafe { Pin::new(&gpu, bytes, true, region.clone()) };
            let pin = pin.context(|| format!("cannot pin {}", show_bytes(bytes.len())))?;
            Ok(Box::new((pin, main.annex(region))))
        }));
        pinned
    }
}
