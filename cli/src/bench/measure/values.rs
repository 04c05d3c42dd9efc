//! The numbers that collectives move and combine, and the results that they must give.
//!
//! A number is held as its bits. Contributions are chosen so that every result but a mean is exact in
//! every dtype, in whatever order it is combined.

use tensorlane::{bf16, f16};
use tensorlane_base::{Result, ensure};

use crate::bench::kinds::{Number, Op};

/// A prime, so that a chunk in the wrong place has the wrong values.
const PERIOD: usize = 251;
/// At most this many members contribute to an element, and the others give the identity.
const CONTRIBUTORS: usize = 12;
/// The highest contribution to a minimum or a maximum, and within an `int8`.
const CEILING: u64 = 100;

/// Elements that repeat along a tensor.
pub struct Cycle {
    /// Two periods, so that one can start anywhere.
    bytes: Vec<u8>,
    width: usize,
    /// By how many units in the last place an element may differ.
    slack: u64,
}

impl Cycle {
    fn new(width: usize, slack: u64, element: impl Fn(usize) -> u64) -> Self {
        let bytes = |index| element(index).to_le_bytes().into_iter().take(width);
        Self { bytes: Vec::from_iter((0..PERIOD).flat_map(bytes)).repeat(2), width, slack }
    }

    /// Any numbers, for the collectives that only move them.
    pub fn arbitrary(number: Number) -> Self {
        Self::new(number.width(), 0, |index| encode(number, index as u64 + 1))
    }

    fn period(&self, start: usize) -> &[u8] {
        &self.bytes[start % PERIOD * self.width..][..PERIOD * self.width]
    }

    /// Fills `bytes` with the elements from `start`.
    pub fn write(&self, start: usize, bytes: &mut [u8]) {
        let period = self.period(start);
        bytes.chunks_mut(period.len()).for_each(|it| it.copy_from_slice(&period[..it.len()]));
    }

    /// Checks that `bytes` are `len` elements from `start`.
    pub fn check(&self, start: usize, len: usize, bytes: &[u8]) -> Result<()> {
        let period = self.period(start);
        let bits = |it: &[u8]| it.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte));
        let is_close =
            |(ours, wanted): (&[u8], &[u8])| bits(ours).abs_diff(bits(wanted)) <= self.slack;
        let is_right = |chunk: &[u8]| {
            period.starts_with(chunk)
                || chunk.chunks(self.width).zip(period.chunks(self.width)).all(is_close)
        };
        let is_whole = bytes.len() == len * self.width;
        let are_right = is_whole && bytes.chunks(period.len()).all(is_right);
        ensure!(are_right, Internal, "a result of {} bytes is wrong", len * self.width);
        Ok(())
    }
}

/// One operation on one dtype, among some members.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub number: Number,
    pub op: Op,
    pub members: usize,
}

impl Reduction {
    pub fn contribution(self, member: usize) -> Cycle {
        Cycle::new(self.number.width(), 0, |index| self.element(member, index))
    }

    /// The combination of the first `count` members. Of none it is zeros.
    pub fn result(self, count: usize) -> Cycle {
        let slack = u64::from(self.op == Op::Mean);
        Cycle::new(self.number.width(), slack, |index| self.combined(count, index))
    }

    /// The result of all members, after `times` more all-reduces in place. Floats then round.
    pub fn result_again(self, times: usize) -> Cycle {
        let roundings = match self.number {
            Number::Float16 | Number::Bfloat16 => times + 1,
            Number::Float32 | Number::Float64 => (times + 1) * self.members,
            _ => 0,
        };
        let again = |bits, _| self.combine(std::iter::repeat_n(bits, self.members));
        let element = |index| (0..times).fold(self.combined(self.members, index), again);
        Cycle::new(self.number.width(), roundings as u64, element)
    }

    /// The first member that has each minimum or maximum, as an `int64`.
    pub fn locations(self) -> Cycle {
        Cycle::new(8, 0, |index| {
            let best = self.combined(self.members, index);
            (0..self.members).position(|it| self.element(it, index) == best).unwrap_or(0) as u64
        })
    }

    fn combined(self, count: usize, index: usize) -> u64 {
        self.combine((0..count).map(|member| self.element(member, index)))
    }

