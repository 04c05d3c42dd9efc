//! An adapter's sockets, and the way of a packet to and from them.
//!
//! A port has a socket at its process's [`Slot`], from which it sends, and to which the processes
//! of this host send directly. Other hosts send to RoCE's standard port. Whichever process has
//! bound that passes on what is not its own, and the others try to bind it in case that one ends.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{Timespec, epoll};
use slab::Slab;
use smallvec::SmallVec;
use tensorlane_base::{Context, Result, bail};
use tensorlane_os::Private;

use super::layout::Layout;
use super::relay::{self, Recipient};
use super::services::{self, Service};
use crate::icrc::Flow;
use crate::interface::Interface;
use crate::packet::PORT;
use crate::slot::Slot;
use crate::socket::{Arrival, Socket};

/// One port of a device.
pub struct Port {
    /// Its address, which is its GID, and that address's interface.
    pub interface: Interface,
    /// The most payload in its packets.
    pub mtu: usize,
    /// Whether it carries traffic.
    pub is_up: bool,
    own: Socket,
    standard: Option<Socket>,
}

/// The way that a datagram came, and the way back.
pub struct Arrived {
    pub port: usize,
    pub flow: Flow,
    pub back: Flow,
    /// Whether its sender is on this host.
    pub is_local: bool,
}

/// Something to receive from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Own(usize),
    Standard(usize),
    Service(usize),
}

impl Source {
    fn token(self) -> epoll::EventData {
        let (kind, index) = match self {
            Self::Own(index) => (0, index),
            Self::Standard(index) => (1, index),
            Self::Service(index) => (2, index),
        };
        epoll::EventData::new_u64((index as u64) << 2 | kind)
    }

    fn of(token: u64) -> Self {
        [Self::Own, Self::Standard, Self::Service][token as usize % 4 % 3](token as usize >> 2)
    }
}

pub struct Network {
    pub slot: Slot,
    pub ports: Vec<Port>,
    /// What each change of a GID will put in place, until it does.
    spares: Vec<Option<Port>>,
    services: Slab<Service>,
    /// This host's addresses.
    host: Vec<IpAddr>,
    epoll: Private<OwnedFd>,
    pub can_segment: bool,
}

