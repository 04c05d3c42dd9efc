//! Matrix products, single and batched.

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::{Result, bail, ensure, error};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::{common_dims, compute_dtype};
use tensorlane_tensor::{Allocator, BufferMut, DType, Tensor};

use crate::args::{PerDim, product};
use crate::kernel::{Built, bytes, produce, width};
use crate::layers::{convert, layer};
use crate::number::{Number, by_dtype};
use crate::threads::{self, MIN_NANOS_PER_THREAD};
use crate::walk::Walk;

/// The rows or columns of the result in one thread's tile. Each tile repacks the whole other
/// operand, so tiles must be large.
const TILE: usize = 192;

/// A node's transposition and batching attributes.
#[derive(Clone, Copy)]
pub struct MatMulAttrs {
    pub transposed: [bool; 2],
    pub batches: Batches,
}

/// Which batch dimensions an op allows. The batched ops also conjugate what they transpose.
#[derive(Clone, Copy, PartialEq)]
pub enum Batches {
    None,
    Equal,
    Broadcast,
}

/// The product of an `m` by `k` matrix and a `k` by `n` one. None of the three is zero.
#[derive(Clone, Copy, Default)]
pub struct Product {
    pub m: usize,
    pub k: usize,
    pub n: usize,
    /// The row stride and the column stride of each operand, in elements.
    pub strides: [[usize; 2]; 2],
    /// The row stride of the result, in elements.
    pub pitch: usize,
    pub conjugate: [bool; 2],
    /// Whether to add to the result instead of overwriting it.
    pub accumulate: bool,
}

pub type Multiply = fn(Product, &[u8], &[u8], &mut [u8]);

pub fn multiplier(dtype: DType) -> Result<Multiply> {
    by_dtype!(dtype, float | complex, T => inexact::<T> as Multiply)
        .or_else(|_| by_dtype!(dtype, int, T => exact::<T> as Multiply))
}

pub fn matmul(node: &Node) -> Built {
    kernel(node, ["transpose_a", "transpose_b"], Batches::None)
}

pub fn batch_matmul(node: &Node) -> Built {
    let batches = if node.op == "BatchMatMul" { Batches::Equal } else { Batches::Broadcast };
    kernel(node, ["adj_x", "adj_y"], batches)
}

fn kernel(node: &Node, flags: [&str; 2], batches: Batches) -> Built {
    let transposed = [node.attrs.get_or(flags[0], false)?, node.attrs.get_or(flags[1], false)?];
    let form = MatMulAttrs { transposed, batches };
    let dtype = compute_dtype(node.output_dtype(0)?);
    let multiply = multiplier(dtype)?;
    layer(
        node,
        move |x| form.cost(&x[0], &x[1]),
        move |x, memory| {
            let a = convert(&x[0], dtype, memory)?;
            let b = convert(&x[1], dtype, memory)?;
            Ok([form.run(multiply, &a, &b, memory)?])
        },
    )
}

impl MatMulAttrs {
    /// Checks the operands. Returns the product for each pair of matrices, and the result's batch
    /// dimensions.
    fn measure(self, a: &Tensor, b: &Tensor) -> Result<(Product, PerDim<usize>)> {
        let batched = self.batches != Batches::None;
        let split = |operand: &'_ Tensor, transposed: bool| match *operand.shape() {
            [ref batch @ .., rows, columns] if batched || batch.is_empty() => {
                Ok(match transposed {
                    true => (columns, rows, [1, columns]),
                    false => (rows, columns, [columns, 1]),
                })
            }
            _ => bail!(InvalidArgument, "{operand:?} is not a matrix"),
        };
        let (m, k, left) = split(a, self.transposed[0])?;
        let (rows, n, right) = split(b, self.transposed[1])?;
        ensure!(k == rows, InvalidArgument, "cannot multiply {a:?} by {b:?}: {k} is not {rows}");
        let batch = common_dims([a, b].map(batch_dims))
            .filter(|_| self.batches == Batches::Broadcast || batch_dims(a) == batch_dims(b))
            .ok_or_else(|| {
                error!(InvalidArgument, "the batches of {a:?} and {b:?} do not match")
            })?;
        let strides = [left, right];
        let conjugate = self.transposed.map(|flag| flag && batched);
        Ok((Product { m, k, n, strides, pitch: n, conjugate, accumulate: false }, batch))
    }

    fn cost(self, a: &Tensor, b: &Tensor) -> u64 {
        let Ok((Product { m, k, n, .. }, batch)) = self.measure(a, b) else { return 0 };
        let outputs = batch.into_iter().chain([m, n]).fold(1, usize::saturating_mul);
        cost(outputs, k) + (a.len() + b.len()) as u64 / 8
    }

    pub fn run(
        self,
        multiply: Multiply,
        a: &Tensor,
        b: &Tensor,
        memory: &dyn Allocator,
    ) -> Result<Tensor> {
        let (mut each, batch) = self.measure(a, b)?;
        let dims: PerDim<_> = batch.iter().copied().chain([each.m, each.n]).collect();
        produce(memory, a.dtype(), &dims, |out| {
            let size = width(a.dtype());
            let count = product(&batch);
            if each.k == 0 {
                out.fill(0);
                return Ok(());
            }
            if count == 1 || (product(batch_dims(b)) == 1 && !self.transposed[0]) {
                // A batch times one weight matrix is a single tall product, which packs the weights
                // once.
                each.m *= count;
                return each.in_tiles(multiply, size, [bytes(a), bytes(b)], out, memory);
            }
            let Product { m, k, n, .. } = each;
            let pairs = Walk::broadcast(&batch, [a, b].map(batch_dims)).offsets([0, 0]);
            let pairs: Vec<_> = pairs.collect();
            threads::split(out, m * n * size, self.cost(a, b), &|number, out| {
                let [i, j] = pairs[number];
                multiply(each, &bytes(a)[i * m * k * size..], &bytes(b)[j * k * n * size..], out);
            });
            Ok(())
        })
    }
}

