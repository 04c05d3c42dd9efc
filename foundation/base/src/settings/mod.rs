//! Every `TENSORLANE_` variable. They are parsed in this module and nowhere else.

mod binding;
mod env;
mod faults;
mod job;
mod launchers;
mod names;
mod network;
mod transport;
mod values;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ipnet::IpNet;
use tracing::level_filters::LevelFilter;

pub use self::binding::Binding;
pub use self::faults::Faults;
pub use self::job::{
    Broadcast, Duplicate, Exchange, Job, Meeting, PmiServer, Relay, Secret, Store, host_and_port,
};
pub use self::launchers::ancestry;
pub use self::names::*;
pub use self::network::{Addresses, Ports};
pub use self::transport::{Transport, parse_transport};
use self::values::TIMEOUTS;
pub use self::values::{GpuPolicy, parse_bytes, parse_duration, parse_mtu};
use crate::Rank;
pub use crate::show::show_bytes;

/// Which RDMA devices to use, and how. Whatever is not set is chosen automatically.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rdma {
    /// The devices, by name.
    pub devices: Vec<String>,
    /// The devices to prefer if none is named. They come from the host's topology, not from a
    /// variable.
    pub nearest: Vec<String>,
    /// The devices that share a PCIe switch with the rank's GPU, if the topology says where that is.
    pub beside_gpu: Option<Vec<String>>,
    /// The port of each device.
    pub port: Option<u8>,
    /// The index of the source address in the port's GID table.
    pub gid_index: Option<u8>,
    /// The source address must be in one of these, unless there are none.
    pub subnets: Vec<IpNet>,
    /// How many queue pairs a pair of ranks has between two ports.
    pub queue_pairs: Option<usize>,
    /// The partition key.
    pub pkey: Option<u16>,
    /// InfiniBand's service level, or a VLAN's priority.
    pub service_level: u8,
    /// The IP header's traffic class.
    pub traffic_class: Option<u8>,
    /// The largest path MTU to use, in bytes.
    pub mtu: usize,
}

impl Default for Rdma {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            nearest: Vec::new(),
            beside_gpu: None,
            port: None,
            gid_index: None,
            subnets: Vec::new(),
            queue_pairs: None,
            pkey: None,
            service_level: 0,
            traffic_class: None,
            mtu: 4096,
        }
    }
}

/// Fault injection and packet capture for `soft-roce`.
#[derive(Clone, Debug, Default)]
pub struct SoftRoce {
    /// The faults to inject into the packets that this rank sends.
    pub faults: Option<Faults>,
    /// Where to record packets. Each rank puts its number in the file's name.
    pub pcap: Option<PathBuf>,
}

/// All of a rank's settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The job, or `None` for a world of one.
    pub job: Option<Job>,
    /// Whether `RANK` and `WORLD_SIZE` come from a launcher that encloses the one of
    /// [`job`](Self::job).
    pub inherits_torch_rank: bool,
    /// The variables that are set. The other settings have their defaults.
    pub given: BTreeSet<&'static str>,
    /// The transport that was asked for by name, or `None` to choose for each peer.
    pub transport: Option<Transport>,
    /// How long a peer may be silent before it counts as dead.
    pub peer_timeout: Duration,
    /// See the method of this name.
    pub link_timeout: Option<Duration>,
    /// How long to wait for every rank to start.
    pub join_timeout: Duration,
    /// The variable or argument that set the join timeout, for error messages.
    pub join_timeout_source: &'static str,
    /// The most registered memory, or `None` for the size of the machine's memory.
    pub arena_limit: Option<usize>,
    /// The CUDA ordinal of the rank's GPU, or `None` for the one that its program seems to use.
    pub gpu: Option<usize>,
    /// `LOCAL_RANK`, by which programs choose their GPU.
    pub local_rank: Option<usize>,
    /// The most of its GPU's memory that a rank takes, or `None` for all.
    pub gpu_limit: Option<usize>,
    /// When GPU tensors are staged through host memory though a direct path exists.
    pub gpu_path: GpuPolicy,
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
    /// How long a waiting thread busy-polls before it starts to yield its core.
    pub spin: Duration,
    /// How many threads share a large copy, or `None` to go by the rank's own cores.
    pub copy_threads: Option<usize>,
    /// Which resources the rank is bound to.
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
            link_timeout: None,
            join_timeout: Duration::from_secs(120),
            join_timeout_source: JOIN_TIMEOUT,
            arena_limit: None,
            gpu: None,
            local_rank: None,
            gpu_limit: None,
            gpu_path: GpuPolicy::Auto,
            offer_limit: 1_000_000,
            dump_limit: 16 << 30,
            interface: None,
            ports: Ports::default(),
            log: LevelFilter::OFF,
            max_read: 1 << 30,
            spin: Duration::from_micros(50),
            copy_threads: None,
            bind: Binding::ALL,
            visible_gpus: None,
            rdma: Rdma::default(),
            soft_roce: SoftRoce::default(),
        }
    }
}

