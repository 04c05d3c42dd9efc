//! The device's interface: the state machine, joined to a socket and a clock.
#![allow(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tensorlane_base::settings::{Ports, RDMA_MTU};
use tensorlane_base::{Context, Error, Rank, Result, Settings, error};
use tensorlane_os::Timer;

use crate::batch::{Batch, MAX_SEGMENTS};
use crate::capture::Capture;
use crate::faults::Injector;
use crate::icrc::{self, Flow};
use crate::machine::Machine;
use crate::memory::MemoryRegion;
use crate::packet::{MAX_MTU, MAX_PACKET, MIN_MTU, NUMBER_MASK};
use crate::shared::Counters;
use crate::socket::{Arrival, Socket};
use crate::work::{Completion, NewQp, Outcome, Polled, QpAttributes, ReadRequest, WrId};

/// The most batches that one call sends.
const BURST: usize = 4;
/// The answer to a request that seems overdue may be waiting in the socket. So timeouts are checked
/// only when the socket is empty, or after this many receives in a row.
const ARRIVALS_PER_TIMEOUT: u32 = 256;
/// How soon a socket that is full is tried again.
const RETRY: Duration = Duration::from_micros(100);

/// A device with one port, one protection domain and one completion queue.
///
/// Each queue pair has [`RECEIVES`](crate::RECEIVES) receives, which the device posts itself.
pub struct Device {
    machine: Machine,
    socket: Socket,
    mtu: usize,
    ports: Ports,
    /// Between calls it is empty, unless the socket is full.
    batch: Batch,
    inbox: Box<[u8]>,
    arrivals: u32,
    injector: Option<Injector>,
    capture: Option<Capture>,
    /// Why the kernel would not send the last batch, which then counts as lost.
    send_error: Option<(Flow, io::Error)>,
    start: Instant,
    timer: Timer,
    /// When the timer expires, on the machine's clock.
    timer_deadline: Duration,
    /// A thread may be asleep, and relies on the timer.
    armed: bool,
}

impl Device {
    /// Opens a device on `ip` that receives SENDs of up to `max_send` bytes. `rank` only names the
    /// capture file and seeds the injected faults.
    pub fn open(rank: Rank, ip: IpAddr, max_send: usize, settings: &Settings) -> Result<Self> {
        let socket = Socket::bind(ip.to_canonical(), settings.ports, settings.rdma.traffic_class);
        let socket = socket.context(|| format!("cannot open a UDP socket on {ip}"))?;
        let address = socket.address();
        let headers =
            if address.is_ipv4() { 20 } else { 40 } + 8 + MAX_PACKET - MAX_MTU + icrc::LEN;
        let room = socket.link_mtu()?.saturating_sub(headers).clamp(MIN_MTU, settings.rdma.mtu);
        let injector = settings.soft_roce.faults.map(|faults| Injector::new(faults, rank as u64));
        let pcap = settings.soft_roce.pcap.as_ref();
        // A packet's CRC depends on its place in its batch, and faults are injected into single
        // packets, so the two cannot be combined.
        let capacity = if socket.enable_gro() && injector.is_none() { MAX_SEGMENTS } else { 1 };
        Ok(Self {
            machine: Machine::new(settings.transport_timeout(), socket.receive_buffer()?, max_send),
            socket,
            mtu: 1 << room.ilog2(),
            ports: settings.ports,
            batch: Batch::new(address, capacity),
            inbox: vec![0; 1 << 16].into(),
            arrivals: 0,
            injector,
            capture: pcap.map(|path| Capture::create(path, rank)).transpose()?,
            send_error: None,
            start: Instant::now(),
            timer: Timer::new()?,
            timer_deadline: Duration::ZERO,
            armed: false,
        })
    }

    /// The address of its socket.
    pub fn address(&self) -> SocketAddr {
        self.socket.address()
    }

    /// The most payload in a packet that its interface and the settings allow.
    pub fn mtu(&self) -> usize {
        self.mtu
    }

