//! Max pooling, average pooling, and their gradients.

use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::compute_dtype;
use tensorlane_tensor::{Allocator, Tensor};

use super::float::{Float, by_float};
use super::window::{self, Window, WindowAttrs};
use super::{filled, layer, with_images};
use crate::args;
use crate::kernel::Built;
use crate::number::{Real, by_dtype};

type Pool = fn(&Pooling, &[Tensor], &dyn Allocator) -> Result<Tensor>;

/// One pooling of one batch.
struct Pooling {
    window: Window,
    channels: usize,
    input: [usize; 4],
    output: [usize; 4],
}

#[derive(Clone, Copy)]
struct Settings {
    window_attrs: WindowAttrs,
    /// The window's size and its strides, unless they are the last two inputs.
    fixed: Option<[[usize; 4]; 2]>,
    /// Whether the first input holds the image's shape instead of the image.
    listed: bool,
    /// Whether the op may pool across channels.
    deep: bool,
}

pub fn max(node: &Node) -> Built {
    let dtype = compute_dtype(node.output_dtype(0)?);
    kernel(node, &[0], by_dtype!(dtype, int | float, T => greatest::<T> as Pool)?)
}

pub fn max_gradient(node: &Node) -> Built {
    let dtype = compute_dtype(node.output_dtype(0)?);
    kernel(node, &[0, 1, 2], by_dtype!(dtype, int | float, T => greatest_gradient::<T> as Pool)?)
}

pub fn average(node: &Node) -> Built {
    kernel(node, &[0], by_float!(node, mean)?)
}

pub fn average_gradient(node: &Node) -> Built {
    kernel(node, &[1], by_float!(node, mean_gradient)?)
}

fn kernel(node: &Node, images: &'static [usize], pool: Pool) -> Built {
    let window_attrs = WindowAttrs::of(node)?;
    let attr = |name| window_attrs.per_axis(node.attrs.get(name)?, 1, name);
    let fixed =
        if node.op.ends_with("V2") { None } else { Some([attr("ksize")?, attr("strides")?]) };
    let deep = matches!(&*node.op, "MaxPool" | "MaxPoolV2");
    let settings = Settings { window_attrs, fixed, listed: images[0] != 0, deep };
    let cost = move |x: &[Tensor]| settings.measure(x).map_or(0, |pooling| pooling.cost());
    let kernel = layer(node, cost, move |x, memory| Ok([pool(&settings.measure(x)?, x, memory)?]));
    with_images(node, images, true, kernel)
}

impl Settings {
    fn measure(&self, x: &[Tensor]) -> Result<Pooling> {
        let Self { window_attrs, fixed, listed, deep } = *self;
        let input =
            if listed { window_attrs.listed(&x[0])? } else { window::dims(&x[0], "the input")? };
        let given =
            |back, what| window_attrs.per_axis(&args::vector(&x[x.len() - back], what)?, 1, what);
        let [size, strides] = match fixed {
            Some(fixed) => fixed,
            None => [given(2, "ksize")?, given(1, "strides")?],
        };
        let [batch, rows, columns, channels] = input;
        match (size, strides) {
            ([1, height, width, 1], [1, down, across, 1]) => {
                let window = window_attrs.slide(input, [height, width], [down, across], [1, 1])?;
                let reached = [window.rows, window.columns].iter().all(|span| {
                    let last = span.output.saturating_sub(1) * span.stride;
                    span.before < span.size && last < span.before + span.input.max(1)
                });
                ensure!(reached, InvalidArgument, "a window of {size:?} lies wholly on padding");
                Ok(Pooling { window, channels, input, output: window.output_dims(channels) })
            }
            // The channels of a pixel are pooled as the columns of an image.
            ([1, 1, 1, depth], [1, _, _, step])
                if deep && depth == step && channels % depth == 0 =>
            {
                let image = [batch * rows * columns, 1, channels, 1];
                let window =
                    window_attrs.unpadded().slide(image, [1, depth], [1, depth], [1, 1])?;
                let output = [batch, rows, columns, channels / depth];
                Ok(Pooling { window, channels: 1, input, output })
            }
            _ => bail!(
                Unimplemented,
                "cannot pool {input:?} with a window of {size:?} and strides {strides:?}"
            ),
        }
    }
}

