//! The size of a job, as a launcher reports it.

use tensorlane_base::settings::MAX_RANKS;
use tensorlane_base::{Rank, Result, ensure};

#[derive(Clone, Copy)]
pub struct JobSize {
    /// The number of ranks.
    pub size: usize,
    pub on_one_host: bool,
}

impl JobSize {
    /// Fails unless the size is supported and `rank` is within it.
    pub fn check(&self, rank: Rank) -> Result<()> {
        let size = self.size;
        ensure!(
            (1..=MAX_RANKS).contains(&size),
            InvalidArgument,
            "a job's size must be from 1 to {MAX_RANKS}, but is {size}"
        );
        ensure!(rank < size, InvalidArgument, "there is no rank {rank} in a job of {size}");
        Ok(())
    }
}
