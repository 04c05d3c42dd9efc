//! Fallible allocation from the global allocator.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Result, error};
use tensorlane_os::limits::memory_shortage;

pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
}

impl Block {
    /// Allocates `len` zeroed bytes, or nothing if `len` is zero.
    pub fn zeroed(len: usize) -> Result<Option<Self>> {
        if len == 0 {
            return Ok(None);
        }
        let refused = || {
            let why = memory_shortage(len).map(|it| format!(": {it}")).unwrap_or_default();
            error!(ResourceExhausted, "cannot allocate {}{why}", show_bytes(len))
        };
        // Up to this alignment the system allocator uses `calloc`, which does not touch fresh
        // pages.
        let layout = Layout::from_size_align(len, 16).map_err(|_| refused())?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refused)?;
        Ok(Some(Self { start, layout }))
    }

    #[inline]
    pub fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.layout.size())
    }
}

// SAFETY: a block is the only owner of its allocation, which any thread may free.
unsafe impl Send for Block {}
// SAFETY: a shared block only gives out its pointer.
unsafe impl Sync for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: this pointer was allocated with this layout, and no buffer refers to it now.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}
