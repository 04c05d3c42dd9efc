//! The description of its placement that a rank sends to its peers.

use serde::{Deserialize, Serialize};

use crate::{Machine, Share};

/// Where a rank runs, and what it was given there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Locality {
    /// The host's name.
    pub host: String,
    /// Equal for ranks that share a kernel and a network namespace. Host names are not reliable for
    /// that.
    pub host_id: String,
    /// The NUMA node for its memory, by the operating system's number.
    pub numa: usize,
    /// Its processors, by the operating system's numbers.
    pub cpus: Vec<usize>,
    /// Its nearest RDMA devices.
    pub nics: Vec<String>,
    /// Its GPU's PCI address.
    pub gpu: Option<String>,
    /// The distance from its NUMA node to each of the host's, including itself.
    #[doc(hidden)]
    pub links: Vec<Link>,
}

/// The distance from a rank to one NUMA node's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// The node's number.
    pub numa: usize,
    /// The relative latency, which is usually 10 to the rank's own node.
    pub distance: u64,
}

impl Locality {
    pub(crate) fn new(host: String, host_id: String, machine: &Machine, share: Share) -> Self {
        let Share { numa, cpus, nics, gpu } = share;
        let link = |to| Link { numa: to, distance: machine.distance(numa, to) };
        let links = machine.nodes.iter().map(|node| link(node.number)).collect();
        Self { host, host_id, numa, cpus, nics, gpu, links }
    }
}
