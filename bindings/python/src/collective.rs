//! One collective call's arrays, and what it gives the program.
#![allow(unsafe_code)]

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tensorlane::Tensor;
use tensorlane::binding::{
    Arguments, Descriptor, DescriptorMut, HostArray, Kind, Operation, Request, Results,
};
use tensorlane_base::Result;

use crate::arguments::naturals;
use crate::array::Array;
use crate::errors::OrRaise;
use crate::numbers::{number_of, tensor_of};
use crate::tensor::Output;

pub struct Call {
    operation: Operation,
    input: Option<Source>,
    /// With the object that the caller gave, unless the call is in place.
    output: Option<(Array, Option<Py<PyAny>>)>,
    counts: Option<Vec<usize>>,
    locations: Option<Source>,
}

enum Source {
    Array(Array),
    Number(Tensor),
}

impl Source {
    fn of(object: &Bound<'_, PyAny>, operation: Option<Operation>) -> PyResult<Self> {
        let array = Array::of(object);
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

    fn descriptor(&self) -> Descriptor<'_> {
        match self {
            Self::Array(array) => (&array.elements).into(),
            Self::Number(tensor) => tensor.into(),
        }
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
        operation: Operation,
        index: usize,
        array: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let mut call = Self::new(operation);
        match Source::of(array, Some(operation))? {
            Source::Array(elements) if operation.has_result(index) => {
                elements.check_destination(array)?;
                call.output = Some((elements, None));
            }
            source => call.input = Some(source),
        }
        Ok(call)
    }

    /// One whose result goes into `out`, or else into a new tensor.
    pub fn producing(
        operation: Operation,
        array: Option<&Bound<'_, PyAny>>,
        out: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let input = array.map(|it| Source::of(it, Some(operation))).transpose()?;
        let output = out.map(|out| Array::destination(&out).map(|it| (it, Some(out.unbind()))));
        Ok(Self { input, output: output.transpose()?, ..Self::new(operation) })
    }

    pub fn with_counts(self, given: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Self { counts: given.map(|it| naturals("counts", it)).transpose()?, ..self })
    }

    pub fn with_locations(self, given: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Self { locations: given.map(|it| Source::of(it, None)).transpose()?, ..self })
    }

    /// Makes the call, and waits for it.
    #[inline]
    pub fn run(&mut self, group: &tensorlane::Group) -> Result<Results> {
        let input = self.input.as_ref().map(Source::descriptor);
        let output = self.output.as_mut().map(|it| it.0.elements.as_mut()).transpose()?;
        let output = output.map(Into::into);
        group.perform(arguments(self.operation, input, output, &self.counts, &self.locations))
    }

    /// Starts the call, which keeps this until it has ended.
    pub fn start(self: Arc<Self>, group: &tensorlane::Group) -> Result<Request<Results>> {
        // SAFETY: the work keeps the array, and the program leaves its elements alone until that has ended.
        let mut output: Option<HostArray<'static>> =
            self.output.as_ref().map(|it| unsafe { it.0.elements.alias() });
        output.iter().try_for_each(HostArray::check_destination)?;
        let pending = group.start_call(move |turn| async move {
            let input = self.input.as_ref().map(Source::descriptor);
            let output = output.as_mut().and_then(|it| it.as_mut().ok()).map(Into::into);
            turn.perform(arguments(self.operation, input, output, &self.counts, &self.locations))
                .await
        });
        pending.map(tensorlane::Pending::into_request)
    }

    /// What the member at `index` gives the program.
    #[inline]
    pub fn result(&self, py: Python<'_>, index: usize, results: Results) -> PyResult<Py<PyAny>> {
        let Results { tensor, counts, locations } = results;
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
            _ => py.None(),
        };
        match (kind, locations) {
            (_, Some(locations)) => (result, object_of(locations)?).into_py_any(py),
            (Kind::AllGatherV | Kind::GatherV | Kind::AllToAllV, _) => {
                (result, counts).into_py_any(py)
            }
            _ => Ok(result),
        }
    }
}

fn arguments<'a, 'b>(
    operation: Operation,
    input: Option<Descriptor<'a>>,
    output: Option<DescriptorMut<'b>>,
    counts: &'a Option<Vec<usize>>,
    locations: &'a Option<Source>,
) -> Arguments<'a, 'b> {
    let locations = locations.as_ref().map(Source::descriptor);
    Arguments { operation, input, output, counts: counts.as_deref(), locations }
}
