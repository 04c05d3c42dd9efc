//! Plain numbers as scalar tensors, and back.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt};
use tensorlane::{Complex, DType, Reduce, Tensor};

use crate::errors::{OrRaise, invalid};

/// A bool, an int64, a uint64, a float64 or a complex128, if `object` is a number of Python's or of NumPy's. It is
/// of the type that Python's own arithmetic would give: a sum of bools counts, and a mean is a float.
pub fn tensor_of(object: &Bound<'_, PyAny>, reduce: Option<Reduce>) -> PyResult<Option<Tensor>> {
    let is_numpys =
        object.get_type().mro().iter().any(|base| {
            base.getattr("__name__").and_then(|name| name.eq("generic")).unwrap_or(false)
        });
    refuse_time(object)?;
    let number = if is_numpys { &object.call_method0("item")? } else { object };
    let counts = matches!(reduce, Some(Reduce::Sum | Reduce::Product | Reduce::Mean));
    let is_int = number.is_instance_of::<PyInt>();
    Ok(if number.is_instance_of::<PyBool>() && !counts {
        Some(Tensor::scalar(number.extract::<bool>()?))
    } else if number.is_instance_of::<PyFloat>() || (is_int && reduce == Some(Reduce::Mean)) {
        Some(Tensor::scalar(number.extract::<f64>()?))
    } else if is_numpys && is_int && object.getattr("dtype")?.getattr("name")?.eq("uint64")? {
        Some(Tensor::scalar(number.extract::<u64>()?))
    } else if is_int {
        let value = number.extract::<i64>().map_err(|_| invalid!("an int must fit in an int64"))?;
        Some(Tensor::scalar(value))
    } else {
        number.cast::<PyComplex>().ok().map(|it| Tensor::scalar(Complex::new(it.real(), it.imag())))
    })
}

/// NumPy's dates and durations pass for an int, or for eight bytes, and would lose their unit.
pub fn refuse_time(object: &Bound<'_, PyAny>) -> PyResult<()> {
    let name = object.get_type().name()?;
    match name == "datetime64" || name == "timedelta64" {
        true => Err(crate::dtypes::unsupported_dtype(&object.getattr("dtype")?)),
        false => Ok(()),
    }
}

/// The inverse of [`tensor_of`].
pub fn number_of(py: Python<'_>, scalar: &Tensor) -> PyResult<Py<PyAny>> {
    match scalar.dtype() {
        DType::Bool => scalar.as_slice::<bool>().or_raise()?[0].into_py_any(py),
        DType::I64 => scalar.as_slice::<i64>().or_raise()?[0].into_py_any(py),
        DType::U64 => scalar.as_slice::<u64>().or_raise()?[0].into_py_any(py),
        DType::F64 => scalar.as_slice::<f64>().or_raise()?[0].into_py_any(py),
        _ => {
            let Complex { re, im } = scalar.as_slice::<Complex<f64>>().or_raise()?[0];
            PyComplex::from_doubles(py, re, im).into_py_any(py)
        }
    }
}
