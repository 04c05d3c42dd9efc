//! Convolutions as matrix products (im2col). The inputs under each window are copied into a row, a
//! block of rows at a time.

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::Result;

use super::conv_shape::{Conv, ConvResult};
use crate::arithmetic::matmul::{Product, multiplier};
use crate::number::Number;
use crate::threads::{self, MIN_NANOS_PER_THREAD};

/// The elements in a block of patches, sized to stay in the L2 cache.
const BLOCK: usize = 1 << 16;
/// The limit on the elements in all partial sums of a filter's gradient. One sum is always allowed.
const PARTIAL_SUMS: usize = 1 << 22;

pub fn compute<T: Number>(
    conv: &Conv,
    wanted: ConvResult,
    a: &[T],
    b: &[T],
    out: &mut [T],
) -> Result<()> {
    let multiply = multiplier(T::DTYPE)?;
    let multiply = |product, a: &[T], b: &[T], out: &mut [T]| {
        multiply(product, cast_slice(a), cast_slice(b), cast_slice_mut(out));
    };
    let Conv { window, filters, groups, .. } = *conv;
    let nanos = conv.cost();
    let patch = conv.patch();
    let filters_per_group = conv.filters_per_group();
    // Each block repacks the filter, so blocks grow with the number of filters to amortise that.
    let block = (BLOCK / patch).max(filters_per_group.min(128));
    let patch_buffer = |pixels: usize| vec![T::default(); pixels.min(block) * patch];
    match wanted {
        ConvResult::Output => threads::split(out, block * filters, nanos, &|number, out| {
            let m = out.len() / filters;
            let strides = [[patch, 1], [filters, 1]];
            let product = Product {
                m,
                k: patch,
                n: filters_per_group,
                strides,
                pitch: filters,
                ..Product::default()
            };
            let mut patches = patch_buffer(m);
            for group in 0..groups {
                copy_patches(conv, number * block, group, a, &mut patches);
                multiply(
                    product,
                    &patches,
                    &b[group * filters_per_group..],
                    &mut out[group * filters_per_group..],
                );
            }
        }),
        ConvResult::InputGradient => {
            let pixels = window.rows.output * window.columns.output;
            threads::split(out, out.len() / window.batch, nanos, &|image, out| {
                out.fill(T::default());
                let mut patches = patch_buffer(pixels);
                let strides = [[filters, 1], [1, filters]];
                let gradients = &b[image * pixels * filters..][..pixels * filters];
                for (number, gradients) in gradients.chunks(block * filters).enumerate() {
                    let m = gradients.len() / filters;
                    let k = filters_per_group;
                    let n = patch;
                    let product = Product { m, k, n, strides, pitch: n, ..Product::default() };
                    for group in 0..groups {
                        let first = group * filters_per_group;
                        multiply(product, &gradients[first..], &a[first..], &mut patches);
                        add_patches(conv, number * block, group, &patches[..m * n], out);
                    }
                }
            });
        }
        ConvResult::FilterGradient => {
            let pixels = b.len() / filters;
            let len = out.len();
            let parts =
                ((nanos / MIN_NANOS_PER_THREAD) as usize).min(PARTIAL_SUMS / len).clamp(1, 32);
            let share = pixels.div_ceil(parts).next_multiple_of(block);
            let mut sums = vec![T::default(); pixels.div_ceil(share) * len];
            threads::split(&mut sums, len, nanos, &|part, sum| {
                let mut patches = patch_buffer(pixels);
                let strides = [[1, patch], [filters, 1]];
                for pixel in (part * share..pixels).take(share).step_by(block) {
                    let m = patch;
                    let k = block.min(pixels - pixel);
                    let n = filters_per_group;
                    let product =
                        Product { m, k, n, strides, pitch: filters, ..Product::default() };
                    let product = Product { accumulate: true, ..product };
                    for group in 0..groups {
                        let first = group * filters_per_group;
                        copy_patches(conv, pixel, group, a, &mut patches[..k * m]);
                        multiply(
                            product,
                            &patches,
                            &b[pixel * filters + first..],
                            &mut sum[first..],
                        );
                    }
                }
            });
            out.fill(T::default());
            sums.chunks_exact(len).for_each(|sum| add(sum, out));
        }
    }
    Ok(())
}

/// Fills `patches` with one group's inputs, for the output pixels from `first` on.
fn copy_patches<T: Number>(
    conv: &Conv,
    first: usize,
    group: usize,
    input: &[T],
    patches: &mut [T],
) {
    let Conv { window, channels, groups, .. } = *conv;
    let depth = conv.channels_per_group();
    for (patch, pixel) in patches.chunks_exact_mut(conv.patch()).zip(window.pixels(first)) {
        if window.covered(pixel) * depth < patch.len() {
            patch.fill(T::default());
        }
        window.runs(pixel, groups == 1, |tap, at, len| {
            let from = &input[at * channels + group * depth..][..len * depth];
            patch[tap * depth..][..len * depth].copy_from_slice(from);
        });
    }
}

/// Adds each element of `patches` to the one that [`copy_patches`] would take it from.
fn add_patches<T: Number>(conv: &Conv, first: usize, group: usize, patches: &[T], image: &mut [T]) {
    let Conv { window, channels, groups, .. } = *conv;
    let depth = conv.channels_per_group();
    for (patch, pixel) in patches.chunks_exact(conv.patch()).zip(window.pixels(first)) {
        window.runs(pixel, groups == 1, |tap, at, len| {
            add(&patch[tap * depth..][..len * depth], &mut image[at * channels + group * depth..]);
        });
    }
}

#[inline]
fn add<T: Number>(terms: &[T], sums: &mut [T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = sum.add(term));
}
