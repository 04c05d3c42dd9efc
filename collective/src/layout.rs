//! A group's members, and which of them share memory.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};
use tensorlane_base::Rank;
use tensorlane_rendezvous_rdma::Device;

/// Up to so many members can each exchange messages with every other. A host with more counts as several.
pub const CLIQUE: usize = 16;

/// It is the same on every member. They are numbered by their places in `ranks`.
pub struct Layout {
    pub ranks: Vec<Rank>,
    /// By host, the members that can read each other's memory in place, in the order of their NUMA nodes.
    pub hosts: Vec<Vec<usize>>,
    /// By member, its index in `hosts`.
    pub host_of: Vec<usize>,
    /// The members of each host in turn.
    pub order: Vec<usize>,
    /// The most members on a host.
    pub widest: usize,
    /// Whether any two members do not share memory.
    pub has_network: bool,
    /// Whether they are on one host, which has several cores for each.
    pub has_spare_cores: bool,
    /// The same on members that would choose the same algorithms.
    pub hash: u32,
}

/// The same in every process and build.
pub fn digest(bytes: &[u8]) -> u64 {
    Sha256::digest(bytes)[..8].iter().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

impl Layout {
    /// Without `shares_memory`, each member counts as a host of its own.
    pub fn of_devices(devices: &[Device], shares_memory: bool) -> Self {
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        for (member, device) in devices.iter().enumerate() {
            by_id.entry(&device.locality.host_id).or_default().push(member);
        }
        // A host's identity changes when it boots, and must not change the order of a sum.
        let mut hosts: Vec<_> = by_id.into_values().collect();
        hosts.sort();
        hosts.iter_mut().for_each(|host| host.sort_by_key(|&it| devices[it].locality.numa));
        if !shares_memory {
            hosts = hosts.concat().into_iter().map(|member| vec![member]).collect();
        }
        let mut layout = Self::new(devices.iter().map(|device| device.rank).collect(), &hosts);
        let cpus = BTreeSet::from_iter(devices.iter().flat_map(|device| &device.locality.cpus));
        layout.has_spare_cores = layout.hosts.len() == 1 && cpus.len() >= 4 * devices.len();
        layout
    }

    /// Each member is on one of `hosts`.
    pub fn new(ranks: Vec<Rank>, hosts: &[Vec<usize>]) -> Self {
        let has_network = hosts.len() > 1;
        let hash = digest(format!("{ranks:?}{hosts:?}").as_bytes()) as u32;
        let cut = |host: &Vec<usize>| {
            let each = host.len().div_ceil(host.len().div_ceil(CLIQUE));
            Vec::from_iter(host.chunks(each).map(<[usize]>::to_vec))
        };
        let hosts = Vec::from_iter(hosts.iter().flat_map(cut));
        let mut host_of = vec![0; ranks.len()];
        for (host, members) in hosts.iter().enumerate() {
            members.iter().for_each(|&member| host_of[member] = host);
        }
        let order = hosts.concat();
        let widest = hosts.iter().map(Vec::len).max().unwrap_or(1);
        Self { ranks, hosts, host_of, order, widest, has_network, has_spare_cores: false, hash }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// Whether each member opens a call by greeting every other.
    #[inline]
    pub fn is_clique(&self) -> bool {
        self.size() <= CLIQUE
    }
}
