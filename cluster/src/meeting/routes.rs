//! Chooses which of rank 0's addresses a rank connects to, and which local address it listens on.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use tensorlane_base::settings::Addresses;
use tensorlane_os::limits::explain_open;

/// The first of `ips` in each family, if there is any.
pub fn first_of_each_family(ips: &[IpAddr]) -> Option<Addresses> {
    let ipv6 = ips.iter().find_map(|ip| if let IpAddr::V6(ip) = *ip { Some(ip) } else { None });
    match ips.iter().find(|ip| ip.is_ipv4()) {
        Some(&main) => Some(Addresses { main, ipv6 }),
        None => ipv6.map(|ip| IpAddr::V6(ip).into()),
    }
}

/// A link-local address is meaningless without its interface, so ranks cannot exchange it.
pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Maps an error to `None`, meaning an unusable address, unless it is a resource limit.
fn if_usable<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome.map_err(explain_open) {
        Err(cause) if cause.kind() == io::ErrorKind::QuotaExceeded => Err(cause),
        outcome => Ok(outcome.ok()),
    }
}

/// The local address that leads to `remote`, if there is a route. Connecting a UDP socket sends nothing.
fn route_to(remote: SocketAddr) -> io::Result<Option<IpAddr>> {
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let local = UdpSocket::bind((any, 0)).and_then(|it| it.connect(remote).and(it.local_addr()));
    Ok(if_usable(local)?.map(|it| it.ip()).filter(|ip| !is_link_local(*ip) && !ip.is_unspecified()))
}

/// The addresses in `ips` that belong to this host.
pub fn own(ips: &[IpAddr]) -> io::Result<Vec<IpAddr>> {
    let if_own = |&ip| if_usable(UdpSocket::bind((ip, 0)).map(|_| ip)).transpose();
    ips.iter().filter_map(if_own).collect()
}

/// The remote and local addresses of the routes to rank 0, in the same address families.
pub struct Routes {
    pub remote: Addresses,
    pub local: Addresses,
}

impl Routes {
    /// Finds the routes to the first reachable candidate in each address family.
    pub fn find(candidates: &[IpAddr], port: u16) -> io::Result<Option<Self>> {
        let mut remote = Vec::new();
        let mut local = Vec::new();
        for &ip in candidates {
            if let Some(ours) = route_to(SocketAddr::new(ip, port))? {
                remote.push(ip);
                local.push(ours);
            }
        }
        let ends = first_of_each_family(&remote).zip(first_of_each_family(&local));
        Ok(ends.map(|(remote, local)| Self { remote, local }))
    }
}
