//! Choosing a device for each node.
//!
//! A colocation group that could go on several devices follows its neighbours: an input's device if
//! it can, so that work goes to the data, or else a consumer's, which puts constants where they are
//! used. Under [`Policy::Spread`] the placer also tries the list scheduler's placements, and keeps
//! the one with the least estimated time.

use std::rc::Rc;

use foldhash::HashMap;
use tensorlane_base::{Result, ensure};
use tensorlane_tensor::DeviceName;

use super::colocate::ColocationGroups;
use super::cost_graph::{CostGraph, TransferCosts};
use super::request::Request;
use super::schedule::{Choices, Scheduler};
use super::swap::swaps;
use super::{Policy, Target};
use crate::{Node, NodeId, Role, TypeCode, ops};

/// Returns the device index of each node in `flow`, and whether the node is on that task's GPU. The
/// entries of pruned nodes are meaningless.
pub fn place(
    request: &Request<'_>,
    order: &[NodeId],
    flow: &CostGraph,
    target: &Target<'_>,
    links: TransferCosts<'_>,
) -> Result<(Vec<usize>, Vec<bool>)> {
    let mut groups = ColocationGroups::new(request, order, target)?;
    let group_of: Vec<_> = (0..groups.requested.len()).map(|id| groups.of(id)).collect();
    let has_gpus = target.gpus.contains(&true);
    let mut on_gpu = vec![false; if has_gpus { group_of.len() } else { 0 }];
    for &id in order.iter().filter(|&&id| has_gpus && groups.requested[group_of[id]].is_gpu()) {
        let node = &request.graph.nodes()[id];
        on_gpu[id] = ops::gpu::can_run(node);
        ensure!(
            on_gpu[id] || target.soft || !node.device.is_gpu(),
            InvalidArgument,
            "{node} asks for a GPU, which has no kernel for that op and dtype; allow soft \
             placement, or put it on the CPU"
        );
    }
    let given = Placer::new(request, order, &group_of, groups.requested, target);
    let mut best = given.clone().follow_neighbours(request, order, flow)?;
    if target.policy == Policy::Spread && target.devices.len() > 1 {
        let scheduler = Scheduler::new(flow, links);
        // Transfers use links and cores even when they are off the critical path.
        let cost = |placer: &mut Placer<'_>| {
            let transfer = |(from, to, bytes)| links.cost(from, to, bytes);
            scheduler.run(placer, false)
                + flow.transfers(&placer.by_node()).map(transfer).sum::<f64>()
        };
        let mut least = cost(&mut best);
        for lookahead in [true, false] {
            let mut placer = given.clone();
            scheduler.run(&mut placer, lookahead);
            let placer = placer.follow_neighbours(request, order, flow)?;
            for mut placer in [placer.swapped(order, flow, links), placer] {
                let nanos = cost(&mut placer);
                if nanos < least {
                    best = placer;
                    least = nanos;
                }
            }
        }
    }
    Ok((best.by_node(), on_gpu))
}

#[derive(Clone)]
struct Group {
    /// Shared with the placer's copies.
    requested: Rc<DeviceName>,
    device: Option<usize>,
}

#[derive(Clone)]
struct Placer<'a> {
    target: &'a Target<'a>,
    /// The root of each node's colocation group, as an index into `groups`.
    group_of: &'a [NodeId],
    groups: Vec<Group>,
}

impl Choices for Placer<'_> {
    /// The source and sink, which follow the graph's own nodes, are on the client's device.
    fn device(&self, node: NodeId) -> Option<usize> {
        self.group_of.get(node).map_or(Some(self.target.client), |&group| self.groups[group].device)
    }

    fn allows(&self, node: NodeId, device: usize) -> bool {
        self.target.suits(&self.groups[self.group_of[node]].requested, device)
    }

    fn choose(&mut self, node: NodeId, device: usize) {
        self.groups[self.group_of[node]].device = Some(device);
    }
}

impl<'a> Placer<'a> {
    /// Places the groups that only one device can take.
    fn new(
        request: &Request<'_>,
        order: &[NodeId],
        group_of: &'a [NodeId],
        requested: Vec<Rc<DeviceName>>,
        target: &'a Target<'a>,
    ) -> Self {
        let groups =
            requested.into_iter().map(|requested| Group { requested, device: None }).collect();
        let mut placer = Self { target, group_of, groups };
        let mut options = placer.options();
        // A fed node does not run, but its requested device still attracts its consumers.
        for id in request.feeds.iter().map(|feed| feed.node).chain(order.iter().copied()) {
            let stays =
                target.policy == Policy::Client && !computes_nothing(&request.graph.nodes()[id]);
            match options.of(&placer.groups[group_of[id]].requested) {
                Some(Choice::Only(device)) => placer.choose(id, device),
                Some(Choice::Preferred(device)) if stays => placer.choose(id, device),
                _ => {}
            }
        }
        placer
    }