    /// Lets peers read `bytes`, and our READs land there. Gives the region's key, which is both its
    /// lkey and its rkey. Peers address it from 0, and can never write to it.
    ///
    /// # Safety
    ///
    /// `bytes` must be initialised, and valid on any thread for as long as `owner` lives.
    pub unsafe fn register(
        &mut self,
        bytes: NonNull<[u8]>,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<u32> {
        // SAFETY: the caller's promise is passed on.
        let region = unsafe { MemoryRegion::new(bytes, owner) };
        loop {
            let key = random()?;
            if self.machine.shared.memory.register(key, &region) {
                return Ok(key);
            }
        }
    }

    /// Invalidates a key. The region's owner is dropped once no posted READ can land in it.
    pub fn deregister(&mut self, key: u32) {
        self.machine.shared.memory.deregister(key);
    }

    /// Makes a queue pair, which drops packets and work requests until it is connected. Its
    /// completions carry `context`.
    pub fn create_qp(&mut self, context: usize) -> Result<NewQp> {
        loop {
            // The highest QPN is reserved for multicast.
            let qp = NewQp { qpn: random()? % NUMBER_MASK, psn: random()? & NUMBER_MASK };
            if self.machine.create(qp, context) {
                return Ok(qp);
            }
        }
    }

    /// Makes a queue pair ready to receive and to send.
    pub fn connect_qp(&mut self, qpn: u32, attributes: &QpAttributes) -> Result<()> {
        self.machine.connect(qpn, attributes)
    }

    /// Ends a queue pair. From now on none of its READs lands, and none is served. What had
    /// completed is still reported, and then [`Outcome::Destroyed`].
    pub fn destroy_qp(&mut self, qpn: u32) {
        self.machine.destroy(qpn);
        self.ring_doorbell();
    }

    /// Posts a SEND of a copy of `message`, with immediate data.
    #[inline]
    pub fn post_send(&mut self, qpn: u32, wr_id: WrId, immediate: u32, message: &[u8]) {
        self.machine.post_send(qpn, wr_id, immediate, message);
        self.ring_doorbell();
    }

    /// Posts a chain of READs. After an error, those before the wrong one have been posted.
    ///
    /// # Safety
    ///
    /// Each destination must be writable, and nothing but other READs may use it until its READ is
    /// done or the queue pair has failed or been destroyed.
    #[inline]
    pub unsafe fn post_reads(&mut self, qpn: u32, chain: &[ReadRequest]) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        chain.iter().try_for_each(|request| unsafe { self.machine.post_read(qpn, request) })?;
        self.ring_doorbell();
        Ok(())
    }

    /// Does a bounded amount of work, and gives at most one completion. A received SEND is copied
    /// to the start of `message`.
    ///
    /// # Panics
    ///
    /// If that SEND is longer than `message`, which should hold the `max_send` given to `open`.
    #[inline]
    pub fn poll(&mut self, message: &mut [u8]) -> Polled {
        let mut found = self.machine.poll(message);
        let mut is_busy = false;
        if found.is_none() {
            self.read_clock();
            let has_received = self.receive();
            self.arrivals =
                if has_received { (self.arrivals + 1) % ARRIVALS_PER_TIMEOUT } else { 0 };
            if self.arrivals == 0 {
                self.machine.handle_timeout();
            }
            is_busy = self.transmit() | has_received;
            found = self.machine.poll(message);
        }
        // A caller that gets anything but `Idle` polls again, and arms again before sleeping.
        self.armed &= found.is_none() && !is_busy;
        self.set_timer(false);
        match found {
            Some(Completion { qpn, context, outcome: Outcome::Failed(error) }) => {
                let outcome = Outcome::Failed(self.explain(error));
                Polled::Completion(Completion { qpn, context, outcome })
            }
            Some(completion) => Polled::Completion(completion),
            None if is_busy => Polled::Busy,
            None => Polled::Idle,
        }
    }

    /// Asks for an edge on one of the [`wake_fds`](Self::wake_fds) when a poll is next needed.
    pub fn arm(&mut self) {
        self.armed = true;
        self.machine.flush_acks();
        self.ring_doorbell();
    }

