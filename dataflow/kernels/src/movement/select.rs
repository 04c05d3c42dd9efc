//! Choosing each element from one of two tensors.

use tensorlane_base::{Result, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, Tensor};

use super::{by_width, strings};
use crate::args::PerDim;
use crate::kernel::{Built, bytes, per_element, produce, single, width};
use crate::walk::{Walk, broadcast_cost, common_shape};

pub fn select(node: &Node) -> Built {
    strings::allow(node.output_dtype(0)?, single(broadcast_cost, run))
}

/// Select, whose condition is a scalar, a flag for each row, or a flag for each element.
pub fn select_rows(node: &Node) -> Built {
    let kernel = single(per_element(1), |inputs, memory| {
        let flags = &inputs[0];
        let whole = inputs[1].shape();
        let covers = whole.starts_with(flags.shape())
            && (flags.shape().len() <= 1 || flags.shape() == whole);
        let fits = covers && whole == inputs[2].shape();
        ensure!(fits, InvalidArgument, "the shapes of {inputs:?} do not match");
        let mut dims = PerDim::from_slice(flags.shape());
        dims.resize(whole.len(), 1);
        run(&[flags.clone().reshape(dims)?, inputs[1].clone(), inputs[2].clone()], memory)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

fn run(inputs: &[Tensor], memory: &dyn Allocator) -> Result<Tensor> {
    let shape = common_shape(inputs)?;
    let dtype = inputs[1].dtype();
    if let &[flag] = bytes(&inputs[0])
        && let chosen = &inputs[2 - usize::from(flag)]
        && chosen.shape() == &*shape
    {
        return Ok(chosen.clone());
    }
    produce(memory, dtype, &shape, |out| {
        let operands = [&inputs[0], &inputs[1], &inputs[2]];
        let walk = Walk::broadcast(&shape, operands.map(Tensor::shape));
        by_width!(width(dtype), choose(walk, operands.map(bytes), out));
        Ok(())
    })
}

fn choose<const W: usize>(mut walk: Walk<3>, [flags, yes, no]: [&[u8]; 3], out: &mut [u8]) {
    let yes = yes.as_chunks::<W>().0;
    let no = no.as_chunks().0;
    let out = out.as_chunks_mut().0;
    let inner = walk.pop();
    let steps = inner.strides.map(|stride| stride as usize);
    for (out, [f, y, n]) in out.chunks_exact_mut(inner.len).zip(walk.offsets([0; 3])) {
        if steps == [1; 3] {
            let choices = yes[y..].iter().zip(&no[n..]);
            for ((out, &flag), (&yes, &no)) in out.iter_mut().zip(&flags[f..]).zip(choices) {
                *out = std::hint::select_unpredictable(flag != 0, yes, no);
            }
            continue;
        }
        for (i, out) in out.iter_mut().enumerate() {
            // Masks are often random, and a branch on one would be mispredicted half the time.
            let yes = &yes[y + i * steps[1]];
            let no = &no[n + i * steps[2]];
            *out = *std::hint::select_unpredictable(flags[f + i * steps[0]] != 0, yes, no);
        }
    }
}
