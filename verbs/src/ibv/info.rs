//! The attributes of a machine's devices, ports and GIDs, as plain data.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::rc::path::{Fabric, Path};

/// An RDMA device.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Whether it is an iWARP device.
    pub iwarp: bool,
    /// The most READs in flight on a reliable connection; 0 if it has none.
    pub max_reads: usize,
    /// The most receives in a shared queue; 0 if it has none.
    pub max_receives: usize,
    /// The most work requests in one queue of a queue pair.
    pub max_requests: usize,
    /// The most entries in a completion queue.
    pub max_completions: usize,
    /// Its ports.
    pub ports: Vec<PortInfo>,
}

/// One port of a device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PortInfo {
    /// From 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// What it is plugged into.
    pub link: Link,
    /// The link's speed.
    pub mbit_per_s: u32,
    /// The most payload in a packet.
    pub mtu: usize,
    /// The most bytes in one work request.
    pub max_message: usize,
    /// Its address on InfiniBand.
    pub lid: u16,
    /// Whether InfiniBand packets need a global route header.
    pub needs_grh: bool,
    /// The entries of its GID table that are in use and can be read.
    pub gids: Vec<Gid>,
    /// Its partition keys, by index.
    pub pkeys: Vec<u16>,
}

/// How far a port has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, which no subnet manager has finished setting up.
    Initializing,
    /// It carries traffic.
    Active,
}

/// A port's link layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Link {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet, and so RoCE.
    Ethernet,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// The packets that it is for.
    pub kind: GidKind,
    /// An IPv4 address is mapped into IPv6.
    pub address: Ipv6Addr,
    /// The network interface that it comes from.
    pub interface: Option<String>,
    /// Whether this network namespace has the address. A pod may see those of others too.
    pub is_ours: bool,
}

/// A GID's packet format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GidKind {
    /// InfiniBand.
    #[serde(rename = "infiniband")]
    InfiniBand,
    /// Raw Ethernet, which no router forwards.
    RoceV1,
    /// UDP.
    RoceV2,
}

impl PortInfo {
    /// How it is reached at `gid`, as a port of the device with this name.
    pub(super) fn path(&self, device: &str, gid: &Gid) -> Path {
        let Self { lid, needs_grh, .. } = *self;
        let fabric = match gid.kind {
            GidKind::InfiniBand => {
                Fabric::InfiniBand { lid, needs_grh, name: crc32fast::hash(device.as_bytes()) }
            }
            GidKind::RoceV1 => Fabric::RoceV1,
            GidKind::RoceV2 => Fabric::RoceV2,
        };
        Path { fabric, gid: gid.address }
    }
}

impl Gid {
    /// Whether it is InfiniBand's or an IP address that someone has assigned. Every Ethernet port has
    /// a link-local one, wherever its cable goes.
    pub(super) fn is_assigned(&self) -> bool {
        match (self.kind, self.address.to_canonical()) {
            (GidKind::InfiniBand, _) => true,
            (_, IpAddr::V4(it)) => !it.is_link_local(),
            (_, IpAddr::V6(it)) => !it.is_unicast_link_local(),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        write!(f, "{} = {kind} {}", self.index, self.address.to_canonical())?;
        self.interface.iter().try_for_each(|interface| write!(f, " on {interface}"))
    }
}

/// Something that is wrong, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// What is wrong.
    pub what: String,
    /// What to do.
    pub remedy: String,
}

impl Problem {
    /// A problem from its two parts.
    pub fn new(what: impl fmt::Display, remedy: impl fmt::Display) -> Self {
        Self { what: what.to_string(), remedy: remedy.to_string() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.what, self.remedy)
    }
}
