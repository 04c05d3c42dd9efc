//! What the conductor and the ranks agree on: the work, the fault, and the errors that it excuses.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;

use self::Fault::*;
use crate::harness::*;

pub const RANKS: usize = 8;
/// The host of each rank.
pub const HOSTS: [usize; RANKS] = [0, 0, 0, 1, 1, 1, 2, 2];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    /// A stop that lasts until the others have finished without the victim.
    Freeze,
    /// A stop that is shorter than the peer timeout.
    Pause,
    /// The network drops some packets.
    Loss,
    /// The victim's host is cut off.
    Partition,
    /// The victim cancels all that it is doing.
    Cancel,
    /// [Short faults](super::storm) strike every host, for as long as the phase lasts.
    Storm,
}

pub const FAULTS: [Fault; 7] = [Kill, Freeze, Pause, Loss, Partition, Cancel, Storm];

/// Faults are dealt from this, so that each comes in its turn.
pub const DECK: [Fault; 10] =
    [Kill, Kill, Freeze, Pause, Pause, Loss, Loss, Partition, Cancel, Cancel];

#[derive(Debug)]
pub struct Phase {
    pub seed: u64,
    pub fault: Fault,
    pub victim: usize,
    pub members: Vec<usize>,
}

impl Phase {
    pub fn parse(order: &str) -> Self {
        let (seed, fault, victim, members): (_, usize, _, _) = serde_json::from_str(order).unwrap();
        Self { seed, fault: FAULTS[fault], victim, members }
    }

    /// The same numbers on every rank that gives the same `purpose`.
    pub fn rng(&self, purpose: impl Hash) -> Rng {
        let mut hasher = DefaultHasher::new();
        (self.seed, purpose).hash(&mut hasher);
        Rng::with_seed(hasher.finish())
    }

    /// Whether the fault takes `rank` out of the job.
    pub fn is_struck_off(&self, rank: usize) -> bool {
        match self.fault {
            Kill | Freeze => rank == self.victim,
            Partition => HOSTS[rank] == HOSTS[self.victim],
            Pause | Loss | Cancel | Storm => false,
        }
    }
}

/// One rank's part in a phase.
pub struct Shift<'a> {
    pub phase: Phase,
    pub world: &'a World,
    /// Thrown only by the victim of [`Cancel`].
    pub cancel: tensorlane::Cancel,
    pub tally: Mutex<BTreeMap<&'static str, usize>>,
}

impl Shift<'_> {
    pub fn count(&self, what: &'static str) {
        *self.tally.lock().unwrap().entry(what).or_default() += 1;
    }

    /// Checks that `error` is the loss of a rank on the other side of the fault, and names it.
    #[track_caller]
    pub fn excuse(&self, error: &Error) {
        let me = self.world.rank();
        let phase = &self.phase;
        let is_blameworthy = |rank| {
            phase.is_struck_off(rank) != phase.is_struck_off(me)
                && error.to_string().contains(&format!("rank {rank}"))
        };
        let is_due =
            error.kind() == ErrorKind::Unavailable && error.rank().is_some_and(is_blameworthy);
        assert!(is_due, "rank {me}: {error:?}");
        self.count("calls failed");
    }

    /// Whether `error` comes of this rank's own `timeout`, or of its switch.
    pub fn is_given_up(&self, error: &Error, timeout: Duration) -> bool {
        let is_timed = timeout != Duration::MAX;
        let is_cancelled = self.cancel.is_cancelled();
        let is_given_up = match error.kind() {
            ErrorKind::DeadlineExceeded => is_timed,
            ErrorKind::Cancelled => is_cancelled,
            _ => false,
        };
        is_given_up.then(|| self.count("calls given up")).is_some()
    }
}

/// Usually none, and otherwise about as long as a call takes.
pub fn timeout(rng: &mut Rng) -> Duration {
    if rng.u8(..4) == 0 { Duration::from_micros(spread(rng, 15) as u64) } else { Duration::MAX }
}

/// A number of up to `bits` bits, with each order of magnitude as likely as another.
pub fn spread(rng: &mut Rng, bits: u32) -> usize {
    let bits = rng.u32(..=bits);
    rng.usize(..1 << bits)
}
