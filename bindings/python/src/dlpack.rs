//! DLPack capsules, both ways.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::slice;
use std::sync::{Arc, OnceLock};

use dlpark::ffi::*;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyType};
use pyo3::{ffi, intern};
use tensorlane::DType;
use tensorlane::binding::Layout;

use crate::dtypes;

const VERSIONED: &CStr = c"dltensor_versioned";
const LEGACY: &CStr = c"dltensor";
const EXCHANGE_API: &CStr = c"dlpack_exchange_api";
pub const CPU: DLDevice = DLDevice { device_type: DLDeviceType::CPU, device_id: 0 };
pub const ON_HOST: [DLDeviceType; 2] = [DLDeviceType::CPU, DLDeviceType::CUDAHOST];

/// We only borrow its tensor, so the capsule frees that when it goes. A GPU's array needs a `stream`.
pub fn capsule_of<'py>(
    array: &Bound<'py, PyAny>,
    stream: Option<i64>,
) -> PyResult<Bound<'py, PyCapsule>> {
    let py = array.py();
    if stream.is_none()
        && let Some(capsule) = capsule_by_exchange_api(array)?
    {
        return Ok(capsule);
    }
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

/// The same through DLPack's table of C functions, which runs no Python. Gives `None` if the array's
/// own class has no table, or if that refuses it, since `__dlpack__` says better why.
fn capsule_by_exchange_api<'py>(
    array: &Bound<'py, PyAny>,
) -> PyResult<Option<Bound<'py, PyCapsule>>> {
    /// The first class that was found to have one.
    static KNOWN: OnceLock<(Py<PyType>, DLPackManagedTensorFromPyObjectNoSync)> = OnceLock::new();
    let py = array.py();
    let class = array.get_type();
    let export = match KNOWN.get() {
        Some((known, export)) if known.is(&class) => *export,
        _ => exporter_of(&class)?,
    };
    let Some(export) = export else { return Ok(None) };
    KNOWN.get_or_init(|| (class.unbind(), Some(export)));
    let mut managed = std::ptr::null_mut();
    // SAFETY: the array is alive and of the class whose function this is, and the thread is attached.
    if unsafe { export(array.as_ptr().cast(), &mut managed) } != 0 || managed.is_null() {
        drop(PyErr::take(py));
        return Ok(None);
    }
    // SAFETY: the name is static and says what the pointer is to, and the result is a new reference.
    let capsule = unsafe {
        let capsule = ffi::PyCapsule_New(managed.cast(), VERSIONED.as_ptr(), Some(destroy));
        Bound::from_owned_ptr_or_err(py, capsule)
    };
    Ok(Some(capsule?.cast_into()?))
}

/// A subclass inherits the table, but may keep its elements elsewhere.
fn exporter_of(class: &Bound<'_, PyType>) -> PyResult<DLPackManagedTensorFromPyObjectNoSync> {
    let py = class.py();
    let own = class.getattr(intern!(py, "__dict__"))?;
    let table =
        own.call_method1(intern!(py, "get"), (intern!(py, "__dlpack_c_exchange_api__"),))?;
    let table = table.cast::<PyCapsule>().ok().filter(|it| it.is_valid_checked(Some(EXCHANGE_API)));
    let Some(table) = table else { return Ok(None) };
    let table = table.pointer_checked(Some(EXCHANGE_API))?;
    // SAFETY: under this name the pointer is to a version, and if that is 1 to the rest of a table that lasts
    // as long as the process.
    Ok(unsafe {
        match table.cast::<DLPackVersion>().read().major {
            1 => table.cast::<DLPackExchangeAPI>().as_ref().managed_tensor_from_py_object_no_sync,
            _ => None,
        }
    })
}

/// PyTorch exports some kinds of tensor whose memory does not hold their elements, which lie among `extent`
/// bytes. Gives a tensor's storage, which keeps that memory even if the tensor is given another.
pub fn check_pytorchs<'py>(
    array: &Bound<'py, PyAny>,
    dtype: DType,
    extent: usize,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = array.py();
    let Some(is_neg) = array.getattr_opt(intern!(py, "is_neg"))? else { return Ok(None) };
    if is_neg.call0()?.is_truthy()? {
        return Err(PyBufferError::new_err("the tensor is negated lazily; call resolve_neg()"));
    }
    let is_complex = matches!(dtype, DType::Complex64 | DType::Complex128);
    if is_complex && array.call_method0(intern!(py, "is_conj"))?.is_truthy()? {
        return Err(PyBufferError::new_err("the tensor is conjugated lazily; call resolve_conj()"));
    }
    if extent == 0 {
        return Ok(None);
    }
    // A storage can be shrunk under its tensors, and a `resize_` that fails still changes the shape.
    let offset: usize = array.call_method0(intern!(py, "storage_offset"))?.extract()?;
    let storage = array.call_method0(intern!(py, "untyped_storage"))?;
    let room: usize = storage.call_method0(intern!(py, "nbytes"))?.extract()?;
    let start = offset.saturating_mul(dtypes::width(dtype));
    match start.saturating_add(extent) {
        end if end <= room => Ok(Some(storage)),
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
/// `capsule` must be one that this file has made, and be going.
unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer that takes the tensor renames the capsule. Under our name it is still ours.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            let managed: *mut DLManagedTensorVersioned =
                ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast();
            if let Some(deleter) = (*managed).deleter {
                deleter(managed);
            }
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
