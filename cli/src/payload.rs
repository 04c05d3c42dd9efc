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
    ((seed << 44) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ seed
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

#[cfg(test)]
mod tests {
    use super::*;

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
