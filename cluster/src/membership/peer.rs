//! One peer: the link to it, and the replacement of that link when it fails.

use std::net::SocketAddr;
use std::time::Duration;

use tensorlane_base::{Error, Rank, Report, error};

use super::context::{Context, End, LinkId, Output};
use super::dialer::Dialer;
use super::journal::Journal;
use super::loss::Loss;
use crate::frame::{Frame, Hello, Payload};
use crate::keyring::Credential;

/// How long a rank that is leaving waits for a peer to answer its goodbye. After that it is enough
/// that the peer's host has it, since the peer may be stopped.
const GOODBYE_GRACE: Duration = Duration::from_millis(200);

/// The connection that carries the pair's frames.
struct Link {
    id: LinkId,
    since: Duration,
    is_heard: bool,
    /// Whether the peer says that nothing comes to it.
    is_stuck_there: bool,
}

struct Farewell {
    reason: Option<Report>,
    since: Duration,
}

pub struct Peer {
    rank: Rank,
    /// A joining rank learns rank 0's from its welcome.
    incarnation: Option<u64>,
    pub credential: Credential,
    /// Only a rank that has dialled before dials again, unless the two are on one host. A firewall
    /// may let connections through one way only.
    dialer: Option<Dialer>,
    /// Where the peer reaches us, if it is on this host.
    neighbour_at: Option<SocketAddr>,
    link: Option<Link>,
    /// The latest link's generation, and the rank that dialled it. Of two links, both ends keep the
    /// one for which this is greater.
    order: (u64, Rank),
    /// It outlives a link that is reset, and is renewed with the next.
    lifeline: Option<LinkId>,
    /// When to dial a lifeline, if there is none. Only the link's dialler does.
    lifeline_due: Option<Duration>,
    journal: Journal,
    heard_at: Duration,
    is_reached: bool,
    /// Why the last link ended, unless it was only stuck.
    break_cause: Option<Error>,
    /// Why the last attempt to connect failed, since the peer was last heard.
    failure: Option<Error>,
    /// What showed that the peer has died, and when. Its last frames may still be on the link.
    death: Option<(Error, Duration)>,
    farewell: Option<Farewell>,
}

impl Peer {
    pub fn new(
        rank: Rank,
        incarnation: Option<u64>,
        credential: Credential,
        now: Duration,
    ) -> Self {
        Self {
            rank,
            incarnation,
            credential,
            dialer: None,
            neighbour_at: None,
            link: None,
            order: (0, 0),
            lifeline: None,
            lifeline_due: None,
            journal: Journal::default(),
            heard_at: now,
            is_reached: false,
            break_cause: None,
            failure: None,
            death: None,
            farewell: None,
        }
    }

    /// Makes this rank one that dials the peer, at `address`.
    pub fn dial_at(&mut self, address: SocketAddr, context: &Context) -> &mut Dialer {
        self.neighbour_at = context.neighbour_address(address);
        self.dialer.get_or_insert_with(|| Dialer::new(self.rank, address, self.credential))
    }

    pub fn incarnation(&self) -> Option<u64> {
        self.incarnation
    }

    pub fn has_link(&self) -> bool {
        self.link.is_some()
    }

    pub fn has_been_heard_after(&self, time: Duration) -> bool {
        self.heard_at > time && self.death.is_none()
    }

    pub fn is_link(&self, id: LinkId) -> bool {
        self.link.as_ref().is_some_and(|it| it.id == id)
    }

    /// The address that we dial, if nothing has ever come from the peer.
    pub fn unreached_at(&self) -> Option<SocketAddr> {
        self.dialer.as_ref().filter(|_| !self.is_reached).map(|it| it.address)
    }

    fn is_stuck(&self, context: &Context) -> bool {
        let is_quiet =
            |it: &Link| context.now >= self.heard_at.max(it.since) + context.timing.stuck;
        self.link.as_ref().is_none_or(is_quiet)
    }

    /// Whether `sweep` is wanted between heartbeats too.
    pub fn is_urgent(&self, context: &Context) -> bool {
        let is_well = |it: &Link| it.is_heard && !it.is_stuck_there;
        !self.link.as_ref().is_some_and(is_well)
            || self.is_stuck(context)
            || self.death.is_some()
            || self.farewell.is_some()
    }

    pub fn send(&mut self, payload: Payload, context: &mut Context) -> Result<(), Loss> {
        let frame = self.journal.push(payload)?;
        self.send_once(frame, context);
        Ok(())
    }

    /// Sends a frame that is not kept, if there is a link.
    pub fn send_once(&self, frame: Frame, context: &mut Context) {
        if let Some(link) = self.link.as_ref().filter(|_| self.farewell.is_none()) {
            context.send(link.id, frame);
        }
    }

