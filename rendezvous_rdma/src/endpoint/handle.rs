//! The endpoint, and what its calls share.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tensorlane_base::{Cancel, Error, ErrorKind, Rank, Result, Settings, Wait, ensure};
use tensorlane_cluster::launcher;
use tensorlane_gpu::CudaEvent;
use tensorlane_memory_registry::{Arena, MemoryUsage};
use tensorlane_os::Origin;
use tensorlane_tensor::{Allocator, BufferMut, CopyPermit};

use super::gpu::{LazyGpu, LocalGpu};
use crate::connection::{Connection, Route};
use crate::job::StagingRequest;
use crate::key::{Channel, Key, StepId};
use crate::machine::Goal;
use crate::progress::{Engine, JobQueue, Locked};
use crate::resolver::Resolver;

/// A rank's end of every transfer in one world. Clones share it, and it runs until
/// [`close`](Self::close). A process may have any number.
#[derive(Clone)]
pub struct Endpoint(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub rank: Rank,
    pub size: usize,
    /// How many processes had this rank before this one.
    pub restarts: usize,
    pub origin: Origin,
    pub settings: Settings,
    pub arena: Arena,
    pub engine: Arc<Engine>,
    pub resolver: Mutex<Resolver>,
    pub gpu: LazyGpu,
    pub threads: Threads,
    /// What the first `close` came to. Any other waits here for it.
    pub closed: OnceLock<Result<()>>,
    /// Taken when the launcher has been told of a failure.
    pub launcher: Mutex<Option<String>>,
}

/// All but the service thread start when they first have work.
pub(super) struct Threads {
    pub service: Mutex<Option<JoinHandle<()>>>,
    pub memory: JobQueue,
    pub connecting: JobQueue,
    /// The helpers of large copies belong to the process, and end when no world permits them.
    pub copy_permit: Mutex<Option<CopyPermit>>,
    pub callbacks: JobQueue,
    pub wakers: JobQueue,
    /// Dropping a caller's buffer runs its code, which may block or drop the last handle on the world.
    pub disposal: Arc<JobQueue>,
    /// The GPU's copy threads are two, since a staged read waits for a peer's answers.
    pub gpu_reads: JobQueue,
    pub gpu_answers: JobQueue,
    /// Keeps callers' GPU arrays until our copies of them have finished.
    pub gpu_releases: JobQueue,
    /// Watches `gpu_events`, which started receives wait for.
    pub gpu_watches: JobQueue,
    pub gpu_events: Mutex<Vec<(Arc<CudaEvent>, Waker)>>,
    /// The staging requests that `gpu_answers` has yet to answer.
    pub staging_requests: Mutex<Vec<StagingRequest>>,
    /// Ends the waits of the GPU's copy threads.
    pub stopping: Cancel,
}

impl Threads {
    /// So many large allocations or copies may be under way before one waits for another.
    const MEMORY_THREADS: usize = 4;
    /// Connecting a queue pair can block for a second, while its neighbour is resolved.
    const CONNECTING_THREADS: usize = 8;

    pub fn new(copy_permit: CopyPermit) -> Self {
        Self {
            service: Mutex::default(),
            memory: JobQueue::new("tl-memory", Self::MEMORY_THREADS),
            connecting: JobQueue::new("tl-connect", Self::CONNECTING_THREADS).retiring(),
            copy_permit: Mutex::new(Some(copy_permit)),
            callbacks: JobQueue::new("tl-callback", 1),
            wakers: JobQueue::new("tl-wake", 1),
            disposal: Arc::new(JobQueue::new("tl-drop", 1)),
            gpu_reads: JobQueue::new("tl-gpu-read", 1),
            gpu_answers: JobQueue::new("tl-gpu-serve", 1),
            gpu_releases: JobQueue::new("tl-gpu-release", 1),
            gpu_watches: JobQueue::new("tl-gpu-watch", 1),
            gpu_events: Mutex::default(),
            staging_requests: Mutex::default(),
            stopping: Cancel::new(),
        }
    }
}

