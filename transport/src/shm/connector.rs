//! The start and the end of connections: the handshake, and the wait for revocation.
//!
//! The lower rank connects, and sends its hello first. Each hello carries a proof, which also tells
//! the listener which rank has connected.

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

use super::link::{Link, send_hello};
use super::socket::{Packet, Received, Socket};
use crate::Proofs;

/// The token of the listener, and of each accepted socket whose hello has not come. Other tokens
/// are ranks.
const LISTENER: Token = Token(usize::MAX);
/// Accepted sockets that send nothing are closed, oldest first, once there are this many more than
/// we expect.
const MAX_UNIDENTIFIED: usize = 64;

pub enum Outcome {
    Connected(Box<Link>),
    Failed(Error),
    Revoked,
    /// The socket of an established link is readable or writable.
    Ready,
}

enum Stage {
    /// We have connected and sent our hello, and wait for the peer's.
    HelloSent {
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
    /// The peers for which `open` has been called, and that have no socket yet.
    expected: HashMap<Rank, Proofs>,
    /// Those of them that a limit of this process has failed. A greeting may yet come from each.
    refused: HashMap<Rank, Proofs>,
    unidentified: VecDeque<Socket>,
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
            refused: HashMap::default(),
            unidentified: VecDeque::new(),
            stages: HashMap::default(),
        };
        connector.watch(&connector.listener, LISTENER)?;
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
        let socket = Socket::connect(address).map_err(|cause| match cause.kind() {
            io::ErrorKind::ConnectionRefused => {
                error!(Unavailable, "it is on another host or in another network namespace")
            }
            _ => Error::from(cause).context("cannot reach its Unix socket"),
        })?;
        let ring = send_hello(&socket, proofs.ours, &self.bell)?;
        self.watch(&socket, Token(peer))?;
        let socket = Arc::new(socket);
        self.stages.insert(peer, Stage::HelloSent { socket, ring, proof: proofs.theirs });
        Ok(())
    }

    /// Ends our side of a connection whose link has been dropped. Says whether the peer's access is
    /// revoked already.
    pub fn close(&mut self, peer: Rank) -> bool {
        self.expected.remove(&peer);
        self.refused.remove(&peer);
        match self.stages.remove(&peer) {
            Some(Stage::Linked(socket) | Stage::Closing(socket)) => {
                self.await_end(peer, socket, Stage::Closing)
            }
            Some(Stage::Refused(socket)) => {
                self.await_end(peer, socket, Stage::Refused);
                false
            }
            Some(Stage::HelloSent { .. }) | None => false,
        }
    }

    /// Says whether the peer has shut down its half of `socket`. If not, the socket is kept in
    /// `stage`.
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

    /// Handles every socket that is ready.
    pub fn poll(&mut self) -> Vec<(Rank, Outcome)> {
        let mut events = Events::with_capacity(64);
        let mut outcomes = Vec::new();
        while self.poll.poll(&mut events, Some(Duration::ZERO)).is_ok() && !events.is_empty() {
            for event in &events {
                match event.token() {
                    LISTENER => self.accept_all(&mut outcomes),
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
            Stage::HelloSent { socket, ring: ours, proof: expected } => {
                let link = match socket.receive() {
                    Ok(Received::Nothing) => {
                        let stage = Stage::HelloSent { socket, ring: ours, proof: expected };
                        self.stages.insert(peer, stage);
                        return None;
                    }
                    Ok(Received::Packet(Packet::Hello { proof, ring, bell }))
                        if proof.ct_eq(&expected).into() =>
                    {
                        Link::new(socket.clone(), ours, ring, bell)
                    }
                    Ok(Received::NoDescriptor(_)) => Err(out_of_descriptors()),
                    Ok(_) => Err(io::Error::other("it did not answer our greeting")),
                    Err(error) => Err(error),
                };
                Some(self.linked(peer, socket, link))
            }
        }
    }

    fn accept_all(&mut self, outcomes: &mut Vec<(Rank, Outcome)>) {
        for accepted in std::mem::take(&mut self.unidentified) {
            outcomes.extend(self.receive_hello(accepted));
        }
        loop {
            match self.listener.accept() {
                Ok(accepted) if self.watch(&accepted, LISTENER).is_ok() => {
                    outcomes.extend(self.receive_hello(accepted))
                }
                Ok(_) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // We are out of descriptors. Peers that are to connect to us fail, or they would
                // wait for ever.
                Err(error) => {
                    let error = Error::from(error).context("cannot accept its connection");
                    for (peer, proofs) in self.expected.extract_if(|&peer, _| peer < self.rank) {
                        self.refused.insert(peer, proofs);
                        outcomes.push((peer, Outcome::Failed(error.clone())));
                    }
                    return;
                }
            }
        }
    }

    fn receive_hello(&mut self, accepted: Socket) -> Option<(Rank, Outcome)> {
        let (proof, carried) = match accepted.receive().ok()? {
            Received::Packet(Packet::Hello { proof, ring, bell }) => (proof, Ok((ring, bell))),
            Received::NoDescriptor(Packet::Hello { proof, .. }) => {
                (proof, Err(out_of_descriptors()))
            }
            Received::Nothing => {
                if self.unidentified.len() >= MAX_UNIDENTIFIED + self.expected.len() {
                    self.unidentified.pop_front();
                }
                self.unidentified.push_back(accepted);
                return None;
            }
            _ => return None,
        };
        let is_its = |_: &Rank, it: &mut Proofs| it.theirs.ct_eq(&proof).into();
        let socket = Arc::new(accepted);
        let refused = self.refused.extract_if(is_its).next();
        if let Some((peer, _)) = refused {
            self.unwatch(&socket).and_then(|()| self.watch(&socket, Token(peer))).ok()?;
            self.await_end(peer, socket, Stage::Refused);
            return None;
        }
        let (peer, proofs) = self.expected.extract_if(is_its).next()?;
        let link = self.unwatch(&socket).and_then(|()| {
            self.watch(&socket, Token(peer))?;
            let (ring, bell) = carried?;
            Link::new(socket.clone(), send_hello(&socket, proofs.ours, &self.bell)?, ring, bell)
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
