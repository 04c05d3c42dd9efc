//! Two providers on a simulated fabric, in virtual time, with tasks and signals that come late.

mod device;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use fastrand::Rng;
use tensorlane_transport::{Event, MAX_MESSAGE, Proofs, Provider, Task};

pub use self::device::{Destination, Network};
use super::Reliable;

const PROOFS: Proofs = Proofs { ours: [0; 32], theirs: [0; 32] };

pub struct Pair {
    pub rng: Rng,
    pub ends: [Reliable; 2],
    /// By the rank that they are for.
    pub signals: [VecDeque<Vec<u8>>; 2],
    tasks: Vec<Task>,
    /// By rank, the events that are the caller's, each with any message and its payload.
    pub events: [VecDeque<(Event, Vec<u8>)>; 2],
}

impl Pair {
    /// Ranks 0 and 1, which have swapped addresses. Each has a port for each of its `nearness`.
    pub fn new(network: &Network, seed: u64, nearness: [&[bool]; 2], queue_pairs: usize) -> Self {
        let mut ends = [0, 1].map(|rank| network.provider(rank, nearness[rank], queue_pairs));
        let addresses = [0, 1].map(|rank| ends[rank].open(1 - rank, PROOFS).expect("it opens"));
        for rank in 0..2 {
            ends[rank].connect(1 - rank, &addresses[1 - rank]).expect("their ports pair");
        }
        let rng = Rng::with_seed(seed);
        Self {
            rng,
            ends,
            signals: Default::default(),
            tasks: Vec::new(),
            events: Default::default(),
        }
    }

    /// Such a pair on one rail, once it has connected.
    #[cfg(feature = "fuzz")]
    pub fn connected(network: &Network) -> Self {
        let mut pair = Self::new(network, 0, [&[true]; 2], 1);
        pair.run_until_quiet();
        for events in &mut pair.events {
            assert!(matches!(events.pop_front(), Some((Event::Connected { .. }, _))));
        }
        pair
    }

    /// Gives one rank a turn, and says whether anything happened or is due.
    pub fn step(&mut self, rank: usize) -> bool {
        let end = &mut self.ends[rank];
        let is_due = !self.tasks.is_empty() || !self.signals[rank].is_empty();
        if self.rng.u8(..8) == 0
            && let Some(index) = self.rng.choice(0..self.tasks.len())
        {
            self.tasks.swap_remove(index)();
        }
        end.collect_outcomes();
        if self.rng.u8(..8) == 0
            && let Some(signal) = self.signals[rank].pop_front()
        {
            end.handle_signal(1 - rank, &signal);
        }
        let mut message = [0; MAX_MESSAGE];
        match end.poll(&mut message) {
            None => return is_due,
            Some(Event::Busy) => {}
            Some(Event::Task(task)) => self.tasks.push(task),
            Some(Event::Signal { bytes, .. }) => self.signals[1 - rank].push_back(bytes),
            Some(event @ Event::Message { len, .. }) => self.events[rank]
                .push_back((event, [&message[..len], end.eager_payload()].concat())),
            Some(event) => self.events[rank].push_back((event, Vec::new())),
        }
        true
    }

    pub fn run_until_quiet(&mut self) {
        while (0..4).filter(|turn| self.step(turn % 2)).count() > 0 {}
    }
}