    pub fn send_heartbeat(&mut self, context: &mut Context) {
        let is_stuck = self.is_stuck(context);
        let received = self.journal.acknowledgement();
        self.send_once(Frame::Heartbeat { received, is_stuck }, context);
    }

    /// Says goodbye after all that was sent, on this link and on any later one.
    pub fn say_goodbye(&mut self, reason: Option<Report>, context: &mut Context) {
        self.send_once(Frame::Goodbye(reason.clone()), context);
        self.farewell.get_or_insert(Farewell { reason, since: context.now });
    }

    /// Closes every connection. The peer is told `reason`, unless it has had our goodbye.
    pub fn close(mut self, reason: Option<Report>, context: &mut Context) {
        self.say_goodbye(reason, context);
        self.dialer.iter_mut().for_each(|it| it.cancel(context));
        self.link.map(|it| it.id).into_iter().chain(self.lifeline).for_each(|id| context.close(id));
    }

    /// Does what has become due: dials, or gives the peer up.
    pub fn sweep(&mut self, context: &mut Context) -> Result<(), Loss> {
        let now = context.now;
        let timing = context.timing;
        let is_silent = now + timing.sweep >= self.heard_at + timing.peer_timeout;
        if let Some((cause, since)) = &self.death {
            let is_over = self.link.is_none() || is_silent || now >= *since + timing.stuck;
            return if is_over { Err(Loss::Death(cause.clone())) } else { Ok(()) };
        }
        if is_silent {
            return Err(Loss::Silence(self.failure.take()));
        }
        if self.is_goodbye_overdue(now) && self.dialer.as_ref().is_some_and(|it| it.is_ignored(now))
        {
            return Err(Loss::Parted);
        }
        self.mend(context);
        Ok(())
    }

    fn is_goodbye_overdue(&self, now: Duration) -> bool {
        // A new link may yet lose to one that the peer has dialled at the same time.
        let link_since = self.link.as_ref().map(|it| it.since).unwrap_or_default();
        self.farewell.as_ref().is_some_and(|it| now >= it.since.max(link_since) + GOODBYE_GRACE)
    }

    /// Asks whether the peer's host has our goodbye, if the peer has not answered it.
    pub fn check_delivery(&self, context: &mut Context) {
        if let Some(link) = self.link.as_ref().filter(|_| self.is_goodbye_overdue(context.now)) {
            context.push(Output::CheckDelivery(link.id));
        }
    }

    /// Dials a link or a lifeline if one is wanted, and stops dialling if the link works again.
    fn mend(&mut self, context: &mut Context) {
        let is_stuck = self.is_stuck(context);
        let Some(dialer) = self.dialer.as_mut().filter(|_| self.death.is_none()) else { return };
        let Some(link) = self.link.as_ref().filter(|it| !is_stuck && !it.is_stuck_there) else {
            // A peer that we still hear is not stopped, and we do not know how long it will wait.
            let patience = if is_stuck { context.timing.peer_timeout } else { Duration::ZERO };
            return dialer.dial(self.heard_at + patience, context);
        };
        dialer.cancel(context);
        let is_due = self.lifeline_due.is_some_and(|due| context.now >= due);
        if is_due && link.is_heard && self.lifeline.is_none() && self.farewell.is_none() {
            self.lifeline = Some(context.dial(self.rank, dialer.address, self.credential));
            self.lifeline_due = Some(context.now + context.timing.stuck);
        }
    }

    pub fn handle_connected(&mut self, id: LinkId) {
        self.dialer.iter_mut().for_each(|it| it.handle_connected(id));
    }

    /// A connection that we dialled has finished its handshake.
    pub fn handle_authenticated(&mut self, id: LinkId, context: &mut Context) {
        let hello = Hello {
            rank: context.rank,
            size: context.size,
            incarnation: context.me.incarnation,
            your_incarnation: self.incarnation,
            generation: self.order.0.saturating_add(1),
            is_lifeline: false,
            neighbour_at: self.neighbour_at,
            epoch: context.epoch,
        };
        if self.dialer.as_mut().is_some_and(|it| it.take(id)) {
            context.send(id, Frame::Hello(hello));
            self.adopt(id, (hello.generation, context.rank), context);
        } else if self.lifeline == Some(id) {
            let generation = self.order.0;
            context.send(id, Frame::Hello(Hello { generation, is_lifeline: true, ..hello }));
        }
    }