impl Settings {
    /// Leaves the process's CPU mask alone, unless [`BIND`] is set. PyTorch sizes its thread pools
    /// before it joins, and its data loaders inherit the mask.
    pub fn keep_cpu_mask(&mut self) {
        self.bind.cores &= self.given.contains(BIND);
    }

    /// Replaces the job with one of `size` ranks that bootstrap through the program's own `store`,
    /// which is at `address`.
    pub fn bootstrap_with_store(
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

    /// Replaces the job with one of `size` ranks that meet through a collective of the program's. The
    /// CPU mask stays the program's, since it has placed its ranks already.
    pub fn bootstrap_with_collective(&mut self, rank: Rank, size: usize) {
        static HAS_CAPTURED: AtomicBool = AtomicBool::new(false);
        // A capture is named after its rank, and two devices cannot write one.
        let is_launchers_rank = self.job.as_ref().is_none_or(|job| job.rank == rank);
        if !is_launchers_rank || HAS_CAPTURED.swap(true, Ordering::Relaxed) {
            self.soft_roce.pcap = None;
        }
        self.keep_cpu_mask();
        self.job = Some(Job::new(rank, Some(size), Meeting::Supplied));
    }

    /// Suits the settings to a process that attaches to a running job. That job answers at once or never,
    /// and this process may have one of its own.
    pub fn attach(&mut self) {
        const TIMEOUT: Duration = Duration::from_secs(10);
        self.job = None;
        self.soft_roce.pcap = None;
        self.bind.cores = false;
        if !self.given.contains(JOIN_TIMEOUT) {
            self.join_timeout = TIMEOUT;
        }
    }

    /// Sets the join timeout on behalf of `source`, unless [`JOIN_TIMEOUT`] is set to less.
    pub fn join_within(&mut self, timeout: Duration, source: &'static str) {
        if timeout < self.join_timeout || !self.given.contains(JOIN_TIMEOUT) {
            self.join_timeout = timeout.clamp(*TIMEOUTS.start(), *TIMEOUTS.end());
            self.join_timeout_source = source;
        }
    }

    /// How long a queue pair or a TCP stream may go unanswered before another takes its place.
    pub fn link_timeout(&self) -> Duration {
        let by_peer_timeout =
            || (self.peer_timeout / 8).clamp(Duration::from_millis(500), Duration::from_secs(4));
        self.link_timeout.unwrap_or_else(by_peer_timeout)
    }

    /// How long a pair keeps trying to connect, or to connect again. It exceeds the peer timeout, so
    /// that a silent rank is reported as dead and not as a transport failure.
    pub fn transport_timeout(&self) -> Duration {
        self.peer_timeout + Duration::from_secs(1)
    }
}

#[cfg(test)]
mod tests;
