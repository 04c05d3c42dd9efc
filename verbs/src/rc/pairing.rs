//! From the two ends' addresses to the rails between them.

use tensorlane_base::{Rank, Result, ensure};
use tensorlane_transport::Proofs;

use super::address::{Address, PortAddress};
use super::device::Port;
use super::plan::{Pairing, plan};
use super::rail::{History, Rail};
use super::rails::Rails;
use super::shared::Shared;

/// The address of this end, which lists every open port.
pub fn local_address(shared: &Shared, proofs: &Proofs) -> Address {
    let ports = || shared.devices.all().iter().map(|device| device.port());
    let address = |port: &Port| PortAddress {
        name: port.name.clone(),
        paths: port.paths.clone(),
        is_near: port.is_near,
        queue_pairs: port.queue_pairs,
    };
    let receives = ports().map(|port| port.receives).min().unwrap_or(0);
    Address { proof: proofs.ours, receives, ports: ports().map(address).collect() }
}

/// Fails if no port of `ours` can reach one of `theirs`.
pub fn rails(
    rank: Rank,
    ours: &[PortAddress],
    peer: Rank,
    theirs: &[PortAddress],
) -> Result<Rails> {
    let mut pairings = if rank < peer { plan(ours, theirs) } else { plan(theirs, ours) };
    if rank > peer {
        for Pairing { ports, paths, .. } in &mut pairings {
            ports.reverse();
            paths.iter_mut().for_each(|pair| pair.reverse());
        }
    }
    let list = |ports: &[PortAddress]| {
        Vec::from_iter(ports.iter().map(|port| port.paths[0].to_string())).join(", ")
    };
    ensure!(
        !pairings.is_empty(),
        FailedPrecondition,
        "rank {rank} ({}) and rank {peer} ({}) are on no common network; choose other ports or \
         GIDs with the TENSORLANE_RDMA_ settings",
        list(ours),
        list(theirs)
    );
    let mut unpaired = Vec::new();
    for (end, ports, [owner, other]) in [(0, ours, [rank, peer]), (1, theirs, [peer, rank])] {
        let first_tier = pairings.iter().filter(|it| it.tier == pairings[0].tier);
        let paired = Vec::from_iter(first_tier.map(|it| it.ports[end]));
        let alone = ports.iter().enumerate().filter(|it| it.1.is_near && !paired.contains(&it.0));
        unpaired.extend(alone.map(|(_, PortAddress { name, paths, .. })| {
            format!(
                "{name} of rank {owner} ({}) has no partner among rank {other}'s ports",
                paths[0]
            )
        }));
    }
    let rail =
        |(index, Pairing { ports: [device, remote_port], tier, paths }): (usize, Pairing)| Rail {
            peer,
            index,
            device,
            remote_port,
            tier,
            paths,
            path: 0,
            queue_pairs: ours[device].queue_pairs.min(theirs[remote_port].queue_pairs),
            attempt: 0,
            qps: None,
            history: History::default(),
        };
    Ok(Rails::new(pairings.into_iter().enumerate().map(rail).collect(), unpaired))
}
