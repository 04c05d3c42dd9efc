//! Which forked children can still read what they inherited.
//!
//! Each fork gets a token: an empty memfd that only the child keeps mapped. The kernel refuses to
//! write-seal a file that has a writable mapping, so sealing succeeds exactly when the child and
//! all its descendants have exited or called exec. This works whichever descriptors they close, and
//! needs no `wait`, which belongs to the program.

use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

/// Incremented before and after each fork. A fork is numbered by the odd value in between.
pub static FORK_CLOCK: AtomicU64 = AtomicU64::new(0);

/// A fork whose token could not be created must be assumed to live for ever.
fn is_mapped(token: Option<&OwnedFd>) -> bool {
    token.is_none_or(|fd| fs::fcntl_add_seals(fd, SealFlags::WRITE).is_err())
}

pub(crate) struct Children {
    /// The token of each fork that may have survivors, by number.
    watched: BTreeMap<u64, Option<OwnedFd>>,
    /// The token's mapping during a fork, for the child to inherit.
    child_mapping: Option<MmapRaw>,
}

impl Children {
    pub const fn new() -> Self {
        Self { watched: BTreeMap::new(), child_mapping: None }
    }

    pub fn before_fork(&mut self, has_shared_memory: bool) {
        let fork = FORK_CLOCK.fetch_add(1, SeqCst) + 1;
        if has_shared_memory {
            self.watched.retain(|_, token| is_mapped(token.as_ref()));
            let (token, mapping) = new_token().ok().unzip();
            self.watched.insert(fork, token);
            self.child_mapping = mapping;
        }
    }

    pub fn in_parent(&mut self) {
        self.child_mapping = None;
        FORK_CLOCK.fetch_add(1, SeqCst);
    }

    pub fn in_child(&mut self) {
        // Leaking keeps the token mapped, and avoids the allocator, which may not be usable yet.
        let inherited = ManuallyDrop::new(std::mem::replace(self, Self::new()));
        for token in inherited.watched.values().flatten() {
            // SAFETY: the `OwnedFd` is never dropped, and nothing else uses this descriptor.
            unsafe { libc::close(token.as_raw_fd()) };
        }
        FORK_CLOCK.fetch_add(1, SeqCst);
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

    /// Stops tracking children. Called when the last shared memory is gone.
    pub fn forget(&mut self) {
        self.watched.clear();
    }
}

fn new_token() -> io::Result<(OwnedFd, MmapRaw)> {
    let fd = fs::memfd_create("tensorlane-fork", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let mapping = MmapOptions::new().len(1).map_raw(&fd)?;
    Ok((fd, mapping))
}
