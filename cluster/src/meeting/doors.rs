//! Where rank 0 listens for the holders of tickets.

use std::io;
use std::net::IpAddr;

use mio::net::TcpStream;
use mio::{Registry, Token};
use tensorlane_base::settings::{Addresses, Ports};
use tensorlane_base::{Context, Result, ensure};
use tensorlane_os::Private;

use super::invitation::Host;
use super::listeners::Listeners;
use super::routes::{self, first_of_each_family};
use super::ticket::network_id;
use crate::frame::{Door, Place};

/// The most that rank 0 listens at, which keeps a loop of invitations from using up its descriptors.
const MAX_LISTENERS: usize = 16;

/// A rank's listeners. The first is the one that the job's ranks know.
pub struct Doors {
    listeners: Vec<Listeners>,
    ports: Ports,
}

fn covers(listeners: &Listeners, ip: IpAddr) -> bool {
    let is_cover = |it: IpAddr| it == ip || (it.is_unspecified() && it.is_ipv4() == ip.is_ipv4());
    listeners.addresses.iter().any(is_cover)
}

impl Doors {
    pub fn new(listeners: Listeners, ports: Ports) -> Self {
        Self { listeners: vec![listeners], ports }
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        self.listeners.iter_mut().try_for_each(|it| it.register(registry, token))
    }

    /// Accepts the next pending connection, if there is one.
    pub fn accept(&self) -> io::Result<Option<Private<TcpStream>>> {
        self.listeners.iter().find_map(|it| it.accept().transpose()).transpose()
    }

    /// Describes a new ticket's way in. `home` is where the job's ranks reach rank 0. If nothing
    /// listens at `place` yet, a new listener is passed to `register`.
    pub fn open(
        &mut self,
        place: &Place,
        home: Addresses,
        size: usize,
        register: impl FnOnce(&mut Listeners) -> io::Result<()>,
    ) -> Result<Door> {
        let host = Host::examine()?;
        let (addresses, port) = match place {
            Place::Job => (home.iter().collect(), 0),
            Place::Interface(name) => {
                (host.on_interface(name).context(|| format!("interface '{name:.80}'"))?, 0)
            }
            Place::Address(ips, port) if ips.iter().any(IpAddr::is_unspecified) => {
                (host.addresses(None, false)?, *port)
            }
            Place::Address(ips, port) => (routes::own(ips)?, *port),
        };
        let known = || {
            Vec::from_iter(host.addresses(None, false).iter().flatten().map(IpAddr::to_string))
                .join(", ")
        };
        ensure!(
            !addresses.is_empty(),
            InvalidArgument,
            "a ticket leads to rank 0, whose host does not have that address; {} has {}",
            host.name(),
            known()
        );
        ensure!(
            home.main.is_loopback() || !addresses.iter().any(IpAddr::is_loopback),
            InvalidArgument,
            "the job's ranks are at {home} and the like, so they could not reach a process on loopback"
        );
        let is_fit = |it: &&Listeners| {
            (port == 0 || it.port == port) && addresses.iter().all(|&ip| covers(it, ip))
        };
        let port = match self.listeners.iter().find(is_fit) {
            Some(listeners) => listeners.port,
            None => self.listen(&addresses, port, register)?,
        };
        let ticket = getrandom::u64().map_err(io::Error::from)?;
        Ok(Door { ticket, size, host: host.name(), network: network_id(), addresses, port })
    }

    fn listen(
        &mut self,
        addresses: &[IpAddr],
        port: u16,
        register: impl FnOnce(&mut Listeners) -> io::Result<()>,
    ) -> Result<u16> {
        ensure!(
            self.listeners.len() < MAX_LISTENERS,
            ResourceExhausted,
            "rank 0 listens at {MAX_LISTENERS} addresses already, which is the limit"
        );
        let chosen =
            first_of_each_family(addresses).filter(|it| it.iter().count() == addresses.len());
        let chosen = chosen.unwrap_or(Listeners::ANYWHERE);
        let bind = |port| Listeners::bind(chosen, port);
        let bound = if port == 0 { self.ports.bind(bind) } else { bind(port) };
        let mut listeners = bound.context(|| format!("rank 0 cannot listen on {chosen}"))?;
        register(&mut listeners)?;
        let port = listeners.port;
        self.listeners.push(listeners);
        Ok(port)
    }
}
