//! Takes a rank from joining its job to leaving it.

use std::net::SocketAddr;
use std::time::Duration;

use tensorlane_base::settings::Addresses;
use tensorlane_base::{Error, Rank, Report, Result, Settings, error};

use super::admission::Refusal;
use super::context::{Context, End, Event, LinkId, Output, ROOT_LINK, Requester};
use super::joining::Joining;
use super::loss::Loss;
use super::peer::Peer;
use super::peers::Peers;
use super::registrar::Registrar;
use crate::frame::{
    Admission, Door, Frame, Hello, HostInfo, Member, News, Payload, Request, Roster, UNNUMBERED,
};
use crate::keyring::{Credential, Keyring};
use crate::launcher::Exits;

enum Phase {
    Joining(Box<Joining>),
    /// Rank 0 has a registrar.
    Joined(Option<Box<Registrar>>),
    /// This lasts until every peer has our goodbye, with this reason, or is lost.
    Leaving(Option<Report>),
}

pub struct Membership {
    context: Context,
    phase: Phase,
    peers: Peers,
    ran_out_of_descriptors: bool,
}

impl Membership {
    /// A process that attaches is [`UNNUMBERED`], and has a ticket's `keyring`.
    pub fn new(
        rank: Rank,
        size: usize,
        me: Member,
        host_info: HostInfo,
        root: SocketAddr,
        keyring: Keyring,
        settings: &Settings,
    ) -> Self {
        Self {
            context: Context::new(rank, size, me, keyring, settings),
            phase: Phase::Joining(Joining::new(rank, me, host_info, root, settings).into()),
            peers: Peers::default(),
            ran_out_of_descriptors: false,
        }
    }

    /// Forms a job of one rank, to which others may then attach.
    pub fn form_alone(&mut self) {
        let members = [self.context.me].into();
        self.form(Roster { members, neighbours: Default::default(), admission: None });
    }

    pub fn keyring(&self) -> &Keyring {
        &self.context.keyring
    }

    /// The key of the link to rank 0.
    pub fn root_credential(&self) -> Credential {
        self.peers.credential_with(0, &self.context)
    }

    /// Where the job's ranks reach this one, once it has joined.
    pub fn addresses(&self) -> Addresses {
        self.context.me.addresses()
    }

    /// Whether `rank` still names the process with this incarnation.
    pub fn is_current(&self, rank: Rank, incarnation: u64) -> bool {
        self.peers.incarnation_of(rank) == Some(incarnation)
    }

    fn joining(&mut self) -> Option<&mut Joining> {
        if let Phase::Joining(joining) = &mut self.phase { Some(joining) } else { None }
    }

    fn is_joining(&self) -> bool {
        matches!(self.phase, Phase::Joining(_))
    }

    /// Whether the caller should keep dialling [`ROOT_LINK`] to rank 0, which may start late.
    pub fn seeks_root(&self) -> bool {
        self.context.rank != 0 && self.is_joining() && self.peers.get(0).is_none()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Leaving(_)) && self.peers.ranks().len() == 0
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
    pub fn handle_exits(&mut self, Exits { first, root, has_restarted }: Exits) {
        let has_link = self.peers.get(0).is_some_and(Peer::has_link);
        let is_hopeless = self.context.rank == 0 || (root && !has_link);
        if let Some(rank) = first.filter(|_| self.is_joining() && is_hopeless) {
            let error = match root && has_restarted {
                true => error!(Unavailable, "rank 0 has exited, so there is no job to join")
                    .caused_by(0),
                false => {
                    error!(Unavailable, "rank {rank} died or exited before the job had formed")
                        .caused_by(rank)
                }
            };
            self.leave(Some(error));
        }
    }

    /// Handles a local error. It ends the job only if that has not formed yet.
    pub fn handle_fault(&mut self, error: Error) {
        if self.is_joining() {
            self.leave(Some(error.context(self.context.who())));
        }
    }

    /// Runs `act`, and then draws the consequences of any rank that it has lost.
    fn with_peers(&mut self, act: impl FnOnce(&mut Peers, &mut Context)) {
        act(&mut self.peers, &mut self.context);
        while let Some((rank, error)) = self.poll_loss() {
            match self.phase {
                // Only a loss that involves rank 0 is fatal. Any other peer already had its roster,
                // so ours is in flight.
                Phase::Joining(_) if self.context.rank == 0 || rank == 0 => self.leave(Some(error)),
                Phase::Leaving(_) => self.say_goodbye(0),
                _ => self.context.push(Output::Event(Event::Down(rank, error))),
            }
        }
    }

