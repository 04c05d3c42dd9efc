//! What a benchmark reports of its samples.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A run's samples are taken in this many batches, or fewer if they are few or slow.
pub const BATCHES: usize = 10;
/// For how long something that is slower than in a baseline is measured again. A virtual machine can be
/// a third slower for several seconds.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Files of the first release have only the count, the median and the 99th percentile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    #[serde(default)]
    pub samples: usize,
    #[serde(default)]
    pub min_us: f64,
    pub median_us: f64,
    #[serde(default)]
    pub mean_us: f64,
    #[serde(default)]
    pub p99_us: f64,
    #[serde(default)]
    pub p999_us: f64,
    #[serde(default)]
    pub max_us: f64,
    /// The range of the batches' medians, as a share of the median. Of five batches or more, the
    /// fastest and the slowest are left out. `None` if there was only one.
    #[serde(default)]
    pub spread: Option<f64>,
}

impl Summary {
    /// Summarises times in microseconds, which are in the order in which they were taken.
    pub fn of(mut times: Vec<f64>) -> Self {
        let count = times.len();
        if count == 0 {
            return Self::default();
        }
        let batches = count.min(BATCHES);
        let batch_median = |batch: usize| {
            median(&mut times[batch * count / batches..(batch + 1) * count / batches])
        };
        let mut medians = Vec::from_iter((0..batches).map(batch_median));
        medians.sort_by(f64::total_cmp);
        let trimmed = usize::from(batches >= 5);
        let range = medians[batches - 1 - trimmed] - medians[trimmed];

        times.sort_by(f64::total_cmp);
        let per_mille = |share: usize| times[count * share / 1000];
        Self {
            samples: count,
            min_us: times[0],
            median_us: per_mille(500),
            mean_us: times.iter().sum::<f64>() / count as f64,
            p99_us: per_mille(990),
            p999_us: per_mille(999),
            max_us: times[count - 1],
            spread: (batches > 1).then(|| range / per_mille(500).max(f64::MIN_POSITIVE)),
        }
    }
}

/// The upper median of some values, which it reorders.
pub fn median(values: &mut [f64]) -> f64 {
    *values.select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}

/// The decimal gigabytes in a second of moving `bytes` in `micros`.
pub fn gb_per_s(bytes: f64, micros: f64) -> f64 {
    bytes / micros.max(1e-6) / 1e3
}

/// Three decimals for a small number, and fewer for a large one.
pub fn show(value: f64) -> String {
    let decimals = match value {
        ..=0.0 => 3,
        ..0.01 => 5,
        ..100.0 => 3,
        ..10_000.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples_in_whatever_order_they_came() {
        let summary = Summary::of((0..2000).map(|it| f64::from(it * 7 % 2000)).collect());
        let Summary { min_us, median_us, mean_us, p99_us, p999_us, max_us, .. } = summary;
        assert_eq!(
            [min_us, median_us, mean_us, p99_us, p999_us, max_us],
            [0.0, 1000.0, 999.5, 1980.0, 1998.0, 1999.0]
        );
    }

    #[test]
    fn the_spread_sees_drift_and_not_a_single_slow_batch() {
        let run = |batches: [f64; 10]| Summary::of(batches.map(|it| [it; 9]).concat()).spread;
        assert_eq!(run([4.0, 4.0, 4.0, 90.0, 4.0, 4.0, 4.0, 4.0, 4.0, 4.0]), Some(0.0));
        assert_eq!(run([2.0, 2.0, 2.0, 4.0, 4.0, 4.0, 4.0, 4.0, 4.0, 4.0]), Some(0.5));
        assert_eq!(Summary::of(vec![3.0]).spread, None);
    }
}
