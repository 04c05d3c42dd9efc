//! The regions that are registered, on any thread, with whichever domain is open.
//!
//! A [`Registration`] is shared by all who have asked for it, and the last to drop it deregisters.
//! It outlives domains: each new one gives it a new memory region. They are found by region id,
//! which is never reused, and never by address.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use foldhash::HashMap;
use tensorlane_base::{Result, ensure};

use super::abi::{FI_READ, FI_REMOTE_READ};
use super::domain::{Domain, Keys, MemoryRegion};
use crate::{Pinned, Region, Registrar};

pub struct Registration {
    /// The lock is held during `fi_mr_reg`, so that a second caller waits and does not pin twice.
    memory: Mutex<Option<MemoryRegion>>,
    pub region: Arc<Region>,
}

impl Registration {
    /// Its keys in `domain`, which is the one that is open. This is quick if it has them already.
    pub fn keys(&self, domain: &Arc<Domain>) -> Result<Keys> {
        if self.region.bytes().is_empty() {
            return Ok(Keys::EMPTY);
        }
        let mut memory = lock(&self.memory);
        if let Some(memory) = &*memory {
            return Ok(memory.keys);
        }
        if domain.is_hardware {
            // Registering allocates every page, and pinned pages can no longer be merged.
            self.region.make_all_huge();
        }
        // SAFETY: `memory` is dropped before `region`.
        let new = unsafe { MemoryRegion::register(domain, &self.region, FI_READ | FI_REMOTE_READ) };
        Ok(memory.insert(new?).keys)
    }
}

/// Neither of its locks is held during a call to libfabric.
#[derive(Default)]
pub struct Registry {
    domain: Mutex<Option<Arc<Domain>>>,
    table: Mutex<HashMap<u64, Weak<Registration>>>,
}

impl Registry {
    /// The registration of `region`, which may have no memory region yet.
    pub fn entry(&self, region: &Arc<Region>) -> Result<Arc<Registration>> {
        ensure!(region.device().is_none(), Unimplemented, "ofi cannot register a GPU's memory");
        let mut table = lock(&self.table);
        if let Some(registration) = table.get(&region.id()).and_then(Weak::upgrade) {
            return Ok(registration);
        }
        // Sweeping only when it is full, and then doubling the room, costs a constant for each entry.
        if table.len() == table.capacity() {
            table.retain(|_, it| it.strong_count() > 0);
            let live = table.len();
            table.reserve(live);
        }
        let new = Arc::new(Registration { memory: Mutex::default(), region: region.clone() });
        table.insert(region.id(), Arc::downgrade(&new));
        Ok(new)
    }

    fn all(&self) -> Vec<Arc<Registration>> {
        lock(&self.table).values().filter_map(Weak::upgrade).collect()
    }

    /// Registers every region with a new domain. One that fails is tried again by its next user.
    pub fn enter(&self, domain: &Arc<Domain>) {
        *lock(&self.domain) = Some(domain.clone());
        self.all().iter().for_each(|it| drop(it.keys(domain)));
    }

    /// Closes every memory region of `domain`. It waits for those that other threads are making or
    /// closing, each of which holds a reference.
    pub fn leave(&self, mut domain: Arc<Domain>) -> Domain {
        lock(&self.domain).take();
        loop {
            self.all().iter().for_each(|it| drop(lock(&it.memory).take()));
            match Arc::try_unwrap(domain) {
                Ok(domain) => return domain,
                Err(shared) => domain = shared,
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Once the provider has been dropped, it pins nothing.
pub struct Pinner(pub Weak<Registry>);

impl Registrar for Pinner {
    fn pin(&self, region: &Arc<Region>) -> Pinned {
        let pin = |registry: Arc<Registry>| {
            let registration = registry.entry(region).ok()?;
            // If there is none, the next one will find the entry.
            let domain = lock(&registry.domain).clone();
            domain.map(|domain| registration.keys(&domain)).transpose().ok()?;
            Some(registration)
        };
        Box::new(self.0.upgrade().and_then(pin))
    }
}

/// A panic cannot leave any of this module's locked state half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
