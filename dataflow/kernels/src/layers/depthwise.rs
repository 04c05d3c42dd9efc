//! Depthwise convolutions. Each group has one channel, so there is no matrix product to use.

use super::conv_shape::{Conv, ConvResult};
use crate::number::Number;
use crate::threads;

pub fn compute<T: Number>(conv: &Conv, wanted: ConvResult, a: &[T], b: &[T], out: &mut [T]) {
    let Conv { window, channels, filters, .. } = *conv;
    let pixels = window.rows.output * window.columns.output;
    out.fill(T::default());
    match wanted {
        ConvResult::Output => {
            const BLOCK: usize = 256;
            threads::split(out, BLOCK * filters, conv.cost(), &|block, out| {
                for (out, pixel) in out.chunks_exact_mut(filters).zip(window.pixels(block * BLOCK))
                {
                    window.runs(pixel, false, |tap, at, _| {
                        spread(out, &a[at * channels..][..channels], &b[tap * filters..]);
                    });
                }
            });
        }
        ConvResult::InputGradient => {
            threads::split(out, out.len() / window.batch, conv.cost(), &|image, out| {
                let gradients = b[image * pixels * filters..].chunks_exact(filters).take(pixels);
                for (gradient, pixel) in gradients.zip(window.pixels(0)) {
                    window.runs(pixel, false, |tap, at, _| {
                        collect(
                            &mut out[at * channels..][..channels],
                            gradient,
                            &a[tap * filters..],
                        );
                    });
                }
            });
        }
        ConvResult::FilterGradient => {
            // Summing a block at a time limits the rounding error of long sums.
            const BLOCK: usize = 1024;
            let mut sums = out.to_vec();
            for (block, gradients) in b.chunks(BLOCK * filters).enumerate() {
                let pixels = window.pixels(block * BLOCK);
                for (gradient, pixel) in gradients.chunks_exact(filters).zip(pixels) {
                    window.runs(pixel, false, |tap, at, _| {
                        let sums = &mut sums[tap * filters..][..filters];
                        spread(sums, &a[at * channels..][..channels], gradient);
                    });
                }
                for (out, sum) in out.iter_mut().zip(&mut sums) {
                    *out = out.add(std::mem::take(sum));
                }
            }
        }
    }
}

/// Adds to each filter's sum its channel's value times its factor.
#[inline]
fn spread<T: Number>(sums: &mut [T], values: &[T], factors: &[T]) {
    if sums.len() == values.len() {
        for ((sum, &value), &factor) in sums.iter_mut().zip(values).zip(factors) {
            *sum = sum.add(value.mul(factor));
        }
        return;
    }
    let each = sums.len() / values.len();
    for ((sums, &value), factors) in sums.chunks_mut(each).zip(values).zip(factors.chunks(each)) {
        sums.iter_mut().zip(factors).for_each(|(sum, &factor)| *sum = sum.add(value.mul(factor)));
    }
}

/// Adds to each channel's sum the values of its filters times their factors.
#[inline]
fn collect<T: Number>(sums: &mut [T], values: &[T], factors: &[T]) {
    if sums.len() == values.len() {
        return spread(sums, values, factors);
    }
    let each = values.len() / sums.len();
    for ((sum, values), factors) in
        sums.iter_mut().zip(values.chunks(each)).zip(factors.chunks(each))
    {
        *sum = values.iter().zip(factors).fold(*sum, |sum, (&a, &b)| sum.add(a.mul(b)));
    }
}
