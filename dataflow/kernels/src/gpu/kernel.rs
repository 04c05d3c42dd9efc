//! A GPU kernel, its operands and its result.

use tensorlane_base::Result;
use tensorlane_gpu::{GpuAllocator, GpuTensor, Program};
use tensorlane_tensor::Tensor;

/// A GPU kernel's inputs, split by where they live. Each list is in input order.
pub struct Operands<'a> {
    /// The float inputs, in GPU memory.
    pub floats: &'a [GpuTensor],
    /// The other inputs, in host memory.
    pub others: &'a [Tensor],
    /// The allocator for results.
    pub memory: &'a dyn GpuAllocator,
}

/// A node's one output.
pub enum Outcome {
    /// A float tensor, in GPU memory.
    Gpu(GpuTensor),
    /// Any other tensor, in host memory.
    Host(Tensor),
}

type Run = dyn Fn(&Operands<'_>) -> Result<Outcome> + Send + Sync;

/// One node's computation on a GPU.
pub struct GpuKernel {
    /// The CUDA kernels that it launches, to be compiled before the first step.
    pub programs: Vec<Program>,
    run: Box<Run>,
}

impl GpuKernel {
    /// A kernel that launches nothing, and whose result is in host memory.
    pub(super) fn on_host(
        run: impl Fn(&Operands<'_>) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { programs: Vec::new(), run: Box::new(move |x| run(x).map(Outcome::Host)) }
    }

    /// The operands must have the dtypes that the node declares.
    pub fn run(&self, operands: &Operands<'_>) -> Result<Outcome> {
        (self.run)(operands)
    }
}

/// A kernel that launches `programs`, and whose result is in GPU memory.
pub fn kernel(
    programs: impl IntoIterator<Item = Program>,
    run: impl Fn(&Operands<'_>) -> Result<GpuTensor> + Send + Sync + 'static,
) -> Result<GpuKernel> {
    Ok(GpuKernel {
        programs: Vec::from_iter(programs),
        run: Box::new(move |x| run(x).map(Outcome::Gpu)),
    })
}
