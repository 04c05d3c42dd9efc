//! Memory regions, by their keys.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;

use foldhash::HashMap;
use tensorlane_tensor::SharedBytes;

use crate::packet::RemoteRange;

/// Registered bytes, and the owner that keeps them valid.
pub struct MemoryRegion {
    bytes: NonNull<[u8]>,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: by `new`'s contract any thread may use the bytes, and the owner is `Send + Sync`.
unsafe impl Send for MemoryRegion {}
// SAFETY: as for `Send`. A shared reference gives only `SharedBytes` and a raw pointer.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// # Safety
    ///
    /// `bytes` must be initialised, and valid on any thread for as long as `owner` lives.
    pub unsafe fn new(bytes: NonNull<[u8]>, owner: Arc<dyn Send + Sync>) -> Arc<Self> {
        Arc::new(Self { bytes, _owner: owner })
    }

    #[inline]
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        self.bytes
    }

    /// The `len` bytes at `offset`, if they lie in the region.
    #[inline]
    pub fn get(&self, offset: usize, len: usize) -> Option<SharedBytes<'_>> {
        let end = offset.checked_add(len).filter(|&end| end <= self.bytes.len())?;
        // SAFETY: the bytes are initialised, and the owner keeps them valid while `self` lives.
        Some(unsafe { SharedBytes::new(self.bytes) }.part(offset..end))
    }
}

/// Regions are zero-based: a READ's address is an offset, so no address of ours is disclosed.
#[derive(Default)]
pub struct MemoryTable {
    regions: HashMap<u32, Arc<MemoryRegion>>,
}

impl MemoryTable {
    /// Says false, having done nothing, if `key` is taken.
    pub fn register(&mut self, key: u32, region: &Arc<MemoryRegion>) -> bool {
        let is_free = !self.regions.contains_key(&key);
        if is_free {
            self.regions.insert(key, region.clone());
        }
        is_free
    }

    pub fn deregister(&mut self, key: u32) {
        self.regions.remove(&key);
    }

    #[inline]
    pub fn region(&self, key: u32) -> Option<&Arc<MemoryRegion>> {
        self.regions.get(&key)
    }

    /// The bytes that a peer asks for, if its key and range are valid.
    #[inline]
    pub fn find(&self, range: RemoteRange) -> Option<SharedBytes<'_>> {
        self.region(range.rkey)?.get(usize::try_from(range.address).ok()?, range.len)
    }
}
