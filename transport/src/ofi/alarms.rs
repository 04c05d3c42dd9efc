//! The two descriptors that a caller sleeps on, and what makes their edges.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tensorlane_base::Result;
use tensorlane_os::{Bell, Timer, Watcher};

/// Where the provider cannot announce its work, a sleeper wakes after this long, and then after twice
/// as long each time that it has found none.
const SHORTEST_NAP: Duration = Duration::from_micros(50);

pub struct Alarms {
    wake: Watcher,
    wake_bell: Bell,
    nap_timer: Timer,
    nap: Duration,
    control: Watcher,
    control_bell: Arc<Bell>,
    tick_timer: Timer,
    period: Duration,
    next_tick: Option<Instant>,
}

impl Alarms {
    /// Its ticks are `period` apart.
    pub fn new(period: Duration) -> Result<Self> {
        let alarms = Self {
            wake: Watcher::new()?,
            wake_bell: Bell::new()?,
            nap_timer: Timer::new()?,
            nap: SHORTEST_NAP,
            control: Watcher::new()?,
            control_bell: Arc::new(Bell::new()?),
            tick_timer: Timer::new()?,
            period,
            next_tick: None,
        };
        alarms.wake.watch(alarms.wake_bell.as_raw_fd())?;
        alarms.wake.watch(alarms.nap_timer.as_raw_fd())?;
        alarms.control.watch(alarms.control_bell.as_raw_fd())?;
        alarms.control.watch(alarms.tick_timer.as_raw_fd())?;
        Ok(alarms)
    }

    pub fn wake_fd(&self) -> RawFd {
        self.wake.fd()
    }

    pub fn control_fd(&self) -> RawFd {
        self.control.fd()
    }

    /// What a task rings at its end.
    pub fn control_bell(&self) -> Arc<Bell> {
        self.control_bell.clone()
    }

    /// Adds a completion queue's descriptor, until it is closed.
    pub fn watch(&self, fd: RawFd) -> Result<()> {
        Ok(self.wake.watch(fd)?)
    }

    pub fn wake_now(&self) {
        self.wake_bell.ring();
    }

    /// Says whether `fd`, which is watched, is readable already and so may have no further edge. That
    /// is so while a provider is part of the way through serving a read.
    pub fn is_readable(fd: RawFd) -> bool {
        // SAFETY: the kernel checks the number, and asking about a descriptor does nothing to it.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    /// Wakes a sleeper after a nap of at most `longest`.
    pub fn wake_soon(&mut self, longest: Duration) {
        self.nap = self.nap.min(longest);
        self.nap_timer.set(self.nap);
        self.nap *= 2;
    }

    #[inline]
    pub fn note_work(&mut self) {
        self.nap = SHORTEST_NAP;
    }

    /// Asks for one more tick. An idle provider has none.
    #[inline]
    pub fn keep_ticking(&mut self) {
        if self.next_tick.is_none() {
            self.next_tick = Some(Instant::now() + self.period);
            self.tick_timer.set(self.period);
        }
    }

    /// Says whether a tick is due. However long the process was stopped, that is only one.
    pub fn take_tick(&mut self) -> bool {
        self.next_tick.take_if(|due| *due <= Instant::now()).is_some()
    }
}
