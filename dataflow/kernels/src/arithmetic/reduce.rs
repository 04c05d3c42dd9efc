//! Reductions over axes.

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::{Result, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::{Allocator, DType, Element, Tensor};

use super::unary::map;
use crate::args::{self, Ints, PerDim};
use crate::kernel::{Built, bytes, produce, single, width};
use crate::number::{Number, Real, by_dtype, unsigned};
use crate::walk::Walk;

/// Reduces `values` with several accumulators, which vectorises where a single one would not.
#[inline(always)]
pub fn fold<T: Number, A: Number>(values: &[T], start: A, combine: impl Fn(A, A) -> A) -> A {
    let (blocks, rest) = values.as_chunks::<8>();
    let total = rest.iter().fold(start, |total, value| combine(total, value.cast()));
    if blocks.is_empty() {
        return total;
    }
    let mut lanes = [start; 8];
    for block in blocks {
        for (lane, value) in lanes.iter_mut().zip(block) {
            *lane = combine(*lane, value.cast());
        }
    }
    lanes.into_iter().fold(total, combine)
}

/// Reduces rows of `len` elements: each row to its own total if `across`, or else column by column.
#[inline(always)]
fn accumulate<T: Number, A: Number>(
    Rows { data, len, across }: Rows,
    totals: &mut [u8],
    start: A,
    f: impl Fn(A, A) -> A,
) {
    let rows = cast_slice::<u8, T>(data).chunks_exact(len);
    let totals = cast_slice_mut(totals);
    if across {
        rows.zip(totals).for_each(|(row, total)| *total = f(*total, fold(row, start, &f)));
    } else {
        for row in rows {
            totals.iter_mut().zip(row).for_each(|(total, x)| *total = f(*total, x.cast()));
        }
    }
}

/// A block of input rows, and the direction in which to reduce it.
struct Rows<'a> {
    data: &'a [u8],
    len: usize,
    across: bool,
}

/// The loops of one reduction of one dtype.
#[derive(Clone, Copy)]
struct Reducer {
    /// The dtype of the running totals.
    dtype: DType,
    start: fn(&mut [u8]),
    accumulate: fn(Rows, &mut [u8]),
    /// Converts the totals to outputs, given how many elements each total covers.
    finish: fn(&[u8], &mut [u8], usize),
}

impl Reducer {
    fn sum<T: Number>() -> Self {
        Self {
            dtype: T::Sum::DTYPE,
            start: |totals| totals.fill(0),
            accumulate: |row, totals| {
                accumulate::<T, _>(row, totals, T::Sum::default(), Number::add)
            },
            finish: |totals, out, _| map(totals, out, T::Sum::cast::<T>),
        }
    }

    fn mean<T: Number>() -> Self {
        let finish = |totals: &[u8], out: &mut [u8], count| {
            map(totals, out, |total: T::Sum| total.div((count as u64).cast()).cast::<T>());
        };
        Self { finish, ..Self::sum::<T>() }
    }

    fn max<T: Real>() -> Self {
        Self {
            dtype: T::DTYPE,
            start: |totals| cast_slice_mut(totals).fill(T::LOWEST),
            accumulate: |row, totals| accumulate::<T, T>(row, totals, T::LOWEST, Real::greater),
            finish: |totals, out, _| out.copy_from_slice(totals),
        }
    }

    fn min<T: Real>() -> Self {
        Self {
            start: |totals| cast_slice_mut(totals).fill(T::HIGHEST),
            accumulate: |row, totals| accumulate::<T, T>(row, totals, T::HIGHEST, Real::lesser),
            ..Self::max::<T>()
        }
    }

    fn prod<T: Number>() -> Self {
        Self {
            start: |totals| cast_slice_mut::<u8, T::Sum>(totals).fill(1u8.cast()),
            accumulate: |row, totals| accumulate::<T, T::Sum>(row, totals, 1u8.cast(), Number::mul),
            ..Self::sum::<T>()
        }
    }

    fn kernel(self, node: &Node) -> Built {
        let keep_dims = node.attrs.get_or("keep_dims", false)?;
        // Reducing an empty axis gives more elements than the input has.
        let cost = |x: &[Tensor]| x[0].shape().iter().map(|&len| len.max(1) as u64).product();
        single(cost, move |x, memory| self.reduce(&x[0], &x[1], keep_dims, memory))
    }

    fn reduce(
        self,
        input: &Tensor,
        axes: &Tensor,
        keep_dims: bool,
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        let dims = input.shape();
        let mut kept = PerDim::from_slice(dims);
        let mut folded = PerDim::from_elem(false, dims.len());
        let listed = Ints::of(axes, "the axes")?;
        let mut count = 1;
        for i in 0..axes.len() {
            let axis = args::axis(listed.get(i), input)?;
            ensure!(!folded[axis], InvalidArgument, "axis {axis} is listed twice");
            folded[axis] = true;
            kept[axis] = 1;
            count *= dims[axis];
        }
        let left = kept.iter().zip(folded).filter(|&(_, folded)| keep_dims || !folded);
        let out_dims: PerDim<_> = left.map(|(&len, _)| len).collect();
        if count == 1 {
            return input.clone().reshape(out_dims);
        }

        let totals = produce(memory, self.dtype, &kept, |totals| {
            (self.start)(totals);
            if !input.is_empty() {
                let mut walk = Walk::broadcast(dims, [&kept]);
                let columns = walk.pop();
                let rows = walk.pop();
                let size = width(self.dtype);
                let planes =
                    bytes(input).chunks_exact(rows.len * columns.len * width(input.dtype()));
                for (plane, [at]) in planes.zip(walk.offsets([0])) {
                    let plane =
                        Rows { data: plane, len: columns.len, across: columns.strides == [0] };
                    (self.accumulate)(plane, &mut totals[at * size..]);
                }
            }
            Ok(())
        })?;
        produce(memory, input.dtype(), &out_dims, |out| {
            (self.finish)(bytes(&totals), out, count);
            Ok(())
        })
    }
}

pub fn sum(node: &Node) -> Built {
    let dtype = node.input_dtype(0)?;
    by_dtype!(dtype, int | half | float | complex, T => Reducer::sum::<T>())?.kernel(node)
}

pub fn mean(node: &Node) -> Built {
    let dtype = node.input_dtype(0)?;
    by_dtype!(dtype, int | half | float | complex, T => Reducer::mean::<T>())?.kernel(node)
}

pub fn max(node: &Node) -> Built {
    by_dtype!(node.input_dtype(0)?, int | half | float, T => Reducer::max::<T>())?.kernel(node)
}

pub fn min(node: &Node) -> Built {
    by_dtype!(node.input_dtype(0)?, int | half | float, T => Reducer::min::<T>())?.kernel(node)
}

pub fn prod(node: &Node) -> Built {
    let dtype = unsigned(node.input_dtype(0)?);
    by_dtype!(dtype, unsigned | half | float | complex, T => Reducer::prod::<T>())?.kernel(node)
}

pub fn any(node: &Node) -> Built {
    Reducer::max::<u8>().kernel(node)
}

pub fn all(node: &Node) -> Built {
    Reducer { start: |totals| totals.fill(1), ..Reducer::min::<u8>() }.kernel(node)
}
