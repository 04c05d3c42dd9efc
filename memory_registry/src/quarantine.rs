//! Quarantine: freed blocks that another core has read are not reused until they have left its cache.
//!
//! A store to a line that another core holds must first take it from that core, and few such
//! stores can be under way at once. Filling 64 KiB that a neighbour has just read takes about three
//! times as long as filling it once newer tensors have pushed it out of the neighbour's own cache.

use std::collections::VecDeque;

/// A block stays until this many bytes have come with and after it. With more, it would leave our own cache too.
pub fn depth() -> usize {
    tensorlane_os::core_cache_len().clamp(512 << 10, 2 << 20)
}

/// A larger block pushes its own start out of that cache, and needs no quarantine.
pub const LARGEST_QUARANTINED: usize = 1 << 20;

pub struct Quarantine<T> {
    blocks: VecDeque<(usize, T)>,
    bytes: usize,
    depth: usize,
}

impl<T> Quarantine<T> {
    pub fn new() -> Self {
        Self { blocks: VecDeque::new(), bytes: 0, depth: depth() }
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    #[inline]
    pub fn push(&mut self, size: usize, block: T) {
        self.blocks.push_back((size, block));
        self.bytes += size;
    }

    /// The oldest block, if it has stayed long enough.
    #[inline]
    pub fn pop_expired(&mut self) -> Option<T> {
        if self.bytes < self.depth { None } else { self.pop() }
    }

    /// The oldest block.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        let (size, block) = self.blocks.pop_front()?;
        self.bytes -= size;
        Some(block)
    }
}
