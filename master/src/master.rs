//! What all sessions share.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tensorlane_base::{Error, ErrorKind, Rank, Result, Wait, ensure};
use tensorlane_debugger::{Allowance, Folder, Sink};
use tensorlane_formats::proto::GraphDef;
use tensorlane_graph::{DeviceFilters, Site};
use tensorlane_rendezvous_rdma::{Device, Endpoint};
use tensorlane_tensor::DeviceName;
use tensorlane_worker::protocol::{self, MASTER, ORDERS, Order, SessionId, control_key};
use tensorlane_worker::{Files, Worker, serve_with};

use crate::session::Lifetime;
use crate::steps::Steps;
use crate::{Jobs, Session, SessionOptions};

/// Gives orders to ranks that are in `tensorlane_worker::serve`. Clones are the same master.
#[derive(Clone)]
pub struct Master(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    endpoint: Endpoint,
    pub worker: Arc<Worker>,
    /// By rank.
    pub devices: Vec<DeviceName>,
    pub steps: Arc<Steps>,
    /// `None` once it has stopped.
    pub sessions: Mutex<Option<BTreeMap<SessionId, Weak<Lifetime>>>>,
    ids: AtomicU64,
    /// The thread that runs eager calls on its own rank, once there are any.
    own_server: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl Master {
    /// The master of `endpoint`'s job. `files` is for the nodes on its own rank.
    pub fn new(endpoint: Endpoint, jobs: &Jobs, files: Files) -> Result<Self> {
        let rank = endpoint.rank();
        ensure!(
            rank == MASTER,
            FailedPrecondition,
            "the master is on rank {MASTER}, but this is rank {rank}"
        );
        Ok(Self(Arc::new(Shared {
            worker: Worker::new(endpoint.clone(), files),
            devices: jobs.devices(endpoint.size())?,
            steps: Steps::new(endpoint.clone()),
            sessions: Mutex::new(Some(BTreeMap::new())),
            ids: AtomicU64::new(1),
            own_server: Mutex::default(),
            endpoint,
        })))
    }

    /// Its rank's endpoint.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// A sink for dumps in `root`, which must be where its own rank's ops may write.
    pub fn dump_folder(&self, root: &Path, allowance: Arc<Allowance>) -> Arc<dyn Sink> {
        Arc::new(Folder::new(root, self.0.worker.files().clone(), allowance))
    }

    /// What the settings allow one sink, or one client's session, to dump.
    pub fn dump_allowance(&self) -> Arc<Allowance> {
        Allowance::new(self.endpoint().settings().dump_limit)
    }

    /// The devices of the ranks that are alive: its own, and those that pass `filters`.
    pub fn devices(
        &self,
        filters: &DeviceFilters,
        wait: Wait<'_>,
    ) -> Result<Vec<(DeviceName, Device)>> {
        let alive = self.endpoint().alive(wait)?.into_iter();
        let devices = self.resolve(alive.filter(|&rank| self.is_visible(rank, filters)), wait)?;
        let named = |device: Device| {
            let cpu = self.0.devices[device.rank].clone();
            let gpu = device.has_gpu.then(|| (cpu.gpu(), device.clone()));
            [(cpu, device)].into_iter().chain(gpu)
        };
        let all = devices.into_iter().flat_map(named);
        Ok(all.filter(|(name, device)| device.rank == MASTER || filters.admit(name)).collect())
    }

    /// A session asks nothing of any other rank, so that one which is stuck cannot hold it up.
    fn is_visible(&self, rank: Rank, filters: &DeviceFilters) -> bool {
        rank == MASTER || filters.admit_task(&self.0.devices[rank])
    }

    /// By rank, whether it is alive, is visible through `filters` and has a GPU.
    pub(crate) fn gpus(&self, filters: &DeviceFilters) -> Result<Vec<bool>> {
        let mut gpus = vec![false; self.0.devices.len()];
        for (_, device) in self.devices(filters, Wait::FOREVER)? {
            gpus[device.rank] = device.has_gpu;
        }
        Ok(gpus)
    }

    /// Opens a session.
    pub fn session(&self, graph: GraphDef, options: SessionOptions) -> Result<Session> {
        let session = Session::new(self, options)?;
        session.extend(graph).map(|()| session)
    }

    /// Closes every session, and forgets the shared state in some containers: if none are named,
    /// in each job's default one.
    pub fn reset(&self, containers: &[String], wait: Wait<'_>) -> Result<()> {
        self.reset_tasks(containers, &DeviceFilters::default(), wait)
    }

    /// The same, but the state of tasks that do not pass `filters` is kept.
    pub fn reset_tasks(
        &self,
        containers: &[String],
        filters: &DeviceFilters,
        wait: Wait<'_>,
    ) -> Result<()> {
        self.close_sessions(Some(BTreeMap::new()));
        let of = |rank: Rank| match containers {
            [] => self.0.devices[rank].job.iter().cloned().collect(),
            named => named.to_vec(),
        };
        let passes = |rank: Rank| filters.admit_task(&self.0.devices[rank]);
        if passes(MASTER) {
            self.0.worker.reset(&of(MASTER));
        }
        let alive = self.endpoint().alive(wait)?.into_iter();
        let workers = alive.filter(|&rank| rank != MASTER && passes(rank));
        Vec::from_iter(workers.map(|rank| self.order(rank, &Order::Reset(of(rank)))))
            .into_iter()
            .collect()
    }

    /// Closes every session, and has every worker return from `serve`. Without this they fail when
    /// rank 0 leaves.
    pub fn stop(&self) -> Result<()> {
        self.close_sessions(None);
        if let Some(thread) = self.0.own_server.lock().take() {
            // If it cannot be told, the endpoint is closed, and it has ended for that.
            let _ = self.order(MASTER, &Order::Stop).map(|()| thread.join());
        }
        let results: Vec<_> =
            (1..self.endpoint().size()).map(|it| self.order(it, &Order::Stop)).collect();
        results.into_iter().collect()
    }

    fn close_sessions(&self, afterwards: Option<BTreeMap<SessionId, Weak<Lifetime>>>) {
        let mut sessions = self.0.sessions.lock();
        let open = sessions.take();
        *sessions = open.as_ref().and(afterwards);
        drop(sessions);
        open.into_iter().flatten().filter_map(|(_, it)| it.upgrade()).for_each(|it| _ = it.close());
    }

    /// Has its own rank take orders as the others do. A session must be held open meanwhile.
    pub(crate) fn take_own_orders(&self) -> Result<()> {
        let mut thread = self.0.own_server.lock();
        let worker = self.0.worker.clone();
        if thread.is_none() {
            let new = thread::Builder::new().name("tensorlane-worker".into());
            *thread = Some(new.spawn(|| serve_with(worker)).map_err(tensorlane_base::no_thread)?);
        }
        Ok(())
    }

    /// For a session or a program.
    pub(crate) fn new_id(&self) -> u64 {
        self.0.ids.fetch_add(1, Relaxed)
    }

    pub(crate) fn order(&self, worker: Rank, order: &Order<'_>) -> Result<()> {
        protocol::send(self.endpoint(), control_key(worker, ORDERS), order)
    }

    pub(crate) fn resolve(
        &self,
        ranks: impl Iterator<Item = Rank>,
        wait: Wait<'_>,
    ) -> Result<Vec<Device>> {
        self.endpoint().resolve(&Vec::from_iter(ranks.map(Device::name_of)), wait)
    }

    /// Adds its device's name to the news that a rank has gone.
    #[cold]
    pub(crate) fn explain(&self, error: Error) -> Error {
        let gone = error.rank().filter(|_| error.kind() == ErrorKind::Unavailable);
        match gone.and_then(|rank| self.0.devices.get(rank)) {
            Some(device) => error.context(device),
            None => error,
        }
    }

    /// By rank. Ranks that were given the same processors have a part of them each.
    pub(crate) fn sites(&self, filters: &DeviceFilters, wait: Wait<'_>) -> Result<Vec<Site>> {
        let ranks = 0..self.0.devices.len();
        let mut sites = vec![Site::default(); ranks.len()];
        let devices = self.resolve(ranks.filter(|&rank| self.is_visible(rank, filters)), wait)?;
        let mut hosts = BTreeMap::new();
        let mut sharers = BTreeMap::<_, usize>::new();
        for Device { locality, rank, .. } in &devices {
            hosts.entry(&locality.host_id).or_insert(*rank);
            *sharers.entry((&locality.host_id, &locality.cpus)).or_default() += 1;
        }
        let site = |Device { locality: it, .. }: &Device| Site {
            host: hosts[&it.host_id],
            numa: it.numa,
            cores: it.cpus.len().div_ceil(sharers[&(&it.host_id, &it.cpus)]),
        };
        devices.iter().for_each(|device| sites[device.rank] = site(device));
        Ok(sites)
    }
}
