//! One GPU: its context, and the streams, events and modules that we keep there.

use std::marker::PhantomData;
use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use parking_lot::Mutex;
use tensorlane_base::{Result, Wait, ensure, error};
use tensorlane_os::Origin;

use crate::blas::Blas;
use crate::driver::{self, Handle, Status, call, check, status};
use crate::program::Programs;

/// A GPU's primary context, which other libraries in the process share.
pub struct Gpu {
    pub(crate) origin: Origin,
    name: String,
    device: sys::CUdevice,
    ordinal: usize,
    pub(crate) context: Handle<sys::CUctx_st>,
    pub(crate) stream: Handle<sys::CUstream_st>,
    /// Its compute capability, as 90 for 9.0.
    pub(crate) architecture: i32,
    /// The idle copy streams.
    pub(crate) copy_streams: Mutex<Vec<Handle<sys::CUstream_st>>>,
    pub(crate) events: Mutex<Vec<Handle<sys::CUevent_st>>>,
    pub(crate) programs: Programs,
    pub(crate) blas: OnceLock<Blas>,
}

/// Makes the GPU's context current and relaxes the thread's stream capture mode, so that our calls
/// and another library's graph capture do not disturb each other. Dropping it restores both.
pub struct ContextGuard(sys::CUstreamCaptureMode, PhantomData<*mut ()>);

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: this thread pushed a context, and the driver writes one mode and one pointer.
        unsafe {
            status!(cuThreadExchangeStreamCaptureMode(&mut self.0));
            status!(cuCtxPopCurrent_v2(&mut ptr::null_mut()));
        }
    }
}

/// Creates a stream that does not synchronise with the default stream.
pub fn new_stream(_: &ContextGuard) -> Result<Handle<sys::CUstream_st>> {
    let mut stream = ptr::null_mut();
    let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING;
    // SAFETY: the driver writes one pointer.
    unsafe { call!(cuStreamCreate(&mut stream, flags as u32)) }.map(|()| Handle(stream))
}

impl Gpu {
    /// Opens the GPU that CUDA numbers so in this process.
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let addresses = driver::visible_gpus()?;
        let count = addresses.len();
        let found = driver::devices()?.into_iter().zip(addresses).nth(ordinal);
        let (device, address) = found.ok_or_else(|| {
            error!(FailedPrecondition, "there is no GPU {ordinal}, since CUDA sees {count}")
        })?;
        let mut context = ptr::null_mut();
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: each call writes one value, or text of at most the length that it is given.
        let name = unsafe {
            for (part, attribute) in [
                (&mut major, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (&mut minor, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ] {
                call!(cuDeviceGetAttribute(part, attribute, device))?;
            }
            let name = driver::text(|at, len| call!(cuDeviceGetName(at, len, device)))?;
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            name
        };
        let mut gpu = Self {
            origin: Origin::here(),
            name: format!("{name} at {address}"),
            device,
            ordinal,
            context: Handle(context),
            stream: Handle(ptr::null_mut()),
            architecture: 10 * major + minor,
            copy_streams: Mutex::default(),
            events: Mutex::default(),
            programs: Programs::default(),
            blas: OnceLock::new(),
        };
        gpu.stream = new_stream(&gpu.enter()?)?;
        Ok(Arc::new(gpu))
    }

    /// Its model and PCI address.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its CUDA device ordinal in this process.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Makes GPUDirect RDMA writes visible to kernels, which the NIC's completion alone does not
    /// guarantee.
    pub fn flush_nic_writes(&self) -> Result<()> {
        use sys::{
            CUflushGPUDirectRDMAWritesScope as Scope, CUflushGPUDirectRDMAWritesTarget as Target,
        };
        let _context = self.enter()?;
        let target = Target::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        let scope = Scope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES;
        // SAFETY: it takes no pointer.
        match unsafe { status!(cuFlushGPUDirectRDMAWrites(target, scope)) } {
            // On such a GPU, only a kernel launch orders those writes.
            result if result == CUresult::CUDA_ERROR_NOT_SUPPORTED as Status => Ok(()),
            result => check("cuFlushGPUDirectRDMAWrites", result),
        }
    }

    /// The `CUstream` on which kernels run.
    pub fn stream(&self) -> usize {
        self.stream.0.expose_provenance()
    }

    /// Calls `work` with its context current, and so with other libraries' current device set to it.
    pub fn as_current<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.enter().map(|_context| work())
    }

    /// The free and the total bytes of its memory.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let _context = self.enter()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the driver writes two sizes.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| (free, total))
    }

    /// Fails unless NVRTC and cuBLAS can be loaded.
    pub fn check_toolkit(&self) -> Result<()> {
        crate::Nvrtc::get().and(self.blas()).map(drop)
    }

    /// The cuBLAS handle, created on first use. A failure is not cached, since it may have been for
    /// lack of memory.
    pub(crate) fn blas(&self) -> Result<&Blas> {
        let create = || {
            let library = Blas::load()?;
            let _context = self.enter()?;
            // SAFETY: the context is current, and `drop` destroys the handle before the stream.
            unsafe { Blas::new(library, self.stream.0) }
        };
        self.blas.get().map_or_else(|| create().map(|new| self.blas.get_or_init(|| new)), Ok)
    }

    #[inline]
    pub(crate) fn enter(&self) -> Result<ContextGuard> {
        let is_ours = !self.origin.is_inherited();
        ensure!(is_ours, FailedPrecondition, "a forked child cannot use its parent's GPU");
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained until `self` drops, and the driver writes one mode.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.context.0))?;
            status!(cuThreadExchangeStreamCaptureMode(&mut mode));
        }
        Ok(ContextGuard(mode, PhantomData))
    }

    /// Waits for the kernels that have been launched.
    pub fn finish(self: &Arc<Self>, wait: Wait<'_>) -> Result<()> {
        self.compute().record()?.map_or(Ok(()), |mark| mark.wait(wait))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let Ok(guard) = self.enter() else { return std::mem::forget(self.blas.take()) };
        drop(self.blas.take());
        // SAFETY: nothing uses the objects again, and the driver lets queued work finish first.
        unsafe {
            self.programs.unload();
            self.events.get_mut().iter().for_each(|event| _ = status!(cuEventDestroy_v2(event.0)));
            let streams = self.copy_streams.get_mut().iter().chain([&self.stream]);
            streams
                .filter(|it| !it.0.is_null())
                .for_each(|it| _ = status!(cuStreamDestroy_v2(it.0)));
            drop(guard);
            status!(cuDevicePrimaryCtxRelease_v2(self.device));
        }
    }
}
