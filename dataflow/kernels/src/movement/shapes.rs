//! Ops that describe shapes and compute with them.

use tensorlane_base::{Result, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::common_dims;
use tensorlane_tensor::{Tensor, raw};

use crate::args::{self, Ints, PerDim};
use crate::kernel::{Built, multiple, per_element, single};

/// Shape and ShapeN.
pub fn shape(node: &Node) -> Built {
    let dtype = node.output_dtype(0)?;
    multiple(
        node,
        |_| 0,
        move |inputs, memory, outputs| {
            for dims in inputs.iter().map(Tensor::shape) {
                outputs.push(args::output(dtype, &[dims.len()], dims.iter().copied(), memory)?);
            }
            Ok(())
        },
    )
}

pub fn size(node: &Node) -> Built {
    let dtype = node.output_dtype(0)?;
    single(|_| 0, move |inputs, memory| args::output(dtype, &[], [inputs[0].len()], memory))
}

pub fn rank(_: &Node) -> Built {
    single(|_| 0, |inputs, _| Ok(Tensor::scalar(inputs[0].shape().len() as i32)))
}

/// The dimensions that a vector lists. Their product may be too large for a `Shape`.
fn lengths(shape: &Tensor) -> Result<PerDim<usize>> {
    args::list(shape, "a shape")?.into_iter().map(|len| args::whole(len, "a shape")).collect()
}

/// Two shapes, and the one that they broadcast to.
fn broadcast(inputs: &[Tensor]) -> Result<[PerDim<usize>; 3]> {
    let a = lengths(&inputs[0])?;
    let b = lengths(&inputs[1])?;
    let common = common_dims([&a[..], &b[..]])
        .ok_or_else(|| error!(InvalidArgument, "{a:?} and {b:?} do not broadcast together"))?;
    Ok([a, b, common])
}

pub fn broadcast_args(_: &Node) -> Built {
    single(
        |_| 0,
        |inputs, memory| {
            let [_, _, common] = broadcast(inputs)?;
            args::output(inputs[0].dtype(), &[common.len()], common, memory)
        },
    )
}

/// The axes that each operand's gradient is summed over.
pub fn broadcast_gradient_args(node: &Node) -> Built {
    multiple(
        node,
        |_| 0,
        |inputs, memory, outputs| {
            let [a, b, common] = broadcast(inputs)?;
            for own in [&a, &b] {
                let added = common.len() - own.len();
                let summed = |&axis: &usize| a != b && (axis < added || own[axis - added] == 1);
                let axes: PerDim<_> = (0..common.len()).filter(summed).collect();
                outputs.push(args::output(inputs[0].dtype(), &[axes.len()], axes, memory)?);
            }
            Ok(())
        },
    )
}

/// The offset of each of several shapes in their concatenation.
pub fn concat_offset(node: &Node) -> Built {
    multiple(
        node,
        |_| 0,
        |inputs, memory, outputs| {
            args::rank(&inputs[0], 0, "the axis")?;
            let axis = args::scalar(&inputs[0], "the axis")?;
            let first = lengths(&inputs[1])?;
            let axis = args::index(axis, first.len())
                .ok_or_else(|| error!(InvalidArgument, "the shape {first:?} has no axis {axis}"))?;
            let mut offset = PerDim::from_elem(0usize, first.len());
            for shape in &inputs[1..] {
                let dims = lengths(shape)?;
                let agrees = dims.len() == first.len()
                    && (0..dims.len()).all(|at| at == axis || dims[at] == first[at]);
                ensure!(
                    agrees,
                    InvalidArgument,
                    "cannot join {first:?} and {dims:?} along axis {axis}"
                );
                outputs.push(args::output(shape.dtype(), shape.shape(), offset.clone(), memory)?);
                offset[axis] = offset[axis].saturating_add(dims[axis]);
            }
            Ok(())
        },
    )
}

pub fn invert_permutation(_: &Node) -> Built {
    single(per_element(4), |inputs, memory| {
        let input = &inputs[0];
        let len = inputs[0].len();
        args::rank(input, 1, "a permutation")?;
        let order = Ints::of(input, "a permutation")?;
        let mut inverse = raw::scratch(memory, &[len])?;
        let inverse: &mut [u64] = inverse.as_mut_slice();
        inverse.fill(u64::MAX);
        for at in 0..len {
            let index = args::within(order.get(at), at, len)?;
            ensure!(inverse[index] == u64::MAX, InvalidArgument, "{index} is listed twice");
            inverse[index] = at as u64;
        }
        args::output(input.dtype(), &[len], inverse.iter().map(|&at| at as usize), memory)
    })
}
