//! Changing the rows of a variable that indices pick. A row picked twice changes twice, in order.

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::{Result, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Tensor, raw};

use super::{dtype, rows, updating};
use crate::args::product;
use crate::arithmetic::combine;
use crate::kernel::{Built, Writable, bytes, width};
use crate::movement::scatter::Scatter;
use crate::number::{Number, by_dtype};

/// Updates elements from as many others, or all of them from a scalar.
pub type Combine = fn(&mut [u8], &[u8]);

#[inline(always)]
fn each<T: Number>(target: &mut [u8], updates: &[u8], function: impl Fn(T, T) -> T) {
    let target = cast_slice_mut::<u8, T>(target).iter_mut();
    match cast_slice(updates) {
        &[update] => target.for_each(|x| *x = function(*x, update)),
        updates => target.zip(updates).for_each(|(x, &update)| *x = function(*x, update)),
    }
}

macro_rules! combine {
    ($dtype:expr, $($family:ident)|+, $function:expr) => {
        by_dtype!($dtype, $($family)|+, T => {
            (|target, updates| each::<T>(target, updates, $function)) as Combine
        })
    };
}

pub fn adder(dtype: DType) -> Result<Combine> {
    combine!(dtype, int | half | float | complex, Number::add)
}

pub fn subtracter(dtype: DType) -> Result<Combine> {
    combine!(dtype, int | half | float | complex, Number::sub)
}

pub fn update(node: &Node) -> Built {
    kernel(node, |_| {
        Ok(|target, updates| {
            target.chunks_exact_mut(updates.len()).for_each(|part| part.copy_from_slice(updates));
        })
    })
}

pub fn add(node: &Node) -> Built {
    kernel(node, adder)
}

pub fn subtract(node: &Node) -> Built {
    kernel(node, subtracter)
}

pub fn multiply(node: &Node) -> Built {
    kernel(node, |dtype| combine!(dtype, int | half | float | complex, Number::mul))
}

pub fn divide(node: &Node) -> Built {
    kernel(node, |dtype| combine!(dtype, int | half | float | complex, Number::div))
}

pub fn min(node: &Node) -> Built {
    kernel(node, |dtype| combine!(dtype, int | half | float, |a, b| if b < a { b } else { a }))
}

pub fn max(node: &Node) -> Built {
    kernel(node, |dtype| combine!(dtype, int | half | float, |a, b| if b > a { b } else { a }))
}

/// The ScatterNd ops, which pick slices by lists of coordinates.
pub fn by_coordinates(node: &Node) -> Built {
    let scatter = Scatter::new(node, combine::Combine::named(&node.op))?;
    updating(|x| 5 * (x[1].len() + x[2].len()) as u64, move |x, memory| scatter.change(x, memory))
}

fn kernel(node: &Node, choose: fn(DType) -> Result<Combine>) -> Built {
    let dtype = dtype(node)?;
    let combine = choose(dtype)?;
    let size = width(dtype);
    let whole =
        by_dtype!(dtype, int, T => size_of::<T>()).ok().filter(|_| node.op.ends_with("Div"));
    let cost = |x: &[Tensor]| {
        let row = x[0].shape().get(1..).map_or(0, product);
        x[1].len().saturating_mul(row + 10) as u64
    };
    updating(cost, move |x, memory| {
        let (variable, rest) = x.split_at_mut(1);
        let variable = &mut variable[0];
        let indices = &rest[0];
        let updates = &rest[1];
        let one = updates.shape().is_empty();
        let fits = variable.shape().get(1..).is_some_and(|row| {
            one || updates.shape().strip_prefix(indices.shape()).is_some_and(|rest| rest == row)
        });
        ensure!(
            fits,
            InvalidArgument,
            "{updates:?} is neither a scalar nor a row of {variable:?} for each of {indices:?}"
        );
        let rows = rows(indices, variable.shape()[0])?;
        let len = product(&variable.shape()[1..]);
        if indices.is_empty() || len == 0 {
            return Ok(());
        }
        if let Some(size) = whole {
            let zero = bytes(updates).chunks(size).any(|it| it.iter().all(|&byte| byte == 0));
            ensure!(!zero, InvalidArgument, "cannot divide integers by zero");
        }
        if dtype == DType::String {
            let places = rows.flat_map(|row| row * len..(row + 1) * len).enumerate();
            let moves = places.map(|(from, to)| [to, if one { 0 } else { from }]);
            return replace_strings(variable, updates, moves, memory);
        }
        let mut target = Writable::new(variable, memory)?;
        let updates = bytes(updates).chunks(len * size).cycle();
        for (row, update) in rows.zip(updates) {
            combine(&mut target[row * len * size..][..len * size], update);
        }
        Ok(())
    })
}

/// Each of `moves` is an index in `variable`, and the index in `updates` of its new string.
pub fn replace_strings(
    variable: &mut Tensor,
    updates: &Tensor,
    moves: impl Iterator<Item = [usize; 2]>,
    memory: &dyn Allocator,
) -> Result<()> {
    let mut all = Vec::from_iter(variable.strings()?);
    let new = Vec::from_iter(updates.strings()?);
    moves.for_each(|[to, from]| all[to] = new[from]);
    *variable = raw::from_strings(memory, variable.shape(), &all)?;
    Ok(())
}
