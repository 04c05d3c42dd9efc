//! A group's members, and which of them share memory.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use tensorlane_base::Rank;
use tensorlane_rendezvous_rdma::Device;

/// Members are numbered by their places in `ranks`.
pub struct Layout {
    pub ranks: Vec<Rank>,
    pub me: usize,
    /// The ranks of the members after this one, and then of those before.
    pub others: Vec<Rank>,
    /// By host, the members that can read each other's memory in place, in the order of their NUMA nodes.
    pub hosts: Vec<Vec<usize>>,
    /// By member, its index in `hosts`.
    pub host_of: Vec<usize>,
    /// The same on members that would choose the same algorithms.
    pub hash: u32,
}

/// The same in every process and build.
pub fn digest(bytes: &[u8]) -> u64 {
    Sha256::digest(bytes)[..8].iter().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

impl Layout {
    /// Without `shares_memory`, each member counts as a host of its own.
    pub fn new(devices: &[Device], me: usize, shares_memory: bool) -> Self {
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
        let mut host_of = vec![0; devices.len()];
        for (host, members) in hosts.iter().enumerate() {
            members.iter().for_each(|&member| host_of[member] = host);
        }
        let ranks: Vec<_> = devices.iter().map(|device| device.rank).collect();
        let hash = digest(format!("{ranks:?}{hosts:?}").as_bytes()) as u32;
        let others = [&ranks[me + 1..], &ranks[..me]].concat();
        Self { ranks, me, others, hosts, host_of, hash }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// The members on this one's host, itself too.
    pub fn neighbours(&self) -> &[usize] {
        &self.hosts[self.host_of[self.me]]
    }
}
