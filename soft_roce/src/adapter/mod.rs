//! The devices of `tensorlane soft-roce`, as one process has them: the machine and connection
//! management, joined to ports, a clock and a schedule of faults. It has no thread.

mod layout;
mod network;
mod profile;
mod relay;
mod services;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use tensorlane_base::Result;
use tensorlane_base::settings::Faults;

pub use self::layout::Layout;
pub use self::network::Port;
use self::network::{Arrived, Network, Source};
pub use self::profile::{Failures, GidChange, Limits, MAX_PORTS, Outage, Profile};
use crate::capture::Capture;
use crate::cm::Manager;
use crate::engine::{Machine, QpInit};
use crate::faults::Injector;
use crate::icrc::Flow;
use crate::interface::Interface;
use crate::packet::PORT;
use crate::slot::{Slot, random_in};
use crate::transmitter::Transmitter;

/// What its devices give as their vendor: a locally administered OUI.
pub const VENDOR_ID: u32 = 0x02_746c;

/// How often it looks at the interfaces, the standard UDP port and the peers on this host.
const HOUSEKEEPING: Duration = Duration::from_millis(50);
/// A poll reads the socket that last had packets. One in this many looks at the others too.
const POLLS_PER_SWEEP: u32 = 8;
/// The answer to a request that seems overdue may be waiting in a socket. So timeouts are checked
/// only when all are empty, or after this many polls.
const POLLS_PER_TIMEOUT: u32 = 1024;

/// A change of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortEvent {
    /// It has gone down.
    Down,
    /// It has come back.
    Up,
    /// It has another address.
    GidChanged,
}

/// All the devices of one process.
pub struct Adapter {
    /// Their queues and memory. [`transmit`](Self::transmit) after any change to it.
    pub machine: Machine,
    /// Their connections, likewise.
    pub manager: Manager,
    /// What has happened to each port, for the caller to take.
    pub port_events: VecDeque<(usize, PortEvent)>,
    network: Network,
    transmitter: Transmitter,
    inbox: Box<[u8]>,
    outages: Vec<Outage>,
    gid_changes: Vec<GidChange>,
    /// When it was opened, and the profile's time then. The machine's clock is the profile's.
    opened: (Instant, Duration),
    housekeeping_at: Duration,
    latest: Source,
    polls: u32,
    next_qpn: u32,
}

impl Adapter {
    /// Binds its sockets.
    pub fn open(profile: &Profile) -> Result<Self> {
        let all = Interface::list()?;
        let network = Network::open(profile.lay_out(&all)?, &all, profile.mtu)?;
        let faults = profile.faults.map(|faults| Faults { seed: profile.seed, ..faults });
        let injector = faults.map(|faults| Injector::new(faults, 0));
        let capture =
            profile.pcap.as_ref().map(|path| Capture::create_for_process(path)).transpose()?;
        let connections = network.slot.connections();
        let mut adapter = Self {
            machine: Machine::new(network.receive_buffer()?),
            manager: Manager::new(connections.clone(), random_in(connections)),
            port_events: VecDeque::new(),
            transmitter: Transmitter::new(network.can_segment, injector, capture),
            inbox: vec![0; 1 << 16].into(),
            outages: profile.outages.clone(),
            gid_changes: profile.gid_changes.clone(),
            opened: (Instant::now(), profile.start.elapsed().unwrap_or_default()),
            housekeeping_at: Duration::ZERO,
            latest: Source::Own(0),
            polls: 0,
            next_qpn: random_in(network.slot.qpns()),
            network,
        };
        adapter.read_clock();
        adapter.keep_house();
        adapter.port_events.clear();
        Ok(adapter)
    }

    /// The ports of all its devices.
    pub fn ports(&self) -> &[Port] {
        &self.network.ports
    }

    /// The port that has the address `ip`.
    pub fn port_with(&self, ip: IpAddr) -> Option<usize> {
        self.network.port_with(ip)
    }

