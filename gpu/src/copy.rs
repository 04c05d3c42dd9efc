//! Copies to, from and within a GPU. Unless named `enqueue_`, each blocks until it completes and
//! does not wait for kernels.

use std::ptr::NonNull;
use std::sync::Arc;

use cudarc::driver::sys;
use tensorlane_base::{Result, ensure};
use tensorlane_tensor::Buffer;

use crate::driver::{call, status};
use crate::{Gpu, GpuBuffer, Stream};

impl GpuBuffer {
    /// Copies from the host into this buffer.
    pub fn write(&self, from: &[u8]) -> Result<()> {
        // SAFETY: `from` is borrowed until the copy has ended.
        self.copy(from.len(), |stream| unsafe { stream.write(self, from) })
    }

    /// Copies this buffer to the host.
    pub fn read(&self, into: &mut [u8]) -> Result<()> {
        let at = into.as_mut_ptr().cast();
        let len = into.len();
        // SAFETY: both sides have that length, and are borrowed until the copy has ended.
        self.copy(len, |stream| unsafe {
            call!(cuMemcpyDtoHAsync_v2(at, self.address(), len, stream.raw))
        })
    }

    /// Copies from device memory into this buffer.
    pub fn copy_from(&self, from: &Self) -> Result<()> {
        self.copy(from.len(), |stream| stream.copy(self, from))
    }

    /// As [`copy_from`](Self::copy_from), but asynchronous and ordered on the compute stream.
    pub fn enqueue_copy_from(&self, from: &Self) -> Result<()> {
        from.check_device(self.gpu())?;
        self.gpu().compute().copy(self, from)
    }

    /// Queues a memset to zero on the compute stream.
    pub fn enqueue_zeros(&self) -> Result<()> {
        self.gpu().compute().zero(self)
    }

    pub(crate) fn check_len(&self, len: usize) -> Result<()> {
        ensure!(len == self.len(), Internal, "a copy between {len} and {} bytes", self.len());
        Ok(())
    }

    fn copy(&self, len: usize, start: impl FnOnce(Stream<'_>) -> Result<()>) -> Result<()> {
        self.check_len(len)?;
        if len == 0 { Ok(()) } else { self.gpu().run_apart(start) }
    }
}

/// Keeps host memory page-locked (`cuMemHostRegister`), so that the GPU can copy it by DMA.
pub struct Pin {
    gpu: Arc<Gpu>,
    start: usize,
    _owner: Box<dyn Send + Sync>,
}

impl Pin {
    /// # Safety
    ///
    /// `owner` must keep `bytes` mapped, and writable if `is_writable`.
    pub unsafe fn new(
        gpu: &Arc<Gpu>,
        bytes: NonNull<[u8]>,
        is_writable: bool,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let _context = gpu.enter()?;
        let start = bytes.as_ptr().cast();
        let flags = if is_writable { 0 } else { sys::CU_MEMHOSTREGISTER_READ_ONLY };
        // SAFETY: the memory stays mapped until `drop` has unpinned it.
        unsafe { call!(cuMemHostRegister_v2(start, bytes.len(), flags))? };
        Ok(Self { gpu: gpu.clone(), start: start.expose_provenance(), _owner: Box::new(owner) })
    }

    /// Pins the whole peer mapping that contains `view`, since the driver refuses to copy from
    /// memory that is only partly pinned.
    pub fn around(gpu: &Arc<Gpu>, view: Buffer) -> Option<Self> {
        // SAFETY: a buffer keeps its mapping.
        unsafe { Self::new(gpu, view.mapping()?, false, view) }.ok()
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Ok(_context) = self.gpu.enter() {
            // SAFETY: `new` pinned memory at this address.
            unsafe {
                status!(cuMemHostUnregister(std::ptr::with_exposed_provenance_mut(self.start)))
            };
        }
    }
}
