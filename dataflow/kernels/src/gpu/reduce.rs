//! Reductions, and the ops that are made of them.

use tensorlane_base::{Result, ensure, error};
use tensorlane_gpu::math::{Fold, Map};
use tensorlane_gpu::{GpuAllocator, GpuTensor, Program};
use tensorlane_graph::Node;
use tensorlane_tensor::DType;
use tensorlane_tensor::rules::compute_dtype;

use super::elementwise::channel_axis;
use super::kernel::{GpuKernel, kernel};
use crate::args::{self, Ints, PerDim};
use crate::layers::channels_first;

/// The kernels of a reduction, including the cast of its result back to `dtype`.
fn programs(fold: Fold, dtype: DType) -> impl Iterator<Item = Program> {
    let narrowing =
        (compute_dtype(dtype) != dtype).then(|| Map::COPY.program(&[compute_dtype(dtype)], dtype));
    fold.programs(dtype).into_iter().chain(narrowing)
}

fn narrowed(tensor: GpuTensor, dtype: DType, memory: &dyn GpuAllocator) -> Result<GpuTensor> {
    if tensor.dtype() == dtype { Ok(tensor) } else { Map::COPY.apply(memory, &[&tensor], dtype) }
}

pub fn reduce(node: &Node) -> Result<GpuKernel> {
    let fold = match &*node.op {
        "Max" => Fold::MAX,
        "Min" => Fold::MIN,
        "Prod" => Fold::PRODUCT,
        _ => Fold::SUM,
    };
    let dtype = node.output_dtype(0)?;
    let is_mean = node.op == "Mean";
    let keeps = node.attrs.get_or("keep_dims", false)?;
    kernel(programs(fold, dtype), move |x| {
        let input = &x.floats[0];
        let axes = Ints::of(&x.others[0], "the axes")?;
        let mut picked = PerDim::from_elem(false, input.shape().len());
        for asked in (0..x.others[0].len()).map(|at| axes.get(at)) {
            let axis = args::index(asked, picked.len());
            let axis =
                axis.ok_or_else(|| error!(InvalidArgument, "{input:?} has no axis {asked}"))?;
            ensure!(!picked[axis], InvalidArgument, "axis {asked} is given twice");
            picked[axis] = true;
        }
        let lens = |wanted| {
            input.shape().iter().zip(&picked).filter(move |it| *it.1 == wanted).map(|it| *it.0)
        };
        let divisor = if is_mean { lens(true).map(|len| len as f64).product() } else { 1.0 };
        let result =
            narrowed(fold.apply(x.memory, input, |axis| picked[axis], divisor)?, dtype, x.memory)?;
        if keeps { Ok(result) } else { result.reshape(&PerDim::from_iter(lens(false))) }
    })
}

pub fn bias_add_gradient(node: &Node) -> Result<GpuKernel> {
    let dtype = node.output_dtype(0)?;
    let is_first = channels_first(node)?;
    kernel(programs(Fold::SUM, dtype), move |x| {
        let input = &x.floats[0];
        let kept = channel_axis(&x.floats[0], is_first)?;
        let sums = Fold::SUM.apply(x.memory, input, |axis| axis != kept, 1.0)?;
        narrowed(sums, dtype, x.memory)?.reshape(&[input.shape()[kept]])
    })
}

pub fn softmax(node: &Node) -> Result<GpuKernel> {
    const POWER: Map = Map("exp(a - b)");
    let dtype = node.output_dtype(0)?;
    let wide = compute_dtype(node.output_dtype(0)?);
    let last = Map(if node.op == "Softmax" { "exp(a - b) / c" } else { "a - b - log(c)" });
    let maps = [POWER.program(&[dtype, wide], wide), last.program(&[dtype, wide, wide], dtype)];
    kernel([Fold::MAX.programs(dtype), Fold::SUM.programs(wide), maps].concat(), move |x| {
        let logits = &x.floats[0];
        let rank = x.floats[0].shape().len();
        ensure!(rank > 0, InvalidArgument, "the logits must not be a scalar");
        let most = Fold::MAX.apply(x.memory, logits, |axis| axis + 1 == rank, 1.0)?;
        let powers = POWER.apply(x.memory, &[logits, &most], wide)?;
        let total = Fold::SUM.apply(x.memory, &powers, |axis| axis + 1 == rank, 1.0)?;
        last.apply(x.memory, &[logits, &most, &total], dtype)
    })
}
