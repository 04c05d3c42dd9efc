//! Loading CUDA's libraries, and the driver's errors.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;
use tensorlane_base::{Error, ErrorKind, Result, ensure, error};

/// CUDA 12.0, as the driver numbers it. It has every call that we make.
const MIN_DRIVER_VERSION: i32 = 12_000;

/// A `CUresult`. cudarc's is an enum, which could not hold the codes of a newer driver.
pub type Status = u32;

/// An opaque handle from one of CUDA's libraries.
pub struct Handle<T>(pub *mut T);

// SAFETY: CUDA's objects are used only through its calls, which any thread may make.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

/// Maps cudarc's declaration of a driver function to the type that we call it as.
pub trait DriverFunction {
    /// The same signature, returning a [`Status`].
    type Raw: Copy;
}

macro_rules! declare {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> DriverFunction for unsafe fn($first, $($rest),*) -> CUresult {
            type Raw = unsafe extern "C" fn($first, $($rest),*) -> Status;
        }
        declare!($($rest)*);
    };
}

declare!(A B C D E F G H I J K);

impl DriverFunction for unsafe fn() -> CUresult {
    type Raw = unsafe extern "C" fn() -> Status;
}

/// # Safety
///
/// `_declared` must be cudarc's function `name`, and `found` must cache only that function.
#[inline]
pub unsafe fn resolve<F: DriverFunction>(
    _declared: F,
    name: &str,
    found: &OnceLock<Option<unsafe extern "C" fn()>>,
) -> Option<F::Raw> {
    // SAFETY: the library is never unloaded, and the pointer is called only as the type that it has.
    unsafe {
        let function = found.get_or_init(|| library()?.get(name.as_bytes()).ok().map(|it| *it));
        function.map(|it| std::mem::transmute_copy(&it))
    }
}

/// Calls a driver function, and returns its [`Status`].
macro_rules! status {
    (@type $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {{
        static FOUND: std::sync::OnceLock<Option<unsafe extern "C" fn()>> = std::sync::OnceLock::new();
        let declared: unsafe fn($($crate::driver::status!(@type $argument)),*) -> _ =
            cudarc::driver::sys::$name;
        match $crate::driver::resolve(declared, stringify!($name), &FOUND) {
            Some(function) => function($($argument),*),
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_FOUND as $crate::driver::Status,
        }
    }};
}

/// Calls a driver function, and returns a `Result` whose error names it.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::driver::check(stringify!($name), $crate::driver::status!($name($($argument),*)))
    };
}

pub(crate) use {call, status};

/// The driver. The name without a version may be the toolkit's stub, which can only be linked with.
fn library() -> Option<&'static Library> {
    static FOUND: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: loading the driver runs only its own initialisers.
    FOUND.get_or_init(|| unsafe { Library::new("libcuda.so.1") }.ok()).as_ref()
}

/// Whether NVIDIA's driver is installed. This does not call `cuInit`.
pub fn has_driver() -> bool {
    library().is_some()
}

/// The ordinal of the GPU whose context is current on this thread. This does not call `cuInit`.
pub fn current_gpu() -> Option<usize> {
    let mut device = 0;
    // SAFETY: the driver writes one integer.
    let status = unsafe { status!(cuCtxGetDevice(&mut device)) };
    (status == CUresult::CUDA_SUCCESS as Status).then_some(device as usize)
}

/// Initialises the driver.
pub fn start() -> Result<()> {
    ensure!(has_driver(), FailedPrecondition, "NVIDIA's driver (libcuda.so.1) is not installed");
    let mut version = 0;
    // SAFETY: the driver is there, and writes one integer.
    unsafe { call!(cuDriverGetVersion(&mut version))? };
    let major = version / 1000;
    let minor = version % 1000 / 10;
    let is_recent = version >= MIN_DRIVER_VERSION;
    ensure!(is_recent, FailedPrecondition, "the driver is for CUDA {major}.{minor}; 12 is needed");
    // SAFETY: it takes no pointer.
    unsafe { call!(cuInit(0)) }.map_err(|it| Error::new(ErrorKind::FailedPrecondition, it))
}

/// The GPUs that this process may use. The driver must be initialised.
pub fn devices() -> Result<Vec<sys::CUdevice>> {
    let mut count = 0;
    let mut device = 0;
    // SAFETY: each call writes one integer.
    unsafe {
        call!(cuDeviceGetCount(&mut count))?;
        (0..count).map(|index| call!(cuDeviceGet(&mut device, index)).map(|()| device)).collect()
    }
}

/// By ordinal, the PCI addresses of the GPUs that the driver lets this process use. A MIG device
/// has that of the GPU that it is part of.
pub fn visible_gpus() -> Result<Vec<String>> {
    start()?;
    // SAFETY: the driver writes text of at most the length that it is given.
    let address = |device| text(|at, len| unsafe { call!(cuDeviceGetPCIBusId(at, len, device)) });
    devices()?.into_iter().map(|device| Ok(address(device)?.to_lowercase())).collect()
}

/// The string that `write` puts in a buffer.
pub fn text(write: impl FnOnce(*mut c_char, i32) -> Result<()>) -> Result<String> {
    let mut bytes = [0u8; 256];
    write(bytes.as_mut_ptr().cast(), 255)?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into())
}

#[inline]
pub fn check(call: &str, status: Status) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS as Status { Ok(()) } else { Err(failure(call, status)) }
}

#[cold]
fn failure(call: &str, status: Status) -> Error {
    type Explain = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;
    let mut reason = ptr::null();
    // SAFETY: that is the function's type, and it gives a static string or leaves null.
    let reason = unsafe {
        let explain = library().and_then(|it| it.get::<Explain>(b"cuGetErrorString").ok());
        explain.inspect(|explain| _ = explain(status, &mut reason));
        if reason.is_null() { c"unknown" } else { CStr::from_ptr(reason) }
    };
    let is_full = status == CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status;
    let kind = if is_full { ErrorKind::ResourceExhausted } else { ErrorKind::Internal };
    Error::new(kind, format_args!("{call} failed: {} ({status})", reason.to_string_lossy()))
}

/// Loads one of the toolkit's libraries, and never unloads it. CUDA 12 is tried first, since any
/// driver that runs 13 also runs 12.
pub fn load(name: &str, package: &str) -> Result<&'static Library> {
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    let open = |version| unsafe { Library::new(format!("lib{name}.so.{version}")) }.ok();
    let library = [12, 13].into_iter().find_map(open).ok_or_else(|| {
        error!(
            FailedPrecondition,
            "cannot load lib{name}.so.12 or .13: install the CUDA toolkit or pip's {package}, and \
             put its folder in LD_LIBRARY_PATH"
        )
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// # Safety
///
/// `F` must be the type of the function.
pub unsafe fn function<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: the caller knows the type, and the library is never unloaded.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found.map(|it| *it).map_err(|_| error!(FailedPrecondition, "CUDA's library lacks {name}"))
}
