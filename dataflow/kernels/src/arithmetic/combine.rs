//! Accumulating one row into another, for the scatter, segment and scan ops.

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use smallvec::SmallVec;
use tensorlane_base::Result;
use tensorlane_tensor::DType;

use crate::number::{Number, Real, by_dtype, unsigned};

/// Combines each element of its first argument with the one in its second, which is as long.
pub type Update = fn(&mut [u8], &[u8]);

#[derive(Clone, Copy, PartialEq)]
pub enum Combine {
    Assign,
    Add,
    Sub,
    Mul,
    Min,
    Max,
}

#[inline(always)]
fn update<T: Number>(totals: &mut [u8], row: &[u8], function: impl Fn(T, T) -> T) {
    let pairs = cast_slice_mut::<u8, T>(totals).iter_mut().zip(cast_slice(row));
    pairs.for_each(|(total, &x)| *total = function(*total, x));
}

impl Combine {
    /// The operation in an op's name, as in `SegmentProd` or `TensorScatterAdd`.
    pub fn named(op: &str) -> Self {
        let endings = [
            (Self::Add, &["Add", "Mean", "Sum", "sum"][..]),
            (Self::Sub, &["Sub"]),
            (Self::Mul, &["Prod", "prod"]),
            (Self::Min, &["Min"]),
            (Self::Max, &["Max"]),
        ];
        let found = endings.iter().find(|(_, endings)| endings.iter().any(|it| op.ends_with(it)));
        found.map_or(Self::Assign, |&(combine, _)| combine)
    }

    pub fn of(self, dtype: DType) -> Result<Update> {
        macro_rules! updates {
            ($dtype:expr, $($family:ident)|+, $function:expr) => {
                by_dtype!($dtype, $($family)|+, T => (|a, b| update::<T>(a, b, $function)) as Update)
            };
        }
        match self {
            Self::Assign => Ok(<[u8]>::copy_from_slice),
            Self::Add => updates!(unsigned(dtype), unsigned | half | float | complex, Number::add),
            Self::Sub => updates!(unsigned(dtype), unsigned | half | float | complex, Number::sub),
            Self::Mul => updates!(unsigned(dtype), unsigned | half | float | complex, Number::mul),
            Self::Min => updates!(dtype, int | half | float, Real::lesser),
            Self::Max => updates!(dtype, int | half | float, Real::greater),
        }
    }

    /// The bytes of the accumulator's initial value. As in TensorFlow, it is finite even for Min
    /// and Max.
    pub fn start(self, dtype: DType) -> Result<SmallVec<[u8; 16]>> {
        let extreme = |low: &[u8], high: &[u8]| {
            SmallVec::from_slice(if self == Self::Max { low } else { high })
        };
        match self {
            Self::Min | Self::Max => by_dtype!(dtype, int | half | float, T => {
                extreme(bytes_of(&T::MIN), bytes_of(&T::MAX))
            }),
            _ => by_dtype!(dtype, int | half | float | complex, T => {
                bytes_of(&u8::from(self == Self::Mul).cast::<T>()).into()
            }),
        }
    }
}
