//! The thread that gives [`Membership`] its sockets and its clock.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use tensorlane_base::{Error, Promise, Rank, Result, error};
use tensorlane_os::{Bell, Private};

use crate::frame::{Door, Request, Roster};
use crate::keyring::Credential;
use crate::launcher::Exits;
use crate::link::{Link, end_by};
use crate::meeting::{Doors, Listeners};
use crate::membership::{Event, LinkId, Membership, Output, ROOT_LINK, accepted_link};
use crate::seeker::RootDialer;
use crate::socket::reset_on_close;

const LISTENER: Token = Token(usize::MAX);
const COMMANDS: Token = Token(usize::MAX - 1);
/// The thread holds this many unauthenticated connections more than the job has ranks, and then
/// drops the oldest.
const MAX_UNAUTHENTICATED: usize = 256;
/// How long a connection may hold the spare descriptor without identifying itself.
const SPARE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait at exit for the last frames to fit in their sockets.
pub const LINGER: Duration = Duration::from_secs(1);
/// How often to try `accept` unprompted. A connection that arrived while we had no descriptor raises
/// no second event.
const ACCEPT_RETRY: Duration = Duration::from_millis(250);

pub enum Command {
    Exits(Exits),
    /// With the incarnation that it is meant for, if the rank is one that can be replaced.
    Send(Rank, Option<u64>, Vec<u8>),
    Acknowledge(Rank),
    Request(Request, Reply),
    Leave(Option<Error>),
    /// After `Leave`, stops waiting for peers to get the last frames.
    Abandon,
}

/// Where rank 0's reply goes. If it is dropped first, its waiter is told that this rank has left.
pub struct Reply(pub Arc<Promise<Result<Option<Door>>>>);

impl Drop for Reply {
    fn drop(&mut self) {
        self.0.keep(|| Err(error!(FailedPrecondition, "this rank has closed its world")));
    }
}

/// The channels and wakers through which the thread reports.
pub struct Notifiers {
    pub joined: Sender<Result<Roster>>,
    pub on_joined: Waker,
    pub events: Sender<Event>,
    pub on_event: Waker,
    pub reconnections: Arc<AtomicU64>,
}

struct Refusal {
    link: LinkId,
    cause: Error,
    since: Instant,
}

pub struct Network {
    membership: Membership,
    root_dialer: RootDialer,
    size: usize,
    poll: Private<Poll>,
    doors: Doors,
    /// By number, the requests that rank 0 has yet to answer.
    replies: BTreeMap<u64, Reply>,
    requests: u64,
    /// A reserved descriptor. It is closed when none is left, so that a connection can be accepted
    /// and told why it is refused.
    spare: Option<Bell>,
    /// The connection that is using the spare descriptor.
    refusal: Option<Refusal>,
    links: BTreeMap<LinkId, Link>,
    /// The links to close once their queued bytes are sent.
    closing: BTreeSet<LinkId>,
    /// The accepted links that have yet to prove a key and say who they are.
    unauthenticated: BTreeSet<LinkId>,
    accepted: usize,
    last_accept: Instant,
    /// When `membership` was last told the time.
    clock: Instant,
    notifiers: Notifiers,
}

