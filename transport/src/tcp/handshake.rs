//! Making a connection's two streams.
//!
//! The lower rank [listens](super::listener), and the higher one connects. On each stream the
//! higher rank sends a hello with the kind of stream and its proof, which also identifies it. Only
//! then does the listener send its own.
//!
//! A process that has attached to the job listens too. The two change places if the lower rank listens
//! only on loopback, since the other may be on another host.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Registry, Token};
use serde::{Deserialize, Serialize};
use tensorlane_base::settings::{Addresses, Ports};
use tensorlane_base::{Error, ErrorKind, Result, bail, ensure, error};
use tensorlane_os::Private;

use super::frame::{STREAMS, StreamKind};
use super::listener::PendingSocket;
use super::stream::{broken, is_retransmitting, none_if_blocked};
use crate::Proofs;

#[derive(Serialize, Deserialize)]
struct Address {
    proof: [u8; 32],
    /// In order of preference. The higher rank has none, unless it has attached.
    listeners: Vec<SocketAddr>,
}

pub struct Handshake {
    proofs: Proofs,
    ports: Ports,
    /// Ours, if we are the end that listens.
    listeners: Vec<SocketAddr>,
    /// The addresses of the streams, for errors. It is set once the peer's address has come.
    path: Option<String>,
    /// Sockets that we connected and that wait for the peer's hello. Each has its kind until our
    /// own hello is sent.
    outgoing: Vec<(PendingSocket, Option<StreamKind>)>,
    streams: [Option<Private<TcpStream>>; 2],
    /// For how long a socket of ours has had no answer from the peer's kernel.
    unanswered_for: Duration,
}

fn list(addresses: &[SocketAddr]) -> String {
    Vec::from_iter(addresses.iter().map(SocketAddr::to_string)).join(" or ")
}

impl Handshake {
    /// Our end and its address.
    pub fn open(proofs: Proofs, ports: Ports, listeners: Vec<SocketAddr>) -> (Self, Vec<u8>) {
        let address = Address { proof: proofs.ours, listeners: listeners.clone() };
        let handshake = Self {
            proofs,
            ports,
            listeners,
            path: None,
            outgoing: Vec::new(),
            streams: [None, None],
            unanswered_for: Duration::ZERO,
        };
        (handshake, postcard::to_stdvec(&address).expect("an address serialises"))
    }

    /// Whether the peer has yet to connect a stream to our listener.
    pub fn expects_connection(&self) -> bool {
        !self.listeners.is_empty() && self.streams.iter().any(Option::is_none)
    }

    /// Takes the peer's `address`. The events of any sockets that this connects come under `token`.
    pub fn connect(
        &mut self,
        ours: Addresses,
        is_lower: bool,
        address: &[u8],
        registry: &Registry,
        token: Token,
    ) -> Result<()> {
        let malformed = || error!(Internal, "its address is malformed");
        let address: Address = postcard::from_bytes(address).map_err(|_| malformed())?;
        self.proofs.check(&address.proof)?;
        let mut theirs = address.listeners;
        if self.path.is_none() && !theirs.is_empty() && !self.listeners.is_empty() {
            let (lower, higher) = match is_lower {
                true => (&mut self.listeners, &mut theirs),
                false => (&mut theirs, &mut self.listeners),
            };
            if lower.iter().all(|it| it.ip().is_loopback()) {
                lower.clear()
            } else {
                higher.clear()
            }
        }
        if self.path.is_some() || self.listeners.is_empty() == theirs.is_empty() {
            return Err(malformed());
        }
        if theirs.is_empty() {
            self.path = Some(format!("to {}", list(&self.listeners)));
            return Ok(());
        }
        let ends = |&remote: &SocketAddr| -> Option<(IpAddr, SocketAddr)> {
            let from_loopback = ours.main.is_loopback().then_some(ours.main);
            Some((ours.seen_from(&remote.ip().into()).or(from_loopback)?, remote))
        };
        let Some((local, remote)) = theirs.iter().find_map(ends) else {
            bail!(
                FailedPrecondition,
                "{ours} and {} have no address family in common",
                list(&theirs)
            );
        };
        self.path = Some(format!("from {local} to {remote}"));
        for kind in STREAMS {
            let socket = Private::open(|| TcpStream::connect(remote));
            let socket = socket.map_err(|cause| self.unreachable(broken(cause)))?;
            self.outgoing.push((PendingSocket::new(socket, registry, token)?, Some(kind)));
        }
        Ok(())
    }