impl Endpoint {
    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.0.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.size
    }

    /// The figures of this rank's arena.
    pub fn memory_usage(&self) -> MemoryUsage {
        self.0.arena.usage()
    }

    /// What this rank joined with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Its own and its transports' running totals; none after closing, or in a forked child.
    pub fn counters(&self) -> BTreeMap<String, u64> {
        let Ok(state) = self.lock() else { return BTreeMap::new() };
        let mut all = state.machine.counters();
        all.insert("cluster.reconnections".into(), state.cluster.reconnections());
        drop(state);
        let MemoryUsage { in_use, peak, reserved, .. } = self.memory_usage();
        let arena = [("arena.in_use", in_use), ("arena.peak", peak), ("arena.reserved", reserved)];
        all.extend(arena.map(|(name, bytes)| (name.into(), bytes as u64)));
        all.extend(self.0.gpu.if_open().into_iter().flat_map(LocalGpu::counters));
        all
    }

    /// This rank's registered memory. Allocating from the endpoint itself tries harder.
    pub fn arena(&self) -> &Arena {
        &self.0.arena
    }

    /// This rank's GPU, which is opened the first time.
    pub fn gpu(&self) -> Result<&LocalGpu> {
        self.check_origin()?;
        self.0.gpu.if_open().map_or_else(|| self.open_gpu(), Ok).map_err(|why| self.lacks_gpu(why))
    }

    /// The CUDA ordinal of that GPU, or of the one that it would now open.
    pub fn gpu_ordinal(&self) -> Result<usize> {
        self.check_origin()?;
        self.0.gpu.ordinal().map_err(|why| self.lacks_gpu(why))
    }

    fn lacks_gpu(&self, why: Error) -> Error {
        why.context(format_args!("rank {} has no GPU to use", self.rank()))
    }

    /// Makes a caller's memory registered memory: now with the providers that are in use, and with
    /// others when they first are.
    pub fn adopt(&self, buffer: BufferMut) -> Result<BufferMut> {
        self.check_origin()?;
        // NICs reject zero-length registrations.
        let buffer = if buffer.is_empty() { self.allocate(0)? } else { self.0.arena.adopt(buffer) };
        let Some(place) = buffer.place() else { return Ok(buffer) };
        let mut state = self.lock()?;
        let transfers = &state.machine.transfers;
        let connected = transfers.peers.iter().filter(|it| it.is_healthy()).map(|it| it.provider());
        let providers =
            BTreeSet::from_iter(connected.chain(transfers.context.config.by_name.then_some(0)));
        providers.iter().for_each(|&provider| state.pin(provider, place.region));
        let transfers = &mut state.machine.transfers;
        transfers.check_rank(self.rank())?;
        providers
            .into_iter()
            .try_for_each(|it| transfers.context.providers.register(it, place.region))?;
        drop(state);
        Ok(buffer)
    }

    /// Connects to `peer` if need be, and says by what.
    pub fn route(&self, peer: Rank, wait: Wait<'_>) -> Result<Route> {
        let mut state = self.lock()?;
        loop {
            match state.machine.route(peer).map_err(|error| self.blame(error))? {
                Some(route) => return Ok(route),
                None => state.wait(Goal::Route(peer), wait)?,
            }
        }
    }

    /// The routes to the peers that are connected now. It connects to no other.
    pub fn routes(&self) -> Result<BTreeMap<Rank, Route>> {
        let transfers = &self.lock()?.machine.transfers;
        let route = |it: &Connection| Some((it.id().rank, it.route(&transfers.context)?));
        Ok(transfers.peers.iter().filter_map(route).collect())
    }

    /// Whether any of this rank's providers maps the memory of peers on its host.
    pub fn may_map_peers(&self) -> Result<bool> {
        Ok(self.lock()?.machine.transfers.context.providers.any(|it| it.maps_peer_memory))
    }

    /// For each path to a connected `peer` that is not used, why not. `None` while some are being tried.
    pub fn troubles(&self, peer: Rank) -> Result<Option<Vec<String>>> {
        let transfers = &self.lock()?.machine.transfers;
        transfers.check_rank(peer)?;
        Ok(match transfers.peers.of_rank(peer).filter(|it| it.is_healthy()) {
            Some(connection) => transfers.context.providers[connection.provider()].troubles(peer),
            None => Some(Vec::new()),
        })
    }

    /// The id of a new step issued by this rank.
    pub fn new_step(&self) -> Result<StepId> {
        Ok(self.lock()?.machine.queues.steps.issue())
    }

    /// Fails the step's present and future calls with `error`, here and on the ranks in `tell`.
    pub fn abort_step(&self, step: StepId, error: Error, tell: &[Rank]) {
        self.lock().into_iter().for_each(|mut it| it.machine.abort_step(step, &error, tell));
    }

    /// Every rank that there has been, attached ones included, is below this.
    pub fn rank_limit(&self) -> Result<Rank> {
        Ok(self.lock()?.machine.transfers.peers.limit())
    }

    /// Whether `rank` was attached, and has gone.
    pub fn has_detached(&self, rank: Rank) -> Result<bool> {
        Ok(rank >= self.size() && self.lock()?.machine.transfers.peers.has_ended(rank))
    }

    /// The channel of the group with this name and these ranks. It is another once a replacement of one of
    /// them has been accepted, and for other attached processes. With a `title` it becomes one of the
    /// user's groups, which fail if a member is replaced, and whose calls can be part of a circle of waits.
    pub fn group_channel(&self, name: &str, ranks: &[Rank], title: Option<&str>) -> Result<StepId> {
        let machine = &mut self.lock()?.machine;
        let turnover = machine.coordinator().turnover();
        let processes = ranks.iter().map(|&rank| (rank, turnover.restarts_of(rank)));
        let newcomers = processes.filter(|&(rank, restarts)| rank >= self.size() || restarts > 0);
        let newcomers = BTreeSet::from_iter(newcomers);
        let has_attached = ranks.iter().any(|&rank| rank >= self.size());
        let hash = Sha256::digest(format!("{newcomers:?} {name}"));
        let hash = u64::from_le_bytes(*hash.first_chunk().expect("a digest has 32 bytes"));
        let channel = StepId::of_group(hash, has_attached);
        title.inspect(|&it| machine.queues.steps.name_group(channel, it.into(), ranks));
        Ok(channel)
    }

    /// Fails with the first cause if the step has been aborted.
    pub fn check_step(&self, step: StepId) -> Result<()> {
        self.lock()?.machine.queues.steps.check(step)
    }

    /// Frees what is left of every step before `floor` in its series, and declines
    /// whatever still comes for them. Those in `spared`, which is in order, go on.
    pub fn retire_steps(&self, floor: StepId, spared: &[StepId]) {
        self.lock()
            .into_iter()
            .for_each(|mut state| state.machine.receiver().retire_steps(floor, spared));
    }

    /// Whether this is a forked child of the process that joined.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.origin.is_inherited()
    }

    /// Fails in a forked child.
    #[inline]
    pub fn check_origin(&self) -> Result<()> {
        ensure!(
            !self.is_inherited(),
            FailedPrecondition,
            "a forked child cannot use its parent's job"
        );
        Ok(())
    }

    #[inline]
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.check_origin().map(|()| self.0.engine.lock())
    }

    /// Tells the launcher, once, that an error on its way to the caller is the loss of another rank.
    #[cold]
    pub fn blame(&self, error: Error) -> Error {
        let is_of_member = error.rank().is_none_or(|rank| rank < self.size());
        if error.kind() == ErrorKind::Unavailable && is_of_member && !self.is_inherited() {
            self.0.launcher.lock().take().inspect(|to| launcher::blame(to, self.rank(), &error));
        }
        error
    }

    #[cold]
    pub(super) fn send_error(&self, key: Key<'_>, error: Error) -> Error {
        self.explain(key, format_args!("sending '{:.80}' to rank {}", key.name, key.peer), error)
    }

    #[cold]
    pub(super) fn receive_error(&self, key: Key<'_>, error: Error) -> Error {
        self.explain(key, key, self.with_unreceived(key, error))
    }

    /// The usual cause of a tensor that never comes is a misspelt name.
    fn with_unreceived(&self, key: Key<'_>, error: Error) -> Error {
        let never_came =
            matches!(error.kind(), ErrorKind::DeadlineExceeded | ErrorKind::Unavailable);
        let may_list = never_came && key.channel == Channel::User;
        let list = || self.lock().ok()?.machine.queues.list_unreceived(key);
        let Some(names) = may_list.then(list).flatten() else { return error };
        let sender = if key.peer == Key::ANY_PEER { "ranks have" } else { "that rank has" };
        error.with_note(format_args!("{sender} sent {names}, which nobody has received"))
    }

    /// The runtime's own names mean nothing to a user, so its errors stay as they are.
    fn explain(&self, key: Key<'_>, what: impl Display, error: Error) -> Error {
        let users = matches!(key.channel, Channel::User | Channel::Publish(_));
        self.blame(if users { error.context(what) } else { error })
    }
}

/// Registered memory, which can be sent with no copy.
impl Allocator for Endpoint {
    #[inline]
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        self.0.arena.allocate(len).or_else(|_| {
            // Releases may have arrived that nobody has looked at yet.
            let mut state = self.lock()?;
            state.catch_up_on_wire();
            // A chunk that the arena has just given up counts against the process's limits until the
            // providers have let go of it too.
            state.machine.handle_control();
            drop(state);
            self.0.arena.free_retired();
            self.0.arena.allocate(len)
        })
    }
}
