//! What is reported of one size of one benchmark.

use std::collections::{BTreeMap, BTreeSet};

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tensorlane_base::{Rank, list_first};
use tensorlane_topology::show_ranges;

use crate::bench::kinds::{Bench, name};
use crate::bench::measure::{Outcome, step};
use crate::bench::plan::{Plan, Team};
use crate::roster::Roster;
use crate::stats::{self, Summary};

/// Ranks join without one.
const NO_TRANSPORT: &str = "none";

/// Files of the first release lack most fields, and so all have defaults.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub bench: String,
    /// Several are joined with `+`.
    pub transport: String,
    pub device: String,
    /// How the last tensors came from one GPU to another, if any did.
    pub gpu_path: Option<String>,
    pub mode: String,
    pub touch: bool,
    pub huge_pages: bool,
    /// The job's size.
    pub ranks: usize,
    pub bytes: usize,
    #[serde(flatten)]
    pub summary: Summary,
    /// How many operations each sample is the mean of.
    pub mean_of: usize,
    pub gb_per_s: f64,
    pub bus_gb_per_s: Option<f64>,
    pub messages_per_s: Option<f64>,
    /// The lowest and the highest of the ranks' own medians.
    pub fastest_rank_us: f64,
    pub slowest_rank_us: f64,
    pub slowest_rank: Rank,
    /// The share of the operation's time that computing hid, and the two times apart.
    pub overlap: Option<f64>,
    pub alone_us: Option<f64>,
    pub compute_us: Option<f64>,
    pub dtype: Option<String>,
    pub op: Option<String>,
    pub root: Option<Rank>,
    pub in_place: bool,
    pub window: Option<usize>,
    pub bidirectional: bool,
    pub pairs: Vec<[Rank; 2]>,
    pub hosts: Vec<String>,
    pub devices: Vec<String>,
    pub binding: Vec<Binding>,
    /// That of another suite, if the row is not ours.
    pub program: Option<String>,
    pub version: String,
}

/// Where one of the ranks that took part ran.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Binding {
    pub rank: Rank,
    pub host: String,
    /// The rank's own, and the one that its timing thread was pinned to.
    pub cpus: String,
    pub pinned_to: Option<usize>,
    pub numa: usize,
    pub devices: Vec<String>,
    pub gpu: Option<String>,
}

