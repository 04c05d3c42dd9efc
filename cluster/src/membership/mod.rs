//! Tracks which ranks have joined and which are lost. This is a state machine with no sockets,
//! threads or clock.
//!
//! Two ranks that dial each other at once get two links. Each sends on its first link and receives
//! on both, which keeps each direction in order without a tie-break.

mod roster;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::settings::{Addresses, PEER_TIMEOUT, Ports, SIZE};
use tensorlane_base::{Error, ErrorKind, Rank, Result, Settings, ensure, error, list_ranks};

use self::roster::{JoinRequests, is_local, rosters};
use crate::frame::{Frame, HostInfo, Member, Roster};
use crate::launcher::Exits;
use crate::meeting::first_of_each_family;

/// How long a rank whose join has timed out waits for rank 0 to say which ranks are missing.
const OVERDUE_GRACE: Duration = Duration::from_secs(2);

/// A link that we dialled has the peer's rank as its id. Accepted ones count up from the job's size.
pub type LinkId = usize;

/// A message from another rank, or its loss.
#[derive(Debug, PartialEq)]
pub enum Event {
    /// The rank sent these bytes. Each rank's messages arrive in order.
    Message(Rank, Vec<u8>),
    /// The rank has left, died or timed out, permanently. The error names it.
    Down(Rank, Error),
}

#[derive(Debug, PartialEq)]
pub enum Output {
    Dial(LinkId, SocketAddr),
    Send(LinkId, Frame),
    /// Close the link once its queued frames have been sent.
    Close(LinkId),
    /// The roster, or why the job did not form.
    Joined(Result<Roster>),
    Event(Event),
}

enum Phase {
    /// Rank 0 collects the members here.
    Joining {
        waited: Duration,
        members: JoinRequests,
    },
    Joined(Arc<[Member]>),
    /// Holds the error if this rank ran out of descriptors before the job formed.
    Ended(Option<Error>),
}

#[derive(Default)]
struct Peer {
    links: Vec<LinkId>,
    silence: Duration,
    /// The address that we dialled, until the peer's first frame arrives.
    dialled: Option<SocketAddr>,
}

pub struct Membership {
    rank: Rank,
    size: usize,
    me: Member,
    host_info: HostInfo,
    root: SocketAddr,
    /// An IPv6 address of rank 0 that this rank has a route to. On rank 0, one that another rank
    /// has a route to.
    root_ipv6: Option<Ipv6Addr>,
    /// For each address of rank 0, the result of the last attempt to connect.
    calls_to_root: BTreeMap<SocketAddr, String>,
    /// On rank 0, the addresses at which other hosts have reached it.
    reached_at: Vec<IpAddr>,
    ports: Ports,
    peer_timeout: Duration,
    join_timeout: Duration,
    join_timeout_source: &'static str,
    phase: Phase,
    peers: BTreeMap<Rank, Peer>,
    down: BTreeMap<Rank, Error>,
    owners: BTreeMap<LinkId, Rank>,
    outputs: VecDeque<Output>,
}

impl Membership {
    pub fn new(
        rank: Rank,
        size: usize,
        me: Member,
        host_info: HostInfo,
        root: SocketAddr,
        settings: &Settings,
    ) -> Self {
        Self {
            rank,
            size,
            me,
            host_info: host_info.clone(),
            root,
            root_ipv6: None,
            calls_to_root: BTreeMap::new(),
            reached_at: Vec::new(),
            ports: settings.ports,
            peer_timeout: settings.peer_timeout,
            join_timeout: settings.join_timeout,
            join_timeout_source: settings.join_timeout_source,
            phase: Phase::Joining {
                waited: Duration::ZERO,
                members: [(rank, (me, host_info))].into(),
            },
            peers: BTreeMap::new(),
            down: BTreeMap::new(),
            owners: BTreeMap::new(),
            outputs: VecDeque::new(),
        }
    }

