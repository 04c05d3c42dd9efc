//! Collectives of arrays in GPU memory. Their arguments are checked as the host's are, and then an
//! `exchange` moves them.

mod exchange;
mod turn;

use tensorlane_base::{Result, Wait};
use tensorlane_gpu::{Combine, GpuTensor};
use tensorlane_memory_registry::{Descriptor, DescriptorMut, GpuArray};
use tensorlane_tensor::{DType, Tensor};

use crate::arithmetic::Arithmetic;
use crate::call::{Kind, Operation};
use crate::turn::{Arguments, GpuResults, Results};
use crate::{Group, Reduce};

/// Any call on GPU memory. The fields are those of [`Arguments`].
#[allow(missing_docs)]
#[derive(Clone, Copy)]
pub struct GpuArguments<'a> {
    pub operation: Operation,
    pub input: Option<&'a GpuArray>,
    pub output: Option<&'a GpuArray>,
    pub counts: Option<&'a [usize]>,
    pub locations: Option<&'a GpuArray>,
}

/// The kernel of a reduction, or `None` if only the host has that arithmetic.
pub fn gpu_combine(dtype: DType, reduce: Reduce) -> Result<Option<Combine>> {
    Arithmetic::new(dtype, reduce)?;
    let formula = match reduce {
        Reduce::Sum | Reduce::Mean => "a + b",
        Reduce::Product => "a * b",
        Reduce::Min => "lesser(a, b)",
        Reduce::Max => "greater(a, b)",
        Reduce::BitAnd => "a & b",
        Reduce::BitOr => "a | b",
        Reduce::BitXor => "a ^ b",
    };
    // Complex numbers are added part by part, and integers wrap around only if they have no sign.
    let dtype = match dtype {
        _ if matches!(reduce, Reduce::Min | Reduce::Max) => dtype,
        DType::Complex64 | DType::Complex128 if reduce == Reduce::Product => return Ok(None),
        DType::Complex64 => DType::F32,
        DType::Complex128 => DType::F64,
        DType::I8 => DType::U8,
        DType::I16 => DType::U16,
        DType::I32 => DType::U32,
        DType::I64 => DType::U64,
        other => other,
    };
    Ok(Some(Combine { formula, dtype }))
}

impl Group {
    /// Any call on GPU memory. It comes after the work that its arrays' callers had queued, and its results
    /// are all there when it returns.
    pub fn call_on_gpu(&self, arguments: GpuArguments<'_>, wait: Wait<'_>) -> Result<Results> {
        let GpuArguments { operation, input, output, counts, locations } = arguments;
        self.in_turn(wait, |number| {
            let gpu = self.member.endpoint.gpu()?;
            let load = |array: &GpuArray| {
                array.extent().check_device(&gpu.device)?;
                array.load(&gpu.memory(wait), wait)
            };
            output.map_or(Ok(()), GpuArray::check_destination)?;
            let input = input.map(load).transpose()?;
            let into = output.map(load).transpose()?;
            let locations = locations.map(load).transpose()?;
            let mut results = self.perform_in_turn(
                number,
                Arguments {
                    operation,
                    input: input.as_ref().map(Descriptor::Gpu),
                    output: into.as_ref().map(DescriptorMut::Gpu),
                    counts,
                    locations: locations.as_ref().map(Descriptor::Gpu),
                },
                wait,
            )?;
            if let Some((array, tensor)) = output.zip(into) {
                array.store(tensor.buffer())?;
            }
            // That call is always reduced on the host.
            if operation.kind == Kind::AllReduceLoc {
                let upload =
                    |it: Option<Tensor>| it.map(|it| GpuTensor::upload(&gpu.memory(wait), &it));
                let tensor = upload(results.tensor.take()).transpose()?;
                let locations = upload(results.locations.take()).transpose()?;
                results.on_gpu = tensor.map(|tensor| Box::new(GpuResults { tensor, locations }));
            }
            Ok(results)
        })
    }

    /// Combines the members' tensors, for all of them.
    pub fn all_reduce_gpu(
        &self,
        input: &GpuTensor,
        reduce: Reduce,
        wait: Wait<'_>,
    ) -> Result<GpuTensor> {
        let operation = Operation::reducing(Kind::AllReduce, reduce, 0);
        let input = GpuArray::of_tensor(input).map_err(|error| self.give_up(error))?;
        let results = self.call_on_gpu(GpuArguments::new(operation, Some(&input), None), wait)?;
        Ok(results.on_gpu.expect("the call had no destination").tensor)
    }

    /// Copies the member `root`'s tensor into every other's.
    pub fn broadcast_gpu(&self, root: usize, tensor: &mut GpuTensor, wait: Wait<'_>) -> Result<()> {
        let operation = Operation::moving(Kind::Broadcast, root);
        let is_root = self.index() == root;
        let give_up = |error| self.give_up(error);
        let memory = &*self.member.endpoint.gpu().map_err(give_up)?.arena;
        if !is_root && !tensor.buffer().is_unique() {
            *tensor =
                GpuTensor::scratch(memory, tensor.dtype(), tensor.shape()).map_err(give_up)?;
        }
        let array = GpuArray::of_tensor(tensor).map_err(give_up)?;
        let (input, output) = if is_root { (Some(&array), None) } else { (None, Some(&array)) };
        let called = self.call_on_gpu(GpuArguments::new(operation, input, output), wait);
        drop(array);
        if called.is_err() && !is_root {
            // A NIC may still be writing to the old memory.
            let _ = tensor.detach(memory);
        }
        called.map(drop)
    }
}

impl<'a> GpuArguments<'a> {
    /// Those of a call that takes no counts or locations.
    pub fn new(
        operation: Operation,
        input: Option<&'a GpuArray>,
        output: Option<&'a GpuArray>,
    ) -> Self {
        Self { operation, input, output, counts: None, locations: None }
    }
}
