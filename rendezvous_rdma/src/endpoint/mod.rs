//! The machine behind a lock, for any number of threads.

mod backpressure;
mod close;
mod conclude;
mod coordination;
mod devices;
mod disposal;
mod exchange;
mod exit;
mod fetch;
mod gpu;
mod inbox;
mod join;
mod lease;
mod limits;
mod pending;
mod progress;
mod service;
mod sets;
mod transfer;
mod transports;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tensorlane_base::{Error, ErrorKind, Rank, Result, Settings, Wait, ensure};
use tensorlane_cluster::launcher;
use tensorlane_memory_registry::{Arena, MemoryUsage};
use tensorlane_os::Origin;
use tensorlane_tensor::{Allocator, BufferMut, Place};

pub use self::backpressure::Backpressure;
pub use self::exit::close_before_exit;
pub use self::fetch::{Selection, Target};
pub use self::gpu::{Delivery, GpuPath, LocalGpu};
pub use self::inbox::Inbox;
pub use self::lease::Lease;
pub use self::pending::{Landing, Pending};
pub use self::progress::Awaited;
use self::progress::{Engine, Locked};
pub use self::sets::SetLease;
#[cfg(feature = "fuzz")]
pub use self::sets::{check as check_manifest, seeds as manifest_seeds};
pub use self::transfer::Take;
use crate::key::{Channel, StepId};
use crate::machine::{Goal, Route};
use crate::resolver::Resolver;

/// A rank's end of every transfer. Clones share it, and it runs until [`close`](Self::close).
#[derive(Clone)]
pub struct Endpoint(Arc<Shared>);

struct Shared {
    rank: Rank,
    size: usize,
    origin: Origin,
    settings: Settings,
    arena: Arena,
    engine: Arc<Engine>,
    resolver: Mutex<Resolver>,
    /// The PCI address of its GPU, and that GPU once it has been asked for.
    /// With this rank's place among its host's.
    gpu_address: Option<(String, usize)>,
    gpu: OnceLock<Result<LocalGpu>>,
    service: Mutex<Option<JoinHandle<()>>>,
    /// What the first `close` came to. Any other waits here for it.
    closed: OnceLock<Result<()>>,
    /// Taken when the launcher has been told of a failure.
    launcher: Mutex<Option<String>>,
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
        let Ok(mut all) = self.lock().map(|state| state.machine.counters()) else {
            return BTreeMap::new();
        };
        let MemoryUsage { in_use, peak, reserved, .. } = self.memory_usage();
        let arena = [("arena.in_use", in_use), ("arena.peak", peak), ("arena.reserved", reserved)];
        all.extend(arena.map(|(name, bytes)| (name.into(), bytes as u64)));
        all.extend(self.opened_gpu().into_iter().flat_map(LocalGpu::counters));
        all
    }

    /// Whether `place` is in this rank's registered memory.
    pub fn is_registered(&self, place: Place) -> bool {
        self.0.arena.home(Some(place)).is_some()
    }

    /// Makes a caller's memory registered memory.
    pub fn adopt(&self, buffer: BufferMut) -> Result<BufferMut> {
        self.check_origin()?;
        // No device registers nothing.
        let buffer = if buffer.is_empty() { self.allocate(0)? } else { self.0.arena.adopt(buffer) };
        let register = |place: Place| self.lock()?.machine.register_early(place.region);
        buffer.place().map_or(Ok(()), register).map(|()| buffer)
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

    /// Why each path to a connected `peer` that is left out is, or `None` while some are being tried.
    pub fn troubles(&self, peer: Rank) -> Result<Option<Vec<String>>> {
        self.lock()?.machine.troubles(peer)
    }

    /// The id of a new step issued by this rank.
    pub fn new_step(&self) -> Result<StepId> {
        Ok(self.lock()?.machine.new_step())
    }

    /// Fails the step's present and future calls with `error`, here and on the ranks in `tell`.
    pub fn abort_step(&self, step: StepId, error: Error, tell: &[Rank]) {
        self.lock().into_iter().for_each(|mut it| it.machine.abort_step(step, error.clone(), tell));
    }

    /// Says that a step is one of the user's groups, whose calls can be part of a circle of waits.
    pub fn name_group(&self, step: StepId, title: String) -> Result<()> {
        self.lock()?.machine.group_titles.insert(step, title);
        Ok(())
    }

    /// Fails with the first cause if the step has been aborted.
    pub fn check_step(&self, step: StepId) -> Result<()> {
        self.lock()?.machine.check_step(Channel::Step(step))
    }

    /// Frees what is left of every step before `floor` in its series, and declines
    /// whatever still comes for them. Those in `spared`, which is in order, go on.
    pub fn retire_steps(&self, floor: StepId, spared: &[StepId]) {
        self.lock().into_iter().for_each(|mut state| state.machine.retire_steps(floor, spared));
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
    fn lock(&self) -> Result<Locked<'_>> {
        self.check_origin().map(|()| self.0.engine.lock())
    }

    /// Tells the launcher, once, that an error on its way to the caller is the loss of another rank.
    #[cold]
    fn blame(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Unavailable && !self.is_inherited() {
            self.0.launcher.lock().take().inspect(|to| launcher::blame(to, self.rank(), &error));
        }
        error
    }
}

/// Registered memory, which can be sent with no copy.
impl Allocator for Endpoint {
    #[inline]
    fn allocate(&self, len: usize) -> Result<BufferMut> {
        self.0.arena.allocate(len).or_else(|_| {
            // Releases may have arrived that nobody has looked at yet.
            let mut state = self.lock()?;
            state.catch_up();
            // A chunk that the arena has just given up counts against the process's limits until the
            // providers have let go of it too.
            state.machine.handle_control();
            drop(state);
            self.0.arena.allocate(len)
        })
    }
}