    /// Charges `time`, which was spent finding rank 0, to the join timeout.
    pub fn handle_delay(&mut self, time: Duration) {
        if let Phase::Joining { waited, .. } = &mut self.phase {
            *waited += time;
        }
    }

    /// Records that this rank has a route to rank 0 at each of `roots`.
    pub fn handle_routes(&mut self, roots: &[SocketAddr]) {
        let ips = Vec::from_iter(roots.iter().map(SocketAddr::ip).filter(|&ip| !is_local(ip)));
        self.root_ipv6 = first_of_each_family(&ips).and_then(|it| it.ipv6);
    }

    /// How often to call `handle_tick`.
    pub fn tick(&self) -> Duration {
        (self.peer_timeout / 20).min(self.join_timeout / 10).min(Duration::from_secs(1))
    }

    /// Whether the caller should keep trying to connect link 0 to rank 0, which may start late.
    pub fn seeks_root(&self) -> bool {
        self.rank != 0
            && matches!(self.phase, Phase::Joining { .. })
            && !self.peers.contains_key(&0)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended(_))
    }

    /// Whether the job did not form because this rank had no descriptor to accept a connection.
    pub fn ran_out_of_descriptors(&self) -> bool {
        matches!(self.phase, Phase::Ended(Some(_)))
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Link 0 is being connected to rank 0 at `root`.
    pub fn handle_calling_root(&mut self, root: SocketAddr) {
        self.root = root;
        self.calls_to_root.entry(root).or_insert_with(|| "no reply".into());
    }

    pub fn handle_root_found(&mut self) {
        self.adopt(0, 0);
        // IPv4 is tried first, so reaching rank 0 by IPv6 means that IPv4 does not work from here.
        if let Some(ip) = self.me.ipv6.take_if(|_| self.root.is_ipv6()) {
            self.me.address.set_ip(ip.into());
        }
        let Self { rank, size, me: member, .. } = *self;
        let root = Addresses { main: self.root.ip(), ipv6: self.root_ipv6 };
        self.send(0, Frame::Join { rank, size, member, host_info: self.host_info.clone(), root });
    }

    /// Starts watching `rank`, if we do not already.
    pub fn watch(&mut self, rank: Rank) {
        let Phase::Joined(roster) = &self.phase else { return };
        if !self.peers.contains_key(&rank) && !self.down.contains_key(&rank) {
            let ours = roster[self.rank];
            let theirs = roster[rank];
            let Some(address) = theirs.address_for(&ours) else {
                let error = error!(
                    Unavailable,
                    "rank {} at {} and rank {rank} at {} have no address family in common",
                    self.rank,
                    ours.addresses(),
                    theirs.addresses()
                );
                return self.lose(rank, error);
            };
            self.outputs.push_back(Output::Dial(rank, address));
            self.adopt(rank, rank);
            self.peers.entry(rank).or_default().dialled = Some(address);
            let incarnation = theirs.incarnation;
            self.send(rank, Frame::Hello { rank: self.rank, your_incarnation: incarnation });
        }
    }

    pub fn send(&mut self, rank: Rank, frame: Frame) {
        if let Some(&link) = self.peers.get(&rank).and_then(|peer| peer.links.first()) {
            self.outputs.push_back(Output::Send(link, frame));
        }
    }

    /// Ends this rank's part in the job, telling its peers why if there is a reason.
    pub fn leave(&mut self, reason: Option<Error>) {
        if self.has_ended() {
            return;
        }
        for peer in std::mem::take(&mut self.peers).into_values() {
            self.close_links(&peer.links, reason.as_ref());
        }
        if let Phase::Joining { .. } = std::mem::replace(&mut self.phase, Phase::Ended(None)) {
            let error = reason.unwrap_or_else(|| error!(Cancelled, "cancelled"));
            self.outputs.push_back(Output::Joined(Err(error)));
        }
    }

    /// Handles a local error. It ends the job only if that has not formed yet.
    pub fn handle_fault(&mut self, error: Error) {
        if let Phase::Joining { .. } = self.phase {
            self.leave(Some(error.context(format_args!("rank {}", self.rank))));
        }
    }

    /// Refuses `link`, which was accepted on the spare descriptor and has sent its first frame.
    /// Both ends get the error.
    pub fn handle_shortage(&mut self, link: LinkId, frame: &Frame, cause: Error) {
        let error = cause.context(format_args!("rank {} cannot accept a connection", self.rank));
        let error = error.caused_by(self.rank);
        self.close_links(&[link], Some(&error));
        match (frame, &self.phase) {
            (_, Phase::Joining { .. }) => {
                self.leave(Some(error.clone()));
                self.phase = Phase::Ended(Some(error));
            }
            (&Frame::Hello { rank, your_incarnation }, Phase::Joined(_))
                if self.is_member(rank, your_incarnation) && !self.down.contains_key(&rank) =>
            {
                self.lose(rank, error);
            }
            _ => {}
        }
    }

    /// Whether a `Hello` with these fields comes from another rank of this job.
    fn is_member(&self, rank: Rank, our_incarnation: u64) -> bool {
        our_incarnation == self.me.incarnation && rank < self.size && rank != self.rank
    }

    /// A hint to append to an error, if we dialled `rank` and it never answered.
    fn unreached(&self, rank: Rank) -> Option<String> {
        let address = self.peers.get(&rank)?.dialled.filter(|it| !it.ip().is_loopback())?;
        let Phase::Joined(roster) = &self.phase else { return None };
        let ours = roster[self.rank].address_for(&roster[rank])?.ip();
        Some(format!(
            "rank {} at {ours} never reached it at {address}; {}",
            self.rank,
            self.advice()
        ))
    }

    fn advice(&self) -> String {
        self.ports.advice("TCP")
    }

    /// Handles the launcher's list of exits. A rank that is connected to rank 0 ignores it, because
    /// the job may have formed and the roster may be in flight.
    pub fn handle_exits(&mut self, Exits { first, root }: Exits) {
        let no_match_error = self.rank == 0 || (root && self.seeks_root());
        if let (Phase::Joining { .. }, Some(rank), true) = (&self.phase, first, no_match_error) {
            let error = error!(Unavailable, "rank {rank} died or exited before the job had formed");
            self.leave(Some(error.caused_by(rank)));
        }
    }

    /// Time is counted in ticks, not read from a clock, so that a rank that was itself stopped does
    /// not wake to find everyone else silent.
    pub fn handle_tick(&mut self) {
        let tick = self.tick();
        let timeout = self.peer_timeout;
        for rank in self.peers.keys().copied().collect::<Vec<_>>() {
            let Some(peer) = self.peers.get_mut(&rank) else { continue };
            peer.silence += tick;
            if peer.silence + tick < timeout {
                self.send(rank, Frame::Heartbeat);
            } else {
                let why = format!("was silent for {timeout:?} ({PEER_TIMEOUT})");
                let hint = self.unreached(rank).unwrap_or("is it stopped or cut off?".into());
                self.lose(rank, error!(Unavailable, "rank {rank} {why}; {hint}"));
            }
        }
        let Phase::Joining { waited, .. } = &mut self.phase else { return };
        *waited += tick;
        if *waited < self.join_timeout {
            return;
        }
        let is_past_grace = *waited >= self.join_timeout + OVERDUE_GRACE;
        if self.rank == 0 {
            self.give_up_on_the_missing();
        } else if self.seeks_root() || is_past_grace {
            self.give_up_on_root();
        } else {
            self.send(0, Frame::Overdue);
        }
    }

    fn give_up_on_root(&mut self) {
        let rank = self.rank;
        let timeout = self.join_timeout;
        let mut why = format!(
            "rank 0 did not answer at {} within {timeout:?} ({})",
            self.root, self.join_timeout_source
        );
        if self.seeks_root() && !is_local(self.root.ip()) {
            let calls = self.calls_to_root.iter().map(|(root, how)| format!("{root} ({how})"));
            let calls = Vec::from_iter(calls).join(" and ");
            why += &format!("; rank {rank} at {} called {calls}", self.me.addresses());
            why += &format!("; {}", self.advice());
        }
        self.leave(Some(error!(DeadlineExceeded, "{why}").caused_by(0)));
    }

    pub fn handle_closed(&mut self, link: LinkId, cause: Error) {
        if link == 0 && self.seeks_root() {
            match cause.kind() {
                ErrorKind::ResourceExhausted => self.handle_fault(cause.caused_by(self.rank)),
                _ => _ = self.calls_to_root.insert(self.root, cause.to_string()),
            }
            return;
        }
        let Some(rank) = self.owners.remove(&link) else { return };
        let Some(peer) = self.peers.get_mut(&rank) else { return };
        // Wait until all its links have closed, since its `Goodbye` may be in flight on the other.
        if peer.links.iter().all(|link| !self.owners.contains_key(link)) {
            let error = match cause.kind() {
                ErrorKind::Unavailable => match self.unreached(rank) {
                    Some(hint) => {
                        error!(
                            Unavailable,
                            "rank {rank} died or exited, or is cut off: {cause}; {hint}"
                        )
                    }
                    None => cause.context(format_args!("rank {rank} died or exited")),
                },
                ErrorKind::ResourceExhausted => {
                    let what = format!("rank {} cannot connect to rank {rank}", self.rank);
                    cause.context(what).caused_by(self.rank)
                }
                _ => cause.context(format_args!("cannot talk to rank {rank}")),
            };
            self.lose(rank, error);
        }
    }

    pub fn handle_frame(&mut self, link: LinkId, frame: Frame) {
        let Some(&rank) = self.owners.get(&link) else {
            if let Err(error) = self.admit(link, frame) {
                self.close_links(&[link], Some(&error));
                self.handle_fault(error);
            }
            return;
        };
        let peer = self.peers.entry(rank).or_default();
        peer.silence = Duration::ZERO;
        peer.dialled = None;
        let joining = matches!(self.phase, Phase::Joining { .. });
        match frame {
            Frame::Heartbeat => {}
            Frame::Message(bytes) => {
                self.outputs.push_back(Output::Event(Event::Message(rank, bytes)))
            }
            Frame::Overdue if self.rank == 0 => self.give_up_on_the_missing(),
            Frame::Roster(roster) if rank == 0 && joining && roster.fits(self.rank, self.size) => {
                self.form(roster);
            }
            Frame::Goodbye(None) => {
                self.lose(rank, error!(Unavailable, "rank {rank} has left the job"))
            }
            Frame::Goodbye(Some(report)) if joining => self.lose(rank, report.into()),
            Frame::Goodbye(Some(report)) => {
                let error = error!(Unavailable, "rank {rank} gave up: {}", Error::from(report));
                self.lose(rank, error);
            }
            _ => self.lose(rank, error!(Internal, "rank {rank} broke the protocol")),
        }
    }

    /// Takes the first frame on an accepted link.
    fn admit(&mut self, link: LinkId, frame: Frame) -> Result<()> {
        let our_size = self.size;
        let is_member = matches!(frame, Frame::Hello { rank, your_incarnation }
            if self.is_member(rank, your_incarnation));
        match (frame, &mut self.phase) {
            (
                Frame::Join { rank, size, member, host_info, root },
                Phase::Joining { members, .. },
            ) if self.rank == 0 => {
                let agree = size == our_size && rank < size;
                ensure!(
                    agree,
                    InvalidArgument,
                    "{SIZE} is {our_size} on rank 0 and {size} on rank {rank}"
                );
                let fresh = members.insert(rank, (member, host_info)).is_none();
                ensure!(fresh, InvalidArgument, "two processes claim to be rank {rank}");
                if !is_local(root.main) && !self.reached_at.contains(&root.main) {
                    self.reached_at.push(root.main);
                }
                self.root_ipv6 = self.root_ipv6.or(root.ipv6);
                let mut home =
                    first_of_each_family(&self.reached_at).unwrap_or(self.root.ip().into());
                // Ranks that came by different IPv4 networks may have no route to each other there.
                let is_split = self.reached_at.iter().filter(|ip| ip.is_ipv4()).count() > 1;
                if let Some(ip) = home.ipv6.or(self.root_ipv6)
                    && is_split
                    && members.len() == size
                    && roster::move_to_ipv6(members)
                {
                    home = IpAddr::V6(ip).into();
                }
                let rosters = (members.len() == size).then(|| rosters(members, home));
                let rosters = rosters.transpose()?.unwrap_or_default();
                self.adopt(rank, link);
                // Notify the joining thread first, so that it stops serving the invitation before
                // any other rank proceeds.
                if let Some((ours, theirs)) = rosters.split_first() {
                    self.form(ours.clone());
                    (1..)
                        .zip(theirs)
                        .for_each(|(rank, it)| self.send(rank, Frame::Roster(it.clone())));
                }
            }
            (Frame::Hello { rank, .. }, Phase::Joining { .. } | Phase::Joined(_)) if is_member => {
                match self.down.get(&rank).cloned() {
                    Some(error) => self.close_links(&[link], Some(&error)),
                    None => self.adopt(rank, link),
                }
            }
            (Frame::Join { rank, size, .. }, Phase::Joined(_)) if self.rank == 0 => {
                let why = match size == our_size {
                    true => format!("and has had a rank {rank}; two processes claim to be it"),
                    false => format!("with {our_size} ranks, but {SIZE} is {size} on rank {rank}"),
                };
                self.close_links(
                    &[link],
                    Some(&error!(InvalidArgument, "the job has formed already, {why}")),
                );
            }
            (_, Phase::Ended(Some(error))) => {
                let error = error.clone();
                self.close_links(&[link], Some(&error));
            }
            // The peer belongs to an earlier or a later job.
            _ => {
                let error =
                    error!(FailedPrecondition, "that address belongs to another incarnation");
                self.close_links(&[link], Some(&error));
            }
        }
        Ok(())
    }

    fn adopt(&mut self, rank: Rank, link: LinkId) {
        self.owners.insert(link, rank);
        self.peers.entry(rank).or_default().links.push(link);
    }

    fn form(&mut self, roster: Roster) {
        self.phase = Phase::Joined(roster.members.clone());
        self.outputs.push_back(Output::Joined(Ok(roster)));
    }

    fn give_up_on_the_missing(&mut self) {
        let Phase::Joining { members, .. } = &self.phase else { return };
        let missing: Vec<_> = (0..self.size).filter(|rank| !members.contains_key(rank)).collect();
        let mut why =
            format!("{} did not join in time ({})", list_ranks(&missing), self.join_timeout_source);
        if !self.me.address.ip().is_loopback() {
            why += &format!("; rank 0 listens at {}; {}", self.me.address, self.advice());
        }
        let error = error!(DeadlineExceeded, "{why}");
        self.leave(Some(missing.into_iter().fold(error, Error::caused_by)));
    }

    fn lose(&mut self, rank: Rank, error: Error) {
        let error = error.caused_by(rank);
        let peer = self.peers.remove(&rank).unwrap_or_default();
        self.close_links(&peer.links, Some(&error));
        // While joining, only a loss that involves rank 0 is fatal. Any other peer already had its
        // roster, so ours is in flight.
        if matches!(self.phase, Phase::Joining { .. }) && (self.rank == 0 || rank == 0) {
            return self.leave(Some(error));
        }
        self.down.insert(rank, error.clone());
        self.outputs.push_back(Output::Event(Event::Down(rank, error)));
    }

    fn close_links(&mut self, links: &[LinkId], reason: Option<&Error>) {
        if let Some(&first) = links.first() {
            self.outputs.push_back(Output::Send(first, Frame::Goodbye(reason.map(Into::into))));
        }
        for &link in links {
            self.owners.remove(&link);
            self.outputs.push_back(Output::Close(link));
        }
    }
}
