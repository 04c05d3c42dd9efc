//! The start and the end of connections: dialling, greeting, and waiting for the fence.
//!
//! The lower rank dials and greets first. Each greeting carries a proof, which also tells the
//! listener who is calling.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use subtle::ConstantTimeEq;
use tensorlane_base::{Error, ErrorKind, Rank, Result, error};
use tensorlane_os::limits::out_of_descriptors;
use tensorlane_os::{Bell, Private, SharedMemory};

use super::link::{Link, greet};
use super::socket::{Note, Received, Socket};
use crate::Proofs;

/// The listener and every caller that has not yet said who it is. Other tokens are ranks.
const DOOR: Token = Token(usize::MAX);
/// Callers that say nothing are dropped, oldest first, past this many more than we expect.
const MAX_STRANGERS: usize = 64;

pub enum Outcome {
    Connected(Box<Link>),
    Failed(Error),
    Revoked,
    /// A working link's socket needs attention.
    Ready,
}

enum Stage {
    Dialled {
        socket: Arc<Socket>,
        ring: SharedMemory,
        proof: [u8; 32],
    },
    Linked(Arc<Socket>),
    /// Our link has gone, but the peer may still be reading.
    Closing(Arc<Socket>),
    /// A limit of this process kept the link from being made. The socket stays open until the peer
    /// has been told why and ends it, or the peer would take us for dead.
    Refused(Arc<Socket>),
}

pub struct Connector {
    rank: Rank,
    name: Vec<u8>,
    listener: Socket,
    poll: Private<Poll>,
    bell: Bell,
    /// Ends that are open and have no socket yet.
    expected: HashMap<Rank, Proofs>,
    strangers: VecDeque<Socket>,
    stages: HashMap<Rank, Stage>,
}

impl Connector {
    pub fn new(rank: Rank) -> io::Result<Self> {
        let name = format!("tensorlane-{:016x}", getrandom::u64().map_err(io::Error::other)?);
        let connector = Self {
            rank,
            listener: Socket::listen(name.as_bytes())?,
            name: name.into_bytes(),
            poll: Private::open(Poll::new)?,
            bell: Bell::new()?,
            expected: HashMap::default(),
            strangers: VecDeque::new(),
            stages: HashMap::default(),
        };
        connector.watch(&connector.listener, DOOR)?;
        Ok(connector)
    }

    pub fn wake_fd(&self) -> RawFd {
        self.bell.as_raw_fd()
    }

