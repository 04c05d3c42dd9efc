//! The copy that carries out a read on `shm`.
#![allow(unsafe_code)]

use tensorlane_tensor::{SharedBytes, in_parallel};

/// From this size a transfer's source and destination together outgrow a core's share of the
/// cache, so non-temporal stores save fetching the destination's old bytes.
const STREAM_FROM: usize = 16 << 20;
/// A smaller transfer stays in cache, where moving its lines between cores costs what a helper saves.
const PARALLEL_FROM: usize = 2 << 20;

/// Copies one piece of a transfer of `total` bytes. The slices have the same length.
#[inline]
pub fn copy(into: &mut [u8], from: &[u8], total: usize) {
    copy_shared(into, from.into(), total);
}

/// As [`copy`], for bytes that another process may be writing.
#[inline]
pub fn copy_shared(into: &mut [u8], from: SharedBytes<'_>, total: usize) {
    if total < PARALLEL_FROM {
        return from.copy_to(into);
    }
    assert_eq!(into.len(), from.len());
    in_parallel(into, |at, piece| {
        let from = from.part(at..at + piece.len());
        if total >= STREAM_FROM { copy_past_cache(piece, from) } else { from.copy_to(piece) }
    });
}

/// Copies with non-temporal stores, where the processor has them.
#[inline]
pub fn copy_past_cache(into: &mut [u8], from: SharedBytes<'_>) {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { stream(into, from) };
    }
    from.copy_to(into);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn stream(into: &mut [u8], from: SharedBytes<'_>) {
    use std::arch::asm;
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    assert_eq!(into.len(), from.len());
    // SAFETY: any 32 bytes are a valid vector, and the other way round.
    let (head, vectors, tail) = unsafe { into.align_to_mut::<__m256i>() };
    let middle = head.len()..from.len() - tail.len();
    from.part(0..middle.start).copy_to(head);
    from.part(middle.end..from.len()).copy_to(tail);
    let first = from.part(middle).as_ptr().cast::<__m256i>().as_ptr();
    for (index, to) in vectors.iter_mut().enumerate() {
        // SAFETY: `to` is an aligned vector, and the middle has 32 bytes for each. They are loaded
        // in assembly because they may be changing. The store fence below comes before any other
        // access to what is stored.
        unsafe {
            let vector: __m256i;
            asm!(
                "vmovdqu {vector}, [{from}]",
                vector = out(ymm_reg) vector,
                from = in(reg) first.add(index),
                options(nostack, readonly, preserves_flags),
            );
            _mm256_stream_si256(to, vector);
        }
    }
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    use tensorlane_tensor::CopyPermit;

    use super::*;

    #[test]
    fn a_copy_that_is_shared_among_threads_is_exact() {
        let _permit = CopyPermit::new(3, Vec::new());
        let from: Vec<u8> = (1..=251).cycle().take((1 << 20) + 77).collect();
        for total in [PARALLEL_FROM, STREAM_FROM] {
            let mut got = vec![0; from.len() + 5];
            copy(&mut got[5..], &from, total);
            assert!(got[..5] == [0; 5] && got[5..] == from);
        }
    }

    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let from: Vec<u8> = (1..=255).collect();
        for (total, start, len) in [0, STREAM_FROM]
            .into_iter()
            .flat_map(|total| (0..40).flat_map(move |at| (0..200).map(move |n| (total, at, n))))
        {
            let mut got = [0; 256];
            let mut want = [0; 256];
            copy(&mut got[start..][..len], &from[3..][..len], total);
            want[start..][..len].copy_from_slice(&from[3..][..len]);
            assert_eq!(got, want);
        }
    }
}
