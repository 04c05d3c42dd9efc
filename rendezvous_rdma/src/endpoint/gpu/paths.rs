//! The ways from one GPU to another, and what a reader has learnt of them.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tensorlane_base::Rank;
use tensorlane_gpu::{Allocation, Gpu, Pin};
use tensorlane_tensor::Buffer;

use crate::parcel::PeerId;

/// The most chunks of one neighbour's that a rank keeps pinned. A pin also keeps a chunk that its
/// owner has given up.
const PINS: usize = 32;

/// A mapping's address, and its pin unless that was refused.
type Pinned = (usize, Option<Arc<Pin>>);

/// How a tensor gets from one rank's GPU to another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum GpuPath {
    /// The reader maps the owner's memory, and its GPU copies from that.
    Ipc,
    /// The NICs read one GPU's memory into the other's.
    GpuDirect,
    /// In chunks, through pinned host memory and the ranks' transport.
    Staged,
}

impl GpuPath {
    /// The name used in reports and counters.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ipc => "ipc",
            Self::GpuDirect => "gpudirect",
            Self::Staged => "staged",
        }
    }
}

impl fmt::Display for GpuPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What an owner says of one of its regions.
#[derive(Serialize, Deserialize)]
pub enum Access {
    Ipc(Vec<u8>),
    /// Its NICs have it registered, and the reader has the keys.
    Exposed,
    /// For this reason.
    Neither(String),
}

/// How a reader gets at one of a peer's regions.
#[derive(Clone)]
pub enum Way {
    Mapped(Arc<Allocation>),
    Exposed,
    Staged(Arc<str>),
}

#[derive(Default)]
pub struct Paths(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// By owner and region. An owner recalls a region before it frees it.
    ways: HashMap<(PeerId, u64), Way>,
    /// Who has been given the IPC handle of each of our own regions.
    importers: HashMap<u64, HashSet<PeerId>>,
    /// Why the NICs refused each of our own regions that they did.
    refusals: HashMap<u64, Arc<str>>,
    /// By owner, oldest first.
    pins: HashMap<PeerId, VecDeque<Pinned>>,
    last: HashMap<Rank, (GpuPath, Option<Arc<str>>)>,
    reads: BTreeMap<GpuPath, u64>,
}

impl Paths {
    pub fn way(&self, owner: PeerId, region: u64) -> Option<Way> {
        self.0.lock().ways.get(&(owner, region)).cloned()
    }

    /// The way that is known by now, or else the one that `find` gives.
    pub fn learn(&self, owner: PeerId, region: u64, find: impl FnOnce() -> Way) -> Way {
        self.0.lock().ways.entry((owner, region)).or_insert_with(find).clone()
    }

    /// Unmaps a region that its owner has recalled.
    pub fn forget_region(&self, owner: PeerId, region: u64) {
        let way = self.0.lock().ways.remove(&(owner, region));
        drop(way);
    }

    pub fn note_importer(&self, region: u64, reader: PeerId) {
        self.0.lock().importers.entry(region).or_default().insert(reader);
    }

    pub fn importers(&self, region: u64) -> HashSet<PeerId> {
        self.0.lock().importers.get(&region).cloned().unwrap_or_default()
    }

    pub fn forget_importers(&self, region: u64) {
        self.0.lock().importers.remove(&region);
    }

    pub fn refusal(&self, region: u64) -> Option<Arc<str>> {
        self.0.lock().refusals.get(&region).cloned()
    }

    pub fn note_refusal(&self, region: u64, why: Arc<str>) {
        self.0.lock().refusals.insert(region, why);
    }

    /// Pins the chunk of a neighbour's that `view` is in. If that is refused, copies are only slower.
    pub fn pin(&self, gpu: &Arc<Gpu>, owner: PeerId, view: &Buffer) -> Option<Arc<Pin>> {
        let address = view.mapping()?.addr().get();
        let mut known = self.0.lock();
        let pins = known.pins.entry(owner).or_default();
        if pins.iter().all(|it| it.0 != address) {
            pins.drain(..(pins.len() + 1).saturating_sub(PINS));
            pins.push_back((address, Pin::around(gpu, view.clone()).map(Arc::new)));
        }
        pins.iter().find(|it| it.0 == address)?.1.clone()
    }

    pub fn note_read(&self, owner: Rank, path: GpuPath, why: Option<Arc<str>>) {
        let mut known = self.0.lock();
        known.last.insert(owner, (path, why));
        *known.reads.entry(path).or_default() += 1;
    }

    /// As `note_read`, for elements that came by no read of ours.
    pub fn note_path(&self, owners: &[Rank], path: GpuPath, why: &str) {
        let last = (path, Some(why.into()));
        self.0.lock().last.extend(owners.iter().map(|&owner| (owner, last.clone())));
    }

    pub fn last_from(&self, owner: Rank) -> Option<(GpuPath, String)> {
        let (path, why) = self.0.lock().last.get(&owner)?.clone();
        Some((
            path,
            why.as_deref().unwrap_or("it is the best for the transport, and it works").into(),
        ))
    }

    pub fn counters(&self) -> impl Iterator<Item = (String, u64)> + use<> {
        let reads = self.0.lock().reads.clone();
        reads.into_iter().map(|(path, count)| (format!("gpu.{}_reads", path.name()), count))
    }

    /// The peers whose memory may be mapped or pinned.
    pub fn owners(&self) -> HashSet<PeerId> {
        let known = self.0.lock();
        known.ways.keys().map(|it| it.0).chain(known.pins.keys().copied()).collect()
    }

    /// Lets go of the memory of each peer that `is_gone`.
    pub fn forget(&self, is_gone: impl Fn(PeerId) -> bool) {
        let mut known = self.0.lock();
        known.ways.retain(|&(owner, _), _| !is_gone(owner));
        known.pins.retain(|&owner, _| !is_gone(owner));
    }

    pub fn clear(&self) {
        self.forget(|_| true);
    }
}