    /// The next loss, once rank 0's registrar has done all that is due.
    fn poll_loss(&mut self) -> Option<(Rank, Error)> {
        let Self { phase, peers, context, .. } = self;
        let Phase::Joined(Some(registrar)) = phase else { return peers.poll_loss() };
        let (rank, error) = peers.poll_loss().or_else(|| {
            registrar.admit_those_due(peers, context);
            peers.poll_loss()
        })?;
        registrar.handle_loss(rank, &error, peers, context);
        Some((rank, error))
    }

    /// Says that this rank can now deal with a process that has been listed.
    pub fn acknowledge(&mut self, newcomer: Rank) {
        match &mut self.phase {
            Phase::Joined(Some(registrar)) => registrar.handle_answer(0, newcomer),
            Phase::Joined(None) => self.send_payload(0, Payload::Listed(newcomer)),
            _ => {}
        }
        self.with_peers(|_, _| {});
    }

    /// Asks rank 0. An [`Output::Reply`] follows, unless rank 0 is lost first or this rank leaves.
    pub fn request(&mut self, number: u64, request: Request) {
        match self.peers.why_down(0) {
            Some(why) => self.context.push(Output::Reply(number, Err(why.clone()))),
            None if self.context.rank == 0 => self.serve((0, number), request),
            None => self.send_payload(0, Payload::Request(number, request)),
        }
    }

    fn serve(&mut self, requester: Requester, request: Request) {
        let Phase::Joined(Some(registrar)) = &mut self.phase else { return };
        match request {
            Request::Invite(place, lifetime) => {
                return self.context.push(Output::OpenDoor(requester, place, lifetime));
            }
            Request::Revoke(ticket) => registrar.revoke(ticket),
            Request::Detach(rank) if self.peers.directory.attached.contains_key(&rank) => {
                let error = error!(Unavailable, "rank {rank} was detached by rank {}", requester.0);
                self.with_peers(|peers, context| peers.lose(rank, error, context));
            }
            Request::Detach(_) => {}
        }
        self.reply(requester, Ok(None));
    }

    /// The answer to [`Output::OpenDoor`].
    pub fn handle_door(&mut self, requester: Requester, lifetime: Duration, door: Result<Door>) {
        let Phase::Joined(Some(registrar)) = &mut self.phase else { return };
        let now = self.context.real_time;
        let door = door.and_then(|it| registrar.add_ticket(it.ticket, lifetime, now).map(|()| it));
        self.reply(requester, door.map(Some));
    }

    fn reply(&mut self, (rank, number): Requester, reply: Result<Option<Door>>) {
        match rank {
            0 => self.context.push(Output::Reply(number, reply)),
            _ => self.send_payload(rank, Payload::Reply(number, reply.map_err(|it| (&it).into()))),
        }
    }

    /// Sends `bytes` to `rank`, and starts watching that rank if we do not already.
    pub fn send(&mut self, rank: Rank, bytes: Vec<u8>) {
        if let Phase::Joined(_) = self.phase {
            self.peers.watch(rank, &mut self.context);
            self.send_payload(rank, Payload::Message(bytes));
        }
    }

    fn send_payload(&mut self, rank: Rank, payload: Payload) {
        self.with_peers(|peers, context| peers.send(rank, payload, context));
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
        Vec::from_iter(self.peers.ranks()).into_iter().for_each(|rank| self.say_goodbye(rank));
        // That may have lost the last of the others.
        self.with_peers(|_, _| {});
    }

    /// Rank 0 is told last. Until then it can say which of our peers have gone, and does not tell
    /// them that we have.
    fn say_goodbye(&mut self, rank: Rank) {
        if let Phase::Leaving(reason) = &self.phase
            && (rank != 0 || self.peers.ranks().len() == 1)
        {
            self.peers.say_goodbye(rank, reason.clone(), &mut self.context);
        }
    }

    /// After [`leave`](Self::leave), closes every link without waiting for answers.
    pub fn abandon(&mut self) {
        if let Phase::Leaving(reason) = &self.phase {
            self.peers.close_all(reason, &mut self.context);
        }
    }

    /// How long the caller may wait before it calls [`handle_timers`](Self::handle_timers).
    pub fn pause(&self) -> Duration {
        let join = match &self.phase {
            Phase::Joining(joining) => joining.deadline(),
            Phase::Joined(Some(registrar)) => registrar.due(),
            _ => Duration::MAX,
        };
        self.peers.due().min(join).saturating_sub(self.context.now)
    }

    /// Moves the clock on. A gap counts for little more than the longest pause, so that a rank that
    /// was itself stopped does not wake to find everyone else silent.
    pub fn handle_elapsed(&mut self, time: Duration) {
        self.context.real_time += time;
        self.context.now += time.min(self.context.timing.heartbeat + self.context.timing.sweep);
    }

