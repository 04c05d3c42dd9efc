//! One link's latency and bandwidth, by one-sided reads within a time budget.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tensorlane::{TensorMut, World};
use tensorlane_base::{Rank, Result};

use crate::payload::Payload::Pattern;
use crate::roster::Path;
use crate::stats::{self, Summary};

const LATENCY_BYTES: usize = 8;
/// Reads for bandwidth start at this size, and grow while they are quick.
const FIRST_BYTES: usize = 16 << 10;
const GROWTH: usize = 4;
/// They stop growing once this many would not fit in the link's turn. The next size then fits six times.
const READS_IN_TURN: u32 = 24;
/// They also grow until one takes this many round trips, since a shorter one tells little of bandwidth.
const ROUND_TRIPS_IN_READ: f64 = 4.0;
const LEAST_READS: usize = 2;
const MOST_READS: usize = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Reading {
    pub path: Path,
    /// Why the transport is slower than one that both ends have, if it is.
    pub fallback: Option<String>,
    pub latency: Summary,
    /// The size of the reads that `read` sums up.
    pub bytes: usize,
    pub read: Summary,
}

impl Reading {
    pub fn gb_per_s(&self) -> f64 {
        // A lossy link, or one behind a token bucket, may be quick in most reads and stall in a few.
        let Summary { median_us, mean_us, .. } = self.read;
        stats::gb_per_s(
            self.bytes as f64,
            if mean_us > 2.0 * median_us { mean_us } else { median_us },
        )
    }
}

/// A rank's part in the links of one world: what it publishes, and where it reads to.
pub struct Probe {
    world: World,
    /// The one for latency, and then those for bandwidth from the smallest.
    destinations: Vec<TensorMut<u8>>,
}

impl Probe {
    pub fn new(world: World, most_bytes: usize) -> Result<Self> {
        let smaller = std::iter::successors(Some(FIRST_BYTES), |it| it.checked_mul(GROWTH));
        let smaller = smaller.take_while(|&it| it < most_bytes);
        let mut destinations = Vec::new();
        for (step, bytes) in
            [LATENCY_BYTES].into_iter().chain(smaller).chain([most_bytes]).enumerate()
        {
            let mut source = world.empty([bytes])?;
            Pattern(world.rank() as u64).write(source.as_mut_slice());
            world.publish(&name(step), source.freeze())?;
            destinations.push(world.zeros([bytes])?);
        }
        Ok(Self { world, destinations })
    }

    /// Takes about `turn`, and up to `budget` if that is too short for two timed reads. It takes longer only
    /// if the link is too slow for even one.
    pub fn measure(&mut self, owner: Rank, turn: Duration, budget: Duration) -> Result<Reading> {
        let start = Instant::now();
        let latency = self
            .time_reads(owner, 0, |_, count| count >= LEAST_READS && start.elapsed() >= turn / 5)?;
        let round_trips = Duration::from_secs_f64(ROUND_TRIPS_IN_READ * latency.min_us / 1e6);
        let mut step = 1;
        let read = loop {
            let may_grow = step + 1 < self.destinations.len();
            let mut is_quick = false;
            let read = self.time_reads(owner, step, |time, count| {
                let is_mostly_latency = time < round_trips && start.elapsed() < budget;
                is_quick = may_grow && (time < turn / READS_IN_TURN || is_mostly_latency);
                // The last tenth is for checking the data.
                is_quick
                    || start.elapsed() >= if count < LEAST_READS { budget } else { turn * 9 / 10 }
            })?;
            if !is_quick {
                break read;
            }
            step += 1;
        };
        let route = self.world.route(owner)?;
        let bytes = self.destinations[step].as_slice().len();
        Ok(Reading { path: Path::from(&route), fallback: route.fallback, latency, bytes, read })
    }

    /// Reads one of the owner's tensors until `is_enough`, which gets the time of the last read and
    /// their count, and verifies it. The first read may register memory, and so is not timed.
    fn time_reads(
        &mut self,
        owner: Rank,
        step: usize,
        mut is_enough: impl FnMut(Duration, usize) -> bool,
    ) -> Result<Summary> {
        let published = self.world.open(owner, &name(step))?;
        let into = &mut self.destinations[step];
        published.read_into(into)?;
        into.as_mut_slice().fill(0);
        let mut times = Vec::new();
        loop {
            let start = Instant::now();
            published.read_into(into)?;
            let time = start.elapsed();
            times.push(time.as_secs_f64() * 1e6);
            if is_enough(time, times.len()) || times.len() == MOST_READS {
                break;
            }
        }
        Pattern(owner as u64).check(into.as_slice())?;
        Ok(Summary::of(times))
    }
}

fn name(step: usize) -> String {
    format!("links {step}")
}
