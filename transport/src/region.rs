//! The unit of registration.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapMut;
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Result, error};
use tensorlane_os::limits::explain_mapping;
use tensorlane_os::{HUGE_PAGE, SharedMemory};
use tensorlane_tensor::{BufferMut, SharedBytes};

/// Memory that a provider can let a peer read, under an id that this process never uses again.
pub struct Region {
    id: u64,
    bytes: NonNull<[u8]>,
    memory: Backing,
}

enum Backing {
    Shared(SharedMemory),
    /// Not a `Box`, since moving one would invalidate a pointer to bytes that are inline.
    Private {
        _owner: Vec<BufferMut>,
    },
    Device(Box<dyn DeviceMemory>),
}

/// Memory that a NIC may be able to reach, and the processor cannot.
pub trait DeviceMemory: Send + Sync {
    /// Its address and its length.
    fn extent(&self) -> (u64, usize);

    /// A dma-buf of all of it, if its driver makes those.
    fn dmabuf(&self) -> Option<OwnedFd>;
}

// SAFETY: the pointer is into `memory`, which is `Send + Sync`, and a region never writes through
// it.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    /// A zeroed region of `len` bytes, which peers on this host can map. Pages are allocated on
    /// first touch.
    pub fn new(len: usize) -> Result<Self> {
        let memory = SharedMemory::new("tensorlane-region", len).map_err(|cause| {
            error!(ResourceExhausted, "cannot map {} of shared memory: {cause}", show_bytes(len))
        })?;
        Ok(Self::of(memory.bytes(), Backing::Shared(memory)))
    }

    /// A region of memory that exists already. No peer can map it.
    pub fn adopt(buffer: BufferMut) -> Self {
        let mut owner = vec![buffer];
        Self::of(NonNull::from(&mut *owner[0]), Backing::Private { _owner: owner })
    }

    /// A zeroed region of `len` bytes that no peer can map.
    pub fn private(len: usize) -> Result<Self> {
        let memory = MmapMut::map_anon(len).map_err(|cause| explain_mapping(len, cause))?;
        Ok(Self::adopt(BufferMut::adopt(memory)))
    }

    /// A region of a device's memory. It has no [`bytes`](Self::bytes), so only a NIC can serve it.
    pub fn on_device(memory: impl DeviceMemory + 'static) -> Self {
        let none = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        Self::of(none, Backing::Device(Box::new(memory)))
    }

    fn of(bytes: NonNull<[u8]>, memory: Backing) -> Self {
        Self { id: Self::new_id(), bytes, memory }
    }

    /// An id that no region of this process has had, or will have.
    pub fn new_id() -> u64 {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        NEXT_ID.fetch_add(1, Ordering::Relaxed)
    }

    /// The id by which peers name this region.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The bytes, which are writable and valid while the region lives.
    #[inline]
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    /// The address and the length by which a NIC knows it.
    pub fn extent(&self) -> (u64, usize) {
        let host = || (self.bytes.addr().get() as u64, self.bytes.len());
        self.device().map_or_else(host, DeviceMemory::extent)
    }

    /// The memory, if it is a device's.
    pub fn device(&self) -> Option<&dyn DeviceMemory> {
        if let Backing::Device(memory) = &self.memory { Some(&**memory) } else { None }
    }

    /// The memory, if peers on this host can map it.
    pub fn shared(&self) -> Option<&SharedMemory> {
        if let Backing::Shared(memory) = &self.memory { Some(memory) } else { None }
    }

    /// Bytes that a peer has asked for, to be copied to it. Offered bytes do not change, but a late
    /// or malicious request can name bytes that are being written.
    #[inline]
    pub fn asked_for(&self, range: Range<usize>) -> SharedBytes<'_> {
        // SAFETY: the bytes are initialised, and valid while the region lives.
        unsafe { SharedBytes::new(self.bytes) }.part(range)
    }

    /// Asks for huge pages behind all of it, which must come before it is pinned.
    pub fn make_all_huge(&self) {
        let whole_pages = self.bytes.len() / HUGE_PAGE * HUGE_PAGE;
        self.shared().map(|memory| memory.make_huge(0..whole_pages));
    }
}
