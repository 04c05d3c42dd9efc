//! A whole device as a state machine, with no socket and no clock: its queue pairs, whose turn it
//! is to send, and what has completed.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;
use tensorlane_base::{Error, ErrorKind, Rank, Result, error};

use super::batch::{Batch, MAX_SEGMENTS};
use super::icrc::{self, Flow};
use super::memory::Memory;
use super::pace::Pace;
use super::packet::{Body, Extent, Packet, Psn};
use super::requester::{Requester, Work};
use super::responder::{Message, Responder};
use crate::MessageBuffer;
use crate::rc::address::Fabric;
use crate::rc::device::{Completion, Numbers, Piece, Terms, Ticket};
use tensorlane_transport::not_registered;

pub struct Machine {
    pub shared: Shared,
    /// Our end of each peer's queue pair.
    numbers: HashMap<Rank, Numbers>,
    /// Those that are connected and have not failed, by our number.
    queues: HashMap<u32, Box<Queue>>,
    /// Queue pairs that may have packets to send, and those that wait for the pace, each in turn.
    ready: VecDeque<u32>,
    starved: VecDeque<u32>,
    /// The last packets of queue pairs that have ended.
    farewells: VecDeque<(SocketAddr, Packet<'static>)>,
    completions: VecDeque<(Rank, Completion, Vec<u8>)>,
    /// No queue pair has an earlier deadline.
    earliest: Option<Duration>,
}

/// What the queue pairs have in common.
pub struct Shared {
    /// The time since any fixed moment. The caller keeps it current.
    pub now: Duration,
    /// How long a request is tried.
    pub patience: Duration,
    pub memory: Memory,
    pub pace: Pace,
    pub counters: Counters,
}

/// All in packets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub packets: u64,
    pub retransmits: u64,
    pub duplicates: u64,
    pub out_of_order: u64,
    pub refused: u64,
}

/// Why a half of a queue pair has stopped adding to a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Done,
    /// The batch takes no more.
    More,
    /// The pace allows no more.
    Starved,
}

struct Queue {
    peer: Rank,
    address: SocketAddr,
    /// The peer is a socket like ours. A NIC varies its source port and its identification.
    is_ours: bool,
    requester: Requester,
    responder: Responder,
}

impl Machine {
    pub fn new(patience: Duration, receive_buffer: usize) -> Self {
        let (now, memory, counters) = Default::default();
        let shared = Shared { now, patience, memory, pace: Pace::new(receive_buffer), counters };
        let (numbers, queues, ready, starved, farewells, completions) = Default::default();
        Self { shared, numbers, queues, ready, starved, farewells, completions, earliest: None }
    }

    /// Says false if the queue pair's number is taken, or is one of the two for management.
    pub fn create(&mut self, peer: Rank, numbers: Numbers) -> bool {
        let is_free =
            numbers.queue > 1 && self.numbers.values().all(|it| it.queue != numbers.queue);
        if is_free {
            self.numbers.insert(peer, numbers);
        }
        is_free
    }

    pub fn connect(&mut self, peer: Rank, terms: &Terms) -> Result<()> {
        let ours = self.numbers.get(&peer).ok_or_else(|| error!(Internal, "no queue pair"))?;
        let port =
            if let Fabric::SoftRoce { port } = terms.path.fabric { Some(port) } else { None };
        let queue = Queue {
            peer,
            address: SocketAddr::new(terms.path.gid.to_canonical(), port.unwrap_or(super::PORT)),
            is_ours: port.is_some(),
            requester: Requester::new(Psn::new(ours.first_psn), terms),
            responder: Responder::new(terms),
        };
        self.queues.insert(ours.queue, Box::new(queue));
        Ok(())
    }

    pub fn destroy(&mut self, peer: Rank) {
        if let Some(numbers) = self.numbers.remove(&peer) {
            self.end(numbers.queue);
        }
        self.completions.push_back((peer, Completion::Destroyed, Vec::new()));
    }

    fn end(&mut self, number: u32) -> Option<Rank> {
        let queue = self.queues.remove(&number)?;
        self.shared.pace.expected -= queue.requester.expected();
        self.farewells.extend(queue.responder.word().map(|word| (queue.address, word)));
        Some(queue.peer)
    }

