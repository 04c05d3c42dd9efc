//! From hwloc's objects to a [`Machine`].

use std::collections::BTreeSet;

use hwlocality::Topology;
use hwlocality::object::TopologyObject as Object;
use hwlocality::object::attributes::{ObjectAttributes, UpstreamAttributes};
use hwlocality::object::distance::DistancesKind;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};
use tensorlane_base::settings::show_bytes;
use tensorlane_base::{Result, ensure, error};

use crate::fabric::listed_nics;
use crate::objects::{address, pci};
use crate::{Allowance, Machine, Node, Part, Peripheral, Resource};

/// PCI's class of display controllers. A server's BMC console is one too, so the vendor is checked
/// as well.
const DISPLAY: u16 = 0x03;
const NVIDIA: u16 = 0x10de;
const AMD: u16 = 0x1002;
const GPU_VENDORS: [u16; 2] = [NVIDIA, AMD];
/// The most NUMA nodes that Linux allows, and as many NICs and GPUs.
const MAX_PARTS: usize = 1024;

/// Every rank must see the whole machine, whatever its cgroup, so that all divide it in the same
/// way.
pub fn builder() -> TopologyBuilder {
    let builder = Topology::builder().with_flags(BuildFlags::INCLUDE_DISALLOWED);
    let builder = builder.expect("one flag alone is valid");
    builder.with_io_type_filter(TypeFilter::KeepImportant).expect("I/O objects may be kept")
}

/// The machine that hwloc's XML describes, and the resources that the exporting process was
/// allowed.
///
/// hwloc trusts its input, and some damaged files crash it. Call this in a process of its own.
pub fn read_xml(xml: &str) -> Result<(Machine, Allowance)> {
    let topology = builder().from_xml(xml).ok().and_then(|it| it.build().ok());
    let topology = topology.ok_or_else(|| error!(InvalidArgument, "hwloc cannot read it"))?;
    let nics = listed_nics(&topology).into_iter().map(|(name, it)| (name, Some(it))).collect();
    let machine = describe(&topology, nics)?;
    let nodes = machine.nodes.iter().map(|node| node.number);
    let allowance = Allowance {
        cpus: topology.allowed_cpuset().iter_set().map(usize::from).take(1 << 16).collect(),
        nodes: nodes.filter(|&node| topology.allowed_nodeset().is_set(node)).collect(),
        gpus: machine.gpus.iter().map(|gpu| gpu.name.clone()).collect(),
    };
    ensure!(!allowance.cpus.is_empty(), InvalidArgument, "it allows no processor");
    Ok((machine, allowance))
}

/// `nics` are the RDMA devices' names, each with its hwloc object if it has one.
pub fn describe(topology: &Topology, nics: Vec<(String, Option<&Object>)>) -> Result<Machine> {
    let gpus = topology.io_objects().filter_map(|it| Some((gpu_address(it)?, Some(it))));
    let gpus: Vec<_> = gpus.collect();
    let numa = || topology.objects_with_type(ObjectType::NUMANode);
    let few = numa().count().max(nics.len()).max(gpus.len()) <= MAX_PARTS;
    ensure!(few, InvalidArgument, "it has over {MAX_PARTS} NUMA nodes, NICs or GPUs");

    let mut nodes: Vec<_> = (numa().filter_map(Object::os_index))
        .map(|number| Node { number, cores: Vec::new(), distances: distances(topology, number) })
        .collect();
    nodes.sort_by_key(|node| node.number);
    let processors: Vec<_> = topology.objects_with_type(ObjectType::PU).collect();
    let core = |pu: &Object| pu.first_ancestor_with_type(ObjectType::Core).map(id);
    for threads in processors.chunk_by(|a, b| core(a).is_some() && core(a) == core(b)) {
        let nearest_node = nearest_node(threads[0]);
        if let Some(node) = nodes.iter_mut().find(|node| Some(node.number) == nearest_node) {
            node.cores.push(threads.iter().filter_map(|pu| pu.os_index()).collect());
        }
    }
    let has_cores = nodes.iter().any(|node| !node.cores.is_empty());
    ensure!(has_cores, InvalidArgument, "it has no processors (PU objects) on any NUMA node");

    let locate = |found: &[(String, Option<&Object>)]| {
        let mut all: Vec<_> = found.iter().map(|(name, at)| locate(name, *at, &nodes)).collect();
        all.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
        all
    };
    let nics = locate(&nics);
    let gpus = locate(&gpus);
    let mut machine = Machine { nodes, nics, gpus, outline: Vec::new() };
    machine.outline = outline(topology, &machine);
    Ok(machine)
}

fn id(object: &Object) -> u64 {
    object.global_persistent_index()
}

