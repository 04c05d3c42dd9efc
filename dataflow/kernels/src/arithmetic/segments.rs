//! Reductions over the rows that have the same id.

use bytemuck::cast_slice_mut;
use tensorlane_base::{Result, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Tensor};

use super::combine::Combine;
use crate::args::{self, Ints, PerDim};
use crate::kernel::{Built, bytes, produce, sized};
use crate::layers::float::{Float, by_float};
use crate::layers::{filled, layer};
use crate::movement::fill::repeat;
use crate::number::{Number, by_dtype};

/// Rows with a negative id are left out.
pub fn unsorted(node: &Node) -> Built {
    let dtype = node.input_dtype(0)?;
    let combine = Combine::named(&node.op);
    let update = combine.of(dtype)?;
    let start = combine.start(dtype)?;
    let dims = |inputs: &[Tensor]| {
        let data = &inputs[0];
        let ids = &inputs[1];
        args::rank(&inputs[2], 0, "num_segments")?;
        let count = args::whole(args::scalar(&inputs[2], "num_segments")?, "num_segments")?;
        let fits = data.shape().starts_with(ids.shape());
        ensure!(fits, InvalidArgument, "the shape of {data:?} must start with that of {ids:?}");
        Ok(args::chain([&[count], &data.shape()[ids.shape().len()..]]))
    };
    sized(dims, move |inputs, dims, memory| {
        let data = bytes(&inputs[0]);
        let ids = Ints::of(&inputs[1], "the ids")?;
        let kept = || (0..inputs[1].len()).map(|at| (at, ids.get(at))).filter(|&(_, id)| id >= 0);
        if !data.is_empty() {
            kept().try_for_each(|(at, id)| args::within(id, at, dims[0]).map(drop))?;
        }
        produce(memory, dtype, dims, |out| {
            repeat(&start, out);
            let row = out.len() / dims[0];
            for (at, id) in kept() {
                update(&mut out[id as usize * row..][..row], &data[at * row..][..row]);
            }
            Ok(())
        })
    })
}

/// Segment ops, and the SparseSegment ops, which first pick their rows by index.
pub fn sorted(node: &Node) -> Built {
    fn divide<T: Number>(row: &mut [u8], divisor: f64) {
        let each = |x: &mut T| *x = x.cast::<T::Sum>().div(divisor.cast()).cast();
        cast_slice_mut(row).iter_mut().for_each(each);
    }
    let dtype = node.input_dtype(0)?;
    let is_sparse = node.op.starts_with("Sparse");
    let is_mean = node.op.ends_with("Mean");
    let is_root = node.op.ends_with("SqrtN");
    let combine = if is_root { Combine::Add } else { Combine::named(&node.op) };
    let update = combine.of(dtype)?;
    let gap = if combine == Combine::Mul { combine } else { Combine::Add }.start(dtype)?;
    let divide =
        by_dtype!(dtype, int | half | float | complex, T => divide::<T> as fn(&mut [u8], f64))?;

    sized(sorted_dims, move |inputs, dims, memory| {
        let data = &inputs[0];
        let count = inputs[1].len();
        let picks = Ints::of(&inputs[1], "indices")?;
        let ids = &inputs[inputs.len() - 1];
        let ids = Ints::of(ids, "the ids")?;
        let rising = (1..count).all(|at| ids.get(at - 1) <= ids.get(at));
        let fits = rising && (count == 0 || ids.get(0) >= 0);
        ensure!(fits, InvalidArgument, "the ids of segments must be sorted, and not negative");
        produce(memory, dtype, dims, |out| {
            repeat(&gap, out);
            let row = out.len() / dims[0];
            let mut first = 0;
            for at in 0..count {
                let pick = if is_sparse { picks.get(at) } else { at as i64 };
                let from = &bytes(data)[args::within(pick, at, data.shape()[0])? * row..][..row];
                let total = &mut out[ids.get(at) as usize * row..][..row];
                if at == first {
                    total.copy_from_slice(from)
                } else {
                    update(total, from)
                }
                if at + 1 == count || ids.get(at + 1) != ids.get(at) {
                    let rows = (at + 1 - first) as f64;
                    if is_mean || is_root {
                        divide(total, if is_root { rows.sqrt() } else { rows });
                    }
                    first = at + 1;
                }
            }
            Ok(())
        })
    })
}

