//! The state machine, joined to a socket and a clock.
#![allow(unsafe_code)]

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorlane_base::settings::{Ports, RDMA_MTU};
use tensorlane_base::{Context, Error, Rank, Result, Settings, error};
use tensorlane_os::Timer;

use super::batch::{Batch, MAX_SEGMENTS};
use super::capture::Capture;
use super::faults::Injector;
use super::icrc::{self, Flow};
use super::machine::{Counters, Machine};
use super::packet::{MAX_MTU, MAX_PACKET, NUMBER_MASK};
use super::responder::{MAX_READ, RECEIVES};
use super::socket::{Arrival, Socket};
use crate::rc::address::{Fabric, Path};
use crate::rc::device::{
    Completion, Device, Limits, Numbers, Piece, Port, READ_DEPTH, RemoteKey, Terms, Ticket,
};
use crate::{MAX_MESSAGE, MessageBuffer, Region};

/// The most batches that one call sends.
const BURST: usize = 4;
/// What has arrived may answer a request that seems overdue, so it is taken in first, up to this
/// many times running.
const ARRIVALS_PER_TIMEOUT: u32 = 256;
/// How soon a socket that is full is tried again.
const RETRY: Duration = Duration::from_micros(100);

pub struct SoftRoce {
    rank: Rank,
    port: Port,
    machine: Machine,
    socket: Socket,
    ports: Ports,
    /// Between calls it is empty, unless the socket is full.
    batch: Batch,
    inbox: Box<[u8]>,
    arrivals: u32,
    injector: Option<Injector>,
    capture: Option<Capture>,
    /// Why the kernel would not send the last batch, which then counts as lost.
    refusal: Option<(Flow, io::Error)>,
    start: Instant,
    timer: Timer,
    alarm: Duration,
    /// A thread may be asleep, and relies on the timer.
    armed: bool,
}

impl SoftRoce {
    pub fn open(rank: Rank, ip: IpAddr, settings: &Settings) -> Result<Self> {
        let socket = Socket::bind(ip.to_canonical(), settings.ports, settings.rdma.traffic_class);
        let socket = socket.context(|| format!("cannot open a UDP socket on {ip}"))?;
        let address = socket.address;
        let headers =
            if address.is_ipv4() { 20 } else { 40 } + 8 + MAX_PACKET - MAX_MTU + icrc::LEN;
        let room = socket.link_mtu()?.saturating_sub(headers).clamp(256, settings.rdma.mtu);
        let limits = Limits {
            mtu: 1 << room.ilog2(),
            max_message: MAX_READ,
            reads: READ_DEPTH,
            receives: RECEIVES,
        };
        let path = Path { fabric: Fabric::SoftRoce { port: address.port() }, gid: super::gid(ip) };
        let injector = settings.soft_roce.faults.map(|faults| Injector::new(faults, rank as u64));
        let pcap = settings.soft_roce.pcap.as_ref();
        // A packet's CRC depends on its place in its batch, and faults strike packets one by one.
        let capacity = if socket.coalesce() && injector.is_none() { MAX_SEGMENTS } else { 1 };
        Ok(Self {
            rank,
            port: Port { name: format!("UDP {address}"), path, limits, inline: MAX_MESSAGE },
            machine: Machine::new(settings.patience(), socket.receive_buffer()?),
            socket,
            ports: settings.ports,
            batch: Batch::new(address, capacity),
            inbox: vec![0; 1 << 16].into(),
            arrivals: 0,
            injector,
            capture: pcap.map(|path| Capture::create(path, rank)).transpose()?,
            refusal: None,
            start: Instant::now(),
            timer: Timer::new()?,
            alarm: Duration::ZERO,
            armed: false,
        })
    }

    #[inline]
    fn read_clock(&mut self) {
        self.machine.shared.now = self.start.elapsed();
    }

    /// Takes in what one call to the socket gives, and says whether there was anything.
    #[inline]
    fn receive(&mut self) -> bool {
        let Some(Arrival { from, len, segment }) = self.socket.receive(&mut self.inbox) else {
            return false;
        };
        let flow = Flow { from, to: self.socket.address };
        let bytes = &self.inbox[..len];
        record(&mut self.capture, &mut self.machine, flow, bytes, segment);
        bytes.chunks(segment).for_each(|datagram| self.machine.handle_datagram(flow, datagram));
        self.machine.shared.counters.refused += u64::from(len == 0);
        true
    }

    /// Sends some of what is due. Says false if that was all, or the socket is full.
    #[inline]
    fn transmit(&mut self) -> bool {
        let now = self.machine.shared.now;
        let has_more = (0..BURST).all(|_| {
            (!self.batch.is_empty() || self.machine.poll_transmit(&mut self.batch)) && self.flush()
        });
        while let Some((flow, bytes)) = self.injector.as_mut().and_then(|it| it.pop(now)) {
            match self.socket.send(flow.to, &bytes, bytes.len()) {
                Ok(()) => {
                    self.refusal.take_if(|it| it.0 == flow);
                    record(&mut self.capture, &mut self.machine, flow, &bytes, bytes.len());
                }
                Err(cause) => self.handle_refusal(flow, cause),
            }
        }
        has_more
    }

