//! The messages on a link, after both ends have authenticated.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tensorlane_base::settings::Addresses;
use tensorlane_base::{Rank, Report};
use tensorlane_topology::Allowance;

use crate::keyring::TicketId;

/// Raise this with any change to what ranks say to each other, on a link or through a provider.
pub const PROTOCOL_VERSION: u32 = 4;
/// The rank of a process that attaches, until rank 0 has given it one.
pub const UNNUMBERED: Rank = u32::MAX as Rank;
/// The most processes that may be attached to a job at once, and that may ever attach to it.
pub const MAX_ATTACHED: usize = 1 << 12;
pub const MAX_ATTACHES: usize = 1 << 24;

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
    /// For a process that comes after the job has formed.
    pub admission: Option<Box<Admission>>,
}

impl Roster {
    /// Whether the roster is valid for `rank` in a job of `size` ranks.
    pub fn fits(&self, rank: Rank, size: usize) -> bool {
        let neighbours = || self.neighbours.values().flatten();
        self.members.len() == size
            && (rank == UNNUMBERED || neighbours().any(|&it| it == rank))
            && neighbours().all(|&it| it < size)
            && self.admission.as_ref().map_or(rank < size, |it| it.fits(rank, size))
    }
}

/// A process's number, and what has changed in the job since it formed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    pub rank: Rank,
    pub member: Member,
    pub epoch: u64,
    /// How often each rank has been replaced, if it has.
    pub restarts: BTreeMap<Rank, u32>,
    pub attached: Vec<Listing>,
    /// The job's own ranks that have gone.
    pub down: Vec<(Rank, Report)>,
    /// For a process that attaches, the [key](crate::keyring::Keyring::seal) of all that have.
    pub sealed_key: Option<u128>,
}

impl Admission {
    fn fits(&self, rank: Rank, size: usize) -> bool {
        let is_attached = (size..size + MAX_ATTACHES).contains(&self.rank);
        (if rank == UNNUMBERED { is_attached } else { self.rank == rank })
            && self.sealed_key.is_some() == is_attached
            && self.restarts.keys().all(|&it| it < size)
            && self.down.iter().all(|it| it.0 < size && it.0 != self.rank)
            && self.attached.iter().all(|it| it.ticket.is_some() && it.fits(self.rank, size))
    }
}

/// A process that has come after the job formed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub rank: Rank,
    pub member: Member,
    /// The ticket with which it attached.
    pub ticket: Option<TicketId>,
    /// Or else how often its rank has now been replaced, and why the last process was lost.
    pub replaces: Option<(u32, Report)>,
}

impl Listing {
    /// Whether it makes sense to `rank` in a job of `size`.
    pub fn fits(&self, rank: Rank, size: usize) -> bool {
        let ranks = if self.ticket.is_some() { size..size + MAX_ATTACHES } else { 1..size };
        ranks.contains(&self.rank)
            && self.rank != rank
            && self.ticket.is_some() != self.replaces.is_some()
    }
}

/// What rank 0 tells of processes that come and go.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum News {
    /// The job's own ranks answer with [`Payload::Listed`].
    Listed(Listing),
    /// That process has now joined.
    Announced(Rank),
    Lost(Rank, Report),
}

/// Where the holders of a ticket are to reach rank 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// Where the job's own ranks do.
    Job,
    /// At the addresses of this interface of its host.
    Interface(String),
    /// At those of these addresses that its host has, and at this port unless that is 0.
    Address(Vec<IpAddr>, u16),
}

/// A ticket without its secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Door {
    pub ticket: TicketId,
    /// The job's size.
    pub size: usize,
    /// The name of rank 0's host, and what tells its loopback network from any other.
    pub host: String,
    pub network: u64,
    pub addresses: Vec<IpAddr>,
    pub port: u16,
}

/// What one of the job's own ranks asks of rank 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// A ticket that is valid for so long. The reply has its door.
    Invite(Place, Duration),
    Revoke(TicketId),
    Detach(Rank),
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
    /// How many newcomers the dialler has heard of.
    pub epoch: u64,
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
    /// From rank 0.
    News(News),
    /// To rank 0: this rank can now deal with that newcomer.
    Listed(Rank),
    /// To rank 0: that rank listens where this one cannot dial it.
    CallMe(Rank),
    /// From rank 0: dial that rank.
    Call(Rank),
    /// To rank 0, with a number for its reply.
    Request(u64, Request),
    Reply(u64, Result<Option<Door>, Report>),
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
    /// In place of a welcome: the listener cannot yet tell whether the dialler belongs, so dial again.
    Later,
}
