//! `Tensor`: registered memory that NumPy and PyTorch can use in place.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use pyo3::basic::CompareOp;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyComplex, PyFloat, PyInt, PyList, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};
use tensorlane::binding::{Exported, Fields, Layout, into_writable};
use tensorlane_base::Result;
use tensorlane_tensor::{BufferMut, DType, Heap, Shape};

use crate::errors::OrRaise;
use crate::{dlpack, dtypes};

/// An array in registered memory, for `numpy.asarray` and `torch.from_dlpack` to use with no copy.
#[pyclass(frozen, module = "tensorlane")]
#[derive(Clone)]
pub struct Tensor {
    block: Arc<Exported>,
    dtype: DType,
    /// The dimensions, and then their steps in bytes.
    geometry: Arc<[isize]>,
    fields: Option<Fields>,
}

/// What Python is given for a tensor of the library's.
pub enum Output {
    Tensor(Tensor),
    Strings(tensorlane::Tensor),
}

impl Output {
    pub fn of(tensor: tensorlane::Tensor) -> Result<Self> {
        if tensor.dtype() == DType::String {
            return Ok(Self::Strings(tensor));
        }
        let (dtype, shape, buffer) = into_writable(tensor)?;
        Ok(Self::Tensor(Tensor::new(dtype, &shape, buffer)))
    }

    pub fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Self::Tensor(tensor) => tensor.into_py_any(py),
            Self::Strings(all) => {
                PyList::new(py, all.strings().or_raise()?.map(|it| PyBytes::new(py, it)))?
                    .into_py_any(py)
            }
        }
    }
}

impl Tensor {
    /// `buffer` has the size that the others imply.
    pub fn new(dtype: DType, shape: &Shape, buffer: BufferMut) -> Self {
        Self::in_block(Exported::new(buffer), dtype, shape)
    }

    /// Its first elements under a shape that has no more.
    pub fn start(&self, shape: &Shape) -> Self {
        Self {
            fields: self.fields.clone(),
            ..Self::in_block(self.block.clone(), self.dtype, shape)
        }
    }

    fn in_block(block: Arc<Exported>, dtype: DType, dims: &Shape) -> Self {
        let step = |axis: usize| {
            dims[axis + 1..]
                .iter()
                .fold(dtypes::width(dtype), |all, &it| all.saturating_mul(it.max(1)))
        };
        let geometry = dims
            .iter()
            .copied()
            .chain((0..dims.len()).map(step))
            .map(|it| it.min(isize::MAX as usize) as isize);
        Self { block, dtype, geometry: geometry.collect(), fields: dims.fields().cloned() }
    }

    #[inline]
    pub fn fields(&self) -> Option<&Fields> {
        self.fields.as_ref()
    }

    fn described<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyTuple>)> {
        let dims = Vec::from_iter(self.layout().dims.iter().map(|&dim| dim as usize));
        dtypes::describe(py, self.dtype, &dims, self.fields().map(Fields::as_str))
    }

    /// Whether it is a single number, and so can be used as one.
    fn is_number(&self) -> bool {
        self.geometry.is_empty() && self.dtype != DType::Record
    }

    #[inline]
    pub fn layout(&self) -> Layout<'_> {
        let (dims, strides) = self.geometry.split_at(self.geometry.len() / 2);
        let first = self.block.bytes().cast().as_ptr();
        Layout {
            first,
            dtype: self.dtype,
            dims,
            strides: Some(strides),
            unit: 1,
            is_writable: true,
        }
    }
}

