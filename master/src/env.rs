//! What all of a master's sessions share: its endpoint, the job's devices, and sending to workers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tensorlane_base::{Error, ErrorKind, Rank, Result, Wait};
use tensorlane_graph::{DeviceFilters, Site};
use tensorlane_rendezvous_rdma::{Device, Endpoint};
use tensorlane_tensor::DeviceName;
use tensorlane_worker::protocol::{self, MASTER, REQUESTS, Request, control_key};
use tensorlane_worker::{Files, Worker, serve_with};

use crate::jobs::Jobs;
use crate::restarts::{Restarts, state_lost};
use crate::steps::Steps;

pub struct MasterEnv {
    endpoint: Endpoint,
    /// The worker on the master's own rank.
    pub worker: Arc<Worker>,
    /// The CPU device of each rank.
    pub devices: Vec<DeviceName>,
    pub steps: Arc<Steps>,
    pub restarts: Restarts,
    taking_back: Mutex<()>,
    ids: AtomicU64,
    /// The thread that runs eager calls on the master's rank, started when the first needs it.
    own_server: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl MasterEnv {
    pub fn new(endpoint: Endpoint, jobs: &Jobs, files: Files) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            worker: Worker::new(endpoint.clone(), files),
            devices: jobs.devices(endpoint.size())?,
            steps: Steps::new(endpoint.clone()),
            restarts: Restarts::new(endpoint.size()),
            taking_back: Mutex::default(),
            ids: AtomicU64::new(1),
            own_server: Mutex::default(),
            endpoint,
        }))
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Lists the devices of the live ranks: the master's own, and those that pass `filters`.
    pub fn list_devices(
        &self,
        filters: &DeviceFilters,
        wait: Wait<'_>,
    ) -> Result<Vec<(DeviceName, Device)>> {
        self.take_back_workers()?;
        let alive = self.endpoint().alive(wait)?.into_iter();
        let devices = self.resolve(alive.filter(|&rank| self.is_visible(rank, filters)), wait)?;
        let named = |device: Device| {
            let cpu = self.devices[device.rank].clone();
            let gpu = device.has_gpu.then(|| (cpu.gpu(), device.clone()));
            [(cpu, device)].into_iter().chain(gpu)
        };
        let all = devices.into_iter().flat_map(named);
        Ok(all.filter(|(name, device)| device.rank == MASTER || filters.admit(name)).collect())
    }

    /// A session contacts only visible ranks, so a hung rank that is filtered out cannot block it.
    fn is_visible(&self, rank: Rank, filters: &DeviceFilters) -> bool {
        rank == MASTER || filters.admit_task(&self.devices[rank])
    }

    /// For each rank, whether it is alive, passes `filters` and has a GPU.
    pub fn gpus(&self, filters: &DeviceFilters) -> Result<Vec<bool>> {
        let mut gpus = vec![false; self.devices.len()];
        for (_, device) in self.list_devices(filters, Wait::FOREVER)? {
            gpus[device.rank] = device.has_gpu;
        }
        Ok(gpus)
    }

    /// Starts a thread that serves requests on the master's rank, as other workers do. The caller
    /// must hold a session open, so that this cannot race with stopping the master.
    pub fn start_own_worker(&self) -> Result<()> {
        let mut thread = self.own_server.lock();
        let worker = self.worker.clone();
        if thread.is_none() {
            let new = thread::Builder::new().name("tensorlane-worker".into());
            *thread = Some(new.spawn(|| serve_with(worker)).map_err(tensorlane_base::no_thread)?);
        }
        Ok(())
    }

    /// Stops and joins the thread of `start_own_worker`, if it was started.
    pub fn stop_own_worker(&self) {
        if let Some(thread) = self.own_server.lock().take() {
            // The send fails only if the endpoint is closed, which also ends the thread.
            let _ = self.send_request(MASTER, &Request::Stop).map(|()| thread.join());
        }
    }

    /// Has the master and every worker accept each replacement that has joined.
    #[inline]
    pub fn take_back_workers(&self) -> Result<()> {
        self.endpoint().known_replacements()?.into_iter().try_for_each(|rank| self.take_back(rank))
    }

    #[cold]
    fn take_back(&self, rank: Rank) -> Result<()> {
        let endpoint = self.endpoint();
        let _one_at_a_time = self.taking_back.lock();
        if !endpoint.known_replacements()?.contains(&rank) {
            return Ok(());
        }
        // Nothing that was begun with the old process may wait for the new one.
        self.restarts.note(rank, self.new_id());
        self.steps.abort_on(rank, &state_lost(rank));
        let request = Request::Accept { rank, resets: self.worker.resets() };
        // A worker that cannot be told has gone, and its own replacement will know only this one.
        let tell = |worker| drop(self.send_request(worker, &request));
        (0..endpoint.size()).filter(|it| ![MASTER, rank].contains(it)).for_each(tell);
        if endpoint.try_accept(rank)? {
            tracing::info!(rank, "a worker has restarted");
            tell(rank);
        }
        Ok(())
    }

    /// A new id for a session or a program.
    pub fn new_id(&self) -> u64 {
        self.ids.fetch_add(1, Relaxed)
    }

    pub fn send_request(&self, worker: Rank, request: &Request<'_>) -> Result<()> {
        protocol::send(self.endpoint(), control_key(worker, REQUESTS), request)
    }

    pub fn resolve(
        &self,
        ranks: impl Iterator<Item = Rank>,
        wait: Wait<'_>,
    ) -> Result<Vec<Device>> {
        self.take_back_workers()?;
        self.endpoint().resolve(&Vec::from_iter(ranks.map(Device::name_of)), wait)
    }

    /// If `error` reports a lost rank, prefixes it with that rank's device name.
    #[cold]
    pub fn explain(&self, error: Error) -> Error {
        let gone = error.rank().filter(|_| error.kind() == ErrorKind::Unavailable);
        match gone.and_then(|rank| self.devices.get(rank)) {
            Some(device) => error.context(device),
            None => error,
        }
    }

    /// Each rank's host, NUMA node and cores, for placement. Ranks that are bound to the same CPUs
    /// count an equal share each.
    pub fn sites(&self, filters: &DeviceFilters, wait: Wait<'_>) -> Result<Vec<Site>> {
        let ranks = 0..self.devices.len();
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
