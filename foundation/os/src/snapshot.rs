//! A forked child's own copy of bytes in a peer's memory.
//!
//! The peer reuses them once this process releases them, closes or dies, and a child has no say in
//! any of those. So the first fork copies them, and every child gets that copy at their address.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use memmap2::MmapMut;
use rustix::mm::{self, MprotectFlags, MremapFlags};
use rustix::param::page_size;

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
        let first = bytes.cast::<u8>().as_ptr().expose_provenance();
        let start = first - first % page_size();
        let len = (first + bytes.len()).next_multiple_of(page_size()) - start;
        let snapshots = &mut registry().snapshots;
        snapshots.last_id += 1;
        if !bytes.is_empty() {
            snapshots.all.insert(snapshots.last_id, Pages { start, len, copy: None });
        }
        Self(snapshots.last_id)
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        // The copy is unmapped after the lock is given up.
        let _pages = registry().snapshots.all.remove(&self.0);
    }
}

struct Pages {
    start: usize,
    len: usize,
    copy: Option<MmapMut>,
}

impl Pages {
    fn update_copy(&mut self) {
        // The first and last pages may have gained bytes of a later snapshot, which they will cover.
        let mut stale = [(0, page_size()), (self.len - page_size(), page_size())];
        if self.copy.is_none() {
            self.copy = MmapMut::map_anon(self.len).ok();
            stale = [(0, self.len), (0, 0)];
        }
        let Some(copy) = &mut self.copy else { return };
        for (offset, len) in stale {
            let from = ptr::with_exposed_provenance::<u8>(self.start + offset);
            // SAFETY: both ranges are whole pages of live mappings. The peer may be writing those
            // bytes of the end pages that are in no snapshot, and nothing reads their copies.
            unsafe { libc::memcpy(copy[offset..].as_mut_ptr().cast(), from.cast(), len) };
        }
    }

    /// # Safety
    ///
    /// This must be a new child's only thread, and `self` must never be dropped.
    unsafe fn put_copy_in_place(&self) {
        let place = ptr::with_exposed_provenance_mut(self.start);
        let is_moved = self.copy.as_ref().is_some_and(|copy| {
            let from = copy.as_ptr().cast_mut().cast();
            // SAFETY: the pages that are replaced have the same bytes wherever anything reads them.
            unsafe { mm::mremap_fixed(from, self.len, self.len, MremapFlags::MAYMOVE, place) }
                .is_ok()
        });
        if !is_moved {
            // SAFETY: the pages are mapped. With no memory for a copy, a child that reads them
            // faults, which is better than reading another tensor; one that calls exec is unharmed.
            let _ = unsafe { mm::mprotect(place, self.len, MprotectFlags::empty()) };
        }
    }
}

pub(crate) struct Snapshots {
    all: BTreeMap<u64, Pages>,
    last_id: u64,
}

impl Snapshots {
    pub const fn new() -> Self {
        Self { all: BTreeMap::new(), last_id: 0 }
    }

    pub fn before_fork(&mut self) {
        self.all.values_mut().for_each(Pages::update_copy);
    }

    /// # Safety
    ///
    /// This must be a new child's only thread.
    pub unsafe fn in_child(&mut self) {
        let inherited = ManuallyDrop::new(std::mem::take(&mut self.all));
        // SAFETY: the caller's promise, and `inherited` is not dropped.
        inherited.values().for_each(|pages| unsafe { pages.put_copy_in_place() });
    }
}
