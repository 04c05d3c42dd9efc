//! Partitions that workers have compiled.

use std::sync::Arc;

use tensorlane_base::{ErrorKind, Rank, Result, Wait};
use tensorlane_formats::proto::encode_graph;
use tensorlane_graph::Partition;
use tensorlane_rendezvous_rdma::Take;
use tensorlane_worker::protocol::{MASTER, Order, ProgramId, done_key};

use crate::session::Lifetime;

/// The workers forget them when it drops.
pub(crate) struct Registration {
    pub lifetime: Arc<Lifetime>,
    pub id: ProgramId,
    pub workers: Arc<[Rank]>,
}

impl Registration {
    /// Does `meanwhile` while the workers compile.
    pub fn new<T>(
        lifetime: &Arc<Lifetime>,
        partitions: &[Partition],
        meanwhile: impl FnOnce() -> Result<T>,
        wait: Wait<'_>,
    ) -> Result<(Self, T)> {
        let master = &lifetime.master;
        let ranks = partitions.iter().map(|part| part.device);
        let devices = master.resolve(ranks.clone(), wait)?;
        let it = Self { lifetime: lifetime.clone(), id: master.new_id(), workers: ranks.collect() };
        let open = master.0.steps.open(lifetime.id, &it.workers)?;
        for (Partition { device, graph, slack }, known) in partitions.iter().zip(devices) {
            let issue = open.issue.clone();
            let graph = &encode_graph(&graph.to_def());
            let seat = lifetime.seat(*device);
            let mut informed = lifetime.hold()?;
            if *device == MASTER {
                master.take_own_orders()?;
            }
            informed.insert(*device);
            tracing::debug!(program = it.id, rank = device, bytes = graph.len(), "registering");
            let program = it.id;
            let incarnation = known.incarnation;
            let slack = slack.clone();
            master.order(
                *device,
                &Order::Register { issue, program, seat, incarnation, slack, graph },
            )?;
        }
        let made = meanwhile()?;
        for &worker in it.workers.iter() {
            let done = master.endpoint().recv(done_key(worker, open.issue.step), Take::View, wait);
            // A lost rank's error names it.
            done.map_err(|error| match error.kind() {
                ErrorKind::Unavailable => error,
                _ => error.context(format_args!("compiling on rank {worker}")),
            })?;
        }
        Ok((it, made))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let master = &self.lifetime.master;
        if let Ok(_open) = master.endpoint().check_origin().and_then(|()| self.lifetime.hold()) {
            self.workers.iter().for_each(|&it| _ = master.order(it, &Order::Release(self.id)));
        }
    }
}
