//! Joining a job, and building the endpoint's parts.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::Mutex;
use tensorlane_base::{Result, Settings, Wait};
use tensorlane_cluster::{Cluster, Lodging, launcher};
use tensorlane_memory_registry::Arena;
use tensorlane_os::{Bell, Origin};
use tensorlane_topology::Host;
use tensorlane_verbs::Proofs;

use super::progress::Engine;
use super::service::Service;
use super::{Endpoint, Shared, gpu, limits, transports};
use crate::machine::{Config, Machine};
use crate::resolver::Resolver;

impl Endpoint {
    /// Fails if `settings` name a transport that cannot work on this host. A rank that joins without
    /// this check fails when it first uses a peer.
    pub fn check(settings: &Settings) -> Result<()> {
        transports::check(settings)
    }

    /// Joins the job that `settings` describe, or makes a world of one.
    pub fn join(mut settings: Settings, wait: Wait<'_>) -> Result<Self> {
        transports::check_probes(&settings)?;
        let job = settings.job.as_ref();
        let (rank, launcher) = job.map_or((0, None), |job| (job.rank, job.launcher.clone()));
        let bell = Arc::new(Bell::new()?);
        let host = Host::examine(&settings)?;
        let lodging = Lodging { host: host.id.clone(), allowance: host.allowance.clone() };
        let cluster =
            Cluster::join(&settings, lodging, wait, bell.clone().into()).inspect_err(|error| {
                launcher.iter().for_each(|to| launcher::blame(to, rank, error));
            })?;
        let neighbours = cluster.neighbours();
        let cpus: BTreeSet<_> = neighbours.values().flat_map(|it| &it.cpus).collect();
        let is_crowded = neighbours.len() > cpus.len();
        let arena_limit = limits::arena_limit(&settings, neighbours.len());
        let place = neighbours.range(..rank).count();
        let mut locality = host.settle(rank, neighbours, settings.bind)?;
        if host.machine.gpus.is_empty() {
            locality.gpu = gpu::unlisted(place);
        }
        let gpu_address = locality.gpu.clone().map(|address| (address, place));
        if settings.bind.nics {
            settings.rdma.nearest = locality.nics.clone();
        }
        let node = (settings.bind.memory && host.has_numa()).then_some(locality.numa);
        let resolver = Resolver::new(cluster.incarnations());
        let device = resolver.describe(rank, locality);
        let providers = transports::providers(rank, cluster.ip(), &settings)?;
        let (size, prove) = (cluster.size(), cluster.prover());
        let config = Config {
            rank,
            size,
            offer_limit: settings.offer_limit,
            by_name: settings.transport.is_some(),
            proofs: Box::new(move |peer| Proofs {
                ours: prove(rank, peer),
                theirs: prove(peer, rank),
            }),
            description: device.emit(),
        };
        let arena = Arena::new(arena_limit, node, bell.clone().into());
        let machine = Machine::new(config, arena.clone(), providers);
        let engine = Arc::new(Engine::new(machine, cluster, bell, settings.spin, is_crowded)?);
        let service = Service::new(engine.clone(), arena.clone())?;
        let service = thread::Builder::new().name("tl-service".into()).spawn(|| service.run())?;
        let shared = Arc::new(Shared {
            gpu_address,
            gpu: OnceLock::new(),
            rank,
            size,
            origin: Origin::here(),
            settings,
            arena,
            engine,
            resolver: Mutex::new(resolver),
            service: Mutex::new(Some(service)),
            closed: OnceLock::new(),
            launcher: Mutex::new(launcher),
        });
        shared.engine.porters.serve(&shared);
        tracing::info!(rank, size, "joined");
        Ok(Self(shared))
    }
}
