//! What a receive gives the program, and giving that back.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use tensorlane::binding::{Landed, Receipt};
use tensorlane::{Envelope, Tensor, World};
use tensorlane_base::Result;
use tensorlane_tensor::Shape;

use crate::array::Array;
use crate::cuda::AnyArray;
use crate::dtypes;
use crate::errors::OrRaise;
use crate::gpu_tensor::GpuTensor;
use crate::tensor::{self, Output};

/// How a send or a receive has ended well.
pub enum Transferred {
    /// A send, or a receive that has filled its destination.
    Whole,
    /// A receive that has filled the start of its destination.
    Prefix(Envelope),
    New(Tensor),
    /// A receive to the GPU, which has its own receipt.
    OnGpu(Box<(Receipt, Self)>),
    NewOnGpu(Result<GpuTensor>),
}

impl Transferred {
    pub fn of_landed(world: &World, landed: Landed, is_prefix: bool) -> Self {
        let Landed { envelope, receipt, tensor } = landed;
        let transferred = match tensor {
            Some(tensor) => Self::NewOnGpu(GpuTensor::of(world, &tensor)),
            None if is_prefix => Self::Prefix(envelope),
            None => Self::Whole,
        };
        Self::OnGpu(Box::new((receipt, transferred)))
    }

    /// Its own receipt, if its request has not the right one.
    pub fn receipt(&self) -> Option<Receipt> {
        if let Self::OnGpu(landed) = self { Some(landed.0) } else { None }
    }

    /// A new tensor, what has been filled of the program's `out`, or None.
    #[inline]
    pub fn into_object(self, py: Python<'_>, out: Option<Py<PyAny>>) -> PyResult<Py<PyAny>> {
        match (self, out) {
            (Self::New(tensor), _) => Output::of(tensor).or_raise()?.into_object(py),
            (Self::NewOnGpu(tensor), _) => tensor.or_raise()?.into_py_any(py),
            (Self::OnGpu(landed), out) => landed.1.into_object(py, out),
            (Self::Prefix(envelope), Some(out)) => start_of(out.into_bound(py), &envelope),
            (_, out) => Ok(out.unwrap_or_else(|| py.None())),
        }
    }
}

fn start_of(out: Bound<'_, PyAny>, envelope: &Envelope) -> PyResult<Py<PyAny>> {
    let py = out.py();
    let out = out.getattr_opt(intern!(py, "__tensorlane_array__"))?.unwrap_or(out);
    if let Ok(tensor) = out.cast_exact::<tensor::Tensor>() {
        return tensor.get().start(&Shape::new(envelope.shape()).or_raise()?).into_py_any(py);
    }
    if let Ok(tensor) = out.cast_exact::<GpuTensor>() {
        return tensor.get().start(Shape::new(envelope.shape()).or_raise()?).into_py_any(py);
    }
    let shape = PyTuple::new(py, dtypes::outer_dims(envelope.dtype(), envelope.shape()))?;
    dtypes::helpers(py)?.call_method1("start_of", (out, shape)).map(Bound::unbind)
}

/// Leaves a copy of what a receive has given for the next receive of `name`.
#[cold]
pub fn give_back(
    world: &World,
    name: &str,
    receipt: Receipt,
    result: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let py = result.py();
    if let Ok(strings) = result.cast::<PyList>() {
        let strings: Vec<Vec<u8>> = strings.extract()?;
        let tensor = Tensor::from_strings([strings.len()], &strings).or_raise()?;
        py.detach(|| world.give_back(name, receipt, (&tensor).into()));
    } else {
        match &AnyArray::of(world, result, Array::of)? {
            AnyArray::Host(array) => {
                py.detach(|| world.give_back(name, receipt, (&array.elements).into()));
            }
            AnyArray::Gpu(array) => py.detach(|| world.give_back_gpu_array(name, receipt, array)),
        }
    }
    Ok(())
}
