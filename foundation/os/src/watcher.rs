//! An epoll instance that presents a changing set of descriptors as one.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::Private;

/// Signals an edge whenever a watched descriptor becomes readable. Its own events are never read.
pub struct Watcher(Private<OwnedFd>);

impl Watcher {
    /// A watcher with an empty set.
    pub fn new() -> io::Result<Self> {
        Private::open(|| Ok(epoll::create(CreateFlags::CLOEXEC)?)).map(Self)
    }

    /// Watches `fd`, an open descriptor of the caller's, until it is closed.
    pub fn watch(&self, fd: RawFd) -> io::Result<()> {
        // SAFETY: the kernel checks the number, and watching a descriptor does nothing to it.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        Ok(epoll::add(&*self.0, fd, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?)
    }

    /// The descriptor to add to an outer epoll.
    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
