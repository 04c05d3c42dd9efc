//! The machine's parts, and the routing of calls and events to them.

use std::collections::BTreeMap;
use std::time::Duration;

use tensorlane_base::{Error, ErrorKind, Rank, Result, ensure, error};
use tensorlane_cluster::coordination::{AbortEvent, Coordinator};
use tensorlane_memory_registry::{Arena, Home};
use tensorlane_tensor::{BufferMut, DType, Shape, Tensor, raw};
use tensorlane_transport::{Event, MAX_MESSAGE, MessageBuffer, Provider, Read};

use crate::by_rank::ByRank;
use crate::connection::{Config, Context, Handshake, Peers, Route, Signal};
use crate::held::Held;
use crate::job::{Job, MemoryDone, Purpose, StagedRead};
use crate::key::{Channel, Key, StepId, closed};
use crate::matching::{Queues, Receiver};
use crate::parcel::{Body, Item, Parcel};
use crate::protocol::read::Offering;
use crate::protocol::{Transfers, eager, pipelined, read, staged};
use crate::publish::Publisher;
use crate::request::{Outcome, RequestId, Stage};
use crate::wire::{Incoming, Message, Names, Outgoing};

/// A replacement that waits for the last connection of its rank to be removed.
#[derive(Default)]
pub(super) struct Succession {
    pub signals: Vec<Signal>,
    /// For how long the first of those has waited.
    pub waited: Duration,
}

pub struct Machine {
    pub transfers: Transfers,
    pub queues: Queues,
    pub(super) publisher: Publisher,
    coordinator: Coordinator,
    inbound: Option<Box<Inbound>>,
    pub(super) successions: BTreeMap<Rank, Succession>,
    /// The newcomers of which the cluster has yet to hear that this rank is ready for them.
    pub(super) ready: Vec<Rank>,
}

/// What a decoded message borrows from. It is taken out of the machine while one is handled.
#[repr(C, align(64))]
struct Inbound {
    message: MessageBuffer,
    names: ByRank<Names>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Polled {
    Idle,
    /// The caller has intercepted a message.
    Taken,
    /// Something else happened.
    Other,
}

impl Machine {
    /// `devices` is what this rank answers when asked for its devices.
    pub fn new(
        config: Config,
        arena: Arena,
        providers: Vec<Box<dyn Provider>>,
        devices: Vec<u8>,
    ) -> Self {
        let names = ByRank::new(config.size);
        Self {
            queues: Queues::new(config.rank),
            publisher: Publisher::default(),
            coordinator: Coordinator::new(
                config.rank,
                config.size,
                devices,
                config.restarts.clone(),
            ),
            successions: BTreeMap::new(),
            ready: Vec::new(),
            inbound: Some(Box::new(Inbound { message: [0; MAX_MESSAGE], names })),
            transfers: Transfers::new(Context::new(config, arena.clone(), providers), arena),
        }
    }

    #[inline(always)]
    pub fn receiver(&mut self) -> Receiver<'_> {
        Receiver { queues: &mut self.queues, transfers: &mut self.transfers }
    }

    pub fn publisher(&mut self) -> (&mut Publisher, Receiver<'_>) {
        (&mut self.publisher, Receiver { queues: &mut self.queues, transfers: &mut self.transfers })
    }

    /// The names that `rank` has sent.
    #[inline(always)]
    pub(super) fn names_from(&self, rank: Rank) -> Option<&Names> {
        self.inbound.as_ref()?.names.get(rank)
    }

    /// Forgets the names of `rank` if its connection has been removed, and those of any attached process
    /// whose has.
    pub(super) fn forget_names(&mut self, rank: Rank) {
        let peers = &self.transfers.peers;
        self.inbound.iter_mut().for_each(|it| forget_names(&mut it.names, peers, rank));
    }

    pub fn coordinator(&self) -> &Coordinator {
        &self.coordinator
    }

    /// Applies `action` to the coordinator, and acts on what comes of that.
    pub fn coordinate<T>(&mut self, action: impl FnOnce(&mut Coordinator) -> T) -> T {
        let result = action(&mut self.coordinator);
        while let Some(event) = self.coordinator.poll_event() {
            match event {
                AbortEvent::Warned(cause) => self.transfers.context.abort_cause = Some(cause),
                AbortEvent::Aborted(cause) => {
                    let ours = self.transfers.rank();
                    let all = (0..self.coordinator.size()).chain(self.transfers.peers.attached());
                    let others = Vec::from_iter(all.filter(|&rank| rank != ours));
                    others.into_iter().for_each(|rank| self.lose(rank, cause.clone()));
                    self.successions.clear();
                }
            }
        }
        while let Some((rank, message)) = self.coordinator.poll_transmit() {
            self.transfers.context.signals.push_back((rank, Signal::Coordination(message)));
        }
        result
    }

