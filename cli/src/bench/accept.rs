//! `tensorlane bench accept`: all that a new cluster needs. The benchmarks run in a second world,
//! which is replaced after a failure, so that the others still run.

use std::time::Duration;

use tensorlane::World;
use tensorlane_base::{Rank, Result, list_ranks};

use super::kinds::{Bench, name};
use super::perftest::{self, Trial};
use super::plan::{Limits, Plan, Who};
use super::session::Session;
use crate::doctor;
use crate::job::Device;
use crate::links::{self, Network, Port};
use crate::output::plain;
use crate::progress;

const BUDGET: Duration = Duration::from_millis(250);
/// The first pass over the links takes about this long at most. A larger job gives each link less time,
/// and past that measures only some of them.
const LINKS_TIME: Duration = Duration::from_secs(60);
const LEAST_LINK_BUDGET: Duration = Duration::from_millis(40);
/// The root of an incast has a destination for every sender.
const INCAST_BYTES: usize = 1 << 30;

pub struct Options {
    /// For each size.
    pub budget: Option<Duration>,
    pub pair: Option<[Rank; 2]>,
    pub links: links::Options,
}

/// Is told what `doctor` has found, after each part of the run.
pub type Save<'a> = &'a dyn Fn(&Session<'_>, &[String]) -> Result<()>;

struct Accept<'a, 'b> {
    session: &'a mut Session<'b>,
    limits: Limits,
    save: Save<'a>,
    diagnosis: &'a [String],
}

/// Fills `diagnosis` with what `doctor` says, even if a later part fails.
pub fn run(
    session: &mut Session<'_>,
    options: &Options,
    save: Save<'_>,
    diagnosis: &mut Vec<String>,
) -> Result<()> {
    let exchange = session.exchange;
    let roster = session.roster;
    if exchange.is_root() {
        progress::show("checking that the ranks can read each other".into());
    }
    let findings = doctor::examine(exchange)?;
    *diagnosis = findings.lines();
    findings.failure().map_or(Ok(()), |it| session.results.fail(it))?;
    let can_talk = exchange.decide(|| Ok(findings.failure().is_none()))?;
    let gpus = exchange.decide(|| Ok(findings.ranks_with_gpus()))?;
    if exchange.is_root() {
        let problems = Vec::from_iter(findings.conclusion().iter().map(|it| plain(it)));
        session.results.printer.paragraph(&problems.join("\n"))?;
    }
    let limits = Limits { samples: None, warmup: None, budget: options.budget.or(Some(BUDGET)) };
    let mut accept = Accept { session, limits, save, diagnosis };
    accept.save()?;

    let networks = links::networks(exchange, roster)?;
    accept.session.measure_links(&networks, fit(options.links, &networks))?;
    accept.save()?;
    if !can_talk {
        accept.note("no benchmark was run, since some ranks cannot read each other".into());
        return Ok(());
    }
    let usual = || Plan::new(Bench::Latency, Vec::new(), limits).team(roster).flows[0];
    let pair = exchange.decide(|| Ok(options.pair.unwrap_or_else(usual)))?;
    let neighbours = exchange.decide(|| {
        let crosses = roster.host_of(pair[0]) != roster.host_of(pair[1]);
        Ok(roster.hosts.iter().find_map(|it| it.first_chunk().copied()).filter(|_| crosses))
    })?;
    // The benchmarks share a world, and so its memory, until one fails.
    let mut world = exchange.world().duplicate()?;
    for plan in
        [accept.on_hosts(pair, neighbours), accept.on_gpus(&gpus, pair, neighbours)].concat()
    {
        if !accept.sweep(&world, &plan)? {
            close(world);
            world = exchange.world().duplicate()?;
        }
    }
    close(world);
    match gpus.len() {
        0 => accept.note("no GPU was measured, since no rank has one".into()),
        1 => accept.note(format!("no GPU was measured, since only {} has one", list_ranks(&gpus))),
        _ => {}
    }
    accept.beside_perftest(&networks, pair)
}

/// Every transfer has been verified, or has failed already.
fn close(world: World) {
    let _ = world.with_timeout(Duration::from_secs(1)).close();
}

/// Cuts the links' budget, and then their rounds, to fit [`LINKS_TIME`].
fn fit(options: links::Options, networks: &[Network]) -> links::Options {
    let rails = networks.iter().filter(|it| it.rail.is_some()).count().max(1);
    let partners = networks.iter().map(|it| it.stations.len()).max().unwrap_or(0).max(2) - 1;
    let for_each_rail = LINKS_TIME / (2 * rails) as u32;
    let budget = (for_each_rail / partners as u32).max(LEAST_LINK_BUDGET).min(options.budget);
    let most_rounds = match options.most_rounds {
        usize::MAX => for_each_rail.div_duration_f64(budget).ceil() as usize + 1,
        given => given,
    };
    links::Options { budget, most_rounds, ..options }
}

/// From 8 bytes to `most`, by a factor of 8.
fn sizes_to(most: usize) -> Vec<usize> {
    std::iter::successors(Some(8), |it| Some(it * 8)).take_while(|&it| it <= most).collect()
}

fn in_equal_parts(bench: Bench, sizes: Vec<usize>, ranks: usize) -> Vec<usize> {
    let grain = bench.grain(bench.default_dtype(), ranks);
    let mut sizes = Vec::from_iter(sizes.into_iter().map(|it| it.next_multiple_of(grain)));
    sizes.dedup();
    sizes
}

impl Accept<'_, '_> {
    fn save(&self) -> Result<()> {
        if self.session.exchange.is_root() {
            (self.save)(self.session, self.diagnosis)
        } else {
            Ok(())
        }
    }

    fn note(&mut self, note: String) {
        if self.session.exchange.is_root() {
            self.session.results.note(note);
        }
    }

    fn of_pair(&self, bench: Bench, pair: [Rank; 2], sizes: Vec<usize>) -> Plan {
        Plan { who: Who::Pairs(vec![pair]), ..Plan::new(bench, sizes, self.limits) }
    }

    /// `neighbours` are two ranks of one host, if `pair` is not.
    fn on_hosts(&self, pair: [Rank; 2], neighbours: Option<[Rank; 2]>) -> Vec<Plan> {
        use Bench::*;
        let size = self.session.exchange.world().size();
        let of_all =
            |bench, sizes| Plan::new(bench, in_equal_parts(bench, sizes, size), self.limits);
        // Most of that budget goes on forming a world for each sample.
        let for_worlds = Limits { budget: self.limits.budget.map(|it| 8 * it), ..self.limits };
        let large = vec![256 << 10, 16 << 20];
        let mut plans = Vec::new();
        for pair in [pair].into_iter().chain(neighbours) {
            plans
                .extend([Latency, Bandwidth].map(|it| self.of_pair(it, pair, sizes_to(128 << 20))));
        }
        plans.extend([
            Plan { bidirectional: true, ..self.of_pair(Bandwidth, pair, large.clone()) },
            Plan { overlap: true, ..self.of_pair(Bandwidth, pair, large.clone()) },
            self.of_pair(Get, pair, sizes_to(16 << 20)),
            Plan { limits: for_worlds, ..self.of_pair(Connect, pair, vec![0]) },
            self.of_pair(Register, pair, large.clone()),
            of_all(Rate, vec![8]),
        ]);
        if size > 2 {
            plans.push(of_all(Incast, vec![4 << 10, (256 << 10).min(INCAST_BYTES / size)]));
        }
        if size > 3 {
            plans.push(Plan { who: Who::Across(usize::MAX), ..of_all(Bandwidth, large) });
        }
        plans.push(of_all(Barrier, vec![0]));
        plans.extend(
            [Allreduce, Allgather, Reducescatter, Alltoall, Broadcast]
                .map(|it| of_all(it, sizes_to(16 << 20))),
        );
        plans
    }

    fn on_gpus(&self, gpus: &[Rank], pair: [Rank; 2], neighbours: Option<[Rank; 2]>) -> Vec<Plan> {
        use Bench::*;
        let [first, .., last] = *gpus else { return Vec::new() };
        let sizes = || sizes_to(128 << 20);
        let mut pairs = Vec::from_iter([pair].into_iter().chain(neighbours));
        pairs.retain(|pair| pair.iter().all(|it| gpus.contains(it)));
        if pairs.is_empty() {
            pairs.push([first, last]);
        }
        let transfers = pairs
            .into_iter()
            .flat_map(|pair| [Latency, Bandwidth].map(|it| self.of_pair(it, pair, sizes())));
        let of_all = |bench| Plan {
            who: Who::Ranks(gpus.into()),
            ..Plan::new(bench, in_equal_parts(bench, sizes(), gpus.len()), self.limits)
        };
        let collectives =
            [Sendrecv, Allreduce, Allgather, Reducescatter, Alltoall, Broadcast].map(of_all);
        // Every GPU's path to a NIC is tried, and the row names the slowest.
        let has_many_pairs = gpus.len() > 3 && gpus.len() == self.session.exchange.world().size();
        let all_pairs = Plan {
            who: Who::Across(usize::MAX),
            ..Plan::new(Bandwidth, vec![16 << 20], self.limits)
        };
        transfers
            .chain(has_many_pairs.then_some(all_pairs))
            .chain(collectives)
            .map(|plan| Plan { device: Device::Gpu, ..plan })
            .collect()
    }

    /// Says whether it worked. If the job's own world has failed too, its next call says so.
    fn sweep(&mut self, world: &World, plan: &Plan) -> Result<bool> {
        let swept = self.session.sweep_in(world, plan);
        if let Err(error) = &swept
            && self.session.exchange.is_root()
        {
            let gpus = if plan.device == Device::Gpu { " between GPUs" } else { "" };
            self.session.results.fail(format!("{}{gpus}: {error}", name(plan.bench)))?;
        }
        self.save().map(|()| swept.is_ok())
    }

    /// Runs four of perftest's programs on one rail, each after our benchmark of the same.
    fn beside_perftest(&mut self, networks: &[Network], pair: [Rank; 2]) -> Result<()> {
        let exchange = self.session.exchange;
        let roster = self.session.roster;
        let comparisons = [
            ("ib_send_lat", Bench::Latency, 8, None),
            ("ib_read_lat", Bench::Get, 8, None),
            ("ib_send_bw", Bench::Bandwidth, 1 << 20, None),
            ("ib_read_bw", Bench::Get, 1 << 20, Some(16)),
        ];
        let installed =
            exchange.gather(comparisons.iter().all(|it| perftest::is_installed(it.0)))?;
        let ends = exchange.decide(|| {
            let ends = networks.iter().find_map(|network| {
                let end = |of| {
                    let station = network
                        .stations
                        .iter()
                        .find(|it| roster.end_of(it.rank) == roster.end_of(of))?;
                    Some((station.rank, station.port.clone().filter(|it| it.verbs.is_some())?))
                };
                Some([end(pair[0])?, end(pair[1])?]).filter(|[one, other]| one.0 != other.0)
            });
            Ok(match ends {
                None => Err("no two hosts of the pair use verbs"),
                Some(ends) if ends.iter().any(|it| !installed[it.0]) => {
                    Err("it is not installed on both hosts")
                }
                Some(ends) => Ok(ends),
            }
            .map_err(String::from))
        })?;
        let ends: [(Rank, Port); 2] = match ends {
            Ok(ends) => ends,
            Err(why) => {
                self.note(format!("perftest was not run, since {why}"));
                return Ok(());
            }
        };
        let own_port = ends.iter().find(|it| it.0 == exchange.world().rank()).map(|it| &it.1);
        for (program, bench, bytes, window) in comparisons {
            let plan = Plan { window, ..self.of_pair(bench, [ends[0].0, ends[1].0], vec![bytes]) };
            let world = links::world_on(exchange.world(), own_port)?;
            let has_worked = self.sweep(&world, &plan)?;
            close(world);
            if has_worked {
                self.run_perftest(program, bytes, ends.each_ref().map(|it| (it.0, &it.1)))?;
            }
        }
        Ok(())
    }

    fn run_perftest(
        &mut self,
        program: &str,
        bytes: usize,
        ends: [(Rank, &Port); 2],
    ) -> Result<()> {
        let exchange = self.session.exchange;
        let ours = self.session.results.run.records.last().and_then(|it| it.timing()).cloned();
        let iterations = exchange.decide(|| {
            progress::show(program.into());
            let budget_us =
                self.limits.budget.unwrap_or(BUDGET).min(Duration::from_secs(5)).as_secs_f64()
                    * 1e6;
            Ok(ours
                .as_ref()
                .map_or(0, |it| (budget_us / it.summary.median_us) as usize)
                .clamp(5, 20_000))
        })?;
        let trial = Trial { program, bytes, iterations, ends };
        match trial.run(exchange)?.zip(ours) {
            Some((Ok(summary), ours)) => self.session.results.add(trial.row(&ours, summary))?,
            Some((Err(why), _)) => self.note(format!("{program} failed: {why}")),
            None => {}
        }
        self.save()
    }
}
