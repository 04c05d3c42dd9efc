//! A whole device as a state machine, with no socket and no clock: its queue pairs, the order in
//! which they send, and its completion queue.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;
use tensorlane_base::{Error, ErrorKind, Result, ensure, error};

use crate::batch::{Batch, MAX_SEGMENTS};
use crate::congestion::CongestionWindow;
use crate::icrc::{self, Flow};
use crate::memory::MemoryTable;
use crate::packet::{Body, MAX_MTU, MIN_MTU, NUMBER_MASK, PORT, Packet, Psn, RemoteRange};
use crate::requester::{Requester, Work};
use crate::responder::{Message, Responder};
use crate::shared::{Counters, Shared, Stop};
use crate::work::{Completion, NewQp, Outcome, QpAttributes, ReadRequest, WrId};

pub struct Machine {
    pub shared: Shared,
    /// Every queue pair that has been created and not destroyed, by QPN.
    created: HashMap<u32, Created>,
    /// Those that are connected and have not failed.
    connected: HashMap<u32, Box<QueuePair>>,
    /// Round-robin queues of QPNs: those that may have packets to send, and those that wait for
    /// room in the congestion window.
    ready: VecDeque<u32>,
    throttled: VecDeque<u32>,
    /// The ACKs and NAKs that queue pairs still owed when they ended.
    final_acks: VecDeque<(SocketAddr, Packet<'static>)>,
    /// Each with the bytes of the SEND that it reports, if any.
    completions: VecDeque<(Completion, Vec<u8>)>,
    /// No queue pair has an earlier deadline.
    earliest: Option<Duration>,
}

struct Created {
    context: usize,
    first_psn: Psn,
}

struct QueuePair {
    context: usize,
    address: SocketAddr,
    /// The peer is a socket like ours. A NIC varies its source port and its IPv4 identification.
    peer_is_software: bool,
    requester: Requester,
    responder: Responder,
}

impl Machine {
    pub fn new(retry_timeout: Duration, receive_buffer: usize, max_send: usize) -> Self {
        Self {
            shared: Shared {
                now: Duration::ZERO,
                retry_timeout,
                max_send,
                memory: MemoryTable::default(),
                window: CongestionWindow::new(receive_buffer),
                counters: Counters::default(),
            },
            created: HashMap::default(),
            connected: HashMap::default(),
            ready: VecDeque::new(),
            throttled: VecDeque::new(),
            final_acks: VecDeque::new(),
            completions: VecDeque::new(),
            earliest: None,
        }
    }

    /// Says false if the QPN is taken, or is 0 or 1, which are reserved for management.
    pub fn create(&mut self, NewQp { qpn, psn }: NewQp, context: usize) -> bool {
        let is_free = qpn > 1 && !self.created.contains_key(&qpn);
        if is_free {
            self.created.insert(qpn, Created { context, first_psn: Psn::new(psn) });
        }
        is_free
    }

    pub fn connect(&mut self, qpn: u32, attributes: &QpAttributes) -> Result<()> {
        let &QpAttributes { gid, udp_port, dest_qpn, mtu, max_reads, .. } = attributes;
        let created = self.created.get(&qpn).ok_or_else(|| error!(Internal, "no queue pair"))?;
        let is_valid = mtu.is_power_of_two()
            && (MIN_MTU..=MAX_MTU).contains(&mtu)
            && dest_qpn <= NUMBER_MASK
            && max_reads > 0;
        ensure!(is_valid, InvalidArgument, "a queue pair cannot have {attributes:?}");
        ensure!(
            !self.connected.contains_key(&qpn),
            Internal,
            "the queue pair is connected already"
        );
        let qp = QueuePair {
            context: created.context,
            address: SocketAddr::new(gid.to_canonical(), udp_port.unwrap_or(PORT)),
            peer_is_software: udp_port.is_some(),
            requester: Requester::new(created.first_psn, attributes),
            responder: Responder::new(attributes),
        };
        self.connected.insert(qpn, Box::new(qp));
        Ok(())
    }

    pub fn destroy(&mut self, qpn: u32) {
        if let Some(Created { context, .. }) = self.created.remove(&qpn) {
            self.disconnect(qpn);
            let completion = Completion { qpn, context, outcome: Outcome::Destroyed };
            self.completions.push_back((completion, Vec::new()));
        }
    }

    /// Drops a queue pair's work, and gives its context if it was connected.
    fn disconnect(&mut self, qpn: u32) -> Option<usize> {
        let qp = self.connected.remove(&qpn)?;
        self.shared.window.update_in_flight(qp.requester.bytes_in_flight(), 0);
        self.final_acks.extend(qp.responder.pending_ack().map(|ack| (qp.address, ack)));
        Some(qp.context)
    }

