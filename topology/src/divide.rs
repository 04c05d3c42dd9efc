//! Dividing a machine among the ranks on it: a pure function, in four steps.
//!
//! A rank gets a GPU, then the NUMA node nearest that, then some of the node's cores, and last the
//! NICs nearest the GPU or else the node.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Allowance, Machine};

/// One rank's part of its host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The NUMA node for its memory.
    pub numa: usize,
    /// Its processors, in ascending order.
    pub cpus: Vec<usize>,
    /// Its RDMA devices.
    pub nics: Vec<String>,
    /// Its GPU's PCI address.
    pub gpu: Option<String>,
}

/// Ranks that have the same allowance.
struct Group<'a> {
    allowance: &'a Allowance,
    ranks: Vec<usize>,
    /// For each NUMA node with allowed processors: its cores, each as a list of those processors.
    cores: BTreeMap<usize, Vec<Vec<usize>>>,
}

/// A rank's GPU, as an index into the machine's list, and the NUMA node of its cores.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Placement {
    gpu: Option<usize>,
    node: usize,
}

/// The share of each of the ranks on `machine`, in the order of their allowances.
pub fn divide(machine: &Machine, allowances: &[Allowance]) -> Vec<Share> {
    let groups = group(machine, allowances);
    let placements = place_ranks(machine, &groups, allowances.len());
    let share = |(placement, nics): (&Placement, Vec<usize>)| Share {
        nics: nics.into_iter().map(|nic| machine.nics[nic].name.clone()).collect(),
        gpu: placement.gpu.map(|gpu| machine.gpus[gpu].name.clone()),
        ..Share::default()
    };
    let mut shares: Vec<_> =
        placements.iter().zip(assign_nics(machine, &placements)).map(share).collect();
    let mut ranks_by_node = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for (rank, (allowance, placement)) in allowances.iter().zip(&placements).enumerate() {
        ranks_by_node
            .entry(&allowance.cpus)
            .or_default()
            .entry(placement.node)
            .or_default()
            .push(rank);
    }
    for Group { allowance, ranks, cores } in &groups {
        let ranks_by_node = &ranks_by_node[&allowance.cpus];
        // A rank that has its CPU mask to itself keeps all of it. Binding it to one node would only
        // idle the other nodes' cores.
        let is_shared = ranks_by_node.values().map(Vec::len).sum::<usize>() > 1;
        for &rank in ranks {
            let node = placements[rank].node;
            let place = ranks_by_node[&node].partition_point(|&it| it < rank);
            let ways = ranks_by_node[&node].len();
            let own = cores.get(&node).filter(|_| is_shared).map(|it| assign_cpus(it, place, ways));
            shares[rank].cpus = own.unwrap_or_else(|| allowance.cpus.clone());
            let nearness = |&to: &usize| (to != node, machine.distance(node, to));
            shares[rank].numa =
                allowance.nodes.iter().copied().min_by_key(nearness).unwrap_or(node);
        }
    }
    shares
}

/// The cores of the rank at `place` that are in no other rank's share, each as a list of processors.
/// No rank has any where ranks outnumber processors.
pub fn own_cores(machine: &Machine, allowances: &[Allowance], place: usize) -> Vec<Vec<usize>> {
    let mut shares = divide(machine, allowances);
    let ours = BTreeSet::from_iter(shares.swap_remove(place).cpus);
    let others = BTreeSet::from_iter(shares.into_iter().flat_map(|share| share.cpus));
    if allowances.len() > ours.union(&others).count() {
        return Vec::new();
    }
    // Several NUMA nodes can be local to one core.
    let cores = BTreeSet::from_iter(machine.nodes.iter().flat_map(|node| &node.cores));
    let unshared = cores.into_iter().filter(|core| !core.iter().any(|cpu| others.contains(cpu)));
    let allowed =
        |core: &Vec<usize>| core.iter().copied().filter(|cpu| ours.contains(cpu)).collect();
    unshared.map(allowed).filter(|cpus: &Vec<_>| !cpus.is_empty()).collect()
}

