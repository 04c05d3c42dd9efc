//! The verbs objects that queue pairs share. Each keeps its parents alive, which fixes the order of
//! teardown.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_mummy_sys as sys;
use tensorlane_base::Result;
use tensorlane_base::settings::show_bytes;
use tensorlane_os::Private;

use super::context::{Context, check_pointer, check_status, keep_private, set_nonblocking};
use super::memlock::{Locked, explain};
use tensorlane_transport::{DeviceMemory, Region};

/// About what a driver locks for each entry of a queue.
pub const ENTRY: usize = 64;

// The Rust bindings lack this, though their C shim has it. It returns null if libibverbs lacks it.
unsafe extern "C" {
    fn ibv_reg_dmabuf_mr(
        domain: *mut sys::ibv_pd,
        offset: u64,
        len: usize,
        address: u64,
        fd: c_int,
        access: u32,
    ) -> *mut sys::ibv_mr;
}

/// An object of libibverbs', destroyed on drop and before `parents`.
pub struct Owned<T, P> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    pub parents: P,
}

// SAFETY: libibverbs is thread-safe, and its objects are used only through it.
unsafe impl<T, P: Send> Send for Owned<T, P> {}
// SAFETY: as for `Send`.
unsafe impl<T, P: Sync> Sync for Owned<T, P> {}

impl<T, P> Owned<T, P> {
    /// # Safety
    ///
    /// `raw` must be null, or new and valid until `destroy` for as long as `parents` lives.
    pub unsafe fn new(
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: P,
    ) -> io::Result<Self> {
        check_pointer(raw).map(|raw| Self { raw, destroy, parents })
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T, P> Drop for Owned<T, P> {
    fn drop(&mut self) {
        // SAFETY: the object is valid and is not used again. If the driver refuses, it is leaked,
        // and is idle: a queue pair gets here only once it has been halted, or never ran.
        let status = unsafe { (self.destroy)(self.raw()) };
        let orderly = status != libc::EBUSY || std::thread::panicking();
        debug_assert!(orderly, "{} is destroyed while in use", std::any::type_name::<T>());
    }
}

pub type ProtectionDomain = Owned<sys::ibv_pd, Arc<Context>>;

impl ProtectionDomain {
    pub fn of(context: Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open, and is kept as the parent.
        let domain =
            unsafe { Self::new(sys::ibv_alloc_pd(context.raw()), sys::ibv_dealloc_pd, context) };
        domain.map(Arc::new).map_err(|cause| explain("make a protection domain", 0, cause))
    }
}

/// A registered region.
pub struct MemoryRegion {
    _mr: Owned<sys::ibv_mr, (Arc<ProtectionDomain>, Arc<Region>, Locked)>,
    /// For GPU memory this is a device address, which the processor must not dereference.
    pub bytes: *mut [u8],
    pub lkey: u32,
    pub rkey: u32,
}

// SAFETY: the pointer is into a region, which is `Send`.
unsafe impl Send for MemoryRegion {}
// SAFETY: no field changes after it is made, and `range` only computes addresses.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Peers may read the region if it `is_readable`, and can never write to it.
    pub fn register(
        domain: &Arc<ProtectionDomain>,
        region: Arc<Region>,
        is_readable: bool,
    ) -> Result<Self> {
        use sys::ibv_access_flags as Access;
        let (address, len) = region.extent();
        let is_host = region.device().is_none();
        // Relaxed ordering is ignored where it is unknown. It cannot put data behind a completion if
        // both go to host memory, and whoever reads into a GPU's flushes that afterwards.
        let remote = Access::IBV_ACCESS_REMOTE_READ.0 | Access::IBV_ACCESS_RELAXED_ORDERING.0;
        let access = Access::IBV_ACCESS_LOCAL_WRITE.0 | if is_readable { remote } else { 0 };
        let start = if is_host { region.bytes().cast().as_ptr() } else { address as *mut u8 };
        let bytes = ptr::slice_from_raw_parts_mut(start, len);
        // SAFETY: the region and the domain are kept as parents. The keys never change.
        unsafe {
            let mut raw = ptr::null_mut();
            if let Some(fd) = region.device().and_then(DeviceMemory::dmabuf) {
                raw = ibv_reg_dmabuf_mr(domain.raw(), 0, len, address, fd.as_raw_fd(), access);
            }
            // For a GPU's address, this works only through the module nvidia-peermem.
            if raw.is_null() {
                raw = sys::ibv_reg_mr_iova2(domain.raw(), start.cast(), len, address, access);
            }
            // Pages that cannot be written, such as a file's, can be registered only as a source.
            let is_fault = || io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT);
            if raw.is_null() && is_host && is_readable && is_fault() {
                raw = sys::ibv_reg_mr_iova2(domain.raw(), start.cast(), len, address, remote);
            }
            let parents = (domain.clone(), region, Locked::new(if is_host { len } else { 0 }));
            let mr = Owned::new(raw, sys::ibv_dereg_mr, parents)
                .map_err(|cause| explain(&format!("register {}", show_bytes(len)), len, cause))?;
            Ok(Self { lkey: (*mr.raw()).lkey, rkey: (*mr.raw()).rkey, bytes, _mr: mr })
        }
    }

