//! The caller's own arrays.

use std::ffi::{c_int, c_void};
use std::num::NonZeroU32;
use std::ptr::{self, NonNull};

use tensorlane::binding::{HostArray, Layout};
use tensorlane::{DType, Result};
use tensorlane_base::{Context, bail, ensure};

use crate::arguments::required;
use crate::dtypes::{TL_RECORD, array_dtype, dtype_of, tl_dtype, tl_dtype_size};

/// The most axes of an array. A tensor with more is described with its outer ones joined.
pub const TL_MAX_DIMS: usize = 16;

/// An array in the caller's memory, or in a tensor's. It is only a description, which no call keeps.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct tl_array {
    /// The element whose indexes are all 0. It may be NULL if there are no elements.
    data: *mut c_void,
    dtype: tl_dtype,
    /// The number of axes, which is 0 for a scalar.
    ndim: c_int,
    /// The length of each axis, outermost first.
    shape: [i64; TL_MAX_DIMS],
    /// The step along each axis, in bytes. If all are 0, the array is contiguous in row-major order.
    strides: [i64; TL_MAX_DIMS],
}

/// The number of axes, and their lengths.
pub fn axes(dims: &[usize]) -> (c_int, [i64; TL_MAX_DIMS]) {
    let joined = dims.len().saturating_sub(TL_MAX_DIMS);
    let mut shape = [0; TL_MAX_DIMS];
    shape.iter_mut().zip(&dims[joined..]).for_each(|(to, &dim)| *to = dim as i64);
    shape[0] *= dims[..joined].iter().product::<usize>() as i64;
    ((dims.len() - joined) as c_int, shape)
}

impl tl_array {
    pub fn contiguous(data: *mut c_void, dtype: DType, dims: &[usize]) -> Self {
        let (ndim, shape) = axes(dims);
        Self { data, dtype: dtype as tl_dtype, ndim, shape, strides: [0; TL_MAX_DIMS] }
    }

    /// With the length and the step of each axis.
    #[inline(always)]
    fn strided(data: *const c_void, dtype: tl_dtype, axes: &[(i64, i64)]) -> Self {
        let ndim = axes.len() as c_int;
        let zeros = [0; TL_MAX_DIMS];
        let mut array = Self { data: data.cast_mut(), dtype, ndim, shape: zeros, strides: zeros };
        for (axis, &(len, step)) in axes.iter().enumerate() {
            array.shape[axis] = len;
            array.strides[axis] = step;
        }
        array
    }

    /// Its address, dtype and length, if it is a valid scalar or contiguous vector.
    #[inline(always)]
    fn as_vector(&self) -> Option<(NonNull<u8>, DType, Option<NonZeroU32>)> {
        let count = match self.ndim {
            0 => None,
            1 if self.strides[0] == 0 => Some(NonZeroU32::new(self.shape[0].try_into().ok()?)?),
            _ => return None,
        };
        Some((NonNull::new(self.data.cast())?, array_dtype(self.dtype)?, count))
    }

    #[inline(never)]
    fn elements(&self) -> Result<HostArray<'static>> {
        let ndim = self.ndim;
        let Some(dims) = self.shape.get(..ndim as usize) else {
            bail!(InvalidArgument, "ndim must be from 0 to {TL_MAX_DIMS}, but is {ndim}");
        };
        ensure!(dims.iter().all(|&it| it >= 0), InvalidArgument, "the shape cannot be {dims:?}");
        ensure!(!self.data.is_null() || dims.contains(&0), InvalidArgument, "data is NULL");
        let strides = Some(&self.strides[..dims.len()]).filter(|all| all.iter().any(|&it| it != 0));
        let layout = Layout {
            first: self.data.cast(),
            dtype: dtype_of(self.dtype)?,
            dims: bytemuck::cast_slice(dims),
            strides: strides.map(bytemuck::cast_slice),
            unit: 1,
            is_writable: true,
        };
        // SAFETY: by C's contract the elements are there for as long as the header says that the call uses
        // them, and can be written if they are a destination.
        unsafe { HostArray::of_layout(layout) }
    }
}

/// The elements that the argument with this name describes.
pub fn elements(argument: &str, array: Option<&tl_array>) -> Result<HostArray<'static>> {
    required(argument, array)?.elements().context(|| argument)
}

/// The same, made in `place`. Moving the result would cost a small call a tenth of its time.
#[inline(always)]
pub fn elements_in<'a>(
    place: &'a mut Option<HostArray<'static>>,
    argument: &str,
    array: Option<&tl_array>,
) -> Result<&'a mut HostArray<'static>> {
    match array.and_then(tl_array::as_vector) {
        Some((first, dtype, count)) => {
            // SAFETY: as in `tl_array::elements`.
            Ok(place.insert(unsafe { HostArray::of_vector(first, dtype, count) }))
        }
        None => Ok(place.insert(elements(argument, array)?)),
    }
}

/// Whether two descriptions are of the same elements.
pub fn is_same(first: &tl_array, second: &tl_array) -> bool {
    let ndim = (first.ndim as usize).min(TL_MAX_DIMS);
    ptr::eq(first, second)
        || (first.data == second.data
            && first.dtype == second.dtype
            && first.ndim == second.ndim
            && first.shape[..ndim] == second.shape[..ndim]
            && first.strides[..ndim] == second.strides[..ndim])
}

/// Describes one element, with no axes. The functions that describe arrays check nothing: the call that is
/// given the array does.
/// cbindgen:postfix=TL_READS_NOTHING
#[unsafe(no_mangle)]
pub extern "C" fn tl_scalar(data: *const c_void, dtype: tl_dtype) -> tl_array {
    tl_array::strided(data, dtype, &[])
}

/// Describes `count` contiguous elements.
/// cbindgen:postfix=TL_READS_NOTHING
#[unsafe(no_mangle)]
pub extern "C" fn tl_vector(data: *const c_void, dtype: tl_dtype, count: i64) -> tl_array {
    tl_array::strided(data, dtype, &[(count, 0)])
}

/// Describes `count` elements that are `step` elements apart, such as a column of a matrix. A `step` of 0
/// counts as 1.
/// cbindgen:postfix=TL_READS_NOTHING
#[unsafe(no_mangle)]
pub extern "C" fn tl_strided(
    data: *const c_void,
    dtype: tl_dtype,
    count: i64,
    step: i64,
) -> tl_array {
    let width = tl_dtype_size(dtype) as i64;
    tl_array::strided(data, dtype, &[(count, step.saturating_mul(width))])
}

/// Describes a row-major matrix, or a block of one, whose rows start `leading` elements apart. A `leading` of 0
/// counts as `columns`.
/// cbindgen:postfix=TL_READS_NOTHING
#[unsafe(no_mangle)]
pub extern "C" fn tl_matrix(
    data: *const c_void,
    dtype: tl_dtype,
    rows: i64,
    columns: i64,
    leading: i64,
) -> tl_array {
    let width = tl_dtype_size(dtype) as i64;
    let leading = if leading == 0 { columns } else { leading };
    tl_array::strided(data, dtype, &[(rows, leading.saturating_mul(width)), (columns, width)])
}

/// Describes `count` contiguous structs of `size` bytes each.
/// cbindgen:postfix=TL_READS_NOTHING
#[unsafe(no_mangle)]
pub extern "C" fn tl_records(data: *const c_void, count: i64, size: usize) -> tl_array {
    tl_array::strided(data, TL_RECORD, &[(count, 0), (size as i64, 0)])
}
