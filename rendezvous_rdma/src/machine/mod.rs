//! The transfer protocol: a state machine with no sockets, threads or clock of its own.
//!
//! Calls and news of other ranks go in; [`Machine::poll`] moves whatever the providers have ready;
//! finished [`request`]s and [`Signal`]s for the cluster's links come out. No call blocks. Each file
//! here is one part of the machine.

mod board;
mod cancel;
mod circles;
mod close;
mod connect;
mod direct;
mod drafts;
mod enclosures;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod gpu;
mod loss;
mod musters;
mod peer;
mod publish;
mod questions;
mod reads;
mod receive;
pub mod request;
mod send;
#[cfg(test)]
mod simulator;
mod stalls;
mod steps;
mod table;
mod wildcards;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;

use compact_str::CompactString;
use foldhash::{HashMap, HashSet};
use tensorlane_base::{Error, Rank, Result, ensure, error};
use tensorlane_memory_registry::Arena;
use tensorlane_transport::{Event, MAX_MESSAGE, MessageBuffer, Proofs, Provider};

pub use self::board::Question;
pub use self::cancel::Receipt;
use self::connect::Protocol;
pub use self::connect::{Route, Signal};
pub use self::direct::{DIRECT_LIMIT, Polled};
use self::enclosures::Enclosures;
pub use self::musters::Enrolment;
use self::peer::{Peers, Undelivered};
pub use self::publish::{Publication, Set};
use self::questions::Questions;
pub use self::receive::fill;
use self::request::{InboxId, RequestId, Requests};
pub use self::stalls::Reported;
use self::steps::Steps;
use self::table::Table;
use self::wildcards::Wildcards;
use crate::key::{Key, StepId, check_name};
use crate::parcel::{Body, Item};
use crate::wire::{Incoming, Message, Names};

/// What a caller can wait for.
#[derive(Clone, Copy, Debug)]
pub enum Goal {
    Request(RequestId),
    Inbox(InboxId),
    /// The wire to this rank can take another tensor, or never will.
    Room(Rank),
    /// This rank has received enough for another tensor to fit the send window, or never will.
    CaughtUp(Rank),
    /// The transport to this rank is chosen, or never will be.
    Route(Rank),
    /// Rank 0 has answered this call, or never will.
    Answer(u64),
    /// The count of the user's sends that have let go of their memory has passed this.
    Release(u64),
    /// Nothing more is owed to anyone.
    Settled,
}

pub struct Config {
    pub rank: Rank,
    pub size: usize,
    pub offer_limit: usize,
    /// Whether the user named the transport.
    pub by_name: bool,
    pub proofs: Box<dyn Fn(Rank) -> Proofs + Send>,
    /// What this rank answers when asked for its devices.
    pub description: Vec<u8>,
}

/// A provider, and the regions that it has registered.
struct Lane {
    provider: Box<dyn Provider>,
    protocol: Protocol,
    registered: HashSet<u64>,
}

/// What a decoded message borrows from. It is taken out of the machine while one is handled.
#[repr(C, align(64))]
struct Inbound {
    message: MessageBuffer,
    names: Vec<Names>,
}

pub struct Machine {
    config: Config,
    arena: Arena,
    /// In order of preference.
    lanes: Vec<Lane>,
    /// How many of the first lanes have been tried. The rest need no polling.
    tried: usize,
    polls_sockets: bool,
    has_warned_of_fallback: bool,
    turn: usize,
    peers: Peers,
    pub requests: Requests,
    /// For every channel but the steps' and the errands'.
    table: Table,
    wildcards: Wildcards,
    /// Counts arrivals and posted receives together.
    clock: u64,
    /// Changes whenever memory that the user has sent may have been freed.
    releases: u64,
    /// How many tensors one rank may have yet to receive before a send of the user's waits.
    pub send_window: usize,
    steps: Steps,
    /// How to speak of each step that is a group of the user's.
    pub group_titles: HashMap<StepId, String>,
    enclosures: Enclosures,
    published: HashMap<CompactString, Publication>,
    /// By rank and lookup, the set and the version that it waits for.
    watchers: BTreeMap<(Rank, u64), (CompactString, u64)>,
    lookups: u64,
    pub gpu: gpu::State,
    pub questions: Questions,
    /// Peers with notices or a backlog to send.
    unflushed: Vec<Rank>,
    signals: VecDeque<(Rank, Signal)>,
    inbound: Option<Box<Inbound>>,
    outbound: Box<MessageBuffer>,
    /// There is work that no provider will announce.
    stirred: bool,
    closing: bool,
    undelivered: Undelivered,
    totals: Totals,
}

