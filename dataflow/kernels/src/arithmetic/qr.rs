//! The QR decomposition, by Householder reflections. Orthogonal initialisers are made from it.

use tensorlane_base::ensure;
use tensorlane_graph::Node;
use tensorlane_tensor::{DType, Tensor, raw};

use crate::args;
use crate::kernel::Built;
use crate::layers::{convert, layer};
use crate::movement::diagonals::matrices;

pub fn qr(node: &Node) -> Built {
    let is_full = node.attrs.get_or("full_matrices", false)?;
    let dtype = node.output_dtype(0)?;
    let real = matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
    ensure!(real, InvalidArgument, "this op does not take {dtype}");
    let cost = |x: &[Tensor]| {
        let side = matrices(x[0].shape()).map_or(0, |(_, rows, columns)| rows.max(columns));
        x[0].len().saturating_mul(side) as u64
    };
    layer(node, cost, move |x, memory| {
        let (batch, rows, columns) = matrices(x[0].shape())?;
        let inner = if is_full { rows } else { rows.min(columns) };
        let mut q = raw::scratch::<f64>(memory, &args::chain([batch, &[rows, inner]]))?;
        let mut r = raw::scratch::<f64>(memory, &args::chain([batch, &[inner, columns]]))?;
        if !q.as_slice().is_empty() {
            let input = convert(&x[0], DType::F64, memory)?;
            let mut work = raw::scratch::<f64>(memory, &[rows, columns])?;
            let work = work.as_mut_slice();
            let input = input.as_slice::<f64>()?;
            for (at, q) in q.as_mut_slice().chunks_exact_mut(rows * inner).enumerate() {
                work.copy_from_slice(&input[at * rows * columns..][..rows * columns]);
                let r = &mut r.as_mut_slice()[at * inner * columns..][..inner * columns];
                decompose(work, [rows, inner, columns], q, r);
            }
        }
        Ok([q.freeze(), r.freeze()])
    })
}

/// Each Householder vector is stored in `a`, in the part of its column that it has zeroed.
fn decompose(a: &mut [f64], [rows, inner, columns]: [usize; 3], q: &mut [f64], r: &mut [f64]) {
    let vector = |a: &[f64], k: usize| -> Vec<f64> {
        (k..rows).map(|row| if row == k { 1.0 } else { a[row * columns + k] }).collect()
    };
    let mut scales = vec![0.0; rows.min(columns)];
    for (k, scale) in scales.iter_mut().enumerate() {
        let head = a[k * columns + k];
        let under = (k + 1..rows).map(|row| row * columns + k);
        let tail = under.clone().fold(0.0, |norm: f64, at| norm.hypot(a[at]));
        if tail == 0.0 {
            continue;
        }
        // The sign that avoids cancellation, which is also TensorFlow's.
        let diagonal = if head >= 0.0 { -head.hypot(tail) } else { head.hypot(tail) };
        under.for_each(|at| a[at] /= head - diagonal);
        *scale = (diagonal - head) / diagonal;
        a[k * columns + k] = diagonal;
        let vector = vector(a, k);
        reflect(&mut a[k * columns..], columns, k + 1, &vector, *scale);
    }
    for (at, out) in r.iter_mut().enumerate() {
        *out = if at / columns <= at % columns { a[at] } else { 0.0 };
    }
    q.fill(0.0);
    (0..inner).for_each(|k| q[k * inner + k] = 1.0);
    for (k, &scale) in scales.iter().enumerate().rev() {
        reflect(&mut q[k * inner..], inner, k, &vector(a, k), scale);
    }
}

/// Multiplies the columns from `first` on by `I - scale * vector * vector'`.
fn reflect(matrix: &mut [f64], width: usize, first: usize, vector: &[f64], scale: f64) {
    let mut sums = vec![0.0; width - first];
    for (row, &v) in matrix.chunks_exact(width).zip(vector) {
        sums.iter_mut().zip(&row[first..]).for_each(|(sum, x)| *sum += v * x);
    }
    for (row, &v) in matrix.chunks_exact_mut(width).zip(vector) {
        row[first..].iter_mut().zip(&sums).for_each(|(x, sum)| *x -= scale * v * sum);
    }
}
