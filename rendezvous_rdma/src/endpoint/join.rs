//! Joining a job, and building the endpoint's parts.

use std::collections::BTreeSet;
use std::net::{IpAddr, TcpListener};
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::Mutex;
use tensorlane_base::settings::{Broadcast, Job, Meeting};
use tensorlane_base::{Context, Rank, Result, Settings, Wait, no_thread};
use tensorlane_cluster::{Cluster, Collective, HostInfo, Introduction, Ticket, launcher};
use tensorlane_memory_registry::Arena;
use tensorlane_os::{Bell, Origin};
use tensorlane_topology::Host;
use tensorlane_transport::Proofs;

use super::gpu::{GpuChoice, LazyGpu};
use super::handle::{Endpoint, Shared, Threads};
use super::{exit, jobs, transports};
use crate::connection::Config;
use crate::limits;
use crate::machine::Machine;
use crate::progress::{Engine, Service};
use crate::resolver::Resolver;

/// Touching this many new bytes takes a millisecond or two, which is the most to spend under the lock.
const SLOW_FROM: usize = 4 << 20;
/// Fewer than this can break in a row by chance.
const MIN_FRUITLESS_WIRES: usize = 8;

/// How a process comes into its job.
#[expect(clippy::large_enum_variant, reason = "a world has one")]
enum Entry<'a> {
    Join(Introduction),
    Attach(&'a Ticket),
}

impl Endpoint {
    /// Fails if `settings` name a transport that cannot work on this host. A rank that joins without
    /// this check fails when it first uses a peer.
    pub fn check(settings: &Settings) -> Result<()> {
        transports::check(settings)
    }

    /// Joins the job that `settings` describe, or makes a world of one.
    pub fn join(settings: Settings, wait: Wait<'_>) -> Result<Self> {
        transports::check_probes(&settings)?;
        exit::await_closing_worlds(wait.at_most(settings.join_timeout));
        Self::form(settings, Entry::Join(Introduction::default()), wait)
    }

    /// Attaches to the running job that gave `ticket`. Any job that `settings` describe is left alone.
    pub fn attach(ticket: &Ticket, mut settings: Settings, wait: Wait<'_>) -> Result<Self> {
        settings.attach();
        let attempt = || {
            transports::check(&settings)?;
            Self::form(settings, Entry::Attach(ticket), wait)
        };
        attempt().context(|| "attaching")
    }

    /// Joins as `rank` of `size`, which meet through the program's own collective. A rank that could not
    /// read its `settings` takes part in that too.
    pub fn join_through(
        collective: Collective<'_>,
        rank: Rank,
        size: usize,
        settings: Result<Settings>,
        wait: Wait<'_>,
    ) -> Result<Self> {
        let settings = settings.and_then(|mut settings| {
            settings.bootstrap_with_collective(rank, size);
            transports::check(&settings)?;
            transports::check_probes(&settings).map(|()| settings)
        });
        let checked = settings.as_ref().map_err(Clone::clone);
        let introduction = Introduction::through(collective, rank, size, checked)?;
        Self::form(settings?, Entry::Join(introduction), wait)
    }

    fn form(mut settings: Settings, entry: Entry<'_>, wait: Wait<'_>) -> Result<Self> {
        let job = settings.job.as_ref();
        limits::raise_descriptor_limit(job.and_then(|job| job.size).unwrap_or(1));
        let (rank, launcher) = job.map_or((0, None), |job| (job.rank, job.launcher.clone()));
        let bell = Arc::new(Bell::new()?);
        let mut host = Host::examine(&settings)?;
        let mut gpu = GpuChoice::narrow(&mut host, &settings);
        let host_info = HostInfo { host: host.id.clone(), allowance: host.allowance.clone() };
        let on_event = bell.clone().into();
        let cluster = match entry {
            Entry::Join(introduction) => {
                Cluster::join(&settings, introduction, host_info, wait, on_event)
            }
            Entry::Attach(ticket) => Cluster::attach(ticket, &settings, host_info, wait, on_event),
        };
        let cluster = cluster
            .inspect_err(|error| launcher.iter().for_each(|to| launcher::blame(to, rank, error)))?;
        let rank = cluster.rank();
        if rank >= cluster.size() {
            settings.job = Some(Job::new(rank, None, Meeting::Supplied));
        }
        if let Some(job) = &mut settings.job {
            // Some launchers tell it only now.
            job.size = Some(cluster.size());
            limits::raise_descriptor_limit(cluster.size());
        }
        let neighbours = cluster.neighbours();
        let cpus: BTreeSet<_> = neighbours.values().flat_map(|it| &it.cpus).collect();
        let is_crowded = neighbours.len() > cpus.len();
        let arena_limit = limits::arena_limit(&settings, neighbours.len());
        let place = neighbours.range(..rank).count();
        let own_cores = host.own_cores(rank, neighbours.clone());
        let copy_permit = limits::copy_permit(&settings, &own_cores, neighbours.len());
        let mut locality = host.settle(rank, neighbours, settings.bind)?;
        locality.gpu = gpu.settle(&host, locality.gpu.take(), place);
        settings.rdma.beside_gpu = locality.gpu.as_ref().and_then(|gpu| host.nics_beside(gpu));
        if settings.bind.nics {
            settings.rdma.nearest = locality.nics.clone();
        }
        let node = (settings.bind.memory && host.has_numa()).then_some(locality.numa);
        let resolver = Resolver::new(cluster.incarnations());
        let device = resolver.describe(rank, cluster.incarnation_of(rank), locality);
        let mut providers = transports::providers(rank, cluster.addresses(), &settings)?;
        // Otherwise the first connection would open them, under the lock. One host needs none.
        let has_peers = cluster.size() > 1 || rank > 0;
        if has_peers && (cluster.spans_hosts() || settings.transport.is_some()) {
            providers.iter_mut().for_each(|provider| provider.open_devices());
        }
        let size = cluster.size();
        let restarts = cluster.restarts().get(&rank).map_or(0, |&it| it as usize);
        let prove = cluster.prover();
        let config = Config {
            rank,
            size,
            offer_limit: settings.offer_limit,
            patience: settings.transport_timeout(),
            fruitless_wires:
                (settings.transport_timeout().div_duration_f64(settings.link_timeout()) as usize)
                    .max(MIN_FRUITLESS_WIRES),
            by_name: settings.transport.is_some(),
            proofs: Box::new(move |peer| {
                let [ours, theirs] = prove(peer);
                Proofs { ours, theirs }
            }),
            restarts: cluster.restarts(),
            send_window: limits::send_window(&arena_limit),
            slow_from: SLOW_FROM,
        };
        let arena = Arena::new(arena_limit, node, bell.clone().into());
        let machine = Machine::new(config, arena.clone(), providers, device.emit());
        let engine = Arc::new(Engine::new(machine, cluster, bell, settings.spin, is_crowded)?);
        let threads = Threads::new(copy_permit);
        let service = Service::new(engine.clone(), arena.clone(), threads.disposal.clone())?;
        let service = thread::Builder::new().name("tl-service".into()).spawn(|| service.run());
        *threads.service.lock() = Some(service.map_err(no_thread)?);
        let shared = Arc::new(Shared {
            gpu: LazyGpu::new(gpu),
            rank,
            size,
            restarts,
            origin: Origin::here(),
            settings,
            arena,
            engine,
            resolver: Mutex::new(resolver),
            threads,
            closed: OnceLock::new(),
            launcher: Mutex::new(launcher),
        });
        let endpoint = Arc::downgrade(&shared);
        shared.engine.set_dispatcher(move |job, machine| {
            if let Some(shared) = endpoint.upgrade() {
                jobs::dispatch(Self(shared), job, machine);
            }
        });
        // A process that comes late must know of those before it by the time that this returns.
        shared.engine.lock().attend_to_cluster();
        tracing::info!(rank, size, "joined");
        Ok(Self(shared))
    }