fn group<'a>(machine: &Machine, allowances: &'a [Allowance]) -> Vec<Group<'a>> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    allowances.iter().enumerate().for_each(|(rank, it)| ranks.entry(it).or_default().push(rank));
    let group = |(allowance, ranks): (&'a Allowance, _)| {
        let mut cores = BTreeMap::<_, Vec<_>>::new();
        for node in &machine.nodes {
            for mut core in node.cores.iter().cloned() {
                core.retain(|cpu| allowance.cpus.binary_search(cpu).is_ok());
                if !core.is_empty() {
                    cores.entry(node.number).or_default().push(core);
                }
            }
        }
        Group { allowance, ranks, cores }
    };
    let mut groups: Vec<_> = ranks.into_iter().map(group).collect();
    // The most constrained groups choose first.
    groups.sort_by_key(|group| (group.allowance.gpus.len(), group.cores.len(), group.ranks[0]));
    groups
}

/// How many ranks have been assigned to each GPU, NUMA node and NIC so far.
struct Occupancy<'a> {
    machine: &'a Machine,
    on_gpu: Vec<usize>,
    on_node: BTreeMap<usize, usize>,
    /// Keyed by the first of a rank's nearest NICs.
    on_nic: BTreeMap<Option<usize>, usize>,
}

impl Occupancy<'_> {
    /// The best placement on `gpu` for another rank of `group`, preceded by its distance and its
    /// load.
    fn best_on(&self, group: &Group<'_>, gpu: Option<usize>) -> (u64, usize, Placement) {
        let rate = |(&node, cores): (&usize, &Vec<_>)| {
            let far =
                gpu.map_or(0, |gpu| self.machine.distance_to_device(node, &self.machine.gpus[gpu]));
            let load = (self.on_node.get(&node).unwrap_or(&0) + 1) * (1 << 16) / cores.len();
            let network = self
                .machine
                .nics
                .iter()
                .map(|nic| self.machine.distance_to_device(node, nic))
                .min();
            (far, load, network, node)
        };
        let (far, load, _, node) = group.cores.iter().map(rate).min().unwrap_or_default();
        (far, load, Placement { gpu, node })
    }

    /// Places another rank of `group` on a GPU that has at most `others` ranks. If `local`, the GPU
    /// must be attached to one of the group's NUMA nodes.
    fn take(&mut self, group: &Group<'_>, others: usize, local: bool) -> Option<Placement> {
        let gpus = self.machine.gpus.iter().enumerate();
        let allowed = gpus.filter(|(_, gpu)| group.allowance.gpus.contains(&gpu.name));
        let mut choices: Vec<_> = allowed.map(|(gpu, _)| Some(gpu)).collect();
        if choices.is_empty() {
            choices.push(None);
        }
        choices.retain(|gpu| gpu.is_none_or(|gpu| self.on_gpu[gpu] <= others));
        let rate = |gpu| {
            let (far, load, placement) = self.best_on(group, gpu);
            let nic = nearest_nics(self.machine, placement).first().copied();
            (far, load, self.on_nic.get(&nic).copied(), placement, nic)
        };
        let (.., placement, nic) =
            choices.into_iter().map(rate).min().filter(|it| !local || it.0 == 0)?;
        placement.gpu.into_iter().for_each(|gpu| self.on_gpu[gpu] += 1);
        *self.on_node.entry(placement.node).or_default() += 1;
        *self.on_nic.entry(nic).or_default() += 1;
        Some(placement)
    }
}

