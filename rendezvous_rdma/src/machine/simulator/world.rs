//! The state of a simulated job.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use fastrand::Rng;
use tensorlane_base::Rank;
use tensorlane_cluster::coordination::{CallId, Rpc};
use tensorlane_memory_registry::Arena;
use tensorlane_tensor::BufferMut;
use tensorlane_transport::sim::{Network, Traits};
use tensorlane_transport::{Capabilities, Proofs};

use super::flow::Flow;
use crate::connection::{Config, Signal};
use crate::job::{Job, StagedRead};
use crate::key::Key;
use crate::machine::Machine;
use crate::parcel::{Parcel, Release, RemoteOffer};
use crate::protocol::pipelined::Pipeline;
use crate::protocol::stream::Outflow;
use crate::request::RequestId;

pub const RANKS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Waiting,
    Got(u32),
    /// Given up, refused for its shape, or short of memory.
    TookNothing,
    Failed,
}

pub enum Call {
    Receive(Flow, usize),
    /// From any rank. Its flow's source is known once it has matched.
    ReceiveAny(Flow),
    Send(Flow),
    Lookup(Key<'static>, Flow),
    Fetch(Flow),
}

/// A staged read, and the chunks that it has asked for.
pub struct Staging {
    pub read: StagedRead,
    pub chunks: VecDeque<(Range<usize>, Key<'static>, RequestId)>,
}

/// A send that is streaming, and the chunks that it has not had answers to.
pub struct Stream {
    pub outflow: Outflow<'static>,
    pub unanswered: VecDeque<RequestId>,
}

pub struct Node {
    pub machine: Machine,
    pub arena: Arena,
    pub calls: Vec<(RequestId, Call)>,
    /// The requests whose callbacks have yet to run, each of which holds a clone of its token.
    pub callbacks: BTreeMap<RequestId, Arc<()>>,
    pub views: Vec<(Flow, u32, Parcel, Release)>,
    pub leases: Vec<(Flow, RemoteOffer)>,
    pub canaries: VecDeque<BufferMut>,
    /// Sends that are being written, and how far each has got.
    pub pipelines: BTreeMap<Flow, (Pipeline<'static>, BufferMut, usize)>,
    pub streams: BTreeMap<Flow, Stream>,
    pub jobs: Vec<Job>,
    pub stagings: Vec<Staging>,
    /// Each with whether it has been cancelled.
    pub rpcs: Vec<(CallId, Rpc, bool)>,
}

pub enum News {
    Signal(Signal),
    Down,
}

/// How often a run has reached the cases that it is meant to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    pub tensors: usize,
    /// Receives that had some of their tensor from pipelined fragments.
    pub pipelined: usize,
    /// Streams that delivered their tensors, and ones that were repeated in case they had not.
    pub streams: usize,
    pub repeats: usize,
    /// Receives that were given up after they had matched.
    pub given_back: usize,
    pub staged_reads: usize,
    pub memory_jobs: usize,
    pub callbacks: usize,
    pub barriers: usize,
    pub values: usize,
    /// Outages and resets, and the changes of wire that came of them.
    pub network_faults: usize,
    pub reconnections: usize,
    pub fallbacks: usize,
    pub upgrades: usize,
}

pub struct World {
    pub rng: Rng,
    /// Shared memory, and then those that can break.
    pub networks: Vec<(Network, Traits)>,
    slow_from: usize,
    pub nodes: Vec<Option<Node>>,
    pub links: BTreeMap<(Rank, Rank), VecDeque<News>>,
    pub sent: BTreeMap<Flow, u32>,
    pub fates: BTreeMap<Flow, Vec<Fate>>,
    /// Whether anything has happened that excuses an error on the user's channel.
    pub faulty: bool,
    pub step: u64,
    /// The flows in which a tensor may have been overtaken: one was given back after a later receive
    /// had matched, or a wildcard took one.
    pub reordered: BTreeSet<Flow>,
    /// By rank, how many different barriers it has entered.
    pub barriers_entered: [u64; RANKS],
    /// By setter and key, the latest value.
    pub values: BTreeMap<(Rank, String), u8>,
    /// Each GPU tensor that is alive holds a clone.
    pub gpu_tensors: Arc<()>,
    pub coverage: Coverage,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let near = Traits { capabilities: Capabilities::SHM, reachable: rng.bool() };
        let both =
            [Capabilities { eager_limit: 1500, ..Capabilities::NIC }, Capabilities::tcp(2000)];
        let far = [&both[..1], &both[1..], &both][rng.usize(..3)].iter();
        let far = far.map(|&capabilities| Traits { capabilities, reachable: true });
        let network = |traits| (Network::new(rng.u64(..)), traits);
        let networks = Vec::from_iter([near].into_iter().chain(far).map(network));
        if seed % 4 >= 2 {
            networks.iter().for_each(|(network, _)| network.run_short_of_memory());
        }
        let mut world = Self {
            slow_from: if rng.bool() { 1024 } else { usize::MAX },
            rng,
            networks,
            nodes: Vec::new(),
            links: BTreeMap::new(),
            sent: BTreeMap::new(),
            fates: BTreeMap::new(),
            faulty: false,
            step: 1,
            reordered: BTreeSet::new(),
            barriers_entered: [0; RANKS],
            values: BTreeMap::new(),
            gpu_tensors: Arc::default(),
            coverage: Coverage::default(),
        };
        world.nodes = (0..RANKS).map(|rank| Some(world.start_node(rank))).collect();
        world
    }

    /// A new process with this rank.
    pub fn start_node(&self, rank: Rank) -> Node {
        let config = Config {
            rank,
            size: RANKS,
            offer_limit: 1024,
            send_window: usize::MAX,
            slow_from: self.slow_from,
            by_name: false,
            restarts: BTreeMap::new(),
            patience: Duration::from_secs(31),
            fruitless_wires: 100,
            proofs: Box::new(|_| Proofs { ours: [0; 32], theirs: [0; 32] }),
        };
        let arena = Arena::new(None, None, Waker::noop().clone());
        let providers =
            self.networks.iter().map(|(network, traits)| network.provider(rank, *traits));
        Node {
            machine: Machine::new(config, arena.clone(), providers.collect(), Vec::new()),
            arena,
            calls: Vec::new(),
            callbacks: BTreeMap::new(),
            views: Vec::new(),
            leases: Vec::new(),
            canaries: VecDeque::new(),
            pipelines: BTreeMap::new(),
            streams: BTreeMap::new(),
            jobs: Vec::new(),
            stagings: Vec::new(),
            rpcs: Vec::new(),
        }
    }

    pub fn announce_down(&mut self, rank: Rank) {
        for other in (0..RANKS).filter(|&other| other != rank) {
            self.links.entry((rank, other)).or_default().push_back(News::Down);
        }
    }
}
