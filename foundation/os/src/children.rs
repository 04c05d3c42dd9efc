//! Which forked children can still read what they inherited.
//!
//! Each fork gets an empty memfd, which only the child keeps mapped. The kernel refuses to seal a
//! file against writing while it has a writable mapping, so the seal succeeds exactly when the child
//! and all its own forks have exited or called exec. This holds whichever descriptors they close, and
//! needs no `wait`, which is the program's own.

use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

use crate::fork::registry;

/// Goes up by one before each fork and by one after it. A fork's number is the odd value between.
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// When something was made, counted in forks.
#[derive(Debug)]
pub struct Birth(AtomicU64);

impl Birth {
    /// The present. During a fork, this counts as before it.
    #[inline]
    pub fn now() -> Self {
        Self(AtomicU64::new(CLOCK.load(Relaxed) & !1))
    }

    /// The forks since then, if there were any. In a child, its own is among them.
    #[inline]
    pub fn forks_since(&self) -> Option<Forks> {
        let forks = Forks { first: self.0.load(Relaxed), last: CLOCK.load(Relaxed) };
        (forks.first != forks.last).then_some(forks)
    }

    /// Whether any of those forks [has survivors](Forks::have_survivors). Once none has, asking
    /// again costs nothing until the next fork.
    #[inline]
    pub fn has_heirs(&self) -> bool {
        let Some(forks) = self.forks_since() else { return false };
        let has_heirs = forks.have_survivors();
        if !has_heirs {
            self.0.store(forks.last & !1, Relaxed);
        }
        has_heirs
    }
}

/// The forks that happened during some time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Forks {
    first: u64,
    last: u64,
}

impl Forks {
    /// Whether a child of theirs, or a fork of one, may still read this process's
    /// [`SharedMemory`](crate::SharedMemory). It takes a system call for each that was last seen alive.
    pub fn have_survivors(self) -> bool {
        let watched = &mut registry().children.watched;
        while let Some((&fork, token)) = watched.range(self.first..=self.last).next() {
            if is_mapped(token.as_ref()) {
                return true;
            }
            watched.remove(&fork);
        }
        false
    }
}

/// A fork with no token, for want of a descriptor, has to count as alive for ever.
fn is_mapped(token: Option<&OwnedFd>) -> bool {
    token.is_none_or(|fd| fs::fcntl_add_seals(fd, SealFlags::WRITE).is_err())
}

pub(crate) struct Children {
    /// The token of each fork that may have survivors, by number.
    watched: BTreeMap<u64, Option<OwnedFd>>,
    /// The mapping for the fork that is under way to inherit.
    inheritance: Option<MmapRaw>,
}

impl Children {
    pub const fn new() -> Self {
        Self { watched: BTreeMap::new(), inheritance: None }
    }

    pub fn before_fork(&mut self, has_shared_memory: bool) {
        let fork = CLOCK.fetch_add(1, SeqCst) + 1;
        if has_shared_memory {
            self.watched.retain(|_, token| is_mapped(token.as_ref()));
            let (token, mapping) = new_token().ok().unzip();
            self.watched.insert(fork, token);
            self.inheritance = mapping;
        }
    }

    pub fn in_parent(&mut self) {
        self.inheritance = None;
        CLOCK.fetch_add(1, SeqCst);
    }

    pub fn in_child(&mut self) {
        // Forgetting keeps the mapping, and calls no allocator.
        let inherited = ManuallyDrop::new(std::mem::replace(self, Self::new()));
        for token in inherited.watched.values().flatten() {
            // SAFETY: its owner is never dropped, and nothing else knows the number.
            unsafe { libc::close(token.as_raw_fd()) };
        }
        CLOCK.fetch_add(1, SeqCst);
    }

    /// For when there is no shared memory left to ask about.
    pub fn forget(&mut self) {
        self.watched.clear();
    }
}

fn new_token() -> io::Result<(OwnedFd, MmapRaw)> {
    let fd = fs::memfd_create("tensorlane-fork", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let mapping = MmapOptions::new().len(1).map_raw(&fd)?;
    Ok((fd, mapping))
}
