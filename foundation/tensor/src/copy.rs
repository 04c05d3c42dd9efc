//! Copying a tensor's bytes to or from memory that the caller placed.
//!
//! Above about 2 KiB glibc copies with `rep movsb`, which on AMD's Zen 3 takes 13 to 25 times as
//! long when the destination is 1 to 31 bytes further into its page than the source (glibc's bug
//! 30994). That is the usual case: a large block starts on a page, and one from `malloc` 16 bytes in.

const PAGE: usize = 4096;
/// Short enough that glibc uses vector moves, not `rep movsb`.
pub const CHUNK: usize = 512;

/// As `copy_from_slice`, but equally fast for any relative alignment. The lengths must match.
#[inline]
pub fn copy_bytes(into: &mut [u8], from: &[u8]) {
    if hits_slow_movsb(into.as_ptr(), from.as_ptr(), from.len()) {
        return copy_in_chunks(into, from);
    }
    into.copy_from_slice(from);
}

#[inline]
pub fn hits_slow_movsb(into: *const u8, from: *const u8, len: usize) -> bool {
    len > CHUNK && (1..32).contains(&(into.addr().wrapping_sub(from.addr()) % PAGE))
}

#[inline(never)]
fn copy_in_chunks(into: &mut [u8], from: &[u8]) {
    assert_eq!(into.len(), from.len());
    into.chunks_mut(CHUNK).zip(from.chunks(CHUNK)).for_each(|(to, it)| to.copy_from_slice(it));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lead_and_length_is_copied_exactly() {
        let from: Vec<u8> = (1..=251).cycle().take(2 * PAGE).collect();
        for lead in 0..40 {
            for len in [0, 1, CHUNK, CHUNK + 1, 3 * CHUNK - 1, 2 * PAGE] {
                let mut got = vec![0; 3 * PAGE];
                let mut want = vec![0; 3 * PAGE];
                let start = (from.as_ptr().addr() + lead).wrapping_sub(got.as_ptr().addr()) % PAGE;
                copy_bytes(&mut got[start..][..len], &from[..len]);
                want[start..][..len].copy_from_slice(&from[..len]);
                assert!(got == want, "{len} bytes, {lead} ahead");
                got.fill(0);
                crate::SharedBytes::from(&from[..len]).copy_to(&mut got[start..][..len]);
                assert!(got == want, "{len} shared bytes, {lead} ahead");
            }
        }
    }
}
