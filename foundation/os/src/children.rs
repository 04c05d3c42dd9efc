//! Which forked children can still read what they inherited.
//!
//! Each fork gets an empty memfd, which only the child keeps mapped. The kernel refuses to seal a
//! file against writing while it has a writable mapping, so the seal succeeds exactly when the child
//! and all its own forks have exited or called exec. This holds whichever descriptors they close, and
//! needs no `wait`, which is the program's own.

use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

/// Goes up by one before each fork and by one after it. A fork's number is the odd value between.
pub static CLOCK: AtomicU64 = AtomicU64::new(0);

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

    /// Whether a child of one of `forks` still maps its token. Forgets the forks that it finds gone.
    pub fn has_survivor(&mut self, forks: RangeInclusive<u64>) -> bool {
        while let Some((&fork, token)) = self.watched.range(forks.clone()).next() {
            if is_mapped(token.as_ref()) {
                return true;
            }
            self.watched.remove(&fork);
        }
        false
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
