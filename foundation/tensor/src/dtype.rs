//! Element types.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex;

use crate::bits::*;

/// A Rust type that a tensor can hold: the numeric types, `bool` and [`RecordByte`].
pub trait Element: sealed::Sealed + Default + PartialEq + fmt::Debug + Send + Sync {
    /// The dtype of a tensor of this type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit {}
}

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $element:ty;)+) => {
        /// The type of a tensor's elements. The numbers below 64 are those of TensorFlow's `DataType`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($element), "`")] $variant = $code,)+
            /// Byte strings, each of its own length.
            String = 7,
        }

        impl DType {
            /// The name that NumPy and TensorFlow use, such as `float32`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                    Self::String => "string",
                }
            }

            /// The bytes in one element, or `None` for strings.
            #[inline(always)]
            pub fn size(self) -> Option<usize> {
                match self {
                    $(Self::$variant => Some(size_of::<$element>()),)+
                    Self::String => None,
                }
            }

            /// The dtype with this number.
            #[inline]
            #[doc(hidden)]
            pub fn from_number(code: i32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)+
                    7 => Some(Self::String),
                    _ => None,
                }
            }

            #[inline]
            pub(crate) fn align(self) -> usize {
                match self {
                    $(Self::$variant => align_of::<$element>(),)+
                    Self::String => align_of::<u64>(),
                }
            }
        }

        $(
            impl sealed::Sealed for $element {}
            impl Element for $element {
                const DTYPE: DType = DType::$variant;
            }
        )+
    };
}

dtypes! {
    F16 = 19, "float16", f16;
    BF16 = 14, "bfloat16", bf16;
    F32 = 1, "float32", f32;
    F64 = 2, "float64", f64;
    I8 = 6, "int8", i8;
    I16 = 5, "int16", i16;
    I32 = 3, "int32", i32;
    I64 = 9, "int64", i64;
    U8 = 4, "uint8", u8;
    U16 = 17, "uint16", u16;
    U32 = 22, "uint32", u32;
    U64 = 23, "uint64", u64;
    Complex64 = 8, "complex64", Complex<f32>;
    Complex128 = 18, "complex128", Complex<f64>;
    Bool = 10, "bool", bool;
    F8E5M2 = 24, "float8_e5m2", F8E5M2;
    F8E4M3Fn = 25, "float8_e4m3fn", F8E4M3Fn;
    F8E4M3Fnuz = 26, "float8_e4m3fnuz", F8E4M3Fnuz;
    F8E4M3B11Fnuz = 27, "float8_e4m3b11fnuz", F8E4M3B11Fnuz;
    F8E5M2Fnuz = 28, "float8_e5m2fnuz", F8E5M2Fnuz;
    F8E4M3 = 64, "float8_e4m3", F8E4M3;
    F8E3M4 = 65, "float8_e3m4", F8E3M4;
    F8E8M0Fnu = 66, "float8_e8m0fnu", F8E8M0Fnu;
    Record = 80, "record", RecordByte;
}

impl DType {
    /// The dtype with this number in TensorFlow's `DataType`, if graphs can compute with it.
    #[inline]
    #[doc(hidden)]
    pub fn from_code(code: i32) -> Option<Self> {
        Self::from_number(code).filter(|it| !it.is_only_moved())
    }

    /// Whether it can be sent, gathered and published, but has no arithmetic here.
    #[inline]
    #[doc(hidden)]
    pub fn is_only_moved(self) -> bool {
        self as u8 >= Self::F8E5M2 as u8
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
