//! The layers of neural networks, and their gradients.
//!
//! Their inner loops handle neither half precision nor NCHW. [`layer`] and [`with_images`] convert
//! to and from those.

pub mod activation;
pub mod conv;
mod conv_shape;
mod depthwise;
mod direct;
pub mod einsum;
pub mod float;
mod im2col;
pub mod norm;
pub mod pool;
mod window;

use bytemuck::cast_slice_mut;
use smallvec::SmallVec;
use tensorlane_base::{Result, bail};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::compute_dtype;
use tensorlane_tensor::{Allocator, DType, Tensor};

use crate::arithmetic::cast::converter;
use crate::kernel::{Built, Kernel, bytes, produce};
use crate::movement::strided;
use crate::number::Number;

/// A kernel with `N` outputs. `run` gets half-precision inputs as float32, and its results are
/// rounded to the node's dtypes.
pub fn layer<const N: usize>(
    node: &Node,
    cost: impl Fn(&[Tensor]) -> u64 + Send + Sync + 'static,
    run: impl Fn(&[Tensor], &dyn Allocator) -> Result<[Tensor; N]> + Send + Sync + 'static,
) -> Built {
    Ok(Box::new(Layer {
        dtypes: output_dtypes(node)?,
        cost: Box::new(cost),
        run: Box::new(move |x, memory, outputs| run(x, memory).map(|all| outputs.extend(all))),
    }))
}

fn output_dtypes(node: &Node) -> Result<Vec<DType>> {
    (0..node.output_count()).map(|slot| node.output_dtype(slot)).collect()
}

type Cost = dyn Fn(&[Tensor]) -> u64 + Send + Sync;
type Run = dyn Fn(&[Tensor], &dyn Allocator, &mut Vec<Tensor>) -> Result<()> + Send + Sync;

struct Layer {
    /// The outputs' dtypes. Any extra results of `run` are dropped.
    dtypes: Vec<DType>,
    cost: Box<Cost>,
    run: Box<Run>,
}

impl Kernel for Layer {
    fn run(&self, x: &mut [Tensor], memory: &dyn Allocator, out: &mut Vec<Tensor>) -> Result<()> {
        for input in x.iter_mut().filter(|input| compute_dtype(input.dtype()) != input.dtype()) {
            *input = convert(input, DType::F32, memory)?;
        }
        let first = out.len();
        (self.run)(x, memory, out)?;
        out.truncate(first + self.dtypes.len());
        for (output, &dtype) in out[first..].iter_mut().zip(&self.dtypes) {
            if output.dtype() != dtype {
                *output = convert(output, dtype, memory)?;
            }
        }
        Ok(())
    }

    fn cost(&self, inputs: &[Tensor]) -> u64 {
        (self.cost)(inputs)
    }
}

/// Casts `tensor`, or clones it if it already has that dtype.
pub fn convert(tensor: &Tensor, to: DType, memory: &dyn Allocator) -> Result<Tensor> {
    if tensor.dtype() == to {
        return Ok(tensor.clone());
    }
    let each = converter(tensor.dtype(), to)?;
    produce(memory, to, tensor.shape(), |out| {
        each(bytes(tensor), out);
        Ok(())
    })
}

/// As [`produce`], with elements in place of bytes.
pub fn filled<T: Number>(
    memory: &dyn Allocator,
    dims: &[usize],
    fill: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<Tensor> {
    produce(memory, T::DTYPE, dims, |out| fill(cast_slice_mut(out)))
}

/// Whether the node's data format is NCHW or NCDHW.
pub fn channels_first(node: &Node) -> Result<bool> {
    match node.attrs.get_or("data_format", "NHWC")? {
        "NHWC" | "NDHWC" => Ok(false),
        "NCHW" | "NCDHW" => Ok(true),
        other => bail!(InvalidArgument, "the data format {other:?} is neither NHWC nor NCHW"),
    }
}

/// Adapts an NHWC kernel to the node's data format. `inputs` lists the inputs that are images, and
/// `output` says whether the first output is one.
fn with_images(node: &Node, inputs: &'static [usize], output: bool, kernel: Built) -> Built {
    if !channels_first(node)? {
        return kernel;
    }
    Ok(Box::new(Transposed {
        inputs,
        output,
        transpose: strided::transpose(node)?,
        inner: kernel?,
    }))
}

struct Transposed {
    inputs: &'static [usize],
    output: bool,
    transpose: Box<dyn Kernel>,
    inner: Box<dyn Kernel>,
}

impl Transposed {
    /// Transposes from NCHW to NHWC, or the other way if `back`.
    fn convert_layout(&self, image: &mut Tensor, back: bool, memory: &dyn Allocator) -> Result<()> {
        let mut order: SmallVec<[i32; 5]> = (0..image.shape().len() as i32).collect();
        match &mut order[..] {
            [] | [_] => return Ok(()),
            [_, rest @ ..] if back => rest.rotate_right(1),
            [_, rest @ ..] => rest.rotate_left(1),
        }
        let order = Tensor::from_slice([order.len()], &order)?;
        let mut outputs = Vec::new();
        self.transpose.run(&mut [image.clone(), order], memory, &mut outputs)?;
        *image = outputs.remove(0);
        Ok(())
    }
}

impl Kernel for Transposed {
    fn run(&self, x: &mut [Tensor], memory: &dyn Allocator, out: &mut Vec<Tensor>) -> Result<()> {
        self.inputs.iter().try_for_each(|&at| self.convert_layout(&mut x[at], false, memory))?;
        let first = out.len();
        self.inner.run(x, memory, out)?;
        if self.output { self.convert_layout(&mut out[first], true, memory) } else { Ok(()) }
    }

    fn cost(&self, inputs: &[Tensor]) -> u64 {
        // Costs depend on shapes alone, so reshaping stands in for transposing.
        let mut inputs = inputs.to_vec();
        let mut moved = 0;
        for &at in self.inputs {
            if let [batch, channels, rows, columns] = *inputs[at].shape()
                && let Ok(image) = inputs[at].clone().reshape([batch, rows, columns, channels])
            {
                inputs[at] = image;
            }
            moved += 3 * inputs[at].len() as u64;
        }
        self.inner.cost(&inputs).saturating_add(moved)
    }
}
