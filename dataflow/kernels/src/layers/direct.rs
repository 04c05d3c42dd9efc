//! Direct float32 convolution, which reads windows in place and accumulates in vector registers.
//!
//! Once the input is padded, every window is the same few runs of consecutive elements. A tile of
//! output pixels goes through those runs together, so each weight is loaded once for all of them.

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};
use tensorlane_base::Result;
use tensorlane_tensor::{Allocator, raw};

use super::conv_shape::Conv;
use super::window::Window;
use crate::threads;

/// The output pixels in a thread's job: a multiple of every tile's.
const BLOCK: usize = 120;

/// Whether this algorithm applies. It needs SIMD, and an input that is not mostly padding.
pub fn suits(conv: &Conv) -> bool {
    let Window { rows, columns, .. } = conv.window;
    let padded = rows.padded().saturating_mul(columns.padded());
    padded / 4 <= rows.input * columns.input + 8 && !matches!(Arch::new(), Arch::Scalar)
}

pub fn convolve(
    conv: &Conv,
    input: &[f32],
    filter: &[f32],
    out: &mut [f32],
    memory: &dyn Allocator,
) -> Result<()> {
    let Conv { window: Window { batch, rows, columns }, channels, .. } = *conv;
    let dims = [batch, rows.padded(), columns.padded(), channels];
    if dims[1..3] == [rows.input, columns.input] {
        return Arch::new().dispatch(PaddedConv { conv, input, filter, out, memory });
    }
    let mut padded = raw::scratch::<f32>(memory, &dims)?;
    let mut lines = input.chunks_exact(columns.input * channels);
    let padded_lines = padded.as_mut_slice().chunks_exact_mut(dims[2] * channels);
    for (out, row) in padded_lines.zip((0..dims[1]).cycle()) {
        let inside = (rows.before..rows.before + rows.input).contains(&row);
        let line = if inside { lines.next().unwrap_or_default() } else { &[] };
        let (before, rest) = out.split_at_mut(columns.before * channels);
        before.fill(0.0);
        rest[..line.len()].copy_from_slice(line);
        rest[line.len()..].fill(0.0);
    }
    Arch::new().dispatch(PaddedConv { conv, input: padded.as_slice(), filter, out, memory })
}

/// A convolution of padded input.
struct PaddedConv<'a> {
    conv: &'a Conv,
    input: &'a [f32],
    filter: &'a [f32],
    out: &'a mut [f32],
    memory: &'a dyn Allocator,
}

/// Some consecutive filters of one group, which are computed together.
struct Panel {
    first: usize,
    count: usize,
    /// How many vectors hold the filters. If 0, there is a single filter, vectorised along the
    /// input runs.
    vectors: usize,
    /// Where its packed weights start.
    weights: usize,
}

/// What the jobs of one convolution share.
struct Plan<'a> {
    conv: &'a Conv,
    input: &'a [f32],
    /// The offset of each contiguous run from the window's first element.
    runs: Vec<usize>,
    /// The length of each run.
    len: usize,
    panels: Vec<Panel>,
    weights: &'a [f32],
}

impl WithSimd for PaddedConv<'_> {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let Self { conv, input, filter, out, memory } = self;
        let (runs, len) = runs(conv);
        let (panels, size) = panels(conv, len, S::F32_LANES);
        let mut weights = raw::scratch::<f32>(memory, &[size])?;
        pack(conv, filter, &panels, S::F32_LANES, weights.as_mut_slice());
        let plan = &Plan { conv, input, runs, len, panels, weights: weights.as_slice() };
        threads::split(out, BLOCK * conv.filters, conv.cost(), &|block, out| {
            simd.vectorize(Job { plan, first: block * BLOCK, out });
        });
        Ok(())
    }
}

fn runs(conv: &Conv) -> (Vec<usize>, usize) {
    let Window { rows, columns, .. } = conv.window;
    let merged = if conv.groups == 1 && columns.dilation == 1 { columns.size } else { 1 };
    let starts = (0..rows.size).flat_map(|row| {
        let line = row * rows.dilation * columns.padded();
        (0..columns.size / merged).map(move |tap| (line + tap * columns.dilation) * conv.channels)
    });
    (starts.collect(), merged * conv.channels_per_group())
}

/// Divides the filters into panels, and returns the total length of their packed weights too.
fn panels(conv: &Conv, run: usize, lanes: usize) -> (Vec<Panel>, usize) {
    let mut panels = Vec::new();
    let mut first = 0;
    let mut weights = 0;
    while first < conv.filters {
        let left = conv.filters_per_group() - first % conv.filters_per_group();
        let vectors = match left.div_ceil(lanes) {
            _ if 2 * left < lanes && run >= 2 * lanes => 0,
            1 => 1,
            3 | 5 => 3,
            _ => 2,
        };
        let count = left.min(vectors * lanes).max(1);
        panels.push(Panel { first, count, vectors, weights });
        first += count;
        weights += (conv.patch() * (vectors * lanes).max(1)).next_multiple_of(lanes);
    }
    (panels, weights)
}

fn pack(conv: &Conv, filter: &[f32], panels: &[Panel], lanes: usize, packed: &mut [f32]) {
    packed.fill(0.0);
    for &Panel { first, count, vectors, weights } in panels {
        let rows = packed[weights..].chunks_exact_mut((vectors * lanes).max(1));
        for (to, from) in rows.zip(filter.chunks_exact(conv.filters)) {
            to[..count].copy_from_slice(&from[first..][..count]);
        }
    }
}

