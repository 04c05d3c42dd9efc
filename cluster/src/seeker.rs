//! The retry schedule for connecting to rank 0, which may start late and may have several
//! addresses.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// The longest pause between rounds of attempts.
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// How long an attempt may go unanswered when there is another address to try. TCP has sent its SYN
/// three times by then.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// The same when there is only one address. Starting afresh keeps TCP's back-off from outlasting an
/// outage.
const SOLE_CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct RootDialer {
    roots: Vec<SocketAddr>,
    calls: usize,
    last_call: Instant,
    pause: Duration,
}

impl RootDialer {
    /// `roots` must not be empty. Each round tries them in order.
    pub fn new(roots: Vec<SocketAddr>, now: Instant) -> Self {
        Self { roots, calls: 0, last_call: now, pause: Duration::ZERO }
    }

    /// When the next attempt is due. `is_connecting` says whether the last is still pending.
    pub fn due(&self, is_connecting: bool) -> Instant {
        let is_new_round = self.calls.is_multiple_of(self.roots.len());
        match is_connecting {
            true if self.roots.len() > 1 => self.last_call + CONNECT_TIMEOUT,
            true => self.last_call + SOLE_CONNECT_TIMEOUT,
            false if is_new_round => self.last_call + self.pause,
            false => self.last_call,
        }
    }

    /// Starts an attempt, and returns the address to dial.
    pub fn call(&mut self, now: Instant) -> SocketAddr {
        let root = self.roots[self.calls % self.roots.len()];
        self.calls += 1;
        self.last_call = now;
        self.pause = (self.pause * 2).clamp(Duration::from_millis(1), MAX_PAUSE);
        root
    }
}
