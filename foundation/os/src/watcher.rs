//! One descriptor to sleep on, for a set that changes.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::Private;

/// Has an edge whenever a descriptor that it watches becomes readable. It is never read itself.
pub struct Watcher(Private<OwnedFd>);

impl Watcher {
    /// A watcher of nothing.
    pub fn new() -> io::Result<Self> {
        Private::open(|| Ok(epoll::create(CreateFlags::CLOEXEC)?)).map(Self)
    }

    /// Watches `fd`, an open descriptor of the caller's, until it is closed.
    pub fn watch(&self, fd: RawFd) -> io::Result<()> {
        // SAFETY: the kernel checks the number, and watching a descriptor does nothing to it.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        Ok(epoll::add(&*self.0, fd, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?)
    }

    /// What to sleep on.
    pub fn fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
