//! The hosts, their links and the clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// In picoseconds.
pub type Time = u64;

/// What it costs to use one kind of link.
#[derive(Clone, Copy)]
pub struct Link {
    /// For each of the sender and the receiver.
    pub overhead: Time,
    pub latency: Time,
    pub per_byte: Time,
}

/// 1.9 µs from end to end, and 100 Gbit/s.
pub const NETWORK: Link = Link { overhead: 100_000, latency: 1_700_000, per_byte: 80 };
/// 0.3 µs, and 20 GB/s for each reader.
pub const MEMORY: Link = Link { overhead: 50_000, latency: 200_000, per_byte: 50 };

/// How far something has got on its way to a member.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// It waits for the link of its sender's host.
    Leaving,
    /// It waits for that of its receiver's.
    Entering,
    Arrived,
}

struct Flight<T> {
    hosts: [usize; 2],
    duration: Time,
    what: T,
}

/// Carries `T`s. Those between two hosts arrive in order.
pub struct Network<T> {
    /// By host, when its link is next free to send, and to receive.
    free: Vec<[Time; 2]>,
    /// With a count that breaks ties, and an index in `flights`.
    events: BinaryHeap<Reverse<(Time, u64, u32, Stage)>>,
    count: u64,
    flights: Vec<Option<Flight<T>>>,
    vacant: Vec<u32>,
}

impl<T> Network<T> {
    pub fn new(hosts: usize) -> Self {
        let free = vec![[0; 2]; hosts];
        Self { free, events: BinaryHeap::new(), count: 0, flights: Vec::new(), vacant: Vec::new() }
    }

    /// Sends `bytes` from one host to another, or to itself.
    pub fn send(&mut self, now: Time, hosts: [usize; 2], bytes: usize, what: T) {
        let flight = Flight { hosts, duration: bytes as Time * NETWORK.per_byte, what };
        match hosts[0] == hosts[1] {
            true => self.add(now + MEMORY.latency, Stage::Arrived, flight),
            false => self.add(now, Stage::Leaving, flight),
        }
    }

    /// Has something arrive at a time, by no link.
    pub fn deliver_at(&mut self, time: Time, what: T) {
        self.add(time, Stage::Arrived, Flight { hosts: [0; 2], duration: 0, what });
    }

    fn add(&mut self, time: Time, stage: Stage, flight: Flight<T>) {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.flights.push(None);
            self.flights.len() as u32 - 1
        });
        self.flights[index as usize] = Some(flight);
        self.schedule(time, index, stage);
    }

    fn schedule(&mut self, time: Time, index: u32, stage: Stage) {
        self.count += 1;
        self.events.push(Reverse((time, self.count, index, stage)));
    }

    /// The next thing to arrive, and when.
    pub fn next(&mut self) -> Option<(Time, T)> {
        loop {
            let Reverse((time, _, index, stage)) = self.events.pop()?;
            let slot = &mut self.flights[index as usize];
            if stage == Stage::Arrived {
                self.vacant.push(index);
                return slot.take().map(|flight| (time, flight.what));
            }
            let Flight { hosts, duration, .. } = *slot.as_ref()?;
            let end = usize::from(stage == Stage::Entering);
            let free = &mut self.free[hosts[end]][end];
            let start = time.max(*free);
            *free = start + duration;
            match stage {
                Stage::Leaving => self.schedule(start + NETWORK.latency, index, Stage::Entering),
                _ => self.schedule(start + duration, index, Stage::Arrived),
            }
        }
    }
}
