//! Functions of two elements, with broadcasting.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Tensor};

use super::combine::Combine;
use super::unary::BLOCK;
use crate::args::PerDim;
use crate::kernel::{Built, Writable, bytes, consuming, per_element, produce, take, width};
use crate::number::{Number, by_dtype, unsigned};
use crate::walk::{Walk, broadcast_cost, common_shape};

/// Computes a row of results. Each operand is as long as the row, or is one element.
pub type Row = fn(&[u8], &[u8], &mut [u8]);

#[inline(always)]
pub fn row<T: Pod, U: Pod>(a: &[u8], b: &[u8], out: &mut [u8], function: impl Fn(T, T) -> U) {
    let out = cast_slice_mut::<u8, U>(out).iter_mut();
    match (cast_slice(a), cast_slice(b)) {
        (&[a], b) => out.zip(b).for_each(|(out, &b)| *out = function(a, b)),
        (a, &[b]) => out.zip(a).for_each(|(out, &a)| *out = function(a, b)),
        (a, b) => out.zip(a).zip(b).for_each(|((out, &a), &b)| *out = function(a, b)),
    }
}

/// A [`Row`], or a closure in its place.
type AnyRow<'a> = &'a dyn Fn(&[u8], &[u8], &mut [u8]);

/// Applies `row` to two operands of one dtype, and gives a tensor of `dtype`.
#[inline]
pub fn apply(
    row: impl Fn(&[u8], &[u8], &mut [u8]),
    operands: &[Tensor],
    dtype: DType,
    memory: &dyn Allocator,
) -> Result<Tensor> {
    let a = &operands[0];
    let b = &operands[1];
    let whole = if a.shape().is_empty() { b.shape() } else { a.shape() };
    if b.shape().is_empty() || b.shape() == whole {
        return produce(memory, dtype, whole, |out| {
            row(bytes(a), bytes(b), out);
            Ok(())
        });
    }
    let shape = common_shape(&operands[..2])?;
    produce(memory, dtype, &shape, |out| {
        let walk = Walk::broadcast(&shape, [a.shape(), b.shape()]);
        sweep(&row, walk, [bytes(a), bytes(b)], [width(a.dtype()), width(dtype)], out);
        Ok(())
    })
}

/// As [`apply`], but reuses an operand's buffer if it can be forwarded and has the result's size.
pub fn apply_in_place(
    row: AnyRow,
    operands: &mut [Tensor],
    dtype: DType,
    memory: &dyn Allocator,
) -> Result<Tensor> {
    let size = width(dtype);
    if let [a, b, ..] = operands
        && size == width(a.dtype())
    {
        for second in [false, true] {
            let (own, other) = if second { (&mut *b, &*a) } else { (&mut *a, &*b) };
            let mut pairs = own.shape().iter().rev().zip(other.shape().iter().rev());
            let covers = own.shape().len() >= other.shape().len()
                && pairs.all(|(own, other)| own == other || *other == 1);
            if covers
                && !own.is_empty()
                && let Some(mut forwarded) = Writable::forward(own)
            {
                let walk = Walk::broadcast(forwarded.shape(), [other.shape(), other.shape()]);
                overwrite(row, second, walk, bytes(other), size, &mut forwarded);
                return forwarded.finish(dtype);
            }
        }
    }
    apply(row, operands, dtype, memory)
}

/// Runs `row` in place over `out`, which holds the first operand or, if `second`, the second.
fn overwrite(row: AnyRow, second: bool, walk: Walk<2>, other: &[u8], size: usize, out: &mut [u8]) {
    let copy = std::cell::RefCell::new([0u64; BLOCK / 8]);
    let rewrite = |other: &[u8], _: &[u8], out: &mut [u8]| {
        let mut copy = copy.borrow_mut();
        for (at, block) in out.chunks_mut(BLOCK).enumerate() {
            let old = &mut cast_slice_mut(&mut *copy)[..block.len()];
            old.copy_from_slice(block);
            let other = if other.len() == size { other } else { &other[at * BLOCK..][..old.len()] };
            if second { row(other, old, block) } else { row(old, other, block) }
        }
    };
    sweep(&rewrite, walk, [other, other], [size; 2], out);
}

