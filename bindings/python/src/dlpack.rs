//! DLPack capsules, both ways.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::slice;
use std::sync::Arc;

use dlpark::ffi::*;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use pyo3::{ffi, intern};
use tensorlane::DType;
use tensorlane::binding::Layout;

use crate::dtypes;

const VERSIONED: &CStr = c"dltensor_versioned";
const LEGACY: &CStr = c"dltensor";
pub const CPU: DLDevice = DLDevice { device_type: DLDeviceType::CPU, device_id: 0 };
pub const ON_HOST: [DLDeviceType; 2] = [DLDeviceType::CPU, DLDeviceType::CUDAHOST];

/// We only borrow its tensor, so the capsule frees that when it goes. A GPU's array needs a `stream`.
pub fn capsule_of<'py>(
    array: &Bound<'py, PyAny>,
    stream: Option<i64>,
) -> PyResult<Bound<'py, PyCapsule>> {
    let py = array.py();
    let mut array = array.clone();
    // PyTorch refuses to export a parameter as it is.
    if array.getattr_opt(intern!(py, "requires_grad"))?.map_or(Ok(false), |it| it.is_truthy())? {
        array = array.call_method0("detach")?;
    }
    let method = intern!(py, "__dlpack__");
    let newest = [(intern!(py, "max_version"), (1, 0))].into_py_dict(py)?;
    stream.map_or(Ok(()), |stream| newest.set_item(intern!(py, "stream"), stream))?;
    let capsule = match array.call_method(method, (), Some(&newest)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            newest.del_item(intern!(py, "max_version"))?;
            array.call_method(method, (), Some(&newest))
        }
        outcome => outcome,
    };
    Ok(capsule?.cast_into()?)
}

/// PyTorch exports two kinds of tensor whose memory does not hold their elements, which lie among `extent`
/// bytes.
pub fn check_pytorchs(array: &Bound<'_, PyAny>, dtype: DType, extent: usize) -> PyResult<()> {
    let py = array.py();
    let Some(is_neg) = array.getattr_opt(intern!(py, "is_neg"))? else { return Ok(()) };
    if is_neg.call0()?.is_truthy()? {
        return Err(PyBufferError::new_err("the tensor is negated lazily; call resolve_neg()"));
    }
    if extent == 0 {
        return Ok(());
    }
    // A storage can be shrunk under its tensors, and a `resize_` that fails still changes the shape.
    let offset: usize = array.call_method0(intern!(py, "storage_offset"))?.extract()?;
    let storage = array.call_method0(intern!(py, "untyped_storage"))?;
    let room: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let start = offset.saturating_mul(dtypes::width(dtype));
    match start.saturating_add(extent) {
        end if end <= room => Ok(()),
        _ if room == 0 => Err(PyTypeError::new_err("the array has no memory")),
        end => Err(PyTypeError::new_err(format!(
            "the tensor needs {end} bytes, but its storage has only {room}"
        ))),
    }
}