    fn options(&self) -> Options<'a> {
        Options { target: self.target, known: HashMap::default() }
    }

    fn by_node(&self) -> Vec<usize> {
        (0..self.group_of.len() + 2)
            .map(|id| self.device(id).unwrap_or(self.target.client))
            .collect()
    }

    /// Places all remaining groups.
    fn follow_neighbours(
        mut self,
        request: &Request<'_>,
        order: &[NodeId],
        flow: &CostGraph,
    ) -> Result<Self> {
        let nodes = request.graph.nodes();
        let mut options = self.options();
        // The second round reaches nodes whose inputs were placed by the first.
        for last_round in [false, true] {
            for &id in order {
                let data = nodes[id].inputs.iter().map(|input| input.node);
                self.follow(id, data.chain(nodes[id].controls.iter().copied()));
            }
            for &id in order.iter().rev() {
                let readers = flow.readers[id].iter().map(|reader| reader.node);
                self.follow(id, readers.filter(|&reader| reader < nodes.len()));
                if last_round && self.device(id).is_none() {
                    let requested = &self.groups[self.group_of[id]].requested;
                    let Some(Choice::Only(device) | Choice::Preferred(device)) =
                        options.of(requested)
                    else {
                        return Err(self.target.no_match(&nodes[id], requested));
                    };
                    self.choose(id, device);
                }
            }
        }
        Ok(self)
    }

    /// This placement with the work of devices exchanged to reduce traffic. Only devices whose
    /// nodes could all run anywhere take part.
    fn swapped(&self, order: &[NodeId], flow: &CostGraph, links: TransferCosts<'_>) -> Self {
        let devices = self.by_node();
        let mut movable = vec![true; self.target.devices.len()];
        // The scheduler gives the client's device the most urgent work, which should stay with the
        // feeds.
        movable[self.target.client] = false;
        let mut anywhere = HashMap::default();
        for &id in order {
            let requested = &*self.groups[self.group_of[id]].requested;
            let all = || (0..movable.len()).all(|device| self.target.suits(requested, device));
            let is_free = *anywhere.entry(requested).or_insert_with(all);
            movable[devices[id]] &= is_free;
        }
        let permutation = swaps(flow, &devices, &movable, links);
        let mut placer = self.clone();
        order.iter().for_each(|&id| placer.choose(id, permutation[devices[id]]));
        placer
    }

    /// Puts `node`, if it has no device yet, beside the first neighbour whose device suits it.
    fn follow(&mut self, node: NodeId, neighbours: impl Iterator<Item = NodeId>) {
        let group = self.group_of[node];
        if let Group { requested, device: None } = &self.groups[group] {
            let mut near = neighbours.filter_map(|neighbour| self.device(neighbour));
            let found = near.find(|&device| self.target.suits(requested, device));
            self.groups[group].device = found;
        }
    }
}

/// Whether a node does so little that separating it from its neighbours would only add a transfer.
fn computes_nothing(node: &Node) -> bool {
    node.inputs.is_empty() && !node.op.starts_with("Collective")
        || node.role() != Role::Plain
        || node.input_code(0) == Some(TypeCode::VARIANT)
        || matches!(
            &*node.op,
            "Identity" | "LoopCond" | "NoOp" | "Rank" | "Shape" | "Size" | "ToBool"
        )
}

#[derive(Clone, Copy)]
enum Choice {
    Only(usize),
    /// Several devices match. This is the client's if that is among them, or else the first.
    Preferred(usize),
}

/// A cache of the devices that match each request, since many nodes share a few requests.
struct Options<'a> {
    target: &'a Target<'a>,
    known: HashMap<DeviceName, Option<Choice>>,
}

impl Options<'_> {
    fn of(&mut self, requested: &DeviceName) -> Option<Choice> {
        if let Some(&choice) = self.known.get(requested) {
            return choice;
        }
        let matching =
            (0..self.target.devices.len()).filter(|&it| self.target.suits(requested, it));
        let kind = if matching.take(2).count() == 1 { Choice::Only } else { Choice::Preferred };
        let choice = self.target.first_match(requested).map(kind);
        self.known.insert(requested.clone(), choice);
        choice
    }
}
