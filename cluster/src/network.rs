//! The thread that gives [`Membership`] its sockets and its clock.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::mpsc::{Receiver, Sender};
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use tensorlane_base::settings::Secret;
use tensorlane_base::{Error, Rank, Result, error};
use tensorlane_os::{Bell, Private};

use crate::frame::{Frame, Roster};
use crate::launcher::Exits;
use crate::link::Link;
use crate::membership::{Event, LinkId, Membership, Output};

const LISTENER: Token = Token(usize::MAX);
const COMMANDS: Token = Token(usize::MAX - 1);
/// Callers that have not proved the secret are dropped, oldest first, past this many more than the
/// job has ranks.
const MAX_STRANGERS: usize = 256;
/// The longest pause between attempts to reach rank 0.
const MAX_RETRY: Duration = Duration::from_millis(100);
/// How long farewells may take to leave.
const LINGER: Duration = Duration::from_secs(1);

pub enum Command {
    Exits(Exits),
    Send(Rank, Vec<u8>),
    Leave(Option<Error>),
}

/// Where the thread reports.
pub struct Outlets {
    pub joined: Sender<Result<Roster>>,
    pub on_joined: Waker,
    pub events: Sender<Event>,
    pub on_event: Waker,
}

pub struct Network {
    membership: Membership,
    secret: Secret,
    root: SocketAddr,
    size: usize,
    poll: Private<Poll>,
    listener: Private<TcpListener>,
    links: BTreeMap<LinkId, Link>,
    /// Links that only wait for their last bytes to go.
    closing: BTreeSet<LinkId>,
    strangers: BTreeSet<LinkId>,
    next_link: LinkId,
    outlets: Outlets,
}

impl Network {
    pub fn new(
        membership: Membership,
        secret: Secret,
        (root, size): (SocketAddr, usize),
        mut listener: Private<TcpListener>,
        commands: &Bell,
        outlets: Outlets,
    ) -> io::Result<Self> {
        let poll = Private::open(Poll::new)?;
        poll.registry().register(&mut *listener, LISTENER, Interest::READABLE)?;
        poll.registry().register(
            &mut SourceFd(&commands.as_raw_fd()),
            COMMANDS,
            Interest::READABLE,
        )?;
        Ok(Self {
            membership,
            secret,
            root,
            size,
            poll,
            listener,
            links: BTreeMap::new(),
            closing: BTreeSet::new(),
            strangers: BTreeSet::new(),
            next_link: size,
            outlets,
        })
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        let mut events = Events::with_capacity(64);
        let tick = self.membership.tick();
        let (mut next_tick, mut next_try) = (Instant::now() + tick, Instant::now());
        let mut retry = Duration::from_millis(1);
        while !self.membership.has_ended() {
            let now = Instant::now();
            if self.wants_to_dial_root() && now >= next_try {
                self.dial(0, self.root);
                (next_try, retry) = (now + retry, MAX_RETRY.min(retry * 2));
            }
            let wake = if self.wants_to_dial_root() { next_tick.min(next_try) } else { next_tick };
            self.attend(&mut events, wake.saturating_duration_since(now));
            commands.try_iter().for_each(|command| self.obey(command));
            if now >= next_tick {
                // A caller that found us out of descriptors brings no second event.
                self.accept();
                self.membership.handle_tick();
                // Keep the beat, but do not make up for ticks missed while stopped.
                next_tick = (next_tick + tick).max(now + tick / 2);
            }
            self.perform();
        }
        let end = Instant::now() + LINGER;
        while !self.closing.is_empty() && Instant::now() < end {
            self.attend(&mut events, LINGER / 10);
        }
    }

    fn wants_to_dial_root(&self) -> bool {
        self.membership.seeks_root() && !self.links.contains_key(&0)
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Exits(exits) => self.membership.handle_exits(exits),
            Command::Send(rank, bytes) => {
                self.membership.watch(rank);
                self.membership.send(rank, Frame::Message(bytes));
            }
            Command::Leave(reason) => self.membership.leave(reason),
        }
    }

    fn attend(&mut self, events: &mut Events, timeout: Duration) {
        // The only error that a valid epoll can give is an interruption.
        let _ = self.poll.poll(events, Some(timeout));
        for event in events.iter() {
            match event.token() {
                LISTENER => self.accept(),
                COMMANDS => {}
                Token(link) => self.serve(link),
            }
        }
    }

    fn perform(&mut self) {
        while let Some(output) = self.membership.poll_output() {
            match output {
                Output::Dial(link, address) => self.dial(link, address),
                Output::Send(link, frame) => {
                    self.links.get_mut(&link).into_iter().for_each(|link| link.send(&frame));
                }
                Output::Close(link) => {
                    self.closing.insert(link);
                    self.serve(link);
                }
                // Nobody listens once the `Cluster` has gone, and nobody need.
                Output::Joined(result) => {
                    let _ = self.outlets.joined.send(result);
                    self.outlets.on_joined.wake_by_ref();
                }
                Output::Event(event) => {
                    let _ = self.outlets.events.send(event);
                    self.outlets.on_event.wake_by_ref();
                }
            }
        }
    }

    fn add(&mut self, id: LinkId, link: io::Result<Link>) -> io::Result<()> {
        let (mut link, interest) = (link?, Interest::READABLE | Interest::WRITABLE);
        self.poll.registry().register(&mut *link.stream, Token(id), interest)?;
        self.links.insert(id, link);
        Ok(())
    }

    fn dial(&mut self, id: LinkId, address: SocketAddr) {
        let link = Private::open(|| TcpStream::connect(address))
            .and_then(|stream| Link::dialled(stream, !self.membership.seeks_root()));
        if let Err(error) = self.add(id, link) {
            self.membership.handle_closed(id, error.into());
        }
    }

    fn accept(&mut self) {
        loop {
            let (id, stream) = (self.next_link, Private::open(|| Ok(self.listener.accept()?.0)));
            self.next_link += 1;
            match self.add(id, stream.and_then(Link::accepted)) {
                Ok(()) => _ = self.strangers.insert(id),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    let error = error!(ResourceExhausted, "cannot accept a connection: {error}");
                    return self.membership.handle_fault(error);
                }
            }
            if self.strangers.len() > MAX_STRANGERS + self.size {
                self.strangers.pop_first().and_then(|oldest| self.links.remove(&oldest));
            }
        }
    }

    fn serve(&mut self, id: LinkId) {
        let mut frames = Vec::new();
        let Some(link) = self.links.get_mut(&id) else {
            self.closing.remove(&id);
            return;
        };
        let mut result = link.receive(&self.secret, &mut frames);
        link.flush();
        if id == 0 && self.membership.seeks_root() {
            match (link.stream.peer_addr(), link.stream.local_addr()) {
                // With nobody listening, TCP can connect a socket to itself.
                (Ok(far), Ok(near)) if far == near => {
                    result = Err(error!(Unavailable, "no answer"))
                }
                (Ok(_), _) => self.membership.handle_root_found(),
                _ => {}
            }
        }
        if link.is_authenticated() {
            self.strangers.remove(&id);
        }
        let closing = self.closing.contains(&id);
        if result.is_err() || (closing && link.is_flushed()) {
            self.links.remove(&id);
            self.closing.remove(&id);
            self.strangers.remove(&id);
        }
        if !closing {
            frames.into_iter().for_each(|frame| self.membership.handle_frame(id, frame));
            if let Err(error) = result {
                self.membership.handle_closed(id, error);
            }
        }
    }
}
