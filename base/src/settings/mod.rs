//! Every `TENSORLANE_` variable. They are parsed in this module and nowhere else.

mod binding;
mod faults;
mod launchers;
mod parse;

use std::fmt::{self, Debug, Display};
use std::path::PathBuf;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

pub use self::binding::Binding;
pub use self::faults::Faults;
pub use self::launchers::{Exchange, Relay};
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
/// See [`Meeting::Launched::interface`].
pub const INTERFACE: &str = "TENSORLANE_INTERFACE";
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

/// The secret that admits a process to a job. It cannot be printed.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The secret's bytes, to key a proof with.
    pub fn expose(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Which job to join, and as whom.
#[derive(Clone, Debug)]
pub struct Job {
    /// This process's rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: usize,
    /// How the ranks find each other.
    pub meeting: Meeting,
    /// Where `tensorlane launch` hears which rank failed first.
    pub launcher: Option<String>,
}

/// How a rank learns where rank 0 listens, and the job's secret.
#[derive(Clone, Debug)]
pub enum Meeting {
    /// It has been told.
    Given {
        /// Rank 0's `host:port`.
        address: String,
        /// The job's secret.
        secret: Secret,
    },
    /// Rank 0 chooses both, and tells the others by what their launcher offers.
    Launched {
        /// What it offers.
        exchange: Exchange,
        /// Whether it says that all ranks are on one host.
        on_one_host: bool,
        /// The network interface at which rank 0 is to be reached.
        interface: Option<String>,
    },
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
    /// The transport that was asked for by name, or `None` to choose for each peer.
    pub transport: Option<Transport>,
    /// Silence after which a rank counts as dead.
    pub peer_timeout: Duration,
    /// How long to wait for every rank to start.
    pub join_timeout: Duration,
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
            transport: None,
            peer_timeout: Duration::from_secs(30),
            join_timeout: Duration::from_secs(120),
            arena_limit: None,
            gpu_limit: None,
            stages_gpu: false,
            offer_limit: 1_000_000,
            dump_limit: 16 << 30,
            interface: None,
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

    /// How long a transport tries a peer that does not answer. It is longer than the peer timeout,
    /// so that a rank that is wholly silent is reported as that.
    pub fn patience(&self) -> Duration {
        self.peer_timeout + Duration::from_secs(1)
    }
}

#[cfg(test)]
mod tests;
