//! The ranks that this one deals with: takes each event to its peer, keeps their timers, and
//! remembers those that are lost.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use tensorlane_base::{Error, Rank, Report, error};

use super::admission::{self, Refusal};
use super::context::{Context, End, Event, LinkId, Newcomer, Output, ROOT_LINK};
use super::directory::Directory;
use super::loss::Loss;
use super::peer::Peer;
use crate::frame::{Frame, Hello, Listing, News, Payload};
use crate::keyring::{Credential, provider_proof};

#[derive(Default)]
pub struct Peers {
    pub directory: Directory,
    live: BTreeMap<Rank, Peer>,
    /// The peers that are swept between heartbeats too.
    urgent: BTreeSet<Rank>,
    down: BTreeMap<Rank, Error>,
    /// The losses that `poll_loss` has yet to give.
    losses: VecDeque<(Rank, Error)>,
    next_heartbeat: Duration,
    next_sweep: Duration,
}

impl Peers {
    pub fn ranks(&self) -> impl ExactSizeIterator<Item = Rank> {
        self.live.keys().copied()
    }

    pub fn get(&self, rank: Rank) -> Option<&Peer> {
        self.live.get(&rank)
    }

    pub fn why_down(&self, rank: Rank) -> Option<&Error> {
        self.down.get(&rank)
    }

    pub fn lost(&self) -> impl Iterator<Item = (Rank, &Error)> {
        self.down.iter().map(|(&rank, why)| (rank, why))
    }

    /// That of the process that `rank` now names. On rank 0, that may not be listed yet.
    pub fn incarnation_of(&self, rank: Rank) -> Option<u64> {
        let listed = || Some(self.directory.get(rank)?.incarnation);
        self.get(rank).and_then(Peer::incarnation).or_else(listed)
    }

    pub fn find_attached(&self, incarnation: u64, context: &Context) -> Option<Rank> {
        let mut attached = self.live.range(context.size..);
        attached.find(|(_, it)| it.incarnation() == Some(incarnation)).map(|(&rank, _)| rank)
    }

    pub fn credential_with(&self, rank: Rank, context: &Context) -> Credential {
        let tickets = [context.keyring.ticket(), self.directory.ticket_of(rank)];
        self.get(rank).map_or(Credential::of_pair(tickets), |it| it.credential)
    }

    pub fn poll_loss(&mut self) -> Option<(Rank, Error)> {
        self.losses.pop_front()
    }

    /// Adds rank 0, which [`ROOT_LINK`] has reached at `address`.
    pub fn add_root(&mut self, address: SocketAddr, context: &mut Context) {
        let mut root = Peer::new(0, None, self.credential_with(0, context), context.now);
        root.dial_at(address, context).add(ROOT_LINK, context.now);
        context.assign(ROOT_LINK, 0);
        self.live.insert(0, root);
    }

    /// On rank 0, adds a caller that attaches, or that replaces a rank that is down.
    pub fn add_applicant(&mut self, hello: &Hello, credential: Credential, context: &Context) {
        let peer = Peer::new(hello.rank, Some(hello.incarnation), credential, context.now);
        self.down.remove(&hello.rank);
        self.live.insert(hello.rank, peer);
    }

    /// Adds a rank that is listed, which is to be dialled, unless it is or was a peer.
    pub fn watch(&mut self, rank: Rank, context: &mut Context) {
        let is_new = !self.live.contains_key(&rank) && !self.down.contains_key(&rank);
        let Some(theirs) = self.directory.get(rank).filter(|_| is_new) else { return };
        let ours = context.me;
        let credential = self.credential_with(rank, context);
        let mut peer = Peer::new(rank, Some(theirs.incarnation), credential, context.now);
        // A job that listens only on loopback dials those who attach from elsewhere.
        if theirs.address.ip().is_loopback()
            && !ours.address.ip().is_loopback()
            && context.rank >= context.size
        {
            self.live.insert(rank, peer);
            return match self.down.get(&0) {
                None => self.send(0, Payload::CallMe(rank), context),
                Some(why) => {
                    let what =
                        format!("rank {rank} listens only on loopback, so only rank 0 leads to it");
                    self.lose(rank, why.clone().context(what), context)
                }
            };
        }
        let from_loopback = ours.address.ip().is_loopback().then_some(theirs.address);
        let Some(address) = theirs.address_for(&ours).or(from_loopback) else {
            let error = error!(
                Unavailable,
                "rank {} at {} and rank {rank} at {} have no address family in common",
                context.rank,
                ours.addresses(),
                theirs.addresses()
            );
            return self.lose(rank, error, context);
        };
        peer.dial_at(address, context);
        self.live.insert(rank, peer);
        self.visit(rank, context, |_, _| {});
    }