impl Pooling {
    fn cost(&self) -> u64 {
        let Window { batch, rows, columns } = self.window;
        let taps = [rows, columns].map(|span| span.size.min(span.input).max(span.stride));
        let factors = [batch, rows.output, columns.output, self.channels / 4 + 3, taps[0], taps[1]];
        factors.into_iter().fold(1, usize::saturating_mul) as u64
    }

    /// Each output pixel, with its channels in `values`.
    fn zip<'a, T>(&self, values: &'a [T]) -> impl Iterator<Item = (&'a [T], [usize; 3])> {
        let pixels = (!values.is_empty()).then(|| self.window.pixels(0));
        values.chunks_exact(self.channels).zip(pixels.into_iter().flatten())
    }
}

/// Reduces each window from `start`, then calls `finish` with its totals and its number of pixels.
#[inline(always)]
fn fold<T: Real>(
    pooling: &Pooling,
    input: &Tensor,
    memory: &dyn Allocator,
    start: T,
    combine: impl Fn(T, T) -> T,
    finish: impl Fn(&mut [T], usize),
) -> Result<Tensor> {
    let &Pooling { window, channels, .. } = pooling;
    let input = input.as_slice::<T>()?;
    filled(memory, &pooling.output, |out| {
        out.fill(start);
        for (out, pixel) in out.chunks_exact_mut(channels).zip(window.pixels(0)) {
            window.runs(pixel, false, |_, at, _| {
                let values = &input[at * channels..];
                out.iter_mut().zip(values).for_each(|(out, &value)| *out = combine(*out, value));
            });
            finish(out, window.covered(pixel));
        }
        Ok(())
    })
}

fn greatest<T: Real>(pooling: &Pooling, x: &[Tensor], memory: &dyn Allocator) -> Result<Tensor> {
    fold(pooling, &x[0], memory, T::LOWEST, Real::greater, |_, _| {})
}

fn mean<T: Float>(pooling: &Pooling, x: &[Tensor], memory: &dyn Allocator) -> Result<Tensor> {
    let divide =
        |sums: &mut [T], count| sums.iter_mut().for_each(|x| *x = *x / T::of(count as f64));
    fold(pooling, &x[0], memory, T::of(0.0), |a, b| a + b, divide)
}

/// Each gradient goes to the first maximum in its window.
fn greatest_gradient<T: Real>(
    pooling: &Pooling,
    x: &[Tensor],
    memory: &dyn Allocator,
) -> Result<Tensor> {
    let Pooling { window, channels, .. } = *pooling;
    x[1..3].iter().try_for_each(|it| window.check_gradient(it, channels))?;
    let input = x[0].as_slice::<T>()?;
    let gradients = x[2].as_slice::<T>()?;
    filled(memory, &pooling.input, |out: &mut [T]| {
        out.fill(T::default());
        let mut best = input[..channels].to_vec();
        let mut places = vec![0; channels];
        for (gradients, pixel) in pooling.zip(gradients) {
            let mut first = true;
            window.runs(pixel, false, |_, at, _| {
                let values = &input[at * channels..];
                for ((best, place), &value) in best.iter_mut().zip(&mut places).zip(values) {
                    let better = first | (value > *best);
                    *best = if better { value } else { *best };
                    *place = if better { at } else { *place };
                }
                first = false;
            });
            for (channel, (&place, &gradient)) in places.iter().zip(gradients).enumerate() {
                let out = &mut out[place * channels + channel];
                *out = out.add(gradient);
            }
        }
        Ok(())
    })
}

fn mean_gradient<T: Float>(
    pooling: &Pooling,
    x: &[Tensor],
    memory: &dyn Allocator,
) -> Result<Tensor> {
    let Pooling { window, channels, .. } = *pooling;
    window.check_gradient(&x[1], channels)?;
    filled(memory, &pooling.input, |out| {
        out.fill(T::of(0.0));
        for (gradients, pixel) in pooling.zip(x[1].as_slice::<T>()?) {
            let share = T::of((window.covered(pixel) as f64).recip());
            window.runs(pixel, false, |_, at, _| {
                let sums = out[at * channels..].iter_mut();
                sums.zip(gradients).for_each(|(sum, &gradient)| *sum = *sum + gradient * share);
            });
        }
        Ok(())
    })
}
