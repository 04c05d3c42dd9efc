//! Whether a link is slow: beside the others of its kind, and beside its ports' rated speed.

use super::probe::Reading;
use super::row::show_speed;
use crate::stats;

/// A link is slow under this share of its kind's typical bandwidth.
const SHARE_OF_TYPICAL: f64 = 0.75;
/// If most links are slow, so is the typical one. Then this share of the best tells.
const SHARE_OF_BEST: f64 = 0.25;
/// Within one machine, links are as fast as its processors if they have over this many GB/s, or if a
/// tenth are `SCATTERED` times faster than the typical one. That changes twofold with where the scheduler
/// or a hypervisor puts their threads, and far more if both ends have the same CPU.
const BOUND_BY_PROCESSORS: f64 = 0.125;
const SCATTERED: f64 = 1.5;
const LENIENCE: f64 = 0.5;
const LENIENCE_ON_ONE_CPU: f64 = 0.1;
/// Links are not, if half of them and at least this many are within `ALIKE` of the typical one.
const MANY: usize = 6;
const ALIKE: f64 = 0.02;
const SHARE_OF_RATED: f64 = 0.5;
/// In GB/s: the most that is expected of one stream that processors carry, on a real port.
const SOFTWARE_CEILING: f64 = 0.5;
/// In GB/s: what is expected where the rated speed is unknown or only nominal. It is a hundredth of a
/// veth's.
const LOWEST_FLOOR: f64 = 0.0125;
/// A latency is slow above this many times the typical one, plus a margin for more switches or for a
/// thread that has to be woken.
const LATENCY_FACTOR: f64 = 3.0;
const HARDWARE_MARGIN_US: f64 = 5.0;
const SOFTWARE_MARGIN_US: f64 = 200.0;
/// On one machine, the two ends may be on one CPU, and each then waits for the other's time slice.
const ONE_MACHINE_MARGIN_US: f64 = 4000.0;

/// What the ports at a link's ends promise.
#[derive(Clone, Copy, Default)]
pub struct Rating {
    pub gb_per_s: Option<f64>,
    /// Both are real ports, so the speed is that of a wire.
    pub is_physical: bool,
    /// NICs move the bytes, and no processor does.
    pub is_offloaded: bool,
    /// The two ends are containers on one machine, or ranks of one host.
    pub is_one_machine: bool,
    /// They are also bound to the same single CPU.
    pub is_one_cpu: bool,
}

impl Rating {
    /// The least bandwidth that is not slow.
    pub fn floor(&self) -> f64 {
        match self.gb_per_s.filter(|_| self.is_physical) {
            Some(rated) if self.is_offloaded => SHARE_OF_RATED * rated,
            Some(rated) => SHARE_OF_RATED * rated.min(SOFTWARE_CEILING),
            None => LOWEST_FLOOR,
        }
    }
}

/// What the links of one kind gave in the first pass.
#[derive(Clone, Copy, Default)]
pub struct Standard {
    pub gb_per_s: f64,
    best_gb_per_s: f64,
    /// Whether they would be bound by processors, if their ends shared those.
    is_unsteady: bool,
    latency_us: f64,
}

impl Standard {
    /// `readings` must not be empty. One host has at most `of_one_host` of them.
    pub fn of(readings: &[&Reading], of_one_host: usize) -> Self {
        let mut speeds = Vec::from_iter(readings.iter().map(|it| it.gb_per_s()));
        let mut latencies = Vec::from_iter(readings.iter().map(|it| it.latency.min_us));
        speeds.sort_by(f64::total_cmp);
        latencies.sort_by(|a, b| b.total_cmp(a));
        // The median of what is left without the slowest, which one bad host could account for.
        let last = readings.len() - 1;
        let typical = ((readings.len() + of_one_host) / 2).min(last);
        let gb_per_s = speeds[typical];
        let alike = speeds.iter().filter(|&it| (it / gb_per_s - 1.0).abs() <= ALIKE).count();
        let is_scattered = speeds[last * 9 / 10] > SCATTERED * gb_per_s;
        Self {
            gb_per_s,
            // A single lucky reading does not count.
            best_gb_per_s: speeds[last.saturating_sub(1)],
            is_unsteady: (gb_per_s > BOUND_BY_PROCESSORS || is_scattered)
                && alike < MANY.max(speeds.len() / 2),
            latency_us: latencies[typical],
        }
    }
}

/// All that one reading is held to.
pub struct Expectation {
    pub standard: Standard,
    pub rating: Rating,
    pub floor: f64,
    /// The share of its first speed that a sound link gave at about the same time, up to 1.
    pub weather: f64,
}

impl Expectation {
    /// The least bandwidth that is not slow.
    pub fn least(&self) -> f64 {
        self.floor.max(self.least_beside_others())
    }

