//! Padding a tensor, with a constant or by mirroring.

use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, Tensor};

use super::fill::repeat;
use super::strings;
use super::view::View;
use crate::args::{self, PerDim, product};
use crate::arithmetic::combine::Combine;
use crate::kernel::{Built, bytes, per_element, produce, single, sized, width};

fn margins(inputs: &[Tensor]) -> Result<PerDim<[usize; 2]>> {
    args::margins(&inputs[1], inputs[0].shape().len(), "the paddings")
}

/// The dimensions of a tensor of `dims` with `margins`. They may be too large for a shape.
pub fn widened(dims: &[usize], margins: &[[usize; 2]]) -> PerDim<usize> {
    dims.iter()
        .zip(margins)
        .map(|(len, [before, after])| len.saturating_add(before + after))
        .collect()
}

fn padded_dims(inputs: &[Tensor]) -> Result<PerDim<usize>> {
    inputs.get(2).map_or(Ok(()), |value| args::rank(value, 0, "the value"))?;
    Ok(widened(inputs[0].shape(), &margins(inputs)?))
}

/// A view of a tensor of `dims` without its `margins`, which must fit.
pub fn interior(dims: &[usize], margins: &[[usize; 2]]) -> View {
    margins.iter().enumerate().fold(View::whole(dims), |view, (axis, &[before, after])| {
        view.narrow(axis, before, dims[axis] - before - after)
    })
}

/// Pads `input` by `margins` with the element `value`.
pub fn surround(
    input: &Tensor,
    margins: &[[usize; 2]],
    value: &[u8],
    memory: &dyn Allocator,
) -> Result<Tensor> {
    let dims = widened(input.shape(), margins);
    if *dims == *input.shape() {
        return Ok(input.clone());
    }
    produce(memory, input.dtype(), &dims, |out| {
        repeat(value, out);
        interior(&dims, margins).write(bytes(input), width(input.dtype()), out);
        Ok(())
    })
}

/// PadV2, and Pad, whose value is zero.
pub fn pad(node: &Node) -> Built {
    let kernel = sized(padded_dims, |inputs, _, memory| {
        surround(&inputs[0], &margins(inputs)?, inputs.get(2).map_or(&[0], bytes), memory)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

/// How many edge elements the mirror image skips: 1 for REFLECT and 0 for SYMMETRIC.
fn skipped(node: &Node) -> Result<usize> {
    match node.attrs.get("mode")? {
        "REFLECT" => Ok(1),
        "SYMMETRIC" => Ok(0),
        other => bail!(InvalidArgument, "mode is '{other}', not REFLECT or SYMMETRIC"),
    }
}

fn check_mirror(len: usize, margins: [usize; 2], skip: usize) -> Result<()> {
    let fits = margins.iter().all(|margin| margin + skip <= len);
    ensure!(fits, InvalidArgument, "an axis of {len} is too short to mirror {margins:?}");
    Ok(())
}

pub fn mirror_pad(node: &Node) -> Built {
    let skip = skipped(node)?;
    let kernel = sized(padded_dims, move |inputs, _, memory| {
        let mut result = inputs[0].clone();
        for (axis, [before, after]) in margins(inputs)?.into_iter().enumerate() {
            let mut dims = PerDim::from_slice(result.shape());
            let len = result.shape()[axis];
            check_mirror(len, [before, after], skip)?;
            if before + after == 0 {
                continue;
            }
            dims[axis] += before + after;
            let from = View::whole(result.shape());
            let size = width(result.dtype());
            let part = |first, len| from.clone().narrow(axis, first, len);
            let parts = [
                (0, part(skip, before).reverse(axis)),
                (before, part(0, len)),
                (before + len, part(len - skip - after, after).reverse(axis)),
            ];
            result = produce(memory, result.dtype(), &dims, |out| {
                for (at, part) in parts {
                    let target = View::whole(&dims).narrow(axis, at, part.dims[axis]);
                    part.copy(bytes(&result), size, &target, out);
                }
                Ok(())
            })?;
        }
        Ok(result)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn mirror_pad_grad(node: &Node) -> Built {
    let skip = skipped(node)?;
    let dtype = node.output_dtype(0)?;
    let add = Combine::Add.of(dtype)?;
    single(per_element(2), move |inputs, memory| {
        let mut result = inputs[0].clone();
        for (axis, [before, after]) in margins(inputs)?.into_iter().enumerate() {
            let mut dims = PerDim::from_slice(result.shape());
            let whole = result.shape()[axis];
            let len = whole.saturating_sub(before + after);
            check_mirror(len, [before, after], skip)?;
            if before + after == 0 {
                continue;
            }
            dims[axis] = len;
            result = produce(memory, dtype, &dims, |out| {
                let row = product(&dims[axis + 1..]) * width(dtype);
                let planes = bytes(&result).chunks_exact(whole * row);
                for (out, from) in out.chunks_exact_mut(len * row).zip(planes) {
                    out.copy_from_slice(&from[before * row..][..len * row]);
                    let left = (0..before).map(|i| (skip + i, before - 1 - i));
                    let right = (0..after).map(|i| (len - 1 - skip - i, before + len + i));
                    for (to, at) in left.chain(right) {
                        add(&mut out[to * row..][..row], &from[at * row..][..row]);
                    }
                }
                Ok(())
            })?;
        }
        Ok(result)
    })
}
