//! The device of the `soft-roce` transport: the machine, joined to a socket and a clock, with only
//! what that transport uses.
#![allow(unsafe_code)]

mod receives;
mod work;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tensorlane_base::settings::{Ports, RDMA_MTU};
use tensorlane_base::{Context, Error, ErrorKind, Rank, Result, Settings, ensure, error};
use tensorlane_os::Timer;

use self::receives::Receives;
pub use self::work::{Completion, NewQp, Outcome, Peer, Polled, ReadRequest, WrId};
use crate::capture::Capture;
use crate::engine::{
    Access, Buffer, CompletionQueue, Counters, Event, Machine, MemoryRegion, Opcode, Operation,
    QpAttributes, QpInit, QpState, SendRequest, Sge, Status, Violation,
};
use crate::faults::Injector;
use crate::icrc::Flow;
use crate::interface::Interface;
use crate::packet::{NUMBER_MASK, PORT, is_mtu, not_ready_wait};
use crate::socket::{Arrival, Socket};
use crate::transmitter::Transmitter;

/// The most SENDs that a peer should have in flight to one queue pair.
pub const RECEIVES: usize = 32;
/// The most READs that one queue pair works on at once, each way. Any number may be posted.
pub const MAX_READS_IN_FLIGHT: usize = 16;
/// The most bytes in one READ.
pub const MAX_READ: usize = 16 << 20;

/// The answer to a request that seems overdue may be waiting in the socket. So timeouts are checked
/// only when the socket is empty, or after this many receives in a row.
const ARRIVALS_PER_TIMEOUT: u32 = 256;
/// One acknowledgement serves the messages that come in this time.
const ACK_DELAY: Duration = Duration::from_micros(100);
/// An RNR NAK asks for a wait of 0.64 ms.
const RNR_TIMER: u8 = 12;

/// A device with one port, one protection domain and one completion queue. It posts its own
/// receives.
pub struct Device {
    machine: Machine,
    cq: usize,
    receives: Receives,
    queue_pairs: HashMap<u32, Created>,
    /// What has been taken from the machine and not yet polled, each with its receive's `wr_id`.
    completions: VecDeque<(Completion, u64)>,
    socket: Socket,
    transmitter: Transmitter,
    mtu: usize,
    ports: Ports,
    retry_for: Duration,
    inbox: Box<[u8]>,
    arrivals: u32,
    start: Instant,
    timer: Timer,
    /// When the timer expires, on the machine's clock.
    timer_deadline: Duration,
    /// A thread may be asleep, and relies on the timer.
    armed: bool,
}

struct Created {
    context: usize,
    first_psn: u32,
}

