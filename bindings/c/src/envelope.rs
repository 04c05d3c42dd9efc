//! Descriptions of what a call has received or made.

use std::ffi::c_int;
use std::ptr;

use tensorlane::{DType, Envelope, Result};

use crate::array::{TL_MAX_DIMS, axes};
use crate::dtypes::tl_dtype;
use crate::tensor::{export, tl_tensor};

/// What was received, or is waiting.
#[repr(C)]
pub struct tl_envelope {
    /// The rank that sent it, or -1 if the call was not a receive or a probe.
    source: c_int,
    dtype: tl_dtype,
    ndim: c_int,
    shape: [i64; TL_MAX_DIMS],
    /// The number of elements, or of records.
    count: i64,
    /// The result of a pending call that makes a tensor, which the caller must free. Otherwise NULL.
    tensor: *mut tl_tensor,
}

impl tl_envelope {
    pub fn new(source: Option<usize>, dtype: DType, dims: &[usize]) -> Self {
        let (ndim, shape) = axes(dims);
        let counted = dims.len().saturating_sub((dtype == DType::Record).into());
        Self {
            source: source.map_or(-1, |rank| rank as c_int),
            dtype: dtype as tl_dtype,
            ndim,
            shape,
            count: dims[..counted].iter().product::<usize>() as i64,
            tensor: ptr::null_mut(),
        }
    }

    /// That of a call with nothing to describe.
    pub fn empty() -> Self {
        Self { source: -1, dtype: 0, count: 0, ..Self::new(None, DType::U8, &[]) }
    }
}

impl From<&Envelope> for tl_envelope {
    fn from(envelope: &Envelope) -> Self {
        Self::new(Some(envelope.source()), envelope.dtype(), envelope.shape())
    }
}

/// Describes a result, and makes a handle on it.
pub fn enclose(source: Option<usize>, tensor: tensorlane::Tensor) -> Result<tl_envelope> {
    let envelope = tl_envelope::new(source, tensor.dtype(), tensor.shape());
    Ok(tl_envelope { tensor: export(tensor)?, ..envelope })
}