    /// Empties the batch, unless the socket is full.
    #[inline]
    fn flush(&mut self) -> bool {
        let flow = self.batch.flow;
        let bytes = self.batch.bytes();
        let segment = self.batch.segment();
        match &mut self.injector {
            Some(injector) => injector.push(self.machine.shared.now, flow, bytes),
            None => match self.socket.send(flow.to, bytes, segment) {
                Ok(()) => {
                    self.refusal.take_if(|it| it.0 == flow);
                    record(&mut self.capture, &mut self.machine, flow, bytes, segment);
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return false,
                Err(cause) => self.handle_refusal(flow, cause),
            },
        }
        self.batch.clear();
        true
    }

    #[cold]
    fn handle_refusal(&mut self, flow: Flow, cause: io::Error) {
        match cause.raw_os_error() {
            // This interface cannot cut a batch into segments, or not into ones of this length.
            Some(libc::EIO | libc::EINVAL) if self.batch.count() > 1 => self.batch.capacity = 1,
            Some(libc::EMSGSIZE) => {
                let error =
                    error!(Unavailable, "a packet is too long for the path; lower {RDMA_MTU}");
                self.machine.fail_at(Some(flow.to), &error);
            }
            _ => self.refusal = Some((flow, cause)),
        }
    }

    /// Sends what new work allows, and sees to it that a sleeper attends to the rest.
    #[inline]
    fn kick(&mut self) {
        self.read_clock();
        let has_more = self.transmit();
        self.set_alarm(has_more);
    }

    #[inline]
    fn set_alarm(&mut self, has_more: bool) {
        if !self.armed {
            return;
        }
        let now = self.machine.shared.now;
        let deadlines = [
            (has_more || self.machine.has_completions()).then_some(now),
            (!self.batch.is_empty()).then_some(now + RETRY),
            self.machine.deadline(),
            self.injector.as_ref().and_then(Injector::deadline),
        ];
        if let Some(deadline) = deadlines.into_iter().flatten().min()
            && (deadline < self.alarm || self.alarm <= now)
        {
            self.alarm = deadline;
            self.timer.set(deadline.saturating_sub(now));
        }
    }

    #[cold]
    fn explain(&self, mut error: Error) -> Error {
        if error.to_string().contains("firewall") {
            error = Error::new(error.kind(), format!("{error}; {}", self.ports.advice("UDP")));
        }
        match &self.refusal {
            Some((Flow { to, .. }, cause)) => {
                Error::new(error.kind(), format!("{error}; sending to {to} gave: {cause}"))
            }
            None => error,
        }
    }
}

#[inline]
fn record(
    capture: &mut Option<Capture>,
    machine: &mut Machine,
    flow: Flow,
    bytes: &[u8],
    segment: usize,
) {
    if let Some(Err(error)) = capture.as_mut().map(|it| it.record(flow, bytes, segment)) {
        machine.fail_at(None, &error);
    }
}

fn random() -> Result<u32> {
    Ok(getrandom::u32().map_err(io::Error::from)?)
}

impl Device for SoftRoce {
    fn port(&self) -> &Port {
        &self.port
    }

    fn register(&mut self, region: &Arc<Region>) -> Result<RemoteKey> {
        loop {
            if let Some(key) = self.machine.shared.memory.register(region, random()?) {
                return Ok(key);
            }
        }
    }

    fn deregister(&mut self, region: u64) {
        self.machine.shared.memory.deregister(region);
    }

    fn create(&mut self, peer: Rank) -> Result<Numbers> {
        loop {
            // The highest queue pair number stands for multicast.
            let queue = random()? % NUMBER_MASK;
            let first_psn = random()? & NUMBER_MASK;
            let numbers = Numbers { queue, first_psn };
            if self.machine.create(peer, numbers) {
                return Ok(numbers);
            }
        }
    }

    fn connect(&mut self, peer: Rank, terms: &Terms) -> Result<()> {
        self.machine.connect(peer, terms)
    }

    fn carry_messages(&mut self, _peer: Rank) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, peer: Rank, ticket: Ticket, immediate: u32, message: &[u8]) -> Result<()> {
        self.machine.send(peer, ticket, immediate, message);
        self.kick();
        Ok(())
    }

    unsafe fn read(&mut self, peer: Rank, chain: &[Piece]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        chain.iter().try_for_each(|piece| unsafe { self.machine.read(peer, piece) })?;
        self.kick();
        Ok(())
    }

    fn destroy(&mut self, peer: Rank) -> Result<()> {
        self.machine.destroy(peer);
        self.kick();
        Ok(())
    }

    fn poll(&mut self, message: &mut MessageBuffer) -> Option<(Rank, Completion)> {
        let mut found = self.machine.poll(message);
        if found.is_none() {
            self.read_clock();
            let has_received = self.receive();
            self.arrivals =
                if has_received { (self.arrivals + 1) % ARRIVALS_PER_TIMEOUT } else { 0 };
            if self.arrivals == 0 {
                self.machine.handle_timeout();
            }
            let is_busy = self.transmit() | has_received;
            found = self.machine.poll(message).or(is_busy.then_some((self.rank, Completion::Busy)));
        }
        // Whoever finds something polls again, and arms again before sleeping.
        self.armed &= found.is_none();
        self.set_alarm(false);
        match found? {
            (peer, Completion::Failed(error)) => {
                Some((peer, Completion::Failed(self.explain(error))))
            }
            other => Some(other),
        }
    }

    fn arm(&mut self) {
        self.armed = true;
        self.machine.hurry();
        self.kick();
    }

    fn wake_fds(&self) -> Vec<RawFd> {
        vec![self.socket.as_raw_fd(), self.timer.as_raw_fd()]
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Counters { packets, retransmits, duplicates, out_of_order, refused } =
            self.machine.shared.counters;
        vec![
            ("packets", packets),
            ("retransmits", retransmits),
            ("duplicates", duplicates),
            ("out_of_order", out_of_order),
            ("refused", refused),
        ]
    }
}
