//! Whether a child that was forked after some allocation can still read it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::children::FORK_CLOCK;
use crate::fork::registry;

/// The fork count at which something was allocated.
#[derive(Debug)]
pub struct Birth(AtomicU64);

impl Birth {
    /// The current fork count. A fork in progress counts as later.
    #[inline]
    pub fn now() -> Self {
        Self(AtomicU64::new(FORK_CLOCK.load(Relaxed) & !1))
    }

    /// The forks since then, if there were any. In a child this includes the fork that created it.
    #[inline]
    pub fn forks_since(&self) -> Option<Forks> {
        let forks = Forks { first: self.0.load(Relaxed), last: FORK_CLOCK.load(Relaxed) };
        (forks.first != forks.last).then_some(forks)
    }

    /// Whether any fork since then [has survivors](Forks::have_survivors). After a false answer,
    /// asking again is free until the next fork.
    #[inline]
    pub fn has_live_children(&self) -> bool {
        let Some(forks) = self.forks_since() else { return false };
        let has_live_children = forks.have_survivors();
        if !has_live_children {
            self.0.store(forks.last & !1, Relaxed);
        }
        has_live_children
    }
}

/// A range of forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Forks {
    first: u64,
    last: u64,
}

impl Forks {
    /// Whether a child of one of these forks, or a descendant, may still read this process's
    /// [`SharedMemory`](crate::SharedMemory). Costs a system call for each fork last seen alive.
    pub fn have_survivors(self) -> bool {
        registry().children.has_survivor(self.first..=self.last)
    }
}
