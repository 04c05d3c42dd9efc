//! A program may have its own threads flush subnormal numbers to zero, as PyTorch's `set_flush_denormal`
//! does. A sum can be made on any thread of any member, and must have the same bits on all.
#![allow(unsafe_code)]

/// While it lives, this thread's arithmetic keeps subnormal numbers.
pub struct KeptSubnormals {
    /// The control word to go back to, if that was changed.
    flushing: Option<u32>,
}

impl KeptSubnormals {
    #[inline(always)]
    pub fn new() -> Self {
        let flushing = Some(control()).filter(|word| word & FLUSHES != 0);
        flushing.inspect(|word| set_control(word & !FLUSHES));
        Self { flushing }
    }
}

impl Drop for KeptSubnormals {
    #[inline(always)]
    fn drop(&mut self) {
        self.flushing.inspect(|&word| set_control(word));
    }
}

/// The bits of MXCSR that flush results, and operands.
const FLUSHES: u32 = 1 << 15 | 1 << 6;

#[inline(always)]
fn control() -> u32 {
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_mut))]
    let mut word = 0;
    // SAFETY: it writes the one word that it is given.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags));
    }
    word
}

#[inline(always)]
fn set_control(_word: u32) {
    // SAFETY: the word is this thread's own, or is that with the default handling of subnormals.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const _word, options(nostack));
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use bytemuck::{cast_slice, cast_slice_mut};
    use tensorlane_tensor::DType;

    use super::*;
    use crate::Reduce;
    use crate::arithmetic::Arithmetic;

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
