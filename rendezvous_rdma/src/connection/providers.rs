//! A rank's providers, and the regions that each has registered.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::os::fd::RawFd;

use foldhash::{HashMap, HashSet};
use tensorlane_base::{Result, error};
use tensorlane_memory_registry::{Arena, Retired};
use tensorlane_transport::{Capabilities, Event, MessageBuffer, Pinned, Provider};

use crate::job::{Job, MemoryJob, Pin, PinJob, Purpose};

struct Entry {
    provider: Box<dyn Provider>,
    registered: HashSet<u64>,
    pinned: HashMap<u64, Pinned>,
}

pub struct Providers {
    /// In order of preference. There are none once the world is closed.
    all: Vec<Entry>,
    arena: Arena,
    /// Regions larger than this are pinned and freed by jobs.
    slow_from: usize,
    /// How many of the first providers have been tried. The rest need no polling.
    active: usize,
    turn: usize,
    polls_by_system_call: bool,
}

impl Providers {
    pub fn new(providers: Vec<Box<dyn Provider>>, arena: Arena, slow_from: usize) -> Self {
        let entry = |provider| Entry {
            provider,
            registered: HashSet::default(),
            pinned: HashMap::default(),
        };
        let all = providers.into_iter().map(entry).collect();
        Self { all, arena, slow_from, active: 0, turn: 0, polls_by_system_call: false }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Starts to poll a provider.
    pub fn activate(&mut self, index: usize) {
        self.active = self.active.max(index + 1);
        self.polls_by_system_call |= self[index].capabilities().polls_by_system_call;
    }

    /// The index of the first provider that `is_able`.
    pub fn position(&self, is_able: impl Fn(Capabilities) -> bool) -> Option<usize> {
        self.all.iter().position(|entry| is_able(entry.provider.capabilities()))
    }

    pub fn any(&self, is_able: impl Fn(Capabilities) -> bool) -> bool {
        self.position(is_able).is_some()
    }

    #[inline]
    pub fn polls_by_system_call(&self) -> bool {
        self.polls_by_system_call
    }

    /// The next event, and the index of its provider.
    #[inline(always)]
    pub fn poll(&mut self, message: &mut MessageBuffer) -> Option<(usize, Event)> {
        for _ in 0..self.active {
            self.turn = if self.turn + 1 < self.active { self.turn + 1 } else { 0 };
            if let Some(event) = self.all[self.turn].provider.poll(message) {
                return Some((self.turn, event));
            }
        }
        None
    }

    pub fn each(&mut self, mut action: impl FnMut(&mut dyn Provider)) {
        self.all.iter_mut().for_each(|entry| action(&mut *entry.provider));
    }

    pub fn wake_fds(&self) -> Vec<RawFd> {
        self.all.iter().filter_map(|entry| entry.provider.wake_fd()).collect()
    }

    pub fn control_fds(&self) -> Vec<RawFd> {
        self.all.iter().filter_map(|entry| entry.provider.control_fd()).collect()
    }

    /// Their running totals, by `transport.name`.
    pub fn counters(&self) -> impl Iterator<Item = (String, u64)> {
        self.all.iter().flat_map(|Entry { provider, .. }| {
            let transport = provider.transport();
            provider.counters().into_iter().map(move |(name, n)| (format!("{transport}.{name}"), n))
        })
    }

    #[inline]
    pub fn is_registered(&self, index: usize, region: u64) -> bool {
        self.all.get(index).is_some_and(|entry| entry.registered.contains(&region))
    }

    /// What to run with no lock held before registering a region, if that would be slow.
    #[inline]
    pub fn pin_job(&self, index: usize, region: u64) -> Option<PinJob> {
        let entry = self.all.get(index)?;
        if entry.registered.contains(&region) || entry.pinned.contains_key(&region) {
            return None;
        }
        let registrar = entry.provider.registrar()?;
        let region = self.arena.region(region).filter(|it| it.extent().1 > self.slow_from)?;
        Some(PinJob { provider: index, registrar, region })
    }

    /// Keeps a pin for as long as its region. One that is no longer needed comes back.
    pub fn keep_pin(&mut self, pin: Pin) -> Option<Pinned> {
        match self.all.get_mut(pin.provider).filter(|_| self.arena.region(pin.region).is_some()) {
            Some(entry) => entry.pinned.insert(pin.region, pin.pinned),
            None => Some(pin.pinned),
        }
    }

    /// Makes one of the arena's regions known to a provider, on first use.
    #[inline]
    pub fn register(&mut self, index: usize, region: u64) -> Result<()> {
        let entry = &mut self.all[index];
        if !entry.registered.contains(&region) {
            let unknown = || error!(Internal, "region {region} is not in the arena");
            let registered =
                entry.provider.register(&self.arena.region(region).ok_or_else(unknown)?);
            // A pin that failed holds nothing, and the next attempt should make another.
            registered.inspect_err(|_| drop(entry.pinned.remove(&region)))?;
            entry.registered.insert(region);
        }
        Ok(())
    }

    /// Deregisters the regions that the arena has given up, and gives their ids.
    pub fn deregister_retired(&mut self, jobs: &mut VecDeque<Job>) -> Vec<u64> {
        let mut regions = Vec::new();
        for Retired { region, chunk } in self.arena.take_retired() {
            let mut pins = Vec::new();
            for entry in &mut self.all {
                if entry.registered.remove(&region) {
                    entry.provider.deregister(region);
                }
                pins.extend(entry.pinned.remove(&region));
            }
            match chunk {
                Some(chunk) if chunk.bytes().len() > self.slow_from => {
                    self.arena.free_later((pins, chunk));
                    jobs.push_back(Job::Memory(MemoryJob::of(Purpose::Free(self.arena.clone()))));
                }
                _ if !pins.is_empty() => jobs.push_back(Job::Unpin(pins)),
                _ => {}
            }
            regions.push(region);
        }
        regions
    }

    /// Drops the providers, and gives what must be dropped with no lock held.
    pub fn close(&mut self) -> Vec<Pinned> {
        self.active = 0;
        self.all.drain(..).flat_map(|entry| entry.pinned.into_values()).collect()
    }

    pub fn is_closed(&self) -> bool {
        self.all.is_empty()
    }
}

impl Index<usize> for Providers {
    type Output = dyn Provider;

    #[inline]
    fn index(&self, index: usize) -> &Self::Output {
        &*self.all[index].provider
    }
}

impl IndexMut<usize> for Providers {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Self::Output {
        &mut *self.all[index].provider
    }
}
