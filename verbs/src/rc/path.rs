//! How a port is reached, and which local port is paired with which of a peer's.

use std::cmp::Reverse;
use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use tensorlane_soft_roce::PORT;

/// The most ports that a rank uses.
pub const MAX_RAILS: usize = 16;

/// How a port is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub fabric: Fabric,
    pub gid: Ipv6Addr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fabric {
    InfiniBand {
        lid: u16,
        /// Virtual functions share a LID, and only a global route header tells them apart.
        needs_grh: bool,
        /// A hash of the device's name. Hosts are cabled alike, so equal names share a switch.
        name: u32,
    },
    RoceV1,
    RoceV2,
    /// RoCE v2 from a socket, whose port may not be the one that NICs send to.
    SoftRoce {
        port: u16,
    },
}

impl Path {
    /// `None` if the two ports cannot reach each other. A higher score means that they are more
    /// likely to share a switch.
    fn affinity(&self, other: &Self) -> Option<u32> {
        let common = (self.gid.to_bits() ^ other.gid.to_bits()).leading_zeros();
        let is_ipv4 = |path: &Self| path.gid.to_ipv4_mapped().is_some();
        match (self.fabric, other.fabric) {
            // Past the subnet prefix a GID is a serial number, which says nothing of the wiring.
            (Fabric::InfiniBand { name: one, .. }, Fabric::InfiniBand { name, .. }) => {
                (common >= 64).then_some(128 + u32::from(one == name))
            }
            (Fabric::RoceV1, Fabric::RoceV1) => Some(0),
            (Fabric::RoceV2, Fabric::RoceV2 | Fabric::SoftRoce { port: PORT })
            | (Fabric::SoftRoce { port: PORT }, Fabric::RoceV2)
            | (Fabric::SoftRoce { .. }, Fabric::SoftRoce { .. }) => {
                (is_ipv4(self) == is_ipv4(other)).then_some(common)
            }
            _ => None,
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subnet = self.gid.to_bits() >> 64;
        match self.fabric {
            Fabric::InfiniBand { lid, .. } => {
                write!(f, "InfiniBand LID {lid} in subnet {subnet:x}")
            }
            Fabric::RoceV1 => write!(f, "RoCE v1 {}", self.gid.to_canonical()),
            Fabric::RoceV2 => write!(f, "RoCE v2 {}", self.gid.to_canonical()),
            Fabric::SoftRoce { port } => {
                write!(f, "UDP {}", SocketAddr::new(self.gid.to_canonical(), port))
            }
        }
    }
}

/// Pairs each port with at most one of the other end's, best match first. The lower rank's ports
/// must be `first`, so that both ends get the same list.
pub fn pair(first: &[Path], second: &[Path]) -> Vec<(usize, usize)> {
    let mut candidates = Vec::new();
    for (i, one) in first.iter().enumerate() {
        for (j, other) in second.iter().enumerate() {
            candidates.extend(one.affinity(other).map(|affinity| (Reverse(affinity), i, j)));
        }
    }
    candidates.sort_unstable();
    let mut pairs: Vec<(usize, usize)> = Vec::new();
    for (_, i, j) in candidates {
        if pairs.iter().all(|taken| taken.0 != i && taken.1 != j) {
            pairs.push((i, j));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(texts: &[&str]) -> Vec<Path> {
        let path = |text: &&str| match text.split_once(' ').unwrap() {
            ("ib", gid) => (Fabric::InfiniBand { lid: 1, needs_grh: false, name: 0 }, gid.parse()),
            ("v1", gid) => (Fabric::RoceV1, gid.parse()),
            ("v4", address) => (Fabric::RoceV2, format!("::ffff:{address}").parse()),
            (_, gid) => (Fabric::RoceV2, gid.parse()),
        };
        texts.iter().map(path).map(|(fabric, gid)| Path { fabric, gid: gid.unwrap() }).collect()
    }

    #[test]
    fn roce_ports_pair_by_subnet_whatever_their_order() {
        let first = paths(&["v4 10.1.0.1", "v4 10.2.0.1", "v4 172.16.0.1"]);
        let second = paths(&["v4 10.2.0.2", "v4 10.1.0.2"]);
        assert_eq!(pair(&first, &second), [(0, 1), (1, 0)]);
    }

    #[test]
    fn infiniband_ports_pair_in_order_and_come_first() {
        let first = paths(&["v4 10.0.0.1", "ib fe80::b8ce:f603:a:1", "ib fe80::1070:fd03:b:1"]);
        let second = paths(&["ib fe80::1070:fd03:b:2", "ib fe80::b8ce:f603:a:2", "v4 10.0.0.2"]);
        assert_eq!(pair(&first, &second), [(1, 0), (2, 1), (0, 2)]);
    }

    #[test]
    fn infiniband_ports_pair_by_name_when_one_host_lacks_some() {
        let named = |name| Path {
            fabric: Fabric::InfiniBand { lid: 1, needs_grh: false, name },
            gid: Ipv6Addr::LOCALHOST,
        };
        assert_eq!(pair(&[0, 1, 2].map(named), &[1, 2].map(named)), [(1, 0), (2, 1)]);
    }

    #[test]
    fn a_socket_pairs_with_a_nic_only_from_the_port_that_nics_send_to() {
        let nic = paths(&["v4 10.0.0.1"])[0];
        let socket = |port| Path { fabric: Fabric::SoftRoce { port }, ..nic };
        let usual = socket(PORT);
        let other = socket(40_000);
        for (one, another, pairs) in [(usual, nic, 1), (other, nic, 0), (usual, other, 1)] {
            assert_eq!(
                [pair(&[one], &[another]).len(), pair(&[another], &[one]).len()],
                [pairs; 2]
            );
        }
    }

    #[test]
    fn different_fabrics_subnets_and_families_do_not_pair() {
        let all = paths(&["ib fe80::1", "ib fec0::1", "v1 fe80::1", "v4 10.0.0.1", "v6 fd00::1"]);
        for (i, j) in (0..5).flat_map(|i| (0..5).map(move |j| (i, j))) {
            assert_eq!(pair(&all[i..=i], &all[j..=j]).len(), usize::from(i == j));
        }
    }
}
