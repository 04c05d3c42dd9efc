//! Taking hold of one version of a set, at every rank that publishes some of it.

use foldhash::HashSet;
use tensorlane_base::{Context, ErrorKind, Rank, Result, Wait, ensure};

use super::catalog::{Catalog, SetTensor};
use super::holding::Holding;
use super::relay::Relay;
use crate::endpoint::handle::Endpoint;
use crate::endpoint::lease::Lease;
use crate::wire::{Version, Wanted};

/// A hold on one version of a set.
pub struct SetLease {
    /// Which.
    pub version: u64,
    pub(super) catalog: Catalog,
    /// The lease on the first publisher's manifest.
    pub(super) first: Lease,
    /// Each publication's random id.
    pub(super) ids: Vec<u64>,
    pub(super) relay: Option<Relay>,
}

impl SetLease {
    /// In the order in which they were published.
    pub fn tensors(&self) -> &[SetTensor] {
        &self.catalog.tensors
    }

    /// From now on, reads share their work with other readers that do so too. See [`relay`](super::relay).
    pub fn start_relaying(&mut self) {
        self.relay.get_or_insert_with(|| Relay::new(&self.first));
    }
}

fn check_owners(owners: &[Rank]) -> Result<()> {
    ensure!(!owners.is_empty(), InvalidArgument, "no rank is given to read from");
    let distinct = HashSet::from_iter(owners).len();
    ensure!(distinct == owners.len(), InvalidArgument, "a rank is given twice");
    Ok(())
}

impl Endpoint {
    /// Takes a lease on one version of the set that `owners` publish as `name`, each its own tensors or shards.
    pub fn lease_set(
        &self,
        owners: &[Rank],
        name: &str,
        version: Version,
        wait: Wait<'_>,
    ) -> Result<SetLease> {
        let context = || format!("opening '{name:.80}'");
        check_owners(owners).context(context)?;
        let found = self.find_at_all(owners, name, Wanted::Set(version), wait)?;
        let holdings = found.into_iter().map(|it| self.read_manifest(it, wait));
        let mut holdings = holdings.collect::<Result<Vec<_>>>()?;
        while !self.agree(&mut holdings, name, wait)? {
            wait.check().context(|| {
                format!("waiting for one version of '{name:.80}' at all its publishers")
            })?;
        }
        let ids = holdings.iter().map(|it| it.id).collect();
        let listings = holdings.iter_mut().flat_map(|it| it.listings.drain(..));
        let catalog = Catalog::of(listings, self.rank()).context(context)?;
        let Holding { version, manifest: first, .. } = holdings.swap_remove(0);
        Ok(SetLease { version, catalog, first, ids, relay: None })
    }

    /// Takes a step towards one version, and says whether all holdings have it. That is the earliest of theirs,
    /// unless a publisher has dropped it. Then those that are behind are waited for.
    fn agree(&self, holdings: &mut [Holding], name: &str, wait: Wait<'_>) -> Result<bool> {
        let earliest = holdings.iter().map(|it| it.version).min().unwrap_or(0);
        let hold = |old: &Holding, version| {
            self.hold_set(old.manifest.key.get().peer, name, Wanted::Set(version), wait)
        };
        let mut earlier = Vec::new();
        for (index, ahead) in holdings.iter().enumerate().filter(|it| it.1.version > earliest) {
            match hold(ahead, Version::Exactly(earliest)) {
                Ok(holding) => earlier.push((index, holding)),
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    let goal = ahead.version;
                    drop(earlier);
                    for behind in holdings.iter_mut().filter(|it| it.version < goal) {
                        *behind = hold(behind, Version::AtLeast(goal))
                            .context(|| format!("another publisher is at version {goal}"))?;
                    }
                    return Ok(false);
                }
                Err(error) => return Err(error),
            }
        }
        earlier.into_iter().for_each(|(index, holding)| holdings[index] = holding);
        Ok(holdings.iter().all(|it| it.version == earliest))
    }
}
