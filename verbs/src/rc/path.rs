//! How a port is reached.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use tensorlane_soft_roce::PORT;

/// The most ports that a rank uses.
pub const MAX_PORTS: usize = 16;
/// The most addresses of one port that are tried.
pub const MAX_PATHS: usize = 4;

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
    pub fn affinity(&self, other: &Self) -> Option<u32> {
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
