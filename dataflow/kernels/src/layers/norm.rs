//! Batch normalisation, and the other layers that sum over a batch.

use bytemuck::cast_slice;
use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::compute_dtype;
use tensorlane_tensor::{Allocator, DType, Tensor, raw};

use super::float::{Float, by_float};
use super::{channels_first, filled, layer, with_images};
use crate::args::product;
use crate::arithmetic::reduce::fold;
use crate::kernel::{Built, bytes, per_element};
use crate::number::{Number, by_dtype};

#[derive(Clone, Copy)]
struct Settings {
    epsilon: f64,
    training: bool,
    /// The weight of this batch in the running mean and variance.
    factor: f64,
}

impl Settings {
    fn of(node: &Node) -> Result<Self> {
        let data = node.input_dtype(0)?;
        let scale = node.input_dtype(2)?;
        let single = compute_dtype(data) == DType::F32 && scale == DType::F32;
        ensure!(single, InvalidArgument, "this op does not take {data} with a scale of {scale}");
        Ok(Self {
            epsilon: node.attrs.get_or("epsilon", 1e-4f32)?.into(),
            training: node.attrs.get_or("is_training", true)?,
            factor: node.attrs.get_or("exponential_avg_factor", 1f32)?.into(),
        })
    }
}

pub fn batch_norm(node: &Node) -> Built {
    let settings = Settings::of(node)?;
    let cost = per_element(1 + u64::from(settings.training));
    with_images(node, &[0], true, layer(node, cost, move |x, memory| settings.forward(x, memory)))
}

pub fn batch_norm_gradient(node: &Node) -> Built {
    let settings = Settings::of(node)?;
    let kernel = layer(node, per_element(1), move |x, memory| settings.backward(x, memory));
    with_images(node, &[0, 1], true, kernel)
}

/// The number of channels in `image`. Each of `vectors` must have that length.
fn channels(image: &Tensor, vectors: &[Tensor]) -> Result<usize> {
    let ([_, _, _, channels] | [_, _, _, _, channels]) = *image.shape() else {
        bail!(InvalidArgument, "the input must have 4 or 5 dimensions, but is {image:?}");
    };
    let fit = vectors.iter().all(|vector| vector.shape() == [channels]);
    ensure!(fit, InvalidArgument, "{vectors:?} must each have a value for {channels} channels");
    Ok(channels)
}

fn floats(tensor: &Tensor) -> &[f32] {
    cast_slice(bytes(tensor))
}

/// Sums `term` of the elements of `a` and `b` and their channel's `center`, for each channel.
#[inline(always)]
fn sums(a: &[f32], b: &[f32], center: &[f32], term: impl Fn(f32, f32, f32) -> f32) -> Vec<f64> {
    let mut sums = vec![0.0; center.len()];
    let channels = center.len().max(1);
    for (a, b) in a.chunks_exact(channels).zip(b.chunks_exact(channels)) {
        for (((sum, &a), &b), &center) in sums.iter_mut().zip(a).zip(b).zip(center) {
            *sum += f64::from(term(a, b, center));
        }
    }
    sums
}

/// Repeats a value for each channel, so that loops are long even if the channels are few.
fn repeated(values: impl Iterator<Item = f64>) -> Vec<f32> {
    let values: Vec<_> = values.map(|value| value as f32).collect();
    values.repeat(256usize.div_ceil(values.len()))
}

impl Settings {
    fn forward(self, x: &[Tensor], memory: &dyn Allocator) -> Result<[Tensor; 6]> {
        let fresh = self.training && self.factor == 1.0;
        let channels = channels(&x[0], if fresh { &x[1..3] } else { &x[1..] })?;
        let input = floats(&x[0]);
        let scale = floats(&x[1]);
        let offset = floats(&x[2]);
        let vector = |value: &dyn Fn(usize) -> f64| per_channel(channels, value, memory);
        let mut running = [x[3].clone(), x[4].clone()];
        let mut used = [x[3].clone(), x[4].clone()];
        if self.training {
            let count = (input.len() / channels.max(1)) as f64;
            let totals = sums(input, input, scale, |x, _, _| x);
            let mean = vector(&|at| totals[at] / count)?;
            let squares = sums(input, input, floats(&mean), |x, _, mean| (x - mean) * (x - mean));
            used = [mean, vector(&|at| squares[at] / count)?];
            // The running variance is an unbiased estimate.
            for (which, correction) in [1.0, count / (count - 1.0).max(1.0)].into_iter().enumerate()
            {
                running[which] = vector(&|at| {
                    let old = if fresh { 0.0 } else { floats(&x[3 + which])[at].into() };
                    let new = f64::from(floats(&used[which])[at]) * correction;
                    (1.0 - self.factor) * old + self.factor * new
                })?;
            }
        }
        let output = filled(memory, x[0].shape(), |out: &mut [f32]| {
            let mean = repeated(floats(&used[0]).iter().map(|&x| x.into()));
            let offset = repeated(offset.iter().map(|&x| x.into()));
            let gain = repeated(self.gains(scale, floats(&used[1])));
            for (out, input) in out.chunks_mut(gain.len()).zip(input.chunks(gain.len())) {
                let terms = input.iter().zip(&mean).zip(&gain).zip(&offset);
                for (out, (((x, mean), gain), offset)) in out.iter_mut().zip(terms) {
                    *out = (x - mean) * gain + offset;
                }
            }
            Ok(())
        })?;
        let [mean, variance] = running;
        let [used_mean, used_variance] = used;
        Ok([output, mean, variance, used_mean, used_variance, Tensor::scalar(0f32)])
    }

