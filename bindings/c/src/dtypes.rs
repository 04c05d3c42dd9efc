//! Dtypes.

use std::ffi::c_int;

use tensorlane::{DType, Result};
use tensorlane_base::error;

/// The type of an array's elements.
pub type tl_dtype = c_int;

pub const TL_FLOAT32: tl_dtype = 1;
pub const TL_FLOAT64: tl_dtype = 2;
pub const TL_INT32: tl_dtype = 3;
pub const TL_UINT8: tl_dtype = 4;
pub const TL_INT16: tl_dtype = 5;
pub const TL_INT8: tl_dtype = 6;
/// Strings from Rust. They can be probed and received as a tensor, but have no array.
pub const TL_STRING: tl_dtype = 7;
pub const TL_COMPLEX64: tl_dtype = 8;
pub const TL_INT64: tl_dtype = 9;
pub const TL_BOOL: tl_dtype = 10;
pub const TL_BFLOAT16: tl_dtype = 14;
pub const TL_UINT16: tl_dtype = 17;
pub const TL_COMPLEX128: tl_dtype = 18;
pub const TL_FLOAT16: tl_dtype = 19;
pub const TL_UINT32: tl_dtype = 22;
pub const TL_UINT64: tl_dtype = 23;
pub const TL_FLOAT8_E5M2: tl_dtype = 24;
pub const TL_FLOAT8_E4M3FN: tl_dtype = 25;
pub const TL_FLOAT8_E4M3FNUZ: tl_dtype = 26;
pub const TL_FLOAT8_E4M3B11FNUZ: tl_dtype = 27;
pub const TL_FLOAT8_E5M2FNUZ: tl_dtype = 28;
pub const TL_FLOAT8_E4M3: tl_dtype = 64;
pub const TL_FLOAT8_E3M4: tl_dtype = 65;
pub const TL_FLOAT8_E8M0FNU: tl_dtype = 66;
/// The bytes of structs. The last axis is the size of one.
pub const TL_RECORD: tl_dtype = 80;

// The header needs the numbers themselves, and these keep them the library's.
const _: () = {
    assert!(TL_FLOAT32 == DType::F32 as tl_dtype);
    assert!(TL_FLOAT64 == DType::F64 as tl_dtype);
    assert!(TL_INT32 == DType::I32 as tl_dtype);
    assert!(TL_UINT8 == DType::U8 as tl_dtype);
    assert!(TL_INT16 == DType::I16 as tl_dtype);
    assert!(TL_INT8 == DType::I8 as tl_dtype);
    assert!(TL_STRING == DType::String as tl_dtype);
    assert!(TL_COMPLEX64 == DType::Complex64 as tl_dtype);
    assert!(TL_INT64 == DType::I64 as tl_dtype);
    assert!(TL_BOOL == DType::Bool as tl_dtype);
    assert!(TL_BFLOAT16 == DType::BF16 as tl_dtype);
    assert!(TL_UINT16 == DType::U16 as tl_dtype);
    assert!(TL_COMPLEX128 == DType::Complex128 as tl_dtype);
    assert!(TL_FLOAT16 == DType::F16 as tl_dtype);
    assert!(TL_UINT32 == DType::U32 as tl_dtype);
    assert!(TL_UINT64 == DType::U64 as tl_dtype);
    assert!(TL_FLOAT8_E5M2 == DType::F8E5M2 as tl_dtype);
    assert!(TL_FLOAT8_E4M3FN == DType::F8E4M3Fn as tl_dtype);
    assert!(TL_FLOAT8_E4M3FNUZ == DType::F8E4M3Fnuz as tl_dtype);
    assert!(TL_FLOAT8_E4M3B11FNUZ == DType::F8E4M3B11Fnuz as tl_dtype);
    assert!(TL_FLOAT8_E5M2FNUZ == DType::F8E5M2Fnuz as tl_dtype);
    assert!(TL_FLOAT8_E4M3 == DType::F8E4M3 as tl_dtype);
    assert!(TL_FLOAT8_E3M4 == DType::F8E3M4 as tl_dtype);
    assert!(TL_FLOAT8_E8M0FNU == DType::F8E8M0Fnu as tl_dtype);
    assert!(TL_RECORD == DType::Record as tl_dtype);
};

#[inline(always)]
pub fn array_dtype(number: tl_dtype) -> Option<DType> {
    DType::from_number(number).filter(|_| number != TL_STRING)
}

pub fn dtype_of(number: tl_dtype) -> Result<DType> {
    array_dtype(number)
        .ok_or_else(|| error!(InvalidArgument, "the dtype {number} is not one of an array"))
}

/// The size of one element in bytes, or 0 if `dtype` is not that of an array.
#[unsafe(no_mangle)]
pub extern "C" fn tl_dtype_size(dtype: tl_dtype) -> usize {
    DType::from_number(dtype).and_then(DType::size).unwrap_or(0)
}
