//! A device's queue pairs: which one a packet is for, and the order in which they send.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::completion_queue::Frees;
use super::congestion::Direction;
use super::queue_pair::QueuePair;
use super::shared::{Shared, Step, Stop};
use super::work::{
    PostError, QpAttributes, QpInit, QpState, ReceiveRequest, SendRequest, Status, Violation,
    WorkCompletion,
};
use crate::batch::{Batch, MAX_SEGMENTS};
use crate::icrc::{self, Flow};
use crate::packet::{Body, Packet, Psn};
use crate::slot::Slot;

/// The queue pair of management datagrams, and its key (13.5.1).
const MANAGEMENT_QPN: u32 = 1;
const MANAGEMENT_QKEY: u32 = 0x8001_0000;

/// A message of connection management, and its two ends.
pub type ManagementDatagram = (Flow, Vec<u8>);

/// A whole device.
pub struct Machine {
    /// Its objects other than queue pairs.
    pub shared: Shared,
    queue_pairs: HashMap<u32, Box<Entry>>,
    /// Round-robin queues of QPNs: those that may have packets to send, and by direction those that
    /// wait for room in a congestion window.
    ready: VecDeque<u32>,
    throttled: [VecDeque<u32>; 2],
    /// The ACKs and NAKs that queue pairs still owed when they ended.
    final_acks: VecDeque<(Flow, Packet<'static>)>,
    /// Management datagrams that are to be sent.
    management: VecDeque<ManagementDatagram>,
    /// No queue pair has an earlier deadline.
    earliest: Option<Duration>,
}

struct Entry {
    qp: QueuePair,
    /// Whether it is in `ready`, and in each of `throttled`.
    is_ready: bool,
    is_throttled: [bool; 2],
}

impl Machine {
    /// A device whose socket has a receive buffer of this size.
    pub fn new(receive_buffer: usize) -> Self {
        Self {
            shared: Shared::new(receive_buffer),
            queue_pairs: HashMap::default(),
            ready: VecDeque::new(),
            throttled: Default::default(),
            final_acks: VecDeque::new(),
            management: VecDeque::new(),
            earliest: None,
        }
    }

    /// Says false if the QPN is taken, or is 0 or 1, which are reserved for management.
    pub fn create(&mut self, qpn: u32, init: QpInit) -> bool {
        let is_free = qpn > MANAGEMENT_QPN && !self.queue_pairs.contains_key(&qpn);
        if is_free {
            let qp = QueuePair::new(qpn, init);
            let entry = Entry { qp, is_ready: false, is_throttled: [false; 2] };
            self.queue_pairs.insert(qpn, Box::new(entry));
        }
        is_free
    }

    /// A queue pair's state and attributes, and whether its send queue is still draining.
    pub fn query(&self, qpn: u32) -> Option<(QpState, QpAttributes, bool)> {
        let qp = &self.queue_pairs.get(&qpn)?.qp;
        Some((qp.state(), qp.attributes(), qp.is_draining()))
    }

    /// Moves a queue pair to `state`. The caller has checked the transition and the attributes.
    pub fn modify(&mut self, qpn: u32, state: QpState, attributes: &QpAttributes) {
        self.with_and_schedule(qpn, |qp, shared| {
            qp.modify(shared, state, attributes);
            Ok(())
        });
    }

    /// Ends a queue pair and its own receive queue, and drops its completions that have not been
    /// polled.
    pub fn destroy(&mut self, qpn: u32) {
        self.modify(qpn, QpState::Reset, &QpAttributes::default());
        let Some(entry) = self.queue_pairs.remove(&qpn) else { return };
        let receive_queue = entry.qp.config.init.receive_queue;
        if !self.shared.receive_queues[receive_queue].is_shared {
            self.shared.receive_queues.remove(receive_queue);
        }
        if entry.is_ready || entry.is_throttled != [false; 2] {
            for queue in self.throttled.iter_mut().chain([&mut self.ready]) {
                queue.retain(|&other| other != qpn);
            }
        }
    }

    /// Fails the queue pairs whose peer is at `address`, or all of them.
    #[cold]
    pub fn fail_at(&mut self, address: Option<SocketAddr>, rule: &str) {
        self.fail_all(rule, |qp| address.is_none_or(|to| qp.config.attributes.flow.to == to));
    }

    #[cold]
    fn fail_all(&mut self, rule: &str, is_hit: impl Fn(&QueuePair) -> bool) {
        for qpn in self.select(is_hit) {
            self.with(qpn, |_, _| Err(Violation::new(Status::Fatal, rule).blame(None)));
        }
    }

