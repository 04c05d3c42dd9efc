//! Set operations on vectors: Unique and ListDiff.

use std::collections::{HashMap, HashSet};

use tensorlane_base::Result;
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Tensor, raw};

use super::strings::Table;
use crate::args;
use crate::arithmetic::cast;
use crate::kernel::{Built, bytes, multiple, per_element, produce, width};
use crate::number::{by_dtype, is_integer, numeric};

/// A hashable key for each element of each vector. Equal elements get equal keys.
fn keys(vectors: &[Tensor], memory: &dyn Allocator) -> Result<Vec<Tensor>> {
    vectors.iter().try_for_each(|vector| args::rank(vector, 1, "the input"))?;
    let dtype = vectors[0].dtype();
    if dtype == DType::String {
        return Table::interned(vectors, memory);
    }
    let wide = if is_integer(numeric(dtype)) { DType::I64 } else { DType::F64 };
    let widen = cast::converter(dtype, wide)?;
    let mut next_nan = f64::NAN.to_bits();
    let key = |vector: &Tensor| {
        produce(memory, DType::I64, vector.shape(), |out| {
            widen(bytes(vector), out);
            // Every NaN differs from every other, and the two zeros are the same.
            for x in
                bytemuck::cast_slice_mut::<u8, f64>(out).iter_mut().filter(|_| wide == DType::F64)
            {
                next_nan += 1;
                *x = if x.is_nan() { f64::from_bits(next_nan) } else { *x + 0.0 };
            }
            Ok(())
        })
    };
    vectors.iter().map(key).collect()
}

fn pick(vector: &Tensor, places: &[usize], memory: &dyn Allocator) -> Result<Tensor> {
    if vector.dtype() == DType::String {
        let all = Vec::from_iter(vector.strings()?);
        let picked = Vec::from_iter(places.iter().map(|&at| all[at]));
        return raw::from_strings(memory, &[places.len()], &picked);
    }
    let size = width(vector.dtype());
    produce(memory, vector.dtype(), &[places.len()], |out| {
        for (out, at) in out.chunks_exact_mut(size).zip(places) {
            out.copy_from_slice(&bytes(vector)[at * size..][..size]);
        }
        Ok(())
    })
}

/// Checks the dtype of the node's input, and returns that of its index output.
fn index_dtype(node: &Node) -> Result<DType> {
    let dtype = node.input_dtype(0)?;
    if dtype != DType::String {
        by_dtype!(numeric(dtype), int | half | float, _T => ())?;
    }
    node.output_dtype(1)
}

/// Unique and UniqueWithCounts.
pub fn unique(node: &Node) -> Built {
    let dtype = index_dtype(node)?;
    let counted = node.output_count() == 3;
    multiple(node, per_element(40), move |inputs, memory, outputs| {
        let keys = keys(inputs, memory)?;
        let mut known = HashMap::new();
        let mut firsts = Vec::new();
        let mut counts = Vec::new();
        let numbers = keys[0].as_slice::<i64>()?.iter().enumerate().map(|(at, key)| {
            let number = *known.entry(key).or_insert_with(|| {
                firsts.push(at);
                counts.push(0);
                firsts.len() - 1
            });
            counts[number] += 1;
            number
        });
        let numbers = args::output(dtype, inputs[0].shape(), numbers, memory)?;
        outputs.extend([pick(&inputs[0], &firsts, memory)?, numbers]);
        if counted {
            outputs.push(args::output(dtype, &[counts.len()], counts, memory)?);
        }
        Ok(())
    })
}

pub fn list_diff(node: &Node) -> Built {
    let dtype = index_dtype(node)?;
    multiple(node, per_element(40), move |inputs, memory, outputs| {
        let keys = keys(inputs, memory)?;
        let all = keys[0].as_slice::<i64>()?;
        let unwanted = keys[1].as_slice::<i64>()?;
        let unwanted: HashSet<_> = unwanted.iter().collect();
        let kept = Vec::from_iter((0..all.len()).filter(|&at| !unwanted.contains(&all[at])));
        outputs.push(pick(&inputs[0], &kept, memory)?);
        outputs.push(args::output(dtype, &[kept.len()], kept, memory)?);
        Ok(())
    })
}