/// Many machines list no `cudaN` device under a GPU, so GPUs are recognised by PCI class and
/// vendor.
fn gpu_address(object: &Object) -> Option<String> {
    pci(object)
        .filter(|pci| pci.class_id() >> 8 == DISPLAY && GPU_VENDORS.contains(&pci.vendor_id()))
        .map(address)
}

/// A processor's nearest NUMA node. Where there are several, as with HBM, the lowest numbered is
/// DRAM.
fn nearest_node(processor: &Object) -> Option<usize> {
    let holder = processor.ancestors().find(|it| it.memory_arity() > 0)?;
    holder.memory_children().filter_map(Object::os_index).min()
}

fn distances(topology: &Topology, from: usize) -> Vec<(usize, u64)> {
    let latency = Some(DistancesKind::MEANS_LATENCY);
    let matrices = topology.distances_with_type(latency, ObjectType::NUMANode).unwrap_or_default();
    let Some(matrix) = matrices.first() else { return Vec::new() };
    let numbers: Vec<_> = matrix.objects().map(|node| node?.os_index()).collect();
    let mut rows = numbers.iter().zip(matrix.distances().chunks(numbers.len().max(1)));
    let row = rows.find(|(number, _)| **number == Some(from)).map_or(&[][..], |found| found.1);
    numbers.iter().zip(row).filter_map(|(&to, &distance)| Some((to?, distance))).collect()
}

pub fn locate(name: &str, object: Option<&Object>, nodes: &[Node]) -> Peripheral {
    let near = object.and_then(|it| it.first_non_io_ancestor()?.nodeset());
    let numbers = nodes.iter().map(|node| node.number);
    let nodes = numbers.filter(|&number| near.as_ref().is_none_or(|near| near.is_set(number)));
    let ancestors = std::iter::successors(object, |it| it.parent());
    let on_bus =
        |it: &&Object| matches!(it.object_type(), ObjectType::Bridge | ObjectType::PCIDevice);
    let mut path: Vec<_> = ancestors.filter(on_bus).collect();
    path.reverse();
    let root_port = path.get(1).and_then(|it| match it.attributes()? {
        ObjectAttributes::Bridge(bridge) => bridge.upstream_attributes(),
        _ => None,
    });
    let is_on_grace =
        matches!(root_port, Some(UpstreamAttributes::PCI(it)) if it.vendor_id() == NVIDIA);
    let path = path.into_iter().map(id).collect();
    Peripheral { name: name.into(), nodes: nodes.collect(), path, is_on_grace }
}

/// Packages, nodes, and the bridges that lead to a NIC or a GPU. Caches and cores are left out.
fn outline(topology: &Topology, machine: &Machine) -> Vec<Part> {
    let kinds = [("GPU", &machine.gpus), ("NIC", &machine.nics)];
    let peripherals = || kinds.iter().flat_map(|(kind, all)| all.iter().map(move |it| (kind, it)));
    let on_paths: BTreeSet<u64> = peripherals().flat_map(|it| &it.1.path).copied().collect();
    let at = |place: Option<u64>, depth: usize, after: String| {
        let here = peripherals().filter(move |(_, it)| it.path.last().copied() == place);
        here.map(move |(kind, it)| Part {
            depth,
            label: format!("{kind} {}{}", it.name, if *kind == "NIC" { &after } else { "" }),
            resource: Some(Resource::Peripheral(it.name.clone())),
        })
    };
    let mut parts = Vec::new();
    let mut stack = vec![(topology.root_object(), 0)];
    while let Some((object, depth)) = stack.pop() {
        let is_on_path = on_paths.contains(&id(object));
        let branches = object.io_children().filter(|it| on_paths.contains(&id(it))).count();
        let number = object.os_index();
        let memory = show_bytes(object.total_memory() as usize);
        let mut resource = None;
        let label = match object.object_type() {
            ObjectType::Machine => Some(format!("machine, {memory}")),
            ObjectType::Package => Some(format!("package {}", object.logical_index())),
            ObjectType::NUMANode => {
                resource = number.map(Resource::Node);
                number.map(|number| format!("NUMA node {number}, {memory}"))
            }
            ObjectType::Bridge if is_on_path => match object.parent().map(Object::object_type) {
                Some(ObjectType::Bridge) => (branches > 1).then(|| "PCI switch".into()),
                _ => Some("host bridge".into()),
            },
            _ => None,
        };
        if let Some(pci) = pci(object) {
            parts.extend(at(Some(id(object)), depth, format!(" at {}", address(pci))));
        }
        let below = depth + usize::from(label.is_some());
        parts.extend(label.map(|label| Part { depth, label, resource }));
        let children = object.memory_children().chain(object.io_children());
        let children: Vec<_> = children.chain(object.normal_children()).collect();
        stack.extend(children.into_iter().rev().map(|child| (child, below)));
    }
    parts.extend(at(None, 1, " in software".into()));
    parts
}
