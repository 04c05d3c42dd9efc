//! The pages behind every [`Snapshot`](crate::Snapshot), which the fork handlers copy and remap.

use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use memmap2::MmapMut;
use rustix::mm::{self, MprotectFlags, MremapFlags};
use rustix::param::page_size;

pub(crate) struct Pages {
    start: usize,
    len: usize,
    copy: Option<MmapMut>,
}

impl Pages {
    fn update_copy(&mut self) {
        // The first and last pages may be shared with a later snapshot. This copy will be mapped
        // over those bytes too, so it refreshes those two pages at every fork.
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
            // SAFETY: the pages are mapped. There was no memory for a copy, so a child that reads
            // them gets SIGSEGV, which is better than reading another tensor. A child that calls
            // exec is unharmed.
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

    /// Registers the pages that hold `bytes`, and returns the entry's id.
    ///
    /// # Safety
    ///
    /// `bytes` must lie in a peer's mapping that stays mapped until the entry is removed.
    pub unsafe fn insert(&mut self, bytes: NonNull<[u8]>) -> u64 {
        let first = bytes.cast::<u8>().as_ptr().expose_provenance();
        let start = first - first % page_size();
        let len = (first + bytes.len()).next_multiple_of(page_size()) - start;
        self.last_id += 1;
        if !bytes.is_empty() {
            self.all.insert(self.last_id, Pages { start, len, copy: None });
        }
        self.last_id
    }

    pub fn remove(&mut self, id: u64) -> Option<Pages> {
        self.all.remove(&id)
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
