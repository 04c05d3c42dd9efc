//! Which local port is paired with which of a peer's, and in what order the pairs are tried.

use std::cmp::Reverse;

use super::address::PortAddress;
use super::path::Path;

/// The tier of ports that have better partners, or none.
pub const CROSSED: usize = 3;

/// A pair of ports that may be able to reach each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pairing {
    /// Their places in the lower rank's list and in the higher one's.
    pub ports: [usize; 2],
    /// How many of the two are outside their rank's share of its host, or [`CROSSED`]. A pairing is
    /// used only while none of a lower tier works.
    pub tier: usize,
    /// The pairs of addresses to try, likeliest first.
    pub paths: Vec<[Path; 2]>,
}

/// The same at both ends, in order of tier.
///
/// Each rank's own ports are paired with the other's. Where rails are not joined to each other, those
/// may be on different ones, so all ports are also paired by the rail that they are on. Last, each
/// gets a second partner, for when the two ends have lost different ports.
pub fn plan(lower: &[PortAddress], higher: &[PortAddress]) -> Vec<Pairing> {
    let mut all = pair(lower, higher, |it| it.tier == 0);
    all.extend(pair(lower, higher, |_| true).into_iter().filter(|it| it.tier > 0));
    let crossed = pair(lower, higher, |new| all.iter().all(|it| it.ports != new.ports));
    all.extend(crossed.into_iter().map(|it| Pairing { tier: CROSSED, ..it }));
    all.sort_by_key(|pairing| pairing.tier);
    all
}

/// Pairs each port with at most one of the other end's, best match first.
fn pair(
    lower: &[PortAddress],
    higher: &[PortAddress],
    is_allowed: impl Fn(&Pairing) -> bool,
) -> Vec<Pairing> {
    let mut candidates = Vec::new();
    for (i, one) in lower.iter().enumerate() {
        for (j, other) in higher.iter().enumerate() {
            let (affinities, paths): (Vec<_>, _) = match_paths(one, other).into_iter().unzip();
            let tier = usize::from(!one.is_near) + usize::from(!other.is_near);
            let pairing = Pairing { ports: [i, j], tier, paths };
            candidates.extend(affinities.first().map(|&affinity| (affinity, pairing)));
        }
    }
    candidates.retain(|(_, pairing)| is_allowed(pairing));
    candidates.sort_by_key(|(affinity, _)| Reverse(*affinity));
    let mut pairings: Vec<Pairing> = Vec::new();
    for (_, next) in candidates {
        if pairings.iter().all(|it| it.ports[0] != next.ports[0] && it.ports[1] != next.ports[1]) {
            pairings.push(next);
        }
    }
    pairings
}

