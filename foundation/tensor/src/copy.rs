//! Copying a tensor's bytes to or from memory that the caller placed.
//!
//! Above about 2 KiB glibc copies with `rep movsb`, which on AMD's Zen 3 takes 13 to 25 times as
//! long when the destination is 1 to 31 bytes further into its page than the source (glibc's bug
//! 30994). That is the usual case: a large block starts on a page, and one from `malloc` 16 bytes in.
//! A loop that stores each vector before it loads the next is slow there too, so ours loads eight first.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::hint::black_box;

const PAGE: usize = 4096;
const LINE: usize = 64;
/// The bytes that our loop moves in one turn.
const BLOCK: usize = 256;

/// As `copy_from_slice`, but equally fast for any relative alignment. The lengths must match.
#[inline]
pub fn copy_bytes(into: &mut [u8], from: &[u8]) {
    if !hits_slow_movsb(into.as_ptr(), from.as_ptr(), from.len()) {
        return into.copy_from_slice(from);
    }
    assert_eq!(into.len(), from.len());
    // SAFETY: the two are as long, and cannot overlap.
    unsafe { copy_in_blocks::<false>(into.as_mut_ptr(), from.as_ptr(), from.len()) }
}

#[inline]
pub fn hits_slow_movsb(into: *const u8, from: *const u8, len: usize) -> bool {
    len > 2 * BLOCK && (1..32).contains(&(into.addr().wrapping_sub(from.addr()) % PAGE))
}

/// The C library's `memcpy`. If the compiler recognised it, it could delay or repeat the reads of the source.
///
/// # Safety
///
/// `from` must be readable for `len` bytes, and `into` writable with no other access meanwhile.
#[inline]
pub unsafe fn copy_opaquely(into: *mut u8, from: *const u8, len: usize) {
    type Memcpy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    let memcpy = black_box(libc::memcpy as Memcpy);
    // SAFETY: the caller's promise is passed on.
    unsafe { memcpy(into.cast(), from.cast(), len) };
}

/// The same by our own loop, where the processor has AVX. It writes whole cache lines, with non-temporal
/// stores if `PAST_CACHE`.
///
/// # Safety
///
/// As for [`copy_opaquely`].
#[inline(never)]
pub unsafe fn copy_in_blocks<const PAST_CACHE: bool>(into: *mut u8, from: *const u8, len: usize) {
    let head = into.align_offset(LINE).min(len);
    let blocks = (len - head) / BLOCK;
    // SAFETY: the head, the blocks and the rest make up the `len` bytes, and the blocks start on a line.
    unsafe {
        copy_opaquely(into, from, head);
        let done = head + copy_blocks::<PAST_CACHE>(into.add(head), from.add(head), blocks) * BLOCK;
        copy_opaquely(into.add(done), from.add(done), len - done);
    }
}

/// Gives the number of blocks that it has copied.
///
/// # Safety
///
/// As for [`copy_opaquely`], and `into` must start on a line.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_blocks<const PAST_CACHE: bool>(
    into: *mut u8,
    from: *const u8,
    count: usize,
) -> usize {
    macro_rules! copy_by {
        ($store:literal, $fence:literal) => {
            std::arch::asm!(
                "2:",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
                "vmovdqu ymm\\n, [rsi + 32 * \\n]",
                ".endr",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
                concat!($store, " [rdi + 32 * \\n], ymm\\n"),
                ".endr",
                "add rsi, 256",
                "add rdi, 256",
                "dec rcx",
                "jnz 2b",
                $fence,
                "vzeroupper",
                inout("rdi") into => _,
                inout("rsi") from => _,
                inout("rcx") count => _,
                clobber_abi("C"),
                options(nostack),
            )
        };
    }
    if count == 0 || !std::arch::is_x86_feature_detected!("avx") {
        return 0;
    }
    // SAFETY: the processor has AVX, and the loop moves `count` blocks. The fence puts non-temporal stores
    // before whatever follows.
    unsafe { if PAST_CACHE { copy_by!("vmovntdq", "sfence") } else { copy_by!("vmovdqa", "") } }
    count
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_blocks<const PAST_CACHE: bool>(_: *mut u8, _: *const u8, _: usize) -> usize {
    0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SharedBytes;

    #[test]
    fn every_lead_and_length_is_copied_exactly() {
        let from: Vec<u8> = (1..=251).cycle().take(2 * PAGE).collect();
        type Way = fn(&mut [u8], &[u8]);
        let ways: [Way; 3] = [
            copy_bytes,
            |into, from| SharedBytes::from(from).copy_to(into),
            |into, from| SharedBytes::from(from).copy_past_cache(into),
        ];
        for (lead, copy) in (0..70).flat_map(|lead| ways.map(|copy| (lead, copy))) {
            for len in [0, 1, LINE, BLOCK + LINE, 2 * BLOCK + 1, 5 * BLOCK - 1, 2 * PAGE] {
                let mut got = vec![0; 3 * PAGE];
                let mut want = vec![0; 3 * PAGE];
                let start = (from.as_ptr().addr() + lead).wrapping_sub(got.as_ptr().addr()) % PAGE;
                copy(&mut got[start..][..len], &from[..len]);
                want[start..][..len].copy_from_slice(&from[..len]);
                assert!(got == want, "{len} bytes, {lead} ahead");
            }
        }
    }
}