    fn element(self, member: usize, index: usize) -> u64 {
        let mix = |it: u64| (it ^ it >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        let random = mix(mix((member * PERIOD + index + 1) as u64));
        let stride = self.members.div_ceil(CONTRIBUTORS);
        let contributes = (member + index).is_multiple_of(stride);
        // Each member has the minimum or the maximum somewhere.
        let wins = member / stride == index / stride % CONTRIBUTORS;
        let whole = match (self.op, contributes) {
            (Op::Sum | Op::Mean | Op::Max | Op::Bor | Op::Bxor, false) => 0,
            (Op::Product, false) => 1,
            (Op::Min, false) => CEILING,
            (Op::Band, false) => u64::MAX,
            (Op::Sum | Op::Mean, true) => 1 + random % 15,
            (Op::Min, true) if wins => 1,
            (Op::Max, true) if wins => CEILING,
            (Op::Min | Op::Max, true) => 2 + random % (CEILING - 2),
            (Op::Product, true) if self.number.is_float() => {
                return from_float(self.number, [2.0, -1.0, -2.0][random as usize % 3]);
            }
            (Op::Product, true) => random | 1,
            (Op::Band, true) => random | mix(random) | mix(!random),
            (Op::Bor, true) => random & mix(random) & mix(!random),
            (Op::Bxor, true) => random,
        };
        encode(self.number, whole)
    }

    fn combine(self, elements: impl Iterator<Item = u64>) -> u64 {
        if self.number.is_float() {
            let combine = |a: f64, b: f64| match self.op {
                Op::Product => a * b,
                Op::Min => a.min(b),
                Op::Max => a.max(b),
                _ => a + b,
            };
            let all =
                elements.map(|bits| to_float(self.number, bits)).reduce(combine).unwrap_or(0.0);
            let divisor = if self.op == Op::Mean { self.members as f64 } else { 1.0 };
            return from_float(self.number, all / divisor);
        }
        let combine = |a: u64, b: u64| match self.op {
            Op::Sum | Op::Mean => a.wrapping_add(b),
            Op::Product => a.wrapping_mul(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            Op::Band => a & b,
            Op::Bor => a | b,
            Op::Bxor => a ^ b,
        };
        elements.reduce(combine).unwrap_or(0)
    }
}

/// An integer's higher bits are dropped only when it is written.
fn encode(number: Number, whole: u64) -> u64 {
    if number.is_float() { from_float(number, whole as f64) } else { whole }
}

fn from_float(number: Number, value: f64) -> u64 {
    match number {
        Number::Float16 => f16::from_f64(value).to_bits().into(),
        Number::Bfloat16 => bf16::from_f64(value).to_bits().into(),
        Number::Float32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn to_float(number: Number, bits: u64) -> f64 {
    match number {
        Number::Float16 => f16::from_bits(bits as u16).into(),
        Number::Bfloat16 => bf16::from_bits(bits as u16).into(),
        Number::Float32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;
    use crate::bench::kinds::Bench;

    fn written(cycle: &Cycle, start: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len * cycle.width];
        cycle.write(start, &mut bytes);
        bytes
    }

    #[test]
    fn any_wrong_byte_place_or_length_is_caught() {
        let cycle = Reduction { number: Number::Float32, op: Op::Sum, members: 3 }.result(3);
        let right = written(&cycle, 7, 520);
        assert!(cycle.check(7, 520, &right).is_ok());
        assert!(cycle.check(8, 520, &right).is_err() && cycle.check(7, 521, &right).is_err());
        for at in 0..right.len() {
            let mut wrong = right.clone();
            wrong[at] ^= 1;
            assert!(cycle.check(7, 520, &wrong).is_err());
        }
    }

    #[test]
    fn a_result_that_lacks_a_member_is_caught_in_jobs_of_any_size() {
        for &number in Number::value_variants() {
            for &op in Op::value_variants().iter().filter(|it| it.suits(Bench::Allreduce, number)) {
                for members in [2, 13, 100] {
                    let reduction = Reduction { number, op, members };
                    let short = written(&reduction.result(members - 1), 0, PERIOD);
                    let checked = reduction.result(members).check(0, PERIOD, &short);
                    assert!(checked.is_err(), "{op:?} of {members} {number:?}");
                }
            }
        }
    }
}
