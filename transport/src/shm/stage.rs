//! Copying into a bounce buffer that another core is about to read.
//!
//! If the two share a cache, ordinary stores are quickest. If they do not, as on different dies or sockets,
//! each line has to be taken back from the reader and then fetched by it, and going through memory with
//! non-temporal stores takes about half as long. A guest cannot see where its host has put it, and may be
//! moved at any time. So a few copies are timed, of either kind, and the rest are of the kind that was quicker.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::Instant;

use tensorlane_tensor::{SharedBytes, copy_bytes, in_parallel};

/// A smaller copy is too short to time.
const TIMED_FROM: usize = 4 << 10;
/// Of so many copies, one is timed.
const PERIOD: u32 = 16;
/// Of so many that are timed, one is of the kind that was slower.
const TRIALS: u32 = 8;

/// What is known of copies of about one size. Threads that race lose only a sample.
#[derive(Default)]
struct Class {
    copies: AtomicU32,
    /// In picoseconds for a byte, through the cache and past it. 0 until one has been timed.
    costs: [AtomicU32; 2],
}

/// Each is for sizes four times those of the one before.
static CLASSES: [Class; 4] =
    [const { Class { copies: AtomicU32::new(0), costs: [const { AtomicU32::new(0) }; 2] } }; 4];

impl Class {
    /// The reader gains from the cache too, which is not timed, so that has to lose clearly.
    #[inline]
    fn is_past_cache(&self) -> bool {
        let [through, past] = self.costs.each_ref().map(|cost| u64::from(cost.load(Relaxed)));
        past != 0 && 2 * through > 3 * past
    }

    /// An interrupt can make a sample any longer, so one may raise the cost only so far.
    fn record(&self, is_past_cache: bool, sample: u32) {
        let cost = &self.costs[usize::from(is_past_cache)];
        let old = Some(cost.load(Relaxed)).filter(|&old| old != 0).unwrap_or(sample);
        cost.store(old.midpoint(sample.min(old.saturating_add(old / 2))).max(1), Relaxed);
    }
}

/// The slices have the same length.
#[inline]
pub fn stage(into: &mut [u8], from: &[u8]) {
    if from.len() < TIMED_FROM {
        return copy_bytes(into, from);
    }
    let class = &CLASSES[((from.len() / TIMED_FROM).ilog(4) as usize).min(CLASSES.len() - 1)];
    let copies = class.copies.load(Relaxed).wrapping_add(1);
    class.copies.store(copies, Relaxed);
    if !copies.is_multiple_of(PERIOD) {
        return copy(into, from, class.is_past_cache());
    }
    let is_trial = (copies / PERIOD).is_multiple_of(TRIALS) || copies == 2 * PERIOD;
    let is_past_cache = class.is_past_cache() != is_trial;
    let start = Instant::now();
    copy(into, from, is_past_cache);
    fence(SeqCst);
    let sample = start.elapsed().as_nanos() * 1000 / from.len() as u128;
    class.record(is_past_cache, sample.try_into().unwrap_or(u32::MAX));
}

#[inline]
fn copy(into: &mut [u8], from: &[u8], is_past_cache: bool) {
    assert_eq!(into.len(), from.len());
    in_parallel(into, |at, piece| match is_past_cache {
        true => SharedBytes::from(&from[at..][..piece.len()]).copy_past_cache(piece),
        false => copy_bytes(piece, &from[at..][..piece.len()]),
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_choice_follows_a_move_and_not_one_slow_sample() {
        let class = Class::default();
        let settle = |through| (0..8).for_each(|_| class.record(false, through));
        class.record(true, 100);
        settle(90);
        class.record(false, 1_000_000);
        assert!(!class.is_past_cache());
        settle(220);
        assert!(class.is_past_cache());
        settle(60);
        assert!(!class.is_past_cache());
    }

    #[test]
    fn either_kind_of_copy_is_exact() {
        let from = Vec::from_iter((0..TIMED_FROM + 100).map(|index| (index % 251) as u8));
        for start in 0..4 * PERIOD as usize {
            let mut into = vec![0; from.len()];
            stage(&mut into[start..], &from[start..]);
            assert!(into[start..] == from[start..] && into[..start].iter().all(|&it| it == 0));
        }
    }
}