    /// Takes in what rank 0 tells, or on rank 0 what it has just told.
    pub fn handle_news(&mut self, news: News, context: &mut Context) {
        match news {
            News::Listed(listing) => {
                context.epoch = context.epoch.saturating_add(1);
                self.list(listing, context);
            }
            News::Announced(rank) => context.push(Output::Event(Event::Announced(rank))),
            News::Lost(rank, why) => {
                if self.directory.get(rank).is_some() {
                    self.lose(rank, why.into(), context);
                }
                // No number of an attached process is used again, so nothing need be kept of it.
                if rank >= context.size {
                    self.directory.attached.remove(&rank);
                    self.down.remove(&rank);
                }
            }
        }
    }

    /// Makes a newcomer known, and ends the link to any process that it replaces.
    pub fn list(&mut self, listing: Listing, context: &mut Context) {
        let rank = listing.rank;
        let incarnation = listing.member.incarnation;
        let replaces = listing.replaces.clone();
        if self.incarnation_of(rank) != Some(incarnation) {
            let why = replaces.as_ref().map(|it| it.1.clone());
            self.live.remove(&rank).into_iter().for_each(|old| old.close(why.clone(), context));
            self.down.remove(&rank);
        }
        self.directory.list(listing);
        let key = context.keyring.key(self.credential_with(rank, context));
        let key = key.expect("a process that has joined has a key for every peer");
        let ours = context.me.incarnation;
        let proofs =
            [provider_proof(&key, ours, incarnation), provider_proof(&key, incarnation, ours)];
        let replaces = replaces.map(|(restarts, why)| (restarts, why.into()));
        let newcomer = Newcomer { rank, incarnation, replaces, proofs };
        context.push(Output::Event(Event::Listed(newcomer.into())));
    }

    pub fn check(
        &self,
        hello: &Hello,
        credential: Credential,
        context: &Context,
    ) -> Result<(), Refusal> {
        // The caller has heard of a newcomer that this rank has not, and may be that newcomer.
        if hello.epoch > context.epoch && hello.rank != 0 && self.get(0).is_some() {
            return Err(Refusal::Early);
        }
        let known = self.incarnation_of(hello.rank);
        let is_unknown = credential != Credential::Job && known.is_none() && hello.rank != 0;
        if is_unknown || credential != self.credential_with(hello.rank, context) {
            let error = error!(
                PermissionDenied,
                "it does not count this process as attached; the ticket may be of an earlier job"
            );
            return Err(Refusal::Stranger(error));
        }
        admission::check(hello, known, self.directory.has_formed(), context)
    }

    /// Takes a connection whose `hello` has passed [`check`](Self::check).
    pub fn admit(&mut self, link: LinkId, hello: Hello, context: &mut Context) {
        let rank = hello.rank;
        let credential = self.credential_with(rank, context);
        let new = || Peer::new(rank, Some(hello.incarnation), credential, context.now);
        self.live.entry(rank).or_insert_with(new);
        self.visit(rank, context, |peer, context| peer.handle_hello(link, hello, context));
    }

    pub fn send(&mut self, rank: Rank, payload: Payload, context: &mut Context) {
        self.try_visit(rank, context, |peer, context| peer.send(payload, context));
    }

    pub fn say_goodbye(&mut self, rank: Rank, reason: Option<Report>, context: &mut Context) {
        self.visit(rank, context, |peer, context| peer.say_goodbye(reason, context));
    }

    pub fn close_all(&mut self, reason: &Option<Report>, context: &mut Context) {
        std::mem::take(&mut self.live)
            .into_values()
            .for_each(|it| it.close(reason.clone(), context));
    }

    /// When `handle_timers` next has work.
    pub fn due(&self) -> Duration {
        let sweep = if self.urgent.is_empty() { Duration::MAX } else { self.next_sweep };
        self.next_heartbeat.min(sweep)
    }

    pub fn handle_timers(&mut self, context: &mut Context) {
        if context.now >= self.next_heartbeat {
            self.next_heartbeat = context.now + context.timing.heartbeat;
            for rank in Vec::from_iter(self.ranks()) {
                self.visit(rank, context, Peer::send_heartbeat);
            }
        }
        if context.now >= self.next_sweep {
            self.next_sweep = context.now + context.timing.sweep;
            for rank in std::mem::take(&mut self.urgent) {
                self.visit(rank, context, |peer, context| peer.check_delivery(context));
            }
        }
    }

    pub fn handle_connected(&mut self, link: LinkId, context: &mut Context) {
        if let Some(rank) = context.owner(link) {
            self.visit(rank, context, |peer, _| peer.handle_connected(link));
        }
    }

