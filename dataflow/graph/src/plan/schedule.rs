//! List scheduling: nodes are taken longest path first, and each goes where it would finish soonest.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::cost_graph::{CostGraph, End, TransferCosts};
use crate::NodeId;

/// A node estimated to take this long is worth the cost of handing it to another thread.
pub const COSTLY_NANOS: u64 = 100_000;

/// A node that depends only on constants and takes no longer than this is placed with its first
/// consumer.
const TRIVIAL_NANOS: f64 = 5_000.0;

/// A partial placement, which the scheduler completes.
pub trait Choices {
    fn device(&self, node: NodeId) -> Option<usize>;
    fn allows(&self, node: NodeId, device: usize) -> bool;
    fn choose(&mut self, node: NodeId, device: usize);
}

/// The first node at which a node's result, followed along its largest edges, meets another branch.
#[derive(Clone, Copy)]
struct Junction {
    node: NodeId,
    /// The junction's predecessor on this branch.
    branch: NodeId,
    /// The smallest edge on the way, where the branch would be cut between devices.
    bytes: f64,
}

pub struct Scheduler<'a> {
    flow: &'a CostGraph,
    links: TransferCosts<'a>,
    trivial: Vec<bool>,
    /// Whether each node has no expensive ancestor. A worker runs such nodes on one thread, however
    /// many cores it has.
    serial: Vec<bool>,
    /// The non-trivial nodes, by descending bottom level.
    queue: Vec<NodeId>,
}

impl<'a> Scheduler<'a> {
    pub fn new(flow: &'a CostGraph, links: TransferCosts<'a>) -> Self {
        let mut trivial = vec![false; flow.nanos.len()];
        let mut serial = vec![true; flow.nanos.len()];
        for &id in &flow.order[1..flow.order.len() - 1] {
            let is_constant = flow.inputs[id].iter().all(|input| trivial[input.node]);
            trivial[id] = is_constant && flow.nanos[id] <= TRIVIAL_NANOS;
            serial[id] = flow.nanos[id] < COSTLY_NANOS as f64
                && flow.inputs[id].iter().all(|it| serial[it.node]);
        }
        let last = links.0.len() - 1;
        let bottom_levels = flow.bottom_levels(|_, end| links.cost(0, last, end.bytes) / 2.0);
        let mut queue: Vec<_> = flow.order.iter().copied().filter(|&id| !trivial[id]).collect();
        // The sort is stable and a node's bottom level is at least its consumers', so the order
        // stays topological.
        queue.sort_by(|&a, &b| bottom_levels[b].total_cmp(&bottom_levels[a]));
        Self { flow, links, trivial, serial, queue }
    }

    fn junctions(&self, choices: &impl Choices) -> Vec<Option<Junction>> {
        let CostGraph { order, inputs, readers, .. } = self.flow;
        let meets = |&id: &NodeId| {
            let mut sources = inputs[id]
                .iter()
                .map(|it| it.node)
                .filter(|&it| !self.trivial[it] && it != order[0]);
            let first = sources.next();
            choices.device(id).is_some() || sources.any(|other| Some(other) != first)
        };
        let meets: Vec<_> = (0..inputs.len()).map(|id| meets(&id)).collect();
        let mut junctions = vec![None; inputs.len()];
        for &id in order.iter().rev() {
            let largest_edge = readers[id].iter().max_by(|a, b| a.bytes.total_cmp(&b.bytes));
            junctions[id] = largest_edge.and_then(|&End { node, bytes, .. }| match meets[node] {
                true => Some(Junction { node, branch: id, bytes }),
                false => junctions[node]
                    .map(|it: Junction| Junction { bytes: it.bytes.min(bytes), ..it }),
            });
        }
        junctions
    }

    /// Finds linear chains. Returns each node's predecessor in its chain, and node times with each
    /// chain's total charged to its first node. A chain has no parallelism, so splitting it gains
    /// nothing.
    fn chains(&self, choices: &impl Choices) -> (Vec<Option<NodeId>>, Vec<f64>) {
        let CostGraph { order, inputs, readers, nanos } = self.flow;
        let mut leaders = vec![None; inputs.len()];
        let mut nanos = nanos.clone();
        for &id in order.iter().rev().filter(|&&id| choices.device(id).is_none()) {
            let mut sources = inputs[id].iter().map(|it| it.node).filter(|&it| !self.trivial[it]);
            let only = sources.next().filter(|&first| sources.all(|other| other == first));
            let is_free = |&it: &NodeId| choices.device(it).is_none();
            leaders[id] =
                only.filter(is_free).filter(|&it| readers[it].iter().all(|end| end.node == id));
            if let Some(leader) = leaders[id] {
                nanos[leader] += std::mem::take(&mut nanos[id]);
            }
        }
        (leaders, nanos)
    }

