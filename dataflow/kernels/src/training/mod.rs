//! Ops that compute with a variable's value, by reference or by handle.
//!
//! Each checks everything and gets all its memory before it writes, so that a failure changes
//! nothing.

pub mod optimizer;
mod rules;
pub mod scatter;
pub mod variable;

use tensorlane_base::{Result, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Tensor};

use crate::args::Ints;
use crate::kernel::{Built, Kernel, held_dtype};

pub fn dtype(node: &Node) -> Result<DType> {
    held_dtype(node)?.map_or_else(|| node.attrs.get("dtype"), Ok)
}

/// A kernel that only changes its variables.
fn updating(
    cost: impl Fn(&[Tensor]) -> u64 + Send + Sync + 'static,
    run: impl Fn(&mut [Tensor], &dyn Allocator) -> Result<()> + Send + Sync + 'static,
) -> Built {
    Ok(Box::new(Updating { cost, run }))
}

struct Updating<C, R> {
    cost: C,
    run: R,
}

impl<C, R> Kernel for Updating<C, R>
where
    C: Fn(&[Tensor]) -> u64 + Send + Sync,
    R: Fn(&mut [Tensor], &dyn Allocator) -> Result<()> + Send + Sync,
{
    fn run(
        &self,
        inputs: &mut [Tensor],
        memory: &dyn Allocator,
        _: &mut Vec<Tensor>,
    ) -> Result<()> {
        (self.run)(inputs, memory)
    }

    fn cost(&self, inputs: &[Tensor]) -> u64 {
        (self.cost)(inputs)
    }
}

/// The rows of a variable that `indices` pick, all checked.
fn rows<'a>(indices: &'a Tensor, count: usize) -> Result<impl Iterator<Item = usize> + use<'a>> {
    let picks = Ints::of(indices, "the indices")?;
    for at in 0..indices.len() {
        let index = picks.get(at);
        let inside = (index as usize) < count;
        ensure!(inside, InvalidArgument, "index {index}, at position {at}, is not in [0, {count})");
    }
    Ok((0..indices.len()).map(move |at| picks.get(at) as usize))
}
