//! How much of an operation goes on while its caller computes.

use std::hint::black_box;
use std::time::Instant;

use tensorlane::Result;

use super::case::{Case, Timing};
use crate::bench::plan::Limits;

/// Enough steps to take about a millisecond.
const TRIAL_STEPS: u64 = 1 << 19;

/// A fixed amount of arithmetic, which makes no call. It is not a fixed time, so whatever takes the
/// core from it counts as not overlapped.
#[derive(Clone, Copy)]
pub struct Work {
    steps: u64,
}

impl Work {
    pub const NONE: Self = Self { steps: 0 };

    #[inline(never)]
    pub fn run(self) {
        let step = |state: u64, _| (state ^ state >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        black_box((0..self.steps).fold(black_box(1), step));
    }

    fn micros_for_step() -> f64 {
        let trial = |_| {
            let start = Instant::now();
            Self { steps: TRIAL_STEPS }.run();
            start.elapsed().as_secs_f64() * 1e6 / TRIAL_STEPS as f64
        };
        crate::stats::median(&mut [0; 5].map(trial))
    }
}

/// Times an operation that is started and awaited, first with nothing between and then with work that
/// takes as long as it did.
pub fn run(case: Case<'_>, time: impl Fn(Case<'_>, Work) -> Result<Timing>) -> Result<Timing> {
    let limits = Limits { budget: case.limits.budget.map(|it| it / 2), ..case.limits };
    let case = Case { limits, ..case };
    let alone_us = time(case, Work::NONE)?.summary.median_us;
    let step_us = Work::micros_for_step();
    let work = Work { steps: (case.highest(alone_us)? / step_us) as u64 };
    let together = time(case, work)?;
    Ok(Timing { apart_us: Some([alone_us, work.steps as f64 * step_us]), ..together })
}
