//! What a provider can do. The layers above choose by this, and never by a transport's name.

use serde::{Deserialize, Serialize};

/// The largest eager payload on a NIC. Up to here, two copies cost less than a read's round trip.
pub const NIC_EAGER_LIMIT: usize = 8 << 10;

/// Providers of one family can connect to each other. Ranks try the families in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    /// Shared memory.
    Shm,
    /// InfiniBand's reliable connections, from a NIC or from software.
    Rdma,
    /// libfabric's reliable datagrams.
    Ofi,
    /// TCP streams.
    Tcp,
}

/// A provider's abilities, which are the same for all its peers and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Which providers it can connect to.
    pub family: Family,
    /// It maps a peer's regions, so their bytes can be used in place. Such a peer is on this host.
    pub maps_peer_memory: bool,
    /// Peers can read a region that is not shared memory, such as a caller's own buffer.
    pub serves_private_memory: bool,
    /// It copies what a peer reads itself, and so can [lend](crate::Provider::lend) any memory.
    pub lends_unregistered: bool,
    /// A read can land in memory that is not registered. Only `poll` then writes there.
    pub reads_into_unregistered: bool,
    /// A GPU's memory may be registered, as a source or a destination.
    pub reaches_gpu: bool,
    /// The largest eager payload that can go along with a message. With 0 there are none.
    pub eager_limit: usize,
    /// Each poll makes a system call.
    pub polls_by_system_call: bool,
    /// Its wires cross a network, and can [break](crate::Event::Broken) while both ends live.
    pub can_break: bool,
}

impl Capabilities {
    /// Those of `shm`.
    pub const SHM: Self = Self {
        family: Family::Shm,
        maps_peer_memory: true,
        serves_private_memory: false,
        lends_unregistered: false,
        reads_into_unregistered: true,
        reaches_gpu: false,
        eager_limit: 0,
        polls_by_system_call: false,
        can_break: false,
    };

    /// Those of an RDMA NIC.
    pub const NIC: Self = Self {
        family: Family::Rdma,
        maps_peer_memory: false,
        serves_private_memory: true,
        lends_unregistered: false,
        reads_into_unregistered: false,
        reaches_gpu: true,
        eager_limit: NIC_EAGER_LIMIT,
        polls_by_system_call: false,
        can_break: true,
    };

    /// Those of `tcp`, with this eager limit.
    pub const fn tcp(eager_limit: usize) -> Self {
        Self {
            family: Family::Tcp,
            maps_peer_memory: false,
            serves_private_memory: true,
            lends_unregistered: true,
            reads_into_unregistered: true,
            reaches_gpu: false,
            eager_limit,
            polls_by_system_call: true,
            can_break: true,
        }
    }

    /// Its own, less any that `other` lacks. What is begun with these can be finished on either.
    #[must_use]
    pub fn shared_with(self, other: Self) -> Self {
        Self {
            maps_peer_memory: self.maps_peer_memory && other.maps_peer_memory,
            serves_private_memory: self.serves_private_memory && other.serves_private_memory,
            lends_unregistered: self.lends_unregistered && other.lends_unregistered,
            reads_into_unregistered: self.reads_into_unregistered && other.reads_into_unregistered,
            reaches_gpu: self.reaches_gpu && other.reaches_gpu,
            eager_limit: self.eager_limit.min(other.eager_limit),
            ..self
        }
    }
}