    /// The numbers of some queue pairs, sorted: the order of a hash table would keep a simulation
    /// from repeating.
    fn select(&self, is_wanted: impl Fn(&QueuePair) -> bool) -> SmallVec<[u32; 16]> {
        let wanted = self.queue_pairs.iter().filter(|(_, entry)| is_wanted(&entry.qp));
        let mut numbers: SmallVec<_> = wanted.map(|(&qpn, _)| qpn).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Applies `action` to a queue pair, and then updates the congestion windows and the deadline.
    /// Gives the queue pair's entry, if there is one.
    #[inline]
    fn with(
        &mut self,
        qpn: u32,
        action: impl FnOnce(&mut QueuePair, &mut Shared) -> Step,
    ) -> Option<&mut Entry> {
        let entry = self.queue_pairs.get_mut(&qpn)?;
        let qp = &mut entry.qp;
        let before = qp.bytes_in_flight();
        if let Err(failure) = action(qp, &mut self.shared) {
            qp.fail(&mut self.shared, *failure);
        }
        let after = qp.bytes_in_flight();
        for way in 0..2 {
            self.shared.windows[way].update_in_flight(before[way], after[way]);
        }
        self.earliest = self.earliest.into_iter().chain(qp.deadline(self.shared.now)).min();
        if qp.final_ack.is_some() {
            self.final_acks.extend(qp.final_ack.take());
        }
        Some(entry)
    }

    /// As `with`, and schedules the queue pair if it then has packets to send.
    #[inline]
    fn with_and_schedule(
        &mut self,
        qpn: u32,
        action: impl FnOnce(&mut QueuePair, &mut Shared) -> Step,
    ) {
        let now = self.shared.now;
        if let Some(entry) = self.with(qpn, action)
            && !entry.is_ready
            && entry.qp.has_work(now)
        {
            entry.is_ready = true;
            self.ready.push_back(qpn);
        }
        self.handle_overruns();
    }

    /// Fails the queue pairs whose completions can no longer be reported (11.6.3.2).
    #[inline]
    fn handle_overruns(&mut self) {
        while let Some(cq) = self.shared.overruns.pop() {
            let uses =
                |qp: &QueuePair| [qp.config.init.send_cq, qp.config.init.recv_cq].contains(&cq);
            self.fail_all("its completion queue has overrun", uses);
        }
    }

    /// Whether `count` more work requests may be posted to a queue pair's send queue.
    #[inline]
    pub fn check_room(&self, qpn: u32, count: usize) -> Result<(), PostError> {
        let entry = self.queue_pairs.get(&qpn).ok_or(PostError::State(QpState::Reset))?;
        entry.qp.check_room(count)
    }

    /// Adds a work request to a queue pair's send queue.
    #[inline]
    pub fn post_send(&mut self, qpn: u32, request: SendRequest) -> Result<(), PostError> {
        let mut outcome = Err(PostError::State(QpState::Reset));
        self.with_and_schedule(qpn, |qp, shared| {
            outcome = qp.post_send(shared, request);
            Ok(())
        });
        outcome
    }

    /// Adds a work request to a queue pair's own receive queue.
    #[inline]
    pub fn post_receive(&mut self, qpn: u32, request: ReceiveRequest) -> Result<(), PostError> {
        let entry = self.queue_pairs.get_mut(&qpn).ok_or(PostError::State(QpState::Reset))?;
        let outcome = entry.qp.post_receive(&mut self.shared, request);
        self.handle_overruns();
        outcome
    }

    /// The oldest completion of a queue. Its work request's place in its own queue is now free.
    #[inline]
    pub fn poll(&mut self, cq: usize) -> Option<WorkCompletion> {
        let (completion, frees) = self.shared.completion_queues[cq].pop()?;
        match frees {
            Frees::Receive(queue) => self.shared.receive_queues[queue].free(),
            Frees::Sends(count) => {
                self.queue_pairs.get_mut(&completion.qpn)?.qp.retire_sends(count)
            }
        }
        Some(completion)
    }

    /// Handles one UDP datagram, which may be from anyone, that came to the port numbered `port`.
    /// Gives its payload if it is a management datagram.
    #[inline]
    pub fn handle_datagram<'a>(
        &mut self,
        port: usize,
        flow: Flow,
        datagram: &'a [u8],
    ) -> Option<&'a [u8]> {
        let parsed = icrc::verify(flow, datagram)
            .and_then(|(bytes, identification)| Some((Packet::parse(bytes)?, identification)));
        // A socket like ours numbers only the packets of a batch, which leaves more of the CRC to
        // check.
        let is_ours = Slot::of_port(flow.from.port()).is_some();
        let is_unlike_ours = |identification| usize::from(identification) >= MAX_SEGMENTS;
        let Some((packet, identification)) = parsed.filter(|it| !(is_ours && is_unlike_ours(it.1)))
        else {
            self.shared.counters.refused += 1;
            return None;
        };
        let qpn = packet.dest_qpn;
        if let (MANAGEMENT_QPN, Body::Datagram { qkey: MANAGEMENT_QKEY, payload, .. }) =
            (qpn, packet.body)
        {
            return Some(payload);
        }
        let mut refusal = Some("there is no such queue pair");
        self.with_and_schedule(qpn, |qp, shared| {
            refusal = refuse(qp, port, flow, is_unlike_ours(identification));
            if refusal.is_some() {
                Ok(())
            } else {
                qp.handle(shared, flow, datagram.len(), &packet)
            }
        });
        if let Some(why) = refusal {
            self.shared.drop_packet(qpn, why);
        }
        None
    }

