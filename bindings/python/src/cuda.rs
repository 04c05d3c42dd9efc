//! Arrays that may be in a GPU's memory, and the `device` argument.
#![allow(unsafe_code)]

use dlpark::ffi::DLDeviceType;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use tensorlane::World;
use tensorlane::binding::GpuArray;
use tensorlane_base::settings::GPU;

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
    let gpu = py.detach(|| world.endpoint().gpu()).or_raise()?;
    let (_, ordinal): (u32, usize) =
        object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    check_ordinal(world, "the array", ordinal)?;
    let helpers = py.import(intern!(py, "tensorlane._cuda"))?;
    let stream: Option<usize> =
        helpers.call_method1(intern!(py, "stream_of"), (object,))?.extract()?;
    let ready_on = if stream.is_some() { NO_STREAM } else { DEFAULT_STREAM };
    let capsule = dlpack::capsule_of(object, Some(ready_on))?;
    let layout = dlpack::layout(&capsule, &[DLDeviceType::CUDA, DLDeviceType::CUDAMANAGED])?;
    let guard = Kept::new(capsule.clone().into_any().unbind());
    // SAFETY: the capsule keeps the memory that it describes, and the stream is the program's current one.
    let array = unsafe { GpuArray::of_layout(&gpu.arena, layout, stream, guard) }.or_raise()?;
    dlpack::check_pytorchs(object, array.dtype(), array.extent().len())?;
    Ok(AnyArray::Gpu(array.into()))
}

fn check_ordinal(world: &World, what: &str, ordinal: usize) -> PyResult<()> {
    let own = world.endpoint().gpu().or_raise()?.device.ordinal();
    let rank = world.rank();
    if ordinal == own {
        return Ok(());
    }
    Err(invalid!(
        "{what} is on cuda:{ordinal}, but rank {rank} uses cuda:{own}; a rank has one GPU, so move \
         the array, make that device current before the first transfer, or set {GPU}"
    ))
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
    device.py().detach(|| world.endpoint().gpu().map(drop)).or_raise()?;
    ordinal.map_or(Ok(()), |it| check_ordinal(world, "device", it)).map(|()| true)
}
