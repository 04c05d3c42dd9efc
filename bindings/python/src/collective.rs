//! One collective call's arrays, and what it gives the program.
#![allow(unsafe_code)]

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tensorlane::binding::{
    Arguments, Descriptor, DescriptorMut, GpuArguments, GpuArray, HostArray, Kind, Operation,
    Request, Results,
};
use tensorlane::{Tensor, World};
use tensorlane_base::{Result, error};

use crate::arguments::naturals;
use crate::array::Array;
use crate::cuda::AnyArray;
use crate::errors::OrRaise;
use crate::gpu_tensor::GpuTensor;
use crate::numbers::{number_of, tensor_of};
use crate::tensor::Output;

pub struct Call {
    operation: Operation,
    input: Option<Source>,
    /// With the object that the caller gave, unless the call is in place.
    output: Option<(AnyArray, Option<Py<PyAny>>)>,
    counts: Option<Vec<usize>>,
    locations: Option<Source>,
}

enum Source {
    Array(Array),
    Number(Tensor),
    Gpu(Box<GpuArray>),
}

impl Source {
    fn of(
        world: &World,
        object: &Bound<'_, PyAny>,
        operation: Option<Operation>,
    ) -> PyResult<Self> {
        let array = match AnyArray::of(world, object, Array::of) {
            Ok(AnyArray::Gpu(array)) => return Ok(Self::Gpu(array)),
            Ok(AnyArray::Host(array)) => Ok(array),
            Err(error) => Err(error),
        };
        // NumPy's numbers are read-only arrays too, and stay so in a call that gives an array.
        let keeps_dtype =
            operation.is_some_and(|it| it.reduce.is_none() && it.kind != Kind::Broadcast);
        let may_be_number = array.as_ref().map_or(true, |it| {
            !keeps_dtype
                && it.elements.shape().is_empty()
                && it.elements.check_destination().is_err()
        });
        let reduce = operation.and_then(|it| it.reduce);
        match may_be_number.then(|| tensor_of(object, reduce)).transpose()?.flatten() {
            Some(number) => Ok(Self::Number(number)),
            None => array.map(Self::Array),
        }
    }

    #[inline]
    fn on_host(&self) -> Option<Descriptor<'_>> {
        match self {
            Self::Array(array) => Some((&array.elements).into()),
            Self::Number(tensor) => Some(tensor.into()),
            Self::Gpu(_) => None,
        }
    }

    fn on_gpu(&self) -> Result<&GpuArray> {
        if let Self::Gpu(array) = self { Ok(array) } else { Err(mixed()) }
    }
}

impl Call {
    pub fn new(operation: Operation) -> Self {
        Self { operation, input: None, output: None, counts: None, locations: None }
    }

    /// A number cannot be written, so the call gives one. A member that gets no result may give a
    /// read-only array.
    #[inline]
    pub fn in_place(
        world: &World,
        operation: Operation,
        index: usize,
        array: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let mut call = Self::new(operation);
        match Source::of(world, array, Some(operation))? {
            Source::Array(elements) if operation.has_result(index) => {
                elements.check_destination(array)?;
                call.output = Some((AnyArray::Host(elements), None));
            }
            Source::Gpu(elements) if operation.has_result(index) => {
                elements.check_destination().or_raise()?;
                call.output = Some((AnyArray::Gpu(elements), None));
            }
            source => call.input = Some(source),
        }
        Ok(call)
    }

    /// One whose result goes into `out`, or else into a new tensor.
    pub fn producing(
        world: &World,
        operation: Operation,
        array: Option<&Bound<'_, PyAny>>,
        out: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let input = array.map(|it| Source::of(world, it, Some(operation))).transpose()?;
        let output =
            out.map(|out| AnyArray::destination(world, &out).map(|it| (it, Some(out.unbind()))));
        Ok(Self { input, output: output.transpose()?, ..Self::new(operation) })
    }

