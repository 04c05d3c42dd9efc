//! Device memory: allocations, which are ours, a peer's or a caller's, and reference-counted ranges
//! of them.

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use cudarc::driver::sys;
use parking_lot::Mutex;
use tensorlane_base::{Result, ensure};
use tensorlane_tensor::Place;

use crate::Gpu;
use crate::driver::{call, status};

/// A CUDA IPC handle, with which another process on the host maps an [`Allocation`].
pub type IpcHandle = [u8; 64];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Allocated,
    Imported,
    Borrowed,
}

/// One `cuMemAlloc` allocation, our own or imported; or a range that a caller has lent.
pub struct Allocation {
    gpu: Arc<Gpu>,
    address: u64,
    len: usize,
    source: Source,
    /// Its handle, while other processes may have it mapped.
    exported: Mutex<Option<IpcHandle>>,
}

impl Allocation {
    /// `len` bytes of unspecified value.
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Arc<Self>> {
        let _context = gpu.enter()?;
        let mut address = 0;
        // SAFETY: the driver writes one address.
        unsafe { call!(cuMemAlloc_v2(&mut address, len))? };
        Ok(Self::of(gpu, address, len, Source::Allocated).into())
    }

    fn of(gpu: &Arc<Gpu>, address: u64, len: usize, source: Source) -> Self {
        Self { gpu: gpu.clone(), address, len, source, exported: Mutex::new(None) }
    }

    /// Maps another process's allocation. Fails if `gpu` has no peer access to the GPU that holds
    /// it.
    pub fn import(gpu: &Arc<Gpu>, handle: IpcHandle) -> Result<Arc<Self>> {
        let _context = gpu.enter()?;
        let mut address = 0;
        let mut base = 0;
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and writes one address.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags))? };
        let mut it = Self::of(gpu, address, 0, Source::Imported);
        // SAFETY: the driver writes an address and a size.
        unsafe { call!(cuMemGetAddressRange_v2(&mut base, &mut it.len, address))? };
        it.len = it.len.saturating_sub(address.wrapping_sub(base) as usize);
        Ok(it.into())
    }

    /// Returns an IPC handle. The allocation is then not freed, since CUDA forbids that while
    /// another process may have it mapped.
    pub fn export(&self) -> Result<IpcHandle> {
        let mut exported = self.exported.lock();
        if let Some(handle) = *exported {
            return Ok(handle);
        }
        let _context = self.gpu.enter()?;
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the address is an allocation's, and the driver writes one handle.
        unsafe { call!(cuIpcGetMemHandle(&mut handle, self.address))? };
        Ok(*exported.insert(handle.reserved.map(|byte| byte.to_ne_bytes()[0])))
    }

    /// Says that no other process has it mapped any longer, so that it may be freed.
    pub fn end_export(&self) {
        *self.exported.lock() = None;
    }

    /// Whether it has been exported.
    pub fn is_exported(&self) -> bool {
        self.exported.lock().is_some()
    }

    /// A dma-buf descriptor, with which a NIC can register it.
    pub fn dmabuf(&self) -> Result<OwnedFd> {
        let _context = self.gpu.enter()?;
        let mut fd = -1;
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: for this kind the driver writes one descriptor, which is then ours.
        unsafe {
            let out = (&raw mut fd).cast();
            call!(cuMemGetHandleForAddressRange(out, self.address, self.len, kind, 0))?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }

    /// Its address and its length.
    pub fn extent(&self) -> (u64, usize) {
        (self.address, self.len)
    }

    /// A buffer of `len` bytes at `place.offset`. `guard` is dropped with the buffer's last clone
    /// or slice.
    pub fn part(
        self: &Arc<Self>,
        place: Place,
        len: usize,
        guard: impl Send + Sync + 'static,
    ) -> Result<GpuBuffer> {
        let Place { region, offset } = place;
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len);
        ensure!(fits, Internal, "{len} bytes at {offset} lie outside a region of {}", self.len);
        let owner = Owner { allocation: self.clone(), region, _guard: Box::new(guard) };
        Ok(GpuBuffer { owner: owner.into(), offset, len })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.source == Source::Borrowed {
            return;
        }
        let Ok(_context) = self.gpu.enter() else { return };
        // SAFETY: no buffer refers to it now, and the driver frees it only after queued work
        // completes.
        unsafe {
            if self.source == Source::Imported {
                status!(cuIpcCloseMemHandle(self.address));
            } else if !self.is_exported() {
                status!(cuMemFree_v2(self.address));
            }
        }
    }
}

