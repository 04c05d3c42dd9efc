//! Compares rows with those of an earlier run.

use std::collections::{HashMap, HashSet};

use tensorlane_base::Rank;

use super::record::{Comparison, Figures, Run};
use super::row::Row;
use crate::links::LinkRow;
use crate::stats::Summary;

/// Of many short readings a few are lucky, so a link is held to at most this many times the bandwidth that
/// its kind had in the baseline.
const LUCKIEST: f64 = 1.25;
/// Otherwise a link that has begun to lose packets would excuse itself by its scatter.
const MOST_FOR_SPREAD: f64 = 0.25;
/// A slow link's batches are single reads, whose range is far more than their median can be off by.
const MOST_FOR_LINK_SPREAD: f64 = 0.1;

pub struct Baseline {
    pub run: Run,
    /// The share by which a time may grow, besides the spreads.
    tolerance: f64,
    /// The places of the run's records.
    timings: HashMap<(String, usize), Vec<usize>>,
    /// Each benchmark with the pairs that ran it, at whatever size.
    teams: HashSet<(String, Vec<[Rank; 2]>)>,
    links_by_host: HashMap<(Option<usize>, String, String), Vec<usize>>,
    links_by_rank: HashMap<(Option<usize>, Rank, Rank), usize>,
}

/// Rows measure the same if these are equal. The transport is left out, since falling to a slower one
/// is a regression.
fn key(row: &Row) -> (String, usize) {
    (format!("{}{}", row.program.as_ref().unwrap_or(&row.bench), row.variant()), row.bytes)
}

fn hosts(link: &LinkRow) -> (Option<usize>, String, String) {
    (link.rail, link.owner_host.clone(), link.reader_host.clone())
}

impl Baseline {
    pub fn new(run: Run, tolerance: f64) -> Self {
        let mut timings = HashMap::<_, Vec<_>>::new();
        let mut links_by_host = HashMap::<_, Vec<_>>::new();
        let mut links_by_rank = HashMap::new();
        for (place, record) in run.records.iter().enumerate() {
            match &record.figures {
                Figures::Timing(row) => timings.entry(key(row)).or_default().push(place),
                Figures::Failure(_) => {}
                Figures::Link(link) => {
                    links_by_host.entry(hosts(link)).or_default().push(place);
                    links_by_rank.insert((link.rail, link.owner, link.reader), place);
                }
            }
        }
        let rows = run.records.iter().filter_map(|it| it.timing());
        let teams = rows.map(|row| (key(row).0, row.pairs.clone())).collect();
        Self { run, tolerance, timings, teams, links_by_host, links_by_rank }
    }

    /// Of several rows that measured the same, the one that was made most like this, and of several runs
    /// the slowest. Another pair's counts only if the baseline has none of this pair's.
    pub fn counterpart(&self, row: &Row) -> Option<&Row> {
        let (name, bytes) = key(row);
        let has_team = self.teams.contains(&(name.clone(), row.pairs.clone()));
        let likeness = |it: &Row| (it.transport == row.transport, it.devices == row.devices);
        let all = self
            .timings
            .get(&(name, bytes))?
            .iter()
            .filter_map(|&it| self.run.records[it].timing());
        all.filter(|it| !has_team || it.pairs == row.pairs).max_by(|a, b| {
            likeness(a).cmp(&likeness(b)).then(a.summary.median_us.total_cmp(&b.summary.median_us))
        })
    }

    pub fn compare_timing(&self, row: &Row) -> Option<Comparison> {
        let earlier = self.counterpart(row)?.summary;
        let ratio = row.summary.median_us / earlier.median_us;
        Some(self.compare(ratio, [earlier, row.summary], MOST_FOR_SPREAD))
    }

    /// By bandwidth, with the link between the same hosts or, if the job has others now, the same ranks.
    pub fn compare_link(&self, link: &LinkRow) -> Option<Comparison> {
        let by_rank = self.links_by_rank.get(&(link.rail, link.owner, link.reader));
        let place = match self.links_by_host.get(&hosts(link)).map(Vec::as_slice) {
            Some([place]) => place,
            _ => by_rank?,
        };
        let earlier = self.run.records[*place].link()?;
        let both_worked = link.error.is_none() && earlier.error.is_none();
        let expected = earlier.gb_per_s.min(LUCKIEST * earlier.typical_gb_per_s);
        let ratio = expected / link.gb_per_s;
        both_worked.then(|| self.compare(ratio, [earlier.read, link.read], MOST_FOR_LINK_SPREAD))
    }

    /// Each median may be off by half of its run's spread.
    fn compare(&self, baseline_ratio: f64, runs: [Summary; 2], most_for_spread: f64) -> Comparison {
        let spreads: f64 = runs.iter().filter_map(|it| it.spread).sum();
        let allowed_ratio = 1.0 + self.tolerance + (spreads / 2.0).min(most_for_spread);
        Comparison { baseline_ratio, allowed_ratio, regressed: baseline_ratio > allowed_ratio }
    }
}