    /// Fails unless something can be sent under `key`.
    #[inline(always)]
    pub fn check_send(&self, key: Key<'_>) -> Result<()> {
        self.transfers.check_key(key)?;
        self.queues.check_channel(key.channel)
    }

    /// Sends another rank at most `INLINE_LIMIT` bytes.
    #[inline(always)]
    pub fn send_eager(
        &mut self,
        key: Key<'_>,
        dtype: DType,
        shape: &Shape,
        bytes: &[u8],
    ) -> Result<()> {
        self.check_send(key)?;
        let (connection, context) = self.transfers.reserve(key.peer)?;
        eager::send(connection, context, &key, dtype, shape, bytes);
        Ok(())
    }

    /// Offers a tensor that is ours to keep and, unless it goes to this rank, that the peer can read. If
    /// it `is_tracked` and its memory is still needed, gives a request that ends when it no longer is.
    #[inline]
    pub fn send_tensor(
        &mut self,
        key: Key<'_>,
        tensor: &Tensor,
        is_tracked: bool,
    ) -> Result<Option<RequestId>> {
        self.check_send(key)?;
        let peer = self.transfers.reserve(key.peer)?.0.id();
        if key.peer == self.transfers.rank() {
            let Parcel { header, buffer } = tensor.clone().into();
            return self
                .receiver()
                .handle_item(key, Item::Tensor(header, Body::Here(buffer)))
                .map(|()| None);
        }
        let offering = Offering::new(tensor.dtype(), raw::shape(tensor), raw::buffer(tensor));
        read::send_reserved(&mut self.transfers, peer, &key, offering, is_tracked)
    }

    /// Fails the step's present and future calls with `error`, here and on the ranks in `tell`.
    pub fn abort_step(&mut self, step: StepId, error: &Error, tell: &[Rank]) {
        for &rank in tell {
            if rank != self.transfers.rank()
                && self.transfers.check_rank(rank).is_ok()
                && let Ok(connection) =
                    self.transfers.peers.connect(&mut self.transfers.context, rank)
            {
                connection.post(&mut self.transfers.context, Outgoing::Abort(step, error));
            }
        }
        self.receiver().abort_step(step, error);
    }

    /// The route to another rank, or `None` while it is being chosen.
    pub fn route(&mut self, rank: Rank) -> Result<Option<Route>> {
        self.transfers.check_rank(rank)?;
        if rank == self.transfers.rank() {
            return Err(error!(InvalidArgument, "rank {rank} needs no transport to itself"));
        }
        let connection = self.transfers.peers.connect(&mut self.transfers.context, rank)?;
        match (connection.route(&self.transfers.context), connection.cause()) {
            (None, Some(cause)) => Err(cause.clone()),
            (route, _) => Ok(route),
        }
    }

    /// The running totals, with the providers' by `transport.name`.
    pub fn counters(&self) -> BTreeMap<String, u64> {
        let Context { totals, providers, .. } = &self.transfers.context;
        let own = [
            ("bytes_sent", totals.bytes_sent),
            ("bytes_received", totals.bytes_received),
            ("reads", totals.reads),
            ("bytes_read", totals.bytes_read),
            ("reconnections", totals.reconnections),
            ("fallbacks", totals.fallbacks),
            ("upgrades", totals.upgrades),
        ];
        providers.counters().chain(own.map(|(name, count)| (name.into(), count))).collect()
    }