    #[cold]
    fn fail(&mut self, qpn: u32, error: Error) {
        if let Some(context) = self.disconnect(qpn) {
            let completion = Completion { qpn, context, outcome: Outcome::Failed(error) };
            self.completions.push_back((completion, Vec::new()));
        }
    }

    /// Fails the queue pairs to `address`, or all of them.
    #[cold]
    pub fn fail_at(&mut self, address: Option<SocketAddr>, error: &Error) {
        let hit = self.connected.iter().filter(|it| address.is_none_or(|to| it.1.address == to));
        for qpn in hit.map(|it| *it.0).collect::<Vec<_>>() {
            self.fail(qpn, error.clone());
        }
    }

    /// Applies `action` to a connected queue pair, and then updates the congestion window, the
    /// completions and the deadline. It does nothing for a queue pair that has failed.
    #[inline]
    fn with(&mut self, qpn: u32, action: impl FnOnce(&mut QueuePair, &mut Shared) -> Result<()>) {
        let Some(qp) = self.connected.get_mut(&qpn) else { return };
        let before = qp.requester.bytes_in_flight();
        let outcome = action(qp, &mut self.shared);
        self.shared.window.update_in_flight(before, qp.requester.bytes_in_flight());
        if let Some(id) = qp.requester.take_completed() {
            let completion = Completion { qpn, context: qp.context, outcome: Outcome::Done(id) };
            self.completions.push_back((completion, Vec::new()));
        }
        let deadlines = [self.earliest, qp.requester.deadline(), qp.responder.deadline()];
        self.earliest = deadlines.into_iter().flatten().min();
        if let Err(error) = outcome {
            self.shared.counters.refused += u64::from(error.kind() == ErrorKind::Internal);
            self.fail(qpn, error);
        }
    }

    /// As `with`, and schedules the queue pair if it then has packets to send.
    #[inline]
    fn with_and_schedule(
        &mut self,
        qpn: u32,
        action: impl FnOnce(&mut QueuePair, &mut Shared) -> Result<()>,
    ) {
        let mut has_work = false;
        self.with(qpn, |qp, shared| {
            action(qp, shared)?;
            has_work = qp.requester.has_work() || qp.responder.has_work(shared.now);
            Ok(())
        });
        if has_work && !self.ready.contains(&qpn) {
            self.ready.push_back(qpn);
        }
    }

    /// # Safety
    ///
    /// As for [`Requester::post`].
    #[inline]
    unsafe fn post(&mut self, qpn: u32, wr_id: WrId, work: Work) {
        self.with_and_schedule(qpn, |qp, _| {
            // SAFETY: the caller's promise is passed on.
            unsafe { qp.requester.post(wr_id, work) };
            Ok(())
        });
    }

    #[inline]
    pub fn post_send(&mut self, qpn: u32, wr_id: WrId, immediate: u32, message: &[u8]) {
        // SAFETY: a SEND writes to no local memory.
        unsafe { self.post(qpn, wr_id, Work::Send { immediate, message: message.to_vec() }) }
    }

    /// # Safety
    ///
    /// The destination must be writable, and nothing else may use it until the READ is done or the
    /// queue pair is destroyed.
    #[inline]
    pub unsafe fn post_read(&mut self, qpn: u32, request: &ReadRequest) -> Result<()> {
        let &ReadRequest { wr_id, remote_address, rkey, lkey, offset, len } = request;
        let unknown = || error!(Internal, "no region has the key {lkey:#x}");
        let into = self.shared.memory.region(lkey).ok_or_else(unknown)?.clone();
        let size = into.as_ptr().len();
        let fits = into.get(offset, len).is_some();
        ensure!(fits, Internal, "{len} bytes at {offset} lie outside a region of {size}");
        let range = RemoteRange { address: remote_address, rkey, len };
        // SAFETY: the destination lies in the region, and the caller promises the rest.
        unsafe { self.post(qpn, wr_id, Work::Read { range, into, offset }) };
        Ok(())
    }

    /// Handles one datagram, which may be from anyone.
    #[inline]
    pub fn handle_datagram(&mut self, flow: Flow, datagram: &[u8]) {
        let Some(Packet { dest_qpn: qpn, psn, body }) = self.validate(flow, datagram) else {
            self.shared.counters.refused += 1;
            return;
        };
        let mut arrival = None;
        self.with_and_schedule(qpn, |qp, shared| match body {
            Body::Response { payload, .. } => qp.requester.handle_response(shared, psn, payload),
            Body::Acknowledge { syndrome, .. } => qp.requester.handle_ack(shared, psn, syndrome),
            request => {
                arrival = qp.responder.handle(shared, psn, request)?.map(|it| (qp.context, it));
                Ok(())
            }
        });
        if let Some((context, Message { immediate, bytes })) = arrival {
            let outcome = Outcome::Received { immediate, len: bytes.len() };
            self.completions.push_back((Completion { qpn, context, outcome }, bytes));
        }
    }

