//! Numbers with operators, for kernels that are mostly formulas.

use std::ops::{Add, Div, Mul, Neg, Sub};

use tensorlane_tensor::{Complex, bf16, f16};

use crate::arithmetic::transcendental::Transcendental;
use crate::number::{Number, Real};

/// A float or a complex number.
pub trait Inexact:
    Number
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    fn sqrt(self) -> Self;

    #[inline(always)]
    fn of(value: f64) -> Self {
        value.cast()
    }
}

macro_rules! inexact {
    ($($type:ty: $wide:ty),+) => {$(
        impl Inexact for $type {
            #[inline(always)]
            fn sqrt(self) -> Self {
                <$wide>::sqrt(self.cast()).cast()
            }
        }
    )+};
}

inexact!(f16: f32, bf16: f32, f32: f32, f64: f64);
inexact!(Complex<f32>: Complex<f32>, Complex<f64>: Complex<f64>);

/// `f32` or `f64`.
pub trait Float: Inexact + Real {
    fn abs(self) -> Self;
    fn exp(self) -> Self;
    fn exp_m1(self) -> Self;
    fn ln_1p(self) -> Self;
}

macro_rules! float {
    ($($type:ty),+) => {$(
        impl Float for $type {
            float!(@methods abs: Self::abs, exp: Transcendental::exp);
            float!(@methods exp_m1: Self::exp_m1, ln_1p: Self::ln_1p);
        }
    )+};
    (@methods $($name:ident: $function:expr),+) => {$(
        #[inline(always)]
        fn $name(self) -> Self {
            $function(self)
        }
    )+};
}

float!(f32, f64);

/// The instance of a generic function for the [`Float`] that a node's first output is computed in.
macro_rules! by_float {
    ($node:expr, $function:ident) => {{
        use tensorlane_tensor::DType;
        match $node.output_dtype(0)? {
            dtype @ (DType::F16 | DType::BF16 | DType::F32 | DType::F64) => {
                Ok(if dtype == DType::F64 { $function::<f64> } else { $function::<f32> })
            }
            dtype => Err(tensorlane_base::error!(InvalidArgument, "this op does not take {dtype}")),
        }
    }};
}

pub(crate) use by_float;