    /// Does a bounded amount of work, and says whether there was any.
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.poll_with(|_, _, _| false) != Polled::Idle
    }

    /// As `poll`, but `intercept` sees a message first and says whether it has dealt with it.
    #[inline(always)]
    pub(super) fn poll_with(
        &mut self,
        mut intercept: impl FnMut(&mut Self, Rank, &Message<'_>) -> bool,
    ) -> Polled {
        let Some(mut inbound) = self.inbound.take() else { return Polled::Idle };
        let Inbound { message, names } = &mut *inbound;
        let polled = match self.transfers.context.providers.poll(message) {
            None => Polled::Idle,
            Some((provider, Event::Message { peer, len })) => {
                let is_member = peer < names.size();
                match Message::parse(&message[..len], names.get_or_default(peer)) {
                    // Any other message of an attached process's is checked first.
                    Some(message)
                        if (is_member || message.channel == Channel::User)
                            && intercept(self, peer, &message) =>
                    {
                        Polled::Taken
                    }
                    message => {
                        self.handle_message(provider, peer, message);
                        Polled::Other
                    }
                }
            }
            Some((provider, event)) => {
                self.handle_event(provider, event, names);
                Polled::Other
            }
        };
        self.inbound = Some(inbound);
        if polled != Polled::Idle {
            // A provider may have taken in more than it has given, and will not announce that again.
            self.transfers.context.needs_poll = true;
        } else if self.transfers.context.has_unflushed() && self.flush() {
            // Notices wait for a moment with nothing to do, in case a message comes to carry them.
            return Polled::Other;
        }
        polled
    }

    /// Sends all the notices and backlog that will go, and says whether anything happened.
    pub fn flush(&mut self) -> bool {
        let flushed = self.transfers.peers.flush(&mut self.transfers.context);
        flushed.unwrap_or_else(|(rank, error)| {
            self.drop_peer(rank, self.transfers.context.own_if_limit(error));
            true
        })
    }

    #[inline(never)]
    fn handle_event(&mut self, provider: usize, event: Event, names: &mut ByRank<Names>) {
        match event {
            Event::Read { token, into, result } => {
                self.handle_read(token, into, result);
                self.receiver().handle_chunk_reads();
            }
            Event::Revoked { peer } => {
                let Transfers { peers, context, .. } = &mut self.transfers;
                peers.handle_revoked(context, peer);
                forget_names(names, peers, peer);
            }
            Event::Message { .. } | Event::Busy => {}
            event => self.handle_wire_event(provider, event),
        }
    }

    #[inline]
    fn handle_message(&mut self, provider: usize, peer: Rank, message: Option<Message<'_>>) {
        if let Err(error) = self.dispatch(provider, peer, message) {
            self.drop_peer(peer, error);
        }
    }

    fn dispatch(
        &mut self,
        provider: usize,
        peer: Rank,
        message: Option<Message<'_>>,
    ) -> Result<()> {
        let malformed = || error!(Internal, "it sent a malformed message");
        let message = message.ok_or_else(malformed)?;
        message.notices().try_for_each(|notice| self.transfers.handle_notice(peer, notice))?;
        let incoming = message.decode(peer).ok_or_else(malformed)?;
        ensure!(
            peer < self.coordinator.size() || is_open_to_attached(&incoming),
            PermissionDenied,
            "it has attached, and sent what only the job's own ranks may"
        );
        match incoming {
            Incoming::Item(key, item) => {
                if let Item::Tensor(_, Body::Offered(offer)) = item {
                    self.transfers.payloads.set_arriving(Some((peer, offer.id)));
                }
                let handled = self.receiver().handle_item(key, item);
                self.transfers.payloads.set_arriving(None);
                return handled;
            }
            Incoming::Fragment(key, header, written) => {
                if let Some(id) = self.queues.next_receive(key) {
                    pipelined::receive_fragment(&mut self.transfers, id, peer, &header, written);
                }
            }
            Incoming::Chunk(key, header, chunk) => self.receiver().handle_chunk(key, header, chunk),
            Incoming::Repeat(key, header, stream, offer) => {
                return self.receiver().handle_repeat(key, header, stream, offer);
            }
            Incoming::Piece(label, body) => return self.receiver().handle_piece(peer, label, body),
            Incoming::Lookup(key, wanted) => {
                let (publisher, mut receiver) = self.publisher();
                publisher.handle_lookup(&mut receiver, key, wanted);
            }
            Incoming::Request(key, offer, range) => {
                staged::handle_request(&mut self.transfers, key, offer, range)
            }
            Incoming::Unmap(key, region) => staged::handle_unmap(&mut self.transfers, key, region),
            Incoming::Abort(step, error) => {
                self.receiver().abort_step(step, &error.caused_by(peer))
            }
            Incoming::Closing => {
                let Transfers { peers, context, .. } = &mut self.transfers;
                peers.of_rank_mut(peer).into_iter().for_each(|it| it.handle_closing(context));
                self.receiver().end_receives(peer);
            }
            Incoming::Notices => {}
            Incoming::Resume(count) => {
                self.on_wire(peer, |it, context| it.handle_resume(context, provider, count));
            }
        }
        Ok(())
    }

    #[inline]
    fn handle_read(&mut self, id: RequestId, into: BufferMut, result: Result<()>) {
        let Err(error) = result else {
            return self.receiver().after_read(id, |it| read::complete(it, id, into));
        };
        let Stage::Reading(reading) = &self.transfers.requests[id].stage else {
            unreachable!("it has no read")
        };
        let owner = reading.source.remote().expect("a provider reads a peer's memory").owner;
        if self.transfers.peers.get(owner).is_some() {
            // One of this process's limits, which is no fault of the peer's.
            if error.kind() == ErrorKind::ResourceExhausted {
                return self
                    .receiver()
                    .after_read(id, |it| read::leave_unread(it, id, into, error));
            }
            self.drop_peer(owner.rank, error.context("a read failed"));
        }
        self.receiver().after_read(id, |it| read::fail(it, id, into));
    }

    /// Takes in a message that the cluster has carried.
    pub fn handle_signal(&mut self, rank: Rank, signal: Signal) {
        let Some(signal) = self.hold_signal(rank, signal) else { return };
        let Transfers { peers, context, .. } = &mut self.transfers;
        context.needs_poll = true;
        match signal {
            _ if context.providers.is_closed() => {}
            Signal::Coordination(message) => self.coordinate(|it| it.handle_message(rank, message)),
            Signal::Handshake(round, step) => {
                if let Handshake::Address(..) | Handshake::Refused(..) = step {
                    // An error leaves the rank marked as gone, and has been told to it.
                    let _ = peers.connect(context, rank);
                }
                self.on_wire(rank, |connection, context| {
                    connection.repair(context, |it, context| it.handle_signal(context, round, step))
                });
            }
            Signal::Dropped(report) => {
                let error = Error::from(report);
                let why = format_args!("rank {rank} ended the connection: {error}");
                self.hang_up(rank, Error::new(error.kind(), why));
            }
        }
    }

    /// The cluster says that `rank` has gone. What it sent before that is still delivered.
    pub fn handle_down(&mut self, rank: Rank, error: Error) {
        self.transfers.context.needs_poll = true;
        self.coordinate(|it| it.handle_down(rank, &error));
        self.successions.remove(&rank);
        self.hang_up(rank, error);
        if rank >= self.coordinator.size() {
            self.transfers.context.newcomers.remove(&rank);
            self.forget_names(rank);
        }
    }

    /// Attends to the providers' rare events, and to regions that the arena has given up.
    pub fn handle_control(&mut self) {
        let Transfers { peers, context, .. } = &mut self.transfers;
        context.needs_poll = true;
        context.providers.each(|provider| provider.handle_control());
        peers.deregister_retired(context);
    }

    /// Goes on with whatever was waiting for a job.
    pub fn handle_memory_done(&mut self, MemoryDone { pins, purpose }: MemoryDone) {
        let transfers = &mut self.transfers;
        transfers.context.needs_poll = true;
        transfers.keep_pins(pins);
        match purpose {
            // Closing has ended every request.
            _ if transfers.context.providers.is_closed() => {}
            Purpose::Prefault | Purpose::Free(_) => {}
            Purpose::Expose(peer) => {
                transfers.peers.get(peer).into_iter().for_each(|it| it.handle_pinned())
            }
            Purpose::Read { id, into, segments } => {
                self.receiver().after_read(id, |it| {
                    read::post_prepared(it, Read { token: id, into, segments })
                });
                self.receiver().handle_chunk_reads();
            }
            Purpose::Copy { id, into, .. } => {
                self.receiver().after_read(id, |it| read::complete(it, id, into))
            }
            Purpose::Lend { reader, key, publication, .. } => {
                Publisher::lend(transfers, reader, key.get(), Ok(publication));
            }
            Purpose::LendCopy { reader, key, found, .. } => {
                Publisher::lend(transfers, reader, key.get(), found);
            }
        }
    }

    /// Says that a staged read's bytes have landed, or why they will not.
    pub fn handle_staged_read(
        &mut self,
        StagedRead { id, into, .. }: StagedRead,
        result: Result<()>,
    ) {
        if !self.transfers.context.providers.is_closed() {
            self.receiver().after_read(id, |transfers| match result {
                Ok(()) => read::complete(transfers, id, into),
                // No read of a provider's has failed, so the connection is as good as before.
                Err(error) => read::leave_unread(transfers, id, into, error),
            });
        }
    }

    /// Refuses new work from now on, and tells whoever waits for this rank that it will not come.
    pub fn begin_close(&mut self) {
        if std::mem::replace(&mut self.transfers.context.is_closing, true) {
            return;
        }
        self.coordinate(|it| it.begin_close(closed()));
        self.publisher = Publisher::default();
        self.receiver().close();
        let Transfers { peers, context, .. } = &mut self.transfers;
        peers.iter_mut().for_each(|connection| connection.tell_of_closing(context));
        context.needs_poll = true;
        context.providers.each(|provider| provider.begin_close());
    }

    /// Ends every connection, and reports the tensors that were not delivered. `why` is the reason
    /// to give for those that still might have been.
    pub fn finish_close(&mut self, why: Option<Error>) -> Result<()> {
        let why =
            why.map_or_else(closed, |why| why.context("it had not been received when closing"));
        let ranks = Vec::from_iter(self.transfers.peers.iter().map(|it| it.id().rank));
        ranks.into_iter().for_each(|rank| self.lose(rank, why.clone()));
        // Collect the reads that have just failed, and any revocation that is already there.
        self.handle_control();
        while self.poll() {}
        let transfers = &mut self.transfers;
        let pins = transfers.context.providers.close();
        transfers.context.jobs.extend((!pins.is_empty()).then_some(Job::Unpin(pins)));
        let reading =
            transfers.requests.iter().filter(|(_, it)| matches!(it.stage, Stage::Reading(_)));
        for id in Vec::from_iter(reading.map(|(id, _)| id)) {
            self.receiver().after_read(id, |it| it.finish(id, Outcome::Failed(closed(), None)));
        }
        self.transfers.context.undelivered.report()
    }

    /// Lets go of what is still on offer. Call it once the arena will reuse nothing, and drop the
    /// result with no lock held.
    ///
    /// A peer whose access has not been revoked may still read what it was offered. Unmapping a chunk
    /// here leaves its pages as they are, so only other memory has to be kept for good.
    pub fn take_offers(&mut self) -> Vec<Held> {
        let offers = self.transfers.peers.take_offers();
        for held in &offers {
            std::mem::forget(held.gpu_memory().cloned());
            let (buffer, tensors) = match held {
                Held::Host(buffer) => (buffer, &[][..]),
                Held::Set(manifest, set) => (manifest, &set.tensors[..]),
                Held::Loan(_) | Held::Gpu(_) => continue,
            };
            for buffer in tensors.iter().map(raw::buffer).chain([buffer]) {
                buffer.freeze_for_good();
                if self.transfers.arena.home(buffer.place()) != Some(Home::Chunk) {
                    std::mem::forget(buffer.clone());
                }
            }
        }
        offers
    }
}