impl Network {
    /// `all` are the host's interfaces, and `mtu` the largest path MTU that a port may have.
    pub fn open(layout: Layout, all: &[Interface], mtu: usize) -> Result<Self> {
        let count = layout.ports.len();
        let interfaces = [layout.ports, layout.changed].concat();
        let (slot, sockets) = take_slot(&interfaces)?;
        let mut can_segment = true;
        let mut ports = Vec::new();
        for (interface, own) in interfaces.into_iter().zip(sockets) {
            can_segment &= own.enable_gro();
            let mtu = Interface::path_mtu(all, interface.address)?.min(mtu);
            ports.push(Port { interface, mtu, is_up: true, own, standard: None });
        }
        let spares = ports.drain(count..).map(Some).collect();
        let epoll = Private::open(|| Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?))?;
        let host = all.iter().map(|interface| interface.address).collect();
        let network = Self { slot, ports, spares, services: Slab::new(), host, epoll, can_segment };
        for (index, port) in network.ports.iter().enumerate() {
            network.watch(&port.own, Source::Own(index))?;
        }
        Ok(network)
    }

    fn watch(&self, socket: impl AsFd, source: Source) -> io::Result<()> {
        Ok(epoll::add(&*self.epoll, socket, source.token(), epoll::EventFlags::IN)?)
    }

    /// Closing a socket would not end the watch while a child that has yet to exec holds a copy.
    fn unwatch(&self, socket: impl AsFd) {
        // It fails only for a socket that was not being watched.
        let _ = epoll::delete(&*self.epoll, socket);
    }

    /// It is readable while any source is.
    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn receive_buffer(&self) -> io::Result<usize> {
        self.ports[0].own.receive_buffer()
    }

    #[inline]
    pub fn is_local(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.host.contains(&ip)
    }

    /// From a port to `peer`, as the packets' headers would have it on a wire.
    pub fn flow(&self, port: usize, peer: IpAddr) -> Flow {
        Flow { from: self.ports[port].own.address(), to: SocketAddr::new(peer, PORT) }
    }

    pub fn port_with(&self, ip: IpAddr) -> Option<usize> {
        self.ports.iter().position(|port| port.interface.address == ip)
    }

    /// How many datagrams have found a socket full.
    pub fn overflows(&self) -> u64 {
        let sockets = self.ports.iter().flat_map(|port| port.standard.iter().chain([&port.own]));
        sockets.map(Socket::overflows).sum()
    }

    pub fn has_carrier(&self, port: usize) -> bool {
        let port = &self.ports[port];
        port.interface.is_running_now(&port.own)
    }

    /// Binds the standard UDP port of each port's address, where that is free.
    pub fn take_standard_ports(&mut self) {
        for index in 0..self.ports.len() {
            if self.ports[index].standard.is_none()
                && let Ok(socket) =
                    Socket::bind(SocketAddr::new(self.ports[index].interface.address, PORT), 0)
                && self.watch(&socket, Source::Standard(index)).is_ok()
            {
                socket.enable_gro();
                self.ports[index].standard = Some(socket);
            }
        }
    }

    /// Gives a port the address of the profile's change numbered `change`. Says false if it has
    /// had it.
    pub fn change_address(&mut self, port: usize, change: usize) -> io::Result<bool> {
        let Some(spare) = self.spares[change].take() else { return Ok(false) };
        self.watch(&spare.own, Source::Own(port))?;
        let is_up = self.ports[port].is_up;
        let old = std::mem::replace(&mut self.ports[port], Port { is_up, ..spare });
        old.standard.iter().chain([&old.own]).for_each(|socket| self.unwatch(socket));
        Ok(true)
    }

    pub fn bind_service(&mut self, address: SocketAddr, is_dual: bool) -> io::Result<usize> {
        let service = services::bind(address, is_dual, &self.host)?;
        self.watch(&*service, Source::Service(self.services.vacant_key()))?;
        Ok(self.services.insert(service))
    }

    pub fn unbind_service(&mut self, service: usize) {
        if let Some(service) = self.services.try_remove(service) {
            self.unwatch(&*service);
        }
    }

    /// Whether no process of this host has `slot` at the address `ip`.
    pub fn is_vacant(&self, ip: IpAddr, slot: Slot) -> bool {
        self.is_local(ip) && Private::open(|| UdpSocket::bind((ip, slot.port()))).is_ok()
    }

    /// The sources that have something now.
    pub fn ready(&self) -> SmallVec<[Source; 8]> {
        let mut events = [const { std::mem::MaybeUninit::uninit() }; 8];
        let found = epoll::wait(&*self.epoll, &mut events, Some(&Timespec::default()));
        found
            .iter()
            .flat_map(|(events, _)| events.iter())
            .map(|it| Source::of(it.data.u64()))
            .collect()
    }

    /// Sends datagrams of `segment` bytes, all for one queue pair.
    #[inline]
    pub fn send(&self, flow: Flow, bytes: &[u8], segment: usize) -> io::Result<()> {
        let port = self.ports.iter().find(|port| port.own.address() == flow.from);
        let port = port.ok_or_else(|| io::Error::other("the port's GID has changed"))?;
        if !port.is_up {
            return Err(io::Error::other("the port is down"));
        }
        let first = &bytes[..segment.min(bytes.len())];
        let slot = match self.is_local(flow.to.ip()).then(|| relay::recipient(first)) {
            None | Some(Recipient::Unknown) => return port.own.send(flow.to, bytes, segment),
            Some(Recipient::Slot(slot)) => SocketAddr::new(flow.to.ip(), slot.port()),
            Some(Recipient::Service(address)) => {
                let wrapped = relay::wrap(flow, first);
                if services::send(address, &wrapped)? {
                    return Ok(());
                }
                // Nobody listens, which this process can say as well as any.
                return port.own.send(port.own.address(), &wrapped, wrapped.len());
            }
        };
        port.own.send(slot, bytes, segment)
    }

    /// Receives once from `source` into `inbox`. Each datagram for this process goes to `deliver`.
    /// Says whether there were any.
    #[inline]
    pub fn receive(
        &mut self,
        source: Source,
        inbox: &mut [u8],
        mut deliver: impl FnMut(Arrived, &[u8]),
    ) -> bool {
        let (index, arrival) = match source {
            Source::Own(index) => (index, self.ports[index].own.receive(inbox)),
            Source::Standard(index) => {
                (index, self.ports[index].standard.as_mut().and_then(|it| it.receive(inbox)))
            }
            Source::Service(index) => {
                let len = self.services.get(index).and_then(|service| service.recv(inbox).ok());
                if let Some((flow, datagram)) = len.and_then(|len| relay::unwrap(&inbox[..len])) {
                    self.deliver_relayed(flow, datagram, &mut deliver);
                }
                return len.is_some();
            }
        };
        let Some(Arrival { from, len, segment }) = arrival else { return false };
        let port = &self.ports[index];
        let flow = Flow { from, to: SocketAddr::new(port.interface.address, PORT) };
        let empty = (len == 0).then_some(&[][..]);
        for datagram in inbox[..len].chunks(segment).chain(empty) {
            if let Some((flow, datagram)) =
                relay::unwrap(datagram).filter(|_| self.is_local(from.ip()))
            {
                self.deliver_relayed(flow, datagram, &mut deliver);
            } else if (source == Source::Own(index) || !self.pass_on(port, flow, datagram))
                && port.is_up
            {
                deliver(self.arrived(index, flow), datagram);
            }
        }
        true
    }

    /// A process of this host may ask for a connection at any of its addresses. If no port of ours
    /// has that, another answers, and the asker takes its GID from the answer.
    fn deliver_relayed(
        &self,
        flow: Flow,
        datagram: &[u8],
        deliver: &mut impl FnMut(Arrived, &[u8]),
    ) {
        let to = flow.to.ip();
        let stands_in = |port: &Port| {
            port.is_up
                && port.interface.address.is_ipv4() == to.is_ipv4()
                && self.is_local(flow.from.ip())
                && matches!(relay::recipient(datagram), Recipient::Service(_))
        };
        let index = self.port_with(to).or_else(|| self.ports.iter().position(stands_in));
        if let Some(index) = index.filter(|&index| self.ports[index].is_up) {
            deliver(self.arrived(index, flow), datagram);
        }
    }

    #[inline]
    fn arrived(&self, port: usize, flow: Flow) -> Arrived {
        let peer = flow.from.ip();
        Arrived { port, flow, back: self.flow(port, peer), is_local: self.is_local(peer) }
    }

    /// Passes a datagram to the process that it is for. Says false if that is no other.
    #[inline]
    fn pass_on(&self, port: &Port, flow: Flow, datagram: &[u8]) -> bool {
        match relay::recipient(datagram) {
            Recipient::Slot(slot) if slot != self.slot => {
                let wrapped = relay::wrap(flow, datagram);
                // A failure is a lost packet.
                let _ = port.own.send(
                    SocketAddr::new(flow.to.ip(), slot.port()),
                    &wrapped,
                    wrapped.len(),
                );
                true
            }
            Recipient::Service(address) => {
                services::send(address, &relay::wrap(flow, datagram)).unwrap_or(true)
            }
            _ => false,
        }
    }
}

/// Finds a slot that is free at every one of these addresses, and binds it there.
fn take_slot(interfaces: &[Interface]) -> Result<(Slot, Vec<Socket>)> {
    for slot in Slot::all() {
        let bind = |it: &Interface| Socket::bind(SocketAddr::new(it.address, slot.port()), 0);
        match interfaces.iter().map(bind).collect::<io::Result<_>>() {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            outcome => return Ok((slot, outcome.context(|| "cannot open a UDP socket")?)),
        }
    }
    bail!(ResourceExhausted, "{} processes of this host have the device open", Slot::all().count())
}
