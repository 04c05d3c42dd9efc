//! The streams that work is queued on: the compute stream, a caller's, or one of a copy's own.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use tensorlane_base::{Result, ensure};

use crate::device::new_stream;
use crate::driver::call;
use crate::{Gpu, GpuBuffer};

/// A CUDA stream. Its calls only queue work, so their buffers must not be reused until that has run.
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    pub(crate) gpu: &'a Arc<Gpu>,
    pub(crate) raw: sys::CUstream,
}

impl Gpu {
    /// The stream that orders the arena's tensors.
    pub fn compute(self: &Arc<Self>) -> Stream<'_> {
        Stream { gpu: self, raw: self.stream.0 }
    }

    /// Lets `queue` use a stream that nothing else is using, and waits for what it has queued there.
    pub fn run_apart(self: &Arc<Self>, queue: impl FnOnce(Stream<'_>) -> Result<()>) -> Result<()> {
        let guard = self.enter()?;
        let spare = self.copy_streams.lock().pop();
        let stream = spare.map_or_else(|| new_stream(&guard), Ok)?;
        let queued = queue(Stream { gpu: self, raw: stream.0 });
        // SAFETY: the stream lives as long as its GPU. With the context current, synchronising
        // fails only if the context is dead, and then the work has stopped too.
        let finished = unsafe { call!(cuStreamSynchronize(stream.0)) };
        self.copy_streams.lock().push(stream);
        queued.and(finished)
    }
}

impl<'a> Stream<'a> {
    /// Another library's stream.
    ///
    /// # Safety
    ///
    /// `raw` must be a `CUstream` of this GPU's primary context while the result is used.
    pub unsafe fn of_raw(gpu: &'a Arc<Gpu>, raw: usize) -> Self {
        Self { gpu, raw: ptr::with_exposed_provenance_mut(raw) }
    }

    /// Fails if a CUDA graph is being captured from it, since a replay would make no transfer.
    pub fn check_not_capturing(self) -> Result<()> {
        use sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as NONE;
        let _context = self.gpu.enter()?;
        let mut capture = NONE;
        // SAFETY: the stream is valid, and the driver writes one status.
        unsafe { call!(cuStreamIsCapturing(self.raw, &mut capture))? };
        ensure!(
            capture == NONE,
            FailedPrecondition,
            "a transfer cannot be captured in a CUDA graph"
        );
        Ok(())
    }

    /// Queues a copy between two buffers of one length.
    pub fn copy(self, into: &GpuBuffer, from: &GpuBuffer) -> Result<()> {
        into.check_len(from.len())?;
        let _context = self.gpu.enter()?;
        if into.len() == 0 {
            return Ok(());
        }
        // SAFETY: both ranges have that length, and are in allocations.
        unsafe { call!(cuMemcpyDtoDAsync_v2(into.address(), from.address(), into.len(), self.raw)) }
    }

    /// Queues a copy from the host.
    ///
    /// # Safety
    ///
    /// `from` must stay as it is until the copy has run.
    pub unsafe fn write(self, into: &GpuBuffer, from: &[u8]) -> Result<()> {
        into.check_len(from.len())?;
        let _context = self.gpu.enter()?;
        let at = from.as_ptr().cast();
        // SAFETY: both sides have that length, and the caller keeps the host's.
        unsafe { call!(cuMemcpyHtoDAsync_v2(into.address(), at, from.len(), self.raw)) }
    }

    /// Queues a memset to zero.
    pub fn zero(self, into: &GpuBuffer) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the range is in an allocation, which the driver frees only after queued work.
        unsafe { call!(cuMemsetD8Async(into.address(), 0, into.len(), self.raw)) }
    }
}
