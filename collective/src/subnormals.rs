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
pub const FLUSHES: u32 = 1 << 15 | 1 << 6;

#[inline(always)]
pub fn control() -> u32 {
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
pub fn set_control(_word: u32) {
    // SAFETY: the word is this thread's own, or is that with the default handling of subnormals.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const _word, options(nostack));
    }
}
