//! A collective's input and result, in registered memory, on the heap or on the GPU.
//!
//! The common collectives are made by their own methods, whose short cuts are part of their speed. The
//! others go by the one call that those and the bindings all come to.

use bytemuck::Pod;
use tensorlane::binding::{
    Arguments, Descriptor, DescriptorMut, GpuArguments, GpuArray, HostArray, Kind, LocalGpu,
    Operation, Results,
};
use tensorlane::{Element, Group, Result, Tensor, TensorMut, World, bf16, f16};
use tensorlane_base::Wait;
use tensorlane_gpu::GpuTensor;
use tensorlane_tensor::{Shape, raw};

use super::heap;
use super::overlap::Work;
use super::values::Cycle;
use crate::bench::kinds::Number;
use crate::bench::plan::Plan;

/// What a member gives to a collective.
pub struct Layout {
    pub number: Number,
    /// The elements of the input. With none, the call is in place on the output.
    pub input: Option<usize>,
    /// The shape of the result.
    pub output: Vec<usize>,
    /// The call cannot give a new tensor.
    pub needs_output: bool,
}

pub struct Call<'a> {
    pub group: &'a Group,
    pub operation: Operation,
    pub counts: Option<&'a [usize]>,
    /// In a scatter, only the root does.
    pub gives_input: bool,
}

impl Call<'_> {
    fn perform(
        &self,
        input: Option<Descriptor<'_>>,
        output: Option<DescriptorMut<'_>>,
    ) -> Result<Results> {
        let arguments = Arguments::new(self.operation, input.filter(|_| self.gives_input), output);
        self.group.perform(Arguments { counts: self.counts, ..arguments })
    }
}

/// Gets the bytes of a result, and of its locations if it has any.
pub type Check<'a> = &'a dyn Fn(&[u8], &[u8]) -> Result<()>;

pub trait Buffers {
    /// Fills the input, or the output of a call in place.
    fn write(&mut self, cycle: &Cycle, start: usize) -> Result<()>;

    fn call(&mut self, call: &Call<'_>) -> Result<()>;

    /// Checks the result of the last call.
    fn check(&mut self, check: Check<'_>) -> Result<()>;
}

/// Evaluates `$body` with `$type` as the Rust type of a [`Number`].
macro_rules! with_type {
    ($number:expr, $type:ident => $body:expr) => {
        with_type!($number, $type => $body, Float16 f16, Bfloat16 bf16, Float32 f32, Float64 f64,
            Int8 i8, Int16 i16, Int32 i32, Int64 i64, Uint8 u8, Uint16 u16, Uint32 u32, Uint64 u64)
    };
    ($number:expr, $type:ident => $body:expr, $($variant:ident $rust:ty),+) => {
        match $number {
            $(Number::$variant => {
                type $type = $rust;
                $body
            })+
        }
    };
}

fn new_tensor(
    world: &World,
    number: Number,
    dims: &[usize],
    fill: impl FnOnce(&mut [u8]),
) -> Result<Tensor> {
    let mut buffer = world.empty_bytes(number.dtype(), dims)?;
    fill(&mut buffer);
    raw::from_parts(number.dtype(), Shape::new(dims)?, buffer.freeze())
}

fn bytes_of(tensor: Option<&Tensor>) -> Result<&[u8]> {
    tensor.map_or(Ok(&[]), Tensor::as_bytes)
}

/// A [`TensorMut`] of any dtype.
trait Output: Send {
    fn bytes(&mut self) -> &mut [u8];
    fn descriptor(&mut self) -> DescriptorMut<'_>;
    fn broadcast(&mut self, group: &Group, root: usize) -> Result<()>;
}

impl<T: Element + Pod> Output for TensorMut<T> {
    fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self.as_mut_slice())
    }

    fn descriptor(&mut self) -> DescriptorMut<'_> {
        self.into()
    }

    fn broadcast(&mut self, group: &Group, root: usize) -> Result<()> {
        group.broadcast(root, self)
    }
}

