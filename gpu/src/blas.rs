//! The cuBLAS handle. cudarc's bindings find only the version that they were built for.

use std::ffi::{c_int, c_void};
use std::ptr;

use cudarc::driver::sys::CUstream;
use libloading::Library;
use parking_lot::Mutex;
use tensorlane_base::{Result, ensure};

use crate::driver::{Handle, function, load};

type CublasHandle = *mut c_void;
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    CublasHandle, c_int, c_int, c_int, c_int, c_int, // Whether each is transposed; m, n and k.
    *const c_void, u64, c_int, c_int, i64, // Alpha; A, its dtype, and its strides.
    u64, c_int, c_int, i64,
    *const c_void, u64, c_int, c_int, i64, // Beta, and C.
    c_int, c_int, c_int, // The batch, the dtype to compute in, and the algorithm.
) -> c_int;

/// Without this mode, cuBLAS may add up half-precision products in half precision.
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_int = 16;

pub struct Blas {
    pub handle: Mutex<Handle<c_void>>,
    pub gemm: Gemm,
    destroy: unsafe extern "C" fn(CublasHandle) -> c_int,
}

pub fn check(call: &str, status: c_int) -> Result<()> {
    const ALLOC_FAILED: c_int = 3;
    ensure!(status != ALLOC_FAILED, ResourceExhausted, "{call} found no room on the GPU");
    ensure!(status == 0, Internal, "{call} failed with status {status}");
    Ok(())
}

impl Blas {
    pub fn load() -> Result<&'static Library> {
        load("cublas", "nvidia-cublas-cu12")
    }

    /// Creates a handle that queues its work on `stream`.
    ///
    /// # Safety
    ///
    /// `library` must be from [`load`](Self::load). The context of `stream` must be current, and
    /// `stream` must outlive the result.
    pub unsafe fn new(library: &'static Library, stream: CUstream) -> Result<Self> {
        type Create = unsafe extern "C" fn(*mut CublasHandle) -> c_int;
        type SetStream = unsafe extern "C" fn(CublasHandle, *mut c_void) -> c_int;
        type SetMode = unsafe extern "C" fn(CublasHandle, c_int) -> c_int;
        let mut handle = ptr::null_mut();
        // SAFETY: the types are those of cublas_api.h, and the caller keeps the stream alive.
        unsafe {
            let gemm = function(library, "cublasGemmStridedBatchedEx")?;
            let destroy = function(library, "cublasDestroy_v2")?;
            check("cublasCreate", function::<Create>(library, "cublasCreate_v2")?(&mut handle))?;
            let blas = Self { handle: Mutex::new(Handle(handle)), gemm, destroy };
            let set_mode = function::<SetMode>(library, "cublasSetMathMode")?;
            check("cublasSetMathMode", set_mode(handle, DISALLOW_REDUCED_PRECISION_REDUCTION))?;
            let set_stream = function::<SetStream>(library, "cublasSetStream_v2")?;
            check("cublasSetStream", set_stream(handle, stream.cast())).map(|()| blas)
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { (self.destroy)(self.handle.get_mut().0) };
    }
}
