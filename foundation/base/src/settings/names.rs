//! The names of the environment variables, and the limit on a job's size.

/// This process's rank.
pub const RANK: &str = "TENSORLANE_RANK";
/// The number of ranks.
pub const SIZE: &str = "TENSORLANE_SIZE";
/// Rank 0's `host:port`.
pub const ADDR: &str = "TENSORLANE_ADDR";
/// The job's secret.
pub const SECRET: &str = "TENSORLANE_SECRET";
/// See [`Job::launcher`](super::Job::launcher).
pub const LAUNCHER: &str = "TENSORLANE_LAUNCHER";
/// See [`Settings::interface`](super::Settings::interface).
pub const INTERFACE: &str = "TENSORLANE_INTERFACE";
/// See [`Settings::ports`](super::Settings::ports).
pub const PORTS: &str = "TENSORLANE_PORTS";
/// The folder of an [`Exchange::File`](super::Exchange::File).
pub const SHARED_DIR: &str = "TENSORLANE_SHARED_DIR";
/// See [`Settings::transport`](super::Settings::transport).
pub const TRANSPORT: &str = "TENSORLANE_TRANSPORT";
/// See [`Settings::peer_timeout`](super::Settings::peer_timeout).
pub const PEER_TIMEOUT: &str = "TENSORLANE_PEER_TIMEOUT";
/// See [`Settings::link_timeout`](super::Settings::link_timeout).
pub const LINK_TIMEOUT: &str = "TENSORLANE_LINK_TIMEOUT";
/// See [`Settings::join_timeout`](super::Settings::join_timeout).
pub const JOIN_TIMEOUT: &str = "TENSORLANE_JOIN_TIMEOUT";
/// See [`Settings::arena_limit`](super::Settings::arena_limit).
pub const ARENA_LIMIT: &str = "TENSORLANE_ARENA_LIMIT";
/// See [`Settings::gpu`](super::Settings::gpu).
pub const GPU: &str = "TENSORLANE_GPU";
/// See [`Settings::gpu_limit`](super::Settings::gpu_limit).
pub const GPU_LIMIT: &str = "TENSORLANE_GPU_LIMIT";
/// See [`Settings::gpu_path`](super::Settings::gpu_path).
pub const GPU_PATH: &str = "TENSORLANE_GPU_PATH";
/// See [`Settings::offer_limit`](super::Settings::offer_limit).
pub const OFFER_LIMIT: &str = "TENSORLANE_OFFER_LIMIT";
/// See [`Settings::dump_limit`](super::Settings::dump_limit).
pub const DUMP_LIMIT: &str = "TENSORLANE_DUMP_LIMIT";
/// See [`Settings::log`](super::Settings::log).
pub(super) const LOG: &str = "TENSORLANE_LOG";
/// See [`Settings::max_read`](super::Settings::max_read).
pub(super) const MAX_READ: &str = "TENSORLANE_MAX_READ";
/// See [`Settings::spin`](super::Settings::spin).
pub(super) const SPIN: &str = "TENSORLANE_SPIN";
/// See [`Settings::copy_threads`](super::Settings::copy_threads).
pub(super) const COPY_THREADS: &str = "TENSORLANE_COPY_THREADS";
/// See [`Settings::bind`](super::Settings::bind).
pub const BIND: &str = "TENSORLANE_BIND";
/// See [`Rdma::devices`](super::Rdma::devices).
pub const RDMA_DEVICE: &str = "TENSORLANE_RDMA_DEVICE";
/// See [`Rdma::port`](super::Rdma::port).
pub const RDMA_PORT: &str = "TENSORLANE_RDMA_PORT";
/// See [`Rdma::gid_index`](super::Rdma::gid_index).
pub const RDMA_GID_INDEX: &str = "TENSORLANE_RDMA_GID_INDEX";
/// See [`Rdma::subnets`](super::Rdma::subnets).
pub const RDMA_SUBNET: &str = "TENSORLANE_RDMA_SUBNET";
/// See [`Rdma::queue_pairs`](super::Rdma::queue_pairs).
pub const RDMA_QUEUE_PAIRS: &str = "TENSORLANE_RDMA_QUEUE_PAIRS";
/// See [`Rdma::pkey`](super::Rdma::pkey).
pub const RDMA_PKEY: &str = "TENSORLANE_RDMA_PKEY";
/// See [`Rdma::service_level`](super::Rdma::service_level).
pub(super) const RDMA_SERVICE_LEVEL: &str = "TENSORLANE_RDMA_SERVICE_LEVEL";
/// See [`Rdma::traffic_class`](super::Rdma::traffic_class).
pub(super) const RDMA_TRAFFIC_CLASS: &str = "TENSORLANE_RDMA_TRAFFIC_CLASS";
/// See [`Rdma::mtu`](super::Rdma::mtu).
pub const RDMA_MTU: &str = "TENSORLANE_RDMA_MTU";
/// See [`SoftRoce::faults`](super::SoftRoce::faults).
pub const SOFT_ROCE_FAULTS: &str = "TENSORLANE_SOFT_ROCE_FAULTS";
/// See [`SoftRoce::pcap`](super::SoftRoce::pcap).
pub const SOFT_ROCE_PCAP: &str = "TENSORLANE_SOFT_ROCE_PCAP";
/// What `tensorlane soft-roce` tells the library that it preloads, which alone reads it.
pub const SOFT_ROCE_DEVICE: &str = "TENSORLANE_SOFT_ROCE_DEVICE";

/// The most queue pairs between two ports, for one pair of ranks.
pub const MAX_QUEUE_PAIRS: usize = 16;

/// The most ranks in one job.
pub const MAX_RANKS: usize = 1 << 16;
