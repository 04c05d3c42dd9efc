//! A host's parts, and which of them a rank may use.

use serde::{Deserialize, Serialize};

/// The distances that ACPI gives when a machine states none.
const LOCAL: u64 = 10;
const REMOTE: u64 = 20;

/// A host's NUMA nodes, NICs and GPUs. Processors and nodes have the operating system's numbers,
/// which may have gaps.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    /// The NUMA nodes.
    pub nodes: Vec<Node>,
    /// The RDMA devices.
    pub nics: Vec<Peripheral>,
    /// The GPUs, in the order of their PCI addresses.
    pub gpus: Vec<Peripheral>,
    /// The topology tree for display, in pre-order.
    pub outline: Vec<Part>,
}

/// A NUMA node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Node {
    /// Its number.
    pub number: usize,
    /// The cores that are local to this node, each as a list of processors.
    pub cores: Vec<Vec<usize>>,
    /// The relative latency to other nodes, by their numbers, where the machine states it.
    pub distances: Vec<(usize, u64)>,
}

/// A NIC or a GPU.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Peripheral {
    /// A NIC's name in verbs or libfabric, or a GPU's PCI address.
    pub name: String,
    /// The nodes that it is attached to: all of them, if the machine does not say.
    pub nodes: Vec<usize>,
    /// The PCI objects from its host bridge down to it. A software device has none.
    pub path: Vec<u64>,
    /// Whether its root port is NVIDIA's, and so belongs to a Grace processor.
    pub is_on_grace: bool,
}

impl Peripheral {
    /// The names of those of `nics` that are near enough to this GPU to reach its memory at full
    /// rate, by NCCL's default: under a PCIe switch with it, or on the Grace processor that it is
    /// joined to. There is no answer for a GPU with no root port, as in a virtual machine that hides
    /// its switches.
    pub fn nics_beside(&self, nics: &[Self]) -> Option<Vec<String>> {
        let [_host_bridge, root_port, _, ..] = &self.path[..] else { return None };
        let is_beside = |nic: &&Self| {
            let shares_node = nic.nodes.iter().any(|it| self.nodes.contains(it));
            nic.path.get(1) == Some(root_port)
                || (self.is_on_grace && nic.is_on_grace && shares_node)
        };
        Some(nics.iter().filter(is_beside).map(|it| it.name.clone()).collect())
    }
}

/// One line of a machine's outline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// Its depth in the tree.
    pub depth: usize,
    /// The text to display.
    pub label: String,
    /// The resource that it stands for, if ranks can be given it.
    pub resource: Option<Resource>,
}

/// A resource that can be part of a rank's share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Resource {
    /// A NUMA node, by number.
    Node(usize),
    /// A NIC or a GPU, by name.
    Peripheral(String),
}

/// What a launcher or a cgroup lets one rank use. Each list is in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Allowance {
    /// Processors.
    pub cpus: Vec<usize>,
    /// NUMA nodes, for memory.
    pub nodes: Vec<usize>,
    /// GPUs, by PCI address.
    pub gpus: Vec<String>,
}

impl Machine {
    /// The relative latency from one node's cores to another's memory.
    pub fn distance(&self, from: usize, to: usize) -> u64 {
        let row = self.nodes.iter().find(|node| node.number == from).map(|node| &node.distances);
        let stated = row.and_then(|row| row.iter().find(|entry| entry.0 == to));
        stated.map_or(if from == to { LOCAL } else { REMOTE }, |entry| entry.1)
    }

    /// The distance from a NUMA node to a NIC or GPU, or 0 if the device is attached to that node.
    pub(crate) fn distance_to_device(&self, node: usize, peripheral: &Peripheral) -> u64 {
        let distance = |&to: &usize| if to == node { 0 } else { self.distance(node, to) };
        peripheral.nodes.iter().map(distance).min().unwrap_or(u64::MAX)
    }
}

/// Ascending numbers as Linux lists them: `0-3,8`.
pub fn show_ranges(numbers: &[usize]) -> String {
    let show = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        one => one.iter().map(usize::to_string).collect(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(show).collect::<Vec<_>>().join(",")
}