    pub fn handle_timers(&mut self) {
        self.with_peers(Peers::handle_timers);
        let is_found = !self.seeks_root();
        let Phase::Joining(joining) = &mut self.phase else { return };
        if self.context.now < joining.deadline() {
            return;
        }
        let error = if self.context.rank == 0 {
            joining.blame_the_missing(&self.context)
        } else if is_found && joining.extend_deadline() {
            return self.send_payload(0, Payload::Overdue);
        } else {
            joining.blame_root(is_found, &self.context)
        };
        self.leave(Some(error));
    }

    /// The other host has accepted a connection that we dialled.
    pub fn handle_connected(&mut self, link: LinkId) {
        if link == ROOT_LINK
            && self.seeks_root()
            && let Phase::Joining(joining) = &self.phase
        {
            let request = joining.request(&mut self.context.me);
            self.peers.add_root(joining.root(), &mut self.context);
            self.send_payload(0, Payload::Join(request));
        }
        self.with_peers(|peers, context| peers.handle_connected(link, context));
    }

    /// Both ends of a connection have proved the secret.
    pub fn handle_authenticated(&mut self, link: LinkId) {
        self.with_peers(|peers, context| peers.handle_authenticated(link, context));
    }

    /// Part of a frame has come. A large one may take longer than a link may be silent.
    pub fn handle_bytes(&mut self, link: LinkId) {
        self.with_peers(|peers, context| peers.handle_bytes(link, context));
    }

    /// The answer to [`Output::CheckDelivery`].
    pub fn handle_delivered(&mut self, link: LinkId) {
        self.with_peers(|peers, context| peers.handle_delivered(link, context));
    }

    pub fn handle_end(&mut self, link: LinkId, end: End) {
        if link != ROOT_LINK || !self.seeks_root() {
            return self.with_peers(|peers, context| peers.handle_end(link, end, context));
        }
        match end {
            End::Shortage(cause) => self.handle_fault(cause.caused_by(self.context.rank)),
            End::Refused(cause) | End::Broken(cause) | End::Fault(cause) => {
                let is_attaching = self.context.rank == UNNUMBERED;
                let Some(joining) = self.joining() else { return };
                joining.handle_failed_call(cause.to_string());
                if let Some(error) = joining.blame_the_ticket().filter(|_| is_attaching) {
                    self.leave(Some(error));
                }
            }
            End::Closed => {}
        }
    }

    /// `credential` is the key that both ends of the link have proved.
    pub fn handle_frame(&mut self, link: LinkId, credential: Credential, frame: Frame) {
        match (self.context.owner(link), frame) {
            (None, Frame::Hello(hello)) => self.handle_hello(link, credential, hello),
            (None, _) => self.context.close(link),
            (Some(_), frame) => {
                let arrival = self.peers.handle_frame(link, frame, &mut self.context);
                let failure =
                    arrival.and_then(|(rank, it)| Some((rank, self.deliver(rank, it).err()?)));
                self.with_peers(|peers, context| {
                    failure.into_iter().for_each(|(rank, loss)| peers.give_up(rank, loss, context));
                });
            }
        }
    }

