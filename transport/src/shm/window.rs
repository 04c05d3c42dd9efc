//! Safe types over shared mappings: a ring's words, and a window on a peer's region.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tensorlane_base::Result;
use tensorlane_os::{Mapping, SharedMemory};
use tensorlane_tensor::{Buffer, Memory, SharedBytes};

use crate::Span;

/// Shared memory seen as `N` atomic words. A peer's must only be loaded, and with `Relaxed`.
pub struct Words<const N: usize> {
    words: NonNull<[AtomicU64; N]>,
    _memory: Box<dyn Send>,
}

// SAFETY: the pointer is to atomics, in memory kept by an owner that is `Send`.
unsafe impl<const N: usize> Send for Words<N> {}

impl<const N: usize> Words<N> {
    pub fn ours(memory: SharedMemory) -> Option<Self> {
        Self::new(memory.bytes(), Box::new(memory))
    }

    pub fn theirs(mapping: Mapping) -> Option<Self> {
        Self::new(mapping.bytes(), Box::new(mapping))
    }

    fn new(bytes: NonNull<[u8]>, memory: Box<dyn Send>) -> Option<Self> {
        (bytes.len() == N * 8).then(|| Self { words: bytes.cast(), _memory: memory })
    }
}

impl<const N: usize> Deref for Words<N> {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the memory is page-aligned, holds `N` words, lives as long as `self`, and is used
        // only as atomics.
        unsafe { self.words.as_ref() }
    }
}

/// A peer's region, mapped read-only.
///
/// Its bytes are stable only where the peer has something on offer to us, and only until we release
/// the offer or drop the access guard.
pub struct Window {
    mapping: Mapping,
    _access: Arc<dyn Send + Sync>,
}

impl Window {
    /// `access` is dropped when the last use of the mapping has ended.
    pub fn new(mapping: Mapping, access: Arc<dyn Send + Sync>) -> Self {
        Self { mapping, _access: access }
    }

    /// The bytes of `span`, after checking that they lie in the region.
    #[inline]
    pub fn get(&self, span: Span) -> Result<SharedBytes<'_>> {
        // SAFETY: the mapping cannot shrink, and lives as long as `self`.
        let region = unsafe { SharedBytes::new(self.mapping.bytes()) };
        Ok(region.part(span.within(region.len())?))
    }

    /// As `get`, in a buffer that keeps the mapping.
    ///
    /// # Safety
    ///
    /// As for [`Provider::view`](crate::Provider::view).
    pub unsafe fn view(self: &Arc<Self>, span: Span) -> Result<Buffer> {
        Ok(Buffer::new(View { bytes: self.get(span)?.as_ptr(), window: self.clone() }))
    }
}

struct View {
    bytes: NonNull<[u8]>,
    window: Arc<Window>,
}

// SAFETY: the pointer is only read, and its mapping may be dropped by any thread.
unsafe impl Send for View {}
// SAFETY: as for `Send`.
unsafe impl Sync for View {}

// SAFETY: the window keeps the bytes mapped, and keeps the access guard, without which their owner
// could reuse them. Whoever asked for the view does not read it after releasing the offer; only a
// GPU's pin keeps one that long, for its mapping.
unsafe impl Memory for View {
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    fn is_writable(&self) -> bool {
        false
    }

    fn mapping(&self) -> Option<NonNull<[u8]>> {
        Some(self.window.mapping.bytes())
    }
}
