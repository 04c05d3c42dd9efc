//! Registered regions, by their keys.

use std::sync::Arc;

use foldhash::HashMap;
use tensorlane_tensor::SharedBytes;

use super::packet::Extent;
use crate::Region;
use crate::rc::device::RemoteKey;

/// A READ's address is its distance from the start of its region, so none of ours is disclosed.
#[derive(Default)]
pub struct Memory {
    by_key: HashMap<u32, Arc<Region>>,
    keys: HashMap<u64, u32>,
}

impl Memory {
    /// `None` if `rkey` is taken.
    pub fn register(&mut self, region: &Arc<Region>, rkey: u32) -> Option<RemoteKey> {
        if self.by_key.contains_key(&rkey) {
            return None;
        }
        self.by_key.insert(rkey, region.clone());
        self.keys.insert(region.id(), rkey);
        Some(RemoteKey { address: 0, rkey })
    }

    pub fn deregister(&mut self, region: u64) {
        self.keys.remove(&region).map(|rkey| self.by_key.remove(&rkey));
    }

    #[inline]
    pub fn region(&self, id: u64) -> Option<&Arc<Region>> {
        self.by_key.get(self.keys.get(&id)?)
    }

    /// The bytes that a peer asks for, if it may have them.
    #[inline]
    pub fn find(&self, extent: Extent) -> Option<SharedBytes<'_>> {
        let region = self.by_key.get(&extent.from.rkey)?;
        let start = usize::try_from(extent.from.address).ok()?;
        let end = start.checked_add(extent.len).filter(|&end| end <= region.bytes().len())?;
        Some(region.asked_for(start..end))
    }
}
