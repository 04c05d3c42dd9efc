//! The verbs objects that queue pairs share. Each keeps its parents alive, which fixes the order of
//! teardown.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::mem::zeroed;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_mummy_sys as sys;
use tensorlane_base::Result;
use tensorlane_base::settings::show_bytes;
use tensorlane_os::Private;

use super::context::{Context, check_pointer, check_status, keep_private, set_nonblocking};
use super::memlock::{Locked, explain};
use tensorlane_transport::{DeviceMemory, MAX_MESSAGE, Region};

/// The size of a buffer for one message.
pub const SLOT: usize = MAX_MESSAGE.next_power_of_two();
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
        // Relaxed ordering is ignored where it is unknown. It cannot reorder data past a completion
        // if both go to host memory.
        let relaxed = if is_host { Access::IBV_ACCESS_RELAXED_ORDERING.0 } else { 0 };
        let remote = Access::IBV_ACCESS_REMOTE_READ.0 | relaxed;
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

    /// Buffers for `count` messages.
    pub fn slots(domain: &Arc<ProtectionDomain>, count: usize) -> Result<Self> {
        Self::register(domain, Arc::new(Region::private(count * SLOT)?), false)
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
            let raw = sys::ibv_create_cq(context.raw(), entries, ptr::null_mut(), channel.raw(), 0);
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

    /// The next completion, if any.
    #[inline]
    pub fn poll(&self) -> io::Result<Option<sys::ibv_wc>> {
        // SAFETY: the queue is valid, and an entry is plain integers.
        let (count, entry) = unsafe {
            let mut entry = zeroed();
            (sys::ibv_poll_cq(self.raw(), 1, &mut entry), entry)
        };
        if count < 0 {
            Err(io::Error::other("it cannot be polled"))
        } else {
            Ok((count > 0).then_some(entry))
        }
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

pub type SharedReceiveQueue = Owned<sys::ibv_srq, Arc<ProtectionDomain>>;

/// A shared receive queue, and the buffers that are posted to it.
///
/// A posted buffer cannot be withdrawn, so the buffers of a peer that has gone serve the next peer.
pub struct ReceivePool {
    pub queue: Arc<SharedReceiveQueue>,
    blocks: Vec<MemoryRegion>,
    /// The number of buffers in a block. Each peer has one block reserved.
    block: usize,
    capacity: usize,
    /// Posted buffers that are not reserved for a peer. Once the queue is full this can be
    /// negative, but only by receives that `release` counted as lost, nearly all of which are still
    /// posted.
    spare: isize,
}

impl ReceivePool {
    pub fn new(domain: &Arc<ProtectionDomain>, capacity: usize, block: usize) -> Result<Self> {
        let attr = sys::ibv_srq_attr { max_wr: capacity as u32, max_sge: 1, srq_limit: 0 };
        let mut init = sys::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain is valid, and is kept as the parent.
        let queue = unsafe {
            let raw = sys::ibv_create_srq(domain.raw(), &mut init);
            SharedReceiveQueue::new(raw, sys::ibv_destroy_srq, domain.clone())
        };
        let queue = queue.map_err(|it| explain("make a receive queue", capacity * ENTRY, it))?;
        Ok(Self { queue: Arc::new(queue), blocks: Vec::new(), block, capacity, spare: 0 })
    }

    /// Reserves a block of receives for one more peer.
    pub fn reserve(&mut self) -> Result<()> {
        let first = self.blocks.len() * self.block;
        let block = self.block as isize;
        if self.spare < block && first < self.capacity {
            self.blocks.push(MemoryRegion::slots(&self.queue.parents, self.block)?);
            (first..first + self.block).try_for_each(|slot| self.post(slot))?;
            self.spare += block;
        }
        self.spare -= block;
        Ok(())
    }

    /// Releases a peer's block, less one receive, which its queue pair may have consumed without a
    /// completion. Waiting for "last WQE reached" would rule that out, but not every driver sends
    /// it.
    pub fn release(&mut self) {
        self.spare += self.block as isize - 1;
    }

    #[inline]
    fn buffer(&self, slot: usize) -> (sys::ibv_sge, *mut u8) {
        self.blocks[slot / self.block].range(slot % self.block * SLOT, MAX_MESSAGE)
    }

    #[inline]
    fn post(&mut self, slot: usize) -> io::Result<()> {
        let mut sge = self.buffer(slot).0;
        // SAFETY: the request is plain data, and names a buffer that is kept until the queue goes.
        unsafe {
            let mut request: sys::ibv_recv_wr = zeroed();
            request.wr_id = RECEIVE | slot as u64;
            request.sg_list = &mut sge;
            request.num_sge = 1;
            check_status(sys::ibv_post_srq_recv(
                self.queue.raw(),
                &mut request,
                &mut ptr::null_mut(),
            ))
        }
    }

    /// Copies the first bytes of a completed receive into `message`, and posts it again.
    ///
    /// # Safety
    ///
    /// `id` must be from a completion of this queue, and be given once.
    #[inline]
    pub unsafe fn take(&mut self, id: u64, message: &mut [u8]) -> io::Result<()> {
        let slot = (id & !RECEIVE) as usize;
        let len = message.len().min(MAX_MESSAGE);
        // SAFETY: the buffer is long enough, and the device has finished with it.
        unsafe { message.as_mut_ptr().copy_from_nonoverlapping(self.buffer(slot).1, len) };
        self.post(slot)
    }
}

/// Set in the id of every receive, since a failed completion does not say what it was for.
pub const RECEIVE: u64 = 1 << 63;