#[pymethods]
impl Tensor {
    /// The name of its dtype, such as "float32". A structured dtype is NumPy's own object.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(self.described(py)?.0)
    }

    /// Its dimensions, outermost first; none for a scalar.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, dtypes::outer_dims(self.dtype, self.layout().dims))
    }

    /// The size of its elements together, in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.layout().dims.iter().product::<isize>() as usize * dtypes::width(self.dtype)
    }

    /// The same memory as a NumPy array. For bfloat16 and float8 that takes ml_dtypes.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if dtypes::format(self.dtype).is_none() {
            let dtype = if self.dtype == DType::BF16 { DType::U16 } else { DType::U8 };
            let bits = Self { dtype, fields: None, ..self.clone() };
            let (dtype, shape) = self.described(py)?;
            return dtypes::helpers(py)?.call_method1("from_bits", (bits, dtype, shape));
        }
        py.import("numpy")?.call_method1("asarray", (self.clone(),))
    }

    /// Its only element, as a number of Python's.
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let dims = dtypes::outer_dims(self.dtype, self.layout().dims);
        if dims.iter().any(|&dim| dim != 1) {
            return Err(PyTypeError::new_err(format!(
                "a tensor of the shape {dims:?} is not one number"
            )));
        }
        let Some(format) = dtypes::format(self.dtype) else {
            return self.numpy(py)?.call_method0("item");
        };
        dtypes::helpers(py)?.call_method1("number_in", (self.clone(), format.to_string_lossy()))
    }

    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.get_type::<PyInt>().call1((self.item(py)?,))
    }

    fn __float__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.get_type::<PyFloat>().call1((self.item(py)?,))
    }

    fn __complex__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.get_type::<PyComplex>().call1((self.item(py)?,))
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        if self.is_number() { self.item(py)?.is_truthy() } else { Ok(true) }
    }

    /// A scalar compares as its number does. Any other tensor equals only itself.
    fn __richcmp__(&self, other: &Bound<'_, PyAny>, op: CompareOp) -> PyResult<Py<PyAny>> {
        match self.is_number() {
            true => self.item(other.py())?.rich_compare(other, op).map(Bound::unbind),
            false => Ok(other.py().NotImplemented()),
        }
    }

    fn __hash__(this: &Bound<'_, Self>) -> usize {
        this.as_ptr().addr() >> 4
    }

    /// The same memory as a PyTorch tensor.
    fn torch<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("torch")?.call_method1("from_dlpack", (self.clone(),))
    }

    /// NumPy comes here only if the buffer protocol has refused, and would otherwise make an object array.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let options = copy.map(|copy| [("copy", copy)].into_py_dict(py)).transpose()?;
        let maker = if copy.is_some() { "array" } else { "asarray" };
        py.import("numpy")?.call_method(maker, (self.numpy(py)?, dtype), options.as_ref())
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if stream.is_some_and(|it| it != -1)
            || dl_device.is_some_and(|it| it != self.__dlpack_device__())
        {
            return Err(PyBufferError::new_err(
                "a tensor is in the CPU's memory, and has no stream",
            ));
        }
        let mut tensor = self.clone();
        let is_copy = copy == Some(true);
        if is_copy {
            // SAFETY: the block keeps its bytes valid.
            let bytes = &unsafe { self.block.bytes().as_ref() }[..self.nbytes()];
            tensor.block = Exported::new(BufferMut::copy_of(&Heap, bytes).or_raise()?);
        }
        dlpack::export(
            py,
            (tensor.layout(), dlpack::CPU),
            tensor.block.clone(),
            max_version.is_some_and(|it| it.0 >= 1),
            is_copy,
        )
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        (dlpack::CPU.device_type.0, dlpack::CPU.device_id)
    }

    /// # Safety
    ///
    /// `view` must be one to fill.
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let tensor = this.get();
        let wants = |flag: c_int| flags & flag == flag;
        let Layout { first, dtype, dims, strides, .. } = tensor.layout();
        // SAFETY: the caller's contract. An error must leave no object there.
        let view = unsafe { &mut *view };
        *view = ffi::Py_buffer::new();
        if wants(ffi::PyBUF_FORMAT) {
            let lacking = || {
                PyBufferError::new_err(format!(
                    "the buffer protocol has no {dtype}; use numpy() or torch()"
                ))
            };
            view.format = dtypes::format(dtype).ok_or_else(lacking)?.as_ptr().cast_mut();
        }
        if wants(ffi::PyBUF_F_CONTIGUOUS) && dims.iter().filter(|&&it| it > 1).count() > 1 {
            return Err(PyBufferError::new_err("a tensor is in row-major order"));
        }
        let given = |numbers: &[isize], flag| {
            if wants(flag) && !numbers.is_empty() {
                numbers.as_ptr().cast_mut()
            } else {
                null_mut()
            }
        };
        view.buf = first.cast();
        view.len = tensor.nbytes() as isize;
        view.itemsize = dtypes::width(dtype) as isize;
        view.ndim = if wants(ffi::PyBUF_ND) { dims.len() as c_int } else { 1 };
        view.shape = given(dims, ffi::PyBUF_ND);
        view.strides = given(strides.unwrap_or_default(), ffi::PyBUF_STRIDES);
        // It keeps all that the view points to.
        view.obj = this.clone().into_ptr();
        Ok(())
    }

    fn __repr__(&self) -> String {
        let dims = dtypes::outer_dims(self.dtype, self.layout().dims);
        format!("<tensorlane.Tensor {}{dims:?}>", self.dtype)
    }
}
