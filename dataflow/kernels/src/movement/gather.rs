//! Picking slices by index.

use tensorlane_base::{Result, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, Tensor};

use super::strings;
use crate::args::{self, Ints, PerDim, product};
use crate::kernel::{Built, bytes, elements, produce, single, width};

/// GatherV2, and Gather, which has no axis.
pub fn gather(node: &Node) -> Built {
    let batch_dims = node.attrs.get_or("batch_dims", 0)?;
    let cost = move |x: &[Tensor]| elements(Layout::of(x, batch_dims).map(|layout| layout.dims));
    let kernel =
        single(cost, move |x, memory| Layout::of(x, batch_dims)?.gather(&x[0], &x[1], memory));
    strings::allow(node.output_dtype(0)?, kernel)
}

struct Layout {
    /// How many leading dimensions the indices share with the source.
    batch: usize,
    axis: usize,
    /// The result's dimensions.
    dims: PerDim<usize>,
}

impl Layout {
    fn of(inputs: &[Tensor], batch_dims: i64) -> Result<Self> {
        let source = inputs[0].shape();
        let indices = inputs[1].shape();
        let axis = inputs.get(2).map_or(Ok(0), |axis| args::scalar(axis, "the axis"))?;
        let axis = args::axis(axis, &inputs[0])?;
        let batch = if batch_dims < 0 { batch_dims + indices.len() as i64 } else { batch_dims };
        let shared =
            |&batch: &usize| batch <= axis && indices.get(..batch) == Some(&source[..batch]);
        let batch = usize::try_from(batch).ok().filter(shared).ok_or_else(|| {
            error!(
                InvalidArgument,
                "batch_dims is {batch_dims}, but {source:?} and indices {indices:?} do not share \
                 that many dimensions before axis {axis}"
            )
        })?;
        let dims = args::chain([&source[..axis], &indices[batch..], &source[axis + 1..]]);
        Ok(Self { batch, axis, dims })
    }

    fn gather(&self, source: &Tensor, indices: &Tensor, memory: &dyn Allocator) -> Result<Tensor> {
        let dims = source.shape();
        let picks = Ints::of(indices, "the indices")?;
        produce(memory, source.dtype(), &self.dims, |out| {
            let choices = dims[self.axis];
            let slice = product(&dims[self.axis + 1..]);
            let from = bytes(source);
            let slice = slice * width(source.dtype());
            let planes_per_batch = product(&dims[self.batch..self.axis]);
            let picks_per_plane = product(&indices.shape()[self.batch..]);
            for (plane, out) in out.chunks_exact_mut(picks_per_plane * slice).enumerate() {
                let first = plane / planes_per_batch * picks_per_plane;
                for (out, at) in out.chunks_exact_mut(slice).zip(first..) {
                    let index = args::within(picks.get(at), at, choices)?;
                    let from = &from[(plane * choices + index) * slice..];
                    // A copy of constant length compiles to one instruction, and any other to a
                    // call.
                    match slice {
                        4 => out[..4].copy_from_slice(&from[..4]),
                        8 => out[..8].copy_from_slice(&from[..8]),
                        _ => out.copy_from_slice(&from[..slice]),
                    }
                }
            }
            Ok(())
        })
    }
}
