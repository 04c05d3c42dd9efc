//! The machine that this process runs on.

mod gpus;
mod nics;
mod sysfs;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use hwlocality::Topology;
use hwlocality::cpu::binding::CpuBindingFlags;
use hwlocality::cpu::cpuset::CpuSet;
use hwlocality::memory::binding::MemoryBindingFlags;
use hwlocality::memory::nodeset::NodeSet;
use hwlocality::object::TopologyObject as Object;
use tensorlane_base::settings::Binding;
use tensorlane_base::{Context, Rank, Result, Settings, error};

use self::nics::Nic;
use self::sysfs::read_line;
use crate::divide::own_cores;
use crate::objects::{address, name, pci};
use crate::{Allowance, Locality, Machine, Peripheral, describe, divide};

/// The hwloc components to disable. `x86` migrates the thread to every processor, even outside our
/// mask. The rest load drivers or contact an X server, only to report what sysfs does.
const UNWANTED: [&str; 8] = ["x86", "pci", "gl", "opencl", "cuda", "nvml", "rsmi", "levelzero"];

/// This host, as the calling thread found it.
pub struct Host {
    topology: Topology,
    /// The calling thread's CPU mask.
    mask: CpuSet,
    name: String,
    /// See [`Locality::host_id`].
    pub id: String,
    /// The whole machine, without the NICs that are down, slow or on another fabric.
    pub machine: Machine,
    /// The NICs that are left out of that too, since a setting may name one.
    all_nics: Vec<Peripheral>,
    /// What this process may use.
    pub allowance: Allowance,
}

fn failed(cause: impl std::fmt::Display) -> tensorlane_base::Error {
    error!(FailedPrecondition, "hwloc cannot examine this host: {cause}")
}

impl Host {
    /// Asks hwloc, which honours its own variables, such as `HWLOC_XMLFILE`.
    pub fn examine(settings: &Settings) -> Result<Self> {
        // Disabling a component that is not installed fails and consumes the builder, so test each
        // first.
        let installed = |name: &&str| Topology::builder().without_component(name).is_ok();
        let builder = describe::builder();
        let mut unwanted = UNWANTED.into_iter().filter(installed);
        let builder = unwanted.try_fold(builder, |it, name| it.without_component(name));
        let topology = builder.map_err(failed)?.build().map_err(failed)?;

        let nics = nics::list(Path::new("/sys/class"));
        let useful = nics.iter().filter(|it| it.is_useful);
        let useful = useful.map(|it| (it.name.clone(), find(&topology, it))).collect();
        let machine = describe::describe(&topology, useful).map_err(failed)?;
        let locate = |it: &Nic| describe::locate(&it.name, find(&topology, it), &machine.nodes);
        let all_nics = nics.iter().map(locate).collect();

        let mask = topology.cpu_binding(CpuBindingFlags::THREAD).map_err(failed)?;
        // A container may forbid `get_mempolicy`, and then it cannot have set a policy either.
        let policy = topology.memory_binding::<NodeSet>(MemoryBindingFlags::THREAD).ok();
        let nodes = machine.nodes.iter().map(|node| node.number).filter(|&node| {
            topology.allowed_nodeset().is_set(node)
                && policy.as_ref().is_none_or(|(nodes, _)| nodes.is_set(node))
        });
        let allowance = Allowance {
            cpus: (&mask & topology.cpuset()).iter_set().map(usize::from).collect(),
            nodes: nodes.collect(),
            gpus: gpus::visible(Path::new("/"), &machine.gpus, settings.visible_gpus.as_deref()),
        };
        let (name, id) = identify().context(|| "cannot identify this host from /proc")?;
        Ok(Self { topology, mask, name, id, machine, all_nics, allowance })
    }

    /// The NICs [beside](Peripheral::nics_beside) the GPU at this PCI address, if its place is known.
    pub fn nics_beside(&self, gpu: &str) -> Option<Vec<String>> {
        self.machine.gpus.iter().find(|it| it.name == gpu)?.nics_beside(&self.all_nics)
    }

    /// Whether binding memory is useful: there are several NUMA nodes, and hwloc describes this
    /// machine and not an XML file's.
    pub fn has_numa(&self) -> bool {
        self.topology.is_this_system() && self.machine.nodes.len() > 1
    }

    /// Computes this process's share of the host, as `rank` among `ranks`, and binds to it.
    pub fn settle(
        &self,
        rank: Rank,
        mut ranks: BTreeMap<Rank, Allowance>,
        bind: Binding,
    ) -> Result<Locality> {
        ranks.insert(rank, self.allowance.clone());
        let place = ranks.range(..rank).count();
        let mut share =
            divide(&self.machine, &Vec::from_iter(ranks.into_values())).swap_remove(place);
        if bind.cores {
            self.bind_threads(&share.cpus)?;
        } else {
            share.cpus = self.allowance.cpus.clone();
        }
        Ok(Locality::new(self.name.clone(), self.id.clone(), &self.machine, share))
    }

    /// The cores that `rank` has to itself among `ranks`, whether or not it is bound to them. Each is
    /// a list of processors. There are none on a machine that an XML file describes.
    pub fn own_cores(&self, rank: Rank, mut ranks: BTreeMap<Rank, Allowance>) -> Vec<Vec<usize>> {
        if !self.topology.is_this_system() {
            return Vec::new();
        }
        ranks.insert(rank, self.allowance.clone());
        let place = ranks.range(..rank).count();
        own_cores(&self.machine, &Vec::from_iter(ranks.into_values()), place)
    }

    /// Binds this process's threads, and those that they start, to `cpus`. A thread whose mask
    /// differs from the caller's was pinned on purpose, and is left alone.
    fn bind_threads(&self, cpus: &[usize]) -> Result<()> {
        let mut set = CpuSet::new();
        cpus.iter().for_each(|&cpu| set.set(cpu));
        if set == self.mask || !self.topology.is_this_system() {
            return Ok(());
        }
        let bound = self.topology.bind_cpu(&set, CpuBindingFlags::THREAD);
        bound.map_err(|cause| {
            error!(FailedPrecondition, "cannot bind to processors {set}: {cause}")
        })?;
        for entry in fs::read_dir("/proc/self/task")?.flatten() {
            let Ok(thread) = entry.file_name().to_string_lossy().parse() else { continue };
            if self.topology.tid_cpu_binding(thread).is_ok_and(|theirs| theirs == self.mask) {
                // The thread may have exited since it was listed.
                let _ = self.topology.bind_tid_cpu(thread, &set);
            }
        }
        Ok(())
    }
}

fn find<'a>(topology: &'a Topology, nic: &Nic) -> Option<&'a Object> {
    topology.io_objects().find(|it| pci(it).map_or_else(|| name(it), address) == nic.anchor)
}

fn identify() -> std::io::Result<(String, String)> {
    let boot = read_line("/proc/sys/kernel/random/boot_id")?;
    let network = fs::read_link("/proc/thread-self/ns/net")?;
    Ok((read_line("/proc/sys/kernel/hostname")?, format!("{boot} {}", network.display())))
}