    pub fn control_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }

    fn watch(&self, socket: &Socket, token: Token) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), token, interest)
    }

    fn unwatch(&self, socket: &Socket) -> io::Result<()> {
        self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()))
    }

    pub fn open(&mut self, peer: Rank, proofs: Proofs) -> Vec<u8> {
        self.expected.insert(peer, proofs);
        self.name.clone()
    }

    pub fn connect(&mut self, peer: Rank, address: &[u8]) -> Result<()> {
        if peer < self.rank {
            return Ok(());
        }
        let proofs = self.expected.remove(&peer);
        let proofs = proofs.ok_or_else(|| error!(Internal, "our end is not open"))?;
        let socket = Socket::dial(address).map_err(|cause| match cause.kind() {
            io::ErrorKind::ConnectionRefused => {
                error!(Unavailable, "it is on another host or in another network namespace")
            }
            _ => Error::from(cause).context("cannot reach its Unix socket"),
        })?;
        let ring = greet(&socket, proofs.ours, &self.bell)?;
        self.watch(&socket, Token(peer))?;
        let socket = Arc::new(socket);
        self.stages.insert(peer, Stage::Dialled { socket, ring, proof: proofs.theirs });
        Ok(())
    }

    /// Ends our side of a connection whose link has been dropped. Says whether the peer is fenced.
    pub fn close(&mut self, peer: Rank) -> bool {
        self.expected.remove(&peer);
        match self.stages.remove(&peer) {
            Some(Stage::Linked(socket) | Stage::Closing(socket)) => {
                self.await_end(peer, socket, Stage::Closing)
            }
            Some(Stage::Refused(socket)) => {
                self.await_end(peer, socket, Stage::Refused);
                false
            }
            Some(Stage::Dialled { .. }) | None => false,
        }
    }

    /// Says whether the peer has ended its half of `socket`. Until then, that is kept at `stage`.
    fn await_end(
        &mut self,
        peer: Rank,
        socket: Arc<Socket>,
        stage: fn(Arc<Socket>) -> Stage,
    ) -> bool {
        // A bounded number of times, so that a persistent error cannot hold this thread.
        for _ in 0..1 << 16 {
            match socket.skip() {
                Ok(Some(false)) => {
                    // A view may keep the socket open, and would keep it in the epoll set.
                    let _ = self.unwatch(&socket);
                    return true;
                }
                Ok(None) => break,
                Ok(Some(true)) | Err(_) => {}
            }
        }
        self.stages.insert(peer, stage(socket));
        false
    }

    /// Attends to every socket that is ready.
    pub fn poll(&mut self) -> Vec<(Rank, Outcome)> {
        let mut events = Events::with_capacity(64);
        let mut outcomes = Vec::new();
        while self.poll.poll(&mut events, Some(Duration::ZERO)).is_ok() && !events.is_empty() {
            for event in &events {
                match event.token() {
                    DOOR => self.answer_door(&mut outcomes),
                    Token(peer) => outcomes.extend(self.advance(peer).map(|it| (peer, it))),
                }
            }
        }
        outcomes
    }

    fn advance(&mut self, peer: Rank) -> Option<Outcome> {
        match self.stages.remove(&peer)? {
            Stage::Closing(socket) => {
                self.await_end(peer, socket, Stage::Closing).then_some(Outcome::Revoked)
            }
            Stage::Refused(socket) => {
                self.await_end(peer, socket, Stage::Refused);
                None
            }
            linked @ Stage::Linked(_) => {
                self.stages.insert(peer, linked);
                Some(Outcome::Ready)
            }
            Stage::Dialled { socket, ring: ours, proof: expected } => {
                let link = match socket.receive() {
                    Ok(Received::Nothing) => {
                        let stage = Stage::Dialled { socket, ring: ours, proof: expected };
                        self.stages.insert(peer, stage);
                        return None;
                    }
                    Ok(Received::Note(Note::Hello { proof, ring, bell }))
                        if proof.ct_eq(&expected).into() =>
                    {
                        Link::new(socket.clone(), ours, ring, bell)
                    }
                    Ok(Received::NoRoom(_)) => Err(out_of_descriptors()),
                    Ok(_) => Err(io::Error::other("it did not answer our greeting")),
                    Err(error) => Err(error),
                };
                Some(self.linked(peer, socket, link))
            }
        }
    }

    fn answer_door(&mut self, outcomes: &mut Vec<(Rank, Outcome)>) {
        for caller in std::mem::take(&mut self.strangers) {
            outcomes.extend(self.hear(caller));
        }
        loop {
            match self.listener.accept() {
                Ok(caller) if self.watch(&caller, DOOR).is_ok() => {
                    outcomes.extend(self.hear(caller))
                }
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // We are out of descriptors. Whoever is calling would wait for ever.
                Err(error) => {
                    let error = Error::from(error).context("cannot accept its connection");
                    let callers = self.expected.extract_if(|&peer, _| peer < self.rank);
                    outcomes
                        .extend(callers.map(|(peer, _)| (peer, Outcome::Failed(error.clone()))));
                    return;
                }
            }
        }
    }

    fn hear(&mut self, caller: Socket) -> Option<(Rank, Outcome)> {
        let (proof, carried) = match caller.receive().ok()? {
            Received::Note(Note::Hello { proof, ring, bell }) => (proof, Ok((ring, bell))),
            Received::NoRoom(Note::Hello { proof, .. }) => (proof, Err(out_of_descriptors())),
            Received::Nothing => {
                if self.strangers.len() >= MAX_STRANGERS + self.expected.len() {
                    self.strangers.pop_front();
                }
                self.strangers.push_back(caller);
                return None;
            }
            _ => return None,
        };
        let (peer, proofs) =
            self.expected.extract_if(|_, it| it.theirs.ct_eq(&proof).into()).next()?;
        let socket = Arc::new(caller);
        let link = self.unwatch(&socket).and_then(|()| {
            self.watch(&socket, Token(peer))?;
            let (ring, bell) = carried?;
            Link::new(socket.clone(), greet(&socket, proofs.ours, &self.bell)?, ring, bell)
        });
        Some((peer, self.linked(peer, socket, link)))
    }

    fn linked(&mut self, peer: Rank, socket: Arc<Socket>, link: io::Result<Link>) -> Outcome {
        match link {
            Ok(link) => {
                self.stages.insert(peer, Stage::Linked(socket));
                Outcome::Connected(Box::new(link))
            }
            Err(error) => {
                let error = Error::from(error);
                if error.kind() == ErrorKind::ResourceExhausted {
                    self.await_end(peer, socket, Stage::Refused);
                }
                Outcome::Failed(error)
            }
        }
    }
}
