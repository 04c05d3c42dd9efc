//! Combining elements, with the widest vector instructions that the processor has.
//!
//! Each result depends only on its own operands and their order, so no choice of instructions or of
//! block size changes a bit of it.

use std::ops::{Add, Div, Mul};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use pulp::{Arch, Simd, WithSimd};
use tensorlane_base::{Result, error};
use tensorlane_tensor::{Complex, DType, bf16, f16};

use crate::Reduce;

/// The bytes worked on at a time, which stay in the first cache while each operand is added.
const BLOCK: usize = 8 << 10;

/// Sets the first to the second, or else to itself, combined with the third.
type Combine = fn(&mut [u8], Option<&[u8]>, &[u8]);
type Divide = fn(&mut [u8], usize);

/// Between 16-bit floats and the float32 that they are accumulated in.
#[derive(Clone, Copy)]
struct Widening {
    widen: fn(&[u8], &mut [f32]),
    narrow: fn(&[f32], &mut [u8]),
}

/// One reduction of one dtype.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    combine: Combine,
    divide: Option<Divide>,
    widening: Option<Widening>,
}

struct Loop<'a, T, F>(&'a mut [T], Option<&'a [T]>, &'a [T], F);

impl<T: Copy, F: Fn(T, T) -> T> WithSimd for Loop<'_, T, F> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self(out, first, second, op) = self;
        match first {
            Some(first) => {
                for ((out, &a), &b) in out.iter_mut().zip(first).zip(second) {
                    *out = op(a, b);
                }
            }
            None => {
                for (out, &b) in out.iter_mut().zip(second) {
                    *out = op(*out, b);
                }
            }
        }
    }
}

macro_rules! combine {
    ($op:expr) => {
        Some(
            (|out, first, second| {
                Arch::new().dispatch(Loop(
                    cast_slice_mut(out),
                    first.map(cast_slice),
                    cast_slice(second),
                    $op,
                ))
            }) as Combine,
        )
    };
}

#[allow(clippy::eq_op, reason = "only a NaN differs from itself")]
fn ordered<T: Pod + PartialOrd>(reduce: Reduce) -> Option<Combine> {
    match reduce {
        Reduce::Min => combine!(|a: T, b: T| if a < b || a != a { a } else { b }),
        Reduce::Max => combine!(|a: T, b: T| if a > b || a != a { a } else { b }),
        _ => None,
    }
}

fn summed<T: Pod + Add<Output = T> + Mul<Output = T>>(reduce: Reduce) -> Option<Combine> {
    match reduce {
        Reduce::Sum | Reduce::Mean => combine!(T::add),
        Reduce::Product => combine!(T::mul),
        _ => None,
    }
}

fn divide<T: Pod + Div<Output = T>>(bytes: &mut [u8], by: T) {
    cast_slice_mut::<_, T>(bytes).iter_mut().for_each(|it| *it = *it / by);
}

fn widening<T: Pod>() -> Widening
where
    [T]: HalfFloatSliceExt,
{
    Widening {
        widen: |from, to| cast_slice::<_, T>(from).convert_to_f32_slice(to),
        narrow: |from, to| cast_slice_mut::<_, T>(to).convert_from_f32_slice(from),
    }
}

impl Arithmetic {
    #[inline]
    pub fn new(dtype: DType, reduce: Reduce) -> Result<Self> {
        use std::num::Wrapping;
        // Wrapping sums and products have the same bits whether signed or not.
        macro_rules! integer {
            ($type:ty, $bits:ty) => {
                ordered::<$type>(reduce)
                    .or(summed::<Wrapping<$bits>>(reduce))
                    .filter(|_| reduce != Reduce::Mean)
            };
        }
        let combine = match dtype {
            DType::F16 | DType::BF16 | DType::F32 => {
                summed::<f32>(reduce).or(ordered::<f32>(reduce))
            }
            DType::F64 => summed::<f64>(reduce).or(ordered::<f64>(reduce)),
            DType::Complex64 => summed::<Complex<f32>>(reduce),
            DType::Complex128 => summed::<Complex<f64>>(reduce),
            DType::I8 => integer!(i8, u8),
            DType::I16 => integer!(i16, u16),
            DType::I32 => integer!(i32, u32),
            DType::I64 => integer!(i64, u64),
            DType::U8 => integer!(u8, u8),
            DType::U16 => integer!(u16, u16),
            DType::U32 => integer!(u32, u32),
            DType::U64 => integer!(u64, u64),
            DType::Bool => ordered::<u8>(reduce),
            _ => None,
        };
        let divide: Divide = match dtype {
            DType::F64 | DType::Complex128 => |bytes, by| divide(bytes, by as f64),
            _ => |bytes, by| divide(bytes, by as f32),
        };
        Ok(Self {
            combine: combine
                .ok_or_else(|| error!(InvalidArgument, "{reduce:?} is not defined for {dtype}"))?,
            divide: (reduce == Reduce::Mean).then_some(divide),
            widening: match dtype {
                DType::F16 => Some(widening::<f16>()),
                DType::BF16 => Some(widening::<bf16>()),
                _ => None,
            },
        })
    }

    /// The size of a partial result for this many bytes of elements.
    pub fn partial_bytes(&self, bytes: usize) -> usize {
        if self.widening.is_some() { 2 * bytes } else { bytes }
    }

    /// Combines `partial` and then each of `parts`, of which there is at least one. `out` gets the
    /// result if `members` is the count of all that have gone into it, and otherwise another
    /// partial one.
    #[inline]
    pub fn fold(
        &self,
        out: &mut [u8],
        partial: Option<&[u8]>,
        parts: &[&[u8]],
        members: Option<usize>,
    ) {
        if let Some(widening) = self.widening {
            return self.fold_halves(widening, out, partial, parts, members);
        }
        for (start, out) in (0..).step_by(BLOCK).zip(out.chunks_mut(BLOCK)) {
            let range = start..start + out.len();
            let mut operands = partial.iter().chain(parts).map(|it| &it[range.clone()]);
            let mut first = operands.next();
            operands.for_each(|operand| (self.combine)(out, first.take(), operand));
            first.inspect(|only| out.copy_from_slice(only));
            self.divide.zip(members).inspect(|(divide, members)| divide(out, *members));
        }
    }

    fn fold_halves(
        &self,
        Widening { widen, narrow }: Widening,
        out: &mut [u8],
        partial: Option<&[u8]>,
        parts: &[&[u8]],
        members: Option<usize>,
    ) {
        const COUNT: usize = BLOCK / 4;
        let mut sums = [0f32; COUNT];
        let mut operand = [0f32; COUNT];
        let len = parts[0].len() / 2;
        for start in (0..len).step_by(COUNT) {
            let count = COUNT.min(len - start);
            let sums = &mut sums[..count];
            let operand = &mut operand[..count];
            let at = |width: usize| start * width..(start + count) * width;
            match partial {
                Some(partial) => sums.copy_from_slice(cast_slice(&partial[at(4)])),
                None => widen(&parts[0][at(2)], sums),
            }
            for part in &parts[usize::from(partial.is_none())..] {
                widen(&part[at(2)], operand);
                (self.combine)(cast_slice_mut(sums), None, cast_slice(operand));
            }
            self.divide
                .zip(members)
                .inspect(|(divide, members)| divide(cast_slice_mut(sums), *members));
            match members {
                Some(_) => narrow(sums, &mut out[at(2)]),
                None => out[at(4)].copy_from_slice(cast_slice(sums)),
            }
        }
    }
}
