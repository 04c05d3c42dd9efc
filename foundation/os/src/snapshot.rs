//! A forked child's own copy of bytes in a peer's memory.
//!
//! The peer reuses them once this process releases them, closes or dies, and a child has no say in
//! any of those. So the first fork copies them, and every child gets that copy at their address.

use std::ptr::NonNull;

use crate::fork::registry;

/// While this lives, a forked child keeps the present value of some bytes of a peer's.
pub struct Snapshot(u64);

impl Snapshot {
    /// Nothing is copied until there is a fork.
    ///
    /// # Safety
    ///
    /// `bytes` must lie in a peer's [`Mapping`](crate::Mapping) that outlives the result.
    pub unsafe fn on_fork(bytes: NonNull<[u8]>) -> Self {
        // SAFETY: the caller keeps the mapping until `drop` has removed the entry.
        Self(unsafe { registry().snapshots.insert(bytes) })
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        // The copy is unmapped after the lock is given up.
        let _pages = registry().snapshots.remove(self.0);
    }
}
