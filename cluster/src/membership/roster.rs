//! How rank 0 builds the rosters from the ranks' join requests.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use tensorlane_base::settings::{ADDR, Addresses};
use tensorlane_base::{Rank, Result, ensure};
use tensorlane_topology::Allowance;

use crate::frame::{HostInfo, Member, Roster};

pub type JoinRequests = BTreeMap<Rank, (Member, HostInfo)>;

/// Whether an address is loopback or unspecified, and so useless to another host.
pub fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified()
}

/// If every rank has an IPv6 address, makes that its main address. Returns whether it did.
pub fn move_to_ipv6(all: &mut JoinRequests) -> bool {
    let is_possible = all.values().all(|(it, _)| it.address.is_ipv6() || it.ipv6.is_some());
    for (member, _) in all.values_mut().filter(|_| is_possible) {
        if let Some(ip) = member.ipv6.take() {
            member.address.set_ip(ip.into());
        }
    }
    is_possible
}

/// Gives a rank with an unspecified address that of rank 0's host, `home`.
pub fn at_home(rank: Rank, mut member: Member, home: Addresses) -> Result<Member> {
    if member.address.ip().is_unspecified() {
        member.address.set_ip(home.main);
        member.ipv6 = home.ipv6;
    }
    ensure!(
        home.main.is_loopback() || !member.address.ip().is_loopback(),
        InvalidArgument,
        "rank {rank} came by loopback, where other hosts cannot reach it; give it {} in {ADDR}",
        home.main
    );
    Ok(member)
}

/// The ranks on `host`, grouped by their resources.
pub fn neighbours_of(host: &str, all: &[HostInfo]) -> BTreeMap<Allowance, Vec<Rank>> {
    let mut neighbours = BTreeMap::<_, Vec<_>>::new();
    for (rank, it) in all.iter().enumerate().filter(|(_, it)| it.host == host) {
        neighbours.entry(it.allowance.clone()).or_default().push(rank);
    }
    neighbours
}

/// Builds each rank's roster. A rank with an unspecified address gets `root`, the best known
/// address of rank 0's host.
pub fn rosters(all: &JoinRequests, root: Addresses) -> Result<Vec<Roster>> {
    let home = match root.main {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        root => root,
    };
    // IPv6 addresses are needed only if some rank could not connect by IPv4.
    let needs_ipv6 = all.values().any(|(it, _)| it.address.is_ipv6() && !is_local(it.address.ip()));
    let complete = |(&rank, &(member, _)): (&Rank, &(Member, _))| {
        let mut member = at_home(rank, member, Addresses { main: home, ..root })?;
        member.ipv6 = member.ipv6.filter(|_| needs_ipv6 && member.address.is_ipv4());
        Ok(member)
    };
    let members: Arc<[_]> = all.iter().map(complete).collect::<Result<_>>()?;
    let mut hosts = BTreeMap::<_, Arc<BTreeMap<_, Vec<_>>>>::new();
    for (&rank, (_, HostInfo { host, allowance })) in all {
        Arc::make_mut(hosts.entry(host).or_default())
            .entry(allowance.clone())
            .or_default()
            .push(rank);
    }
    let roster = |(_, host_info): &(_, HostInfo)| Roster {
        members: members.clone(),
        neighbours: hosts[&host_info.host].clone(),
        admission: None,
    };
    Ok(all.values().map(roster).collect())
}
