//! A bad network, on purpose.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use tensorlane_base::settings::Faults;

use super::icrc::Flow;

/// A reordered packet is held for this long, and a delayed one for up to that.
const REORDERING: Duration = Duration::from_micros(100);
const DELAY: Duration = Duration::from_millis(10);

/// Datagrams go in, and come out when their time has come, or twice, changed, or never.
pub struct Injector {
    faults: Faults,
    rng: Rng,
    /// By when each is due, and then by the order in which they came.
    held: BTreeMap<(Duration, u64), (Flow, Vec<u8>)>,
    count: u64,
}

impl Injector {
    /// Each `stream` has its own luck.
    pub fn new(faults: Faults, stream: u64) -> Self {
        let rng = Rng::with_seed(faults.seed ^ Rng::with_seed(stream).u64(..));
        Self { faults, rng, held: BTreeMap::new(), count: 0 }
    }

    fn strikes(&mut self, chance: f64) -> bool {
        self.rng.f64() < chance
    }

    pub fn push(&mut self, now: Duration, flow: Flow, datagram: &[u8]) {
        let Faults { drop, duplicate, reorder, delay, corrupt, .. } = self.faults;
        let copies = if self.strikes(drop) { 0 } else { 1 + u8::from(self.strikes(duplicate)) };
        for _ in 0..copies {
            let mut due = now;
            let mut bytes = datagram.to_vec();
            if self.strikes(reorder) {
                due += REORDERING;
            }
            if self.strikes(delay) {
                due += DELAY.mul_f64(self.rng.f64());
            }
            if self.strikes(corrupt) {
                bytes[self.rng.usize(..datagram.len())] ^= 1 << self.rng.u8(..8);
            }
            self.count += 1;
            self.held.insert((due, self.count), (flow, bytes));
        }
    }

    pub fn pop(&mut self, now: Duration) -> Option<(Flow, Vec<u8>)> {
        self.held.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.held.keys().next().map(|key| key.0)
    }
}