impl Device {
    /// Opens a device on `ip` that receives SENDs of up to `max_send` bytes. `rank` only names the
    /// capture file and seeds the injected faults.
    pub fn open(rank: Rank, ip: IpAddr, max_send: usize, settings: &Settings) -> Result<Self> {
        let ip = ip.to_canonical();
        let socket = Socket::bind_any(ip, settings.ports, settings.rdma.traffic_class.unwrap_or(0));
        let socket = socket.context(|| format!("cannot open a UDP socket on {ip}"))?;
        let injector = settings.soft_roce.faults.map(|faults| Injector::new(faults, rank as u64));
        let pcap = settings.soft_roce.pcap.as_ref();
        let capture = pcap.map(|path| Capture::create(path, rank)).transpose()?;
        let mut machine = Machine::new(socket.receive_buffer()?);
        machine.shared.ack_delay = ACK_DELAY;
        Ok(Self {
            cq: machine.shared.completion_queues.insert(CompletionQueue::new(usize::MAX)),
            receives: Receives::new(&mut machine.shared, max_send),
            machine,
            queue_pairs: HashMap::default(),
            completions: VecDeque::new(),
            transmitter: Transmitter::new(socket.enable_gro(), injector, capture),
            socket,
            mtu: Interface::path_mtu(&Interface::list()?, ip)?.min(settings.rdma.mtu),
            ports: settings.ports,
            retry_for: settings.link_timeout(),
            inbox: vec![0; 1 << 16].into(),
            arrivals: 0,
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
    /// lkey and its rkey. Peers address it from 0, so no address of ours is disclosed, and they can
    /// never write to it.
    ///
    /// # Safety
    ///
    /// `bytes` must be initialised, and valid on any thread for as long as `owner` lives.
    pub unsafe fn register(
        &mut self,
        bytes: NonNull<[u8]>,
        owner: Arc<dyn Send + Sync>,
    ) -> Result<u32> {
        let access = Access::LOCAL_WRITE | Access::REMOTE_READ;
        // SAFETY: the caller's promise is passed on. Only READs write, and `post_reads` asks for
        // the rest.
        let region = unsafe { MemoryRegion::new(bytes, 0, 0, access, Some(owner)) };
        Ok(self.machine.shared.memory.register(region)?)
    }

    /// Invalidates a key, and drops the region's owner.
    pub fn deregister(&mut self, key: u32) {
        self.machine.shared.memory.deregister(key);
    }

    /// Makes a queue pair, which drops packets and work requests until it is connected. Its
    /// completions carry `context`.
    pub fn create_qp(&mut self, context: usize) -> Result<NewQp> {
        self.receives.reserve(&mut self.machine.shared, self.queue_pairs.len() + 1)?;
        let init = QpInit {
            is_reliable: true,
            domain: 0,
            send_cq: self.cq,
            recv_cq: self.cq,
            receive_queue: self.receives.queue,
            send_depth: usize::MAX,
        };
        loop {
            // The highest QPN is reserved for multicast.
            let qp = NewQp { qpn: random()? % NUMBER_MASK, psn: random()? & NUMBER_MASK };
            if self.machine.create(qp.qpn, init) {
                self.queue_pairs.insert(qp.qpn, Created { context, first_psn: qp.psn });
                return Ok(qp);
            }
        }
    }

    /// Makes a queue pair ready to receive and to send.
    pub fn connect_qp(&mut self, qpn: u32, peer: &Peer) -> Result<()> {
        let &Peer { gid, udp_port, dest_qpn, rq_psn, mtu, max_reads } = peer;
        let created =
            self.queue_pairs.get(&qpn).ok_or_else(|| error!(Internal, "no queue pair"))?;
        let is_valid = is_mtu(mtu)
            && dest_qpn <= NUMBER_MASK
            && (1..=MAX_READS_IN_FLIGHT).contains(&max_reads);
        ensure!(is_valid, InvalidArgument, "a queue pair cannot have {peer:?}");
        let is_new = self.machine.query(qpn).is_some_and(|(state, ..)| state == QpState::Reset);
        ensure!(is_new, Internal, "the queue pair is connected already");
        let to = SocketAddr::new(gid.to_canonical(), udp_port.unwrap_or(PORT));
        let rnr_retries = self.retry_for.div_duration_f64(not_ready_wait(RNR_TIMER));
        let attributes = QpAttributes {
            flow: Flow { from: self.socket.address(), to },
            peer_is_software: udp_port.is_some(),
            dest_qpn,
            rq_psn,
            sq_psn: created.first_psn,
            mtu,
            max_message: MAX_READ,
            access: Access::REMOTE_READ,
            max_reads,
            max_dest_reads: MAX_READS_IN_FLIGHT,
            retry_for: self.retry_for,
            rnr_retries: Some(rnr_retries as u64),
            rnr_timer: RNR_TIMER,
            ..QpAttributes::default()
        };
        for state in [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend] {
            self.machine.modify(qpn, state, &attributes);
        }
        Ok(())
    }

    /// Ends a queue pair. From now on none of its READs lands, and none is served. What had
    /// completed is still reported, and then [`Outcome::Destroyed`].
    pub fn destroy_qp(&mut self, qpn: u32) {
        // This gives back the receive that holds part of a message.
        self.machine.modify(qpn, QpState::Error, &self.attributes(qpn));
        self.collect();
        self.machine.destroy(qpn);
        if let Some(Created { context, .. }) = self.queue_pairs.remove(&qpn) {
            self.completions
                .push_back((Completion { qpn, context, outcome: Outcome::Destroyed }, 0));
        }
        self.ring_doorbell();
    }

    fn attributes(&self, qpn: u32) -> QpAttributes {
        self.machine.query(qpn).map(|(_, attributes, _)| attributes).unwrap_or_default()
    }

    #[inline]
    fn post(&mut self, qpn: u32, wr_id: WrId, operation: Operation, buffer: Buffer) {
        let WrId { id, signalled } = wr_id;
        let request =
            SendRequest { id, operation, buffer, signalled, solicited: false, fenced: false };
        // The send queue has no limit, so only a queue pair that is not connected refuses.
        let _ = self.machine.post_send(qpn, request);
    }

    /// Posts a SEND of `message`, with immediate data.
    #[inline]
    pub fn post_send(&mut self, qpn: u32, wr_id: WrId, immediate: u32, message: Vec<u8>) {
        let operation = Operation::Send { immediate: Some(immediate) };
        self.post(qpn, wr_id, operation, Buffer::Inline(message));
        self.ring_doorbell();
    }

    /// Posts a chain of READs. One whose destination is not in its region fails the queue pair.
    ///
    /// # Safety
    ///
    /// Each destination must be writable, and nothing but other READs may use it until its READ is
    /// done or the queue pair has failed or been destroyed.
    #[inline]
    pub unsafe fn post_reads(&mut self, qpn: u32, chain: &[ReadRequest]) {
        for &ReadRequest { wr_id, remote_address, rkey, lkey, offset, len } in chain {
            let into = Sge { address: offset as u64, len, key: lkey };
            let operation = Operation::Read { address: remote_address, rkey };
            self.post(qpn, wr_id, operation, Buffer::Registered([into].into()));
        }
        self.ring_doorbell();
    }

    /// Does a bounded amount of work, and gives at most one completion. A received SEND is copied
    /// to the start of `message`.
    ///
    /// # Panics
    ///
    /// If that SEND is longer than `message`, which should hold the `max_send` given to `open`.
    #[inline]
    pub fn poll(&mut self, message: &mut [u8]) -> Polled {
        let mut is_busy = false;
        if self.completions.is_empty() {
            self.read_clock();
            let has_received = self.receive();
            self.arrivals =
                if has_received { (self.arrivals + 1) % ARRIVALS_PER_TIMEOUT } else { 0 };
            if self.arrivals == 0 {
                self.machine.handle_timeout();
            }
            is_busy = self.transmit() | has_received;
        }
        let found = self.completions.pop_front();
        // A caller that gets anything but `Idle` polls again, and arms again before sleeping.
        self.armed &= found.is_none() && !is_busy;
        self.set_timer(false);
        let Some((completion, receive)) = found else {
            return if is_busy { Polled::Busy } else { Polled::Idle };
        };
        if let Outcome::Received { len, .. } = completion.outcome {
            self.receives.take(&mut self.machine.shared, receive, &mut message[..len]);
        }
        Polled::Completion(completion)
    }

    /// Takes the machine's completions, and then its failures, which no success follows.
    #[inline]
    fn collect(&mut self) {
        while let Some(entry) = self.machine.poll(self.cq) {
            let outcome = match (entry.opcode, entry.status) {
                (Opcode::Receive, Status::Success) => {
                    Outcome::Received { immediate: entry.immediate.unwrap_or(0), len: entry.len }
                }
                (Opcode::Receive, _) => {
                    self.receives.post(&mut self.machine.shared, entry.id);
                    continue;
                }
                (_, Status::Success) => Outcome::Done(entry.id),
                _ => continue,
            };
            self.report(entry.qpn, outcome, entry.id);
        }
        while let Some(event) = self.machine.shared.events.pop_front() {
            if let Event::Failed(qpn, violation) = event {
                let is_timeout =
                    matches!(violation.status, Status::RetryExceeded | Status::RnrRetryExceeded);
                let is_fatal = !is_timeout || self.transmitter.capture_failure().is_some();
                self.report(qpn, Outcome::Failed { error: self.explain(violation), is_fatal }, 0);
            }
        }
    }

    #[inline]
    fn report(&mut self, qpn: u32, outcome: Outcome, receive: u64) {
        if let Some(&Created { context, .. }) = self.queue_pairs.get(&qpn) {
            self.completions.push_back((Completion { qpn, context, outcome }, receive));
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
        self.transmitter.record(&mut self.machine, flow, bytes, segment);
        for datagram in bytes.chunks(segment) {
            let management = self.machine.handle_datagram(0, flow, datagram);
            self.machine.shared.counters.refused += u64::from(management.is_some());
        }
        self.machine.shared.counters.refused += u64::from(len == 0);
        true
    }

    /// Sends some of what is waiting. Says whether more could be sent at once.
    #[inline]
    fn transmit(&mut self) -> bool {
        let send = |flow: Flow, bytes: &[u8], segment| self.socket.send(flow.to, bytes, segment);
        let has_more = self.transmitter.transmit(&mut self.machine, send);
        self.collect();
        has_more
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
            (has_more || !self.completions.is_empty()).then_some(now),
            self.machine.deadline(),
            self.transmitter.deadline(now),
        ];
        if let Some(deadline) = deadlines.into_iter().flatten().min()
            && (deadline < self.timer_deadline || self.timer_deadline <= now)
        {
            self.timer_deadline = deadline;
            self.timer.set(deadline.saturating_sub(now));
        }
    }

    #[cold]
    fn explain(&self, Violation { status, mut rule }: Violation) -> Error {
        if status == Status::RetryExceeded {
            rule += &format!(
                "; check for a firewall that drops UDP, and for a switch that needs a lower \
                 {RDMA_MTU}; {}",
                self.ports.advice("UDP")
            );
        }
        let kind = self.transmitter.capture_failure().unwrap_or(ErrorKind::Unavailable);
        Error::new(kind, rule + &self.transmitter.last_error())
    }
}

fn random() -> Result<u32> {
    Ok(getrandom::u32().map_err(io::Error::from)?)
}