    /// Places every unplaced node that some device allows, and returns the step's estimated time.
    ///
    /// With `lookahead`, chains stay on one device, and a node also counts the cost of sending its
    /// result to its junction. That keeps branches close together if they end in large edges to the
    /// same node.
    pub fn run(&self, choices: &mut impl Choices, lookahead: bool) -> f64 {
        let flow = self.flow;
        let links = self.links;
        let count = self.flow.nanos.len();
        let junctions = if lookahead { self.junctions(choices) } else { vec![None; count] };
        let (leaders, nanos) =
            if lookahead { self.chains(choices) } else { (vec![None; count], flow.nanos.clone()) };
        // For each junction, its largest branch so far and that branch's device.
        let mut anchors: Vec<Option<(Junction, usize)>> = vec![None; count];
        let mut finish = vec![0.0; count];
        let mut serial = self.serial.clone();
        for &id in flow.order.iter().rev() {
            leaders[id].into_iter().for_each(|leader| serial[leader] &= serial[id]);
        }
        // For each device, when each core is next free.
        let idle = |cores: usize| BinaryHeap::from(vec![Reverse(0u64); cores.clamp(1, 1024)]);
        let mut cores: Vec<_> = links.0.iter().map(|site| idle(site.cores)).collect();
        // For each device, when the thread for serial nodes is next free.
        let mut threads = vec![0; cores.len()];
        for &id in &self.queue {
            let led = leaders[id].and_then(|leader| Some((leader, choices.device(leader)?)));
            if let Some((leader, device)) = led.filter(|&(_, device)| choices.allows(id, device)) {
                self.assign(id, device, choices);
                finish[id] = finish[leader];
                continue;
            }
            let pull = junctions[id].and_then(|ours| {
                match (choices.device(ours.node), anchors[ours.node]) {
                    (Some(device), _) => Some((device, ours.bytes)),
                    (_, Some((theirs, device))) if theirs.branch != ours.branch => {
                        Some((device, ours.bytes.min(theirs.bytes)))
                    }
                    _ => None,
                }
            });
            let rate = |device: usize| {
                let transfer = |input: &End| {
                    choices
                        .device(input.node)
                        .map_or(0.0, |from| links.cost(from, device, input.bytes))
                };
                let arrivals = flow.inputs[id].iter().map(|it| finish[it.node] + transfer(it));
                let core = cores[device].peek().map_or(0, |core| core.0);
                let free = if serial[id] { core.max(threads[device]) } else { core } as f64;
                let end = arrivals.fold(free, f64::max) + nanos[id];
                let onward = pull.map_or(0.0, |(to, bytes)| links.cost(device, to, bytes));
                let traffic: f64 = flow.inputs[id].iter().map(transfer).sum();
                ((end + onward) as u64, traffic as u64, device, end as u64)
            };
            let best = match choices.device(id) {
                Some(device) => Some(rate(device)),
                None => (0..cores.len()).filter(|&it| choices.allows(id, it)).map(rate).min(),
            };
            let Some((.., device, end)) = best else { continue };
            self.assign(id, device, choices);
            finish[id] = end as f64;
            if serial[id] {
                threads[device] = end;
            }
            cores[device].peek_mut().into_iter().for_each(|mut core| core.0 = end);
            if let Some(ours) = junctions[id] {
                let gives_way = |(theirs, _): (Junction, _)| {
                    theirs.branch == ours.branch || theirs.bytes < ours.bytes
                };
                if anchors[ours.node].is_none_or(gives_way) {
                    anchors[ours.node] = Some((ours, device));
                }
            }
        }
        finish.into_iter().fold(0.0, f64::max)
    }

    /// Places a node on `device`, together with its unplaced trivial ancestors.
    fn assign(&self, node: NodeId, device: usize, choices: &mut impl Choices) {
        let mut stack = vec![node];
        while let Some(id) = stack.pop() {
            let is_new = choices.device(id).is_none() && choices.allows(id, device);
            if is_new {
                choices.choose(id, device);
            }
            if is_new || id == node {
                stack.extend(
                    self.flow.inputs[id].iter().map(|it| it.node).filter(|&it| self.trivial[it]),
                );
            }
        }
    }
}
