//! The port at which higher ranks call. All share it, and it is open only while one is expected.

use std::collections::VecDeque;
use std::io::Read;
use std::net::SocketAddr;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use tensorlane_base::settings::{Addresses, Ports};
use tensorlane_base::{Context, Result, bail};
use tensorlane_os::{Private, accept_waiting};

use super::frame::{WAYS, Way};
use super::stream::none_if_blocked;

pub const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);
/// The events of the listener and of its callers come under this.
pub const CALLS: Token = Token(usize::MAX - 2);
/// Callers that have shown nothing yet are dropped, oldest first, past this many, or past four for
/// each peer that is expected.
const MAX_CALLERS: usize = 32;
/// A way and a proof.
const GREETING: usize = 33;

/// A new socket, and what has come of the other end's greeting.
pub struct Call {
    pub socket: Private<TcpStream>,
    heard: Vec<u8>,
}

impl Call {
    pub fn new(mut socket: Private<TcpStream>, registry: &Registry, token: Token) -> Result<Self> {
        socket.set_nodelay(true)?;
        registry.register(&mut *socket, token, BOTH)?;
        Ok(Self { socket, heard: Vec::new() })
    }

    /// Which stream the other end says that this is, and its proof, once both have come.
    pub fn greeting(&mut self) -> Result<Option<(Way, [u8; 32])>> {
        let missing = (GREETING - self.heard.len()) as u64;
        let heard = Read::take(&*self.socket, missing).read_to_end(&mut self.heard);
        if none_if_blocked(heard)?.is_none() {
            return Ok(None);
        }
        match (self.heard.first(), self.heard.last_chunk()) {
            (Some(&way @ (0 | 1)), Some(&proof)) if self.heard.len() == GREETING => {
                Ok(Some((WAYS[usize::from(way)], proof)))
            }
            _ => bail!(Unavailable, "it turned us away, or is not one of the job's ranks"),
        }
    }
}

pub struct Listener {
    /// One for each address family.
    sockets: Vec<Private<TcpListener>>,
    pub addresses: Vec<SocketAddr>,
    callers: VecDeque<Call>,
}

impl Listener {
    pub fn open(addresses: Addresses, ports: Ports, registry: &Registry) -> Result<Self> {
        let mut it = Self { sockets: Vec::new(), addresses: Vec::new(), callers: VecDeque::new() };
        for ip in addresses.iter() {
            let socket = ports.bind(|port| Private::open(|| TcpListener::bind((ip, port).into())));
            let mut socket = socket.context(|| format!("cannot listen on {ip}"))?;
            registry.register(&mut *socket, CALLS, Interest::READABLE)?;
            it.addresses.push(socket.local_addr()?);
            it.sockets.push(socket);
        }
        Ok(it)
    }

    /// Takes calls while `expected` peers are to call, and passes on each whose greeting has come.
    /// Those that `admit` or this turns away are counted in `refused`.
    pub fn attend(
        &mut self,
        registry: &Registry,
        expected: usize,
        refused: &mut u64,
        mut admit: impl FnMut(Call, Way, &[u8]) -> bool,
    ) -> Result<()> {
        let mut hear = |mut call: Call, waiting: &mut VecDeque<Call>| match call.greeting() {
            Ok(None) => {
                waiting.push_back(call);
                let is_crowded = waiting.len() > MAX_CALLERS.max(4 * expected);
                *refused += u64::from(is_crowded && waiting.pop_front().is_some());
            }
            Ok(Some((way, proof))) => *refused += u64::from(!admit(call, way, &proof)),
            Err(_) => *refused += 1,
        };
        for call in std::mem::take(&mut self.callers) {
            hear(call, &mut self.callers);
        }
        for listener in &self.sockets {
            let accept = || accept_waiting(&**listener, || Ok(listener.accept()?.0));
            while let Some(socket) = accept().context(|| "cannot accept a connection")? {
                hear(Call::new(socket, registry, CALLS)?, &mut self.callers);
            }
        }
        Ok(())
    }
}
