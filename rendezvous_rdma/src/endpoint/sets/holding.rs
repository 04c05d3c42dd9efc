//! Taking hold of what one rank has published of a set.

use tensorlane_base::{Rank, Result, Wait, error};
use tensorlane_tensor::raw;

use super::catalog::Listing;
use crate::endpoint::handle::Endpoint;
use crate::endpoint::lease::{Found, GpuBytes, Lease, LeasedBytes};
use crate::key::Key;
use crate::publish::manifest::{Entry, Manifest};
use crate::wire::Wanted;

/// A hold on what one rank has published of a set.
pub(super) struct Holding {
    pub version: u64,
    pub id: u64,
    /// Each keeps the whole version.
    pub listings: Vec<Listing>,
    pub manifest: Lease,
}

impl Endpoint {
    pub(super) fn hold_set(
        &self,
        owner: Rank,
        name: &str,
        wanted: Wanted,
        wait: Wait<'_>,
    ) -> Result<Holding> {
        self.read_manifest(self.find(owner, name, wanted, wait)?, wait)
    }

    pub(super) fn read_manifest(&self, (own, local): Found, wait: Wait<'_>) -> Result<Holding> {
        let Key { peer: owner, name, .. } = own.key.get();
        let bytes = own.read(wait)?;
        let malformed = || {
            error!(Internal, "rank {owner}'s list of '{name:.80}' is malformed").caused_by(owner)
        };
        let Manifest { version, id, entries } =
            postcard::from_bytes(raw::buffer(&bytes)).map_err(|_| malformed())?;
        let mut local_tensors = local.iter().flat_map(|set| &set.tensors);
        let listing = |entry: Entry<'_>| {
            let (header, span) = entry.checked()?;
            let bytes = match &own.bytes {
                LeasedBytes::Remote(hold, _) if entry.is_on_gpu => {
                    LeasedBytes::OnGpu(GpuBytes::Remote(hold.clone(), span))
                }
                LeasedBytes::Remote(hold, _) => LeasedBytes::Remote(hold.clone(), span),
                _ if entry.is_on_gpu => {
                    LeasedBytes::OnGpu(GpuBytes::Local(local.as_ref()?.on_gpu.clone()?, span))
                }
                _ => LeasedBytes::Local(local_tensors.next()?.clone().into()),
            };
            let key = (&Key { name: entry.name, ..own.key.get() }).into();
            let lease = Lease { endpoint: self.clone(), key, header, bytes };
            Some(Listing { lease, shard: entry.shard, encoding: entry.encoding.into() })
        };
        let listings =
            entries.into_iter().map(listing).collect::<Option<_>>().ok_or_else(malformed)?;
        Ok(Holding { version, id, listings, manifest: own })
    }
}
