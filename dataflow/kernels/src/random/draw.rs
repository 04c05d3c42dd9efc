//! Converting random words to elements. The mapping is TensorFlow's, so that seeded results match.

use std::f64::consts::TAU;

use bytemuck::cast_slice_mut;
use tensorlane_base::{Result, bail};
use tensorlane_tensor::{DType, bf16, f16};

use super::philox::Philox;
use crate::number::Number;

/// The words reserved for each element of a distribution that uses rejection sampling.
pub const WORDS_PER_ELEMENT: u128 = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Distribution {
    /// In [0, 1).
    Uniform,
    Normal,
    /// Normal, and less than two deviations from the mean.
    Truncated,
    /// Integers between bounds.
    Bounded,
    /// Integers of any value.
    Bits,
}

/// Fills elements from a generator. Bounded integers also take their least value and their range.
pub type Fill = fn(Philox, (i64, u64), &mut [u8]);

impl Distribution {
    pub fn filler(self, dtype: DType) -> Result<Fill> {
        macro_rules! floats {
            ($function:ident) => {
                match dtype {
                    DType::F16 => $function::<f16>,
                    DType::BF16 => $function::<bf16>,
                    DType::F32 => $function::<f32>,
                    _ => $function::<f64>,
                }
            };
        }
        let float = matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
        Ok(match (self, dtype) {
            (Self::Uniform, _) if float => floats!(uniform),
            (Self::Normal, _) if float => floats!(normal),
            (Self::Truncated, _) if float => floats!(truncated),
            (Self::Bounded, DType::I32) => |philox, (least, range), out| {
                let value = |word: u32| (least as i32).wrapping_add_unsigned(word % range as u32);
                each(philox, out, |words| value(words[0]));
            },
            (Self::Bounded, DType::I64) => |philox, (least, range), out| {
                let value = |word: u64| least.wrapping_add_unsigned(word % range);
                each(philox, out, |words| value(u64::from(words[1]) << 32 | u64::from(words[0])));
            },
            (Self::Bits, DType::I32 | DType::U32 | DType::I64 | DType::U64) => {
                |philox, _, out| each(philox, out, |words| words[0])
            }
            _ => bail!(InvalidArgument, "this op does not make {dtype}"),
        })
    }
}

/// How many random words one element consumes.
const fn words<T>() -> usize {
    size_of::<T>().div_ceil(4)
}

#[inline(always)]
fn each<T: Number>(mut philox: Philox, out: &mut [u8], element: impl Fn(&[u32]) -> T) {
    for group in cast_slice_mut::<u8, T>(out).chunks_mut(4 / words::<T>()) {
        let block = philox.block();
        group.iter_mut().zip(block.chunks(words::<T>())).for_each(|(out, it)| *out = element(it));
    }
}

/// A number in [0, 1) from the low `bits` of a word.
#[inline(always)]
fn fraction(word: u32, bits: u32) -> f32 {
    (word & ((1 << bits) - 1)) as f32 / (1 << bits) as f32
}

#[inline(always)]
pub fn double_fraction(words: &[u32]) -> f64 {
    (u64::from(words[0] & 0xf_ffff) << 32 | u64::from(words[1])) as f64 / (1u64 << 52) as f64
}

fn uniform<T: Number>(philox: Philox, _: (i64, u64), out: &mut [u8]) {
    each::<T>(philox, out, |words| match T::DTYPE {
        DType::F16 => fraction(words[0], 10).cast(),
        DType::BF16 => fraction(words[0], 7).cast(),
        DType::F32 => fraction(words[0], 23).cast(),
        _ => double_fraction(words).cast(),
    });
}

/// The normal numbers of one block, by Box and Muller's transform: two doubles or four singles.
#[inline(always)]
fn normals<T>(block: [u32; 4]) -> impl Iterator<Item = f64> {
    let mut values = [0.0; 4];
    if words::<T>() == 2 {
        let radius = (-2.0 * double_fraction(&block).max(1e-7).ln()).sqrt();
        let (sin, cos) = (TAU * double_fraction(&block[2..])).sin_cos();
        values[0] = radius * sin;
        values[1] = radius * cos;
    } else {
        for (values, words) in values.chunks_mut(2).zip(block.chunks(2)) {
            let radius = (-2.0 * fraction(words[0], 23).max(1e-7).ln()).sqrt();
            let (sin, cos) = ((TAU * f64::from(fraction(words[1], 23))) as f32).sin_cos();
            values[0] = (radius * sin).into();
            values[1] = (radius * cos).into();
        }
    }
    values.into_iter().take(4 / words::<T>())
}

fn normal<T: Number>(mut philox: Philox, _: (i64, u64), out: &mut [u8]) {
    for group in cast_slice_mut::<u8, T>(out).chunks_mut(4 / words::<T>()) {
        group.iter_mut().zip(normals::<T>(philox.block())).for_each(|(out, it)| *out = it.cast());
    }
}

fn truncated<T: Number>(mut philox: Philox, _: (i64, u64), out: &mut [u8]) {
    for group in cast_slice_mut::<u8, T>(out).chunks_mut(4 / words::<T>()) {
        let mut own = philox;
        let drawn = std::iter::repeat_with(|| own.block()).flat_map(normals::<T>);
        let near = drawn.filter(|value| value.abs() < 2.0);
        group.iter_mut().zip(near).for_each(|(out, value)| *out = value.cast());
        philox = philox.skip(WORDS_PER_ELEMENT / words::<T>() as u128);
    }
}