impl Network {
    pub fn new(
        membership: Membership,
        roots: Vec<SocketAddr>,
        size: usize,
        mut doors: Doors,
        commands: &Bell,
        notifiers: Notifiers,
    ) -> io::Result<Self> {
        let poll = Private::open(Poll::new)?;
        doors.register(poll.registry(), LISTENER)?;
        poll.registry().register(
            &mut SourceFd(&commands.as_raw_fd()),
            COMMANDS,
            Interest::READABLE,
        )?;
        Ok(Self {
            membership,
            root_dialer: RootDialer::new(roots, Instant::now()),
            size,
            poll,
            doors,
            replies: BTreeMap::new(),
            requests: 0,
            spare: Some(Bell::new()?),
            refusal: None,
            links: BTreeMap::new(),
            closing: BTreeSet::new(),
            unauthenticated: BTreeSet::new(),
            accepted: 0,
            last_accept: Instant::now(),
            clock: Instant::now(),
            notifiers,
        })
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        let mut events = Events::with_capacity(64);
        while !self.membership.has_ended() {
            let now = Instant::now();
            if self.next_dial().is_some_and(|due| now >= due) {
                let root = self.root_dialer.call(now);
                self.abort(ROOT_LINK);
                self.membership.handle_calling_root(root);
                self.dial(ROOT_LINK, root, self.membership.root_credential());
            }
            self.flush_outputs();
            let until_dial = self.next_dial().map(|due| due.saturating_duration_since(now));
            let pause = self.membership.pause().min(until_dial.unwrap_or(Duration::MAX));
            self.poll_sockets(&mut events, pause);
            commands.try_iter().for_each(|command| self.handle_command(command));
            if now >= self.last_accept + ACCEPT_RETRY {
                if let Some(it) = self.refusal.take_if(|it| now >= it.since + SPARE_TIMEOUT) {
                    self.abort(it.link);
                }
                self.accept();
            }
            self.membership.handle_timers();
            self.flush_outputs();
        }
        let end = Instant::now() + LINGER;
        // After running out of descriptors, keep answering. Ranks that are still connecting would
        // take a reset to mean that this rank died.
        let is_out_of_descriptors = self.membership.ran_out_of_descriptors();
        while (is_out_of_descriptors || !self.closing.is_empty()) && Instant::now() < end {
            self.poll_sockets(&mut events, LINGER / 10);
            self.flush_outputs();
        }
    }

