//! Dtypes as the buffer protocol, DLPack and callers name them.

use std::ffi::CStr;

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;
use pyo3::{IntoPyObjectExt, intern};
use tensorlane_tensor::DType::{self, *};
use tensorlane_tensor::Fields;

use crate::errors::OrRaise;

/// With its format in the buffer protocol, if it has one, and its kind in DLPack.
const ALL: [(DType, Option<&CStr>, Code); 23] = [
    (F32, Some(c"f"), Code::FLOAT),
    (F64, Some(c"d"), Code::FLOAT),
    (F16, Some(c"e"), Code::FLOAT),
    (BF16, None, Code::BFLOAT),
    (U8, Some(c"B"), Code::UINT),
    (U16, Some(c"H"), Code::UINT),
    (U32, Some(c"I"), Code::UINT),
    (U64, Some(c"L"), Code::UINT),
    (I8, Some(c"b"), Code::INT),
    (I16, Some(c"h"), Code::INT),
    (I32, Some(c"i"), Code::INT),
    (I64, Some(c"l"), Code::INT),
    (Bool, Some(c"?"), Code::BOOL),
    (Complex64, Some(c"Zf"), Code::COMPLEX),
    (Complex128, Some(c"Zd"), Code::COMPLEX),
    (F8E4M3Fn, None, Code::FLOAT8_E4M3FN),
    (F8E5M2, None, Code::FLOAT8_E5M2),
    (F8E4M3Fnuz, None, Code::FLOAT8_E4M3FNUZ),
    (F8E5M2Fnuz, None, Code::FLOAT8_E5M2FNUZ),
    (F8E4M3B11Fnuz, None, Code::FLOAT8_E4M3B11FNUZ),
    (F8E4M3, None, Code::FLOAT8_E4M3),
    (F8E3M4, None, Code::FLOAT8_E3M4),
    (F8E8M0Fnu, None, Code::FLOAT8_E8M0FNU),
];

/// Python never has a tensor of strings.
#[inline]
pub fn width(dtype: DType) -> usize {
    dtype.size().unwrap_or(1)
}

#[cold]
fn unsupported(what: impl std::fmt::Display) -> PyErr {
    let all = ALL.map(|it| it.0.name()).join(", ");
    PyTypeError::new_err(format!(
        "{what} is not supported; the dtypes are {all} and NumPy's structured ones"
    ))
}

pub fn unsupported_dtype(dtype: &Bound<'_, PyAny>) -> PyErr {
    unsupported(format_args!("the dtype {dtype}"))
}

#[inline]
fn find(code: Code, bytes: usize) -> Option<DType> {
    ALL.iter().find(|it| it.2 == code && width(it.0) == bytes).map(|it| it.0)
}

/// From a name, or a dtype of NumPy's or PyTorch's.
pub fn named(given: &Bound<'_, PyAny>) -> PyResult<DType> {
    let name = given.getattr("__name__").unwrap_or_else(|_| given.clone()).str()?.to_string();
    let found = ALL.iter().find(|it| it.0.name() == name.trim_start_matches("torch."));
    found.map(|it| it.0).ok_or_else(|| unsupported(format_args!("the dtype {name:?}")))
}

/// The size and the fields of a structured dtype of NumPy's, if `given` is one or stands for one.
pub fn record(given: &Bound<'_, PyAny>) -> PyResult<Option<(usize, Option<Fields>)>> {
    let described = helpers(given.py())?.call_method1("describe_record", (given,))?;
    let Some((size, text)) = described.extract::<Option<(usize, PyBackedStr)>>()? else {
        return Ok(None);
    };
    Ok(Some((size, Fields::new(&text).or_raise()?)))
}

/// What NumPy's arrays need that is easier to say in Python.
pub fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "tensorlane._arrays"))
}

/// A shape as Python sees it, which for records is without the axis of their bytes.
pub fn outer_dims<T>(dtype: DType, dims: &[T]) -> &[T] {
    &dims[..dims.len().saturating_sub((dtype == Record).into())]
}

/// A tensor's dtype and shape. The dtype is a name, or for records a dtype of NumPy's.
pub fn describe<'py>(
    py: Python<'py>,
    dtype: DType,
    dims: &[usize],
    fields: Option<&str>,
) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyTuple>)> {
    let shown = match dtype {
        Record => helpers(py)?.call_method1("record_dtype", (dims.last().unwrap_or(&1), fields))?,
        _ => dtype.name().into_bound_py_any(py)?,
    };
    Ok((shown, PyTuple::new(py, outer_dims(dtype, dims))?))
}

#[inline]
pub fn of_format(format: &CStr, bytes: usize) -> PyResult<DType> {
    let code = match format.to_bytes() {
        [b'@' | b'=' | b'<', rest @ ..] => rest,
        whole => whole,
    };
    let kind = match code {
        b"e" | b"f" | b"d" => Code::FLOAT,
        b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => Code::INT,
        b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" | b"c" => Code::UINT,
        b"?" => Code::BOOL,
        b"Zf" | b"Zd" => Code::COMPLEX,
        b"O" => return Err(unsupported("an array of objects")),
        [b'>' | b'!', ..] => {
            return Err(unsupported("an array in another machine's byte order"));
        }
        _ => Code::OPAQUEHANDLE,
    };
    find(kind, bytes).ok_or_else(|| unsupported(format_args!("an array of the format {format:?}")))
}

pub fn format(dtype: DType) -> Option<&'static CStr> {
    ALL.iter().find(|it| it.0 == dtype)?.1
}

pub fn of_dlpack(DLDataType { code, bits, lanes }: DLDataType) -> PyResult<DType> {
    let found = find(code, usize::from(bits / 8)).filter(|_| lanes == 1 && bits % 8 == 0);
    found.ok_or_else(|| unsupported(format_args!("DLPack's type {} of {bits} bits", code.0)))
}

pub fn to_dlpack(dtype: DType) -> DLDataType {
    let code = ALL.iter().find(|it| it.0 == dtype).map_or(Code::OPAQUEHANDLE, |it| it.2);
    DLDataType { code, bits: 8 * width(dtype) as u8, lanes: 1 }
}
