//! Compiling a kernel once for a GPU, and launching it.

use std::ptr;

use cudarc::driver::sys;
use tensorlane_base::Result;

use crate::driver::{Handle, call};
use crate::{Gpu, Nvrtc, Program, Stream};

const THREADS_PER_BLOCK: usize = 256;

/// Enough blocks to fill any GPU. Beyond this, each thread takes several elements.
const MAX_BLOCKS: usize = 1 << 16;

impl Gpu {
    /// Compiles and loads a kernel, unless that has been done.
    pub fn prepare(&self, program: &Program) -> Result<()> {
        self.function(program).map(drop)
    }

    fn function(&self, program: &Program) -> Result<sys::CUfunction> {
        if let Some(known) = self.programs.0.lock().get(program) {
            return Ok(known.1.0);
        }
        let image = Nvrtc::get()?.compile(&program.source()?, self.architecture)?;
        let _context = self.enter()?;
        let mut all = self.programs.0.lock();
        if !all.contains_key(program) {
            let mut module = ptr::null_mut();
            let mut function = ptr::null_mut();
            // SAFETY: the image is NVRTC's, and each call writes one pointer.
            unsafe {
                call!(cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
                call!(cuModuleGetFunction(&mut function, module, c"kernel".as_ptr()))?;
            }
            all.insert(program.clone(), (Handle(module), Handle(function)));
        }
        Ok(all[program].1.0)
    }
}

impl Stream<'_> {
    /// Launches a kernel with a thread for each of `count` results.
    ///
    /// # Safety
    ///
    /// `params` must have the layout of the kernel's `Job`, and keep its accesses within their
    /// buffers.
    pub(crate) unsafe fn launch<J>(
        self,
        program: &Program,
        count: usize,
        mut params: J,
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let function = self.gpu.function(program)?;
        let _context = self.gpu.enter()?;
        let blocks = count.div_ceil(THREADS_PER_BLOCK).min(MAX_BLOCKS) as u32;
        let threads = THREADS_PER_BLOCK as u32;
        let mut arguments = [(&raw mut params).cast()];
        let arguments = arguments.as_mut_ptr();
        let stream = self.raw;
        let extra = ptr::null_mut();
        // SAFETY: the driver copies the one argument, whose validity is the caller's promise.
        unsafe {
            call!(cuLaunchKernel(
                function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra
            ))
        }
    }
}