    fn unreachable(&self, cause: Error) -> Error {
        let path = self.path.as_deref().unwrap_or_default();
        let error = cause.context(format_args!("cannot connect {path}"));
        match error.kind() {
            ErrorKind::Unavailable => error!(Unavailable, "{error}; {}", self.ports.advice("TCP")),
            _ => error,
        }
    }

    /// Sends our hello, or says false if the socket has not connected yet. A new socket has room
    /// for all of it.
    fn send_hello(&self, pending: &mut PendingSocket, kind: StreamKind) -> Result<bool> {
        let hello = [&[kind as u8], &self.proofs.ours[..]].concat();
        Ok(none_if_blocked(pending.socket.write(&hello))?.is_some())
    }

    /// Whether a socket that sent `proof` is our peer's.
    pub fn is_from_peer(&self, proof: &[u8]) -> bool {
        self.expects_connection() && self.proofs.check(proof).is_ok()
    }

    /// Takes a socket of the peer's as a stream, unless it has made that stream already.
    pub fn admit(&mut self, mut pending: PendingSocket, kind: StreamKind) -> bool {
        let is_taken =
            self.streams[kind as usize].is_none() && self.send_hello(&mut pending, kind).is_ok();
        if is_taken {
            self.streams[kind as usize] = Some(pending.socket);
        }
        is_taken
    }

    /// Does all that can be done now, and gives the streams once both are made.
    pub fn advance(&mut self) -> Result<Option<[Private<TcpStream>; 2]>> {
        for (pending, unsent_hello) in std::mem::take(&mut self.outgoing) {
            self.advance_socket(pending, unsent_hello).map_err(|error| self.unreachable(error))?;
        }
        match &mut self.streams {
            [control @ Some(_), bulk @ Some(_)] if self.path.is_some() => {
                Ok(control.take().zip(bulk.take()).map(Into::into))
            }
            _ => Ok(None),
        }
    }

    /// Advances the exchange of hellos on a socket that we connected. It then becomes a stream, or
    /// is kept to try again.
    fn advance_socket(
        &mut self,
        mut pending: PendingSocket,
        mut unsent_hello: Option<StreamKind>,
    ) -> Result<()> {
        if let Some(kind) = unsent_hello
            && self.send_hello(&mut pending, kind)?
        {
            unsent_hello = None;
        }
        let Some((kind, proof)) = pending.hello()? else {
            self.outgoing.push((pending, unsent_hello));
            return Ok(());
        };
        self.proofs.check(&proof)?;
        ensure!(self.streams[kind as usize].is_none(), Internal, "it made one stream twice");
        self.streams[kind as usize] = Some(pending.socket);
        Ok(())
    }

    /// Fails once a socket that we connected has gone unanswered for longer than `timeout`. A peer
    /// that is only slow is waited for.
    pub fn handle_tick(&mut self, tick: Duration, timeout: Duration) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let is_stuck =
            self.outgoing.iter().any(|it| is_retransmitting(&it.0.socket, Duration::ZERO));
        // The kernel waits a second before it repeats a SYN.
        let is_connecting = self.outgoing.iter().any(|it| it.1.is_some());
        self.unanswered_for =
            if is_stuck || is_connecting { self.unanswered_for + tick } else { Duration::ZERO };
        ensure!(
            self.unanswered_for <= timeout,
            Unavailable,
            "no connection {path} was made in {timeout:?}; {}",
            self.ports.advice("TCP")
        );
        Ok(())
    }
}
