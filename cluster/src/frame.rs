//! The messages on a link, after both ends have authenticated.

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::Addresses;
use tensorlane_base::{Rank, Report};
use tensorlane_topology::Allowance;

/// Raise this with any change to what ranks say to each other, on a link or through a provider.
pub const PROTOCOL_VERSION: u32 = 3;

/// A rank's listening address and its incarnation, a random number that distinguishes it from any
/// earlier process with that rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// A rank on rank 0's host may join with an unspecified IP address, which rank 0 fills in.
    pub address: SocketAddr,
    /// A second address with the same port, for ranks that have no IPv4.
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
    /// The resources that the launcher bound the rank to.
    pub allowance: Allowance,
}

/// The membership list that a rank receives on joining. Its parts are reference-counted, so rank 0
/// holds each only once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub members: Arc<[Member]>,
    /// The ranks on the receiver's host, including the receiver, grouped by their resources.
    pub neighbours: Arc<BTreeMap<Allowance, Vec<Rank>>>,
}

impl Roster {
    /// Whether the roster is valid for `rank` in a job of `size` ranks.
    pub fn fits(&self, rank: Rank, size: usize) -> bool {
        let neighbours = || self.neighbours.values().flatten();
        self.members.len() == size
            && neighbours().any(|&it| it == rank)
            && neighbours().all(|&it| it < size)
    }
}

/// The dialler's first frame on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub rank: Rank,
    pub size: usize,
    pub incarnation: u64,
    /// Knowing this shows that the dialler has the same roster. A rank that is joining does not
    /// know rank 0's until it is welcomed.
    pub your_incarnation: Option<u64>,
    /// A link replaces those of the pair's earlier generations.
    pub generation: u64,
    /// Whether this connection is the lifeline of that generation's link.
    pub is_lifeline: bool,
    /// Where the dialler listens, if the two ranks are on one host.
    pub neighbour_at: Option<SocketAddr>,
}

/// A rank's request to be on the roster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    pub member: Member,
    pub host_info: HostInfo,
    /// The address at which this rank reached rank 0, and an IPv6 address of rank 0 that it has a
    /// route to.
    pub root: Addresses,
}

/// What is delivered once and in order, however many links that takes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Payload {
    /// The first to rank 0.
    Join(Join),
    /// To rank 0, from a rank whose join has timed out. Rank 0 then tells all ranks which are
    /// missing.
    Overdue,
    /// From rank 0, when all have joined.
    Roster(Roster),
    Message(Vec<u8>),
}

/// Wherever a frame has `received`, that acknowledges the payloads with lower numbers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame {
    Hello(Hello),
    /// The listener's first frame on a link that it takes.
    Welcome {
        incarnation: u64,
    },
    Heartbeat {
        received: u64,
        /// The sender has heard nothing for a while, and wants a new link.
        is_stuck: bool,
    },
    Data {
        number: u64,
        received: u64,
        payload: Payload,
    },
    /// Asks rank 0 whether this rank, whose port refuses connections, has gone.
    Inquiry(Rank),
    /// Rank 0's answer, if it has.
    Gone(Rank),
    /// The last frame, with the error unless the rank is leaving cleanly.
    Goodbye(Option<Report>),
}