    /// What to sleep on after [`arm`](Self::arm).
    pub fn wake_fds(&self) -> [RawFd; 2] {
        [self.socket.as_raw_fd(), self.timer.as_raw_fd()]
    }

    /// Its running totals.
    pub fn counters(&self) -> Counters {
        self.machine.shared.counters
    }

    #[inline]
    fn read_clock(&mut self) {
        self.machine.shared.now = self.start.elapsed();
    }

    /// Handles the datagrams that one receive call gives, and says whether there were any.
    #[inline]
    fn receive(&mut self) -> bool {
        let Some(Arrival { from, len, segment }) = self.socket.receive(&mut self.inbox) else {
            return false;
        };
        let flow = Flow { from, to: self.socket.address() };
        let bytes = &self.inbox[..len];
        record(&mut self.capture, &mut self.machine, flow, bytes, segment);
        bytes.chunks(segment).for_each(|datagram| self.machine.handle_datagram(flow, datagram));
        self.machine.shared.counters.refused += u64::from(len == 0);
        true
    }

    /// Sends up to `BURST` batches. Says whether more could be sent at once.
    #[inline]
    fn transmit(&mut self) -> bool {
        let now = self.machine.shared.now;
        let has_more = (0..BURST).all(|_| {
            (!self.batch.is_empty() || self.machine.poll_transmit(&mut self.batch)) && self.flush()
        });
        while let Some((flow, bytes)) = self.injector.as_mut().and_then(|it| it.pop(now)) {
            match self.socket.send(flow.to, &bytes, bytes.len()) {
                Ok(()) => {
                    self.send_error.take_if(|it| it.0 == flow);
                    record(&mut self.capture, &mut self.machine, flow, &bytes, bytes.len());
                }
                Err(cause) => self.handle_send_error(flow, cause),
            }
        }
        has_more
    }

    /// Sends the batch. Says false, and keeps it, if the socket is full.
    #[inline]
    fn flush(&mut self) -> bool {
        let flow = self.batch.flow;
        let bytes = self.batch.bytes();
        let segment = self.batch.segment();
        match &mut self.injector {
            Some(injector) => injector.push(self.machine.shared.now, flow, bytes),
            None => match self.socket.send(flow.to, bytes, segment) {
                Ok(()) => {
                    self.send_error.take_if(|it| it.0 == flow);
                    record(&mut self.capture, &mut self.machine, flow, bytes, segment);
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return false,
                Err(cause) => self.handle_send_error(flow, cause),
            },
        }
        self.batch.clear();
        true
    }

    #[cold]
    fn handle_send_error(&mut self, flow: Flow, cause: io::Error) {
        match cause.raw_os_error() {
            // This interface has no segmentation offload, or none for segments of this length.
            Some(libc::EIO | libc::EINVAL) if self.batch.count() > 1 => self.batch.capacity = 1,
            Some(libc::EMSGSIZE) => {
                let error =
                    error!(Unavailable, "a packet is too long for the path; lower {RDMA_MTU}");
                self.machine.fail_at(Some(flow.to), &error);
            }
            _ => self.send_error = Some((flow, cause)),
        }
    }

    /// Starts sending new work, and sets the timer so that a sleeping caller wakes for the rest.
    #[inline]
    fn ring_doorbell(&mut self) {
        self.read_clock();
        let has_more = self.transmit();
        self.set_timer(has_more);
    }

    #[inline]
    fn set_timer(&mut self, has_more: bool) {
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
            && (deadline < self.timer_deadline || self.timer_deadline <= now)
        {
            self.timer_deadline = deadline;
            self.timer.set(deadline.saturating_sub(now));
        }
    }

    #[cold]
    fn explain(&self, mut error: Error) -> Error {
        if error.to_string().contains("firewall") {
            error = Error::new(error.kind(), format!("{error}; {}", self.ports.advice("UDP")));
        }
        match &self.send_error {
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