impl Row {
    /// What is known before it is measured.
    pub fn planned(plan: &Plan, team: &Team, roster: &Roster, bytes: usize) -> Self {
        let bench = plan.bench;
        let mut seen = BTreeSet::new();
        let firsts = team.members.iter().filter(|&&rank| seen.insert(roster.host_of(rank)));
        Self {
            bench: name(bench),
            device: name(plan.device),
            mode: name(plan.mode),
            touch: plan.touch,
            huge_pages: plan.huge_pages,
            ranks: roster.members.len(),
            bytes,
            overlap: plan.overlap.then_some(0.0),
            dtype: bench.has_dtype().then(|| name(plan.dtype)),
            op: bench.reduces().then(|| name(plan.op)),
            root: plan.root,
            in_place: plan.in_place,
            window: plan.window,
            bidirectional: plan.bidirectional,
            pairs: team.flows.clone(),
            hosts: firsts.map(|&rank| roster.label(rank)).collect(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Self::default()
        }
    }

    /// The times are those of the first member or, where members may finish apart, of the slowest.
    pub fn measured(self, plan: &Plan, team: &Team, roster: &Roster, outcomes: &[Outcome]) -> Self {
        let first = outcomes.iter().find(|it| it.rank == team.members[0]).and_then(|it| it.timing);
        let mut timings = Vec::from_iter(outcomes.iter().filter_map(|it| it.timing));
        timings.sort_by(|a, b| a.summary.median_us.total_cmp(&b.summary.median_us));
        let Some((fastest, &slowest)) = timings.first().zip(timings.last()) else { return self };
        let finish_apart = plan.root.is_some()
            || plan.bidirectional
            || (plan.bench.has_pair() && team.flows.len() > 1);
        let timing = first.filter(|_| !finish_apart).unwrap_or(slowest);
        let median_us = timing.summary.median_us;

        let tensors = match plan.bench {
            Bench::Step => step::HOPS,
            Bench::Eager | Bench::Function => 2,
            Bench::Sendrecv => 1,
            _ => team.flows.len().max(1) * if plan.bidirectional { 2 } else { 1 },
        };
        let gb_per_s = stats::gb_per_s(self.bytes as f64 * tensors as f64, median_us);
        let bus_factor = plan.bench.bus_factor(team.members.len());
        let moved = self.bytes.next_multiple_of(plan.bench.grain(plan.dtype, team.members.len()));
        let is_slowest = |it: &&Outcome| it.timing.is_some_and(|it| it.summary == slowest.summary);
        let hidden =
            |[alone, compute]: [f64; 2]| (1.0 - (median_us - compute) / alone).clamp(0.0, 1.0);
        let by_rank = BTreeMap::from_iter(outcomes.iter().map(|it| (it.rank, it)));
        let bind = |&rank: &Rank| Binding::new(roster, rank, by_rank.get(&rank).copied());
        let binding = Vec::from_iter(team.members.iter().map(bind));
        let transports = distinct(outcomes.iter().flat_map(|it| &it.paths).map(|it| &it.transport));
        let gpu_paths = distinct(outcomes.iter().flat_map(|it| &it.gpu_paths));
        Self {
            transport: if transports.is_empty() {
                NO_TRANSPORT.into()
            } else {
                transports.join("+")
            },
            gpu_path: (!gpu_paths.is_empty()).then(|| gpu_paths.join("+")),
            summary: timing.summary,
            mean_of: timing.mean_of,
            gb_per_s,
            bus_gb_per_s: bus_factor.map(|it| it * stats::gb_per_s(moved as f64, median_us)),
            messages_per_s: plan.bench.is_stream().then(|| tensors as f64 * 1e6 / median_us),
            fastest_rank_us: fastest.summary.median_us,
            slowest_rank_us: slowest.summary.median_us,
            slowest_rank: outcomes.iter().find(is_slowest).map_or(0, |it| it.rank),
            overlap: timing.apart_us.map(hidden),
            alone_us: timing.apart_us.map(|it| it[0]),
            compute_us: timing.apart_us.map(|it| it[1]),
            devices: distinct(binding.iter().flat_map(|it| &it.devices)),
            binding,
            ..self
        }
    }

    pub fn kind(&self) -> Option<Bench> {
        Bench::from_str(&self.bench, false).ok()
    }

    /// Whether its figure of merit is a bandwidth, and not a time.
    pub fn is_bandwidth(&self) -> bool {
        let is_stream = self.kind().is_some_and(Bench::is_stream) || self.window.is_some();
        is_stream && self.overlap.is_none()
    }

    pub fn has_many_pairs(&self) -> bool {
        self.kind().is_some_and(Bench::has_pair) && self.pairs.len() > 1
    }

    /// Every choice that makes it another measurement than the plain benchmark's, in words.
    pub fn variant(&self) -> String {
        let kind = self.kind();
        let flag = |is_set: bool, words: &str| is_set.then(|| words.to_owned());
        let unusual = |given: &Option<String>, usual: Option<String>| {
            given.clone().filter(|_| *given != usual)
        };
        let is_everyone = kind.is_some_and(|it| !it.has_pair());
        let members = if self.binding.is_empty() { self.ranks } else { self.binding.len() };
        let words = [
            flag(
                kind.is_none_or(|it| it.moves_tensors() || it.runs_graphs()),
                &format!("mode {}", self.mode),
            ),
            flag(self.touch, "touching every byte"),
            flag(self.device == "gpu", "between GPUs"),
            flag(self.huge_pages, "on huge pages"),
            unusual(&self.dtype, kind.map(|it| name(it.default_dtype()))),
            unusual(&self.op, kind.map(|it| name(it.default_op()))),
            self.root.map(|root| format!("root {root}")),
            flag(self.in_place && self.mode != "foreign", "in place"),
            flag(self.bidirectional, "both ways"),
            self.window.map(|window| format!("{window} at a time")),
            flag(self.overlap.is_some(), "while computing"),
            flag(self.has_many_pairs(), &format!("{} pairs", self.pairs.len())),
            flag(is_everyone, &format!("{members} ranks")),
        ];
        words.into_iter().flatten().map(|it| format!(", {it}")).collect()
    }

    /// Such as `latency on shm, mode copy`.
    pub fn title(&self) -> String {
        match &self.program {
            Some(program) => format!("{program} on {}", self.transport),
            None if ["", NO_TRANSPORT].contains(&&*self.transport) => {
                format!("{}{}", self.bench, self.variant())
            }
            None => format!("{} on {}{}", self.bench, self.transport, self.variant()),
        }
    }

    /// The version, and where it ran.
    pub fn setting(&self) -> String {
        let place = match &self.binding[..] {
            [] => return String::new(),
            [one, other] => format!("{one} and {other}"),
            all => {
                let pinned = if all.iter().all(|it| it.pinned_to.is_some()) {
                    ", each pinned to a CPU"
                } else {
                    ""
                };
                let by = if self.devices.is_empty() { "" } else { ", by " };
                let devices = list_first(&self.devices, 8);
                format!(
                    "{} ranks on {}{pinned}{by}{devices}",
                    all.len(),
                    list_first(&self.hosts, 4)
                )
            }
        };
        if self.program.is_some() { place } else { format!("tensorlane {}; {place}", self.version) }
    }
}

fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    BTreeSet::from_iter(names).into_iter().cloned().collect()
}

impl Binding {
    /// A worker that serves graphs reports no outcome.
    fn new(roster: &Roster, rank: Rank, outcome: Option<&Outcome>) -> Self {
        let member = &roster.members[rank];
        let paths = outcome.iter().flat_map(|it| &it.paths);
        let devices = Vec::from_iter(paths.flat_map(|it| it.devices(member)));
        Self {
            rank,
            host: roster.label(rank),
            cpus: show_ranges(&member.locality.cpus),
            pinned_to: outcome.and_then(|it| it.cpu),
            numa: member.locality.numa,
            devices: distinct(devices.iter()),
            gpu: outcome.and_then(|it| it.gpu.clone()),
        }
    }
}

impl std::fmt::Display for Binding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let cpus = self.pinned_to.map_or(format!("CPU {}", self.cpus), |cpu| format!("CPU {cpu}"));
        let parts = [&cpus].into_iter().chain(&self.devices).chain(&self.gpu);
        write!(f, "rank {} on {} ({})", self.rank, self.host, list_first(parts, 10))
    }
}
