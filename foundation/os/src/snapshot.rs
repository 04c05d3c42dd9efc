//! A forked child's own copy of bytes in a peer's memory.
//!
//! The peer reuses the bytes once this process releases them, closes or dies, and a child controls
//! none of those. So the first fork copies them, and every child maps that copy at the original
//! address.

use std::ptr::NonNull;

use crate::fork::registry;

/// While this lives, a forked child gets a private copy of some bytes in a peer's memory.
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
        // The binding delays unmapping the copy until the lock is released.
        let _pages = registry().snapshots.remove(self.0);
    }
}