    /// A buffer of `len` bytes for frames, which no peer can read.
    pub fn private(domain: &Arc<ProtectionDomain>, len: usize) -> Result<Self> {
        Self::register(domain, Arc::new(Region::private(len)?), false)
    }

    /// A range, as a scatter/gather entry and as a pointer.
    #[inline]
    pub fn range(&self, offset: usize, len: usize) -> (sys::ibv_sge, *mut u8) {
        assert!(offset <= self.bytes.len() && len <= self.bytes.len() - offset);
        let start = self.bytes.cast::<u8>().wrapping_add(offset);
        (sys::ibv_sge { addr: start.addr() as u64, length: len as u32, lkey: self.lkey }, start)
    }
}

type Channel = Owned<sys::ibv_comp_channel, Arc<Context>>;

/// A completion queue, with a channel on which to sleep.
pub struct CompletionQueue {
    private: Private<RawFd>,
    cq: Owned<sys::ibv_cq, Channel>,
}

impl CompletionQueue {
    pub fn new(context: &Arc<Context>, entries: usize) -> Result<Arc<Self>> {
        // SAFETY: the context is open, each object is kept by the next, and the descriptor is the
        // channel's.
        let make = || unsafe {
            let raw = sys::ibv_create_comp_channel(context.raw());
            let channel = Channel::new(raw, sys::ibv_destroy_comp_channel, context.clone())?;
            let fd = (*channel.raw()).fd;
            let entries = entries as c_int;
            set_nonblocking(fd)?;
            let vector = context.completion_vector();
            let raw =
                sys::ibv_create_cq(context.raw(), entries, ptr::null_mut(), channel.raw(), vector);
            let cq = Owned::new(raw, sys::ibv_destroy_cq, channel)?;
            Ok(Arc::new(Self { private: keep_private(fd)?, cq }))
        };
        make().map_err(|cause| explain("make a completion queue", entries * ENTRY, cause))
    }

    pub fn raw(&self) -> *mut sys::ibv_cq {
        self.cq.raw()
    }

    pub fn fd(&self) -> RawFd {
        *self.private
    }

    /// Fills the start of `entries` with completions, and says how many there were.
    #[inline]
    pub fn poll(&self, entries: &mut [sys::ibv_wc]) -> io::Result<usize> {
        // SAFETY: the queue is valid, and writes at most that many entries.
        let count =
            unsafe { sys::ibv_poll_cq(self.raw(), entries.len() as _, entries.as_mut_ptr()) };
        usize::try_from(count).map_err(|_| io::Error::other("it cannot be polled"))
    }

    /// Asks for an event on the channel at the next completion.
    pub fn arm(&self) -> io::Result<()> {
        let mut cq = ptr::null_mut();
        let mut context = ptr::null_mut();
        // SAFETY: both objects are valid, and the channel does not block.
        unsafe {
            while sys::ibv_get_cq_event(self.cq.parents.raw(), &mut cq, &mut context) == 0 {
                sys::ibv_ack_cq_events(cq, 1);
            }
            check_status(sys::ibv_req_notify_cq(self.raw(), 0))
        }
    }
}
