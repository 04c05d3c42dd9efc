//! The state that all connections of a provider share: its devices, its registered regions and its
//! queue of events.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use tensorlane_base::{Context, Rank, Result};
use tensorlane_transport::{Event, Read, Region};

use super::device::{Device, RemoteKey};

/// The most bytes that a probe reads. The probe buffer is twice as long: peers read its first half,
/// and our own probes land in its second.
pub const PROBE_LEN: usize = 4096;

pub struct Shared {
    pub rank: Rank,
    /// The most bytes in one READ that the settings allow.
    pub max_read: usize,
    /// The caller is waiting for its messages to be flushed, so every SEND is signalled.
    pub closing: bool,
    pub devices: Devices,
    pub events: VecDeque<Event>,
    pub counters: Counters,
}

/// Work requests posted.
#[derive(Default)]
pub struct Counters {
    pub sends: u64,
    pub credit_sends: u64,
    pub reads: u64,
}

impl Shared {
    pub fn new(rank: Rank, max_read: usize) -> Self {
        Self {
            rank,
            max_read,
            closing: false,
            devices: Devices::default(),
            events: VecDeque::new(),
            counters: Counters::default(),
        }
    }

    #[inline]
    pub fn complete(&mut self, read: Read, result: Result<()>) {
        self.events.push_back(read.end(result));
    }
}

/// The open devices, and the regions that are registered with all of them. There are none until the
/// provider has started.
#[derive(Default)]
pub struct Devices {
    devices: Vec<Box<dyn Device>>,
    regions: HashMap<u64, Registered>,
    /// The id of the region that probes read and land in.
    probe_buffer: u64,
}

pub struct Registered {
    pub is_on_gpu: bool,
    pub len: usize,
    /// By device.
    pub keys: Vec<RemoteKey>,
}

impl Devices {
    /// Registers a probe buffer with `devices`, for as long as they are open.
    pub fn new(devices: Vec<Box<dyn Device>>) -> Result<Self> {
        let buffer = Arc::new(Region::private(2 * PROBE_LEN)?);
        let mut this = Self { devices, regions: HashMap::default(), probe_buffer: buffer.id() };
        this.register(&buffer).map(|()| this)
    }

    #[inline]
    pub fn all(&self) -> &[Box<dyn Device>] {
        &self.devices
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Device>> {
        self.devices.iter_mut()
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> &mut dyn Device {
        &mut *self.devices[index]
    }

    pub fn name(&self, index: usize) -> &str {
        &self.devices[index].port().name
    }

    #[inline]
    pub fn region(&self, id: u64) -> Option<&Registered> {
        self.regions.get(&id)
    }

    pub fn probe_buffer(&self) -> u64 {
        self.probe_buffer
    }

    /// The key with which a peer reads our probe buffer through one device.
    pub fn probe_key(&self, index: usize) -> RemoteKey {
        self.regions[&self.probe_buffer].keys[index]
    }

    /// Registers `region` with every device, or with none.
    pub fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        let mut keys = Vec::new();
        let registered = self.devices.iter_mut().try_for_each(|device| {
            keys.push(device.register(region).context(|| device.port().name.clone())?);
            Ok(())
        });
        if registered.is_ok() {
            let len = region.extent().1;
            let is_on_gpu = region.device().is_some();
            self.regions.insert(region.id(), Registered { len, keys, is_on_gpu });
        } else {
            self.devices[..keys.len()].iter_mut().for_each(|device| device.deregister(region.id()));
        }
        registered
    }

    /// Says whether the region was registered.
    pub fn deregister(&mut self, region: u64) -> bool {
        let was_registered = self.regions.remove(&region).is_some();
        if was_registered {
            self.devices.iter_mut().for_each(|device| device.deregister(region));
        }
        was_registered
    }
}
