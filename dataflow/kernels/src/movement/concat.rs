//! Joining tensors along an axis, and cutting one apart.

use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, Shape, Tensor, raw};

use super::strings;
use super::view::View;
use crate::args::{self, Ints, PerDim, product};
use crate::kernel::{Built, bytes, multiple, per_element, produce, single, width};

/// ConcatV2, whose axis comes last, and Concat, whose axis comes first.
pub fn concat(node: &Node) -> Built {
    let axis_first = node.op == "Concat";
    let kernel = single(per_element(1), move |inputs, memory| {
        let last = inputs.len() - 1;
        let (axis, parts) =
            if axis_first { (&inputs[0], &inputs[1..]) } else { (&inputs[last], &inputs[..last]) };
        along(args::axis(args::scalar(axis, "the axis")?, &parts[0])?, parts, memory)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn pack(node: &Node) -> Built {
    let axis = node.attrs.get_or("axis", 0)?;
    let kernel = single(per_element(1), move |parts, memory| {
        let first = &parts[0];
        let mut dims = PerDim::from_slice(parts[0].shape());
        let axis = args::index(axis, dims.len() + 1)
            .ok_or_else(|| error!(InvalidArgument, "cannot stack {first:?} along axis {axis}"))?;
        if let Some(odd) = parts.iter().find(|part| part.shape() != first.shape()) {
            bail!(InvalidArgument, "cannot stack {first:?} and {odd:?}");
        }
        dims.insert(axis, parts.len());
        interleave(parts, &dims, axis, memory)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

/// Concatenates `parts` along `axis`, which must be valid for the first. They share a dtype, which
/// is not string.
pub fn along(axis: usize, parts: &[Tensor], memory: &dyn Allocator) -> Result<Tensor> {
    let first = &parts[0];
    let mut dims = PerDim::from_slice(first.shape());
    for part in &parts[1..] {
        let agrees = part.shape().len() == dims.len()
            && (0..dims.len()).all(|at| at == axis || part.shape()[at] == dims[at]);
        ensure!(agrees, InvalidArgument, "cannot join {first:?} and {part:?} along axis {axis}");
        dims[axis] = dims[axis].saturating_add(part.shape()[axis]);
    }
    interleave(parts, &dims, axis, memory)
}

/// A tensor of `dims` that has a row of each part in turn, for each position before `axis`.
fn interleave(
    parts: &[Tensor],
    dims: &[usize],
    axis: usize,
    memory: &dyn Allocator,
) -> Result<Tensor> {
    if let [only] = parts {
        return only.clone().reshape(dims);
    }
    let dtype = parts[0].dtype();
    produce(memory, dtype, dims, |out| {
        let rows = product(&dims[..axis]);
        let mut at = 0;
        for part in parts {
            let len = part.len() / rows;
            if rows == 1 {
                out[at * width(dtype)..][..len * width(dtype)].copy_from_slice(bytes(part));
            } else {
                let view = View::whole(&[rows, product(&dims[axis..])]).narrow(1, at, len);
                view.write(bytes(part), width(dtype), out);
            }
            at += len;
        }
        Ok(())
    })
}

/// Splits `input` along `axis` into parts of `lens`, which must sum to its length. Unless `keep`,
/// the parts lose that axis.
fn cut(
    input: &Tensor,
    axis: usize,
    keep: bool,
    lens: impl Iterator<Item = usize>,
    memory: &dyn Allocator,
    outputs: &mut Vec<Tensor>,
) -> Result<()> {
    let whole = input.shape();
    let size = width(input.dtype());
    let mut at = 0;
    let contiguous = product(&whole[..axis]) == 1 && !input.is_empty();
    for len in lens {
        let view = View::whole(whole).narrow(axis, at, len);
        let dims = args::chain([&whole[..axis], &[len][..keep.into()], &whole[axis + 1..]]);
        // Even small parts share the input's buffer, since together they use all of it.
        let range = || view.start * size..(view.start + product(&dims)) * size;
        outputs.push(match contiguous.then(|| raw::buffer(input).slice(range())).flatten() {
            Some(shared) => raw::from_parts(input.dtype(), Shape::new(&dims)?, shared)?,
            None => view.read_as(input, &dims, memory)?,
        });
        at += len;
    }
    Ok(())
}

pub fn split(node: &Node) -> Built {
    let ways = node.output_count();
    let kernel = multiple(node, per_element(1), move |inputs, memory, outputs| {
        let input = &inputs[1];
        let axis = args::axis(args::scalar(&inputs[0], "the axis")?, input)?;
        let len = input.shape()[axis];
        let even = len.is_multiple_of(ways);
        ensure!(
            even,
            InvalidArgument,
            "axis {axis} of {input:?} does not split {ways} ways evenly"
        );
        cut(input, axis, true, std::iter::repeat_n(len / ways, ways), memory, outputs)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn split_v(node: &Node) -> Built {
    let ways = node.output_count();
    let kernel = multiple(node, per_element(1), move |inputs, memory, outputs| {
        let input = &inputs[0];
        let sizes = &inputs[1];
        let axis = args::axis(args::scalar(&inputs[2], "the axis")?, input)?;
        ensure!(sizes.shape() == [ways], InvalidArgument, "expected {ways} sizes, not {sizes:?}");
        let ints = Ints::of(sizes, "the sizes")?;
        let len = input.shape()[axis];
        let open = (0..ways).find(|&way| ints.get(way) == -1);
        let mut known = (0..ways).filter(|&way| Some(way) != open);
        let rest = known.try_fold(len, |rest, way| rest.checked_sub(ints.get(way) as usize));
        let Some(rest) = rest.filter(|&rest| rest == 0 || open.is_some()) else {
            bail!(InvalidArgument, "the sizes do not add up to axis {axis} of {input:?}");
        };
        let lens =
            (0..ways).map(|way| if Some(way) == open { rest } else { ints.get(way) as usize });
        cut(input, axis, true, lens, memory, outputs)
    });
    strings::allow(node.output_dtype(0)?, kernel)
}

pub fn unpack(node: &Node) -> Built {
    let ways = node.output_count();
    let axis = node.attrs.get_or("axis", 0)?;
    let kernel = multiple(node, per_element(1), move |inputs, memory, outputs| {
        let input = &inputs[0];
        let axis = args::axis(axis, &inputs[0])?;
        let fits = input.shape()[axis] == ways;
        ensure!(fits, InvalidArgument, "axis {axis} of {input:?} does not have {ways} parts");
        cut(input, axis, false, std::iter::repeat_n(1, ways), memory, outputs)
    });
    strings::allow(node.input_dtype(0)?, kernel)
}

pub fn roll(node: &Node) -> Built {
    let kernel = single(per_element(2), |inputs, memory| {
        let shifts = args::vector(&inputs[1], "shift")?;
        let axes = args::vector(&inputs[2], "axis")?;
        let fits = inputs[1].shape() == inputs[2].shape() && !inputs[0].shape().is_empty();
        ensure!(fits, InvalidArgument, "rolling needs a tensor, and a shift an axis: {inputs:?}");
        shifts.into_iter().zip(axes).try_fold(inputs[0].clone(), |rolled, (shift, axis)| {
            let axis = args::axis(axis, &rolled)?;
            let len = rolled.shape()[axis];
            let mut parts = Vec::new();
            let shift = shift.rem_euclid(len.max(1) as i64) as usize;
            cut(&rolled, axis, true, [len - shift, shift].into_iter(), memory, &mut parts)?;
            parts.reverse();
            along(axis, &parts, memory)
        })
    });
    strings::allow(node.output_dtype(0)?, kernel)
}