fn sorted_dims(inputs: &[Tensor]) -> Result<PerDim<usize>> {
    let data = &inputs[0];
    let ids = &inputs[inputs.len() - 1];
    let rows = if inputs.len() == 3 { Some(inputs[1].shape()) } else { data.shape().get(..1) };
    let fits = !data.shape().is_empty() && ids.shape().len() == 1 && rows == Some(ids.shape());
    ensure!(fits, InvalidArgument, "there must be one id for each row, but got {inputs:?}");
    let count = match ids.len().checked_sub(1) {
        Some(last) => args::whole(Ints::of(ids, "the ids")?.get(last), "the ids")? + 1,
        None => 0,
    };
    Ok(args::chain([&[count], &data.shape()[1..]]))
}

/// The gradients of the SparseSegment ops. Version 2 gives only the rows that were picked.
pub fn sparse_gradient(node: &Node) -> Built {
    let power = match &node.op {
        op if op.contains("Mean") => -1.0,
        op if op.contains("SqrtN") => -0.5,
        _ => 0.0,
    };
    let is_packed = node.op.ends_with("V2");
    let spread = by_float!(node, spread)?;
    let cost = move |x: &[Tensor]| {
        let rows = if is_packed { 0 } else { args::scalar(&x[3], "").map_or(0, |it| it as usize) };
        let row = x[0].shape().get(1..).map_or(0, args::product);
        rows.saturating_add(x[1].len()).saturating_mul(row.max(1)) as u64
    };
    layer(node, cost, move |x, memory| {
        let fits = !x[0].shape().is_empty() && x[1].shape() == x[2].shape();
        ensure!(fits, InvalidArgument, "there must be one id for each index, but got {x:?}");
        args::rank(&x[1], 1, "the indices").and(args::rank(&x[3], 0, "the number of rows"))?;
        let rows = args::whole(args::scalar(&x[3], "the number of rows")?, "the number of rows")?;
        let checked = |tensor: &Tensor, len| {
            let values = Ints::of(tensor, "each index and id")?;
            (0..tensor.len()).map(|at| args::within(values.get(at), at, len)).collect()
        };
        let picks: Result<Vec<_>> = checked(&x[1], rows);
        let mut picks = picks?;
        let ids = checked(&x[2], x[0].shape()[0])?;
        let mut kept = Vec::new();
        if is_packed {
            kept.clone_from(&picks);
            kept.sort_unstable();
            kept.dedup();
            picks.iter_mut().for_each(|pick| *pick = kept.partition_point(|it| it < pick));
        }
        let dims = args::chain([&[if is_packed { kept.len() } else { rows }], &x[0].shape()[1..]]);
        let sums = spread(&x[0], [&picks, &ids], power, &dims, memory)?;
        Ok([sums, args::output(DType::I64, &[kept.len()], kept, memory)?])
    })
}

/// Adds row `id` of `gradient` to row `pick` of the result, scaled by the segment's size to the
/// `power`.
fn spread<T: Float>(
    gradient: &Tensor,
    [picks, ids]: [&[usize]; 2],
    power: f64,
    dims: &[usize],
    memory: &dyn Allocator,
) -> Result<Tensor> {
    filled(memory, dims, |out: &mut [T]| {
        let row = out.len() / dims[0];
        let from = gradient.as_slice::<T>()?;
        let mut sizes = vec![0f64; gradient.shape()[0]];
        ids.iter().for_each(|&id| sizes[id] += 1.0);
        out.fill(T::of(0.0));
        for (&pick, &id) in picks.iter().zip(ids) {
            let scale = T::of(sizes[id].powf(power));
            let pairs = out[pick * row..][..row].iter_mut();
            pairs.zip(&from[id * row..]).for_each(|(out, &x)| *out = *out + x * scale);
        }
        Ok(())
    })
}
