//! Which ranks read from which, and the bytes that they must find.

use tensorlane_base::Rank;

/// Up to this many ranks, every rank reads from every other.
const ALL_PAIRS: usize = 16;
/// Large enough to be striped over the maximum number of rails, and not a round number.
pub const LEN: usize = (1 << 20) + 1;

/// The ranks that `rank` reads from. In a large job they are 1, 2, 4 and so on ranks ahead, which
/// covers both near and far peers however ranks are mapped to hosts.
pub fn owners(rank: Rank, size: usize) -> impl Iterator<Item = Rank> {
    let distances = (1..size).filter(move |it| size <= ALL_PAIRS || it.is_power_of_two());
    distances.map(move |distance| (rank + distance) % size)
}

pub fn pattern(owner: Rank) -> Vec<u8> {
    let mix = |index: usize| ((owner << 32 | index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..LEN).map(|index| (mix(index) >> 56) as u8).collect()
}
