//! Strings, whose elements have no fixed width.
//!
//! An op that moves strings runs on their indices in a table, and the strings are looked up
//! afterwards.

use std::collections::HashMap;

use bytemuck::cast_slice_mut;
use tensorlane_base::{Result, error};
use tensorlane_tensor::{Allocator, BufferMut, DType, Tensor, raw};

use crate::args;
use crate::kernel::{Built, Kernel, produce};
use crate::walk::{Walk, common_shape};

/// Wraps `kernel`, which moves fixed-width elements, so that it also works if `dtype` is string.
pub fn allow(dtype: DType, kernel: Built) -> Built {
    if dtype == DType::String { Ok(Box::new(OnStringIndices(kernel?))) } else { kernel }
}

struct OnStringIndices(Box<dyn Kernel>);

impl Kernel for OnStringIndices {
    fn run(
        &self,
        inputs: &mut [Tensor],
        memory: &dyn Allocator,
        outputs: &mut Vec<Tensor>,
    ) -> Result<()> {
        let (table, mut numbered) = Table::of(inputs, memory)?;
        let first = outputs.len();
        self.0.run(&mut numbered, memory, outputs)?;
        for output in &mut outputs[first..] {
            *output = table.look_up(output, memory)?;
        }
        Ok(())
    }

    fn cost(&self, inputs: &[Tensor]) -> u64 {
        let text: usize = inputs.iter().map(|input| raw::buffer(input).len()).sum();
        self.0.cost(inputs).saturating_mul(20).saturating_add(text as u64)
    }
}

/// Strings by index. Entry 0 is empty, so that zero padding becomes empty strings.
pub struct Table<'a>(Vec<&'a [u8]>);

impl<'a> Table<'a> {
    /// Collects the strings in `tensors`, and returns `tensors` with indices in their place.
    pub fn of(tensors: &'a [Tensor], memory: &dyn Allocator) -> Result<(Self, Vec<Tensor>)> {
        let mut table = vec![&[][..]];
        let numbered = tensors.iter().map(|tensor| match tensor.dtype() {
            DType::String => number(tensor, &mut table, memory),
            _ => Ok(tensor.clone()),
        });
        let numbered = numbered.collect::<Result<_>>()?;
        Ok((Self(table), numbered))
    }

    /// Replaces the strings in `tensors` with ids, which are equal where the strings are.
    pub fn interned(tensors: &'a [Tensor], memory: &dyn Allocator) -> Result<Vec<Tensor>> {
        let mut known = HashMap::new();
        let mut number = |string| {
            let next = known.len();
            *known.entry(string).or_insert(next)
        };
        let numbered = |it: &'a Tensor| {
            args::output(DType::I64, it.shape(), it.strings()?.map(&mut number), memory)
        };
        tensors.iter().map(numbered).collect()
    }

    pub fn look_up(&self, numbers: &Tensor, memory: &dyn Allocator) -> Result<Tensor> {
        let strings = numbers.as_slice::<u64>()?.iter().map(|&number| self.0[number as usize]);
        raw::from_strings(memory, numbers.shape(), &collect(numbers.len(), strings)?)
    }
}

/// Appends the strings of `tensor` to `table`, and returns their indices there.
fn number<'a>(
    tensor: &'a Tensor,
    table: &mut Vec<&'a [u8]>,
    memory: &dyn Allocator,
) -> Result<Tensor> {
    let first = table.len() as u64;
    extend(table, tensor.len(), tensor.strings()?)?;
    produce(memory, DType::U64, tensor.shape(), |out| {
        cast_slice_mut::<u8, u64>(out).iter_mut().zip(first..).for_each(|(out, n)| *out = n);
        Ok(())
    })
}

/// Joins two tensors' strings pairwise, with broadcasting.
pub fn join(operands: &[Tensor], memory: &dyn Allocator) -> Result<Tensor> {
    let a = &operands[0];
    let b = &operands[1];
    let shape = common_shape(operands)?;
    let heads = collect(a.len(), a.strings()?)?;
    let tails = collect(b.len(), b.strings()?)?;
    // Allocate first, so that a result too large to hold is refused before the loop over it.
    let mut ends = raw::scratch::<u64>(memory, &shape)?;
    let pairs = || {
        let offsets = Walk::broadcast(&shape, [a.shape(), b.shape()]).offsets([0, 0]);
        offsets.map(|[i, j]| [heads[i], tails[j]])
    };
    let mut len = 0usize;
    for (end, [head, tail]) in ends.as_mut_slice().iter_mut().zip(pairs()) {
        len = len.saturating_add(head.len() + tail.len());
        *end = len as u64;
    }
    let mut text = BufferMut::new(memory, len)?;
    let mut rest = &mut text[..];
    for part in pairs().flatten() {
        let (out, after) = rest.split_at_mut(part.len());
        out.copy_from_slice(part);
        rest = after;
    }
    let mut start = 0;
    let joined = ends.as_slice().iter().map(|&end| end as usize);
    let joined = joined.map(|end| &text[std::mem::replace(&mut start, end)..end]);
    raw::from_strings(memory, &shape, &collect(shape.elements(), joined)?)
}

fn collect<'a>(count: usize, strings: impl Iterator<Item = &'a [u8]>) -> Result<Vec<&'a [u8]>> {
    let mut list = Vec::new();
    extend(&mut list, count, strings)?;
    Ok(list)
}

fn extend<T>(list: &mut Vec<T>, count: usize, items: impl Iterator<Item = T>) -> Result<()> {
    list.try_reserve(count)
        .map_err(|_| error!(ResourceExhausted, "no room for {count} strings"))?;
    list.extend(items);
    Ok(())
}
