//! The listening socket to which higher ranks connect. It is open only while one is expected.

use std::collections::VecDeque;
use std::io::Read;
use std::net::SocketAddr;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use tensorlane_base::settings::{Addresses, Ports};
use tensorlane_base::{Context, Result, bail};
use tensorlane_os::{Private, accept_waiting};

use super::frame::{STREAMS, StreamKind};
use super::stream::none_if_blocked;

pub const READ_WRITE: Interest = Interest::READABLE.add(Interest::WRITABLE);
/// The token of the listener, and of each accepted socket whose hello has not come.
pub const LISTENER: Token = Token(usize::MAX - 2);
/// Accepted sockets that have sent no hello are closed, oldest first, once there are more than
/// this, and more than four for each peer that is expected.
const MAX_UNIDENTIFIED: usize = 32;
/// The length of a hello: the stream's kind in one byte, and a proof.
const HELLO_LEN: usize = 33;

/// A new socket, and as much of the other end's hello as has arrived.
pub struct PendingSocket {
    pub socket: Private<TcpStream>,
    received: Vec<u8>,
}

impl PendingSocket {
    pub fn new(mut socket: Private<TcpStream>, registry: &Registry, token: Token) -> Result<Self> {
        socket.set_nodelay(true)?;
        registry.register(&mut *socket, token, READ_WRITE)?;
        Ok(Self { socket, received: Vec::new() })
    }

    /// Which stream the other end says that this is, and its proof, once both have come.
    pub fn hello(&mut self) -> Result<Option<(StreamKind, [u8; 32])>> {
        let missing = (HELLO_LEN - self.received.len()) as u64;
        let received = Read::take(&*self.socket, missing).read_to_end(&mut self.received);
        if none_if_blocked(received)?.is_none() {
            return Ok(None);
        }
        match (self.received.first(), self.received.last_chunk()) {
            (Some(&kind @ (0 | 1)), Some(&proof)) if self.received.len() == HELLO_LEN => {
                Ok(Some((STREAMS[usize::from(kind)], proof)))
            }
            _ => bail!(Unavailable, "it turned us away, or is not one of the job's ranks"),
        }
    }
}

pub struct Listener {
    /// One for each address family.
    sockets: Vec<Private<TcpListener>>,
    addresses: Vec<SocketAddr>,
    unidentified: VecDeque<PendingSocket>,
}

impl Listener {
    pub fn open(addresses: Addresses, ports: Ports, registry: &Registry) -> Result<Self> {
        let mut it =
            Self { sockets: Vec::new(), addresses: Vec::new(), unidentified: VecDeque::new() };
        for ip in addresses.iter() {
            let socket = ports.bind(|port| Private::open(|| TcpListener::bind((ip, port).into())));
            let mut socket = socket.context(|| format!("cannot listen on {ip}"))?;
            registry.register(&mut *socket, LISTENER, Interest::READABLE)?;
            it.addresses.push(socket.local_addr()?);
            it.sockets.push(socket);
        }
        Ok(it)
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.addresses.clone()
    }

    /// Accepts sockets while `expected` peers have yet to connect, and passes each to `admit` once
    /// its hello has arrived. Every socket that is closed instead is counted in `refused`.
    pub fn accept_all(
        &mut self,
        registry: &Registry,
        expected: usize,
        refused: &mut u64,
        mut admit: impl FnMut(PendingSocket, StreamKind, &[u8]) -> bool,
    ) -> Result<()> {
        let mut receive_hello =
            |mut pending: PendingSocket, waiting: &mut VecDeque<_>| match pending.hello() {
                Ok(None) => {
                    waiting.push_back(pending);
                    let is_crowded = waiting.len() > MAX_UNIDENTIFIED.max(4 * expected);
                    *refused += u64::from(is_crowded && waiting.pop_front().is_some());
                }
                Ok(Some((kind, proof))) => *refused += u64::from(!admit(pending, kind, &proof)),
                Err(_) => *refused += 1,
            };
        for pending in std::mem::take(&mut self.unidentified) {
            receive_hello(pending, &mut self.unidentified);
        }
        for listener in &self.sockets {
            let accept = || accept_waiting(&**listener, || Ok(listener.accept()?.0));
            while let Some(socket) = accept().context(|| "cannot accept a connection")? {
                receive_hello(
                    PendingSocket::new(socket, registry, LISTENER)?,
                    &mut self.unidentified,
                );
            }
        }
        Ok(())
    }
}
