//! The time of the best of the usual algorithms, in picoseconds, from their closed forms.
//!
//! They are those of Thakur, Rabenseifner and Gropp's "Optimization of Collective Communication Operations in
//! MPICH", with pipelined chains and binary trees at their best number of segments. On hosts of several
//! members each also runs in two levels. None compares the members' calls, or bounds its scratch memory.

use super::network::{Link, MEMORY, NETWORK};
use crate::algorithms::Pattern;

/// Some members, each with a link to itself.
#[derive(Clone, Copy)]
struct Level {
    count: usize,
    /// The time of a message with no bytes, and that of each byte.
    alpha: f64,
    beta: f64,
}

fn least<const N: usize>(times: [f64; N]) -> f64 {
    times.into_iter().fold(f64::INFINITY, f64::min)
}

/// The least that `time` comes to, for any number of segments of `bytes`.
fn pipelined(bytes: f64, time: impl Fn(f64) -> f64) -> f64 {
    let segments = (0..400).map(|step| 1.05f64.powi(step).round());
    segments.take_while(|&count| count <= bytes).map(time).fold(f64::INFINITY, f64::min)
}

impl Level {
    fn new(count: usize, link: Link) -> Self {
        Self { count, alpha: (2 * link.overhead + link.latency) as f64, beta: link.per_byte as f64 }
    }

    fn rounds(self) -> f64 {
        self.count.next_power_of_two().ilog2().into()
    }

    fn others(self) -> f64 {
        (self.count - 1) as f64
    }

    fn message(self, bytes: f64) -> f64 {
        self.alpha + bytes * self.beta
    }

    /// Recursive halving or doubling, Bruck's all-gather, and a binomial gather or scatter.
    fn halving(self, bytes: f64) -> f64 {
        self.rounds() * self.alpha + bytes * self.beta * self.others() / self.count as f64
    }

    fn ring(self, bytes: f64) -> f64 {
        self.others() * self.message(bytes / self.count as f64)
    }

    fn binomial(self, bytes: f64) -> f64 {
        self.rounds() * self.message(bytes)
    }

    fn chain(self, bytes: f64) -> f64 {
        pipelined(bytes, |count| (self.others() - 1.0 + count) * self.message(bytes / count))
    }

    fn all_reduce(self, bytes: f64) -> f64 {
        let extra = if self.count.is_power_of_two() { 0.0 } else { 2.0 };
        let doubling = (f64::from(self.count.ilog2()) + extra) * self.message(bytes);
        least([doubling, 2.0 * self.halving(bytes), 2.0 * self.ring(bytes)])
    }

    /// A reduce is the same in reverse.
    fn broadcast(self, bytes: f64) -> f64 {
        let binary = pipelined(bytes, |count| {
            (self.rounds() - 1.0 + count) * self.message(2.0 * bytes / count)
        });
        least([self.binomial(bytes), 2.0 * self.halving(bytes), self.chain(bytes), binary])
    }
}

/// `bytes` are those of the tensor that has a block for each member, or else of each member's.
pub fn best(pattern: Pattern, hosts: usize, each: usize, bytes: f64) -> f64 {
    let local = Level::new(each, MEMORY);
    let remote = Level::new(hosts, NETWORK);
    // In the order of the members, each step goes at the pace of the slowest link.
    let flat = Level::new(hosts * each, if hosts > 1 { NETWORK } else { MEMORY });
    let sharing = if hosts > 1 { each as f64 } else { 1.0 };
    match pattern {
        Pattern::AllReduce => {
            let around = 2.0 * least([local.binomial(bytes), local.halving(bytes)]);
            let alone = if hosts == 1 { flat.all_reduce(bytes) } else { 2.0 * flat.ring(bytes) };
            least([around + remote.all_reduce(bytes), alone])
        }
        Pattern::Broadcast | Pattern::Reduce => {
            least([local.broadcast(bytes) + remote.broadcast(bytes), flat.chain(bytes)])
        }
        Pattern::AllGather | Pattern::ReduceScatter => {
            least([local.halving(bytes) + remote.halving(bytes), flat.ring(bytes)])
        }
        Pattern::Gather | Pattern::Scatter => {
            local.halving(bytes / hosts as f64) + remote.halving(bytes)
        }
        Pattern::AllToAll => {
            let block = bytes / flat.count as f64;
            let bruck = flat.rounds() * flat.message(sharing * bytes / 2.0);
            let away = remote.others() * each as f64 * remote.message(sharing * block);
            least([bruck, away + local.others() * local.message(block)])
        }
        Pattern::Scan | Pattern::ExclusiveScan => {
            let doubling = match hosts {
                1 => local.binomial(bytes),
                _ => local.rounds() * remote.message(bytes) + remote.binomial(sharing * bytes),
            };
            least([doubling, flat.chain(bytes)])
        }
    }
}
