//! What travels on a link once both ends have proved the secret.

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::Addresses;
use tensorlane_base::{Rank, Report};
use tensorlane_topology::Allowance;

/// Raise this with any change to what ranks say to each other, on a link or through a provider.
pub const PROTOCOL_VERSION: u32 = 2;

/// Where a rank listens, and the random number that tells it from any earlier process of that rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// A rank on rank 0's host that does not know how others reach it joins with no IP address.
    pub address: SocketAddr,
    /// Beside an IPv4 address, where it listens on the same port for ranks that have none.
    pub ipv6: Option<Ipv6Addr>,
    pub incarnation: u64,
}

impl Member {
    pub fn addresses(&self) -> Addresses {
        Addresses { main: self.address.ip(), ipv6: self.ipv6 }
    }

    /// Where `caller` reaches it, if they share an address family.
    pub fn address_for(&self, caller: &Self) -> Option<SocketAddr> {
        let ip = self.addresses().seen_from(&caller.addresses())?;
        Some(SocketAddr::new(ip, self.address.port()))
    }
}

/// Which host a rank is on, and what it may use there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostInfo {
    /// The same for all ranks on one host.
    pub host: String,
    /// What the launcher gave it.
    pub allowance: Allowance,
}

/// What a rank learns by joining. Its parts are shared, so that rank 0 holds each only once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub members: Arc<[Member]>,
    /// The ranks on its own host, itself too.
    pub neighbours: Arc<BTreeMap<Allowance, Vec<Rank>>>,
}

impl Roster {
    /// Whether it can be meant for `rank` of a job of `size`.
    pub fn fits(&self, rank: Rank, size: usize) -> bool {
        let neighbours = || self.neighbours.values().flatten();
        self.members.len() == size
            && neighbours().any(|&it| it == rank)
            && neighbours().all(|&it| it < size)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame {
    /// The first frame to rank 0.
    Join {
        rank: Rank,
        size: usize,
        member: Member,
        host_info: HostInfo,
        /// Rank 0's address that this rank came to, and an IPv6 one to which it has a route.
        root: Addresses,
    },
    /// To rank 0, from a rank that has waited long enough: tell everyone who is missing.
    Overdue,
    /// From rank 0, when all have joined.
    Roster(Roster),
    /// The first frame on any other link. Knowing the listener's incarnation shows that the caller
    /// has the same roster.
    Hello {
        rank: Rank,
        your_incarnation: u64,
    },
    Heartbeat,
    Message(Vec<u8>),
    /// The last frame: a clean leave, or why not.
    Goodbye(Option<Report>),
}