    fn gains(self, scale: &[f32], variance: &[f32]) -> impl Iterator<Item = f64> {
        let deviations = variance.iter().map(move |&it| (f64::from(it) + self.epsilon).sqrt());
        scale.iter().zip(deviations).map(|(&scale, deviation)| f64::from(scale) / deviation)
    }

    fn backward(self, x: &[Tensor], memory: &dyn Allocator) -> Result<[Tensor; 5]> {
        let channels = channels(&x[1], &x[2..5])?;
        let same = x[0].shape() == x[1].shape();
        ensure!(same, InvalidArgument, "the gradient {:?} must be shaped as {:?}", x[0], x[1]);
        let gradient = floats(&x[0]);
        let input = floats(&x[1]);
        let scale = floats(&x[2]);
        let mean = floats(&x[3]);
        let variance = floats(&x[4]);
        let totals = sums(gradient, input, mean, |gradient, _, _| gradient);
        let moments = sums(gradient, input, mean, |gradient, x, mean| gradient * (x - mean));
        let spread = |at: usize| f64::from(variance[at]) + self.epsilon;
        let of_input = filled(memory, x[1].shape(), |out: &mut [f32]| {
            let gain = repeated(self.gains(scale, variance));
            let rows = out.chunks_mut(gain.len()).zip(gradient.chunks(gain.len()));
            if !self.training {
                for (out, gradient) in rows {
                    out.iter_mut().zip(gradient).zip(&gain).for_each(|((out, a), b)| *out = a * b);
                }
                return Ok(());
            }
            // In training, each input also affects the batch's mean and variance.
            let count = (input.len() / channels) as f64;
            let shift = repeated(totals.iter().map(|total| total / count));
            let slope = repeated((0..channels).map(|at| moments[at] / count / spread(at)));
            let mean = repeated(mean.iter().map(|&mean| mean.into()));
            for ((out, gradient), input) in rows.zip(input.chunks(gain.len())) {
                let terms =
                    gradient.iter().zip(input).zip(&mean).zip(&shift).zip(&slope).zip(&gain);
                for (out, (((((g, x), mean), shift), slope), gain)) in out.iter_mut().zip(terms) {
                    *out = gain * (g - shift - (x - mean) * slope);
                }
            }
            Ok(())
        })?;
        let of_scale = per_channel(channels, &|at| moments[at] / spread(at).sqrt(), memory)?;
        let of_offset = per_channel(channels, &|at| totals[at], memory)?;
        let unused = Tensor::from_slice::<f32>([0], &[])?;
        Ok([of_input, of_scale, of_offset, unused.clone(), unused])
    }
}

fn per_channel(
    count: usize,
    value: &dyn Fn(usize) -> f64,
    memory: &dyn Allocator,
) -> Result<Tensor> {
    filled(memory, &[count], |out| {
        out.iter_mut().enumerate().for_each(|(at, out)| *out = value(at) as f32);
        Ok(())
    })
}

pub fn bias_add_gradient(node: &Node) -> Built {
    type Sum = fn(&Tensor, usize, &dyn Allocator) -> Result<Tensor>;
    let dtype = compute_dtype(node.input_dtype(0)?);
    let first = channels_first(node)?;
    let sum = by_dtype!(dtype, int | float | complex, T => sum_all_but::<T> as Sum)?;
    layer(node, per_element(1), move |x, memory| {
        let rank = x[0].shape().len();
        ensure!(rank >= 2, InvalidArgument, "{:?} must have at least 2 dimensions", x[0]);
        Ok([sum(&x[0], if first { 1 } else { rank - 1 }, memory)?])
    })
}

fn sum_all_but<T: Number>(input: &Tensor, axis: usize, memory: &dyn Allocator) -> Result<Tensor> {
    let channels = input.shape()[axis];
    let inner = product(&input.shape()[axis + 1..]);
    filled(memory, &[channels], |out: &mut [T]| {
        let mut sums = vec![T::Sum::default(); channels];
        for image in input.as_slice::<T>()?.chunks_exact(channels * inner.max(1)) {
            if inner == 1 {
                sums.iter_mut().zip(image).for_each(|(sum, x)| *sum = sum.add(x.cast()));
            } else {
                for (sum, plane) in sums.iter_mut().zip(image.chunks_exact(inner)) {
                    *sum = sum.add(fold(plane, T::Sum::default(), Number::add));
                }
            }
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum.cast());
        Ok(())
    })
}

pub fn l2_loss(node: &Node) -> Built {
    fn half_of_squares<T: Float>(x: &[Tensor], memory: &dyn Allocator) -> Result<[Tensor; 1]> {
        let mut lanes = [0.0; 8];
        for block in x[0].as_slice::<T>()?.chunks(lanes.len()) {
            lanes.iter_mut().zip(block).for_each(|(lane, x)| *lane += x.cast::<f64>().powi(2));
        }
        Ok([raw::from_slice(memory, &[], &[T::of(lanes.iter().sum::<f64>() / 2.0)])?])
    }
    layer(node, per_element(1), by_float!(node, half_of_squares)?)
}
