//! Ops that find where elements are.

use std::cmp::Ordering;

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::{bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{DType, raw};

use super::cast::converter;
use super::unary::{Map, apply, map};
use crate::args::{self, Ints, PerDim, product};
use crate::kernel::{Built, bytes, multiple, per_element, produce, single, width};
use crate::number::{Real, by_dtype, numeric};
use crate::walk::row_major;

/// ArgMax and ArgMin.
pub fn arg_extreme(node: &Node) -> Built {
    type Search = fn(&[u8], usize, usize, bool, &mut [i64]);
    let dtype = numeric(node.input_dtype(0)?);
    let output = node.output_dtype(0)?;
    let search = by_dtype!(dtype, int | half | float, T => search::<T> as Search)?;
    let is_index = matches!(output, DType::I16 | DType::U16 | DType::I32 | DType::I64);
    ensure!(is_index, InvalidArgument, "output_type must be int32 or int64, not {output}");
    let narrow = converter(DType::I64, output)?;
    let least = node.op == "ArgMin";

    single(per_element(1), move |inputs, memory| {
        let input = &inputs[0];
        let axis = args::axis(args::scalar(&inputs[1], "the axis")?, input)?;
        let mut dims = PerDim::from_slice(input.shape());
        let len = dims.remove(axis);
        ensure!(len > 0, InvalidArgument, "axis {axis} of {input:?} is empty, so has no extreme");
        let found = produce(memory, DType::I64, &dims, |out| {
            search(bytes(input), len, product(&dims[axis..]), least, cast_slice_mut(out));
            Ok(())
        })?;
        if output == DType::I64 { Ok(found) } else { apply(narrow, &found, output, memory) }
    })
}

/// Finds the first extreme along the middle axis of `[_, len, inner]`. A NaN never wins.
fn search<T: Real>(input: &[u8], len: usize, inner: usize, least: bool, out: &mut [i64]) {
    let planes = cast_slice::<u8, T>(input).chunks_exact(len * inner);
    for (plane, out) in planes.zip(out.chunks_exact_mut(inner)) {
        for (column, out) in out.iter_mut().enumerate() {
            let mut best = (0, if least { T::HIGHEST } else { T::LOWEST });
            for (at, &value) in plane[column..].iter().step_by(inner).enumerate() {
                if if least { value < best.1 } else { value > best.1 } {
                    best = (at, value);
                }
            }
            *out = best.0 as i64;
        }
    }
}

/// The results are sorted whether or not that is asked for. A NaN counts as the greatest.
pub fn top_k(node: &Node) -> Built {
    /// Orders by descending value, and equal values by index.
    fn compare<T: Real>(row: &[u8], i: usize, j: usize) -> Ordering {
        let row = cast_slice::<u8, T>(row);
        let is_nan = |at: usize| row[at].partial_cmp(&row[at]).is_none();
        row[j].partial_cmp(&row[i]).unwrap_or_else(|| is_nan(j).cmp(&is_nan(i))).then(i.cmp(&j))
    }
    type Compare = fn(&[u8], usize, usize) -> Ordering;
    let dtype = node.input_dtype(0)?;
    let index_dtype = node.output_dtype(1)?;
    let compare = by_dtype!(dtype, int | half | float, T => compare::<T> as Compare)?;
    multiple(node, per_element(20), move |inputs, memory, outputs| {
        args::rank(&inputs[1], 0, "k")?;
        let input = &inputs[0];
        let k = args::whole(args::scalar(&inputs[1], "k")?, "k")?;
        let Some((&len, outer)) = input.shape().split_last().filter(|&(&len, _)| len >= k) else {
            bail!(InvalidArgument, "the last axis of {input:?} does not have {k} elements");
        };
        let dims = args::chain([outer, &[k]]);
        let size = width(dtype);
        let mut places = raw::scratch::<u64>(memory, &dims)?;
        outputs.push(produce(memory, dtype, &dims, |out| {
            let mut order = raw::scratch::<u64>(memory, &[len])?;
            let order = cast_slice_mut::<u64, usize>(order.as_mut_slice());
            let outs = out.chunks_exact_mut(k * size).zip(places.as_mut_slice().chunks_mut(k));
            for (row, (out, places)) in bytes(input).chunks_exact(len * size).zip(outs) {
                order.iter_mut().zip(0..).for_each(|(place, at)| *place = at);
                order.select_nth_unstable_by(k - 1, |&i, &j| compare(row, i, j));
                order[..k].sort_unstable_by(|&i, &j| compare(row, i, j));
                places.copy_from_slice(cast_slice(&order[..k]));
                for (out, at) in out.chunks_exact_mut(size).zip(&*order) {
                    out.copy_from_slice(&row[at * size..][..size]);
                }
            }
            Ok(())
        })?);
        let places = places.as_slice().iter().map(|&at| at as usize);
        outputs.push(args::output(index_dtype, &dims, places, memory)?);
        Ok(())
    })
}

pub fn in_top_k(_: &Node) -> Built {
    single(per_element(1), |inputs, memory| {
        args::rank(&inputs[0], 2, "the predictions")?;
        args::rank(&inputs[2], 0, "k")?;
        let dims = inputs[0].shape();
        let k = args::scalar(&inputs[2], "k")?;
        let fits = inputs[1].shape() == &dims[..1];
        ensure!(fits, InvalidArgument, "{:?} needs a target a row, not {:?}", inputs[0], inputs[1]);
        let scores = inputs[0].as_slice::<f32>()?;
        let targets = Ints::of(&inputs[1], "targets")?;
        produce(memory, DType::Bool, &dims[..1], |out| {
            for (at, out) in out.iter_mut().enumerate() {
                let row = &scores[at * dims[1]..][..dims[1]];
                let target = row.get(targets.get(at) as usize);
                let ahead = target.map(|target| row.iter().filter(|&x| x > target).count() as i64);
                let finite = row.iter().all(|score| score.is_finite());
                *out = (finite && ahead.is_some_and(|ahead| ahead < k)).into();
            }
            Ok(())
        })
    })
}

/// The coordinates of the elements that are not zero.
pub fn non_zero(node: &Node) -> Built {
    let flag = by_dtype!(numeric(node.input_dtype(0)?), int | half | float | complex, T => {
        (|from, to| map(from, to, |x: T| u8::from(x != T::default())))
            as Map
    })?;
    single(per_element(5), move |inputs, memory| {
        let dims = inputs[0].shape();
        let flags = apply(flag, &inputs[0], DType::Bool, memory)?;
        let found = || bytes(&flags).iter().enumerate().filter(|&(_, &flag)| flag == 1);
        produce(memory, DType::I64, &[found().count(), dims.len()], |out| {
            let strides = row_major(dims);
            let out = cast_slice_mut::<u8, usize>(out);
            for (out, (mut at, _)) in out.chunks_exact_mut(dims.len()).zip(found()) {
                for (out, &stride) in out.iter_mut().zip(&strides) {
                    *out = at / stride as usize;
                    at %= stride as usize;
                }
            }
            Ok(())
        })
    })
}
