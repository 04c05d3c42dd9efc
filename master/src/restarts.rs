//! Telling what has been lost with workers that have restarted.
//!
//! Sessions, plans and eager calls have ids from one counter. A worker that is taken back gets one too, so
//! whatever has a lower id and needs that worker was made for a process that has gone.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tensorlane_base::{Error, Rank, Result, error};

pub struct Restarts {
    /// By rank, the id with which it was last taken back, or 0.
    taken_back: Vec<AtomicU64>,
}

impl Restarts {
    pub fn new(size: usize) -> Self {
        Self { taken_back: (0..size).map(|_| 0.into()).collect() }
    }

    pub fn note(&self, rank: Rank, id: u64) {
        self.taken_back[rank].store(id, SeqCst);
    }

    /// Fails if `rank` has been taken back since `id` was given out.
    #[inline]
    pub fn check(&self, rank: Rank, id: u64) -> Result<()> {
        if self.taken_back[rank].load(SeqCst) > id { Err(state_lost(rank)) } else { Ok(()) }
    }
}

#[cold]
pub fn state_lost(rank: Rank) -> Error {
    let error = error!(
        Unavailable,
        "rank {rank} has restarted, and its variables, queues, handles and prepared steps are lost"
    );
    error.caused_by(rank)
}
