//! The copy that a read on `shm` comes down to.
#![allow(unsafe_code)]

use tensorlane_tensor::copy_bytes;

/// From this size a transfer's source and destination together outgrow a core's share of the
/// cache, so writing around the cache saves fetching the destination's old bytes.
const STREAM_FROM: usize = 16 << 20;

/// Copies one piece of a transfer of `total` bytes. The slices have the same length.
#[inline]
pub fn copy(into: &mut [u8], from: &[u8], total: usize) {
    #[cfg(target_arch = "x86_64")]
    if total >= STREAM_FROM && std::arch::is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has AVX2.
        return unsafe { stream(into, from) };
    }
    copy_bytes(into, from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn stream(into: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    // SAFETY: any 32 bytes are a valid vector, and the other way round.
    let (head, vectors, tail) = unsafe { into.align_to_mut::<__m256i>() };
    let (first, rest) = from.split_at(head.len());
    let (middle, last) = rest.split_at(size_of_val(vectors));
    head.copy_from_slice(first);
    tail.copy_from_slice(last);
    for (to, from) in vectors.iter_mut().zip(middle.as_chunks::<32>().0) {
        // SAFETY: `to` is an aligned vector and `from` is 32 bytes. The fence below comes before
        // any other access to what is stored.
        unsafe { _mm256_stream_si256(to, _mm256_loadu_si256(from.as_ptr().cast())) };
    }
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let from: Vec<u8> = (1..=255).collect();
        for (total, start, len) in [0, STREAM_FROM]
            .into_iter()
            .flat_map(|total| (0..40).flat_map(move |at| (0..200).map(move |n| (total, at, n))))
        {
            let (mut got, mut want) = ([0; 256], [0; 256]);
            copy(&mut got[start..][..len], &from[3..][..len], total);
            want[start..][..len].copy_from_slice(&from[3..][..len]);
            assert_eq!(got, want);
        }
    }
}
