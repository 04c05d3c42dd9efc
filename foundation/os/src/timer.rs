//! Waking a thread that sleeps in epoll, after a time.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::Private;

/// A timerfd. Watch it edge-triggered: every expiry is a new edge, so it never needs to be read.
pub struct Timer(Private<OwnedFd>);

impl Timer {
    /// A timer that is not set.
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Private::open(|| Ok(time::timerfd_create(TimerfdClockId::Monotonic, flags)?)).map(Self)
    }

    /// Arms the timer to expire once, `after` from now. This replaces any earlier setting.
    pub fn set(&self, after: Duration) {
        // A time of zero would disarm it.
        let after = after.max(Duration::from_nanos(1));
        let it_value =
            Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos() as _ };
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        // It fails only for a time that is out of range.
        let _ = time::timerfd_settime(&*self.0, TimerfdTimerFlags::empty(), &setting);
    }
}

impl AsRawFd for Timer {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
