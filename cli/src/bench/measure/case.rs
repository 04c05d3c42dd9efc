//! One size of one benchmark, and the loop that times it.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tensorlane::{Group, Reduce, World};
use tensorlane_base::Result;

use crate::bench::plan::{Limits, Plan, Team};
use crate::job::Device;
use crate::progress;
use crate::stats::{BATCHES, Summary};

/// No batch is more than this many times as long as the one before. A link may be quick only at
/// first, as one behind a token bucket is.
const GROWTH: usize = 4;

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub world: &'a World,
    pub plan: &'a Plan,
    pub team: &'a Team,
    pub bytes: usize,
    pub limits: Limits,
    /// The ranks that must take the same number of samples, unless this one is alone.
    pub group: Option<&'a Group>,
}

/// What one rank has measured.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timing {
    pub summary: Summary,
    /// How many operations each sample is the mean of.
    pub mean_of: usize,
    /// With `--overlap`: the median of the operation alone, and the time of the computing alone.
    pub apart_us: Option<[f64; 2]>,
}

/// Measures a case. A rank that only serves another has no timing.
pub type Measure<'a> = &'a dyn Fn(Case<'_>) -> Result<Option<Timing>>;

/// How a benchmark's rounds go.
#[derive(Clone, Copy)]
pub struct Pace {
    /// The operations in a round.
    pub operations: usize,
    /// A link that is too slow for the budget gets fewer.
    pub is_flexible: bool,
    /// The transfers in an operation, by which the default number of samples is divided.
    pub transfers: usize,
    /// A sample is the time of an operation over this.
    pub divisor: usize,
}

impl Pace {
    pub fn of(operations: usize) -> Self {
        Self { operations, is_flexible: true, transfers: 1, divisor: 1 }
    }

    pub fn exactly(operations: usize) -> Self {
        Self { is_flexible: false, ..Self::of(operations) }
    }
}

impl Case<'_> {
    /// How many round trips, reads or collectives make one sample: by default a multiple of `cycle`.
    /// Small ones are taken together, because reading the clock would be a large part of their time.
    pub fn together(&self, cycle: usize) -> Pace {
        let is_quick =
            self.bytes <= 4 << 10 && self.plan.device == Device::Cpu && !self.plan.overlap;
        let usual = if is_quick { 16usize } else { 1 };
        self.plan.mean_of.map_or(Pace::of(usual.next_multiple_of(cycle)), Pace::exactly)
    }

    /// Calls `round` with a number that counts up and with how many operations to do, first to warm up
    /// and then to time. The samples of a batch add up to all of its time.
    #[inline]
    pub fn time(
        &self,
        pace: Pace,
        mut round: impl FnMut(u64, usize) -> Result<()>,
    ) -> Result<Timing> {
        self.time_parts(pace, |number, operations| round(number, operations).map(|()| None))
    }

    /// As [`time`](Self::time), for rounds that may say how much of their time counts.
    pub fn time_parts(
        &self,
        pace: Pace,
        mut round: impl FnMut(u64, usize) -> Result<Option<Duration>>,
    ) -> Result<Timing> {
        let mut number = 0;
        let mut batch = |operations: usize, times: &mut [f64]| {
            let divisor = (operations * pace.divisor) as f64;
            let mut last = Instant::now();
            for time in times {
                number += 1;
                let part = round(number, operations)?;
                let now = Instant::now();
                *time = part.unwrap_or(now - last).as_secs_f64() * 1e6 / divisor;
                last = now;
            }
            Ok(())
        };
        let cost = self.bytes.max(8 << 10).saturating_mul(pace.operations * pace.transfers);
        let samples = self.limits.samples.unwrap_or(((1 << 30) / cost).max(10));
        let warmup = self.limits.warmup.unwrap_or(samples / 10 + 3);
        let mut run =
            Run { case: self, batch: &mut batch, times: Vec::new(), spent: 0.0, round: 0.0 };
        let operations = match self.limits.budget {
            Some(budget) => run.within(budget.as_secs_f64(), pace, warmup, samples)?,
            None => run.exactly(pace.operations, warmup, samples)?,
        };
        Ok(Timing { summary: Summary::of(run.times), mean_of: operations, apart_us: None })
    }

    /// The highest of the ranks' values, so that all decide alike.
    pub fn highest(&self, value: f64) -> Result<f64> {
        let mut values = [value];
        self.group.map_or(Ok(()), |it| it.all_reduce_slice(&mut values, Reduce::Max))?;
        Ok(values[0])
    }
}

/// Does a round of that many operations for each of the times.
type Batch<'a> = dyn FnMut(usize, &mut [f64]) -> Result<()> + 'a;