/// Of the tensors between this rank and others, the runtime's own messages among them.
#[derive(Clone, Copy, Default)]
struct Totals {
    bytes_sent: u64,
    bytes_received: u64,
    reads: u64,
}

impl Machine {
    pub fn new(config: Config, arena: Arena, providers: Vec<Box<dyn Provider>>) -> Self {
        let lane = |provider: Box<dyn Provider>| Lane {
            protocol: Protocol::of(provider.transport()),
            provider,
            registered: HashSet::default(),
        };
        let names = (0..config.size).map(|_| Names::default()).collect();
        Self {
            arena,
            lanes: providers.into_iter().map(lane).collect(),
            tried: 0,
            polls_sockets: false,
            has_warned_of_fallback: false,
            turn: 0,
            peers: Peers::new(config.size),
            requests: Requests::default(),
            table: Table::default(),
            wildcards: Wildcards::default(),
            clock: 1,
            releases: 0,
            send_window: usize::MAX,
            steps: Steps::new(config.rank),
            group_titles: HashMap::default(),
            enclosures: Enclosures::default(),
            published: HashMap::default(),
            watchers: BTreeMap::new(),
            lookups: 0,
            gpu: gpu::State::default(),
            questions: Questions::new(config.size),
            unflushed: Vec::new(),
            signals: VecDeque::new(),
            inbound: Some(Box::new(Inbound { message: [0; MAX_MESSAGE], names })),
            outbound: Box::new([0; MAX_MESSAGE]),
            stirred: false,
            closing: false,
            totals: Totals::default(),
            undelivered: Undelivered::default(),
            config,
        }
    }

    #[inline]
    pub fn is_met(&self, goal: Goal) -> bool {
        match goal {
            Goal::Request(id) => self.requests.is_done(id),
            Goal::Inbox(id) => self.requests.has_news(id),
            Goal::Room(rank) => self.has_room(rank),
            Goal::CaughtUp(rank) => !self.is_far_ahead(rank),
            Goal::Route(rank) => !self.is_negotiating(rank),
            Goal::Answer(call) => self.closing || self.questions.has_answer(call),
            Goal::Release(seen) => self.closing || self.releases != seen,
            Goal::Settled => self.is_settled(),
        }
    }

    /// Whether a poll may make a system call.
    #[inline]
    pub fn polls_sockets(&self) -> bool {
        self.polls_sockets
    }

    /// Does a bounded amount of work, and says whether there was any.
    #[inline]
    pub fn poll(&mut self) -> bool {
        self.poll_with(|_, _, _| false) != Polled::Idle
    }