fn forget_names(names: &mut ByRank<Names>, peers: &Peers, rank: Rank) {
    if peers.of_rank(rank).is_none() {
        names.get_mut(rank).map(std::mem::take);
    }
    if rank >= names.size() {
        names.attached.retain(|&rank, _| peers.of_rank(rank).is_some());
    }
}

/// Whether an attached process may send this. It has no part in the master's orders, in the steps of
/// graphs, or in the groups that the job's own ranks form among themselves.
#[inline(never)]
fn is_open_to_attached(incoming: &Incoming<'_>) -> bool {
    let channel = match incoming {
        Incoming::Item(key, _)
        | Incoming::Fragment(key, ..)
        | Incoming::Chunk(key, ..)
        | Incoming::Repeat(key, ..)
        | Incoming::Lookup(key, _)
        | Incoming::Request(key, ..)
        | Incoming::Unmap(key, _) => key.channel,
        Incoming::Piece(label, _) => Channel::Step(label.call.step),
        Incoming::Abort(step, _) => Channel::Step(*step),
        Incoming::Closing | Incoming::Notices | Incoming::Resume(_) => return true,
    };
    match channel {
        Channel::User | Channel::Publish(_) | Channel::Staging(_) => true,
        Channel::Step(step) => step.is_open_to_attached(),
        Channel::Control => false,
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.take_offers();
    }
}