    pub fn with_counts(self, given: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Self { counts: given.map(|it| naturals("counts", it)).transpose()?, ..self })
    }

    pub fn with_locations(self, world: &World, given: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Self { locations: given.map(|it| Source::of(world, it, None)).transpose()?, ..self })
    }

    #[inline]
    fn is_on_gpu(&self) -> bool {
        let is_on_gpu = |source: &Option<Source>| matches!(source, Some(Source::Gpu(_)));
        is_on_gpu(&self.input)
            || is_on_gpu(&self.locations)
            || matches!(self.output, Some((AnyArray::Gpu(_), _)))
    }

    /// Makes the call, and waits for it.
    #[inline]
    pub fn run(&mut self, group: &tensorlane::Group) -> Result<Results> {
        if self.is_on_gpu() {
            return self.run_on_gpu(group);
        }
        let input = self.input.as_ref().and_then(Source::on_host);
        let output = match &mut self.output {
            Some((AnyArray::Host(array), _)) => Some(array.elements.as_mut()?.into()),
            _ => None,
        };
        group.perform(arguments(self.operation, input, output, &self.counts, &self.locations))
    }

    #[inline(never)]
    fn run_on_gpu(&self, group: &tensorlane::Group) -> Result<Results> {
        let arguments = self.gpu_arguments().inspect_err(|error| group.give_up(error.clone()))?;
        group.perform_on_gpu(arguments)
    }

    fn gpu_arguments(&self) -> Result<GpuArguments<'_>> {
        let output = match &self.output {
            Some((AnyArray::Host(_), _)) => return Err(mixed()),
            Some((AnyArray::Gpu(array), _)) => Some(&**array),
            None => None,
        };
        Ok(GpuArguments {
            operation: self.operation,
            input: self.input.as_ref().map(Source::on_gpu).transpose()?,
            output,
            counts: self.counts.as_deref(),
            locations: self.locations.as_ref().map(Source::on_gpu).transpose()?,
        })
    }

    /// Starts the call, which keeps this until it has ended.
    pub fn start(self: Arc<Self>, group: &tensorlane::Group) -> Result<Request<Results>> {
        if self.is_on_gpu() {
            return group.start_blocking(move |group| self.run_on_gpu(group));
        }
        let mut output = match &self.output {
            // SAFETY: the work keeps the array, and the program leaves its elements alone until that has ended.
            Some((AnyArray::Host(array), _)) => Some(unsafe { array.elements.alias() }),
            _ => None,
        };
        output.iter().try_for_each(HostArray::check_destination)?;
        // It could take its turn only after waiting for that work.
        if group.has_started_work() {
            return group.start_blocking(move |group| group.call(self.host_arguments(&mut output)));
        }
        let pending = group.start_call(move |turn| async move {
            turn.perform(self.host_arguments(&mut output)).await
        });
        pending.map(tensorlane::Pending::into_request)
    }

    fn host_arguments<'b>(&self, output: &'b mut Option<HostArray<'static>>) -> Arguments<'_, 'b> {
        let input = self.input.as_ref().and_then(Source::on_host);
        let output = output.as_mut().and_then(|it| it.as_mut().ok()).map(Into::into);
        arguments(self.operation, input, output, &self.counts, &self.locations)
    }

    /// What this member of `group` gives the program.
    #[inline]
    pub fn result(
        &self,
        py: Python<'_>,
        group: &tensorlane::Group,
        results: Results,
    ) -> PyResult<Py<PyAny>> {
        let Results { tensor, counts, locations, on_gpu } = results;
        let index = group.index();
        let export = |tensor| GpuTensor::of(group.world(), tensor).or_raise()?.into_py_any(py);
        let kind = self.operation.kind;
        let number = match &self.input {
            Some(Source::Number(number)) if !matches!(kind, Kind::AllGather | Kind::Gather) => {
                Some(number)
            }
            _ => None,
        };
        let object_of = |tensor: Tensor| match number.is_some() && self.output.is_none() {
            true => number_of(py, &tensor),
            false => Output::of(tensor).or_raise()?.into_object(py),
        };
        if !self.operation.has_result(index) {
            let sent = number.filter(|_| kind == Kind::Broadcast);
            return sent.map_or_else(|| Ok(py.None()), |it| number_of(py, it));
        }
        let result = match (&self.output, tensor) {
            (Some((_, Some(out))), _) => out.clone_ref(py),
            (None, Some(tensor)) => object_of(tensor)?,
            _ => on_gpu.as_ref().map_or_else(|| Ok(py.None()), |it| export(&it.tensor))?,
        };
        let on_gpu = on_gpu.as_ref().and_then(|it| it.locations.as_ref());
        match (kind, locations.map(object_of).or_else(|| on_gpu.map(export))) {
            (_, Some(locations)) => (result, locations?).into_py_any(py),
            (Kind::AllGatherV | Kind::GatherV | Kind::AllToAllV, _) => {
                (result, counts).into_py_any(py)
            }
            _ => Ok(result),
        }
    }
}

fn mixed() -> tensorlane::Error {
    error!(InvalidArgument, "a collective's arrays must all be on the GPU, or all on the host")
}

fn arguments<'a, 'b>(
    operation: Operation,
    input: Option<Descriptor<'a>>,
    output: Option<DescriptorMut<'b>>,
    counts: &'a Option<Vec<usize>>,
    locations: &'a Option<Source>,
) -> Arguments<'a, 'b> {
    let locations = locations.as_ref().and_then(Source::on_host);
    Arguments { operation, input, output, counts: counts.as_deref(), locations }
}