    /// Whether `ip` is one of this host's addresses.
    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.network.is_local(ip)
    }

    /// The flow from a port to `peer`, if the host has a route for it. Nothing is sent.
    pub fn route(&self, port: usize, peer: IpAddr) -> io::Result<Flow> {
        let flow = self.network.flow(port, peer.to_canonical());
        let ours = flow.from.ip();
        let peer = flow.to.ip();
        let is_unicast = !peer.is_unspecified() && !peer.is_multicast();
        let is_routed = is_unicast
            && ours.is_ipv4() == peer.is_ipv4()
            && (self.is_local(peer) || UdpSocket::bind((ours, 0))?.connect(flow.to).is_ok());
        if is_routed { Ok(flow) } else { Err(io::Error::from_raw_os_error(libc::ENETUNREACH)) }
    }

    /// The port from which connection management reaches `peer`.
    pub fn port_towards(&self, peer: IpAddr) -> Option<usize> {
        let ports = self.ports();
        let with = |ip| self.port_with(ip).filter(|&index| ports[index].is_up);
        let source = || {
            let any = if peer.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
            let socket = UdpSocket::bind((any, 0)).ok()?;
            socket.connect((peer, PORT)).ok()?;
            Some(socket.local_addr().ok()?.ip())
        };
        let reaches = |&index: &usize| {
            ports[index].is_up && (self.is_local(peer) || self.route(index, peer).is_ok())
        };
        with(peer).or_else(|| with(source()?)).or_else(|| (0..ports.len()).find(reaches))
    }

    /// Makes a queue pair, and gives its number. `None` if all this process's numbers are taken.
    pub fn create_qp(&mut self, init: QpInit) -> Option<u32> {
        // In turn, so that a new queue pair does not get an old one's packets.
        let all = self.network.slot.qpns();
        let qpn =
            (self.next_qpn..all.end).chain(all).find(|&qpn| self.machine.create(qpn, init))?;
        self.next_qpn = qpn + 1;
        Some(qpn)
    }

    /// Binds an address and a port of connection management, for the whole host. Requests for it
    /// then come to this process, until [`unbind`](Self::unbind) is given the result.
    /// IPv6's wildcard covers IPv4 too if it `is_dual`.
    pub fn bind(&mut self, address: SocketAddr, is_dual: bool) -> io::Result<usize> {
        self.network.bind_service(address, is_dual)
    }

    /// Frees what [`bind`](Self::bind) gave.
    pub fn unbind(&mut self, service: usize) {
        self.network.unbind_service(service);
    }

    /// It is readable while packets wait.
    pub fn as_fd(&self) -> BorrowedFd<'_> {
        self.network.as_fd()
    }

    /// What to add to the reason for a failure, if packets have not been leaving.
    pub fn last_send_error(&self) -> String {
        self.transmitter.last_error()
    }

    /// Whether any packet has been lost because a socket was full.
    pub fn has_overflowed(&self) -> bool {
        self.network.overflows() > 0
    }

    /// Whether injected faults or a full socket keep packets from leaving for now.
    pub fn holds_packets(&self) -> bool {
        self.transmitter.deadline(self.machine.shared.now).is_some()
    }

    /// Brings the machine's clock up to date, and gives it.
    #[inline]
    pub fn read_clock(&mut self) -> Duration {
        let now = self.opened.1 + self.opened.0.elapsed();
        self.machine.shared.now = now;
        self.manager.now = now;
        now
    }

    /// When a poll is next needed, if no packet comes.
    #[inline]
    pub fn deadline(&self) -> Duration {
        let now = self.machine.shared.now;
        let timers =
            [self.machine.deadline(), self.manager.deadline(), self.transmitter.deadline(now)];
        timers.into_iter().flatten().fold(self.housekeeping_at, Duration::min)
    }

    /// Handles some of the packets that have come, and what is overdue. Says whether any had come.
    /// Unless `is_thorough`, it may leave a socket that has been quiet for a later call.
    #[inline]
    pub fn receive(&mut self, is_thorough: bool) -> bool {
        let now = self.read_clock();
        self.polls = self.polls.wrapping_add(1);
        let mut has_received = self.receive_from(self.latest);
        let is_swept = is_thorough && !has_received || self.polls.is_multiple_of(POLLS_PER_SWEEP);
        if is_swept {
            for source in self.network.ready() {
                has_received |= self.receive_from(source);
                self.latest = source;
            }
        }
        if is_swept && !has_received || self.polls.is_multiple_of(POLLS_PER_TIMEOUT) {
            self.machine.handle_timeout();
            self.manager.handle_timeout();
        }
        if self.housekeeping_at <= now
            && (!has_received || self.polls.is_multiple_of(POLLS_PER_SWEEP))
        {
            self.keep_house();
        }
        has_received
    }

    #[inline]
    fn receive_from(&mut self, source: Source) -> bool {
        self.network.receive(source, &mut self.inbox, |arrived, datagram| {
            let Arrived { port, flow, back, is_local } = arrived;
            self.transmitter.record(&mut self.machine, flow, datagram, datagram.len().max(1));
            if let Some(message) = self.machine.handle_datagram(port, flow, datagram) {
                let is_taken = self.manager.handle(back, is_local, message);
                self.machine.shared.counters.refused += u64::from(!is_taken);
            }
        })
    }

    /// Sends some of what is waiting. Says whether more could be sent at once.
    #[inline]
    pub fn transmit(&mut self) -> bool {
        while let Some(datagram) = self.manager.outbox.pop_front() {
            self.machine.send_management(datagram);
        }
        let send = |flow, bytes: &[u8], segment| self.network.send(flow, bytes, segment);
        self.transmitter.transmit(&mut self.machine, send)
    }

    #[cold]
    fn keep_house(&mut self) {
        let now = self.machine.shared.now;
        for (index, change) in self.gid_changes.iter().enumerate().filter(|(_, it)| it.at <= now) {
            if self.network.change_address(change.port, index).unwrap_or(false) {
                self.port_events.push_back((change.port, PortEvent::GidChanged));
            }
        }
        for port in 0..self.network.ports.len() {
            let is_up = !self.outages.iter().any(|it| it.covers(port, now))
                && self.network.has_carrier(port);
            if std::mem::replace(&mut self.network.ports[port].is_up, is_up) != is_up {
                self.port_events
                    .push_back((port, if is_up { PortEvent::Up } else { PortEvent::Down }));
            }
        }
        self.network.take_standard_ports();
        self.find_dead_peers();
        let outages = self.outages.iter().flat_map(|it| [Some(it.at), it.until]).flatten();
        let planned = outages.chain(self.gid_changes.iter().map(|it| it.at)).filter(|&at| at > now);
        self.housekeeping_at = planned.fold(now + HOUSEKEEPING, Duration::min);
    }

    /// A kernel disconnects for a process that is killed. On this host, the survivor does.
    fn find_dead_peers(&mut self) {
        let mut is_dead = BTreeMap::new();
        for (id, ip, peer_id) in Vec::from_iter(self.manager.peers()) {
            if let Some(slot) = Slot::of_connection(peer_id)
                && *is_dead.entry((ip, slot)).or_insert_with(|| self.network.is_vacant(ip, slot))
            {
                self.manager.handle_death(id);
            }
        }
    }
}
