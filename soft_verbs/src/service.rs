//! When the thread that stands in for a NIC's own processor works, spins and sleeps.
//!
//! A program that polls receives its packets itself, which is quickest. The thread then only looks
//! in now and then. Otherwise it sleeps on the sockets, so that a peer is served whatever the
//! program is doing.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use tensorlane_os::Bell;

use crate::profile::{PROFILE, say};
use crate::state::{Sleep, State};

/// A program that has polled within this time is taken to be polling still.
const POLLING: Duration = Duration::from_micros(200);
/// How often the thread looks in on such a program.
const NAP: Duration = Duration::from_millis(1);
/// If packets had to wait for the end of a nap, it takes no other for this long.
const VIGIL: Duration = Duration::from_millis(50);
/// How long it spins after a packet, in a program that leaves the device to it.
const SPIN: Duration = Duration::from_micros(100);
/// For this long after any traffic its sleeps are short, so that a new timer need not wake it.
const RECENT: Duration = Duration::from_millis(20);
/// How often it looks for packets that a socket has lost, and for the end of the program.
const LOOK: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Service {
    /// When it last had packets to receive or to send.
    busy_at: Duration,
    vigil_until: Duration,
    look_at: Duration,
    has_overflowed: bool,
}

/// What the thread does, without the lock, before its next step.
pub enum Pause {
    None,
    Yield,
    /// Until the time has passed, the bell rings, or the descriptor is readable.
    Sleep(Duration, Option<RawFd>),
}

impl Service {
    /// `None` if the thread is to end, so that it does not keep the process alive.
    pub fn step(&mut self, state: &mut State) -> Option<Pause> {
        let has_napped = matches!(state.sleep.take(), Some(Sleep::Nap));
        let now = state.adapter.read_clock();
        if self.look_at <= now {
            self.look_at = now + LOOK;
            self.explain_overflow(state);
            if is_last_thread() {
                return None;
            }
        }
        let is_polled = now - state.polled_at < POLLING;
        let mut queues = state.adapter.machine.shared.completion_queues.iter();
        if is_polled && self.vigil_until <= now && !queues.any(|(_, cq)| cq.is_armed()) {
            state.sleep = Some(Sleep::Nap);
            return Some(Pause::Sleep(NAP, None));
        }
        let has_received = state.adapter.receive(true);
        if has_received && has_napped {
            self.vigil_until = now + VIGIL;
        }
        if state.flush() || has_received {
            self.busy_at = now;
            return Some(Pause::None);
        }
        if now - self.busy_at < SPIN && now - state.called_at > NAP {
            return Some(Pause::Yield);
        }
        let is_recent = now - self.busy_at.max(state.called_at) < RECENT;
        let left = state.adapter.deadline().saturating_sub(now);
        let time = if is_recent { left.min(2 * NAP) } else { left };
        state.sleep = Some(Sleep::Watch { until: now + time });
        Some(Pause::Sleep(time, Some(state.adapter.as_fd().as_raw_fd())))
    }

    /// Datagrams are not sent again, so their loss can leave a program waiting for ever.
    fn explain_overflow(&mut self, state: &State) {
        if PROFILE.explains && !self.has_overflowed && state.adapter.has_overflowed() {
            self.has_overflowed = true;
            say("a full socket has lost packets; for datagrams, raise net.core.rmem_max");
        }
    }
}

/// Whether the program's own threads have all ended, by `pthread_exit`. The main one stays listed.
fn is_last_thread() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t2\n")
}

impl Pause {
    /// # Safety
    ///
    /// The adapter that it came from must not be dropped meanwhile.
    pub unsafe fn wait(self, bell: &Bell) {
        let (time, sockets) = match self {
            Self::None => return,
            Self::Yield => return thread::yield_now(),
            Self::Sleep(time, sockets) => (time, sockets),
        };
        // SAFETY: the caller's promise.
        let other = unsafe { BorrowedFd::borrow_raw(sockets.unwrap_or(bell.as_raw_fd())) };
        let mut fds = [PollFd::new(bell, PollFlags::IN), PollFd::new(&other, PollFlags::IN)];
        // Whatever ends the sleep, the next step looks at everything again.
        let _ = rustix::event::poll(&mut fds, Timespec::try_from(time).ok().as_ref());
        if fds.iter().any(|fd| fd.revents().contains(PollFlags::NVAL)) {
            say("the program has closed the device's descriptors");
            std::process::abort();
        }
        if !fds[0].revents().is_empty() {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
    }
}
