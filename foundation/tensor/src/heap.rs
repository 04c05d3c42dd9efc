//! Buffers in ordinary memory.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Result, error};
use tensorlane_os::limits::memory_shortage;

use crate::{Allocator, BufferMut, Memory};

/// The global allocator. Running out of memory is an error, not an abort.
#[derive(Clone, Copy, Debug)]
pub struct Heap;

/// The heap where an allocator has no room, for bytes that would otherwise be lost.
pub struct OrHeap<'a>(pub &'a dyn Allocator);

impl Allocator for OrHeap<'_> {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        self.0.allocate(len).or_else(|_| Heap.allocate(len))
    }
}

struct Block {
    start: NonNull<u8>,
    layout: Layout,
}

impl Allocator for Heap {
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        if len == 0 {
            return Ok(BufferMut::default());
        }
        let refused = || {
            let why = memory_shortage(len).map(|it| format!(": {it}")).unwrap_or_default();
            error!(ResourceExhausted, "cannot allocate {}{why}", show_bytes(len))
        };
        // Up to this alignment the system allocator gets zeroed pages without writing to them.
        let layout = Layout::from_size_align(len, 16).map_err(|_| refused())?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refused)?;
        Ok(BufferMut::owning(Block { start, layout }))
    }
}

// SAFETY: a block is the only owner of its allocation, which any thread may free.
unsafe impl Send for Block {}
// SAFETY: a shared block only gives out its pointer.
unsafe impl Sync for Block {}

// SAFETY: the allocation was zeroed, never moves, and is known to nothing else.
unsafe impl Memory for Block {
    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.layout.size())
    }

    fn is_writable(&self) -> bool {
        true
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: this pointer was allocated with this layout, and no buffer refers to it now.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
    }
}
