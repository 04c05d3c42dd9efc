//! Elementwise ops, and the updates of variables.

use smallvec::SmallVec;
use tensorlane_base::{Result, bail, ensure};
use tensorlane_gpu::math::Map;
use tensorlane_gpu::{GpuAllocator, GpuTensor, Program};
use tensorlane_graph::Node;
use tensorlane_tensor::rules::compute_dtype;

use super::kernel::{GpuKernel, kernel};
use crate::layers::channels_first;
use crate::training;

const ADD: Map = Map("a + b");

fn formula(op: &str) -> Result<Map> {
    Ok(Map(match op {
        "Abs" => "fabs(a)",
        "Add" | "AddV2" => ADD.0,
        "Cast" => Map::COPY.0,
        "Ceil" => "ceil(a)",
        "Cos" => "cos(a)",
        "Div" | "RealDiv" => "a / b",
        "Erf" => "erf(a)",
        "Exp" => "exp(a)",
        "Expm1" => "expm1(a)",
        "Floor" => "floor(a)",
        "Log" => "log(a)",
        "Log1p" => "log1p(a)",
        "Maximum" => "greater(a, b)",
        "Minimum" => "lesser(a, b)",
        "Mul" => "a * b",
        "Neg" => "-a",
        "OnesLike" => "1",
        "Pow" => "pow(a, b)",
        "Reciprocal" => "1 / a",
        "Relu" => "greater(a, 0)",
        "Relu6" => "lesser(greater(a, 0), 6)",
        "ReluGrad" => "b > 0 ? a : 0",
        "Rsqrt" => "1 / sqrt(a)",
        "Sigmoid" => "1 / (1 + exp(-a))",
        "SigmoidGrad" => "b * a * (1 - a)",
        "Sign" => "a > 0 ? 1 : a < 0 ? -1 : a",
        "Sin" => "sin(a)",
        "Softplus" => "greater(a, 0) + log1p(exp(-fabs(a)))",
        "Sqrt" => "sqrt(a)",
        "Square" => "a * a",
        "SquaredDifference" => "(a - b) * (a - b)",
        "Sub" => "a - b",
        "Tanh" => "tanh(a)",
        "TanhGrad" => "b * (1 - a * a)",
        "ZerosLike" => "0",
        _ => bail!(NotFound, "the op {op} has no GPU kernel"),
    }))
}

fn check_alike(tensors: &[GpuTensor]) -> Result<()> {
    let alike = tensors.iter().all(|it| it.shape() == tensors[0].shape());
    ensure!(alike, InvalidArgument, "the shapes of {tensors:?} must be the same");
    Ok(())
}

pub fn elementwise(node: &Node) -> Result<GpuKernel> {
    match &*node.op {
        "AddN" => return add_n(node),
        "BiasAdd" => return bias_add(node),
        _ => {}
    }
    let map = formula(&node.op)?;
    let dtype = node.output_dtype(0)?;
    let is_gradient = node.op.ends_with("Grad");
    let program = map.program(&vec![node.input_dtype(0)?; node.inputs.len()], dtype);
    kernel([program], move |x| {
        if is_gradient {
            check_alike(x.floats)?;
        }
        map.apply(x.memory, &SmallVec::<[_; 2]>::from_iter(x.floats), dtype)
    })
}

fn add_n(node: &Node) -> Result<GpuKernel> {
    let dtype = node.output_dtype(0)?;
    let wide = compute_dtype(node.output_dtype(0)?);
    let programs =
        [dtype, wide].map(|total| [dtype, wide].map(|out| ADD.program(&[total, dtype], out)));
    kernel(programs.concat(), move |x| {
        check_alike(x.floats)?;
        let mut rest = x.floats.iter().enumerate().skip(1);
        rest.try_fold(x.floats[0].clone(), |total, (at, next)| {
            ADD.apply(
                x.memory,
                &[&total, next],
                if at + 1 == x.floats.len() { dtype } else { wide },
            )
        })
    })
}

/// The axis of the channels in a tensor that takes a bias.
pub fn channel_axis(tensor: &GpuTensor, is_first: bool) -> Result<usize> {
    let rank = tensor.shape().len();
    ensure!(rank >= 2, InvalidArgument, "{tensor:?} must have at least 2 dimensions");
    Ok(if is_first { 1 } else { rank - 1 })
}

fn bias_add(node: &Node) -> Result<GpuKernel> {
    let dtype = node.output_dtype(0)?;
    let is_first = channels_first(node)?;
    kernel([ADD.program(&[dtype; 2], dtype)], move |x| {
        let value = &x.floats[0];
        let bias = &x.floats[1];
        let axis = channel_axis(value, is_first)?;
        let fits = **bias.shape() == [value.shape()[axis]];
        ensure!(fits, InvalidArgument, "{bias:?} is no bias for {value:?}");
        let mut dims = vec![1; value.shape().len() - axis];
        dims[0] = value.shape()[axis];
        ADD.apply(x.memory, &[value, &bias.reshape(&dims)?], dtype)
    })
}

/// An op that changes a variable on a GPU.
pub struct Update {
    map: Map,
    /// The kernel that it launches.
    pub program: Program,
}

impl Update {
    /// Builds the update for a node whose op is in `ops::gpu::UPDATES`.
    pub fn of(node: &Node) -> Result<Self> {
        let map = match &*node.op {
            op if op.ends_with("GradientDescent") => Map("a - b * c"),
            op if op.starts_with("AssignAdd") => ADD,
            _ => formula("Sub")?,
        };
        let dtype = training::dtype(node)?;
        Ok(Self { map, program: map.program(&vec![dtype; node.inputs.len()], dtype) })
    }

    /// Works in place, unless something else holds the variable's value. `given` are the other inputs.
    pub fn run(
        &self,
        variable: &mut GpuTensor,
        given: &[GpuTensor],
        memory: &dyn GpuAllocator,
    ) -> Result<()> {
        let fits = given.split_last().is_some_and(|(change, scalars)| {
            (change.dtype(), change.shape()) == (variable.dtype(), variable.shape())
                && scalars.iter().all(|it| it.shape().is_empty())
        });
        ensure!(fits, InvalidArgument, "cannot update a variable of {variable:?} by {given:?}");
        let inputs: SmallVec<[_; 3]> = [&*variable].into_iter().chain(given).collect();
        if variable.buffer().is_unique() {
            return self.map.write(&inputs, 0.0, variable);
        }
        let new = self.map.apply(memory, &inputs, variable.dtype())?;
        drop(inputs);
        *variable = new;
        Ok(())
    }
}
