//! A provider's one endpoint, the regions that are registered with it, and its replacement by the
//! next generation. A generation shares no key, socket or operation with the one before.

use std::sync::{Arc, Mutex, TryLockError};
use std::time::Duration;

use foldhash::HashMap;
use tensorlane_base::{Context, Error, Result, error};
use tensorlane_os::Bell;
use tensorlane_tensor::Place;

use super::domain::Keys;
use super::endpoint::{Endpoint, LAST_CLOSE};
use super::frame::Location;
use super::info::Info;
use super::registry::{Pinner, Registration, Registry, lock};
use super::select::{Candidate, Wishes};
use crate::{Region, Registrar, Task};

/// The domain that a rank uses.
pub struct Choice {
    pub info: Info,
    pub candidate: Candidate,
}

impl Choice {
    /// Loads libfabric, and asks it.
    pub fn make(wishes: &Wishes) -> Result<Self> {
        let mut all = Info::list()?;
        let mut candidates = Vec::from_iter(all.iter().map(Info::candidate));
        let index = wishes.choose(&candidates)?;
        Ok(Self { info: all.swap_remove(index), candidate: candidates.swap_remove(index) })
    }

    pub fn describe(&self) -> String {
        format!("libfabric {}, {}", self.info.library().version, self.candidate)
    }

    pub fn open(&self, peers: usize, registry: &Arc<Registry>) -> Result<Endpoint> {
        Endpoint::open(&self.info, peers, registry).context(|| self.describe())
    }
}

enum Phase {
    /// No endpoint has been opened yet.
    Unopened,
    Open,
    /// The endpoint is to be closed, and is only finishing what is in flight.
    Draining,
    /// A task has it.
    Replacing(Arc<Mutex<Replacement>>),
    /// The next one could not be opened.
    Closed,
    /// It could not be closed.
    Lost(Error),
}

/// The task holds the lock on this while it works.
#[derive(Default)]
struct Replacement {
    /// The old endpoint, and then the new one.
    endpoint: Option<Endpoint>,
    outcome: Option<Outcome>,
}

pub enum Outcome {
    Replaced,
    /// The old endpoint is closed, and there is no new one.
    Closed(Error),
    /// The old endpoint may still be reading, and being read.
    Lost(Error),
}

struct Registered {
    registration: Arc<Registration>,
    /// They are valid while there is an endpoint.
    keys: Keys,
}

pub struct Port {
    wishes: Wishes,
    peers: usize,
    /// How long an endpoint that is being replaced may take to close.
    close_limit: Duration,
    choice: Option<Arc<Choice>>,
    phase: Phase,
    endpoint: Option<Endpoint>,
    /// Every earlier generation has been closed.
    generation: u64,
    registry: Arc<Registry>,
    regions: HashMap<u64, Registered>,
}

impl Port {
    pub fn new(
        wishes: Wishes,
        peers: usize,
        close_limit: Duration,
        choice: Option<Choice>,
    ) -> Self {
        Self {
            wishes,
            peers,
            close_limit,
            choice: choice.map(Arc::new),
            phase: Phase::Unopened,
            endpoint: None,
            generation: 0,
            registry: Arc::default(),
            regions: HashMap::default(),
        }
    }

    /// Opens the first endpoint if that is still to be done, and then says true.
    pub fn start(&mut self) -> Result<bool> {
        match &self.phase {
            Phase::Unopened => {}
            Phase::Lost(error) => return Err(error.clone()),
            _ => return Ok(false),
        }
        let choice = match self.choice.take() {
            Some(choice) => choice,
            None => Arc::new(Choice::make(&self.wishes)?),
        };
        self.endpoint = Some(self.choice.insert(choice).open(self.peers, &self.registry)?);
        self.phase = Phase::Open;
        Ok(true)
    }

    pub fn choice(&self) -> Option<&Choice> {
        self.choice.as_deref()
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// It may be draining.
    #[inline]
    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.endpoint.as_ref()
    }

    #[inline]
    pub fn endpoint_mut(&mut self) -> Option<&mut Endpoint> {
        self.endpoint.as_mut()
    }

