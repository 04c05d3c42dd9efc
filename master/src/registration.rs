//! Registering partitions with the workers, which compile them.

use std::sync::Arc;

use tensorlane_base::{ErrorKind, Rank, Result, Wait};
use tensorlane_formats::proto::encode_graph;
use tensorlane_graph::Partition;
use tensorlane_rendezvous_rdma::Take;
use tensorlane_worker::protocol::{MASTER, ProgramId, Request, done_key};

use crate::lifetime::Lifetime;

/// A set of registered partitions. Dropping it releases them on the workers.
pub(crate) struct Registration {
    pub lifetime: Arc<Lifetime>,
    pub id: ProgramId,
    pub workers: Arc<[Rank]>,
}

impl Registration {
    /// Registers `partitions`, and calls `meanwhile` while the workers compile them.
    pub fn new<T>(
        lifetime: &Arc<Lifetime>,
        partitions: &[Partition],
        meanwhile: impl FnOnce() -> Result<T>,
        wait: Wait<'_>,
    ) -> Result<(Self, T)> {
        let env = &lifetime.env;
        let ranks = partitions.iter().map(|part| part.device);
        let devices = env.resolve(ranks.clone(), wait)?;
        let it = Self { lifetime: lifetime.clone(), id: env.new_id(), workers: ranks.collect() };
        let open = env.steps.open(lifetime.id, &it.workers)?;
        it.claim_workers()?;
        for (Partition { device, graph, slack }, known) in partitions.iter().zip(devices) {
            let new_step = open.new_step.clone();
            let graph = &encode_graph(&graph.to_def());
            let session_info = lifetime.session_info(*device);
            let _open = lifetime.hold()?;
            if *device == MASTER {
                env.start_own_worker()?;
            }
            tracing::debug!(program = it.id, rank = device, bytes = graph.len(), "registering");
            let program = it.id;
            let incarnation = known.incarnation;
            let slack = slack.clone();
            env.send_request(
                *device,
                &Request::Register { new_step, program, session_info, incarnation, slack, graph },
            )?;
        }
        let made = meanwhile()?;
        for &worker in it.workers.iter() {
            let done = env.endpoint().recv(done_key(worker, open.new_step.step), Take::View, wait);
            // The error for a lost rank already names that rank.
            done.map_err(|error| match error.kind() {
                ErrorKind::Unavailable => error,
                _ => error.context(format_args!("compiling on rank {worker}")),
            })?;
        }
        Ok((it, made))
    }

    /// Notes that the session has state on these workers. If it has lost some to a restart, it is told so once.
    fn claim_workers(&self) -> Result<()> {
        let restarts = &self.lifetime.env.restarts;
        let mut informed = self.lifetime.hold()?;
        let mut outcome = Ok(());
        for &rank in self.workers.iter() {
            let last = informed.insert(rank, self.id);
            outcome = outcome.and(last.map_or(Ok(()), |id| restarts.check(rank, id)));
        }
        outcome
    }

    /// Fails if one of its workers has restarted since.
    #[inline]
    pub fn check(&self) -> Result<()> {
        let env = &self.lifetime.env;
        env.take_back_workers()?;
        self.workers.iter().try_for_each(|&rank| env.restarts.check(rank, self.id))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let env = &self.lifetime.env;
        if let Ok(_open) = env.endpoint().check_origin().and_then(|()| self.lifetime.hold()) {
            self.workers
                .iter()
                .for_each(|&it| _ = env.send_request(it, &Request::Release(self.id)));
        }
    }
}
