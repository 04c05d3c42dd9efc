//! Takes each input to the peer that it concerns, and the job from joining to leaving.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tensorlane_base::settings::Ports;
use tensorlane_base::{Error, Rank, Report, Settings, error};

use super::admission::{self, Refusal};
use super::context::{Context, End, Event, LinkId, Output, ROOT_LINK};
use super::joining::Joining;
use super::loss::Loss;
use super::peer::Peer;
use super::timing::Timing;
use crate::frame::{Frame, Hello, HostInfo, Member, Payload, Roster};
use crate::launcher::Exits;

enum Phase {
    Joining(Box<Joining>),
    Joined,
    /// This lasts until every peer has our goodbye, with this reason, or is lost.
    Leaving(Option<Report>),
}

pub struct Membership {
    context: Context,
    ports: Ports,
    phase: Phase,
    /// Empty until the job has formed.
    members: Arc<[Member]>,
    peers: BTreeMap<Rank, Peer>,
    /// The peers that are swept between heartbeats too.
    urgent: BTreeSet<Rank>,
    down: BTreeMap<Rank, Error>,
    next_heartbeat: Duration,
    next_sweep: Duration,
    ran_out_of_descriptors: bool,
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
            context: Context::new(rank, size, me, Timing::new(settings)),
            ports: settings.ports,
            phase: Phase::Joining(Joining::new(rank, me, host_info, root, settings).into()),
            members: Arc::default(),
            peers: BTreeMap::new(),
            urgent: BTreeSet::new(),
            down: BTreeMap::new(),
            next_heartbeat: Duration::ZERO,
            next_sweep: Duration::ZERO,
            ran_out_of_descriptors: false,
        }
    }

    fn joining(&mut self) -> Option<&mut Joining> {
        if let Phase::Joining(joining) = &mut self.phase { Some(joining) } else { None }
    }

    fn is_joining(&self) -> bool {
        matches!(self.phase, Phase::Joining(_))
    }

    /// Whether the caller should keep dialling [`ROOT_LINK`] to rank 0, which may start late.
    pub fn seeks_root(&self) -> bool {
        self.context.rank != 0 && self.is_joining() && !self.peers.contains_key(&0)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Leaving(_)) && self.peers.is_empty()
    }

    /// Whether the job did not form because this rank had no descriptor to accept a connection.
    pub fn ran_out_of_descriptors(&self) -> bool {
        self.ran_out_of_descriptors
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.context.pop()
    }

    /// Charges `time`, which was spent finding rank 0, to the join timeout.
    pub fn handle_delay(&mut self, time: Duration) {
        self.joining().into_iter().for_each(|it| it.handle_delay(time));
    }

    /// Records that this rank has a route to rank 0 at each of `roots`.
    pub fn handle_routes(&mut self, roots: &[SocketAddr]) {
        self.joining().into_iter().for_each(|it| it.handle_routes(roots));
    }

    /// [`ROOT_LINK`] is being connected to rank 0 at `root`.
    pub fn handle_calling_root(&mut self, root: SocketAddr) {
        self.joining().into_iter().for_each(|it| it.handle_calling_root(root));
    }

    /// Handles the launcher's list of exits. A rank that has a link to rank 0 ignores it, because
    /// the job may have formed and the roster may be in flight.
    pub fn handle_exits(&mut self, Exits { first, root }: Exits) {
        let has_link = self.peers.get(&0).is_some_and(Peer::has_link);
        let is_hopeless = self.context.rank == 0 || (root && !has_link);
        if let Some(rank) = first.filter(|_| self.is_joining() && is_hopeless) {
            let error = error!(Unavailable, "rank {rank} died or exited before the job had formed");
            self.leave(Some(error.caused_by(rank)));
        }
    }

    /// Handles a local error. It ends the job only if that has not formed yet.
    pub fn handle_fault(&mut self, error: Error) {
        if self.is_joining() {
            self.leave(Some(error.context(format_args!("rank {}", self.context.rank))));
        }
    }

    /// Sends `bytes` to `rank`, and starts watching that rank if we do not already.
    pub fn send(&mut self, rank: Rank, bytes: Vec<u8>) {
        if !matches!(self.phase, Phase::Joined) {
            return;
        }
        if !self.peers.contains_key(&rank) && !self.down.contains_key(&rank) {
            self.watch(rank);
        }
        self.send_payload(rank, Payload::Message(bytes));
    }

    fn send_payload(&mut self, rank: Rank, payload: Payload) {
        self.with_peer(rank, |peer, context| peer.send(payload, context));
    }

    fn watch(&mut self, rank: Rank) {
        let ours = self.members[self.context.rank];
        let theirs = self.members[rank];
        let Some(address) = theirs.address_for(&ours) else {
            let error = error!(
                Unavailable,
                "rank {} at {} and rank {rank} at {} have no address family in common",
                self.context.rank,
                ours.addresses(),
                theirs.addresses()
            );
            return self.lose(rank, error);
        };
        let mut peer = Peer::new(rank, Some(theirs.incarnation), self.context.now);
        peer.dial_at(address, &self.context);
        self.peers.insert(rank, peer);
    }

    /// Begins to end this rank's part in the job, telling its peers why if there is a reason.
    pub fn leave(&mut self, reason: Option<Error>) {
        if let Phase::Leaving(_) = self.phase {
            return;
        }
        let report = reason.as_ref().map(Report::from);
        if let Phase::Joining(_) = std::mem::replace(&mut self.phase, Phase::Leaving(report)) {
            let error = reason.unwrap_or_else(|| error!(Cancelled, "cancelled"));
            self.context.push(Output::Joined(Err(error)));
        }
        for rank in Vec::from_iter(self.peers.keys().copied()) {
            self.say_goodbye(rank);
        }
    }

    /// Rank 0 is told last. Until then it can say which of our peers have gone, and does not tell
    /// them that we have.
    fn say_goodbye(&mut self, rank: Rank) {
        if let Phase::Leaving(reason) = &self.phase
            && (rank != 0 || self.peers.len() == 1)
            && let Some(peer) = self.peers.get_mut(&rank)
        {
            peer.say_goodbye(reason.clone(), &mut self.context);
            self.urgent.insert(rank);
        }
    }

    /// After [`leave`](Self::leave), closes every link without waiting for answers.
    pub fn abandon(&mut self) {
        if let Phase::Leaving(reason) = &self.phase {
            for peer in std::mem::take(&mut self.peers).into_values() {
                peer.close(reason.clone(), &mut self.context);
            }
        }
    }

    /// How long the caller may wait before it calls [`handle_timers`](Self::handle_timers).
    pub fn pause(&self) -> Duration {
        let sweep = (!self.urgent.is_empty()).then_some(self.next_sweep);
        let join = if let Phase::Joining(it) = &self.phase { Some(it.deadline()) } else { None };
        let due = sweep.into_iter().chain(join).fold(self.next_heartbeat, Duration::min);
        due.saturating_sub(self.context.now)
    }

    /// Moves the clock on. A gap counts for little more than the longest pause, so that a rank that
    /// was itself stopped does not wake to find everyone else silent.
    pub fn handle_elapsed(&mut self, time: Duration) {
        self.context.now += time.min(self.context.timing.heartbeat + self.context.timing.sweep);
    }

    pub fn handle_timers(&mut self) {
        let Context { now, timing, .. } = self.context;
        if now >= self.next_heartbeat {
            self.next_heartbeat = now + timing.heartbeat;
            for rank in Vec::from_iter(self.peers.keys().copied()) {
                self.visit(rank, Peer::send_heartbeat);
            }
        }
        if now >= self.next_sweep {
            self.next_sweep = now + timing.sweep;
            for rank in std::mem::take(&mut self.urgent) {
                self.visit(rank, |peer, context| peer.check_delivery(context));
            }
        }
        self.check_join_timeout();
    }

    fn check_join_timeout(&mut self) {
        let is_found = !self.seeks_root();
        let Phase::Joining(joining) = &mut self.phase else { return };
        if self.context.now < joining.deadline() {
            return;
        }
        let error = if self.context.rank == 0 {
            joining.blame_the_missing(self.ports, &self.context)
        } else if is_found && joining.extend_deadline() {
            return self.send_payload(0, Payload::Overdue);
        } else {
            joining.blame_root(is_found, self.ports, &self.context)
        };
        self.leave(Some(error));
    }

    /// The other host has accepted a connection that we dialled.
    pub fn handle_connected(&mut self, link: LinkId) {
        if link == ROOT_LINK && self.seeks_root() {
            self.handle_root_found();
        }
        if let Some(rank) = self.context.owner(link) {
            self.visit(rank, |peer, _| peer.handle_connected(link));
        }
    }

    fn handle_root_found(&mut self) {
        let Phase::Joining(joining) = &self.phase else { return };
        let request = joining.request(&mut self.context.me);
        let mut root = Peer::new(0, None, self.context.now);
        root.dial_at(joining.root(), &self.context).add(ROOT_LINK, self.context.now);
        self.context.assign(ROOT_LINK, 0);
        self.peers.insert(0, root);
        self.send_payload(0, Payload::Join(request));
    }

    /// Both ends of a connection have proved the secret.
    pub fn handle_authenticated(&mut self, link: LinkId) {
        if let Some(rank) = self.context.owner(link) {
            self.visit(rank, |peer, context| peer.handle_authenticated(link, context));
        }
    }

    /// Part of a frame has come. A large one may take longer than a link may be silent.
    pub fn handle_bytes(&mut self, link: LinkId) {
        if let Some(rank) = self.rank_on(link) {
            self.visit(rank, Peer::hear);
        }
    }

    /// The answer to [`Output::CheckDelivery`].
    pub fn handle_delivered(&mut self, link: LinkId) {
        if let Some(rank) = self.rank_on(link) {
            self.with_peer(rank, |_, _| Err(Loss::Parted));
        }
    }

    /// The peer whose link, and not whose lifeline or attempt, this is.
    fn rank_on(&self, link: LinkId) -> Option<Rank> {
        self.context.owner(link).filter(|it| self.peers.get(it).is_some_and(|it| it.is_link(link)))
    }

    pub fn handle_end(&mut self, link: LinkId, end: End) {
        if link == ROOT_LINK && self.seeks_root() {
            match end {
                End::Shortage(cause) => self.handle_fault(cause.caused_by(self.context.rank)),
                End::Refused(cause) | End::Broken(cause) | End::Fault(cause) => self
                    .joining()
                    .into_iter()
                    .for_each(|it| it.handle_failed_call(cause.to_string())),
                End::Closed => {}
            }
            return;
        }
        let Some(rank) = self.context.owner(link) else { return };
        self.context.release(link);
        let is_refusal = matches!(end, End::Refused(_));
        self.with_peer(rank, |peer, context| peer.handle_end(link, end, context.now));
        if is_refusal && rank != 0 && self.peers.contains_key(&rank) {
            self.inquire(rank);
        }
    }

    /// Finds out whether `rank`, whose port has refused us, has gone or is behind a firewall.
    fn inquire(&mut self, rank: Rank) {
        if let Some(root) = self.peers.get(&0) {
            root.send_once(Frame::Inquiry(rank), &mut self.context);
        } else if self.peers.get(&rank).is_some_and(|it| it.unreached_at().is_some()) {
            self.visit(rank, |peer, context| peer.presume_dead(context.now));
        }
    }

    pub fn handle_frame(&mut self, link: LinkId, frame: Frame) {
        if self.context.owner(link).is_none() {
            return match frame {
                Frame::Hello(hello) => self.handle_hello(link, hello),
                _ => self.context.close(link),
            };
        }
        match (self.rank_on(link), frame) {
            (None, _) => {}
            (Some(rank), Frame::Inquiry(other)) if self.context.rank == 0 => {
                if self.down.contains_key(&other) {
                    self.visit(rank, |peer, context| peer.send_once(Frame::Gone(other), context));
                }
            }
            (Some(0), Frame::Gone(other)) => {
                self.visit(other, |peer, context| peer.presume_dead(context.now));
            }
            (Some(rank), frame) => {
                let Some(peer) = self.peers.get_mut(&rank) else { return };
                let outcome = peer.handle_frame(frame, &mut self.context);
                let outcome = outcome.and_then(|it| it.map_or(Ok(()), |it| self.deliver(rank, it)));
                self.with_peer(rank, |_, _| outcome);
            }
        }
    }

    fn deliver(&mut self, rank: Rank, payload: Payload) -> Result<(), Loss> {
        let Context { rank: me, size, .. } = self.context;
        match (payload, &mut self.phase) {
            (_, Phase::Leaving(_)) => {}
            (Payload::Message(bytes), _) => {
                self.context.push(Output::Event(Event::Message(rank, bytes)));
            }
            (Payload::Join(join), Phase::Joining(joining)) if me == 0 => {
                match joining.handle_request(rank, join, size) {
                    Ok(rosters) => self.hand_out(rosters),
                    Err(error) => self.handle_fault(error),
                }
            }
            (Payload::Overdue, Phase::Joining(joining)) if me == 0 => {
                let error = joining.blame_the_missing(self.ports, &self.context);
                self.leave(Some(error));
            }
            (Payload::Overdue, Phase::Joined) if me == 0 => {}
            (Payload::Roster(roster), Phase::Joining(_)) if rank == 0 && roster.fits(me, size) => {
                self.form(roster);
            }
            _ => return Err(Loss::Protocol),
        }
        Ok(())
    }

    /// Rank 0's own roster comes first, so that its joining thread stops serving the invitation
    /// before any other rank proceeds.
    fn hand_out(&mut self, rosters: Vec<Roster>) {
        for (rank, roster) in rosters.into_iter().enumerate() {
            match rank {
                0 => self.form(roster),
                _ => self.send_payload(rank, Payload::Roster(roster)),
            }
        }
    }

    fn form(&mut self, roster: Roster) {
        self.phase = Phase::Joined;
        self.members = roster.members.clone();
        // Rank 0 has filled in the address, if that was unspecified.
        let listed = self.members[self.context.rank];
        self.context.me = Member { incarnation: self.context.me.incarnation, ..listed };
        self.context.push(Output::Joined(Ok(roster)));
    }

    fn check(&self, hello: &Hello) -> Result<(), Refusal> {
        let listed = self.members.get(hello.rank).map(|it| it.incarnation);
        let known = listed.or_else(|| self.peers.get(&hello.rank)?.incarnation());
        admission::check(hello, known, !self.members.is_empty(), &self.context)
    }

    fn handle_hello(&mut self, link: LinkId, hello: Hello) {
        let rank = hello.rank;
        let reason = match (self.check(&hello), self.down.get(&rank), &self.phase) {
            (Ok(()), ..) if self.peers.contains_key(&rank) => {
                return self.visit(rank, |peer, context| peer.handle_hello(link, hello, context));
            }
            // A goodbye there could overtake the last messages on the link.
            _ if hello.is_lifeline => return self.context.abort(link),
            (Err(Refusal::Stranger(error)), ..) => Some(Report::from(&error)),
            (Err(Refusal::Conflict(error)), ..) => {
                let report = Report::from(&error);
                self.handle_fault(error);
                Some(report)
            }
            (Ok(()), _, Phase::Leaving(reason)) => reason.clone(),
            (Ok(()), Some(error), _) => Some(Report::from(error)),
            (Ok(()), None, _) => {
                self.peers.insert(rank, Peer::new(rank, Some(hello.incarnation), self.context.now));
                return self.handle_hello(link, hello);
            }
        };
        self.context.close_with_goodbye(link, reason);
    }

    /// Takes the first frame of a connection that was accepted on the spare descriptor. One that
    /// replaces a link frees a descriptor, and is let in. Any other is refused, and if that leaves
    /// two ranks with no link, both get the error.
    pub fn refuses_for_shortage(&mut self, link: LinkId, first: &Frame, cause: Error) -> bool {
        let me = self.context.rank;
        let error = cause.context(format_args!("rank {me} cannot accept a connection"));
        let error = error.caused_by(me);
        let hello = if let Frame::Hello(hello) = first { Some(hello) } else { None };
        let hello = hello.filter(|it| self.check(it).is_ok());
        match hello {
            Some(hello) if hello.is_lifeline => self.context.abort(link),
            Some(hello) if self.peers.contains_key(&hello.rank) => return false,
            _ => self.context.close_with_goodbye(link, Some(Report::from(&error))),
        }
        if self.is_joining() {
            self.ran_out_of_descriptors = true;
            self.leave(Some(error));
        } else if let Some(hello) = hello.filter(|it| !it.is_lifeline)
            && !self.down.contains_key(&hello.rank)
        {
            self.lose(hello.rank, error);
        }
        true
    }

    fn visit(&mut self, rank: Rank, act: impl FnOnce(&mut Peer, &mut Context)) {
        self.with_peer(rank, |peer, context| {
            act(peer, context);
            Ok(())
        });
    }

    /// Runs `act` on the peer, if it is still one, and then whatever that has made due.
    fn with_peer(
        &mut self,
        rank: Rank,
        act: impl FnOnce(&mut Peer, &mut Context) -> Result<(), Loss>,
    ) {
        let Some(peer) = self.peers.get_mut(&rank) else { return };
        match act(peer, &mut self.context).and_then(|()| peer.sweep(&mut self.context)) {
            Ok(()) if peer.is_urgent(&self.context) => _ = self.urgent.insert(rank),
            Ok(()) => {}
            // The cause of a job that does not form reaches every rank unchanged.
            Err(Loss::Goodbye(Some(report))) if self.is_joining() => self.lose(rank, report.into()),
            Err(loss) => self.lose(rank, loss.explain(rank, self.unreached(rank), &self.context)),
        }
    }

    /// A hint to append to an error, if we dialled `rank` and it never answered.
    fn unreached(&self, rank: Rank) -> Option<String> {
        let address = self.peers.get(&rank)?.unreached_at().filter(|it| !it.ip().is_loopback())?;
        let ours = self.context.me.address_for(self.members.get(rank)?)?.ip();
        let advice = self.ports.advice("TCP");
        Some(format!(
            "rank {} at {ours} never reached it at {address}; {advice}",
            self.context.rank
        ))
    }

    fn lose(&mut self, rank: Rank, error: Error) {
        let error = error.caused_by(rank);
        if let Some(peer) = self.peers.remove(&rank) {
            peer.close(Some(Report::from(&error)), &mut self.context);
        }
        self.down.insert(rank, error.clone());
        match self.phase {
            // Only a loss that involves rank 0 is fatal. Any other peer already had its roster, so
            // ours is in flight.
            Phase::Joining(_) if self.context.rank == 0 || rank == 0 => self.leave(Some(error)),
            Phase::Leaving(_) => self.say_goodbye(0),
            _ => self.context.push(Output::Event(Event::Down(rank, error))),
        }
    }
}