    /// Where peers reach us, if the endpoint takes new work.
    pub fn location(&self) -> Option<Location> {
        let endpoint = self.endpoint.as_ref().filter(|_| self.is_open())?;
        Some(Location { generation: self.generation, name: endpoint.name().to_vec() })
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    #[inline]
    pub fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Draining)
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed)
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.phase, Phase::Lost(_))
    }

    pub fn registrar(&self) -> Arc<dyn Registrar> {
        Arc::new(Pinner(Arc::downgrade(&self.registry)))
    }

    /// With no endpoint, the region waits for the next.
    pub fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        let registration = self.registry.entry(region)?;
        let keys = self.endpoint.as_ref().map(|it| registration.keys(it.domain())).transpose()?;
        let keys = keys.unwrap_or(Keys::EMPTY);
        self.regions.insert(region.id(), Registered { registration, keys });
        Ok(())
    }

    /// Says whether the region was registered.
    pub fn deregister(&mut self, region: u64) -> bool {
        self.regions.remove(&region).is_some()
    }

    #[inline]
    pub fn keys(&self, region: u64) -> Option<Keys> {
        self.regions.get(&region).map(|it| it.keys)
    }

    /// The address of `len` bytes at `place` and their keys, if they lie in a registered region.
    #[inline]
    pub fn locate(&self, place: Place, len: usize) -> Result<(*mut u8, Keys)> {
        let holds = |it: &&Registered| {
            place
                .offset
                .checked_add(len)
                .is_some_and(|end| end <= it.registration.region.bytes().len())
        };
        let found = self.regions.get(&place.region).filter(holds).ok_or_else(unregistered)?;
        let start = found.registration.region.bytes().cast::<u8>().as_ptr();
        Ok((start.wrapping_add(place.offset), found.keys))
    }

    /// Has the endpoint take no new work, because it is to be replaced.
    pub fn drain(&mut self) {
        if matches!(self.phase, Phase::Open | Phase::Closed) {
            self.phase = Phase::Draining;
        }
    }

    /// Gives up the endpoint to a task, which closes it, opens the next and rings `bell`.
    pub fn replace(&mut self, bell: Arc<Bell>) -> Option<Task> {
        let choice = self.choice.clone()?;
        let registry = self.registry.clone();
        let peers = self.peers;
        let limit = self.close_limit;
        let shared = Replacement { endpoint: self.endpoint.take(), outcome: None };
        let shared = Arc::new(Mutex::new(shared));
        self.phase = Phase::Replacing(shared.clone());
        Some(Box::new(move || {
            let mut replacement = lock(&shared);
            if replacement.outcome.is_some() {
                return;
            }
            let closed =
                replacement.endpoint.take().map_or(Ok(()), |it| it.close(&registry, limit));
            replacement.outcome = Some(match closed.map(|()| choice.open(peers, &registry)) {
                Err(error) => Outcome::Lost(error),
                Ok(Err(error)) => Outcome::Closed(error),
                Ok(Ok(endpoint)) => {
                    replacement.endpoint = Some(endpoint);
                    Outcome::Replaced
                }
            });
            drop(replacement);
            bell.ring();
        }))
    }

    /// Takes the result of that task, once it has ended.
    pub fn adopt(&mut self) -> Option<Outcome> {
        let Phase::Replacing(shared) = &self.phase else { return None };
        let mut replacement = match shared.try_lock() {
            Ok(replacement) => replacement,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        let mut outcome = replacement.outcome.take()?;
        self.endpoint = replacement.endpoint.take();
        drop(replacement);
        if let Err(error) = self.refresh_keys() {
            // Nothing has been posted to it, and no peer knows its name.
            outcome = self.close().map_or_else(Outcome::Lost, |()| Outcome::Closed(error));
        }
        self.phase = match &outcome {
            Outcome::Replaced => Phase::Open,
            Outcome::Closed(_) => Phase::Closed,
            Outcome::Lost(error) => Phase::Lost(error.clone()),
        };
        self.generation += u64::from(!self.is_lost());
        Some(outcome)
    }

    /// The task has registered all but the regions that came at its very end.
    fn refresh_keys(&mut self) -> Result<()> {
        let Some(endpoint) = &self.endpoint else { return Ok(()) };
        for region in self.regions.values_mut() {
            region.keys = region.registration.keys(endpoint.domain())?;
        }
        Ok(())
    }

    /// Closes whichever endpoint there is, after waiting for a task that has begun. If that fails,
    /// the regions are leaked.
    pub fn close(&mut self) -> Result<()> {
        let mut earlier = Ok(());
        match std::mem::replace(&mut self.phase, Phase::Closed) {
            Phase::Lost(error) => earlier = Err(error),
            Phase::Replacing(shared) => {
                let mut replacement = lock(&shared);
                self.endpoint = self.endpoint.take().or(replacement.endpoint.take());
                // An outcome keeps a task that has not begun from doing anything.
                if let Some(Outcome::Lost(error)) = replacement.outcome.replace(Outcome::Replaced) {
                    earlier = Err(error);
                }
            }
            _ => {}
        }
        let closed =
            self.endpoint.take().map_or(earlier, |it| it.close(&self.registry, LAST_CLOSE));
        closed.inspect_err(|_| std::mem::forget(std::mem::take(&mut self.regions)))
    }
}

#[cold]
pub fn unregistered() -> Error {
    error!(Internal, "a read's destination is not registered")
}
