//! The control messages that exchange remote keys, and the peer's regions that they describe.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tensorlane_base::{Result, ensure};
use tensorlane_transport::Span;

use super::credits::malformed;
use super::device::RemoteKey;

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
    pub fn emit(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a control frame serialises")
    }
}

#[derive(Serialize, Deserialize)]
pub struct RemoteRegion {
    pub len: usize,
    /// By rail.
    pub keys: Vec<RemoteKey>,
}

/// The regions that a peer has exposed to us, by id.
#[derive(Default)]
pub struct RemoteRegions(HashMap<u64, RemoteRegion>);

impl RemoteRegions {
    /// Applies a serialised [`Control`] from a connection that has `rails` rails.
    pub fn handle_control(&mut self, body: &[u8], rails: usize) -> Result<()> {
        match postcard::from_bytes(body).map_err(|_| malformed())? {
            Control::Retire(id) => drop(self.0.remove(&id)),
            Control::Expose(id, region) => {
                let fits = |key: &RemoteKey| key.address.checked_add(region.len as u64).is_some();
                if region.keys.len() != rails || !region.keys.iter().all(fits) {
                    return Err(malformed());
                }
                let has_room = self.0.len() < MAX_REGIONS;
                ensure!(has_room, ResourceExhausted, "it has exposed over {MAX_REGIONS} regions");
                self.0.insert(id, region);
            }
        }
        Ok(())
    }

    /// The region of `span`, after checking that it is exposed and that `span` lies in it.
    #[inline]
    pub fn containing(&self, span: Span) -> Result<&RemoteRegion> {
        let region = self.0.get(&span.region).ok_or_else(|| span.not_exposed())?;
        span.within(region.len).map(|_| region)
    }
}
