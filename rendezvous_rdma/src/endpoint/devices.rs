//! Asking other ranks for their devices.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use tensorlane_base::{Context, Rank, Result, Wait};
use tensorlane_cluster::coordination::Rpc;
use tensorlane_tensor::DeviceName;

use super::handle::Endpoint;
use crate::machine::Goal;
use crate::resolver::Device;

impl Endpoint {
    /// The devices with these names. Their ranks are asked all at once, and each only the first time.
    pub fn resolve(&self, names: &[DeviceName], wait: Wait<'_>) -> Result<Vec<Device>> {
        self.check_origin()?;
        let ranks = names.iter().map(|name| self.0.resolver.lock().find(name));
        let ranks = ranks.collect::<Result<Vec<_>>>()?;
        self.devices_of(&ranks, wait)
    }

    /// The same by rank, which may be that of an attached process.
    pub fn devices_of(&self, ranks: &[Rank], wait: Wait<'_>) -> Result<Vec<Device>> {
        let devices = self.fetch_devices(ranks, wait).map_err(|error| self.blame(error))?;
        Ok(ranks.iter().map(|rank| devices[rank].clone()).collect())
    }

    /// Fails unless `incarnation` is that of the process that is now `rank`.
    pub fn check_incarnation(&self, rank: Rank, incarnation: u64) -> Result<()> {
        self.0.resolver.lock().check(rank, incarnation)
    }

    fn fetch_devices(&self, ranks: &[Rank], wait: Wait<'_>) -> Result<BTreeMap<Rank, Device>> {
        let mut state = self.lock()?;
        let resolver = &self.0.resolver;
        for &rank in ranks {
            if rank >= self.size() {
                state.machine.transfers.check_rank(rank)?;
            }
            if let Some(why) = state.machine.coordinator().why_gone(rank) {
                return Err(why.clone());
            }
        }
        let mut devices = BTreeMap::new();
        let mut calls = BTreeMap::new();
        for &rank in ranks {
            if let Some(device) = resolver.lock().get(rank) {
                devices.insert(rank, device.clone());
            } else if let Entry::Vacant(call) = calls.entry(rank) {
                call.insert(state.machine.coordinate(|it| it.start_call(rank, Rpc::Devices))?);
            }
        }
        let outcome = calls.iter().try_for_each(|(&rank, &call)| {
            let waited = state.wait(Goal::Reply(call), wait).map_err(|it| it.caused_by(rank));
            waited.context(|| format!("asking rank {rank} for its devices"))?;
            let answer = state.machine.coordinate(|it| it.end_call(call))?;
            devices.insert(rank, resolver.lock().learn(rank, &answer)?);
            Ok(())
        });
        calls.into_values().for_each(|call| drop(state.machine.coordinate(|it| it.end_call(call))));
        outcome.map(|()| devices)
    }
}
