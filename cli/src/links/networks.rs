//! What is measured: each rail, and the pairs of hosts that have no rail in common.

use serde::{Deserialize, Serialize};
use tensorlane_base::Rank;

use super::ports::{Port, Ports};
use super::{rails, rounds};
use crate::roster::Roster;

/// The rank that stands for a host on one network.
#[derive(Clone, Serialize, Deserialize)]
pub struct Station {
    pub rank: Rank,
    pub port: Option<Port>,
    /// The lowest rank under the same kernel.
    pub machine: Rank,
    /// The rails that its host is on.
    rails: Vec<usize>,
}

impl Station {
    /// Whether a NIC moves its bytes, and no processor does.
    pub fn is_offloaded(&self) -> bool {
        self.port.as_ref().is_some_and(|port| !port.is_software)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Network {
    pub rail: Option<usize>,
    pub stations: Vec<Station>,
    /// Those whose port on this rail cannot be used, and why.
    pub broken: Vec<(Station, String)>,
    /// The job's own world would use other ports too.
    pub needs_own_world: bool,
}

impl Network {
    /// The first pass: rounds of owners and readers, by their places in `stations`.
    pub fn rounds(&self, most_rounds: usize) -> Vec<Vec<[usize; 2]>> {
        let is_wanted = |pair: &[usize; 2]| {
            let [one, other] = pair.map(|it| &self.stations[it].rails);
            self.rail.is_some() || !one.iter().any(|rail| other.contains(rail))
        };
        let mut rounds = Vec::new();
        for mut pairs in rounds::all_pairs(self.stations.len(), most_rounds) {
            pairs.retain(is_wanted);
            if !pairs.is_empty() {
                let back = pairs.iter().map(|&[owner, reader]| [reader, owner]).collect();
                rounds.extend([pairs, back]);
            }
        }
        rounds
    }
}

/// Finds the networks, from each rank's `ports`. On a single host, each rank stands for one.
pub fn find(roster: &Roster, ports: &[Ports]) -> Vec<Network> {
    let hosts = match &roster.hosts[..] {
        [ranks] => ranks.iter().map(|&rank| vec![rank]).collect(),
        hosts => hosts.to_vec(),
    };
    let merged =
        Vec::from_iter(hosts.iter().map(|ranks| merge(ranks.iter().map(|&it| &ports[it]))));
    let rails = rails::find(&merged);
    let machines = roster.machines();
    let station = |host: usize, port: Option<Port>| {
        let ranks = &hosts[host];
        let nearest = port.as_ref().and_then(|port| {
            let users = ranks.iter().filter(|&&rank| ports[rank].usable.contains(port));
            users.min_by_key(|&&rank| !roster.members[rank].locality.nics.contains(&port.device))
        });
        let rails = (0..rails.len()).filter(|&rail| rails[rail][host].is_some()).collect();
        Station { rank: *nearest.unwrap_or(&ranks[0]), port, machine: machines[ranks[0]], rails }
    };
    let needs_own_world = merged.iter().any(|host| host.usable.len() > 1);
    let mut networks = Vec::new();
    for (number, rail) in rails.iter().enumerate() {
        let (present, absent): (Vec<_>, Vec<_>) =
            (0..hosts.len()).partition(|&it| rail[it].is_some());
        let stations =
            Vec::from_iter(present.iter().map(|&host| station(host, rail[host].clone())));
        let is_on_rail = |device: &str| rail.iter().flatten().any(|it| it.device == device);
        // A port that is down on most hosts was never cabled, and one that most lack was never there.
        let fault = |&host: &usize| {
            let (device, why) = match merged[host].unusable.iter().find(|it| is_on_rail(&it.0)) {
                Some(down) if present.len() >= absent.len() => down.clone(),
                None if present.len() > absent.len() => {
                    let device = rail.iter().flatten().next()?.device.clone();
                    (device, "the host has no port on this rail, though most do".into())
                }
                _ => return None,
            };
            Some((station(host, Some(Port { device, ..Port::default() })), why))
        };
        let broken = absent.iter().filter_map(fault).collect();
        networks.push(Network { rail: Some(number), stations, broken, needs_own_world });
    }
    let stations = (0..hosts.len()).map(|host| station(host, None)).collect();
    networks.push(Network { rail: None, stations, broken: Vec::new(), needs_own_world: false });
    networks
}

/// Ranks on one host may have been given different devices.
fn merge<'a>(ranks: impl Iterator<Item = &'a Ports>) -> Ports {
    let mut host = Ports::default();
    for ports in ranks {
        for port in &ports.usable {
            if host.usable.iter().all(|it| it.device != port.device) {
                host.usable.push(port.clone());
            }
        }
        host.unusable.extend_from_slice(&ports.unusable);
    }
    host
}
