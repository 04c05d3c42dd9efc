//! Convolutions and their gradients: attributes, shapes, and the choice of method.

use bytemuck::{cast_slice, cast_slice_mut};
use tensorlane_base::{Result, bail, ensure};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::compute_dtype;
use tensorlane_tensor::{Allocator, DType, Shape, Tensor};

use super::conv_shape::{Conv, ConvResult};
use super::window::{self, WindowAttrs};
use super::{depthwise, direct, im2col, layer, with_images};
use crate::args;
use crate::kernel::{Built, bytes, produce};
use crate::number::Number;

#[derive(Clone, Copy)]
struct Settings {
    wanted: ConvResult,
    depthwise: bool,
    window_attrs: WindowAttrs,
    strides: [usize; 2],
    dilations: [usize; 2],
}

pub fn conv(node: &Node) -> Built {
    kernel(node, ConvResult::Output, &[0])
}

pub fn input_gradient(node: &Node) -> Built {
    kernel(node, ConvResult::InputGradient, &[2])
}

pub fn filter_gradient(node: &Node) -> Built {
    kernel(node, ConvResult::FilterGradient, &[0, 2])
}

fn kernel(node: &Node, wanted: ConvResult, images: &'static [usize]) -> Built {
    let window_attrs = WindowAttrs::of(node)?;
    let spatial = |values: &[i64], what| match window_attrs.per_axis(values, 1, what)? {
        [1, rows, columns, 1] => Ok([rows, columns]),
        _ => bail!(Unimplemented, "{what} of the batch and the channels must be 1 in {values:?}"),
    };
    let settings = Settings {
        wanted,
        depthwise: node.op.starts_with("Depthwise"),
        window_attrs,
        strides: spatial(node.attrs.get("strides")?, "the strides")?,
        dilations: spatial(node.attrs.get_or("dilations", &[1; 4][..])?, "the dilations")?,
    };
    let compute = match compute_dtype(node.output_dtype(0)?) {
        DType::F32 => compute::<f32>,
        DType::F64 => compute::<f64>,
        DType::I32 => compute::<i32>,
        dtype => bail!(InvalidArgument, "this op does not take {dtype}"),
    };
    let cost = move |x: &[Tensor]| {
        let nanos = |(conv, dims): (Conv, [usize; 4])| {
            conv.cost().saturating_add(dims.into_iter().fold(1, usize::saturating_mul) as u64 / 8)
        };
        settings.measure(x).map_or(0, nanos)
    };
    let kernel = layer(node, cost, move |x, memory| {
        let (conv, dims) = settings.measure(x)?;
        let (a, b) = match wanted {
            ConvResult::Output => (&x[0], &x[1]),
            ConvResult::InputGradient => (&x[1], &x[2]),
            ConvResult::FilterGradient => (&x[0], &x[2]),
        };
        Ok([produce(memory, a.dtype(), &dims, |out| {
            if a.is_empty() || b.is_empty() {
                out.fill(0);
                return Ok(());
            }
            compute(&conv, wanted, [bytes(a), bytes(b)], out, memory)
        })?])
    });
    with_images(node, images, wanted != ConvResult::FilterGradient, kernel)
}

impl Settings {
    /// Checks the inputs, and returns the convolution's sizes and the result's shape.
    fn measure(&self, x: &[Tensor]) -> Result<(Conv, [usize; 4])> {
        let filter = match self.wanted {
            ConvResult::FilterGradient => {
                window::four(&args::vector(&x[1], "the filter's sizes")?, 0, "the filter's sizes")?
            }
            _ => window::dims(&x[1], "the filter")?,
        };
        Shape::new(&filter)?;
        let [rows, columns, depth, last] = filter;
        let image = match self.wanted {
            // `input_sizes` may list only the rows and columns.
            ConvResult::InputGradient if x[0].shape() == [2] && !self.depthwise => {
                let sizes = args::vector(&x[0], "the input's sizes")?;
                let [_, rows, columns, _] = window::four(&[0, sizes[0], sizes[1], 0], 0, "sizes")?;
                [window::dims(&x[2], "the gradient")?[0], rows, columns, depth]
            }
            ConvResult::InputGradient => self.window_attrs.listed(&x[0])?,
            _ => window::dims(&x[0], "the input")?,
        };
        let channels = image[3];
        let groups = if self.depthwise { depth } else { channels.checked_div(depth).unwrap_or(0) };
        let (filters, fits) = match self.depthwise {
            true => (depth * last, channels == depth),
            false => (last, groups > 0 && groups * depth == channels && last % groups == 0),
        };
        ensure!(
            fits,
            InvalidArgument,
            "an input of {image:?} does not have the depth for a filter of {filter:?}"
        );
        let window =
            self.window_attrs.slide(image, [rows, columns], self.strides, self.dilations)?;
        let conv = Conv { window, channels, filters, groups: groups.max(1) };
        if self.wanted == ConvResult::Output {
            return Ok((conv, window.output_dims(filters)));
        }
        window.check_gradient(&x[2], filters)?;
        Ok((conv, if self.wanted == ConvResult::InputGradient { image } else { filter }))
    }
}

/// `a` and `b` are two of the input, the filter and the output's gradient, in that order. None is
/// empty.
fn compute<T: Number>(
    conv: &Conv,
    wanted: ConvResult,
    [a, b]: [&[u8]; 2],
    out: &mut [u8],
    memory: &dyn Allocator,
) -> Result<()> {
    if conv.groups > 1 && conv.channels_per_group() == 1 {
        depthwise::compute::<T>(conv, wanted, cast_slice(a), cast_slice(b), cast_slice_mut(out));
        return Ok(());
    }
    if T::DTYPE == DType::F32 && wanted == ConvResult::Output && direct::suits(conv) {
        return direct::convolve(conv, cast_slice(a), cast_slice(b), cast_slice_mut(out), memory);
    }
    im2col::compute::<T>(conv, wanted, cast_slice(a), cast_slice(b), cast_slice_mut(out))
}
