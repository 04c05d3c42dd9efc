//! What the parts of the state machine share: who this rank is, its time, its links and its outputs.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use tensorlane_base::settings::Ports;
use tensorlane_base::{Error, Rank, Report, Result, Settings};

use super::timing::Timing;
use crate::frame::{Door, Frame, Member, Place, Roster, UNNUMBERED};
use crate::keyring::{Credential, Keyring};

/// Names a connection. Those that we dial are even, and those that we accept are odd.
pub type LinkId = usize;

/// The connection with which a joining rank looks for rank 0. The caller dials this one itself.
pub const ROOT_LINK: LinkId = 0;

/// The id of the connection that is accepted after `count` others.
pub fn accepted_link(count: usize) -> LinkId {
    2 * count + 1
}

/// A message from another rank, its loss or its arrival.
#[derive(Debug, PartialEq)]
pub enum Event {
    /// The rank sent these bytes. Each rank's messages arrive once and in order.
    Message(Rank, Vec<u8>),
    /// The rank's process has left, died or timed out, permanently. The error names it.
    Down(Rank, Error),
    /// A process is about to join. Until the caller [acknowledges](crate::Cluster::acknowledge) that, it
    /// waits for a moment. Nothing more comes from any that it replaces.
    Listed(Box<Newcomer>),
    /// It has joined.
    Announced(Rank),
}

/// A process that attaches to the job, or replaces one of its ranks.
#[derive(Debug, PartialEq)]
pub struct Newcomer {
    /// At or past the job's size, if it attaches.
    pub rank: Rank,
    /// Tells it from any other process.
    pub incarnation: u64,
    /// How often its rank has now been replaced, and why the last process was lost.
    pub replaces: Option<(u32, Error)>,
    /// What we show it on a provider's connection, and what it must show us.
    pub proofs: [[u8; 32]; 2],
}

/// A rank, and its number for a request.
pub type Requester = (Rank, u64);

/// How a connection ended.
#[derive(Clone, Debug)]
pub enum End {
    /// With a FIN, after both ends had authenticated.
    Closed,
    /// The attempt to connect was refused.
    Refused(Error),
    /// It was reset, or the network reported an error.
    Broken(Error),
    /// This process had no descriptor for it.
    Shortage(Error),
    /// The other end has another secret or another protocol.
    Fault(Error),
}

#[derive(Debug, PartialEq)]
pub enum Output {
    Dial(LinkId, SocketAddr, Credential),
    Send(LinkId, Frame),
    /// Close the connection with a FIN, once its queued frames have been sent.
    Close(LinkId),
    /// Close the connection now, with a reset.
    Abort(LinkId),
    /// Call `handle_delivered` if the other host has acknowledged all that was sent on the link.
    CheckDelivery(LinkId),
    /// A new link to the rank works. The text says what became of the last.
    Reconnected(Rank, String),
    /// The roster, or why the job did not form.
    Joined(Result<Roster>),
    Event(Event),
    /// On rank 0, listen there if need be, and pass the rest to `handle_door`.
    OpenDoor(Requester, Place, Duration),
    /// Rank 0's reply to the request with this number.
    Reply(u64, Result<Option<Door>>),
}

pub struct Context {
    pub rank: Rank,
    pub size: usize,
    pub me: Member,
    pub timing: Timing,
    /// For how long this rank has run. It leaves out the time for which the process was stopped.
    pub now: Duration,
    /// The same, with that time.
    pub real_time: Duration,
    pub keyring: Keyring,
    /// How many processes have been listed since the job formed, as far as this rank has heard.
    pub epoch: u64,
    ports: Ports,
    owners: BTreeMap<LinkId, Rank>,
    last_dialled: LinkId,
    outputs: VecDeque<Output>,
}

impl Context {
    pub fn new(rank: Rank, size: usize, me: Member, keyring: Keyring, settings: &Settings) -> Self {
        Self {
            rank,
            size,
            me,
            timing: Timing::new(settings),
            ports: settings.ports,
            now: Duration::ZERO,
            real_time: Duration::ZERO,
            keyring,
            epoch: 0,
            owners: BTreeMap::new(),
            last_dialled: ROOT_LINK,
            outputs: VecDeque::new(),
        }
    }

    /// How errors name this process.
    pub fn who(&self) -> String {
        if self.rank == UNNUMBERED { "this process".into() } else { format!("rank {}", self.rank) }
    }

    pub fn firewall_advice(&self) -> String {
        self.ports.advice("TCP")
    }

    pub fn push(&mut self, output: Output) {
        self.outputs.push_back(output);
    }

    pub fn pop(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// The rank at the other end of `link`, if that is known and the link is in use.
    pub fn owner(&self, link: LinkId) -> Option<Rank> {
        self.owners.get(&link).copied()
    }

    pub fn assign(&mut self, link: LinkId, rank: Rank) {
        self.owners.insert(link, rank);
    }

    /// Forgets a connection that has ended.
    pub fn release(&mut self, link: LinkId) {
        self.owners.remove(&link);
    }

    pub fn dial(&mut self, rank: Rank, address: SocketAddr, credential: Credential) -> LinkId {
        self.last_dialled += 2;
        self.assign(self.last_dialled, rank);
        self.push(Output::Dial(self.last_dialled, address, credential));
        self.last_dialled
    }

    pub fn send(&mut self, link: LinkId, frame: Frame) {
        self.push(Output::Send(link, frame));
    }

    pub fn close(&mut self, link: LinkId) {
        self.release(link);
        self.push(Output::Close(link));
    }

    pub fn close_with_goodbye(&mut self, link: LinkId, reason: Option<Report>) {
        self.send(link, Frame::Goodbye(reason));
        self.close(link);
    }

    pub fn abort(&mut self, link: LinkId) {
        self.release(link);
        self.push(Output::Abort(link));
    }

    /// Where a rank that we reach at `address` reaches us, if it is on this host.
    pub fn neighbour_address(&self, address: SocketAddr) -> Option<SocketAddr> {
        let ours = self.me.address;
        let theirs = address.ip();
        let is_neighbour = theirs.is_loopback()
            || theirs == ours.ip()
            || self.me.ipv6.is_some_and(|ip| theirs == ip && !ip.is_unspecified());
        let ip = if ours.ip().is_unspecified() { theirs } else { ours.ip() };
        is_neighbour.then(|| SocketAddr::new(ip, ours.port()))
    }
}