    /// Joins a new world of the same ranks, once every rank has called this as often as this one.
    pub fn duplicate(&self, wait: Wait<'_>) -> Result<Self> {
        self.duplicate_with(self.settings().clone(), wait)
    }

    /// As [`duplicate`](Self::duplicate), with other settings, such as another choice of devices.
    pub fn duplicate_with(&self, mut settings: Settings, wait: Wait<'_>) -> Result<Self> {
        let attempt = || {
            // All ranks agree on which barrier this is, even one that has restarted.
            let key = format!(
                "tensorlane/duplicate {:?}",
                self.lock()?.machine.coordinator().next_barrier()
            );
            self.barrier(wait)?;
            let bounded = wait.at_most(self.settings().join_timeout);
            let invitation =
                if self.rank() == 0 { Vec::new() } else { self.get_value(0, &key, bounded)? };
            let parent = Arc::downgrade(&self.0);
            let broadcast: Broadcast = Arc::new(move |text| match text.zip(parent.upgrade()) {
                Some((text, parent)) => {
                    Self(parent).set_value(&key, text.as_bytes(), Wait::FOREVER).map(|()| text)
                }
                None => Ok(String::from_utf8_lossy(&invitation).into()),
            });
            settings.job = self.lock()?.cluster.duplicate(broadcast);
            if let Some(job) = &mut settings.job {
                job.launcher = self.0.launcher.lock().clone();
            }
            // The process is bound already, and two devices cannot write one capture.
            settings.bind.cores = false;
            settings.soft_roce.pcap = None;
            // It needs no closing world's port, and such a world's receiver may be in this call.
            Self::form(settings, Entry::Join(Introduction::default()), wait)
        };
        attempt().context(|| "duplicating the world")
    }

    /// Whether on every rank `other` is the same world, in which that rank has the same number as
    /// here. All ranks must ask, once, and all get the same answer.
    pub fn mirrors(&self, other: Option<&Self>, wait: Wait<'_>) -> Result<bool> {
        const WORLD: &str = "tensorlane/other world";
        const VERDICT: &str = "tensorlane/mirrors";
        let other = other.filter(|it| it.rank() == self.rank() && it.size() == self.size());
        // Rank 0's incarnation tells a world from any other.
        let identity = other.and_then(|it| Some(it.lock().ok()?.cluster.incarnations()[0]));
        let identity = Vec::from_iter(identity.into_iter().flat_map(u64::to_le_bytes));
        self.set_value(WORLD, &identity, wait)?;
        if self.rank() == 0 {
            let mut verdict = !identity.is_empty();
            for rank in 1..self.size() {
                verdict = verdict && self.get_value(rank, WORLD, wait)? == identity;
            }
            self.set_value(VERDICT, &[verdict.into()], wait)?;
        }
        let verdict = self.get_value(0, VERDICT, wait)?;
        // Rank 0 keeps the values, and may close this world next.
        self.barrier(wait).map(|()| verdict == [1])
    }

    /// A socket of the caller's own, at which the other ranks can reach this one.
    pub fn listen(&self) -> Result<TcpListener> {
        let addresses = self.lock()?.cluster.addresses();
        tensorlane_cluster::listen(addresses, self.settings().ports)
    }

    /// Where the other ranks reach this one.
    pub fn ip(&self) -> Result<IpAddr> {
        Ok(self.lock()?.cluster.addresses().main)
    }

    /// Where this rank reaches rank 0.
    pub fn root_ip(&self) -> Result<IpAddr> {
        Ok(self.lock()?.cluster.root_ip())
    }
}
