//! The bytes that benchmarks send, and the checks on them.

use std::hint::black_box;

use tensorlane_base::{Result, ensure};

/// What a tensor holds.
#[derive(Clone, Copy)]
pub enum Payload {
    /// One word repeated: cheap enough to write and check on every transfer.
    Stamp(u64),
    /// Words that depend on their position too, for the transfers that are not timed.
    Pattern(u64),
}

impl Payload {
    pub fn write(self, bytes: &mut [u8]) {
        match self {
            Self::Stamp(word) => write(bytes, |_| word),
            Self::Pattern(seed) => write(bytes, |index| pattern(seed, index)),
        }
    }

    pub fn check(self, bytes: &[u8]) -> Result<()> {
        let right = match self {
            Self::Stamp(word) => check(bytes, |_| word),
            Self::Pattern(seed) => check(bytes, |index| pattern(seed, index)),
        };
        ensure!(right, Internal, "a tensor of {} bytes arrived with the wrong data", bytes.len());
        Ok(())
    }
}

fn pattern(seed: u64, index: usize) -> u64 {
    ((seed << 48) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ seed
}

#[inline]
fn write(bytes: &mut [u8], word: impl Fn(usize) -> u64) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, it)| *it = word(index).to_le_bytes());
    rest.iter_mut().zip(word(words.len()).to_le_bytes()).for_each(|(it, byte)| *it = byte);
    black_box(bytes);
}

#[inline]
fn check(bytes: &[u8], word: impl Fn(usize) -> u64) -> bool {
    let (words, rest) = black_box(bytes).as_chunks();
    let differences =
        words.iter().enumerate().map(|(index, it)| u64::from_le_bytes(*it) ^ word(index));
    differences.fold(0, |all, it| all | it) == 0
        && word(words.len()).to_le_bytes().starts_with(rest)
}

/// Floats for the collectives: small whole numbers that rise along a tensor, so sums are exact.
#[derive(Clone, Copy)]
pub struct Ramp {
    start: usize,
    first: f32,
    slope: f32,
    /// The relative error that is allowed.
    tolerance: f32,
}

impl Ramp {
    /// A prime, so that a chunk in the wrong place has the wrong values.
    const PERIOD: usize = 251;

    /// What `rank` contributes, from position `start` of its ramp.
    pub fn of_rank(start: usize, rank: usize) -> Self {
        Self { start, first: rank as f32, slope: 1.0, tolerance: 0.0 }
    }

    /// The sum of the contributions of `ranks` ranks.
    pub fn summed(start: usize, ranks: usize) -> Self {
        let first = (ranks * (ranks - 1) / 2) as f32;
        Self { start, first, slope: ranks as f32, tolerance: 0.0 }
    }

    /// The result of `times` more sums in place, which may round.
    pub fn summed_again(self, ranks: usize, times: u32) -> Self {
        let factor = (ranks as f32).powi(times as i32);
        Self { first: self.first * factor, slope: self.slope * factor, tolerance: 1e-3, ..self }
    }

    fn at(self, index: usize) -> f32 {
        self.first + self.slope * f32::from(((self.start + index) % Self::PERIOD) as u8)
    }

    pub fn write(self, values: &mut [f32]) {
        let (head, rest) = values.split_at_mut(values.len().min(Self::PERIOD));
        head.iter_mut().enumerate().for_each(|(index, it)| *it = self.at(index));
        rest.chunks_mut(Self::PERIOD).for_each(|it| it.copy_from_slice(&head[..it.len()]));
    }

    pub fn check(self, values: &[f32]) -> Result<()> {
        let is_close = |value: f32, wanted: f32| (value - wanted).abs() <= wanted * self.tolerance;
        let (head, rest) = values.split_at(values.len().min(Self::PERIOD));
        let repeats_head = |chunk: &[f32]| {
            chunk.iter().zip(head).fold(true, |all, (&it, &wanted)| all & is_close(it, wanted))
        };
        let right = head.iter().enumerate().all(|(index, &it)| is_close(it, self.at(index)))
            && rest.chunks(Self::PERIOD).all(repeats_head);
        ensure!(right, Internal, "a result of {} bytes is wrong", size_of_val(values));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_element_of_a_ramp_is_caught() {
        for ramp in [Ramp::of_rank(7, 1), Ramp::summed(7, 3).summed_again(3, 49)] {
            let mut values = [0.0; 520];
            ramp.write(&mut values);
            assert!(ramp.check(&values).is_ok());
            for at in 0..values.len() {
                for error in [ramp.slope, f32::INFINITY, f32::NAN] {
                    let mut wrong = values;
                    wrong[at] += error;
                    assert!(ramp.check(&wrong).is_err());
                }
            }
        }
    }

    #[test]
    fn any_wrong_byte_is_caught() {
        for payload in [Payload::Stamp(7), Payload::Pattern(7)] {
            let mut bytes = [0; 43];
            payload.write(&mut bytes);
            assert!(payload.check(&bytes).is_ok());
            for at in 0..bytes.len() {
                let mut wrong = bytes;
                wrong[at] ^= 0x10;
                assert!(payload.check(&wrong).is_err());
            }
        }
    }
}