struct Run<'a> {
    case: &'a Case<'a>,
    batch: &'a mut Batch<'a>,
    times: Vec<f64>,
    /// In seconds, and the same on every rank: the time so far, and that of one of the latest rounds.
    spent: f64,
    round: f64,
}

impl Run<'_> {
    fn add(&mut self, operations: usize, rounds: usize) -> Result<Duration> {
        let taken = self.times.len();
        // Ones, so that the pages are touched before the clock starts.
        self.times.resize(taken + rounds, 1.0);
        let start = Instant::now();
        (self.batch)(operations, &mut self.times[taken..]).map(|()| start.elapsed())
    }

    fn add_and_agree(&mut self, operations: usize, rounds: usize) -> Result<()> {
        let own = self.add(operations, rounds)?;
        let seconds = self.case.highest(own.as_secs_f64())?;
        self.spent += seconds;
        self.round = seconds / rounds as f64;
        Ok(())
    }

    fn exactly(&mut self, operations: usize, warmup: usize, samples: usize) -> Result<usize> {
        self.add(operations, warmup)?;
        self.times.clear();
        while self.times.len() < samples {
            progress::advance(self.times.len() as f64 / samples as f64);
            self.add(operations, samples.div_ceil(BATCHES).min(samples - self.times.len()))?;
        }
        Ok(operations)
    }

    /// Takes at least one sample, and gives the operations in each.
    fn within(&mut self, budget: f64, pace: Pace, warmup: usize, samples: usize) -> Result<usize> {
        let share = budget / BATCHES as f64;
        let mut operations = if pace.is_flexible { 1 } else { pace.operations };
        // The first round may register memory or compile a kernel, and so predicts nothing.
        self.add_and_agree(operations, 1)?;
        self.times.clear();
        self.spent = 0.0;
        self.add_and_agree(operations, 1)?;
        while operations < pace.operations && self.round * GROWTH as f64 <= share {
            operations = (operations * GROWTH).min(pace.operations);
            self.times.clear();
            self.add_and_agree(operations, 1)?;
        }
        let mut rounds = 1;
        // A round that slow was warm enough, and is too costly to throw away.
        if self.round < share {
            let warm = self.spent + share;
            while self.times.len() < warmup && self.spent + self.round < warm {
                rounds = self.fitting(warm - self.spent, rounds).min(warmup - self.times.len());
                self.add_and_agree(operations, rounds)?;
            }
            rounds = self.times.len();
            self.times.clear();
        }
        while self.times.len() < samples
            && (self.times.is_empty() || self.spent + self.round <= budget)
        {
            progress::advance((self.spent / budget).max(self.times.len() as f64 / samples as f64));
            let wanted = samples.div_ceil(BATCHES).min(samples - self.times.len());
            rounds = self.fitting(share.min(budget - self.spent), rounds).min(wanted);
            self.add_and_agree(operations, rounds)?;
        }
        Ok(operations)
    }

    /// How many rounds to do in `seconds`, after a batch of `previous`.
    fn fitting(&self, seconds: f64, previous: usize) -> usize {
        ((seconds / self.round) as usize).clamp(1, previous * GROWTH)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::kinds::Bench;

    /// Gives the timing, and how many operations were done in all.
    fn run(samples: Option<usize>, budget: Option<Duration>, each: Duration) -> (Timing, usize) {
        let limits = Limits { samples, warmup: None, budget };
        let world = World::join().unwrap();
        let plan = Plan::new(Bench::Bandwidth, Vec::new(), limits);
        let team = Team { members: Vec::new(), flows: Vec::new() };
        let case = Case { world: &world, plan: &plan, team: &team, bytes: 8, limits, group: None };
        let mut done = 0;
        let timing = case.time(Pace::of(64), |_, operations| {
            done += operations;
            std::thread::sleep(each * operations as u32);
            Ok(())
        });
        (timing.unwrap(), done)
    }

    #[test]
    fn a_count_is_kept_to_and_a_budget_cuts_both_samples_and_rounds() {
        let ms = Duration::from_millis;
        for budget in [None, Some(ms(3_600_000))] {
            let (timing, _) = run(Some(23), budget, Duration::ZERO);
            assert_eq!((timing.summary.samples, timing.mean_of), (23, 64));
        }
        let (timing, done) = run(None, Some(ms(100)), ms(5));
        assert!(timing.mean_of == 1 && done <= 21 && timing.summary.min_us >= 5000.0);
        let (timing, done) = run(None, Some(ms(1)), ms(5));
        assert_eq!((timing.summary.samples, done), (1, 2));
    }
}
