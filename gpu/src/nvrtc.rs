//! NVIDIA's run-time compiler. cudarc's bindings find only the version that they were built for.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use tensorlane_base::{Result, bail, ensure, error};

use crate::driver::{function, load};

type NvrtcProgram = *mut c_void;
type CStrings = *const *const c_char;
/// NVRTC's pair of functions for one result: the first gets its size, and the second copies it.
type Getter = (
    unsafe extern "C" fn(NvrtcProgram, *mut usize) -> c_int,
    unsafe extern "C" fn(NvrtcProgram, *mut c_char) -> c_int,
);

/// The compiler, which needs no GPU.
pub struct Nvrtc {
    create: unsafe extern "C" fn(
        *mut NvrtcProgram,
        *const c_char,
        *const c_char,
        c_int,
        CStrings,
        CStrings,
    ) -> c_int,
    compile: unsafe extern "C" fn(NvrtcProgram, c_int, CStrings) -> c_int,
    destroy: unsafe extern "C" fn(*mut NvrtcProgram) -> c_int,
    log: Getter,
    cubin: Getter,
    ptx: Getter,
    /// The supported compute capabilities, in ascending order.
    architectures: Vec<c_int>,
}

impl Nvrtc {
    /// Loads the library on first use.
    pub fn get() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Nvrtc>> = LazyLock::new(Nvrtc::load);
        LOADED.as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
        let library = load("nvrtc", "nvidia-cuda-nvrtc-cu12")?;
        // SAFETY: the types are those of nvrtc.h, and the list has the length that NVRTC asked for.
        unsafe {
            let getter = |what| -> Result<Getter> {
                let size = function(library, &format!("nvrtcGet{what}Size"))?;
                Ok((size, function(library, &format!("nvrtcGet{what}"))?))
            };
            let mut count = 0;
            function::<Query>(library, "nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            function::<Query>(library, "nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            Ok(Self {
                create: function(library, "nvrtcCreateProgram")?,
                compile: function(library, "nvrtcCompileProgram")?,
                destroy: function(library, "nvrtcDestroyProgram")?,
                log: getter("ProgramLog")?,
                cubin: getter("CUBIN")?,
                ptx: getter("PTX")?,
                architectures,
            })
        }
    }

    /// Compiles for a GPU of this compute capability. The result is a cubin, which a driver older
    /// than the compiler still loads; or, for a GPU newer than the compiler, PTX for the driver to
    /// compile.
    pub fn compile(&self, source: &str, architecture: i32) -> Result<Vec<u8>> {
        let Some(&known) = self.architectures.iter().rfind(|&&it| it <= architecture) else {
            bail!(FailedPrecondition, "this NVRTC is too new for a GPU of sm_{architecture}");
        };
        let (kind, image) =
            if known == architecture { ("sm", self.cubin) } else { ("compute", self.ptx) };
        let text =
            |text: &str| CString::new(text).map_err(|_| error!(Internal, "a kernel has a NUL"));
        let source = text(source)?;
        let target = text(&format!("--gpu-architecture={kind}_{known}"))?;
        let options = [target.as_ptr(), c"--std=c++17".as_ptr()];
        let none = ptr::null();
        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, and each buffer has the size that NVRTC asked
        // for.
        unsafe {
            let status =
                (self.create)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, none, none);
            ensure!(status == 0, Internal, "nvrtcCreateProgram failed with {status}");
            let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let (size, copy) = if status == 0 { image } else { self.log };
            let mut len = 0;
            size(program, &mut len);
            let mut bytes = vec![0u8; len];
            copy(program, bytes.as_mut_ptr().cast());
            (self.destroy)(&mut program);
            let log = || String::from_utf8_lossy(&bytes);
            ensure!(status == 0 && len > 0, Internal, "NVRTC failed with {status}: {}", log());
            Ok(bytes)
        }
    }
}