    /// The packet, if it is intact and comes from the peer of the queue pair that it names.
    #[inline]
    fn validate<'a>(&self, flow: Flow, datagram: &'a [u8]) -> Option<Packet<'a>> {
        let (bytes, identification) = icrc::verify(flow, datagram)?;
        let packet = Packet::parse(bytes)?;
        let QueuePair { address, peer_is_software, .. } = **self.connected.get(&packet.dest_qpn)?;
        let is_as_we_send =
            flow.from.port() == address.port() && usize::from(identification) < MAX_SEGMENTS;
        (flow.from.ip() == address.ip() && (is_as_we_send || !peer_is_software)).then_some(packet)
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due, or earlier.
    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.earliest
    }

    #[inline]
    pub fn handle_timeout(&mut self) {
        if self.earliest.is_some_and(|deadline| deadline <= self.shared.now) {
            self.for_each_with_deadline(|qp, shared| qp.requester.handle_timeout(shared));
        }
    }

    /// Makes every delayed ACK due now, for a caller that is about to sleep.
    pub fn flush_acks(&mut self) {
        self.for_each_with_deadline(|qp, _| {
            qp.responder.flush_ack();
            Ok(())
        });
    }

    fn for_each_with_deadline(&mut self, action: fn(&mut QueuePair, &mut Shared) -> Result<()>) {
        if self.earliest.take().is_none() {
            return;
        }
        let is_timed =
            |qp: &QueuePair| qp.requester.deadline().or(qp.responder.deadline()).is_some();
        let timed = self.connected.iter().filter(|it| is_timed(it.1)).map(|it| *it.0);
        let mut timed: SmallVec<[u32; 16]> = timed.collect();
        // The order of a hash table would keep a simulation from repeating.
        timed.sort_unstable();
        timed.into_iter().for_each(|qpn| self.with_and_schedule(qpn, action));
    }

    /// Fills an empty batch with the next packets for one peer. Says false if there are none.
    #[inline]
    pub fn poll_transmit(&mut self, batch: &mut Batch) -> bool {
        if let Some((to, packet)) = self.final_acks.pop_front() {
            batch.flow.to = to;
            batch.push(&packet);
        }
        // Room in the congestion window goes to the queue pair that has waited longest. While that
        // one waits, no other starts a READ.
        while batch.is_empty()
            && let Some(&qpn) = self.throttled.front()
        {
            let stop = self.transmit(qpn, batch, true);
            if stop == Stop::WindowFull && batch.is_empty() {
                break;
            }
            self.throttled.pop_front();
            self.requeue(qpn, stop);
        }
        while batch.is_empty()
            && let Some(qpn) = self.ready.pop_front()
        {
            let stop = self.transmit(qpn, batch, self.throttled.is_empty());
            self.requeue(qpn, stop);
        }
        self.shared.counters.packets += batch.count() as u64;
        !batch.is_empty()
    }

    #[inline]
    fn requeue(&mut self, qpn: u32, stop: Stop) {
        let queue = match stop {
            Stop::Done => return,
            Stop::BatchFull => &mut self.ready,
            Stop::WindowFull => &mut self.throttled,
        };
        if !queue.contains(&qpn) {
            queue.push_back(qpn);
        }
    }

    /// Sends requests before responses: they are few, and the peer is idle without them.
    #[inline]
    fn transmit(&mut self, qpn: u32, batch: &mut Batch, may_read: bool) -> Stop {
        let mut stop = Stop::Done;
        self.with(qpn, |qp, shared| {
            batch.flow.to = qp.address;
            stop = qp.requester.transmit(shared, batch, may_read);
            if stop != Stop::BatchFull && qp.responder.transmit(shared, batch) == Stop::BatchFull {
                stop = Stop::BatchFull;
            }
            Ok(())
        });
        stop
    }

    /// The next completion. A received SEND is copied to the start of `message`.
    #[inline]
    pub fn poll(&mut self, message: &mut [u8]) -> Option<Completion> {
        let (completion, bytes) = self.completions.pop_front()?;
        if let Outcome::Received { len, .. } = completion.outcome {
            message[..len].copy_from_slice(&bytes);
            if let Some(qp) = self.connected.get_mut(&completion.qpn) {
                qp.responder.repost_receive();
            }
        }
        Some(completion)
    }

    pub fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }
}