/// Each address of `one` with the best for it of `other`'s, as where both are on several VLANs.
fn match_paths(one: &PortAddress, other: &PortAddress) -> Vec<(u32, [Path; 2])> {
    let best = |&ours: &Path| {
        let matches = other.paths.iter().filter_map(|&it| Some((ours.affinity(&it)?, [ours, it])));
        matches.min_by_key(|(affinity, _)| Reverse(*affinity))
    };
    let mut all = Vec::from_iter(one.paths.iter().filter_map(best));
    // Otherwise the ports' own order holds, in which IPv4 leads. An IPv4 subnet shares 96 + 16 bits.
    let is_in_one_subnet = |affinity: u32, paths: &[Path; 2]| match paths[0].gid.to_ipv4_mapped() {
        Some(_) => affinity >= 112,
        None => affinity >= 64,
    };
    all.sort_by_key(|(affinity, paths)| {
        let is_close = is_in_one_subnet(*affinity, paths);
        (!is_close, paths[0].gid.to_ipv4_mapped().is_none(), Reverse(affinity / 8))
    });
    all
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use tensorlane_soft_roce::PORT;

    use super::*;
    use crate::rc::path::Fabric;

    fn path(text: &str) -> Path {
        let (fabric, gid) = match text.split_once(' ').unwrap() {
            ("ib", gid) => (Fabric::InfiniBand { lid: 1, needs_grh: false, name: 0 }, gid.parse()),
            ("v1", gid) => (Fabric::RoceV1, gid.parse()),
            ("v4", address) => (Fabric::RoceV2, format!("::ffff:{address}").parse()),
            (_, gid) => (Fabric::RoceV2, gid.parse()),
        };
        Path { fabric, gid: gid.unwrap() }
    }

    fn port(paths: Vec<Path>) -> PortAddress {
        PortAddress { name: String::new(), paths, is_near: true, queue_pairs: 1 }
    }

    fn ports(texts: &[&str]) -> Vec<PortAddress> {
        texts.iter().map(|text| port(text.split(", ").map(path).collect())).collect()
    }

    fn pairs(lower: &[PortAddress], higher: &[PortAddress]) -> Vec<[usize; 2]> {
        plan(lower, higher).iter().filter(|it| it.tier < CROSSED).map(|it| it.ports).collect()
    }

    #[test]
    fn roce_ports_pair_by_subnet_whatever_their_order() {
        let first = ports(&["v4 10.1.0.1", "v4 10.2.0.1", "v4 172.16.0.1"]);
        let second = ports(&["v4 10.2.0.2", "v4 10.1.0.2"]);
        assert_eq!(pairs(&first, &second), [[0, 1], [1, 0]]);
    }

    #[test]
    fn infiniband_ports_pair_in_order_and_come_first() {
        let first = ports(&["v4 10.0.0.1", "ib fe80::b8ce:f603:a:1", "ib fe80::1070:fd03:b:1"]);
        let second = ports(&["ib fe80::1070:fd03:b:2", "ib fe80::b8ce:f603:a:2", "v4 10.0.0.2"]);
        assert_eq!(pairs(&first, &second), [[1, 0], [2, 1], [0, 2]]);
    }

    #[test]
    fn infiniband_ports_pair_by_name_when_one_host_lacks_some() {
        let named = |name| {
            let fabric = Fabric::InfiniBand { lid: 1, needs_grh: false, name };
            port(vec![Path { fabric, gid: Ipv6Addr::LOCALHOST }])
        };
        assert_eq!(pairs(&[0, 1, 2].map(named), &[1, 2].map(named)), [[1, 0], [2, 1]]);
    }

    #[test]
    fn a_socket_pairs_with_a_nic_only_from_the_port_that_nics_send_to() {
        let nic = path("v4 10.0.0.1");
        let socket = |port| Path { fabric: Fabric::SoftRoce { port }, ..nic };
        let usual = socket(PORT);
        let other = socket(40_000);
        for (one, another, count) in [(usual, nic, 1), (other, nic, 0), (usual, other, 1)] {
            let [one, another] = [one, another].map(|it| [port(vec![it])]);
            assert_eq!([pairs(&one, &another).len(), pairs(&another, &one).len()], [count; 2]);
        }
    }

    #[test]
    fn different_fabrics_subnets_and_families_do_not_pair() {
        let all = ports(&["ib fe80::1", "ib fec0::1", "v1 fe80::1", "v4 10.0.0.1", "v6 fd00::1"]);
        for (i, j) in (0..5).flat_map(|i| (0..5).map(move |j| (i, j))) {
            assert_eq!(pairs(&all[i..=i], &all[j..=j]).len(), usize::from(i == j));
        }
    }

    #[test]
    fn a_ranks_own_ports_come_first_and_then_those_on_the_rails_of_either() {
        let host = |number: usize, own: usize| {
            let on_rail = |rail| PortAddress {
                is_near: rail == own,
                ..port(vec![path(&format!("v4 10.{rail}.0.{number}"))])
            };
            Vec::from_iter((0..3).map(on_rail))
        };
        let tiers =
            Vec::from_iter(plan(&host(1, 0), &host(2, 2)).iter().map(|it| (it.tier, it.ports)));
        assert_eq!(tiers[..4], [(0, [0, 2]), (1, [0, 0]), (1, [2, 2]), (2, [1, 1])]);
        assert_eq!(tiers[4..], [(CROSSED, [0, 1]), (CROSSED, [1, 0])]);
    }

    #[test]
    fn of_a_ports_addresses_one_in_a_subnet_of_the_peers_is_tried_first() {
        let first = ports(&["v4 10.7.0.1, v4 192.168.100.1, v6 fd00::1"]);
        let second = ports(&["v4 192.168.100.2, v6 fd00::2"]);
        let tried = Vec::from_iter(plan(&first, &second)[0].paths.iter().map(|it| it[0]));
        assert_eq!(tried, ["v4 192.168.100.1", "v6 fd00::1", "v4 10.7.0.1"].map(path));
    }
}