    /// Queues a management datagram.
    pub fn send_management(&mut self, datagram: ManagementDatagram) {
        self.management.push_back(datagram);
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due, or earlier.
    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.earliest
    }

    /// Retransmits what is overdue.
    #[inline]
    pub fn handle_timeout(&mut self) {
        if self.earliest.is_some_and(|deadline| deadline <= self.shared.now) {
            self.for_each_with_deadline(QueuePair::handle_timeout);
        }
    }

    /// Makes every delayed ACK due now, for a caller that is about to sleep.
    pub fn flush_acks(&mut self) {
        self.for_each_with_deadline(|qp, _| {
            qp.flush_ack();
            Ok(())
        });
    }

    fn for_each_with_deadline(&mut self, action: fn(&mut QueuePair, &mut Shared) -> Step) {
        if self.earliest.take().is_some() {
            for qpn in self.select(|qp| qp.deadline(Duration::ZERO).is_some()) {
                self.with_and_schedule(qpn, action);
            }
        }
    }

    /// Fills an empty batch with the next packets for one queue pair. Says false if there are none.
    #[inline]
    pub(crate) fn poll_transmit(&mut self, batch: &mut Batch) -> bool {
        if let Some((flow, packet)) = self.final_acks.pop_front() {
            batch.flow = flow;
            batch.push(&packet);
        } else if let Some((flow, payload)) = self.management.pop_front() {
            let qkey = MANAGEMENT_QKEY;
            let source_qpn = MANAGEMENT_QPN;
            let body = Body::Datagram { qkey, source_qpn, immediate: None, payload: &payload };
            batch.flow = flow;
            batch.push(&Packet::new(MANAGEMENT_QPN, Psn::new(0), body));
        }
        // Room in a congestion window goes to the queue pair that has waited longest. While that
        // one waits, no other takes any.
        for direction in Direction::BOTH {
            let way = direction as usize;
            while batch.is_empty()
                && let Some(&qpn) = self.throttled[way].front()
            {
                let stop = self.transmit(qpn, batch);
                if stop == Stop::WindowFull(direction) && batch.is_empty() {
                    break;
                }
                self.throttled[way].pop_front();
                self.requeue(qpn, stop, |entry| &mut entry.is_throttled[way]);
            }
        }
        while batch.is_empty()
            && let Some(qpn) = self.ready.pop_front()
        {
            let stop = self.transmit(qpn, batch);
            self.requeue(qpn, stop, |entry| &mut entry.is_ready);
        }
        self.handle_overruns();
        self.shared.counters.packets += batch.count() as u64;
        !batch.is_empty() || !self.final_acks.is_empty() && self.poll_transmit(batch)
    }

    /// Puts a queue pair where `stop` says, after it has left the queue that `left` stands for.
    #[inline]
    fn requeue(&mut self, qpn: u32, stop: Stop, left: impl FnOnce(&mut Entry) -> &mut bool) {
        let Some(entry) = self.queue_pairs.get_mut(&qpn) else { return };
        *left(entry) = false;
        let (queue, is_queued) = match stop {
            Stop::Done => return,
            Stop::BatchFull => (&mut self.ready, &mut entry.is_ready),
            Stop::WindowFull(direction) => (
                &mut self.throttled[direction as usize],
                &mut entry.is_throttled[direction as usize],
            ),
        };
        if !std::mem::replace(is_queued, true) {
            queue.push_back(qpn);
        }
    }

    #[inline]
    fn transmit(&mut self, qpn: u32, batch: &mut Batch) -> Stop {
        let is_first =
            self.throttled.each_ref().map(|queue| queue.front().is_none_or(|&first| first == qpn));
        let mut stop = Stop::Done;
        self.with(qpn, |qp, shared| {
            stop = qp.transmit(shared, batch, is_first)?;
            Ok(())
        });
        stop
    }
}

/// Why `qp` takes no packet from `flow`, if it takes none.
#[inline]
fn refuse(qp: &QueuePair, port: usize, flow: Flow, is_unlike_ours: bool) -> Option<&'static str> {
    let QpAttributes { flow: ours, peer_is_software, .. } = qp.config.attributes;
    if !qp.is_receiving() {
        return Some("the queue pair is not yet in the state RTR, or has failed");
    }
    if !qp.config.init.is_reliable {
        return (port != qp.config.attributes.port).then_some("the queue pair is on another port");
    }
    let is_peer = flow.from.ip() == ours.to.ip()
        && flow.to.ip() == ours.from.ip()
        && !(peer_is_software && (is_unlike_ours || flow.from.port() != ours.to.port()));
    (!is_peer).then_some("its GIDs are not those that the queue pair was connected with")
}
