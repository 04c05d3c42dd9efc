//! The copy that carries out a read on `shm`.

use tensorlane_tensor::{SharedBytes, in_parallel};

/// From this size a transfer's source and destination together outgrow a core's share of the
/// cache, so non-temporal stores save fetching the destination's old bytes.
pub const PAST_CACHE_FROM: usize = 16 << 20;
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
        if total >= PAST_CACHE_FROM { from.copy_past_cache(piece) } else { from.copy_to(piece) }
    });
}