    #[cold]
    fn fail(&mut self, number: u32, error: Error) {
        if let Some(peer) = self.end(number) {
            self.completions.push_back((peer, Completion::Failed(error), Vec::new()));
        }
    }

    /// Fails the queue pairs to `address`, or all of them.
    #[cold]
    pub fn fail_at(&mut self, address: Option<SocketAddr>, error: &Error) {
        let hit = self.queues.iter().filter(|it| address.is_none_or(|to| it.1.address == to));
        for number in hit.map(|it| *it.0).collect::<Vec<_>>() {
            self.fail(number, error.clone());
        }
    }

    /// Applies `action` to a queue pair, and keeps the accounts. On a failed one, work is dropped.
    #[inline]
    fn with(&mut self, number: u32, action: impl FnOnce(&mut Queue, &mut Shared) -> Result<()>) {
        let Some(queue) = self.queues.get_mut(&number) else { return };
        let expected = queue.requester.expected();
        let outcome = action(queue, &mut self.shared);
        self.shared.pace.expected =
            self.shared.pace.expected + queue.requester.expected() - expected;
        if let Some(id) = queue.requester.done.take() {
            self.completions.push_back((queue.peer, Completion::Done(id), Vec::new()));
        }
        let deadlines = [self.earliest, queue.requester.deadline(), queue.responder.deadline()];
        self.earliest = deadlines.into_iter().flatten().min();
        if let Err(error) = outcome {
            self.shared.counters.refused += u64::from(error.kind() == ErrorKind::Internal);
            self.fail(number, error);
        }
    }

    /// As `with`, for an action that may leave packets to send.
    #[inline]
    fn stir(&mut self, number: u32, action: impl FnOnce(&mut Queue, &mut Shared) -> Result<()>) {
        let mut has_work = false;
        self.with(number, |queue, shared| {
            action(queue, shared)?;
            has_work = queue.requester.has_work() || queue.responder.has_work(shared.now);
            Ok(())
        });
        if has_work && !self.ready.contains(&number) {
            self.ready.push_back(number);
        }
    }

    /// # Safety
    ///
    /// As for [`Requester::post`].
    #[inline]
    unsafe fn post(&mut self, peer: Rank, ticket: Ticket, work: Work) {
        let Some(&Numbers { queue, .. }) = self.numbers.get(&peer) else { return };
        self.stir(queue, |queue, _| {
            // SAFETY: the caller's promise is passed on.
            unsafe { queue.requester.post(ticket, work) };
            Ok(())
        });
    }

    #[inline]
    pub fn send(&mut self, peer: Rank, ticket: Ticket, immediate: u32, message: &[u8]) {
        // SAFETY: a SEND has no destination here.
        unsafe { self.post(peer, ticket, Work::Send { immediate, message: message.to_vec() }) }
    }

    /// # Safety
    ///
    /// Nothing else may use the piece's destination until it is done or the queue pair is destroyed.
    #[inline]
    pub unsafe fn read(&mut self, peer: Rank, piece: &Piece) -> Result<()> {
        let &Piece { ticket, from, region, offset, len } = piece;
        let into = self.shared.memory.region(region).ok_or_else(|| not_registered(region))?.clone();
        crate::Span { region, offset, len }.within(into.bytes().len())?;
        let work = Work::Read { extent: Extent { from, len }, into, offset };
        // SAFETY: the destination lies in the region, and the caller vouches for the rest.
        unsafe { self.post(peer, ticket, work) };
        Ok(())
    }

    /// Takes in one datagram, from anyone.
    #[inline]
    pub fn handle_datagram(&mut self, flow: Flow, datagram: &[u8]) {
        let Some(Packet { queue: number, psn, body }) = self.admit(flow, datagram) else {
            self.shared.counters.refused += 1;
            return;
        };
        let mut arrival = None;
        self.stir(number, |queue, shared| match body {
            Body::Response { payload, .. } => queue.requester.handle_response(shared, psn, payload),
            Body::Acknowledge { syndrome, .. } => queue.requester.handle_ack(shared, psn, syndrome),
            request => {
                arrival = queue.responder.handle(shared, psn, request)?.map(|it| (queue.peer, it));
                Ok(())
            }
        });
        if let Some((peer, Message { immediate, bytes })) = arrival {
            let completion = Completion::Message { immediate, len: bytes.len() };
            self.completions.push_back((peer, completion, bytes));
        }
    }

