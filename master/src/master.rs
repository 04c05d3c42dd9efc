//! The entry point: opening sessions, resetting state and stopping the workers.

use std::path::Path;
use std::sync::Arc;

use tensorlane_base::{Rank, Result, Wait, ensure};
use tensorlane_debugger::{Allowance, Folder, Sink};
use tensorlane_formats::proto::GraphDef;
use tensorlane_graph::DeviceFilters;
use tensorlane_rendezvous_rdma::{Device, Endpoint};
use tensorlane_tensor::DeviceName;
use tensorlane_worker::Files;
use tensorlane_worker::protocol::{MASTER, Request};

use crate::env::MasterEnv;
use crate::jobs::Jobs;
use crate::lifetime::OpenSessions;
use crate::session::{Session, SessionOptions};

/// Drives the ranks that are running `tensorlane_worker::serve`. Clones share one master.
#[derive(Clone)]
pub struct Master {
    env: Arc<MasterEnv>,
    sessions: Arc<OpenSessions>,
}

impl Master {
    /// Creates the master of `endpoint`'s job. `files` limits the file ops on the master's own
    /// rank.
    pub fn new(endpoint: Endpoint, jobs: &Jobs, files: Files) -> Result<Self> {
        let rank = endpoint.rank();
        ensure!(
            rank == MASTER,
            FailedPrecondition,
            "the master is on rank {MASTER}, but this is rank {rank}"
        );
        Ok(Self { env: MasterEnv::new(endpoint, jobs, files)?, sessions: OpenSessions::new() })
    }

    /// The endpoint of the master's rank.
    pub fn endpoint(&self) -> &Endpoint {
        self.env.endpoint()
    }

    /// A sink that writes dumps under `root`, subject to the same limits as this rank's file ops.
    pub fn dump_folder(&self, root: &Path, allowance: Arc<Allowance>) -> Arc<dyn Sink> {
        Arc::new(Folder::new(root, self.env.worker.files().clone(), allowance))
    }

    /// A new disk quota for dumps, for one sink or one client's session.
    pub fn dump_allowance(&self) -> Arc<Allowance> {
        Allowance::new(self.endpoint().settings().dump_limit)
    }

    /// Lists the devices of the live ranks: the master's own, and those that pass `filters`.
    pub fn devices(
        &self,
        filters: &DeviceFilters,
        wait: Wait<'_>,
    ) -> Result<Vec<(DeviceName, Device)>> {
        self.env.list_devices(filters, wait)
    }

    /// Opens a session.
    pub fn session(&self, graph: GraphDef, options: SessionOptions) -> Result<Session> {
        let session = self.empty_session(options)?;
        session.extend(graph).map(|()| session)
    }

    pub(crate) fn empty_session(&self, options: SessionOptions) -> Result<Session> {
        let lifetime = self.sessions.open(&self.env, options.isolated)?;
        Ok(Session::new(lifetime, options))
    }

    /// Closes every session, and clears the shared variables and queues in `containers`. If that is
    /// empty, each job's default container is cleared.
    pub fn reset(&self, containers: &[String], wait: Wait<'_>) -> Result<()> {
        self.reset_tasks(containers, &DeviceFilters::default(), wait)
    }

    /// Like [`reset`](Self::reset), but clears state only on the tasks that pass `filters`.
    pub fn reset_tasks(
        &self,
        containers: &[String],
        filters: &DeviceFilters,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.sessions.close_all();
        self.env.take_back_workers()?;
        let of = |rank: Rank| match containers {
            [] => self.env.devices[rank].job.iter().cloned().collect(),
            named => named.to_vec(),
        };
        let passes = |rank: Rank| filters.admit_task(&self.env.devices[rank]);
        if passes(MASTER) {
            self.env.worker.reset(&of(MASTER));
        }
        let alive = self.endpoint().alive(wait)?.into_iter();
        let workers = alive.filter(|&rank| rank != MASTER && passes(rank));
        Vec::from_iter(workers.map(|rank| self.env.send_request(rank, &Request::Reset(of(rank)))))
            .into_iter()
            .collect()
    }

    /// Closes every session, and makes every worker return from `serve`. Without this, the workers
    /// fail when rank 0 leaves.
    pub fn stop(&self) -> Result<()> {
        self.sessions.shut_down();
        self.env.stop_own_worker();
        self.env.take_back_workers()?;
        let results: Vec<_> = (1..self.endpoint().size())
            .map(|it| self.env.send_request(it, &Request::Stop))
            .collect();
        results.into_iter().collect()
    }
}