/// Calls `row` for each row of `out`. `sizes` are the element sizes of the operands and of the
/// result.
fn sweep(row: AnyRow, mut walk: Walk<2>, from: [&[u8]; 2], sizes: [usize; 2], out: &mut [u8]) {
    let [size, out_size] = sizes;
    let columns = walk.pop();
    let rows = walk.pop();
    let lens = columns.strides.map(|step| if step == 0 { size } else { columns.len * size });
    let downs = rows.strides.map(|step| step as usize * size);
    // For a short row, such as a bias, the call costs more than the work, so the row is tiled into
    // a long one.
    let repeats = !columns.strides.contains(&0) && downs.contains(&0);
    let band = if repeats { (BLOCK / lens[0]).clamp(1, rows.len) } else { 1 };
    let mut repeated = [0u64; BLOCK / 8];
    let repeated = cast_slice_mut::<u64, u8>(&mut repeated);

    let out_row = columns.len * out_size;
    for (plane, starts) in out.chunks_exact_mut(rows.len * out_row).zip(walk.offsets([0, 0])) {
        let mut from = [0, 1].map(|i| &from[i][starts[i] * size..]);
        if band > 1 {
            let short = &from[usize::from(downs[0] != 0)][..lens[0]];
            repeated.chunks_exact_mut(lens[0]).take(band).for_each(|it| it.copy_from_slice(short));
            from = [0, 1].map(|i| if downs[i] == 0 { &*repeated } else { from[i] });
        }
        for (top, out) in (0..rows.len).step_by(band).zip(plane.chunks_mut(band * out_row)) {
            let count = band.min(rows.len - top);
            let part = |i: usize| &from[i][top * downs[i]..][..count * lens[i]];
            row(part(0), part(1), out);
        }
    }
}

/// The kernel that applies a cheap `row`.
pub fn kernel(row: Result<Row>, node: &Node) -> Built {
    let row = row?;
    let dtype = node.output_dtype(0)?;
    consuming(broadcast_cost, move |operands, memory| apply_in_place(&row, operands, dtype, memory))
}

/// The [`Row`] of a function, for a dtype in one of the named families. The function may name `T`.
macro_rules! rows {
    ($dtype:expr, $($family:ident)|+, $T:ident => $function:expr) => {
        by_dtype!($dtype, $($family)|+, $T => {
            (|a, b, out| $crate::arithmetic::binary::row::<$T, _>(a, b, out, $function))
                as $crate::arithmetic::binary::Row
        })
    };
}

pub(crate) use rows;

pub fn adder(dtype: DType) -> Result<Row> {
    rows!(unsigned(dtype), unsigned | half | float | complex, T => Number::add)
}

pub fn bias_add(node: &Node) -> Built {
    let channels_first = match node.attrs.get_or("data_format", "NHWC")? {
        "NHWC" => false,
        "NCHW" => true,
        other => bail!(InvalidArgument, "data_format is '{other}', not NHWC or NCHW"),
    };
    let row = adder(node.input_dtype(0)?)?;
    consuming(per_element(1), move |inputs, memory| {
        let value = &inputs[0];
        let bias = &inputs[1];
        let rank = inputs[0].shape().len();
        ensure!(rank >= 2, InvalidArgument, "a bias needs 2 or more dimensions, not {value:?}");
        let axis = if channels_first { 1 } else { rank - 1 };
        let channels = value.shape()[axis];
        let fits = bias.shape() == [channels];
        ensure!(fits, InvalidArgument, "{value:?} needs a bias of [{channels}], not {bias:?}");
        let mut dims = PerDim::from_elem(1, rank - axis);
        dims[0] = channels;
        let dtype = value.dtype();
        inputs[1] = take(&mut inputs[1]).reshape(dims)?;
        apply_in_place(&row, inputs, dtype, memory)
    })
}

pub fn add_n(node: &Node) -> Built {
    let dtype = node.input_dtype(0)?;
    let row = adder(dtype)?;
    let add = Combine::Add.of(dtype)?;
    consuming(per_element(1), move |terms, memory| {
        let first = &terms[0];
        if let Some(odd) = terms.iter().find(|term| term.shape() != first.shape()) {
            bail!(InvalidArgument, "every term must have one shape, but got {first:?} and {odd:?}");
        }
        // Terms are added a block at a time, so that the running sum stays in the first-level cache.
        let add_all = |sum: &mut [u8], start: usize, terms: &[Tensor]| {
            terms.iter().for_each(|term| add(sum, &bytes(term)[start..][..sum.len()]));
        };
        match terms {
            [only] => return Ok(take(only)),
            [_, _] => return apply_in_place(&row, terms, dtype, memory),
            _ => {}
        }
        let (first, rest) = terms.split_at_mut(1);
        if let Some(mut sum) = Writable::forward(&mut first[0]) {
            sum.chunks_mut(BLOCK).enumerate().for_each(|(at, sum)| add_all(sum, at * BLOCK, rest));
            return sum.finish(dtype);
        }
        produce(memory, dtype, first[0].shape(), |out| {
            for (at, sum) in out.chunks_mut(BLOCK).enumerate() {
                let part = |term| &bytes(term)[at * BLOCK..][..sum.len()];
                row(part(&first[0]), part(&rest[0]), sum);
                add_all(sum, at * BLOCK, &rest[1..]);
            }
            Ok(())
        })
    })
}
