//! What each rank does to measure one size of one benchmark.

mod buffers;
mod case;
mod collectives;
pub mod eager;
mod heap;
mod overlap;
mod reads;
mod setup;
mod side;
pub mod step;
mod transfers;
mod values;

use std::collections::{BTreeMap, BTreeSet};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};
use tensorlane_base::{Rank, Result};

pub use self::case::{Case, Measure, Timing};
use super::kinds::Bench;
use crate::job::Device;
use crate::roster::Path;

/// What one member reports of a case.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub rank: Rank,
    pub timing: Option<Timing>,
    pub paths: BTreeSet<Path>,
    /// How the last tensor came from another member's GPU, if any did.
    pub gpu_paths: BTreeSet<String>,
    /// The name of the GPU that it used.
    pub gpu: Option<String>,
    /// The CPU that it was pinned to.
    pub cpu: Option<usize>,
}

/// Any benchmark but those of graphs.
pub fn transfer(case: Case<'_>) -> Result<Option<Timing>> {
    match (case.plan.bench, case.plan.bench.collective().zip(case.group)) {
        (_, Some((kind, group))) => collectives::run(case, group, kind).map(Some),
        (Bench::Get, _) => reads::run(case),
        (Bench::Join, _) => setup::join(case).map(Some),
        (Bench::Connect, _) => setup::connect(case),
        (Bench::Register, _) => setup::register(case),
        _ => transfers::run(case).map(Some),
    }
}

/// Takes this rank's part in a case, if it is a member. `name` is unique to the sweep.
pub fn take_part(case: Case<'_>, name: &str, measure: Measure<'_>) -> Result<Option<Outcome>> {
    let Case { world, plan, team, .. } = case;
    let rank = world.rank();
    let Some(place) = team.members.iter().position(|&it| it == rank) else { return Ok(None) };
    let partners = team.targets(rank, true);
    let routes = || partners.iter().map(|&peer| world.route(peer)).collect::<Result<Vec<_>>>();
    routes()?;
    let timers = match plan.bench {
        Bench::Get if plan.bidirectional => team.members.clone(),
        Bench::Get | Bench::Register => team.flows.iter().map(|it| it[0]).collect(),
        bench if bench.runs_graphs() => vec![rank],
        _ => team.members.clone(),
    };
    let has_group = timers.len() > 1 && timers.contains(&rank);
    let group = has_group.then(|| world.group(name, timers)).transpose()?;

    // New threads would inherit the mask, and a GPU's driver starts some.
    let starts_threads =
        plan.device == Device::Gpu || matches!(plan.bench, Bench::Join | Bench::Connect);
    let pin = if starts_threads { None } else { Pin::new(place) };
    let timing = measure(Case { group: group.as_ref(), ..case })?;
    let cpu = pin.map(|it| it.cpu);

    // A collective has no partners of its own, and uses whichever members it has connected to.
    let mut connected = BTreeMap::new();
    if plan.bench.collective().is_some() {
        let members = BTreeSet::from_iter(&team.members);
        connected = world.endpoint().routes()?;
        connected.retain(|peer, _| members.contains(peer));
    }
    let paths = routes()?.iter().chain(connected.values()).map(Path::from).collect();
    let gpu = (plan.device == Device::Gpu).then(|| world.endpoint().gpu()).transpose()?;
    let gpu_path = |&peer: &Rank| Some(gpu?.path_from(peer)?.0.name().into());
    let gpu_paths = partners.iter().chain(connected.keys()).filter_map(gpu_path).collect();
    let gpu = gpu.map(|it| it.device.name().into());
    Ok(Some(Outcome { rank, timing, paths, gpu_paths, gpu, cpu }))
}

/// Holds this thread to one of the rank's CPUs until it is dropped.
struct Pin {
    cpu: usize,
    allowed: CpuSet,
}

impl Pin {
    /// The CPU goes by the rank's place in its team, so that unbound ranks do not share one. A failure
    /// only makes the results noisier.
    fn new(place: usize) -> Option<Self> {
        let allowed = sched_getaffinity(None).ok()?;
        let cpus = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
        let cpu = *cpus.get(place.checked_rem(cpus.len())?)?;
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).ok().map(|()| Self { cpu, allowed })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.allowed);
    }
}
