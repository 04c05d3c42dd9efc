//! Every `TENSORLANE_` variable. They are parsed in this module and nowhere else.

mod binding;
mod faults;
mod job;
mod launchers;
mod network;
mod parse;

use std::collections::BTreeSet;
use std::fmt::{self, Debug, Display};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

pub use self::binding::Binding;
pub use self::faults::Faults;
pub use self::job::{Exchange, Job, Meeting, PmiServer, Relay, Secret, Store, host_and_port};
pub use self::launchers::ancestry;
pub use self::network::{Addresses, Ports};
use self::parse::TIMEOUTS;
pub use self::parse::{parse_bytes, parse_transport};
pub use crate::show::show_bytes;
use crate::{Rank, Result};

/// This process's rank.
pub const RANK: &str = "TENSORLANE_RANK";
/// The number of ranks.
pub const SIZE: &str = "TENSORLANE_SIZE";
/// Rank 0's `host:port`.
pub const ADDR: &str = "TENSORLANE_ADDR";
/// The job's secret.
pub const SECRET: &str = "TENSORLANE_SECRET";
/// See [`Job::launcher`].
pub const LAUNCHER: &str = "TENSORLANE_LAUNCHER";
/// See [`Settings::interface`].
pub const INTERFACE: &str = "TENSORLANE_INTERFACE";
/// See [`Settings::ports`].
pub const PORTS: &str = "TENSORLANE_PORTS";
/// The folder of an [`Exchange::File`].
pub const SHARED_DIR: &str = "TENSORLANE_SHARED_DIR";
/// See [`Settings::transport`].
pub const TRANSPORT: &str = "TENSORLANE_TRANSPORT";
/// See [`Settings::peer_timeout`].
pub const PEER_TIMEOUT: &str = "TENSORLANE_PEER_TIMEOUT";
/// See [`Settings::join_timeout`].
pub const JOIN_TIMEOUT: &str = "TENSORLANE_JOIN_TIMEOUT";
/// See [`Settings::arena_limit`].
pub const ARENA_LIMIT: &str = "TENSORLANE_ARENA_LIMIT";
/// See [`Settings::gpu_limit`].
pub const GPU_LIMIT: &str = "TENSORLANE_GPU_LIMIT";
/// See [`Settings::stages_gpu`].
pub const GPU_PATH: &str = "TENSORLANE_GPU_PATH";
/// See [`Settings::offer_limit`].
pub const OFFER_LIMIT: &str = "TENSORLANE_OFFER_LIMIT";
/// See [`Settings::dump_limit`].
pub const DUMP_LIMIT: &str = "TENSORLANE_DUMP_LIMIT";
/// See [`Settings::log`].
const LOG: &str = "TENSORLANE_LOG";
/// See [`Settings::max_read`].
const MAX_READ: &str = "TENSORLANE_MAX_READ";
/// See [`Settings::spin`].
const SPIN: &str = "TENSORLANE_SPIN";
/// See [`Settings::bind`].
pub const BIND: &str = "TENSORLANE_BIND";
/// See [`Rdma::devices`].
pub const RDMA_DEVICE: &str = "TENSORLANE_RDMA_DEVICE";
/// See [`Rdma::port`].
pub const RDMA_PORT: &str = "TENSORLANE_RDMA_PORT";
/// See [`Rdma::gid_index`].
pub const RDMA_GID_INDEX: &str = "TENSORLANE_RDMA_GID_INDEX";
/// See [`Rdma::pkey`].
pub const RDMA_PKEY: &str = "TENSORLANE_RDMA_PKEY";
/// See [`Rdma::service_level`].
const RDMA_SERVICE_LEVEL: &str = "TENSORLANE_RDMA_SERVICE_LEVEL";
/// See [`Rdma::traffic_class`].
const RDMA_TRAFFIC_CLASS: &str = "TENSORLANE_RDMA_TRAFFIC_CLASS";
/// See [`Rdma::mtu`].
pub const RDMA_MTU: &str = "TENSORLANE_RDMA_MTU";
/// See [`SoftRoce::faults`].
pub const SOFT_ROCE_FAULTS: &str = "TENSORLANE_SOFT_ROCE_FAULTS";
/// See [`SoftRoce::pcap`].
pub const SOFT_ROCE_PCAP: &str = "TENSORLANE_SOFT_ROCE_PCAP";

/// The most ranks in one job.
pub const MAX_RANKS: usize = 1 << 16;

/// A way of moving bytes between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, within one host.
    Shm,
    /// InfiniBand or RoCE, through libibverbs.
    Verbs,
    /// TCP.
    Tcp,
    /// RoCEv2 in user space.
    SoftRoce,
}

impl Transport {
    /// The name used in settings, flags and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
            Self::SoftRoce => "soft-roce",
        }
    }
}

impl Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What to use of a machine's RDMA devices. Whatever is not set is chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rdma {
    /// The devices, by name.
    pub devices: Vec<String>,
    /// Those to prefer if none is named. No variable sets this: it is the rank's share of its host.
    pub nearest: Vec<String>,
    /// The port of each device.
    pub port: Option<u8>,
    /// The source address's place in the port's GID table.
    pub gid_index: Option<u8>,
    /// The partition key.
    pub pkey: Option<u16>,
    /// InfiniBand's service level, or a VLAN's priority.
    pub service_level: u8,
    /// The IP header's traffic class.
    pub traffic_class: u8,
    /// The most payload in a packet, if the ports allow more.
    pub mtu: usize,
}