struct Owner {
    allocation: Arc<Allocation>,
    region: u64,
    _guard: Box<dyn Send + Sync>,
}

/// Bytes in a GPU's memory. Clones and slices share them.
///
/// The host never dereferences them, so Rust lets any holder have the GPU write there. A writer
/// must know that the buffer [is unique](Self::is_unique), or that it controls the other holders.
#[derive(Clone)]
pub struct GpuBuffer {
    owner: Arc<Owner>,
    offset: usize,
    len: usize,
}

#[allow(clippy::len_without_is_empty, reason = "nothing asks")]
impl GpuBuffer {
    /// A caller's own memory.
    ///
    /// # Safety
    ///
    /// The range must be in `gpu`'s memory until `guard` drops.
    pub unsafe fn borrowed(
        gpu: &Arc<Gpu>,
        Range { start, end }: Range<u64>,
        guard: impl Send + Sync + 'static,
    ) -> Self {
        let len = (end - start) as usize;
        let allocation = Allocation::of(gpu, start, len, Source::Borrowed).into();
        let owner = Owner { allocation, region: 0, _guard: Box::new(guard) };
        Self { owner: owner.into(), offset: 0, len }
    }

    /// Whether it is a caller's own memory, which no peer or NIC can reach.
    pub fn is_borrowed(&self) -> bool {
        self.owner.allocation.source == Source::Borrowed
    }

    /// The GPU through which this process accesses it.
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.owner.allocation.gpu
    }

    /// The allocation that contains it.
    pub fn allocation(&self) -> &Arc<Allocation> {
        &self.owner.allocation
    }

    /// Its `CUdeviceptr`.
    pub fn address(&self) -> u64 {
        self.owner.allocation.address + self.offset as u64
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Its region and offset, as its owner numbers them.
    pub fn place(&self) -> Place {
        Place { region: self.owner.region, offset: self.offset }
    }

    /// Whether nothing else holds it or a part of it.
    pub fn is_unique(&self) -> bool {
        let is_unique = Arc::strong_count(&self.owner) == 1;
        // Pairs with the release in `Arc`'s drop, so that the last other holder's accesses happen
        // before ours.
        fence(Acquire);
        is_unique
    }

    /// Fails unless it belongs to `gpu`. Work on another `Gpu`'s stream would not be ordered with
    /// its own.
    pub fn check_device(&self, gpu: &Arc<Gpu>) -> Result<()> {
        ensure!(
            Arc::ptr_eq(self.gpu(), gpu),
            InvalidArgument,
            "the tensor is of another world's GPU"
        );
        Ok(())
    }

    /// A part of it.
    pub fn slice(&self, Range { start, end }: Range<usize>) -> Result<Self> {
        let fits = start <= end && end <= self.len;
        ensure!(fits, Internal, "a buffer of {} bytes has no bytes {start} to {end}", self.len);
        Ok(Self { owner: self.owner.clone(), offset: self.offset + start, len: end - start })
    }
}

/// A source of a GPU's memory.
pub trait GpuAllocator: Send + Sync {
    /// Bytes for kernels to write. Kernels that are already queued may still be using them.
    fn allocate(&self, len: usize) -> Result<GpuBuffer>;

    /// Bytes that no kernel is using, for a copy or a NIC to write.
    fn allocate_idle(&self, len: usize) -> Result<GpuBuffer>;
}
