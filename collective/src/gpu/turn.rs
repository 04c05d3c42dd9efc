//! The end of a turn whose memory is on the GPU.

use tensorlane_base::{Result, error};
use tensorlane_gpu::{GpuAllocator, GpuTensor};
use tensorlane_memory_registry::Descriptor;
use tensorlane_tensor::{DType, Shape, raw};

use super::exchange::Exchange;
use super::gpu_combine;
use crate::Reduce;
use crate::call::Operation;
use crate::member::Member;
use crate::turn::{GpuResults, Phase, Results, Turn};

/// Up to so many bytes, two copies and the host's schedule are quicker than the rounds of an exchange.
const THROUGH_HOST: usize = 256 << 10;

impl Turn<'_> {
    /// Runs a phase whose result has this dtype and shape. No kernel may be using the tensors.
    pub async fn produce_on_gpu(
        &self,
        operation: Operation,
        mut phase: Phase<'_>,
        input: Option<&GpuTensor>,
        (dtype, shape): (DType, Shape),
        output: Option<&GpuTensor>,
    ) -> Result<Results> {
        let Member { me, ref endpoint, ref layout, .. } = *self.member;
        let wait = self.wait.ok_or_else(|| error!(Internal, "a call on a GPU needs a thread"))?;
        let gpu = endpoint.gpu()?;
        let traffic = phase.traffic;
        phase.signature = phase.signature.on_gpu();
        let has_result = operation.has_result(me);
        let new = (has_result && output.is_none())
            .then(|| GpuTensor::new(dtype, &shape, |len| gpu.memory(wait).allocate_idle(len)))
            .transpose()?;
        let into = output.or(new.as_ref()).filter(|_| has_result);
        let sends = (0..layout.size()).any(|to| !traffic.sent(me, to).is_empty());
        let source = input.or(output.filter(|_| sends));

        let combine = operation.reduce.map(|reduce| gpu_combine(dtype, reduce)).transpose()?;
        let is_small = traffic.uneven.is_none() && traffic.len * traffic.width <= THROUGH_HOST;
        if is_small || matches!(combine, Some(None)) {
            let copy = source.map(|it| it.download(&gpu.pinned, wait)).transpose()?;
            let input = copy.as_ref().map(Descriptor::Owned);
            let result =
                self.produce_on_host(operation, phase, input, (dtype, shape), None).await?;
            gpu.note_collective_on_host(&layout.ranks);
            if let Some((into, result)) = into.zip(result) {
                gpu.pinned.upload(into.buffer(), raw::buffer(&result))?;
            }
        } else {
            self.open(phase.signature).await?;
            let is_mean = operation.reduce == Some(Reduce::Mean);
            let divisor = if is_mean { traffic.operands(me, layout.size()) as f64 } else { 1.0 };
            let reduction = combine.flatten().map(|it| (it, divisor));
            let any =
                source.or(into).or(output).ok_or_else(|| error!(Internal, "it has no memory"))?;
            let nothing = any.buffer().slice(0..0)?;
            let [source, into] = [source, into].map(|it| it.map_or(&nothing, GpuTensor::buffer));
            Exchange { member: self.member, traffic, reduction, wait }.run(source, into)?;
        }
        let on_gpu = new.map(|tensor| Box::new(GpuResults { tensor, locations: None }));
        Ok(Results { on_gpu, ..Results::default() })
    }
}
