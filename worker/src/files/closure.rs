//! Building a kernel from a closure, and checking its inputs.

use tensorlane_base::{Result, ensure, error};
use tensorlane_kernels::{Built, Kernel};
use tensorlane_tensor::{Allocator, Tensor};

type Run = dyn Fn(&[Tensor], &dyn Allocator) -> Result<Vec<Tensor>> + Send + Sync;

/// A kernel that checks its inputs itself.
struct Closure {
    cost: fn(&[Tensor]) -> u64,
    run: Box<Run>,
}

pub fn closure(
    cost: fn(&[Tensor]) -> u64,
    run: impl Fn(&[Tensor], &dyn Allocator) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Built {
    Ok(Box::new(Closure { cost, run: Box::new(run) }))
}

impl Kernel for Closure {
    fn run(
        &self,
        inputs: &mut [Tensor],
        memory: &dyn Allocator,
        outputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        outputs.extend((self.run)(inputs, memory)?);
        Ok(())
    }

    fn cost(&self, inputs: &[Tensor]) -> u64 {
        (self.cost)(inputs)
    }
}

/// The first `N` inputs, and the others.
pub fn split<const N: usize>(inputs: &[Tensor]) -> Result<(&[Tensor; N], &[Tensor])> {
    let few = || error!(InvalidArgument, "expected {N} inputs, but got {inputs:?}");
    inputs.split_first_chunk().ok_or_else(few)
}

pub fn one_string<'a>(tensor: &'a Tensor, what: &str) -> Result<&'a [u8]> {
    ensure!(tensor.len() == 1, InvalidArgument, "{what} must be one string, but is {tensor:?}");
    Ok(tensor.strings()?.next().unwrap_or_default())
}