    /// The packet, if it is whole and comes from the peer of the queue pair that it names.
    #[inline]
    fn admit<'a>(&self, flow: Flow, datagram: &'a [u8]) -> Option<Packet<'a>> {
        let (bytes, identification) = icrc::verify(flow, datagram)?;
        let packet = Packet::parse(bytes)?;
        let Queue { address, is_ours, .. } = **self.queues.get(&packet.queue)?;
        let is_as_we_send =
            flow.from.port() == address.port() && usize::from(identification) < MAX_SEGMENTS;
        (flow.from.ip() == address.ip() && (is_as_we_send || !is_ours)).then_some(packet)
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due, or earlier.
    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        self.earliest
    }

    #[inline]
    pub fn handle_timeout(&mut self) {
        if self.earliest.is_some_and(|deadline| deadline <= self.shared.now) {
            self.stir_timed(|queue, shared| queue.requester.handle_timeout(shared));
        }
    }

    /// Lets go of the ACKs that are held back, for a caller that is about to sleep.
    pub fn hurry(&mut self) {
        self.stir_timed(|queue, _| {
            queue.responder.hurry();
            Ok(())
        });
    }

    fn stir_timed(&mut self, action: fn(&mut Queue, &mut Shared) -> Result<()>) {
        if self.earliest.take().is_none() {
            return;
        }
        let is_timed = |it: &Queue| it.requester.deadline().or(it.responder.deadline()).is_some();
        let timed = self.queues.iter().filter(|it| is_timed(it.1)).map(|it| *it.0);
        let mut timed: smallvec::SmallVec<[u32; 16]> = timed.collect();
        // The order of a hash table would keep a simulation from repeating.
        timed.sort_unstable();
        timed.into_iter().for_each(|number| self.stir(number, action));
    }

    /// Fills an empty batch with the next packets for one peer. Says false if there are none.
    #[inline]
    pub fn poll_transmit(&mut self, batch: &mut Batch) -> bool {
        if let Some((to, packet)) = self.farewells.pop_front() {
            batch.flow.to = to;
            batch.push(&packet);
        }
        // Room in the pace goes to whoever has waited longest, and to nobody while that one waits.
        while batch.is_empty()
            && let Some(&number) = self.starved.front()
        {
            let turn = self.transmit(number, batch, true);
            if turn == Turn::Starved && batch.is_empty() {
                break;
            }
            self.starved.pop_front();
            self.requeue(number, turn);
        }
        while batch.is_empty()
            && let Some(number) = self.ready.pop_front()
        {
            let turn = self.transmit(number, batch, self.starved.is_empty());
            self.requeue(number, turn);
        }
        self.shared.counters.packets += batch.count() as u64;
        !batch.is_empty()
    }

    #[inline]
    fn requeue(&mut self, number: u32, turn: Turn) {
        let line = match turn {
            Turn::Done => return,
            Turn::More => &mut self.ready,
            Turn::Starved => &mut self.starved,
        };
        if !line.contains(&number) {
            line.push_back(number);
        }
    }

    /// Requests go first: they are few, and the peer has nothing to do without them.
    #[inline]
    fn transmit(&mut self, number: u32, batch: &mut Batch, may_read: bool) -> Turn {
        let mut turn = Turn::Done;
        self.with(number, |queue, shared| {
            batch.flow.to = queue.address;
            turn = queue.requester.transmit(shared, batch, may_read);
            if turn != Turn::More && queue.responder.transmit(shared, batch) == Turn::More {
                turn = Turn::More;
            }
            Ok(())
        });
        turn
    }

    #[inline]
    pub fn poll(&mut self, message: &mut MessageBuffer) -> Option<(Rank, Completion)> {
        let (peer, completion, bytes) = self.completions.pop_front()?;
        if let Completion::Message { len, .. } = completion {
            message[..len].copy_from_slice(&bytes);
            if let Some(queue) =
                self.numbers.get(&peer).and_then(|it| self.queues.get_mut(&it.queue))
            {
                queue.responder.undelivered -= 1;
            }
        }
        Some((peer, completion))
    }

    pub fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }
}