/// The output pixels from `first` on.
struct Job<'a> {
    plan: &'a Plan<'a>,
    first: usize,
    out: &'a mut [f32],
}

impl WithSimd for Job<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { plan, first, out } = self;
        let Conv { window, channels, filters, .. } = *plan.conv;
        let height = window.rows.padded();
        let width = window.columns.padded();
        // A last tile that is not full repeats the first window, and drops those sums.
        let mut corners = [0; BLOCK];
        let pixels = window.pixels(first).take(out.len() / filters);
        for (corner, [image, row, column]) in corners.iter_mut().zip(pixels) {
            let line = image * height + row * window.rows.stride;
            *corner = (line * width + column * window.columns.stride) * channels;
        }
        for panel in &plan.panels {
            let input = &plan.input
                [panel.first / plan.conv.filters_per_group() * plan.conv.channels_per_group()..];
            // Each tile fills most of 16 registers.
            match panel.vectors {
                0 => plan.along::<S, 8>(simd, panel, input, &corners, out),
                1 => plan.across::<S, 10, 1>(simd, panel, input, &corners, out),
                2 => plan.across::<S, 6, 2>(simd, panel, input, &corners, out),
                _ => plan.across::<S, 4, 3>(simd, panel, input, &corners, out),
            }
        }
    }
}

// Closures are avoided here: one that is not inlined loses the vector instructions.
#[allow(clippy::needless_range_loop, reason = "constant bounds unroll, and keep sums in registers")]
impl Plan<'_> {
    /// Tiles of `P` pixels by `V` vectors of filters.
    #[inline(always)]
    fn across<S: Simd, const P: usize, const V: usize>(
        &self,
        simd: S,
        panel: &Panel,
        input: &[f32],
        corners: &[usize],
        out: &mut [f32],
    ) {
        let filters = self.conv.filters;
        let len = self.len;
        let weights = S::as_simd_f32s(&self.weights[panel.weights..]).0.as_chunks::<V>().0;
        for (out, corners) in out.chunks_mut(P * filters).zip(corners.as_chunks::<P>().0) {
            let mut sums = [[simd.splat_f32s(0.0); V]; P];
            for (number, &run) in self.runs.iter().enumerate() {
                let weights = &weights[number * len..][..len];
                let input = &input[run..];
                let mut lines = [input; P];
                for p in 0..P {
                    lines[p] = &input[corners[p]..][..len];
                }
                for k in 0..len {
                    for p in 0..P {
                        let x = simd.splat_f32s(lines[p][k]);
                        for v in 0..V {
                            sums[p][v] = simd.mul_add_e_f32s(x, weights[k][v], sums[p][v]);
                        }
                    }
                }
            }
            for (out, sums) in out.chunks_exact_mut(filters).zip(sums) {
                let out = &mut out[panel.first..][..panel.count];
                if panel.count == V * S::F32_LANES {
                    cast_slice_mut::<f32, u8>(out).copy_from_slice(cast_slice(&sums));
                } else {
                    out.copy_from_slice(&cast_slice(&sums)[..panel.count]);
                }
            }
        }
    }

    /// Tiles of `P` pixels by one filter.
    #[inline(always)]
    fn along<S: Simd, const P: usize>(
        &self,
        simd: S,
        panel: &Panel,
        input: &[f32],
        corners: &[usize],
        out: &mut [f32],
    ) {
        let filters = self.conv.filters;
        let len = self.len;
        let lanes = S::F32_LANES;
        let whole = len / lanes;
        // A run's remainder is loaded as one last overlapping vector, with the lanes already summed
        // masked out.
        let mut fresh = simd.splat_f32s(0.0);
        cast_slice_mut::<_, u32>(std::slice::from_mut(&mut fresh))[lanes - len % lanes..].fill(!0);
        for (out, corners) in out.chunks_mut(P * filters).zip(corners.as_chunks::<P>().0) {
            let mut sums = [simd.splat_f32s(0.0); P];
            for (number, &run) in self.runs.iter().enumerate() {
                let weights = &self.weights[panel.weights + number * len..];
                let input = &input[run..];
                let factors = vectors::<S>(weights, whole);
                let mut lines = [factors; P];
                for p in 0..P {
                    lines[p] = vectors::<S>(&input[corners[p]..], whole);
                }
                for k in 0..whole {
                    for p in 0..P {
                        sums[p] = simd.mul_add_e_f32s(lines[p][k], factors[k], sums[p]);
                    }
                }
                if whole * lanes < len {
                    let factor = simd.and_f32s(vectors::<S>(&weights[len - lanes..], 1)[0], fresh);
                    for p in 0..P {
                        let x = vectors::<S>(&input[corners[p] + len - lanes..], 1)[0];
                        sums[p] = simd.mul_add_e_f32s(simd.and_f32s(x, fresh), factor, sums[p]);
                    }
                }
            }
            for (out, sum) in out.chunks_exact_mut(filters).zip(sums) {
                out[panel.first] = simd.reduce_sum_f32s(sum);
            }
        }
    }
}

#[inline(always)]
fn vectors<S: Simd>(values: &[f32], count: usize) -> &[S::f32s] {
    &S::as_simd_f32s(values).0[..count]
}
