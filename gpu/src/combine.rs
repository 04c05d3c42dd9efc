//! The kernel of a reducing collective, which reads all members' vectors at once.

use tensorlane_base::{Result, ensure};
use tensorlane_tensor::DType;
use tensorlane_tensor::rules::compute_dtype;

use crate::program::Template;
use crate::{GpuAllocator, GpuBuffer, Program};

/// The most vectors in one launch.
const MAX_INPUTS: usize = 8;

/// Combines vectors element by element, with a C++ expression in the total `a` and the next element
/// `b`. That is trusted as this crate's own code is, so it must never come from a user.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    /// The expression.
    pub formula: &'static str,
    /// That of the vectors and of the result. Half precision is rounded only at the end.
    pub dtype: DType,
}

#[repr(C)]
#[derive(Default)]
struct Params {
    inputs: [u64; MAX_INPUTS],
    partial: u64,
    out: u64,
    count: usize,
    len: usize,
    is_first: u64,
    is_last: u64,
    divisor: f64,
}

impl Combine {
    /// Its kernel.
    pub fn program(self) -> Program {
        let Self { formula, dtype } = self;
        Program { formula, template: Template::Combine, inputs: [dtype][..].into(), output: dtype }
    }

    /// Writes the total of `inputs` over `divisor`, or zeros if there are none. It blocks, and does
    /// not wait for other kernels.
    pub fn write(
        self,
        memory: &dyn GpuAllocator,
        inputs: &[GpuBuffer],
        divisor: f64,
        out: &GpuBuffer,
    ) -> Result<()> {
        let width = self.dtype.size().unwrap_or(1);
        let fits =
            |it: &GpuBuffer| it.len() == out.len() && it.address().is_multiple_of(width as u64);
        ensure!(inputs.iter().chain([out]).all(fits), Internal, "the members' parts do not match");
        let len = out.len() / width;
        let launches = inputs.len().div_ceil(MAX_INPUTS);
        let partial_len = len * compute_dtype(self.dtype).size().unwrap_or(1);
        let partial = (launches > 1).then(|| memory.allocate_idle(partial_len)).transpose()?;
        out.gpu().run_apart(|stream| {
            if inputs.is_empty() {
                return stream.zero(out);
            }
            for (index, some) in inputs.chunks(MAX_INPUTS).enumerate() {
                let mut params = Params {
                    partial: partial.as_ref().map_or(0, GpuBuffer::address),
                    out: out.address(),
                    count: some.len(),
                    len,
                    is_first: (index == 0).into(),
                    is_last: (index + 1 == launches).into(),
                    divisor,
                    ..Params::default()
                };
                params.inputs.iter_mut().zip(some).for_each(|(to, it)| *to = it.address());
                // SAFETY: the parameters have the kernel's layout, and each vector has `len` elements.
                unsafe { stream.launch(&self.program(), len, params)? };
            }
            Ok(())
        })
    }
}