    pub fn handle_authenticated(&mut self, link: LinkId, context: &mut Context) {
        if let Some(rank) = context.owner(link) {
            self.visit(rank, context, |peer, context| peer.handle_authenticated(link, context));
        }
    }

    pub fn handle_bytes(&mut self, link: LinkId, context: &mut Context) {
        if let Some(rank) = self.rank_on(link, context) {
            self.visit(rank, context, Peer::hear);
        }
    }

    pub fn handle_delivered(&mut self, link: LinkId, context: &mut Context) {
        if let Some(rank) = self.rank_on(link, context) {
            self.give_up(rank, Loss::Parted, context);
        }
    }

    /// Returns the frame's payload and its sender, if it has a new one.
    pub fn handle_frame(
        &mut self,
        link: LinkId,
        frame: Frame,
        context: &mut Context,
    ) -> Option<(Rank, Payload)> {
        let rank = self.rank_on(link, context)?;
        let mut payload = None;
        match frame {
            Frame::Inquiry(other) if context.rank == 0 => {
                if self.down.contains_key(&other) {
                    self.get(rank)?.send_once(Frame::Gone(other), context);
                }
            }
            Frame::Gone(other) if rank == 0 => self.presume_dead(other, context),
            _ => self.try_visit(rank, context, |peer, context| {
                peer.handle_frame(frame, context).map(|it| payload = it)
            }),
        }
        payload.map(|it| (rank, it))
    }

    pub fn handle_end(&mut self, link: LinkId, end: End, context: &mut Context) {
        let Some(rank) = context.owner(link) else { return };
        context.release(link);
        let is_refusal = matches!(end, End::Refused(_));
        self.try_visit(rank, context, |peer, context| peer.handle_end(link, end, context.now));
        // Only rank 0 can say whether that rank has gone or is behind a firewall.
        match (self.get(rank).filter(|_| is_refusal && rank != 0), self.get(0)) {
            (Some(_), Some(root)) => root.send_once(Frame::Inquiry(rank), context),
            (Some(peer), None) if peer.unreached_at().is_some() => self.presume_dead(rank, context),
            _ => {}
        }
    }

    fn presume_dead(&mut self, rank: Rank, context: &mut Context) {
        self.visit(rank, context, |peer, context| peer.presume_dead(context.now));
    }

    /// The peer whose link, and not whose lifeline or attempt, this is.
    fn rank_on(&self, link: LinkId, context: &Context) -> Option<Rank> {
        context.owner(link).filter(|&rank| self.get(rank).is_some_and(|it| it.is_link(link)))
    }

    fn visit(
        &mut self,
        rank: Rank,
        context: &mut Context,
        act: impl FnOnce(&mut Peer, &mut Context),
    ) {
        self.try_visit(rank, context, |peer, context| {
            act(peer, context);
            Ok(())
        });
    }

    /// Runs `act` on the peer, if it is still one, and then whatever that has made due.
    fn try_visit(
        &mut self,
        rank: Rank,
        context: &mut Context,
        act: impl FnOnce(&mut Peer, &mut Context) -> Result<(), Loss>,
    ) {
        let Some(peer) = self.live.get_mut(&rank) else { return };
        match act(peer, context).and_then(|()| peer.sweep(context)) {
            Ok(()) => self.urgent.extend(peer.is_urgent(context).then_some(rank)),
            Err(loss) => self.give_up(rank, loss, context),
        }
    }

    pub fn give_up(&mut self, rank: Rank, loss: Loss, context: &mut Context) {
        let error = match loss {
            // The cause of a job that does not form reaches every rank unchanged.
            Loss::Goodbye(Some(report)) if !self.directory.has_formed() => report.into(),
            loss => loss.explain(rank, self.unreached(rank, context), context),
        };
        self.lose(rank, error, context);
    }

    /// A hint to append to an error, if we dialled `rank` and it never answered.
    fn unreached(&self, rank: Rank, context: &Context) -> Option<String> {
        let address = self.get(rank)?.unreached_at().filter(|it| !it.ip().is_loopback())?;
        let ours = context.me.address_for(&self.directory.get(rank)?)?.ip();
        let advice = context.firewall_advice();
        Some(format!("rank {} at {ours} never reached it at {address}; {advice}", context.rank))
    }

    /// The first cause wins.
    pub fn lose(&mut self, rank: Rank, error: Error, context: &mut Context) {
        if self.down.contains_key(&rank) {
            return;
        }
        let error = error.caused_by(rank);
        if let Some(peer) = self.live.remove(&rank) {
            peer.close(Some(Report::from(&error)), context);
        }
        self.down.insert(rank, error.clone());
        self.losses.push_back((rank, error));
    }
}
