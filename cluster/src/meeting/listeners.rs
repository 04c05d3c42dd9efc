//! Listening on one port, in one address family or both.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tensorlane_base::settings::{Addresses, Ports};
use tensorlane_base::{Context, Result};
use tensorlane_os::{Private, accept_waiting};

pub struct Listeners {
    sockets: Vec<Private<TcpListener>>,
    pub addresses: Addresses,
    pub port: u16,
}

/// Opens a listening socket. If `is_dual`, an IPv6 socket also accepts IPv4 connections.
fn socket(address: SocketAddr, is_dual: bool) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, !is_dual)?;
    }
    net::bind(&socket, &address)?;
    // The kernel lowers this to `net.core.somaxconn`.
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

fn listen(address: SocketAddr) -> io::Result<Private<TcpListener>> {
    let listener = Private::open(|| socket(address, false).map(TcpListener::from))?;
    rustix::io::ioctl_fionbio(&*listener, true)?;
    Ok(listener)
}

/// Opens one blocking listener at `addresses`, on one of `ports`. To serve two addresses with one
/// socket, it listens on every interface.
pub fn listen_for_program(addresses: Addresses, ports: Ports) -> Result<std::net::TcpListener> {
    let is_dual = addresses.ipv6.is_some();
    let ip = if is_dual { Ipv6Addr::UNSPECIFIED.into() } else { addresses.main };
    let listener = ports.bind(|port| socket(SocketAddr::new(ip, port), is_dual));
    listener.map(Into::into).context(|| format!("cannot listen on {ip}"))
}

impl Listeners {
    /// Every interface.
    pub const ANYWHERE: Addresses =
        Addresses { main: IpAddr::V4(Ipv4Addr::UNSPECIFIED), ipv6: Some(Ipv6Addr::UNSPECIFIED) };

    /// Listens on `port`, or on any port if that is 0. The IPv6 address is dropped if the host
    /// cannot use it.
    pub fn bind(mut addresses: Addresses, port: u16) -> io::Result<Self> {
        // Holding a port that is taken in the other family keeps the system from picking it again.
        let mut passed_over = Vec::new();
        loop {
            let first = listen(SocketAddr::new(addresses.main, port))?;
            let chosen = first.local_addr()?.port();
            let second = match addresses.ipv6.map(|ip| listen((ip, chosen).into())) {
                Some(Err(cause)) if cause.kind() == io::ErrorKind::AddrInUse => {
                    if port != 0 {
                        return Err(cause);
                    }
                    passed_over.push(first);
                    continue;
                }
                Some(Err(cause)) if cause.kind() == io::ErrorKind::QuotaExceeded => {
                    return Err(cause);
                }
                second => second.and_then(Result::ok),
            };
            addresses.ipv6 = addresses.ipv6.filter(|_| second.is_some());
            let sockets = std::iter::once(first).chain(second).collect();
            return Ok(Self { sockets, addresses, port: chosen });
        }
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(self.addresses.main, self.port)
    }

    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        let mut sockets = self.sockets.iter_mut();
        sockets.try_for_each(|it| registry.register(&mut **it, token, Interest::READABLE))
    }

    /// Accepts the next pending connection, if there is one.
    pub fn accept(&self) -> io::Result<Option<Private<TcpStream>>> {
        for socket in &self.sockets {
            if let caller @ Some(_) = accept_waiting(&**socket, || Ok(socket.accept()?.0))? {
                return Ok(caller);
            }
        }
        Ok(None)
    }
}
