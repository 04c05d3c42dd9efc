//! Plain functions over tensors, for the ops that keep tensors in lists and queues.

use std::ops::Range;

use tensorlane_base::{Result, bail, ensure};
use tensorlane_tensor::{Allocator, BufferMut, DType, Shape, Tensor, raw};

use crate::arithmetic::binary;
use crate::movement::strided::View;
use crate::movement::{concat, strings};

/// Joins one or more tensors of one dtype and shape along a new first axis.
pub fn stack(parts: &[Tensor], memory: &dyn Allocator) -> Result<Tensor> {
    let rows = parts.iter().map(|part| part.clone().reshape([&[1], part.shape()].concat()));
    concat(&rows.collect::<Result<Vec<_>>>()?, memory)
}

/// Joins one or more tensors of one dtype along their first axis.
pub fn concat(parts: &[Tensor], memory: &dyn Allocator) -> Result<Tensor> {
    let Some(first) = parts.first() else { bail!(InvalidArgument, "there is nothing to join") };
    ensure!(!first.shape().is_empty(), InvalidArgument, "cannot join scalars end to end");
    if let Some(odd) = parts.iter().find(|part| part.dtype() != first.dtype()) {
        bail!(InvalidArgument, "cannot join {first:?} and {odd:?}");
    }
    if first.dtype() != DType::String {
        return concat::along(0, parts, memory);
    }
    let (table, numbered) = strings::Table::of(parts, memory)?;
    table.look_up(&concat::along(0, &numbered, memory)?, memory)
}

/// A part of the first axis, which is kept. A large part shares the bytes of `tensor`.
pub fn rows(tensor: &Tensor, range: Range<usize>, memory: &dyn Allocator) -> Result<Tensor> {
    let fits =
        tensor.shape().first().is_some_and(|&len| range.start <= range.end && range.end <= len);
    ensure!(fits, InvalidArgument, "{tensor:?} has no rows {range:?}");
    let view = View::whole(tensor.shape()).narrow(0, range.start, range.len());
    if tensor.dtype() != DType::String {
        return view.read(tensor, memory);
    }
    let strings = tensor.strings()?.skip(view.start).take(view.dims.iter().product());
    raw::from_strings(memory, &view.dims, &Vec::from_iter(strings))
}

/// A tensor of zeros, falses or empty strings.
pub fn zeros(dtype: DType, dims: &[usize], memory: &dyn Allocator) -> Result<Tensor> {
    let shape = Shape::new(dims)?;
    // An empty string is stored as just its end offset, which is zero.
    let len = shape.bytes(if dtype == DType::String { DType::U64 } else { dtype })?;
    let mut buffer = BufferMut::new(memory, len)?;
    buffer.fill(0);
    raw::from_parts(dtype, shape, buffer.freeze())
}

/// The sum of two tensors of one dtype, with broadcasting. Strings are joined.
pub fn add(a: &Tensor, b: &Tensor, memory: &dyn Allocator) -> Result<Tensor> {
    ensure!(a.dtype() == b.dtype(), InvalidArgument, "cannot add {a:?} and {b:?}");
    let operands = [a.clone(), b.clone()];
    match a.dtype() {
        DType::String => strings::join(&operands, memory),
        dtype => binary::apply(binary::adder(dtype)?, &operands, dtype, memory),
    }
}

#[cfg(test)]
mod tests {
    use tensorlane_tensor::Heap;

    use super::*;

    #[test]
    fn numbers_and_strings_stack_and_come_apart() {
        let numbers = |dims: &[usize], values: &[i32]| Tensor::from_slice(dims, values).unwrap();
        let words = |dims: &[usize], values: &[&str]| Tensor::from_strings(dims, values).unwrap();
        for (a, b, both) in [
            (numbers(&[2], &[1, 2]), numbers(&[2], &[0, 0]), numbers(&[2, 2], &[1, 2, 0, 0])),
            (
                words(&[2], &["a", "bc"]),
                words(&[2], &["", ""]),
                words(&[2, 2], &["a", "bc", "", ""]),
            ),
        ] {
            let parts = [a.clone(), b.clone()];
            assert_eq!(stack(&parts, &Heap).unwrap(), both);
            assert_eq!(concat(&parts, &Heap), both.clone().reshape([4]));
            assert_eq!(rows(&both, 1..2, &Heap), b.clone().reshape([1, 2]));
            assert_eq!(rows(&both, 2..2, &Heap).unwrap().shape(), [0, 2]);
            assert_eq!(zeros(a.dtype(), &[2], &Heap).unwrap(), b);
            assert_eq!(add(&a, &b, &Heap).unwrap(), a);
            assert!(rows(&both, 1..3, &Heap).is_err() && stack(&[a, both], &Heap).is_err());
        }
        assert!(concat(&[numbers(&[1], &[1]), words(&[1], &["a"])], &Heap).is_err());
        assert!(stack(&[], &Heap).is_err());
    }
}
