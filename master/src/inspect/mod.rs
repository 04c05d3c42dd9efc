//! Running a step with tracing, numeric checks or watches.

mod taps;
mod timings;
mod watcher;

use std::time::SystemTime;

use tensorlane_base::{Result, Wait};
use tensorlane_tensor::Tensor;
use tensorlane_worker::protocol::{Arrival, Probe, clock};

use self::taps::Taps;
use self::watcher::Watcher;
use crate::inspection::{Crossing, Inspect, Inspection};
use crate::prepared::{Prepared, StepResult};

impl Prepared {
    pub(crate) fn inspect(
        &self,
        feeds: Vec<Tensor>,
        asked: &Inspect,
        wait: Wait<'_>,
    ) -> Result<StepResult> {
        let feeds = self.accept(feeds)?;
        let taps = Taps::find(self, &asked.watches)?;
        let probes: Vec<_> = (0..self.plan.partitions.len())
            .map(|part| Probe {
                trace: asked.trace,
                check_numerics: asked.check_numerics,
                taps: taps.of(part),
            })
            .collect();
        let open = self.open()?;
        let watcher = (!asked.watches.is_empty())
            .then(|| Watcher::start(self, asked, taps, open.new_step.step, wait));
        let watcher = watcher.transpose()?;
        let wall_start = SystemTime::now();
        let clock_start = clock();
        let started = self.start(open, feeds, &probes)?;
        let explain = |error| watcher.iter().fold(error, |error, it| it.explain(error));
        let reports = self.finish(&started, wait).map_err(explain)?;
        let fetches = self.fetch_all(&started, wait)?;
        watcher.map_or(Ok(()), |it| it.finish(wait))?;

        let mut arrivals = Vec::from_iter(reports.iter().flat_map(|it| &it.1.arrivals));
        arrivals.sort_unstable_by_key(|it| it.edge);
        let crossing = |Arrival { edge, bytes, transport }: &Arrival| {
            Some(Crossing {
                edge: self.plan.edges.get(*edge)?.clone(),
                bytes: *bytes,
                transport: transport.clone(),
            })
        };
        let crossings = arrivals.into_iter().filter_map(crossing).collect();
        let trace = asked
            .trace
            .then(|| timings::assemble(self, wall_start, clock_start, reports, wait))
            .transpose()?;
        Ok(StepResult { fetches, inspection: Inspection { crossings, trace } })
    }
}
