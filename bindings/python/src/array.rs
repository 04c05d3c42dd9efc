//! Any array of Python's, borrowed through the buffer protocol or DLPack.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::slice;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use tensorlane::DType;
use tensorlane::binding::{HostArray, Layout};

use crate::errors::OrRaise;
use crate::tensor::Tensor;
use crate::{dlpack, dtypes};

pub struct Array {
    /// It is valid only while `_exporter` lives, and so is never moved out.
    pub elements: HostArray<'static>,
    _exporter: Exporter,
}

/// What keeps the elements where they are.
enum Exporter {
    View(#[expect(dead_code, reason = "it is kept to be dropped")] View),
    Object(#[expect(dead_code, reason = "it is kept to be dropped")] Py<PyAny>),
}

/// Boxed, since an exporter may point into it.
struct View(Box<ffi::Py_buffer>);

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the view was filled, is released once, and the thread is attached.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

// SAFETY: a view is not touched until it is released, for which any thread attaches.
unsafe impl Send for View {}
// SAFETY: as for `Send`.
unsafe impl Sync for View {}

impl Array {
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(tensor) = object.cast_exact::<Tensor>() {
            return Self::new(tensor.get().layout(), || Exporter::Object(object.clone().unbind()));
        }
        // SAFETY: the object is alive.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 1 {
            return Self::of_buffer(object, None)
                .or_else(|error| Self::of_bfloat16(object).unwrap_or(Err(error)));
        }
        if !object.hasattr(intern!(object.py(), "__dlpack__"))? {
            if let Some(array) = object.getattr_opt(intern!(object.py(), "__tensorlane_array__"))? {
                return Self::of(&array);
            }
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected an array, with the buffer protocol or DLPack, but got {kind}"
            )));
        }
        let capsule = dlpack::capsule_of(object)?;
        let array = Self::new(dlpack::layout(&capsule)?, || {
            Exporter::Object(capsule.clone().into_any().unbind())
        })?;
        dlpack::check_pytorchs(object, &array.elements).map(|()| array)
    }

    /// One that will be written.
    #[inline]
    pub fn destination(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let array = Self::of(object)?;
        array.elements.check_destination().or_raise()?;
        Ok(array)
    }

    #[inline]
    fn of_buffer(object: &Bound<'_, PyAny>, dtype: Option<DType>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive, and the view is ours to fill.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_RECORDS_RO) }
            != 0
        {
            // This is how NumPy refuses dates and the like.
            let error = PyErr::fetch(object.py());
            let is_of_dtype =
                error.is_instance_of::<PyValueError>(object.py()) && object.hasattr("dtype")?;
            return Err(if is_of_dtype {
                dtypes::unsupported_dtype(&object.getattr("dtype")?)
            } else {
                error
            });
        }
        let view = View(view);
        let ffi::Py_buffer { buf, readonly, itemsize, ndim, format, shape, strides, .. } = *view.0;
        // SAFETY: each pointer is null, or to a string or to `ndim` numbers that last as the view does.
        let (format, [dims, strides]) = unsafe {
            let numbers =
                |at: *mut isize| (!at.is_null()).then(|| slice::from_raw_parts(at, ndim as usize));
            (
                if format.is_null() { c"B" } else { CStr::from_ptr(format) },
                [numbers(shape), numbers(strides)],
            )
        };
        let dtype = dtype.map_or_else(|| dtypes::of_format(format, itemsize as usize), Ok)?;
        let dims = dims.unwrap_or_default();
        Self::new(
            Layout { first: buf.cast(), dtype, dims, strides, unit: 1, is_writable: readonly == 0 },
            || Exporter::View(view),
        )
    }

    /// NumPy has that dtype from ml_dtypes, and exports it by neither protocol.
    #[cold]
    fn of_bfloat16(object: &Bound<'_, PyAny>) -> Option<PyResult<Self>> {
        let dtype =
            dtypes::named(&object.getattr("dtype").ok()?).ok().filter(|&it| it == DType::BF16)?;
        let bits = object.call_method1("view", ("uint16",));
        Some(bits.and_then(|it| Self::of_buffer(&it, Some(dtype))))
    }

    #[inline]
    fn new(layout: Layout<'_>, exporter: impl FnOnce() -> Exporter) -> PyResult<Self> {
        // SAFETY: the exporter has described its memory, and keeps it while it is held here. Like any
        // extension that releases the GIL, we count on other threads not to use an array during its call.
        let elements = unsafe { HostArray::of_layout(layout) }.or_raise()?;
        Ok(Self { elements, _exporter: exporter() })
    }
}
