//! Ops that copy no elements. Their output, if any, shares an existing buffer.

use tensorlane_base::{bail, ensure, error};
use tensorlane_graph::{Node, PartialShape};
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, Tensor, raw};

use crate::args::{self, PerDim};
use crate::kernel::{Built, bytes, multiple, single, width};

pub fn no_op(node: &Node) -> Built {
    multiple(node, |_| 0, |_, _, _| Ok(()))
}

pub fn constant(node: &Node, memory: &dyn Allocator) -> Built {
    let value = node.attrs.tensor("value", memory)?;
    let dtype = node.output_dtype(0)?;
    ensure!(value.dtype() == dtype, InvalidArgument, "a {dtype} constant holds {value:?}");
    single(|_| 0, move |_, _| Ok(value.clone()))
}

pub fn identity(_: &Node) -> Built {
    single(|_| 0, |inputs, _| Ok(inputs[0].clone()))
}

pub fn reshape(_: &Node) -> Built {
    single(
        |_| 0,
        |inputs, _| {
            let input = &inputs[0];
            let sizes = args::vector(&inputs[1], "the shape")?;
            let reshaped = resolve(input, &sizes).and_then(|dims| input.clone().reshape(dims).ok());
            reshaped.ok_or_else(|| error!(InvalidArgument, "cannot reshape {input:?} to {sizes:?}"))
        },
    )
}

/// Fills in the one size that may be -1.
fn resolve(input: &Tensor, sizes: &[i64]) -> Option<PerDim<usize>> {
    let open = sizes.iter().position(|&size| size == -1);
    let known =
        |(at, &size): (usize, &i64)| if open == Some(at) { Some(1) } else { size.try_into().ok() };
    let mut dims: PerDim<usize> = sizes.iter().enumerate().map(known).collect::<Option<_>>()?;
    if let Some(open) = open {
        // Zeros in both shapes are ignored, so that the -1 dimension is still determined.
        let counts = |&len: &usize| len != 0 || !sizes.contains(&0);
        let product =
            |dims: &[usize]| dims.iter().copied().filter(counts).try_fold(1, usize::checked_mul);
        dims[open] = product(input.shape())? / product(&dims)?;
    }
    Some(dims)
}

pub fn expand_dims(_: &Node) -> Built {
    single(
        |_| 0,
        |inputs, _| {
            let input = &inputs[0];
            let axis = args::scalar(&inputs[1], "the axis")?;
            let mut dims = PerDim::from_slice(input.shape());
            let axis = args::index(axis, dims.len() + 1)
                .ok_or_else(|| error!(InvalidArgument, "cannot give {input:?} an axis {axis}"))?;
            dims.insert(axis, 1);
            input.clone().reshape(dims)
        },
    )
}

pub fn squeeze(node: &Node) -> Built {
    let mut listed = node.attrs.get_or::<&[i64]>("squeeze_dims", &[])?.to_vec();
    listed.sort_unstable();
    listed.dedup();
    single(
        |_| 0,
        move |inputs, _| {
            let input = &inputs[0];
            let dims = inputs[0].shape();
            let mut kept: PerDim<_> =
                dims.iter().map(|&len| len != 1 || !listed.is_empty()).collect();
            for &axis in &listed {
                let axis = args::axis(axis, input)?;
                ensure!(
                    dims[axis] == 1,
                    InvalidArgument,
                    "cannot squeeze axis {axis} of {input:?}"
                );
                kept[axis] = false;
            }
            let dims = dims.iter().zip(kept).filter_map(|(&len, kept)| kept.then_some(len));
            input.clone().reshape(PerDim::from_iter(dims))
        },
    )
}

pub fn ensure_shape(node: &Node) -> Built {
    let shape: PartialShape = node.attrs.get("shape")?;
    single(
        |_| 0,
        move |inputs, _| {
            let input = &inputs[0];
            let fits = shape.admits(input.shape());
            ensure!(fits, InvalidArgument, "{input:?} is not compatible with the shape {shape}");
            Ok(input.clone())
        },
    )
}

pub fn bitcast(node: &Node) -> Built {
    let from = node.input_dtype(0)?;
    let to = node.output_dtype(0)?;
    let plain = [from, to].iter().all(|dtype| !matches!(dtype, DType::Bool | DType::String));
    ensure!(plain, InvalidArgument, "cannot take the bits of {from} as {to}");
    let old = width(from);
    let new = width(to);
    single(
        |_| 0,
        move |inputs, memory| {
            let input = &inputs[0];
            let mut dims = PerDim::from_slice(inputs[0].shape());
            if old > new {
                dims.push(old / new);
            } else if old < new && dims.pop() != Some(new / old) {
                bail!(InvalidArgument, "the last axis of {input:?} does not make one {to}");
            }
            let shape = Shape::new(&dims)?;
            // A slice may not be aligned for a wider dtype.
            raw::from_parts(to, shape.clone(), raw::buffer(input).clone()).or_else(|_| {
                raw::from_parts(to, shape, BufferMut::copy_of(memory, bytes(input))?.freeze())
            })
        },
    )
}