/// Fails unless the array is on one of these `devices`.
pub fn layout<'a>(
    capsule: &'a Bound<'_, PyCapsule>,
    devices: &[DLDeviceType],
) -> PyResult<Layout<'a>> {
    let (tensor, flags) = if capsule.is_valid_checked(Some(VERSIONED)) {
        let managed = capsule.pointer_checked(Some(VERSIONED))?.cast::<DLManagedTensorVersioned>();
        // SAFETY: under this name the pointer is to a version, and if that is 1 to the rest of this.
        let DLPackVersion { major: 1, .. } = (unsafe { managed.cast().read() }) else {
            return Err(PyBufferError::new_err("only version 1 of DLPack is supported"));
        };
        // SAFETY: as above. It lives as long as the capsule.
        let managed = unsafe { managed.as_ref() };
        (managed.dl_tensor, managed.flags.bits())
    } else {
        let managed = capsule.pointer_checked(Some(LEGACY))?.cast::<DLManagedTensor>();
        // SAFETY: under this name the pointer is to such a struct.
        (unsafe { managed.as_ref() }.dl_tensor, 0)
    };
    let DLTensor { data, device, ndim, dtype, shape, strides, byte_offset } = tensor;
    if !devices.contains(&device.device_type) {
        return Err(PyTypeError::new_err("the array is not in the CPU's memory; copy it there"));
    }
    let numbers = |at: *mut i64| {
        // SAFETY: each is null, or points to `ndim` numbers that live as long as the capsule. An
        // isize has their size wherever we build.
        let numbers = || unsafe { slice::from_raw_parts(at.cast::<isize>(), ndim as usize) };
        (!at.is_null() && ndim > 0).then(numbers)
    };
    let dtype = dtypes::of_dlpack(dtype)?;
    let dims = numbers(shape).unwrap_or_default();
    // PyTorch has tensors with a shape and no memory.
    if data.is_null() && !dims.contains(&0) {
        return Err(PyTypeError::new_err("the array has no memory"));
    }
    Ok(Layout {
        first: data.cast::<u8>().wrapping_add(byte_offset as usize),
        dtype,
        dims,
        strides: numbers(strides),
        unit: dtypes::width(dtype),
        // What is written to a copy is lost.
        is_writable: flags
            & u64::from(DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)
            == 0,
    })
}

/// What a consumer gets a pointer to the start of. It needs no interpreter to be freed.
#[repr(C)]
struct Export<M> {
    managed: M,
    dims: Vec<i64>,
    strides: Vec<i64>,
    memory: Arc<dyn Send + Sync>,
}

/// # Safety
///
/// `managed` must be from [`export`], and not be used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a boxed export.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

/// # Safety
///
/// `capsule` must be from [`export`], and be going.
unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer that takes the tensor renames the capsule. Under our name it is still ours.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            delete::<DLManagedTensorVersioned>(
                ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast(),
            );
        } else if ffi::PyCapsule_IsValid(capsule, LEGACY.as_ptr()) == 1 {
            delete::<DLManagedTensor>(ffi::PyCapsule_GetPointer(capsule, LEGACY.as_ptr()).cast());
        }
    }
}

/// A capsule of an array with this `layout`, which lies in `memory`.
pub fn export<'py>(
    py: Python<'py>,
    (layout, device): (Layout<'_>, DLDevice),
    memory: Arc<dyn Send + Sync>,
    is_versioned: bool,
    is_copy: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let Layout { first, dtype, dims, strides, unit, .. } = layout;
    if dtype == DType::Record {
        return Err(PyBufferError::new_err("DLPack has no structured dtypes; use numpy()"));
    }
    let mut dims = Vec::from_iter(dims.iter().map(|&it| it as i64));
    let per_element = (dtypes::width(dtype) / unit) as i64;
    let strides = strides.unwrap_or_default().iter().map(|&it| it as i64 / per_element);
    let mut strides = Vec::from_iter(strides);
    let dl_tensor = DLTensor {
        data: first.cast(),
        device,
        ndim: dims.len() as i32,
        dtype: dtypes::to_dlpack(dtype),
        // These are on the heap, so they stay where they are as their owners move.
        shape: dims.as_mut_ptr(),
        strides: strides.as_mut_ptr(),
        byte_offset: 0,
    };
    let manager_ctx = std::ptr::null_mut();
    let (pointer, name) = if is_versioned {
        let flags = dlpark::DlpackFlags::from_bits_retain(
            u64::from(is_copy) * u64::from(DLPACK_FLAG_BITMASK_IS_COPIED),
        );
        let version = DLPackVersion { major: 1, minor: 0 };
        let managed = DLManagedTensorVersioned {
            version,
            manager_ctx,
            deleter: Some(delete),
            flags,
            dl_tensor,
        };
        (Box::into_raw(Box::new(Export { managed, dims, strides, memory })).cast(), VERSIONED)
    } else {
        let managed = DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(delete) };
        (Box::into_raw(Box::new(Export { managed, dims, strides, memory })).cast(), LEGACY)
    };
    // SAFETY: the name is static and says what the pointer is to, and the result is a new reference.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(pointer, name.as_ptr(), Some(destroy)))
    }
}
