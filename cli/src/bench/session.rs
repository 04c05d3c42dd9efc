//! What every rank holds while it runs benchmarks.

use tensorlane::World;
use tensorlane_base::Result;

use super::kinds::Bench;
use super::measure::{self, Measure, eager, step};
use super::plan::{Plan, Team};
use super::results::Results;
use super::sweep::Sweep;
use crate::exchange::Exchange;
use crate::links::{self, Network};
use crate::roster::Roster;

pub struct Session<'a> {
    pub exchange: &'a Exchange<'a>,
    pub roster: &'a Roster,
    pub results: Results,
    sweeps: usize,
}

impl<'a> Session<'a> {
    pub fn new(exchange: &'a Exchange<'a>, roster: &'a Roster, results: Results) -> Self {
        Self { exchange, roster, results, sweeps: 0 }
    }

    /// Runs a plan in the job's own world.
    pub fn sweep(&mut self, plan: &Plan, team: &Team) -> Result<()> {
        let world = self.exchange.world();
        if !plan.bench.runs_graphs() {
            return self.sweep_with(self.exchange, None, plan, team, &measure::transfer);
        }
        let alone = Exchange::alone(world);
        let sweep = |measure: Measure<'_>| self.sweep_with(&alone, None, plan, team, measure);
        match plan.bench {
            Bench::Step => step::run(world.endpoint(), team.flows[0][1], sweep),
            bench => eager::run(world, team.flows[0][1], bench == Bench::Function, sweep),
        }
    }

    /// Runs a plan in a world that may fail while the job goes on.
    pub fn sweep_in(&mut self, world: &World, plan: &Plan) -> Result<()> {
        let team = self.exchange.decide(|| Ok(plan.team(self.roster)))?;
        self.sweep_with(self.exchange, Some(world), plan, &team, &measure::transfer)
    }

    fn sweep_with(
        &mut self,
        exchange: &Exchange<'_>,
        own_world: Option<&World>,
        plan: &Plan,
        team: &Team,
        measure: Measure<'_>,
    ) -> Result<()> {
        self.sweeps += 1;
        let sweep = Sweep {
            exchange,
            roster: self.roster,
            plan,
            team,
            world: own_world.unwrap_or(exchange.world()),
            is_expendable: own_world.is_some(),
            number: self.sweeps,
        };
        sweep.run(&mut self.results, measure)
    }

    pub fn measure_links(&mut self, networks: &[Network], options: links::Options) -> Result<()> {
        let has_regressed = |link: &_| self.results.link_has_regressed(link);
        let rows = links::measure(self.exchange, self.roster, networks, options, &has_regressed)?;
        self.results.add_links(rows)
    }
}
