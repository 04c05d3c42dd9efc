//! A provider's open devices, and the regions that are registered with them.
//!
//! Registering pins memory once for each device, so one outside the rank's share of the host is left
//! idle until a rail needs it.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tensorlane_base::{Context, Result};
use tensorlane_transport::{Pinned, Region, Registrar};

use super::device::{Device, RemoteKey};

/// The most bytes that a probe reads. The probe buffer is twice as long: peers read its first half,
/// and our own probes land in its second.
pub const PROBE_LEN: usize = 4096;

/// There are none until the provider has started.
#[derive(Default)]
pub struct Devices {
    devices: Vec<Box<dyn Device>>,
    /// The indexes of those that have every region registered.
    active: Vec<usize>,
    /// By device, what is left of its `shared_reads`.
    pub spare_reads: Vec<usize>,
    regions: HashMap<u64, Registered>,
    /// The id of the region that probes read and land in.
    probe_buffer: u64,
    registrar: Option<Arc<Registrars>>,
}

pub struct Registered {
    /// The devices keep it alive.
    region: Weak<Region>,
    pub is_on_gpu: bool,
    pub len: usize,
    /// By device.
    pub keys: Vec<Option<RemoteKey>>,
}

/// Pins regions for the devices that are active.
struct Registrars {
    all: Vec<Arc<dyn Registrar>>,
    /// A bit for each.
    active: AtomicU32,
}

impl Registrar for Registrars {
    fn pin(&self, region: &Arc<Region>) -> Pinned {
        let active = self.active.load(Relaxed);
        let registrars = self.all.iter().enumerate().filter(|(index, _)| active >> index & 1 == 1);
        Box::new(Vec::from_iter(registrars.map(|(_, registrar)| registrar.pin(region))))
    }
}

impl Devices {
    /// Activates the near ones, with a probe buffer that stays for as long as they are open.
    pub fn new(devices: Vec<Box<dyn Device>>) -> Result<Self> {
        let buffer = Arc::new(Region::private(2 * PROBE_LEN)?);
        let registrars: Option<_> = devices.iter().map(|device| device.registrar()).collect();
        let mut this = Self {
            spare_reads: devices.iter().map(|device| device.port().shared_reads).collect(),
            devices,
            active: Vec::new(),
            regions: HashMap::default(),
            probe_buffer: buffer.id(),
            registrar: registrars.map(|all| Arc::new(Registrars { all, active: 0.into() })),
        };
        this.register(&buffer)?;
        for index in 0..this.devices.len() {
            if this.devices[index].port().is_near {
                this.activate(index)?;
            }
        }
        Ok(this)
    }

    #[inline]
    pub fn all(&self) -> &[Box<dyn Device>] {
        &self.devices
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Device>> {
        self.devices.iter_mut()
    }

    #[inline]
    pub fn active(&self) -> &[usize] {
        &self.active
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> &mut dyn Device {
        &mut *self.devices[index]
    }

    pub fn name(&self, index: usize) -> &str {
        &self.devices[index].port().name
    }

    pub fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        self.registrar.clone().map(|it| it as _)
    }

    #[inline]
    pub fn region(&self, id: u64) -> Option<&Registered> {
        self.regions.get(&id)
    }

    pub fn probe_buffer(&self) -> u64 {
        self.probe_buffer
    }

    /// The key with which a peer reads our probe buffer through an active device.
    pub fn probe_key(&self, index: usize) -> RemoteKey {
        self.regions[&self.probe_buffer].keys[index].unwrap_or_default()
    }

    /// What to run with no lock held, and to keep the result of, so that `activate` is quick.
    pub fn pin_all(&self, index: usize) -> Option<impl FnOnce() -> Pinned + Send + use<>> {
        let registrar =
            self.devices[index].registrar().filter(|_| !self.active.contains(&index))?;
        let regions = Vec::from_iter(self.regions.values().filter_map(|it| it.region.upgrade()));
        Some(move || Box::new(Vec::from_iter(regions.iter().map(|it| registrar.pin(it)))) as Pinned)
    }

    /// Registers every region with a device, or none.
    pub fn activate(&mut self, index: usize) -> Result<()> {
        if self.active.contains(&index) {
            return Ok(());
        }
        let device = &mut self.devices[index];
        let registered = self.regions.values_mut().try_for_each(|it| {
            let Some(region) = it.region.upgrade() else { return Ok(()) };
            device.register(&region).map(|key| it.keys[index] = Some(key))
        });
        if registered.is_ok() {
            self.active.push(index);
            self.registrar.iter().for_each(|it| _ = it.active.fetch_or(1 << index, Relaxed));
        } else {
            let undone =
                self.regions.iter_mut().filter_map(|(id, it)| it.keys[index].take().and(Some(id)));
            undone.for_each(|&id| device.deregister(id));
        }
        registered.context(|| device.port().name.clone())
    }

    /// Registers `region` with every active device that is not dead, or with none.
    pub fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        let mut keys = vec![None; self.devices.len()];
        let outcome = self.active.iter().try_for_each(|&index| {
            let device = &mut self.devices[index];
            match device.register(region) {
                Ok(key) => keys[index] = Some(key),
                Err(_) if device.is_dead() => {}
                Err(error) => return Err(error.context(&device.port().name)),
            }
            Ok(())
        });
        let len = region.extent().1;
        let is_on_gpu = region.device().is_some();
        self.regions.insert(
            region.id(),
            Registered { region: Arc::downgrade(region), len, keys, is_on_gpu },
        );
        outcome.inspect_err(|_| _ = self.deregister(region.id()))
    }

    /// Says whether the region was registered.
    pub fn deregister(&mut self, region: u64) -> bool {
        let Some(Registered { keys, .. }) = self.regions.remove(&region) else { return false };
        let holders = self.devices.iter_mut().zip(keys).filter(|(_, key)| key.is_some());
        holders.for_each(|(device, _)| device.deregister(region));
        true
    }
}
