//! The control frames that exchange remote keys, and the regions that they describe.

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use tensorlane_base::{Result, ensure};
use tensorlane_transport::Span;

use super::channel::malformed;
use super::device::RemoteKey;
use super::devices::Devices;

/// The most regions that a peer may have exposed at once.
const MAX_REGIONS: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub enum Control {
    /// The receiver may read the region with this id.
    Expose(u64, RemoteRegion),
    /// The region with this id has been deregistered.
    Retire(u64),
}

impl Control {
    /// What the peer should know of a region of ours.
    pub fn of_region(devices: &Devices, id: u64) -> Self {
        match devices.region(id) {
            Some(it) => Self::Expose(id, RemoteRegion { len: it.len, keys: it.keys.clone() }),
            None => Self::Retire(id),
        }
    }

    pub fn emit(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a control frame serialises")
    }
}

#[derive(Serialize, Deserialize)]
pub struct RemoteRegion {
    pub len: usize,
    /// By the owner's port. One that it has yet to use has none.
    pub keys: Vec<Option<RemoteKey>>,
}

/// Our regions whose keys a peer has.
#[derive(Default)]
pub struct Exposed {
    all: HashSet<u64>,
    /// Those of which it must be told again, as soon as there is room.
    pub stale: Vec<u64>,
    /// How many of our devices were active when it was last told of all.
    active_devices: usize,
}

impl Exposed {
    pub fn insert(&mut self, region: u64) {
        self.all.insert(region);
    }

    pub fn retire(&mut self, region: u64) {
        self.stale.extend(self.all.take(&region));
    }

    /// Has it told the keys of any device that has become active.
    pub fn refresh(&mut self, devices: &Devices) {
        let active = devices.active().len();
        if std::mem::replace(&mut self.active_devices, active) != active {
            self.stale.extend(&self.all);
        }
    }
}

/// The regions that a peer has exposed to us, by id.
#[derive(Default)]
pub struct RemoteRegions {
    all: HashMap<u64, RemoteRegion>,
    ports: usize,
}

impl RemoteRegions {
    /// For a peer with this many ports.
    pub fn new(ports: usize) -> Self {
        Self { all: HashMap::default(), ports }
    }

    /// Applies a serialised [`Control`].
    pub fn handle_control(&mut self, body: &[u8]) -> Result<()> {
        match postcard::from_bytes(body).map_err(|_| malformed())? {
            Control::Retire(id) => drop(self.all.remove(&id)),
            Control::Expose(id, region) => {
                let fits = |key: &RemoteKey| key.address.checked_add(region.len as u64).is_some();
                if region.keys.len() != self.ports || !region.keys.iter().flatten().all(fits) {
                    return Err(malformed());
                }
                let has_room = self.all.len() < MAX_REGIONS;
                ensure!(has_room, ResourceExhausted, "it has exposed over {MAX_REGIONS} regions");
                self.all.insert(id, region);
            }
        }
        Ok(())
    }

    /// The region of `span`, after checking that it is exposed and that `span` lies in it.
    #[inline(always)]
    pub fn containing(&self, span: Span) -> Result<&RemoteRegion> {
        let region = self.all.get(&span.region).ok_or_else(|| span.not_exposed())?;
        span.within(region.len).map(|_| region)
    }
}
