//! The kernels of nodes that are on a GPU. Each only queues its work.

mod elementwise;
mod kernel;
mod reduce;

use tensorlane_base::{Result, bail, ensure};
use tensorlane_gpu::GpuTensor;
use tensorlane_gpu::math::{self, Map};
use tensorlane_graph::Node;
use tensorlane_tensor::Heap;

pub use self::elementwise::Update;
use self::kernel::kernel;
pub use self::kernel::{GpuKernel, Operands, Outcome};
use crate::args;

impl GpuKernel {
    /// Builds the kernel for a node whose op is in `ops::gpu::KERNELS`.
    pub fn of(node: &Node) -> Result<Self> {
        match &*node.op {
            "BatchMatMul" | "BatchMatMulV2" | "MatMul" => matmul(node),
            "BiasAddGrad" => reduce::bias_add_gradient(node),
            "LogSoftmax" | "Softmax" => reduce::softmax(node),
            "Max" | "Mean" | "Min" | "Prod" | "Sum" => reduce::reduce(node),
            "Reshape" => kernel([], reshape),
            "Shape" => {
                let dtype = node.output_dtype(0)?;
                let run = move |x: &Operands<'_>| {
                    let dims = x.floats[0].shape();
                    args::output(dtype, &[dims.len()], dims.iter().copied(), &Heap)
                };
                Ok(Self::on_host(run))
            }
            _ => elementwise::elementwise(node),
        }
    }
}

fn matmul(node: &Node) -> Result<GpuKernel> {
    let is_single = node.op == "MatMul";
    let dtype = node.output_dtype(0)?;
    let transpose_a = node.attrs.get_or(if is_single { "transpose_a" } else { "adj_x" }, false)?;
    let transpose_b = node.attrs.get_or(if is_single { "transpose_b" } else { "adj_y" }, false)?;
    let broadcasts = (node.op == "BatchMatMulV2").then(|| Map::COPY.program(&[dtype], dtype));
    let may_differ = broadcasts.is_some();
    kernel(broadcasts, move |x| {
        let a = &x.floats[0];
        let b = &x.floats[1];
        let batch_a = a.shape().split_last_chunk::<2>().map(|it| it.0);
        let batch_b = b.shape().split_last_chunk::<2>().map(|it| it.0);
        let fits = may_differ || (batch_a == batch_b && (!is_single || batch_a == Some(&[])));
        ensure!(fits, InvalidArgument, "cannot multiply the matrices of {a:?} and {b:?}");
        math::matmul(x.memory, a, transpose_a, b, transpose_b)
    })
}

fn reshape(x: &Operands<'_>) -> Result<GpuTensor> {
    let tensor = &x.floats[0];
    let asked = args::vector(&x.others[0], "the shape")?;
    let known = asked.iter().filter(|&&len| len != -1).map(|&len| args::whole(len, "the shape"));
    let known = known.collect::<Result<Vec<_>>>()?;
    // As in TensorFlow, zero dimensions in both shapes are ignored when inferring the -1 dimension.
    let product = |dims: &[usize]| {
        dims.iter().filter(|&&len| len > 0).fold(1, |all: usize, &len| all.saturating_mul(len))
    };
    let open = match asked.len() - known.len() {
        0 | 1 if known.contains(&0) => product(tensor.shape()) / product(&known),
        0 | 1 => tensor.shape().elements() / product(&known),
        _ => bail!(InvalidArgument, "only one length may be left open, but the shape is {asked:?}"),
    };
    tensor.reshape(&Vec::from_iter(asked.iter().map(|&len| usize::try_from(len).unwrap_or(open))))
}