pub struct Registered<'a> {
    world: &'a World,
    layout: &'a Layout,
    /// What is done between starting a call and waiting for it. With none, the call blocks.
    work: Option<Work>,
    input: Option<Tensor>,
    output: Option<Box<dyn Output>>,
    results: Results,
}

impl<'a> Registered<'a> {
    pub fn new(world: &'a World, layout: &'a Layout, work: Option<Work>) -> Result<Self> {
        let zeros = || -> Result<Box<dyn Output>> {
            Ok(with_type!(layout.number, T => Box::new(world.zeros::<T>(&layout.output)?)))
        };
        let output = layout.needs_output.then(zeros).transpose()?;
        Ok(Self { world, layout, work, input: None, output, results: Results::default() })
    }

    fn start_and_wait(&mut self, call: &Call<'_>, work: Work) -> Result<()> {
        let operation = call.operation;
        let input = self.input.clone().filter(|_| call.gives_input);
        let mut output = self.output.take();
        let counts = call.counts.map(<[usize]>::to_vec);
        let pending = call.group.start_call(move |turn| async move {
            let into = output.as_mut().map(|it| it.descriptor());
            let input = input.as_ref().map(Into::into);
            let counts = counts.as_deref();
            let results = turn
                .perform(Arguments { counts, ..Arguments::new(operation, input, into) })
                .await?;
            Ok((results, output))
        })?;
        work.run();
        (self.results, self.output) = pending.wait()?;
        Ok(())
    }
}

impl Buffers for Registered<'_> {
    fn write(&mut self, cycle: &Cycle, start: usize) -> Result<()> {
        match (self.layout.input, &mut self.output) {
            (Some(len), _) => {
                self.input = None;
                let fill = |bytes: &mut [u8]| cycle.write(start, bytes);
                self.input = Some(new_tensor(self.world, self.layout.number, &[len], fill)?);
            }
            (None, Some(output)) => cycle.write(start, output.bytes()),
            (None, None) => {}
        }
        Ok(())
    }

    #[inline]
    fn call(&mut self, call: &Call<'_>) -> Result<()> {
        // The next result can then take the same memory.
        self.results.tensor = None;
        if let Some(work) = self.work {
            return self.start_and_wait(call, work);
        }
        let group = call.group;
        let result =
            match (call.operation.kind, call.operation.reduce, &self.input, &mut self.output) {
                (Kind::AllReduce, Some(reduce), Some(input), _) => {
                    group.all_reduce(input, reduce)?
                }
                (Kind::ReduceScatter, Some(reduce), Some(input), _) => {
                    group.reduce_scatter(input, reduce)?
                }
                (Kind::AllGather, _, Some(input), _) => group.all_gather(input)?,
                (Kind::AllToAll, _, Some(input), _) => group.all_to_all(input)?,
                (Kind::Broadcast, _, _, Some(output)) => {
                    return output.broadcast(group, call.operation.root);
                }
                (_, _, input, output) => {
                    let output = output.as_mut().map(|it| it.descriptor());
                    self.results = call.perform(input.as_ref().map(Into::into), output)?;
                    return Ok(());
                }
            };
        self.results.tensor = Some(result);
        Ok(())
    }

    fn check(&mut self, check: Check<'_>) -> Result<()> {
        let locations = bytes_of(self.results.locations.as_ref())?;
        match &mut self.output {
            Some(output) => check(output.bytes(), locations),
            None => check(bytes_of(self.results.tensor.as_ref())?, locations),
        }
    }
}

struct OnHeap<'a, T> {
    layout: &'a Layout,
    input: Vec<T>,
    output: Vec<T>,
    results: Results,
}

pub fn on_heap<'a>(plan: &Plan, layout: &'a Layout) -> Result<Box<dyn Buffers + 'a>> {
    Ok(with_type!(layout.number, T => Box::new(OnHeap::<T> {
        layout,
        input: heap::zeros(plan, layout.input.unwrap_or(0))?,
        output: heap::zeros(plan, layout.output.iter().product())?,
        results: Results::default(),
    })))
}

