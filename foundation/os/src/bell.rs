//! Waking a thread that sleeps in epoll, in this process or another.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};

use crate::Private;

/// An eventfd. Watch it edge-triggered, as mio does: every write is a new edge, so it never needs
/// to be read.
pub struct Bell(Private<OwnedFd>);

impl Bell {
    /// A bell that has not rung.
    pub fn new() -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Private::open(|| Ok(eventfd(0, flags)?)).map(Self)
    }

    /// A bell that another process has passed to us.
    pub fn from_fd(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Private::open(|| Ok(fd)).map(Self)
    }

    /// Wakes every epoll that watches the bell.
    pub fn ring(&self) {
        // The write fails only when the 64-bit count is full, which takes centuries.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Bell {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
