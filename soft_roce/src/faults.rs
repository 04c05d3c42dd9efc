//! Fault injection for outgoing packets.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use tensorlane_base::settings::Faults;

use crate::icrc::Flow;

/// A reordered packet is held for this long.
const REORDERING: Duration = Duration::from_micros(100);
/// A delayed packet is held for up to this long.
const DELAY: Duration = Duration::from_millis(10);

/// A queue that drops, duplicates, reorders, delays and corrupts datagrams at random.
pub struct Injector {
    faults: Faults,
    rng: Rng,
    /// By when each is due, and then by the order in which they came.
    held: BTreeMap<(Duration, u64), (Flow, Vec<u8>)>,
    count: u64,
}

impl Injector {
    /// Each `stream` gets its own random sequence from the same seed.
    pub fn new(faults: Faults, stream: u64) -> Self {
        let rng = Rng::with_seed(faults.seed ^ Rng::with_seed(stream).u64(..));
        Self { faults, rng, held: BTreeMap::new(), count: 0 }
    }

    fn happens(&mut self, chance: f64) -> bool {
        self.rng.f64() < chance
    }

    pub fn push(&mut self, now: Duration, flow: Flow, datagram: &[u8]) {
        let Faults { drop, duplicate, reorder, delay, corrupt, .. } = self.faults;
        let copies = if self.happens(drop) { 0 } else { 1 + u8::from(self.happens(duplicate)) };
        for _ in 0..copies {
            let mut due = now;
            let mut bytes = datagram.to_vec();
            if self.happens(reorder) {
                due += REORDERING;
            }
            if self.happens(delay) {
                due += DELAY.mul_f64(self.rng.f64());
            }
            if self.happens(corrupt) {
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
