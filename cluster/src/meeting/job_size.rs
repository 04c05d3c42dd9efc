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
            rank < size && size <= MAX_RANKS,
            InvalidArgument,
            "there is no rank {rank} in a job of {size}, which may have {MAX_RANKS}"
        );
        Ok(())
    }
}
