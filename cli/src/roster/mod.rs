//! Where each rank of the job runs.

mod interface;
mod machine;

use std::collections::HashMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use tensorlane::{Locality, Route, Transport};
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Rank, Result, ensure};

pub use self::interface::Interface;
pub use self::machine::Machine;
use crate::exchange::Exchange;

#[derive(Serialize, Deserialize)]
pub struct Member {
    pub locality: Locality,
    pub address: IpAddr,
    /// The one that has that address.
    pub interface: Option<Interface>,
    pub machine: Machine,
    /// That of its host, in bytes.
    memory: usize,
    /// Equal for containers on one machine, which count as hosts but share its processors.
    boot_id: Option<String>,
}

/// Only rank 0 has any members.
pub struct Roster {
    /// By rank.
    pub members: Vec<Member>,
    /// The ranks on each host, in order of their first.
    pub hosts: Vec<Vec<Rank>>,
    /// By rank, its place in `hosts`.
    host_of: Vec<usize>,
    has_equal_names: bool,
}

impl Roster {
    pub fn gather(exchange: &Exchange<'_>) -> Result<Self> {
        let world = exchange.world();
        let address = world.endpoint().ip()?;
        let member = Member {
            locality: world.locality(world.rank())?,
            address,
            interface: Interface::with_address(address),
            machine: Machine::describe(world.endpoint().settings()),
            memory: tensorlane_os::cgroup::machine_memory(),
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok(),
        };
        exchange.gather(member).map(Self::new)
    }

    fn new(members: Vec<Member>) -> Self {
        let mut places = HashMap::new();
        let mut names = HashMap::new();
        let mut hosts = Vec::<Vec<Rank>>::new();
        let mut host_of = Vec::new();
        for (rank, Member { locality, .. }) in members.iter().enumerate() {
            let place = *places.entry(&locality.host_id).or_insert(hosts.len());
            hosts.resize_with(hosts.len().max(place + 1), Vec::new);
            hosts[place].push(rank);
            host_of.push(place);
            names.insert(&locality.host, place);
        }
        let has_equal_names = names.len() < hosts.len();
        Self { members, hosts, host_of, has_equal_names }
    }

    pub fn host_of(&self, rank: Rank) -> usize {
        self.host_of[rank]
    }

    /// Equal for ranks at the same end of a link: those of one host, unless the job has only that host.
    pub fn end_of(&self, rank: Rank) -> usize {
        if self.hosts.len() == 1 { rank } else { self.host_of(rank) }
    }

    /// Fails if some ranks, each with the bytes that it needs, would not fit in a host's memory.
    pub fn check_memory(&self, needs: impl IntoIterator<Item = (Rank, usize)>) -> Result<()> {
        let mut totals = vec![0usize; self.hosts.len()];
        for (rank, bytes) in needs {
            let total = &mut totals[self.host_of(rank)];
            *total = total.saturating_add(bytes);
            let memory = self.members[rank].memory;
            ensure!(
                *total <= memory,
                ResourceExhausted,
                "--sizes: the largest needs at least {} on {}, which has {}",
                show_bytes(*total),
                self.label(rank),
                show_bytes(memory)
            );
        }
        Ok(())
    }

    /// For each rank, the lowest rank under the same kernel.
    pub fn machines(&self) -> Vec<Rank> {
        let mut firsts = HashMap::new();
        let members = self.members.iter().enumerate();
        let machine =
            |member: &'_ Member| member.boot_id.clone().unwrap_or(member.locality.host_id.clone());
        members.map(|(rank, member)| *firsts.entry(machine(member)).or_insert(rank)).collect()
    }

    /// What the rank's host calls itself.
    pub fn name(&self, rank: Rank) -> &str {
        &self.members[rank].locality.host
    }

    /// The name of the rank's host, with its address if names do not tell the hosts apart, as those
    /// of containers may not.
    pub fn label(&self, rank: Rank) -> String {
        match self.has_equal_names {
            true => format!("{}@{}", self.name(rank), self.members[rank].address),
            false => self.name(rank).into(),
        }
    }
}

/// A transport that a rank has used, and on which of its RDMA devices.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Path {
    pub transport: String,
    nics: Vec<String>,
    uses_interface: bool,
}

impl From<&Route> for Path {
    fn from(route: &Route) -> Self {
        Self {
            transport: route.transport.to_string(),
            nics: route.nics.clone(),
            uses_interface: matches!(route.transport, Transport::Tcp | Transport::SoftRoce),
        }
    }
}

impl Path {
    /// The RDMA devices or the network interface, on the host of the rank that used it.
    pub fn devices(&self, user: &Member) -> Vec<String> {
        let interface = user.interface.iter().filter(|_| self.uses_interface);
        self.nics.iter().cloned().chain(interface.map(|it| it.name.clone())).collect()
    }
}