    fn deliver(&mut self, rank: Rank, payload: Payload) -> Result<(), Loss> {
        let Context { rank: me, size, .. } = self.context;
        match (payload, &mut self.phase) {
            (_, Phase::Leaving(_)) => {}
            (Payload::Join(join), Phase::Joined(Some(registrar))) => {
                registrar.handle_join(rank, join, &mut self.peers, &mut self.context)?;
            }
            (Payload::Overdue, Phase::Joined(Some(_))) => {}
            (_, Phase::Joined(Some(registrar))) if registrar.is_applicant(rank) => {
                return Err(Loss::Protocol);
            }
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
                let error = joining.blame_the_missing(&self.context);
                self.leave(Some(error));
            }
            (Payload::Roster(roster), Phase::Joining(_)) if rank == 0 && roster.fits(me, size) => {
                self.form(roster);
            }
            (Payload::Listed(newcomer), Phase::Joined(Some(registrar))) => {
                registrar.handle_answer(rank, newcomer);
            }
            (Payload::CallMe(callee), Phase::Joined(Some(registrar))) => {
                registrar.pass_on_call(rank, callee, &mut self.peers, &mut self.context);
            }
            (Payload::Request(number, request), Phase::Joined(Some(_))) if rank < size => {
                self.serve((rank, number), request);
            }
            (payload, Phase::Joined(None)) if rank == 0 => return self.obey_root(payload),
            _ => return Err(Loss::Protocol),
        }
        Ok(())
    }

    fn obey_root(&mut self, payload: Payload) -> Result<(), Loss> {
        let Context { rank: me, size, .. } = self.context;
        match payload {
            Payload::News(News::Listed(listing)) if !listing.fits(me, size) => {
                return Err(Loss::Protocol);
            }
            Payload::News(News::Lost(rank, _)) | Payload::Call(rank) if rank == me => {}
            Payload::News(news) => self.peers.handle_news(news, &mut self.context),
            Payload::Call(rank) => self.peers.watch(rank, &mut self.context),
            Payload::Reply(number, reply) => {
                self.context.push(Output::Reply(number, reply.map_err(Into::into)));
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
        let phase = std::mem::replace(&mut self.phase, Phase::Joined(None));
        self.peers.directory.members = roster.members.clone();
        // Rank 0 has filled in the address, if that was unspecified.
        let admission = roster.admission.as_deref();
        let listed = admission.map_or_else(|| roster.members[self.context.rank], |it| it.member);
        self.context.me = Member { incarnation: self.context.me.incarnation, ..listed };
        if let Some(admission) = admission {
            self.catch_up(admission);
        } else if let (Phase::Joining(joining), 0) = (phase, self.context.rank) {
            let registrar = Registrar::new(joining.into_hosts(), listed.addresses());
            self.phase = Phase::Joined(Some(registrar.into()));
        }
        self.context.push(Output::Joined(Ok(roster)));
    }

    /// Gives the events that a process has missed by coming late.
    fn catch_up(&mut self, admission: &Admission) {
        let context = &mut self.context;
        context.rank = admission.rank;
        context.epoch = admission.epoch;
        admission.sealed_key.inspect(|&it| context.keyring.unseal(it, context.me.incarnation));
        self.with_peers(|peers, context| {
            for listing in &admission.attached {
                peers.list(listing.clone(), context);
                peers.handle_news(News::Announced(listing.rank), context);
            }
            for (rank, why) in &admission.down {
                peers.lose(*rank, why.clone().into(), context);
            }
        });
    }

    fn handle_hello(&mut self, link: LinkId, credential: Credential, mut hello: Hello) {
        let greeted = match &mut self.phase {
            Phase::Joined(Some(it)) => {
                it.greet(&mut hello, credential, &mut self.peers, &self.context)
            }
            _ => Ok(()),
        };
        let rank = hello.rank;
        let is_peer = self.peers.get(rank).is_some();
        let verdict = greeted.and_then(|()| self.peers.check(&hello, credential, &self.context));
        let reason = match (verdict, self.peers.why_down(rank), &self.phase) {
            (Ok(()), ..) if is_peer => return self.admit(link, hello),
            // A goodbye there could overtake the last messages on the link.
            _ if hello.is_lifeline => return self.context.abort(link),
            (Err(Refusal::Early), ..) => {
                self.context.send(link, Frame::Later);
                return self.context.close(link);
            }
            (_, _, Phase::Leaving(reason)) if rank == UNNUMBERED => reason.clone(),
            (Err(Refusal::Stranger(error)), ..) => Some(Report::from(&error)),
            (Err(Refusal::Conflict(error)), ..) => {
                let report = Report::from(&error);
                self.handle_fault(error);
                Some(report)
            }
            (Ok(()), _, Phase::Leaving(reason)) => reason.clone(),
            (Ok(()), Some(error), _) => Some(Report::from(error)),
            (Ok(()), None, _) => return self.admit(link, hello),
        };
        self.context.close_with_goodbye(link, reason);
    }

    fn admit(&mut self, link: LinkId, hello: Hello) {
        self.with_peers(|peers, context| peers.admit(link, hello, context));
    }

    /// Takes the first frame of a connection that was accepted on the spare descriptor. One that
    /// replaces a link frees a descriptor, and is let in. Any other is refused, and if that leaves
    /// two ranks with no link, both get the error.
    pub fn refuses_for_shortage(
        &mut self,
        link: LinkId,
        credential: Credential,
        first: &Frame,
        cause: Error,
    ) -> bool {
        let me = self.context.rank;
        let error = cause.context(format_args!("rank {me} cannot accept a connection"));
        let error = error.caused_by(me);
        let hello = if let Frame::Hello(hello) = first { Some(hello) } else { None };
        let hello = hello.filter(|it| self.peers.check(it, credential, &self.context).is_ok());
        match hello {
            Some(hello) if hello.is_lifeline => self.context.abort(link),
            Some(hello) if self.peers.get(hello.rank).is_some() => return false,
            _ => self.context.close_with_goodbye(link, Some(Report::from(&error))),
        }
        if self.is_joining() {
            self.ran_out_of_descriptors = true;
            self.leave(Some(error));
        } else if let Some(hello) = hello.filter(|it| !it.is_lifeline) {
            self.with_peers(|peers, context| peers.lose(hello.rank, error, context));
        }
        true
    }
}