    /// When to dial rank 0 next, if at all.
    fn next_dial(&self) -> Option<Instant> {
        let is_connecting = self.links.contains_key(&ROOT_LINK);
        self.membership.seeks_root().then(|| self.root_dialer.due(is_connecting))
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Exits(exits) => self.membership.handle_exits(exits),
            Command::Send(rank, Some(to), _) if !self.membership.is_current(rank, to) => {}
            Command::Send(rank, _, bytes) => self.membership.send(rank, bytes),
            Command::Acknowledge(rank) => self.membership.acknowledge(rank),
            Command::Request(request, reply) => {
                self.requests += 1;
                self.replies.insert(self.requests, reply);
                self.membership.request(self.requests, request);
            }
            Command::Leave(reason) => self.membership.leave(reason),
            Command::Abandon => self.membership.abandon(),
        }
    }

    fn poll_sockets(&mut self, events: &mut Events, timeout: Duration) {
        // A valid epoll can fail only with `EINTR`.
        let _ = self.poll.poll(events, Some(timeout));
        let now = Instant::now();
        self.membership.handle_elapsed(now - std::mem::replace(&mut self.clock, now));
        for event in events.iter() {
            match event.token() {
                LISTENER => self.accept(),
                COMMANDS => {}
                Token(link) => self.serve(link),
            }
        }
    }

    fn flush_outputs(&mut self) {
        while let Some(output) = self.membership.poll_output() {
            match output {
                Output::Dial(link, address, credential) => self.dial(link, address, credential),
                Output::Send(link, frame) => {
                    self.links.get_mut(&link).into_iter().for_each(|link| link.send(&frame));
                }
                Output::Close(link) => {
                    self.closing.insert(link);
                    self.serve(link);
                }
                Output::Abort(link) => self.abort(link),
                Output::CheckDelivery(link) => {
                    if self.links.get(&link).is_some_and(Link::is_delivered) {
                        self.membership.handle_delivered(link);
                    }
                }
                Output::Reconnected(peer, cause) => {
                    tracing::info!(peer, %cause, "the link for heartbeats has reconnected");
                    self.notifiers.reconnections.fetch_add(1, Relaxed);
                }
                // These sends fail only after the `Cluster` has dropped.
                Output::Joined(result) => {
                    let _ = self.notifiers.joined.send(result);
                    self.notifiers.on_joined.wake_by_ref();
                }
                Output::OpenDoor(requester, place, lifetime) => {
                    let home = self.membership.addresses();
                    let register = |it: &mut Listeners| it.register(self.poll.registry(), LISTENER);
                    let door = self.doors.open(&place, home, self.size, register);
                    self.membership.handle_door(requester, lifetime, door);
                }
                Output::Reply(number, reply) => {
                    self.replies
                        .remove(&number)
                        .into_iter()
                        .for_each(|it| _ = it.0.keep(|| reply.clone()));
                }
                Output::Event(event) => {
                    if let Event::Down(0, why) = &event {
                        let replies = std::mem::take(&mut self.replies).into_values();
                        replies.for_each(|it| _ = it.0.keep(|| Err(why.clone())));
                    }
                    let _ = self.notifiers.events.send(event);
                    self.notifiers.on_event.wake_by_ref();
                }
            }
        }
    }

    fn add(&mut self, id: LinkId, link: io::Result<Link>) -> io::Result<()> {
        let mut link = link?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut *link.stream, Token(id), interest)?;
        self.links.insert(id, link);
        Ok(())
    }

    fn dial(&mut self, id: LinkId, address: SocketAddr, credential: Credential) {
        let stream = Private::open(|| TcpStream::connect(address));
        let link = stream.and_then(|it| Link::dialled(it, credential));
        if let Err(error) = self.add(id, link) {
            self.membership.handle_end(id, end_by(error));
        }
    }

    fn accept(&mut self) {
        self.last_accept = Instant::now();
        loop {
            if self.spare.is_none() && self.refusal.is_none() {
                self.spare = Bell::new().ok();
            }
            let (caller, shortage) = match self.doors.accept() {
                Err(cause) if self.spare.take().is_some() => (self.doors.accept(), Some(cause)),
                caller => (caller, None),
            };
            let Some(caller) = caller.transpose() else { return };
            let id = accepted_link(self.accepted);
            self.accepted += 1;
            if let Err(cause) = self.add(id, caller.and_then(Link::accepted)) {
                // If a refusal is in progress, the next connection is accepted when that ends.
                if self.refusal.is_none() {
                    let error = error!(ResourceExhausted, "cannot accept a connection: {cause}");
                    self.membership.handle_fault(error);
                }
                return;
            }
            self.unauthenticated.insert(id);
            if let Some(cause) = shortage.filter(|it| it.kind() == io::ErrorKind::QuotaExceeded) {
                self.refusal =
                    Some(Refusal { link: id, cause: cause.into(), since: Instant::now() });
            }
            if self.unauthenticated.len() > MAX_UNAUTHENTICATED + self.size
                && let Some(oldest) = self.unauthenticated.pop_first()
            {
                self.abort(oldest);
            }
        }
    }

    fn remove(&mut self, id: LinkId) {
        self.links.remove(&id);
        self.closing.remove(&id);
        self.unauthenticated.remove(&id);
        self.refusal.take_if(|it| it.link == id);
    }

    fn abort(&mut self, id: LinkId) {
        self.links.get(&id).into_iter().for_each(|link| reset_on_close(&link.stream));
        self.remove(id);
    }

    fn serve(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else {
            self.closing.remove(&id);
            return;
        };
        let arrivals = link.receive(self.membership.keyring());
        let credential = link.credential();
        link.flush();
        if !arrivals.frames.is_empty() {
            self.unauthenticated.remove(&id);
        }
        let is_closing = self.closing.contains(&id);
        let is_over = arrivals.end.is_some() || (is_closing && link.is_flushed());
        let shortage = self.refusal.as_ref().filter(|it| it.link == id).map(|it| it.cause.clone());
        if is_over {
            self.remove(id);
            if shortage.is_some() {
                self.accept();
            }
        }
        if is_closing {
            return;
        }
        if arrivals.has_connected {
            self.membership.handle_connected(id);
        }
        if arrivals.has_authenticated {
            self.membership.handle_authenticated(id);
        }
        if let Some((cause, first)) = shortage.zip(arrivals.frames.first()) {
            if self.membership.refuses_for_shortage(id, credential, first, cause) {
                return;
            }
            self.refusal.take_if(|it| it.link == id);
        }
        arrivals
            .frames
            .into_iter()
            .for_each(|frame| self.membership.handle_frame(id, credential, frame));
        if arrivals.has_bytes {
            self.membership.handle_bytes(id);
        }
        if let Some(end) = arrivals.end {
            self.membership.handle_end(id, end);
        }
    }
}
