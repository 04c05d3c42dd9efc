//! Combining elements, with the widest vector instructions that the processor has.
//!
//! Each result depends only on its own operands and their order, so no choice of instructions or of
//! block size changes a bit of it.

use std::cmp::Ordering;
use std::ops::{Add, Div, Mul};

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::slice::HalfFloatSliceExt;
use pulp::{Arch, Simd, WithSimd};
use smallvec::SmallVec;
use tensorlane_base::{Result, error};
use tensorlane_tensor::{Complex, DType, bf16, f16, in_parallel};

use crate::Reduce;
use crate::subnormals::KeptSubnormals;

/// The bytes worked on at a time, which stay in the first cache while each operand is added.
const BLOCK: usize = 8 << 10;

/// Other cores can share the work on so many bytes.
const PARALLEL_FROM: usize = 512 << 10;

/// Sets the first to the second combined with the third. `None` stands for the first itself.
type Combine = fn(&mut [u8], Option<&[u8]>, Option<&[u8]>);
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

struct Loop<'a, T, F>(&'a mut [T], Option<&'a [T]>, Option<&'a [T]>, F);

impl<T: Copy, F: Fn(T, T) -> T> WithSimd for Loop<'_, T, F> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self(out, first, second, op) = self;
        match (first, second) {
            (Some(first), Some(second)) => {
                for ((out, &a), &b) in out.iter_mut().zip(first).zip(second) {
                    *out = op(a, b);
                }
            }
            (None, Some(second)) => {
                for (out, &b) in out.iter_mut().zip(second) {
                    *out = op(*out, b);
                }
            }
            (Some(first), None) => {
                for (out, &a) in out.iter_mut().zip(first) {
                    *out = op(a, *out);
                }
            }
            (None, None) => unreachable!("an output is at most one operand"),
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
                    second.map(cast_slice),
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

fn bitwise(reduce: Reduce) -> Option<Combine> {
    match reduce {
        Reduce::BitAnd => combine!(|a: u8, b: u8| a & b),
        Reduce::BitOr => combine!(|a: u8, b: u8| a | b),
        Reduce::BitXor => combine!(|a: u8, b: u8| a ^ b),
        _ => None,
    }
}

/// A value in the first bytes of a word, and then its location.
pub type Located = [i64; 2];

fn located<T: Pod + PartialOrd>(reduce: Reduce) -> Option<Combine> {
    /// A NaN beats any number, and of two that tie the lower location wins.
    #[allow(clippy::eq_op, reason = "only a NaN differs from itself")]
    fn pick<T: Pod + PartialOrd>(a: Located, b: Located, wanted: Ordering) -> Located {
        let value = |it: Located| pod_read_unaligned::<T>(&it[0].to_ne_bytes()[..size_of::<T>()]);
        let first = value(a);
        let second = value(b);
        let first_wins = match first.partial_cmp(&second) {
            None if (first != first) != (second != second) => first != first,
            None | Some(Ordering::Equal) => a[1] <= b[1],
            Some(order) => order == wanted,
        };
        if first_wins { a } else { b }
    }
    match reduce {
        Reduce::Min => combine!(|a, b| pick::<T>(a, b, Ordering::Less)),
        Reduce::Max => combine!(|a, b| pick::<T>(a, b, Ordering::Greater)),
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
                    .or(bitwise(reduce))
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
            DType::Bool => ordered::<u8>(reduce).or(bitwise(reduce)),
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

    /// The least or the greatest of elements that are [`Located`].
    pub fn of_located(dtype: DType, reduce: Reduce) -> Result<Self> {
        let combine = match dtype {
            DType::F16 => located::<f16>(reduce),
            DType::BF16 => located::<bf16>(reduce),
            DType::F32 => located::<f32>(reduce),
            DType::F64 => located::<f64>(reduce),
            DType::I8 => located::<i8>(reduce),
            DType::I16 => located::<i16>(reduce),
            DType::I32 => located::<i32>(reduce),
            DType::I64 => located::<i64>(reduce),
            DType::U8 | DType::Bool => located::<u8>(reduce),
            DType::U16 => located::<u16>(reduce),
            DType::U32 => located::<u32>(reduce),
            DType::U64 => located::<u64>(reduce),
            _ => None,
        };
        let undefined = || {
            error!(
                InvalidArgument,
                "only the Min or the Max of real numbers has a location, not the {reduce:?} of {dtype}"
            )
        };
        Ok(Self { combine: combine.ok_or_else(undefined)?, divide: None, widening: None })
    }

    /// Whether a partial result takes twice the bytes of its elements.
    #[inline]
    pub fn is_widening(&self) -> bool {
        self.widening.is_some()
    }

    /// Combines `operands` in order, of which there is at least one. Each is some members' partial result,
    /// or one's elements; `None` stands for the elements that `out` holds.
    ///
    /// `out` gets the result if `members` is the count of all that have gone into it, and otherwise
    /// another partial one.
    #[inline]
    pub fn fold(&self, out: &mut [u8], operands: &[Option<&[u8]>], members: Option<usize>) {
        match out.len() < PARALLEL_FROM {
            true => self.fold_here(out, operands, members),
            false => self.fold_in_parallel(out, operands, members),
        }
    }

    #[inline(never)]
    fn fold_in_parallel(&self, out: &mut [u8], operands: &[Option<&[u8]>], members: Option<usize>) {
        let whole = out.len();
        in_parallel(out, |start, part| {
            // A partial result of halves has twice the bytes of their elements.
            let parts = operands.iter().map(|operand| {
                let operand = (*operand)?;
                let scale = 2 * operand.len() / whole;
                Some(&operand[start * scale / 2..][..part.len() * scale / 2])
            });
            let parts = SmallVec::<[_; 4]>::from_iter(parts);
            self.fold_here(part, &parts, members);
        });
    }

    #[inline(always)]
    fn fold_here(&self, out: &mut [u8], operands: &[Option<&[u8]>], members: Option<usize>) {
        let _subnormals = KeptSubnormals::new();
        match (self.widening, self.divide.zip(members), operands) {
            (None, None, &[first, second]) => (self.combine)(out, first, second),
            (None, ..) => self.fold_blocks(out, operands, members),
            (Some(widening), ..) => self.fold_halves(widening, out, operands, members),
        }
    }

    #[inline(never)]
    fn fold_blocks(&self, out: &mut [u8], operands: &[Option<&[u8]>], members: Option<usize>) {
        // What comes before the output's own elements has to be summed elsewhere.
        let own = operands.iter().position(Option::is_none).filter(|&own| own > 1);
        let mut words = own.map(|_| [0u64; BLOCK / 8]);
        for (start, out) in (0..).step_by(BLOCK).zip(out.chunks_mut(BLOCK)) {
            let range = start..start + out.len();
            let mut operands = operands.iter().map(|it| it.map(|it| &it[range.clone()]));
            let mut first = operands.next().flatten();
            if let Some((own, words)) = own.zip(words.as_mut()) {
                let sums = &mut cast_slice_mut(words)[..out.len()];
                for operand in operands.by_ref().take(own - 1) {
                    (self.combine)(sums, first.take(), operand);
                }
                first = Some(sums);
            }
            operands.for_each(|operand| (self.combine)(out, first.take(), operand));
            first.inspect(|only| out.copy_from_slice(only));
            self.divide.zip(members).inspect(|(divide, members)| divide(out, *members));
        }
    }

    #[inline(never)]
    fn fold_halves(
        &self,
        Widening { widen, narrow }: Widening,
        out: &mut [u8],
        operands: &[Option<&[u8]>],
        members: Option<usize>,
    ) {
        const COUNT: usize = BLOCK / 4;
        let mut sums = [0f32; COUNT];
        let mut widened = [0f32; COUNT];
        let len = out.len() / if members.is_some() { 2 } else { 4 };
        for start in (0..len).step_by(COUNT) {
            let count = COUNT.min(len - start);
            let sums = &mut sums[..count];
            let widened = &mut widened[..count];
            let at = |width: usize| start * width..(start + count) * width;
            for (index, operand) in operands.iter().enumerate() {
                let into = if index == 0 { &mut *sums } else { &mut *widened };
                match operand.unwrap_or(out) {
                    halves if halves.len() == 2 * len => widen(&halves[at(2)], into),
                    partial => into.copy_from_slice(cast_slice(&partial[at(4)])),
                }
                if index > 0 {
                    (self.combine)(cast_slice_mut(sums), None, Some(cast_slice(widened)));
                }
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

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::subnormals::{FLUSHES, control, set_control};

    #[test]
    fn a_sum_keeps_subnormals_on_a_thread_that_flushes_them() {
        let arithmetic = Arithmetic::new(DType::F32, Reduce::Sum).unwrap();
        let mut bits = [3u32; 9];
        let before = control();
        set_control(before | FLUSHES);
        arithmetic.fold(cast_slice_mut(&mut bits), &[None, Some(cast_slice(&[4u32; 9]))], Some(2));
        let after = control();
        set_control(before);
        assert_eq!((bits, after & FLUSHES), ([7; 9], FLUSHES));
    }
}
