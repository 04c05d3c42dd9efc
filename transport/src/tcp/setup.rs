//! Making a connection's two streams.
//!
//! The lower rank [listens](super::listener), and the higher one dials. On each stream the caller says
//! which it is and shows its proof, which also tells who it is. Only then does the listener show its own.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Registry, Token};
use serde::{Deserialize, Serialize};
use tensorlane_base::settings::{Addresses, Ports};
use tensorlane_base::{Error, ErrorKind, Result, bail, ensure, error};
use tensorlane_os::Private;

use super::frame::{WAYS, Way};
use super::listener::Call;
use super::stream::{broken, none_if_blocked};
use crate::Proofs;

#[derive(Serialize, Deserialize)]
struct Address {
    proof: [u8; 32],
    /// In order of preference. The higher rank has none.
    listeners: Vec<SocketAddr>,
}

pub struct Setup {
    proofs: Proofs,
    ports: Ports,
    /// Ours, if we are the end that listens.
    listeners: Vec<SocketAddr>,
    /// The way that the streams take, for errors, once the peer's address has come.
    path: Option<String>,
    /// Each with its way, until we have greeted on it.
    dialled: Vec<(Call, Option<Way>)>,
    streams: [Option<Private<TcpStream>>; 2],
    waited: Duration,
}

fn list(addresses: &[SocketAddr]) -> String {
    Vec::from_iter(addresses.iter().map(SocketAddr::to_string)).join(" or ")
}

impl Setup {
    /// Our end and its address.
    pub fn open(proofs: Proofs, ports: Ports, listeners: Vec<SocketAddr>) -> (Self, Vec<u8>) {
        let address = Address { proof: proofs.ours, listeners: listeners.clone() };
        let setup = Self {
            proofs,
            ports,
            listeners,
            path: None,
            dialled: Vec::new(),
            streams: [None, None],
            waited: Duration::ZERO,
        };
        (setup, postcard::to_stdvec(&address).expect("an address serialises"))
    }

    /// Whether the peer has yet to make a call to our listener.
    pub fn expects_call(&self) -> bool {
        !self.listeners.is_empty() && self.streams.iter().any(Option::is_none)
    }

    /// Takes the peer's `address`. The events of any sockets that this dials come under `token`.
    pub fn connect(
        &mut self,
        ours: Addresses,
        address: &[u8],
        registry: &Registry,
        token: Token,
    ) -> Result<()> {
        let malformed = || error!(Internal, "its address is malformed");
        let address: Address = postcard::from_bytes(address).map_err(|_| malformed())?;
        self.proofs.check(&address.proof)?;
        let theirs = address.listeners;
        if self.path.is_some() || self.listeners.is_empty() == theirs.is_empty() {
            return Err(malformed());
        }
        if theirs.is_empty() {
            self.path = Some(format!("to {}", list(&self.listeners)));
            return Ok(());
        }
        let ends = |&far: &SocketAddr| -> Option<(IpAddr, SocketAddr)> {
            Some((ours.seen_from(&far.ip().into())?, far))
        };
        let Some((near, far)) = theirs.iter().find_map(ends) else {
            bail!(Unavailable, "{ours} and {} have no address family in common", list(&theirs));
        };
        self.path = Some(format!("from {near} to {far}"));
        for way in WAYS {
            let socket = Private::open(|| TcpStream::connect(far));
            let socket = socket.map_err(|cause| self.unreachable(broken(cause)))?;
            self.dialled.push((Call::new(socket, registry, token)?, Some(way)));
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

    /// A new socket has room for a whole greeting, once it has connected. Says whether it has.
    fn greet(&self, call: &mut Call, way: Way) -> Result<bool> {
        let greeting = [&[way as u8], &self.proofs.ours[..]].concat();
        Ok(none_if_blocked(call.socket.write(&greeting))?.is_some())
    }

    /// Whether a caller that shows `proof` is our peer.
    pub fn is_from_peer(&self, proof: &[u8]) -> bool {
        self.expects_call() && self.proofs.check(proof).is_ok()
    }

    /// Takes the peer's call as a stream, unless it has made that one already.
    pub fn admit(&mut self, mut call: Call, way: Way) -> bool {
        let is_taken = self.streams[way as usize].is_none() && self.greet(&mut call, way).is_ok();
        if is_taken {
            self.streams[way as usize] = Some(call.socket);
        }
        is_taken
    }

    /// Does all that can be done now, and gives the streams once both are made.
    pub fn advance(&mut self) -> Result<Option<[Private<TcpStream>; 2]>> {
        for (call, unannounced) in std::mem::take(&mut self.dialled) {
            self.attend(call, unannounced).map_err(|error| self.unreachable(error))?;
        }
        match &mut self.streams {
            [quick @ Some(_), bulk @ Some(_)] if self.path.is_some() => {
                Ok(quick.take().zip(bulk.take()).map(Into::into))
            }
            _ => Ok(None),
        }
    }

    /// Moves a call of ours on, and keeps it as a call or as a stream unless it fails.
    fn attend(&mut self, mut call: Call, mut unannounced: Option<Way>) -> Result<()> {
        if let Some(way) = unannounced
            && self.greet(&mut call, way)?
        {
            unannounced = None;
        }
        let Some((way, proof)) = call.greeting()? else {
            self.dialled.push((call, unannounced));
            return Ok(());
        };
        self.proofs.check(&proof)?;
        ensure!(self.streams[way as usize].is_none(), Internal, "it made one stream twice");
        self.streams[way as usize] = Some(call.socket);
        Ok(())
    }

    /// Fails once the ends have been trying to meet for longer than `patience`.
    pub fn handle_tick(&mut self, tick: Duration, patience: Duration) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        self.waited += tick;
        ensure!(
            self.waited <= patience,
            Unavailable,
            "no connection {path} was made in {patience:?}; {}",
            self.ports.advice("TCP")
        );
        Ok(())
    }
}