    fn least_beside_others(&self) -> f64 {
        let Standard { gb_per_s, best_gb_per_s, is_unsteady, .. } = self.standard;
        let lenience = match self.rating {
            Rating { is_one_cpu: true, is_offloaded: false, .. } if is_unsteady => {
                LENIENCE_ON_ONE_CPU
            }
            Rating { is_one_machine: true, is_offloaded: false, .. } if is_unsteady => LENIENCE,
            _ => 1.0,
        };
        lenience * self.weather * (SHARE_OF_TYPICAL * gb_per_s).max(SHARE_OF_BEST * best_gb_per_s)
    }

    /// Why the link is slow, if it is.
    pub fn judge(&self, reading: &Reading) -> Option<String> {
        let Standard { gb_per_s: typical, best_gb_per_s: best, latency_us, .. } = self.standard;
        let speed = reading.gb_per_s();
        let shown = show_speed(speed);
        let margin = match self.rating {
            Rating { is_offloaded: true, .. } => HARDWARE_MARGIN_US,
            Rating { is_one_machine: true, .. } => ONE_MACHINE_MARGIN_US,
            _ => SOFTWARE_MARGIN_US,
        };
        if let Some(fallback) = &reading.fallback {
            Some(format!("it goes {fallback}"))
        } else if speed < self.least_beside_others() {
            let others = if speed < SHARE_OF_TYPICAL * typical { typical } else { best };
            Some(format!("{shown}, where others of its kind have {}", show_speed(others)))
        } else if speed < self.floor {
            let rated = self.rating.gb_per_s.map(|it| format!(" on ports of {}", show_speed(it)));
            let floor = show_speed(self.floor);
            Some(format!(
                "{shown}{}, where at least {floor} is expected",
                rated.unwrap_or_default()
            ))
        } else if reading.latency.min_us > LATENCY_FACTOR * latency_us + margin {
            let [ours, theirs] = [reading.latency.min_us, latency_us].map(stats::show);
            Some(format!("a round trip takes {ours} µs, where others of its kind take {theirs}"))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::roster::Path;
    use crate::stats::Summary;

    fn reading(gb_per_s: f64, latency_us: f64) -> Reading {
        Reading {
            path: Path::default(),
            fallback: None,
            latency: Summary::of(vec![latency_us]),
            bytes: 1000,
            read: Summary::of(vec![1.0 / gb_per_s]),
        }
    }

    /// The places of the slow ones, among all the links of `hosts` hosts with ports of 12.5 GB/s.
    fn slow(hosts: usize, links: &[(f64, f64)]) -> Vec<usize> {
        let readings = Vec::from_iter(links.iter().map(|it| reading(it.0, it.1)));
        let standard = Standard::of(&Vec::from_iter(&readings), 2 * (hosts - 1));
        let rating = Rating {
            gb_per_s: Some(12.5),
            is_physical: true,
            is_offloaded: true,
            ..Rating::default()
        };
        let expected = Expectation { standard, rating, floor: rating.floor(), weather: 1.0 };
        (0..links.len()).filter(|&it| expected.judge(&readings[it]).is_some()).collect()
    }

    #[test]
    fn a_third_less_is_slow_even_if_it_is_most_links_of_a_small_job() {
        let [good, bad] = [(12.0, 2.0), (8.0, 2.0)];
        assert_eq!(slow(2, &[good, bad]), [1]);
        assert_eq!(slow(3, &[bad, bad, good, bad, bad, good]), [0, 1, 3, 4]);
        assert!(slow(3, &[good, (11.0, 2.0), (10.0, 4.5), good, good, good]).is_empty());
    }

    #[test]
    fn links_that_are_all_alike_are_held_to_their_ports() {
        assert_eq!(slow(2, &[(6.0, 2.0); 2]), [0, 1]);
        assert!(slow(2, &[(6.5, 2.0); 2]).is_empty());
        let tcp = |gb_per_s| Rating { gb_per_s, is_physical: true, ..Rating::default() }.floor();
        assert_eq!([Some(0.125), Some(50.0), None].map(tcp), [0.0625, 0.25, 0.0125]);
    }

    #[test]
    fn links_within_one_machine_may_differ_more_unless_most_are_alike() {
        let is_slow = |others: [f64; 8], is_one_cpu, speed| {
            let readings = others.map(|it| reading(it, 20.0));
            let standard = Standard::of(&readings.each_ref(), 0);
            let rating = Rating { is_one_machine: true, is_one_cpu, ..Rating::default() };
            let expected = Expectation { standard, rating, floor: 0.0, weather: 1.0 };
            expected.judge(&reading(speed, 20.0)).is_some()
        };
        let varied = [1.6, 1.7, 1.8, 1.9, 2.0, 2.1, 2.2, 2.3];
        assert!(is_slow([2.0; 8], false, 1.0) && !is_slow(varied, false, 1.0));
        assert!(is_slow(varied, false, 0.3) && !is_slow(varied, true, 0.3));
        assert!(is_slow(varied, true, 0.1));
    }

    #[test]
    fn a_long_round_trip_is_slow_whatever_the_bandwidth() {
        assert_eq!(slow(2, &[(12.0, 12.0), (12.0, 2.0)]), [0]);
    }
}
