//! Arithmetic on every element type, and choosing the type from a dtype.

use bytemuck::Pod;
use tensorlane_tensor::{Complex, DType, Element, bf16, f16};

/// An element of any type, widened without loss. Once inlined, converting through it is a plain
/// cast.
#[derive(Clone, Copy)]
pub enum Scalar {
    Signed(i64),
    Unsigned(u64),
    Single(f32),
    Double(f64),
    Complex(f64, f64),
}

/// An element that can be added and multiplied. Integers wrap around.
pub trait Number: Element + Pod {
    /// The accumulator type for sums: wide enough to limit rounding error, and to keep a mean from
    /// overflowing.
    type Sum: Number;

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn neg(self) -> Self;
    /// Integers round towards zero, and give zero for a divisor of zero.
    fn div(self, other: Self) -> Self;
    fn to_scalar(self) -> Scalar;
    /// As Rust's `as`. A complex number loses its imaginary part.
    fn from_scalar(scalar: Scalar) -> Self;

    #[inline(always)]
    fn cast<T: Number>(self) -> T {
        T::from_scalar(self.to_scalar())
    }
}

/// A number with an order.
pub trait Real: Number + PartialOrd {
    const LOWEST: Self;
    const HIGHEST: Self;

    /// The greater of two, or NaN if either is.
    #[inline(always)]
    #[allow(clippy::eq_op, reason = "only a NaN differs from itself")]
    fn greater(self, other: Self) -> Self {
        if self > other || self != self { self } else { other }
    }

    /// The lesser of two, or NaN if either is.
    #[inline(always)]
    #[allow(clippy::eq_op, reason = "only a NaN differs from itself")]
    fn lesser(self, other: Self) -> Self {
        if self < other || self != self { self } else { other }
    }
}

macro_rules! methods {
    ($(fn $name:ident($($argument:tt)*) -> $output:ty $body:block)+) => {
        $(#[inline(always)] fn $name($($argument)*) -> $output $body)+
    };
}

macro_rules! scalar_as {
    ($scalar:expr, $type:ty) => {
        match $scalar {
            Scalar::Signed(x) => x as $type,
            Scalar::Unsigned(x) => x as $type,
            Scalar::Single(x) => x as $type,
            Scalar::Double(x) | Scalar::Complex(x, _) => x as $type,
        }
    };
}

macro_rules! integers {
    ($variant:ident, $sum:ty: $($type:ty)+) => {$(
        impl Number for $type {
            type Sum = $sum;
            methods! {
                fn add(self, other: Self) -> Self { self.wrapping_add(other) }
                fn sub(self, other: Self) -> Self { self.wrapping_sub(other) }
                fn mul(self, other: Self) -> Self { self.wrapping_mul(other) }
                fn neg(self) -> Self { self.wrapping_neg() }
                fn div(self, other: Self) -> Self { if other == 0 { 0 } else { self.wrapping_div(other) } }
                fn to_scalar(self) -> Scalar { Scalar::$variant(self.into()) }
                fn from_scalar(scalar: Scalar) -> Self { scalar_as!(scalar, Self) }
            }
        }

        impl Real for $type {
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;
        }
    )+};
}

integers!(Signed, i64: i8 i16 i32 i64);
integers!(Unsigned, u64: u8 u16 u32 u64);

macro_rules! inexact {
    ($type:ty, $sum:ty, $div:expr, |$x:ident| $to:expr, |$scalar:ident| $from:expr) => {
        impl Number for $type {
            type Sum = $sum;
            methods! {
                fn add(self, other: Self) -> Self { self + other }
                fn sub(self, other: Self) -> Self { self - other }
                fn mul(self, other: Self) -> Self { self * other }
                fn neg(self) -> Self { -self }
                fn div(self, other: Self) -> Self { $div(self, other) }
                fn to_scalar(self) -> Scalar { let $x = self; $to }
                fn from_scalar($scalar: Scalar) -> Self { $from }
            }
        }
    };
}

macro_rules! floats {
    ($($type:ty: $variant:ident($plain:ty), $narrow:expr;)+) => {$(
        inexact!(
            $type,
            f64,
            std::ops::Div::div,
            |x| Scalar::$variant(x.into()),
            |scalar| $narrow(scalar_as!(scalar, $plain))
        );

        impl Real for $type {
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;
        }
    )+};
}

floats! {
    f16: Single(f32), f16::from_f32;
    bf16: Single(f32), bf16::from_f32;
    f32: Single(f32), f32::from;
    f64: Double(f64), f64::from;
}

macro_rules! complex {
    ($($part:ty)+) => {$(
        inexact!(
            Complex<$part>,
            Complex<f64>,
            // Unlike `/`, this does not overflow by squaring the divisor.
            Complex::fdiv,
            |x| Scalar::Complex(x.re.into(), x.im.into()),
            |scalar| match scalar {
                Scalar::Complex(re, im) => Self::new(re as $part, im as $part),
                real => Self::new(scalar_as!(real, $part), 0.0),
            }
        );
    )+};
}

complex!(f32 f64);

/// Maps a signed dtype to the unsigned one of the same width. Wrapping arithmetic gives the same
/// bits for both, so they share loops.
pub fn unsigned(dtype: DType) -> DType {
    match dtype {
        DType::I8 => DType::U8,
        DType::I16 => DType::U16,
        DType::I32 => DType::U32,
        DType::I64 => DType::U64,
        other => other,
    }
}

/// Maps bool to uint8, so that ops that accept bools reuse the uint8 loops.
pub fn numeric(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::U8 } else { dtype }
}

pub fn is_integer(dtype: DType) -> bool {
    matches!(unsigned(dtype), DType::U8 | DType::U16 | DType::U32 | DType::U64)
}

/// Evaluates an expression with `T` as the element type of a dtype, which must be in one of the
/// named families. Returns a `Result`.
///
/// Kernels use it to pick a loop over bytes. Only that loop is then compiled for each type.
macro_rules! by_dtype {
    ($dtype:expr, $($family:ident)|+, $T:ident => $body:expr) => {
        'found: {
            let dtype: tensorlane_tensor::DType = $dtype;
            $(by_dtype!(@$family, 'found, dtype, $T => $body);)+
            Err(tensorlane_base::error!(InvalidArgument, "this op does not take {dtype}"))
        }
    };
    (@int, $($rest:tt)+) => { by_dtype!(@each [i8, i16, i32, i64, u8, u16, u32, u64], $($rest)+) };
    (@signed, $($rest:tt)+) => { by_dtype!(@each [i8, i16, i32, i64], $($rest)+) };
    // For ops whose bits are the same with a sign and without: see `unsigned`.
    (@unsigned, $($rest:tt)+) => { by_dtype!(@each [u8, u16, u32, u64], $($rest)+) };
    (@half, $($rest:tt)+) => {
        by_dtype!(@each [tensorlane_tensor::f16, tensorlane_tensor::bf16], $($rest)+)
    };
    (@float, $($rest:tt)+) => { by_dtype!(@each [f32, f64], $($rest)+) };
    (@complex, $($rest:tt)+) => {
        by_dtype!(
            @each [tensorlane_tensor::Complex<f32>, tensorlane_tensor::Complex<f64>], $($rest)+
        )
    };
    (@each [$($type:ty),+], $found:lifetime, $dtype:ident, $T:ident => $body:expr) => {$(
        if $dtype == <$type as tensorlane_tensor::Element>::DTYPE {
            type $T = $type;
            break $found Ok($body);
        }
    )+};
}

pub(crate) use by_dtype;