    /// As `poll`, but `intercept` sees a message first and says whether it has dealt with it.
    #[inline(always)]
    fn poll_with(
        &mut self,
        mut intercept: impl FnMut(&mut Self, Rank, &Message<'_>) -> bool,
    ) -> Polled {
        let Some(mut inbound) = self.inbound.take() else { return Polled::Idle };
        let mut polled = Polled::Idle;
        for _ in 0..self.tried {
            self.turn = if self.turn + 1 < self.tried { self.turn + 1 } else { 0 };
            let lane = self.turn;
            let Inbound { message, names } = &mut *inbound;
            match self.lanes[lane].provider.poll(message) {
                None => continue,
                Some(Event::Message { peer, len }) => {
                    match Message::parse(&message[..len], &mut names[peer]) {
                        Some(message) if intercept(self, peer, &message) => {
                            polled = Polled::Taken;
                            break;
                        }
                        message => self.handle_message(peer, message),
                    }
                }
                Some(Event::Read { token, into, result }) => self.handle_read(token, into, result),
                Some(Event::Connected { peer }) => self.handle_connected(peer, lane),
                Some(Event::Failed { peer, error }) => self.handle_failed(peer, lane, error),
                Some(Event::Revoked { peer }) => self.handle_fenced(peer, lane),
                Some(Event::Busy) => {}
            }
            polled = Polled::Other;
            break;
        }
        self.inbound = Some(inbound);
        // A provider may have taken in more than it has given, and will not announce that again.
        self.stirred |= polled != Polled::Idle;
        // Notices wait for a moment with nothing to do, in case a message comes to carry them.
        if polled == Polled::Idle && !self.unflushed.is_empty() && self.flush() {
            return Polled::Other;
        }
        polled
    }

    #[inline]
    fn handle_message(&mut self, peer: Rank, message: Option<Message<'_>>) {
        if let Err(error) = self.obey(peer, message) {
            self.drop_peer(peer, error);
        }
    }

    fn obey(&mut self, peer: Rank, message: Option<Message<'_>>) -> Result<()> {
        let malformed = || error!(Internal, "it sent a malformed message");
        let message = message.ok_or_else(malformed)?;
        message.notices().try_for_each(|notice| self.handle_notice(peer, notice))?;
        match message.decode(peer).ok_or_else(malformed)? {
            Incoming::Item(key, item) => {
                if let Item::Tensor(_, Body::Offered(offer, _)) = item {
                    self.enclosures.arriving = Some((peer, offer));
                }
                let handled = self.handle_item(key, item);
                self.enclosures.arriving = None;
                return handled;
            }
            Incoming::Draft(key, header, written) => self.handle_draft(key, &header, written),
            Incoming::Lookup(key, wanted) => self.handle_lookup(key, wanted),
            Incoming::Request(key, offer, range) => self.handle_request(key, offer, range),
            Incoming::Abort(step, error) => self.abort_step(step, error.caused_by(peer), &[]),
            Incoming::Closing => self.handle_closing(peer),
            Incoming::Notices => {}
        }
        Ok(())
    }

    /// Has the providers announce their next event. Poll once more before sleeping.
    pub fn arm(&mut self) {
        self.stirred = false;
        self.lanes.iter_mut().for_each(|lane| lane.provider.arm());
    }

    /// Whether work has appeared, since the last `arm` or the last call, that only polling finds.
    #[inline]
    pub fn take_stirred(&mut self) -> bool {
        std::mem::take(&mut self.stirred)
    }

    pub fn wake_fds(&self) -> Vec<RawFd> {
        self.lanes.iter().filter_map(|lane| lane.provider.wake_fd()).collect()
    }

    pub fn control_fds(&self) -> Vec<RawFd> {
        self.lanes.iter().filter_map(|lane| lane.provider.control_fd()).collect()
    }

    /// Attends to the providers' rare events, and to regions that the arena has given up.
    pub fn handle_control(&mut self) {
        self.stirred = true;
        self.lanes.iter_mut().for_each(|lane| lane.provider.handle_control());
        self.deregister_retired();
    }

    fn deregister_retired(&mut self) {
        for region in self.arena.take_retired() {
            self.peers.iter_mut().for_each(|peer| _ = peer.exposed.remove(&region));
            for lane in &mut self.lanes {
                if lane.registered.remove(&region) {
                    lane.provider.deregister(region);
                }
            }
        }
    }

    /// Whether there is something for the cluster or a GPU to do.
    #[inline]
    pub fn has_work_for_others(&self) -> bool {
        self.signals.len() | self.gpu.errands.len() | self.gpu.jobs.len() != 0
    }

    /// The next message for the cluster to carry.
    #[inline]
    pub fn poll_signal(&mut self) -> Option<(Rank, Signal)> {
        self.signals.pop_front()
    }

    /// Makes one of the arena's regions known to a lane, on first use.
    #[inline]
    fn register(&mut self, lane: usize, region: u64) -> Result<()> {
        let Lane { provider, registered, .. } = &mut self.lanes[lane];
        if !registered.contains(&region) {
            let unknown = || error!(Internal, "region {region} is not in the arena");
            provider.register(&self.arena.region(region).ok_or_else(unknown)?)?;
            registered.insert(region);
        }
        Ok(())
    }

    /// Registers a region now with the lanes that are in use, and with others when they first are.
    pub fn register_early(&mut self, region: u64) -> Result<()> {
        self.check_rank(self.config.rank)?;
        let lanes = if self.config.by_name { vec![0] } else { self.peers.lanes_in_use() };
        lanes.into_iter().try_for_each(|lane| self.register(lane, region))
    }

    /// The providers' running totals, by `transport.name`.
    pub fn counters(&self) -> BTreeMap<String, u64> {
        let of = |Lane { provider, .. }: &Lane| {
            let transport = provider.transport();
            provider.counters().into_iter().map(move |(name, n)| (format!("{transport}.{name}"), n))
        };
        let Totals { bytes_sent, bytes_received, reads } = self.totals;
        let own =
            [("bytes_sent", bytes_sent), ("bytes_received", bytes_received), ("reads", reads)];
        self.lanes.iter().flat_map(of).chain(own.map(|(name, n)| (name.into(), n))).collect()
    }

    /// What every call checks first.
    #[inline]
    fn check(&self, key: Key<'_>) -> Result<()> {
        self.check_rank(key.peer)?;
        check_name(key.name)
    }

    #[inline]
    fn check_rank(&self, rank: Rank) -> Result<()> {
        let size = self.config.size;
        ensure!(rank < size, InvalidArgument, "there is no rank {rank} in a job of {size}");
        if self.closing { Err(closed()) } else { Ok(()) }
    }
}

pub fn closed() -> Error {
    error!(FailedPrecondition, "this rank has closed its world")
}