impl Default for Rdma {
    fn default() -> Self {
        let (devices, nearest, port, gid_index, pkey, service_level, traffic_class) =
            Default::default();
        Self { devices, nearest, port, gid_index, pkey, service_level, traffic_class, mtu: 4096 }
    }
}

/// Ways to test and watch a job on `soft-roce`.
#[derive(Clone, Debug, Default)]
pub struct SoftRoce {
    /// What to do to the packets that this rank sends.
    pub faults: Option<Faults>,
    /// Where to record packets. Each rank puts its number in the file's name.
    pub pcap: Option<PathBuf>,
}

/// All of a rank's settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The job, or `None` for a world of one.
    pub job: Option<Job>,
    /// Whether `RANK` and `WORLD_SIZE` are set, but by a launcher around that of [`job`](Self::job).
    pub inherits_torch_rank: bool,
    /// The variables that are set. The other settings have their defaults.
    pub given: BTreeSet<&'static str>,
    /// The transport that was asked for by name, or `None` to choose for each peer.
    pub transport: Option<Transport>,
    /// Silence after which a rank counts as dead.
    pub peer_timeout: Duration,
    /// How long to wait for every rank to start.
    pub join_timeout: Duration,
    /// What set that, as errors name it.
    pub join_timeout_source: &'static str,
    /// The most registered memory, or `None` for the size of the machine's memory.
    pub arena_limit: Option<usize>,
    /// The most of its GPU's memory that a rank takes, or `None` for all.
    pub gpu_limit: Option<usize>,
    /// Whether GPU tensors go through host memory even where they need not.
    pub stages_gpu: bool,
    /// The most tensors sent to one rank and not yet received by it.
    pub offer_limit: usize,
    /// The most bytes that the debugger writes to files for one sink, or for one client's session.
    pub dump_limit: usize,
    /// The network interface at which rank 0 is to be reached, if it chooses its address.
    pub interface: Option<String>,
    /// The ports on which the rank may listen.
    pub ports: Ports,
    /// Which events the command writes to standard error.
    pub log: LevelFilter,
    /// The most bytes that one read moves; larger tensors take several.
    pub max_read: usize,
    /// How long a waiting thread polls before it starts to give up its core.
    pub spin: Duration,
    /// What is held to the rank's share of its host.
    pub bind: Binding,
    /// The entries of `CUDA_VISIBLE_DEVICES`, if that is set.
    pub visible_gpus: Option<Vec<String>>,
    /// For the RDMA transports.
    pub rdma: Rdma,
    /// For `soft-roce` alone.
    pub soft_roce: SoftRoce,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            job: None,
            inherits_torch_rank: false,
            given: BTreeSet::new(),
            transport: None,
            peer_timeout: Duration::from_secs(30),
            join_timeout: Duration::from_secs(120),
            join_timeout_source: JOIN_TIMEOUT,
            arena_limit: None,
            gpu_limit: None,
            stages_gpu: false,
            offer_limit: 1_000_000,
            dump_limit: 16 << 30,
            interface: None,
            ports: Ports::default(),
            log: LevelFilter::OFF,
            max_read: 1 << 30,
            spin: Duration::from_micros(50),
            bind: Binding::ALL,
            visible_gpus: None,
            rdma: Rdma::default(),
            soft_roce: SoftRoce::default(),
        }
    }
}

impl Settings {
    /// Reads this process's environment. Also gives a warning for each misspelt variable.
    pub fn from_env() -> Result<(Self, Vec<String>)> {
        Self::parse(std::env::vars_os())
    }

    /// Leaves the process's CPU mask alone, unless [`BIND`] is set. PyTorch sizes its thread pools
    /// before it joins, and its data loaders inherit the mask.
    pub fn spare_cpu_mask(&mut self) {
        self.bind.cores &= self.given.contains(BIND);
    }

    /// Makes the job that of the `size` ranks that share a program's own `store`, which is at `address`.
    pub fn meet_through(
        &mut self,
        store: Arc<dyn Store + Send + Sync>,
        address: Option<String>,
        rank: Rank,
        size: usize,
    ) {
        let is_launchers = self.job.as_ref().is_some_and(|job| {
            let Meeting::Launched { exchange, .. } = &job.meeting else { return false };
            let Exchange::TcpStore { address: master, .. } = exchange else { return false };
            address.as_ref() == Some(master) && job.rank == rank && job.size == Some(size)
        });
        let exchange = Exchange::Relay(Relay { store, address, is_launchers });
        let on_one_host = std::env::var("LOCAL_WORLD_SIZE").is_ok_and(|it| it == size.to_string());
        self.job = Some(Job::new(rank, Some(size), Meeting::Launched { exchange, on_one_host }));
    }

    /// Gives joining the `timeout` that `source` asks for, unless [`JOIN_TIMEOUT`] is set to less.
    pub fn join_within(&mut self, timeout: Duration, source: &'static str) {
        if timeout < self.join_timeout || !self.given.contains(JOIN_TIMEOUT) {
            self.join_timeout = timeout.clamp(*TIMEOUTS.start(), *TIMEOUTS.end());
            self.join_timeout_source = source;
        }
    }

    /// How long a transport tries a peer that does not answer. It is longer than the peer timeout,
    /// so that a rank that is wholly silent is reported as that.
    pub fn patience(&self) -> Duration {
        self.peer_timeout + Duration::from_secs(1)
    }
}

#[cfg(test)]
mod tests;
