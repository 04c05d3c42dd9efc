//! Runs one plan, size by size. Every rank goes through it, and rank 0 makes the decisions.

use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tensorlane::World;
use tensorlane_base::Result;

use super::kinds::{Bench, name};
use super::measure::{self, Case, Measure, Outcome};
use super::plan::{Limits, Plan, Team};
use super::results::{Results, Row};
use super::sizes;
use crate::exchange::Exchange;
use crate::progress;
use crate::roster::Roster;
use crate::stats::PATIENCE;

/// A size is left out if one operation would take this many budgets.
const MOST_BUDGETS: f64 = 10.0;
/// That time is estimated from a size up to this many times smaller. If none has been measured, one of
/// at least `PILOT_BYTES` is tried first.
const REACH: usize = 16;
const PILOT_BYTES: usize = 64 << 10;
/// The time of a size that is this large, or this slow, is not latency, and tells of any larger one.
const TELLING_BYTES: usize = 16 << 20;
const TELLING_SECONDS: f64 = 0.5;
const PILOT: Limits = Limits { samples: Some(1), warmup: Some(0), budget: Some(Duration::ZERO) };

/// A row that is slower than the baseline's is measured again with such pauses. It gets a new world each
/// time, since one world's memory can be better placed than another's.
const PAUSE: Duration = Duration::from_millis(500);
/// At least this often, and only this often once a regression has been confirmed.
const LEAST_RETRIES: usize = 2;

#[derive(Serialize, Deserialize)]
enum Next {
    Pilot(usize),
    Measure,
    Skip,
}

pub struct Sweep<'a> {
    pub exchange: &'a Exchange<'a>,
    pub roster: &'a Roster,
    pub plan: &'a Plan,
    pub team: &'a Team,
    pub world: &'a World,
    /// The world is not the job's own. A failure then ends only it, and every rank gets the error.
    pub is_expendable: bool,
    /// Its place among the job's sweeps, which gives it a group of its own.
    pub number: usize,
}

impl Sweep<'_> {
    pub fn run(&self, results: &mut Results, measure: Measure<'_>) -> Result<()> {
        // On rank 0, each size that has been tried, and the seconds of its smallest round.
        let mut known = Vec::new();
        for (number, &bytes) in (1..).zip(&self.plan.sizes) {
            if self.exchange.is_root() {
                let count = self.plan.sizes.len();
                progress::show(format!(
                    "{} at {} ({number} of {count})",
                    name(self.plan.bench),
                    sizes::label(bytes)
                ));
            }
            loop {
                match self.exchange.decide(|| Ok(self.next(bytes, &known, results)))? {
                    Next::Pilot(bytes) => known.extend(
                        self.row(self.world, bytes, PILOT, measure)?.map(|it| self.cost(&it)),
                    ),
                    Next::Skip => break,
                    Next::Measure => {
                        if let Some(row) = self.confirmed_row(bytes, results, measure)? {
                            known.push(self.cost(&row));
                            results.add(row)?;
                        }
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn cost(&self, row: &Row) -> (usize, f64) {
        let operations =
            if self.plan.bench == Bench::Latency { 2 } else { self.plan.window.unwrap_or(1) };
        (row.bytes, row.summary.median_us * operations as f64 / 1e6)
    }

    fn next(&self, bytes: usize, known: &[(usize, f64)], results: &mut Results) -> Next {
        let Some(budget) = self.plan.limits.budget.filter(|_| bytes > PILOT_BYTES) else {
            return Next::Measure;
        };
        let nearest = known.iter().filter(|it| it.0 <= bytes).max_by_key(|it| it.0);
        let (size, seconds) = nearest.copied().unwrap_or((0, 0.0));
        let is_near = bytes <= size * REACH;
        let is_telling =
            size >= TELLING_BYTES || (size >= PILOT_BYTES && seconds >= TELLING_SECONDS);
        let estimate = seconds * bytes as f64 / size.max(1) as f64;
        if (is_near || is_telling) && estimate > (MOST_BUDGETS * budget.as_secs_f64()).max(1.0) {
            results.skip(&Row::planned(self.plan, self.team, self.roster, bytes), estimate);
            Next::Skip
        } else if is_near || is_telling {
            Next::Measure
        } else {
            Next::Pilot((size * REACH).max(PILOT_BYTES))
        }
    }

    /// The first row that is no regression, or else the fastest.
    fn confirmed_row(
        &self,
        bytes: usize,
        results: &Results,
        measure: Measure<'_>,
    ) -> Result<Option<Row>> {
        let mut best = self.row(self.world, bytes, self.plan.limits, measure)?;
        let start = Instant::now();
        for retries in 0.. {
            let is_in_doubt = || {
                let is_patient = start.elapsed() < PATIENCE && !results.has_regressions();
                let goes_on = best.as_ref().is_some_and(|it| results.has_regressed(it))
                    && (retries < LEAST_RETRIES || is_patient);
                if goes_on && retries >= LEAST_RETRIES {
                    thread::sleep(PAUSE);
                }
                Ok(goes_on)
            };
            if !self.exchange.decide(is_in_doubt)? {
                break;
            }
            let again = self.row_in_new_world(bytes, measure)?;
            if let Some((again, best)) = again.zip(best.as_mut())
                && (again.summary.median_us < best.summary.median_us
                    || !results.has_regressed(&again))
            {
                *best = again;
            }
        }
        Ok(best)
    }

    /// The workers of graphs are busy serving, and so keep the world that they have.
    fn row_in_new_world(&self, bytes: usize, measure: Measure<'_>) -> Result<Option<Row>> {
        if self.exchange.is_alone() {
            return self.row(self.world, bytes, self.plan.limits, measure);
        }
        let world = self.world.duplicate()?;
        let row = self.row(&world, bytes, self.plan.limits, measure);
        let closed = row.is_ok().then(|| world.close());
        closed.transpose().and(row)
    }

    /// Only rank 0 gets one.
    fn row(
        &self,
        world: &World,
        bytes: usize,
        limits: Limits,
        measure: Measure<'_>,
    ) -> Result<Option<Row>> {
        let Self { plan, team, roster, .. } = *self;
        let case = Case { world, plan, team, bytes, limits, group: None };
        let mut outcome = measure::take_part(case, &format!("bench {}", self.number), measure);
        if self.is_expendable {
            // The others may be waiting for this rank.
            if let Err(error) = &outcome {
                world.abort(error);
            }
            outcome = self.exchange.agree(outcome)?;
        }
        let outcomes: Vec<Outcome> =
            self.exchange.gather(outcome?)?.into_iter().flatten().collect();
        let row =
            || Row::planned(plan, team, roster, bytes).measured(plan, team, roster, &outcomes);
        Ok(self.exchange.is_root().then(row))
    }
}
