//! Waking a thread that sleeps in epoll, after a time.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::Private;

/// A timerfd. Watch it edge-triggered: each expiry is an edge, so nobody need read it.
pub struct Timer(Private<OwnedFd>);

impl Timer {
    /// A timer that is not set.
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Private::open(|| Ok(time::timerfd_create(TimerfdClockId::Monotonic, flags)?)).map(Self)
    }

    /// Has it expire once, `after` from now, in place of any earlier setting.
    pub fn set(&self, after: Duration) {
        // Zero would turn it off.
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
