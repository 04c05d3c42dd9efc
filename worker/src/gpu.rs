//! The ops that run on a GPU. They only enqueue work on its stream, so they count as cheap.

use std::mem::take;
use std::sync::Arc;

use smallvec::SmallVec;
use tensorlane_base::{Result, ensure};
use tensorlane_gpu::{GpuAllocator, GpuTensor};
use tensorlane_graph::Node;
use tensorlane_graph::ops::gpu::{KERNELS, UPDATES, resides};
use tensorlane_kernels::gpu::{GpuKernel, Operands, Outcome, Update};
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_tensor::{Allocator, DType};

use crate::ops::Operation;
use crate::value::Value;

enum Work {
    Constant(GpuTensor),
    Compute(GpuKernel),
    /// A variable update, and whether the op outputs the variable's reference.
    Update(Update, bool),
}

struct OnGpu {
    work: Work,
    memory: Arc<dyn GpuAllocator>,
    /// For each input, its dtype if it is a float, which is kept in GPU memory.
    floats: Vec<Option<DType>>,
}

/// Builds the operation for a node on a GPU. Returns `None` if the host's implementation serves.
pub fn operation(node: &Node, endpoint: &Endpoint) -> Result<Option<Box<dyn Operation>>> {
    let gpu = endpoint.gpu()?;
    let op = &*node.op;
    let work = if op == "Const" && resides(node.output_code(0)) {
        Work::Constant(GpuTensor::upload(&*gpu.arena, &node.attrs.tensor("value", endpoint)?)?)
    } else if KERNELS.contains(&op) {
        let kernel = GpuKernel::of(node)?;
        kernel.programs.iter().try_for_each(|it| gpu.device.prepare(it))?;
        Work::Compute(kernel)
    } else if UPDATES.contains(&op) {
        let update = Update::of(node)?;
        gpu.device.prepare(&update.program)?;
        Work::Update(update, node.output_is_ref(0))
    } else {
        return Ok(None);
    };
    let float = |index| node.input_dtype(index).ok().filter(|_| resides(node.input_code(index)));
    let floats = (0..node.inputs.len()).map(float).collect();
    Ok(Some(Box::new(OnGpu { work, memory: gpu.arena.clone(), floats })))
}

impl Operation for OnGpu {
    fn run(&self, inputs: &mut [Value], _: &dyn Allocator, outputs: &mut Vec<Value>) -> Result<()> {
        let memory = &*self.memory;
        let variables = usize::from(matches!(self.work, Work::Update(..)));
        let mut floats = SmallVec::<[_; 3]>::new();
        let mut others = SmallVec::<[_; 1]>::new();
        for (input, float) in inputs.iter_mut().zip(&self.floats).skip(variables) {
            let Some(dtype) = *float else {
                others.push(take(input).tensor()?);
                continue;
            };
            let tensor = take(input).on_gpu(memory)?;
            ensure!(
                tensor.dtype() == dtype,
                InvalidArgument,
                "expected {dtype}, but got {tensor:?}"
            );
            floats.push(tensor);
        }
        match &self.work {
            Work::Constant(tensor) => outputs.push(Value::Gpu(tensor.clone())),
            Work::Compute(kernel) => {
                outputs.push(
                    match kernel.run(&Operands { floats: &floats, others: &others, memory })? {
                        Outcome::Gpu(tensor) => Value::Gpu(tensor),
                        Outcome::Host(tensor) => tensor.into(),
                    },
                );
            }
            Work::Update(update, gives_reference) => {
                let variable = inputs[0].clone().variable()?;
                variable.change_on_gpu(memory, |value| update.run(value, &floats, memory))?;
                outputs.extend(gives_reference.then(|| take(&mut inputs[0])));
            }
        }
        Ok(())
    }

    /// Roughly the time of a kernel launch.
    fn cost(&self, _: &[Value]) -> u64 {
        5000
    }
}