impl<T: Element + Pod> Buffers for OnHeap<'_, T> {
    fn write(&mut self, cycle: &Cycle, start: usize) -> Result<()> {
        let vector = if self.layout.input.is_some() { &mut self.input } else { &mut self.output };
        cycle.write(start, bytemuck::cast_slice_mut(vector));
        Ok(())
    }

    fn call(&mut self, call: &Call<'_>) -> Result<()> {
        let Self { input, output, .. } = self;
        let group = call.group;
        match (call.operation.kind, call.operation.reduce) {
            (Kind::AllReduce, Some(reduce)) => group.all_reduce_slice(output, reduce),
            (Kind::ReduceScatter, Some(reduce)) => {
                group.reduce_scatter_slice(input, output, reduce)
            }
            (Kind::Broadcast, _) => group.broadcast_slice(call.operation.root, output),
            (Kind::AllGather, _) => group.all_gather_slice(input, output),
            (Kind::AllToAll, _) => group.all_to_all_slice(input, output),
            _ => {
                let input = HostArray::of_slice(&[input.len()], input)?;
                let mut output = HostArray::of_mut_slice(&self.layout.output, output)?;
                let has_result = call.operation.has_result(group.index());
                self.results = call.perform(
                    Some((&input).into()),
                    has_result.then_some(output.as_mut()?.into()),
                )?;
                Ok(())
            }
        }
    }

    fn check(&mut self, check: Check<'_>) -> Result<()> {
        match &self.results.locations {
            // A call with locations always gives new tensors.
            Some(locations) => {
                check(bytes_of(self.results.tensor.as_ref())?, locations.as_bytes()?)
            }
            None => check(bytemuck::cast_slice(&self.output), &[]),
        }
    }
}

pub struct OnGpu<'a> {
    world: &'a World,
    gpu: &'a LocalGpu,
    layout: &'a Layout,
    input: Option<GpuTensor>,
    output: Option<GpuTensor>,
    results: Results,
}

impl<'a> OnGpu<'a> {
    pub fn new(world: &'a World, layout: &'a Layout) -> Result<Self> {
        let gpu = world.endpoint().gpu()?;
        let mut buffers =
            Self { world, gpu, layout, input: None, output: None, results: Results::default() };
        if layout.needs_output {
            buffers.output = Some(buffers.upload(&layout.output, |bytes| bytes.fill(0))?);
        }
        Ok(buffers)
    }

    fn upload(&self, dims: &[usize], fill: impl FnOnce(&mut [u8])) -> Result<GpuTensor> {
        GpuTensor::upload(
            &*self.gpu.arena,
            &new_tensor(self.world, self.layout.number, dims, fill)?,
        )
    }
}

impl Buffers for OnGpu<'_> {
    fn write(&mut self, cycle: &Cycle, start: usize) -> Result<()> {
        let fill = |bytes: &mut [u8]| cycle.write(start, bytes);
        match self.layout.input {
            Some(len) => self.input = Some(self.upload(&[len], fill)?),
            None => self.output = Some(self.upload(&self.layout.output, fill)?),
        }
        Ok(())
    }

    fn call(&mut self, call: &Call<'_>) -> Result<()> {
        self.results.on_gpu = None;
        let input = self
            .input
            .as_ref()
            .filter(|_| call.gives_input)
            .map(GpuArray::of_tensor)
            .transpose()?;
        let output = self.output.as_ref().map(GpuArray::of_tensor).transpose()?;
        let arguments = GpuArguments::new(call.operation, input.as_ref(), output.as_ref());
        self.results =
            call.group.perform_on_gpu(GpuArguments { counts: call.counts, ..arguments })?;
        Ok(())
    }

    fn check(&mut self, check: Check<'_>) -> Result<()> {
        let new = self.results.on_gpu.as_ref();
        let download = |it: &GpuTensor| it.download(&self.gpu.pinned, Wait::FOREVER);
        let result = self.output.as_ref().or(new.map(|it| &it.tensor)).map(download).transpose()?;
        let locations = new.and_then(|it| it.locations.as_ref()).map(download).transpose()?;
        check(bytes_of(result.as_ref())?, bytes_of(locations.as_ref())?)
    }
}