/// Places every rank. No GPU gets a second rank while one that the rank may use has none, and no
/// rank takes a remote GPU before the ranks that are local to it have chosen.
fn place_ranks(machine: &Machine, groups: &[Group<'_>], count: usize) -> Vec<Placement> {
    let on_gpu = vec![0; machine.gpus.len()];
    let mut occupancy =
        Occupancy { machine, on_gpu, on_node: BTreeMap::new(), on_nic: BTreeMap::new() };
    let mut taken = vec![Vec::new(); groups.len()];
    for (others, local) in (0..count).flat_map(|others| [(others, true), (others, false)]) {
        for (group, taken) in groups.iter().zip(&mut taken) {
            let wanted = group.ranks.len() - taken.len();
            taken.extend(std::iter::from_fn(|| occupancy.take(group, others, local)).take(wanted));
        }
    }
    let mut placements = vec![Placement::default(); count];
    for (group, mut taken) in groups.iter().zip(taken) {
        // Sorting puts consecutive ranks close together, in the order of the GPUs.
        taken.sort_unstable();
        group.ranks.iter().zip(taken).for_each(|(&rank, placement)| placements[rank] = placement);
    }
    placements
}

/// Splits `0..count` into `ways` nearly equal ranges, and returns the one at index `place`.
fn even_split(count: usize, place: usize, ways: usize) -> Range<usize> {
    place * count / ways..(place + 1) * count / ways
}

/// Assigns whole cores if there are enough, or else hardware threads. If ranks outnumber even
/// those, each gets them all, so that the kernel can balance the load.
fn assign_cpus(cores: &[Vec<usize>], place: usize, ways: usize) -> Vec<usize> {
    let all = cores.concat();
    let mut cpus = if ways <= cores.len() {
        cores[even_split(cores.len(), place, ways)].concat()
    } else if ways <= all.len() {
        all[even_split(all.len(), place, ways)].to_vec()
    } else {
        all
    };
    cpus.sort_unstable();
    cpus
}

/// The NICs that share the deepest PCI ancestor with the GPU, or else those nearest the NUMA node.
fn nearest_nics(machine: &Machine, Placement { gpu, node }: Placement) -> Vec<usize> {
    let path = gpu.map_or(&[][..], |gpu| &machine.gpus[gpu].path);
    let remoteness = |&nic: &usize| {
        let nic = &machine.nics[nic];
        let common = nic.path.iter().zip(path).take_while(|(ours, theirs)| ours == theirs).count();
        (Reverse(common), machine.distance_to_device(node, nic))
    };
    let physical = || (0..machine.nics.len()).filter(|&nic| !machine.nics[nic].path.is_empty());
    let least = physical().map(|nic| remoteness(&nic)).min();
    physical().filter(|nic| Some(remoteness(nic)) == least).collect()
}

/// Ranks with the same nearest NICs split them. If ranks outnumber NICs, each takes one.
fn assign_nics(machine: &Machine, placements: &[Placement]) -> Vec<Vec<usize>> {
    let mut sharers = BTreeMap::<_, Vec<_>>::new();
    for (rank, &placement) in placements.iter().enumerate() {
        let nearest = nearest_nics(machine, placement);
        sharers.entry((nearest.len(), nearest)).or_default().push(rank);
    }
    let mut users = vec![0; machine.nics.len()];
    let mut assigned = vec![Vec::new(); placements.len()];
    for ((count, mut nearest), ranks) in sharers {
        for (place, &rank) in ranks.iter().enumerate() {
            nearest.sort_by_key(|&nic| (users[nic], nic));
            assigned[rank] = match count {
                // There are only software devices, which are equally near to every rank.
                0 => (0..machine.nics.len()).collect(),
                _ => nearest[..even_split(count, place, ranks.len()).len().max(1)].to_vec(),
            };
            assigned[rank].sort_unstable();
            assigned[rank].iter().for_each(|&nic| users[nic] += 1);
        }
    }
    assigned
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Node;

    /// How many cores each rank has to itself, out of four with two processors each.
    fn count_own(masks: &[Range<usize>]) -> Vec<usize> {
        let cores = (0..4).map(|core| vec![2 * core, 2 * core + 1]).collect();
        let machine =
            Machine { nodes: vec![Node { cores, ..Node::default() }], ..Machine::default() };
        let allow = |mask: &Range<usize>| Allowance {
            cpus: mask.clone().collect(),
            nodes: vec![0],
            gpus: Vec::new(),
        };
        let allowances = Vec::from_iter(masks.iter().map(allow));
        (0..masks.len()).map(|place| own_cores(&machine, &allowances, place).len()).collect()
    }

    #[test]
    fn a_core_is_a_ranks_own_only_if_no_other_has_any_of_it() {
        assert_eq!(count_own(&[0..8, 0..8]), [2, 2]);
        assert_eq!(count_own(&[0..2, 2..8]), [1, 3]);
        assert_eq!(count_own(&[0..8, 0..3]), [2, 0]);
        assert_eq!(count_own(&vec![0..8; 8]), [0; 8]);
        assert_eq!(count_own(&[0..4, 4..5, 4..5, 4..5, 4..5, 4..5]), [0; 6]);
    }
}
