//! Registering regions on any thread, so that `ibv_reg_mr` and `ibv_dereg_mr` of a large one need
//! not run under the provider's lock.
//!
//! A [`Registration`] is shared by everyone who has asked for it, and the last to drop it
//! deregisters. They are found by region id, which is never reused, and never by address.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use foldhash::HashMap;
use tensorlane_base::Result;
use tensorlane_transport::{Pinned, Region, Registrar};

use super::resources::{MemoryRegion, ProtectionDomain};

/// One region's memory region in one protection domain.
#[derive(Default)]
pub struct Registration {
    memory: OnceLock<MemoryRegion>,
    /// Held during `ibv_reg_mr`, so that a second caller waits and does not lock the pages twice.
    registering: Mutex<()>,
}

impl Registration {
    #[inline]
    pub fn memory(&self) -> &MemoryRegion {
        self.memory.get().expect("only a registration that has succeeded is given out")
    }
}

/// The live registrations of one protection domain.
pub struct Registrations {
    domain: Arc<ProtectionDomain>,
    /// By region id. The lock is never held during a call to libibverbs.
    table: Mutex<HashMap<u64, Weak<Registration>>>,
}

impl Registrations {
    pub fn new(domain: Arc<ProtectionDomain>) -> Arc<Self> {
        Arc::new(Self { domain, table: Mutex::default() })
    }

    /// The registration of `region`. This is quick if someone holds one already.
    pub fn get_or_register(&self, region: &Arc<Region>) -> Result<Arc<Registration>> {
        let registration = self.entry(region.id());
        let registering = lock(&registration.registering);
        if registration.memory.get().is_none() {
            // Registering allocates every page, and pinned pages can no longer be merged.
            region.make_all_huge();
            let memory = MemoryRegion::register(&self.domain, region.clone(), true)?;
            registration.memory.get_or_init(|| memory);
        }
        drop(registering);
        Ok(registration)
    }

    fn entry(&self, region: u64) -> Arc<Registration> {
        let mut table = lock(&self.table);
        if let Some(registration) = table.get(&region).and_then(Weak::upgrade) {
            return registration;
        }
        // Dead entries are removed when the table is full. The room that is then reserved keeps the
        // cost of that constant for each registration.
        if table.len() == table.capacity() {
            table.retain(|_, registration| registration.strong_count() > 0);
            let live = table.len();
            table.reserve(live);
        }
        let registration = Arc::<Registration>::default();
        table.insert(region, Arc::downgrade(&registration));
        registration
    }
}

/// A panic cannot leave either kind of locked state half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Pins regions for one NIC. It does not keep that open: once the provider has been dropped, it pins
/// nothing.
pub struct NicRegistrar(pub Weak<Registrations>);

impl Registrar for NicRegistrar {
    fn pin(&self, region: &Arc<Region>) -> Pinned {
        Box::new(self.0.upgrade().and_then(|nic| nic.get_or_register(region).ok()))
    }
}