    /// Takes a connection that the peer has dialled, unless a later one has overtaken it.
    pub fn handle_hello(&mut self, id: LinkId, hello: Hello, context: &mut Context) {
        let order = (hello.generation, self.rank);
        context.assign(id, self.rank);
        if hello.is_lifeline && order == self.order {
            self.lifeline.replace(id).into_iter().for_each(|old| context.abort(old));
        } else if hello.is_lifeline || (self.link.is_some() && order <= self.order) {
            context.abort(id);
        } else {
            if let Some(address) = hello.neighbour_at {
                self.dial_at(address, context);
                self.neighbour_at.get_or_insert(context.me.address);
            }
            context.send(id, Frame::Welcome { incarnation: context.me.incarnation });
            self.adopt(id, order, context);
            self.hear(context);
        }
    }

    /// Makes `id` the link, and sends on it all that may have been lost with the last.
    fn adopt(&mut self, id: LinkId, order: (u64, Rank), context: &mut Context) {
        let link = Link { id, since: context.now, is_heard: false, is_stuck_there: false };
        let old = self.link.replace(link).map(|it| it.id);
        old.into_iter().chain(self.lifeline.take()).for_each(|id| context.abort(id));
        self.dialer.iter_mut().for_each(|it| it.cancel(context));
        self.order = order;
        let dials_lifeline = order.1 == context.rank && self.neighbour_at.is_none();
        self.lifeline_due = dials_lifeline.then_some(context.now);
        self.journal.replay().for_each(|frame| context.send(id, frame));
        self.farewell.iter().for_each(|it| context.send(id, Frame::Goodbye(it.reason.clone())));
    }

    /// Something has come on the link.
    pub fn hear(&mut self, context: &mut Context) {
        let Some(link) = &mut self.link else { return };
        if !std::mem::replace(&mut link.is_heard, true) {
            let cause = self.break_cause.take();
            if self.is_reached {
                let cause = cause.map_or("it was replaced".into(), |it| it.to_string());
                context.push(Output::Reconnected(self.rank, cause));
            }
        }
        self.heard_at = context.now;
        self.is_reached = true;
        self.failure = None;
    }

    /// Takes a frame from the link, and returns its payload if that is new.
    pub fn handle_frame(
        &mut self,
        frame: Frame,
        context: &mut Context,
    ) -> Result<Option<Payload>, Loss> {
        match frame {
            Frame::Welcome { incarnation } => {
                self.incarnation = self.incarnation.or(Some(incarnation))
            }
            Frame::Heartbeat { received, is_stuck } => {
                self.journal.handle_acknowledgement(received)?;
                self.link.iter_mut().for_each(|link| link.is_stuck_there = is_stuck);
            }
            Frame::Data { number, received, payload } => {
                self.hear(context);
                self.journal.handle_acknowledgement(received)?;
                let payload = self.journal.receive(number, payload)?;
                if self.journal.is_acknowledgement_due() {
                    self.send_heartbeat(context);
                }
                return Ok(payload);
            }
            Frame::Later => {
                self.link.take().into_iter().for_each(|it| context.abort(it.id));
                self.heard_at = context.now;
                return Ok(None);
            }
            Frame::Goodbye(report) => return Err(Loss::Goodbye(report)),
            Frame::Hello(_) | Frame::Inquiry(_) | Frame::Gone(_) => return Err(Loss::Protocol),
        }
        self.hear(context);
        Ok(None)
    }

    /// Takes the end of any of the peer's connections.
    pub fn handle_end(&mut self, id: LinkId, end: End, now: Duration) -> Result<(), Loss> {
        let was_link = self.link.take_if(|it| it.id == id).is_some();
        let was_lifeline = self.lifeline.take_if(|it| *it == id).is_some();
        self.dialer.iter_mut().for_each(|it| _ = it.take(id));
        let is_dialling = self.dialer.as_ref().is_some_and(|it| !it.is_idle());
        match end {
            End::Closed => self.note_death(error!(Unavailable, "its connection closed"), now),
            _ if was_lifeline => {}
            End::Fault(cause) if was_link || self.incarnation.is_none() => {
                return Err(Loss::Fault(cause));
            }
            // The peer knows the secret and speaks this protocol.
            End::Fault(_) => {
                self.note_death(error!(Unavailable, "another process has its address"), now)
            }
            End::Refused(cause) | End::Broken(cause) if was_link => self.break_cause = Some(cause),
            End::Refused(cause) if self.neighbour_at.is_some() => self.note_death(cause, now),
            End::Shortage(cause) if !self.is_reached && self.link.is_none() && !is_dialling => {
                return Err(Loss::Shortage(cause));
            }
            End::Refused(cause) | End::Broken(cause) | End::Shortage(cause) => {
                self.failure = Some(cause)
            }
        }
        Ok(())
    }

    /// Takes the last failure to connect for the peer's death, unless it has been heard since.
    pub fn presume_dead(&mut self, now: Duration) {
        if let Some(cause) = self.failure.take() {
            self.note_death(cause, now);
        }
    }

    fn note_death(&mut self, cause: Error, now: Duration) {
        self.death.get_or_insert((cause, now));
    }
}
