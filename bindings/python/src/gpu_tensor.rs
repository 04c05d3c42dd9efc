//! `GpuTensor`: a block of the GPU's arena that PyTorch and CuPy can use in place.

use std::sync::Arc;

use dlpark::ffi::{DLDevice, DLDeviceType};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensorlane::World;
use tensorlane::binding::{GpuExport, Layout};
use tensorlane_base::Result;
use tensorlane_gpu::GpuAllocator;
use tensorlane_tensor::{DType, Shape};

use crate::{dlpack, dtypes};

/// An array in the GPU's memory, for `torch.from_dlpack` and `cupy.from_dlpack` to use with no copy.
#[pyclass(frozen, module = "tensorlane")]
#[derive(Clone)]
pub struct GpuTensor {
    block: Arc<GpuExport>,
    dtype: DType,
    shape: Shape,
    ordinal: usize,
}

impl GpuTensor {
    /// `tensor` must be new, and no kernel may be writing it.
    pub fn of(world: &World, tensor: &tensorlane_gpu::GpuTensor) -> Result<Self> {
        let gpu = world.endpoint().gpu()?;
        Ok(Self {
            block: gpu.arena.exports().add(tensor.buffer().clone()).into(),
            // DLPack has no records, so theirs are plain bytes.
            dtype: if tensor.dtype() == DType::Record { DType::U8 } else { tensor.dtype() },
            shape: tensor.shape().clone(),
            ordinal: gpu.device.ordinal(),
        })
    }

    pub fn allocate(world: &World, dtype: DType, dims: &[usize], is_zeroed: bool) -> Result<Self> {
        world.endpoint().check_open()?;
        let gpu = world.endpoint().gpu()?;
        let memory = gpu.memory(world.wait_options().start());
        let tensor = tensorlane_gpu::GpuTensor::new(dtype, dims, |len| memory.allocate_idle(len))?;
        if is_zeroed || dtype == DType::Bool {
            gpu.device.run_apart(|stream| stream.zero(tensor.buffer()))?;
        }
        Self::of(world, &tensor)
    }

    /// Its first elements under a shape that has no more.
    pub fn start(&self, shape: Shape) -> Self {
        Self { shape, ..self.clone() }
    }
}

#[pymethods]
impl GpuTensor {
    /// The name of its dtype, such as "float32".
    #[getter]
    fn dtype(&self) -> &'static str {
        self.dtype.name()
    }

    /// Its dimensions, outermost first; none for a scalar.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.shape.iter())
    }

    /// The size of its elements together, in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.shape.elements() * dtypes::width(self.dtype)
    }

    /// Its GPU, such as "cuda:0".
    #[getter]
    fn device(&self) -> String {
        format!("cuda:{}", self.ordinal)
    }

    /// The same memory as a PyTorch tensor.
    fn torch<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("torch")?.call_method1("from_dlpack", (self.clone(),))
    }

    /// The same memory as a CuPy array.
    fn cupy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("cupy")?.call_method1("from_dlpack", (self.clone(),))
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
        // Whatever we have written to it is ordered before every stream's later work.
        let _ = stream;
        if copy == Some(true) || dl_device.is_some_and(|it| it != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("a GPU's tensor is exported only in place"));
        }
        let dims = Vec::from_iter(self.shape.iter().map(|&dim| dim as isize));
        let inner = |axis: usize| {
            dims[axis + 1..].iter().fold(1isize, |all, &dim| all.saturating_mul(dim.max(1)))
        };
        let strides = Vec::from_iter((0..dims.len()).map(inner));
        let layout = Layout {
            first: std::ptr::without_provenance_mut(self.block.address() as usize),
            dtype: self.dtype,
            dims: &dims,
            strides: Some(&strides),
            unit: dtypes::width(self.dtype),
            is_writable: true,
        };
        let device = DLDevice { device_type: DLDeviceType::CUDA, device_id: self.ordinal as i32 };
        let is_versioned = max_version.is_some_and(|it| it.0 >= 1);
        dlpack::export(py, (layout, device), self.block.clone(), is_versioned, false)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        (DLDeviceType::CUDA.0, self.ordinal as i32)
    }

    fn __repr__(&self) -> String {
        format!("<tensorlane.GpuTensor {}{} on {}>", self.dtype, self.shape, self.device())
    }
}
