//! Arrays that may be in a GPU's memory, and the `device` argument.
#![allow(unsafe_code)]

use dlpark::ffi::DLDeviceType;
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, ffi, intern};
use tensorlane::World;
use tensorlane::binding::{GpuArray, LocalGpu};
use tensorlane_base::settings::GPU;
use tensorlane_base::{Result, ensure};

use crate::array::Array;
use crate::callbacks::Kept;
use crate::dlpack;
use crate::errors::{OrRaise, invalid};

/// DLPack's numbers for the default stream, and for a consumer that orders its own work.
const DEFAULT_STREAM: i64 = 1;
const NO_STREAM: i64 = -1;

pub enum AnyArray {
    Host(Array),
    Gpu(Box<GpuArray>),
}

impl AnyArray {
    /// `on_host` takes the object unless it is a CUDA array.
    #[inline(always)]
    pub fn of<'py>(
        world: &World,
        object: &Bound<'py, PyAny>,
        on_host: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<Array>,
    ) -> PyResult<Self> {
        // SAFETY: the object is alive.
        let has_buffer = unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 1;
        if !has_buffer && is_cuda(object)? {
            return borrow(world, object);
        }
        // CuPy's arrays have the buffer protocol, and refuse it.
        on_host(object).map(Self::Host).or_else(|error| match has_buffer && is_cuda(object)? {
            true => borrow(world, object),
            false => Err(error),
        })
    }

    /// One that will be written.
    #[inline(always)]
    pub fn destination(world: &World, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let array = Self::of(world, object, Array::destination)?;
        if let Self::Gpu(array) = &array {
            array.check_destination().or_raise()?;
        }
        Ok(array)
    }
}

fn is_cuda(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    let py = object.py();
    // PyTorch answers this far more quickly.
    if let Some(is_cuda) = object.getattr_opt(intern!(py, "is_cuda"))? {
        return is_cuda.is_truthy();
    }
    let Some(device) = object.getattr_opt(intern!(py, "__dlpack_device__"))? else {
        return Ok(false);
    };
    let (kind, _): (u32, i32) = device.call0()?.extract()?;
    Ok([DLDeviceType::CUDA.0, DLDeviceType::CUDAMANAGED.0].contains(&kind))
}

#[inline(never)]
fn borrow(world: &World, object: &Bound<'_, PyAny>) -> PyResult<AnyArray> {
    let py = object.py();
    let (_, ordinal): (u32, usize) =
        object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    let gpu = py.detach(|| open(world, "the array", ordinal)).or_raise()?;
    let helpers = py.import(intern!(py, "tensorlane._cuda"))?;
    // Libraries keep a current device for each thread, and PyTorch exports only that one's tensors.
    let exported = gpu.device.as_current(|| {
        let stream: Option<usize> =
            helpers.call_method1(intern!(py, "stream_of"), (object,))?.extract()?;
        let ready_on = if stream.is_some() { NO_STREAM } else { DEFAULT_STREAM };
        dlpack::capsule_of(object, Some(ready_on)).map(|capsule| (stream, capsule))
    });
    let (stream, capsule) = exported.or_raise()??;
    let layout = dlpack::layout(&capsule, &[DLDeviceType::CUDA, DLDeviceType::CUDAMANAGED])?;
    // A tensor of PyTorch's can be given other memory, and its capsule would not keep the old.
    let storage = object.getattr_opt(intern!(py, "untyped_storage"))?.map(|it| it.call0());
    let guard = Kept::new((&capsule, storage.transpose()?).into_py_any(py)?);
    // SAFETY: the guard keeps the memory that the capsule describes, and the stream is the program's current one.
    let array = unsafe { GpuArray::of_layout(&gpu.arena, layout, stream, guard) }.or_raise()?;
    dlpack::check_pytorchs(object, array.dtype(), array.extent().len())?;
    Ok(AnyArray::Gpu(array.into()))
}

/// This rank's GPU, which must be the one that `what` is on. A refusal leaves the choice open.
fn open<'a>(world: &'a World, what: &str, ordinal: usize) -> Result<&'a LocalGpu> {
    let own = world.endpoint().gpu_ordinal()?;
    let rank = world.rank();
    ensure!(
        ordinal == own,
        InvalidArgument,
        "{what} is on cuda:{ordinal}, but rank {rank} uses cuda:{own}; a rank has one GPU, so move \
         the array, make that device current before the first transfer, or set {GPU}"
    );
    world.endpoint().gpu()
}

/// Whether a `device` argument means this rank's GPU, and not the host.
pub fn means_gpu(world: &World, device: Option<&Bound<'_, PyAny>>) -> PyResult<bool> {
    let Some(device) = device else { return Ok(false) };
    let name = device.str()?;
    let name = name.to_cow()?;
    let ordinal = name.strip_prefix("cuda:").and_then(|it| it.parse().ok());
    if name == "cpu" {
        return Ok(false);
    }
    if name != "cuda" && ordinal.is_none() {
        return Err(invalid!("device must be \"cpu\" or \"cuda\", not {name:?}"));
    }
    let opened = device.py().detach(|| match ordinal {
        Some(ordinal) => open(world, "device", ordinal),
        None => world.endpoint().gpu(),
    });
    opened.map(|_| true).or_raise()
}
