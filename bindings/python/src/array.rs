//! Any array of Python's, borrowed through the buffer protocol or DLPack.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::slice;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use tensorlane::DType;
use tensorlane::binding::{Fields, HostArray, Layout};

use crate::errors::OrRaise;
use crate::tensor::{Output, Tensor};
use crate::{dlpack, dtypes, numbers};

pub struct Array {
    /// It is valid only while `_exporter` lives, and so is never moved out.
    pub elements: HostArray<'static>,
    _exporter: Exporter,
    /// That of a tensor of PyTorch's.
    _storage: Option<Py<PyAny>>,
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
            let tensor = tensor.get();
            let array = Self::new(tensor.layout(), || Exporter::Object(object.clone().unbind()))?;
            return Ok(array.with_fields(tensor.fields()));
        }
        // SAFETY: the object is alive.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 1 {
            let array = Self::of_buffer(object, None)
                .or_else(|error| Self::of_bits(object)?.ok_or(error))?;
            if array.elements.dtype() == DType::U8 && array.elements.byte_len() == 8 {
                numbers::refuse_time(object)?;
            }
            return Ok(array);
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
        let capsule = dlpack::capsule_of(object, None)?;
        let mut array = Self::new(dlpack::layout(&capsule, &dlpack::ON_HOST)?, || {
            Exporter::Object(capsule.clone().into_any().unbind())
        })?;
        let elements = &array.elements;
        let storage = dlpack::check_pytorchs(object, elements.dtype(), elements.extent().len())?;
        array._storage = storage.map(Bound::unbind);
        Ok(array)
    }

    /// One that will be sent, for which a plain number can stand.
    #[inline]
    pub fn source(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::of(object).or_else(|error| {
            let number = numbers::tensor_of(object, None)?.ok_or(error)?;
            Self::of(Output::of(number).or_raise()?.into_object(object.py())?.bind(object.py()))
        })
    }

    /// One that will be written.
    #[inline]
    pub fn destination(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let array = Self::of(object)?;
        array.check_destination(object).map(|()| array)
    }

    /// Fails unless it can be written. `object` is what it was made of.
    #[inline]
    pub fn check_destination(&self, object: &Bound<'_, PyAny>) -> PyResult<()> {
        self.elements.check_destination().or_raise()?;
        if self.elements.dtype() == DType::Record {
            dtypes::helpers(object.py())?.call_method1("check_whole_records", (object,))?;
        }
        Ok(())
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

    /// An array of NumPy's whose dtype neither protocol describes well: a structured one, or one from ml_dtypes.
    #[cold]
    fn of_bits(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let Some(given) = object.getattr_opt(intern!(object.py(), "dtype"))? else {
            return Ok(None);
        };
        let (dtype, fields) = match (dtypes::record(&given)?, dtypes::named(&given)) {
            (Some((_, fields)), _) => (DType::Record, fields),
            (None, Ok(dtype)) if dtypes::format(dtype).is_none() => (dtype, None),
            _ => return Ok(None),
        };
        let arguments = (object, dtype == DType::Record);
        let bits = dtypes::helpers(object.py())?.call_method1("bits_of", arguments)?;
        Ok(Some(Self::of_buffer(&bits, Some(dtype))?.with_fields(fields.as_ref())))
    }

    #[inline]
    fn with_fields(self, fields: Option<&Fields>) -> Self {
        Self { elements: self.elements.with_fields(fields), ..self }
    }

    #[inline]
    fn new(layout: Layout<'_>, exporter: impl FnOnce() -> Exporter) -> PyResult<Self> {
        // SAFETY: the exporter has described its memory, and keeps it while it is held here. Like any
        // extension that releases the GIL, we count on other threads not to use an array during its call.
        let elements = unsafe { HostArray::of_layout(layout) }.or_raise()?;
        Ok(Self { elements, _exporter: exporter(), _storage: None })
    }
}