/// The nanoseconds for `sums` dot products of length `terms`, at about 40 multiply-adds a
/// nanosecond.
pub fn cost(sums: usize, terms: usize) -> u64 {
    sums.saturating_mul(terms.saturating_add(16)) as u64 / 40
}

fn batch_dims(operand: &Tensor) -> &[usize] {
    &operand.shape()[..operand.shape().len() - 2]
}

impl Product {
    /// Multiplies matrices whose elements have `size` bytes, on several threads if they are large.
    fn in_tiles(
        self,
        multiply: Multiply,
        size: usize,
        [a, b]: [&[u8]; 2],
        out: &mut [u8],
        memory: &dyn Allocator,
    ) -> Result<()> {
        let Self { m, k, n, strides: [[down, _], [_, across]], .. } = self;
        let nanos = cost(m * n, k);
        if nanos < 4 * MIN_NANOS_PER_THREAD || m.max(n) <= TILE {
            multiply(self, a, b, out);
        } else if 4 * m >= n.min(16 * TILE) && m > TILE {
            threads::split(out, TILE * n * size, nanos, &|part, out| {
                let rows = Self { m: out.len() / (n * size), ..self };
                multiply(rows, &a[part * TILE * down * size..], b, out);
            });
        } else {
            // Threads cannot borrow columns of `out`, so each computes its tile in a temporary
            // buffer.
            let mut parts = BufferMut::new(memory, out.len())?;
            threads::split(&mut parts, m * TILE * size, nanos, &|part, out| {
                let n = out.len() / (m * size);
                multiply(Self { n, pitch: n, ..self }, a, &b[part * TILE * across * size..], out);
            });
            for (part, from) in parts.chunks(m * TILE * size).enumerate() {
                for (out, from) in out.chunks_mut(n * size).zip(from.chunks(from.len() / m)) {
                    out[part * TILE * size..][..from.len()].copy_from_slice(from);
                }
            }
        }
        Ok(())
    }
}

/// `T` is f32, f64 or one of their complex numbers; `gemm` panics on any other.
#[allow(unsafe_code)]
fn inexact<T: Number>(product: Product, a: &[u8], b: &[u8], out: &mut [u8]) {
    let Product { m, k, n, strides: [sa, sb], pitch, conjugate, accumulate } = product;
    let a = cast_slice::<u8, T>(a);
    let b = cast_slice::<u8, T>(b);
    let out = cast_slice_mut::<u8, T>(out);
    let holds = |len: usize, rows: usize, columns: usize, [down, across]: [usize; 2]| {
        let span = |count: usize, stride| count.checked_sub(1)?.checked_mul(stride);
        let last = span(rows, down).zip(span(columns, across));
        last.is_some_and(|(down, across)| down.saturating_add(across) < len)
    };
    assert!(holds(a.len(), m, k, sa) && holds(b.len(), k, n, sb));
    assert!(holds(out.len(), m, n, [pitch, 1]) && pitch >= n);
    let one = 1i64.cast();
    // SAFETY: each slice holds the matrix that its sizes and strides describe. The rows of `out` do
    // not overlap, and it is borrowed mutably, so it aliases neither operand.
    #[rustfmt::skip]
    unsafe {
        gemm::gemm(
            m, n, k,
            out.as_mut_ptr(), 1, pitch as isize, accumulate,
            a.as_ptr(), sa[1] as isize, sa[0] as isize,
            b.as_ptr(), sb[1] as isize, sb[0] as isize,
            one, one, false, conjugate[0], conjugate[1], gemm::Parallelism::None,
        );
    };
}

fn exact<T: Number>(product: Product, a: &[u8], b: &[u8], out: &mut [u8]) {
    let Product { m, k, n, strides: [sa, sb], pitch, accumulate, .. } = product;
    let a = cast_slice::<u8, T>(a);
    let b = cast_slice::<u8, T>(b);
    for (i, row) in cast_slice_mut::<u8, T>(out).chunks_mut(pitch).take(m).enumerate() {
        let row = &mut row[..n];
        let left = |l: usize| a[i * sa[0] + l * sa[1]];
        if !accumulate {
            row.fill(T::default());
        }
        // Either way, the inner loop runs along a stored row of `b`.
        if sb[1] == 1 {
            for l in 0..k {
                let factor = left(l);
                let terms = &b[l * sb[0]..];
                row.iter_mut().zip(terms).for_each(|(out, &b)| *out = out.add(factor.mul(b)));
            }
        } else {
            for (j, out) in row.iter_mut().enumerate() {
                *out = (0..k).fold(*out, |sum, l| sum.add(left(l).mul(b[l * sb[0] + j * sb[1]])));
            }
        }
    }
}
