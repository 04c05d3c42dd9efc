//! The scheduler's model of a step: node run times, edge sizes, and transfer costs between devices.
//! Times are in nanoseconds.

use foldhash::HashSet;

use super::estimate::Estimates;
use super::request::Request;
use crate::{NodeId, Output, Role};

/// A device's location. The ids are arbitrary, but equal for devices that share a host or a NUMA
/// node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Site {
    /// Its host.
    pub host: usize,
    /// Its NUMA node there.
    pub numa: usize,
    /// How many nodes it can run at once; 0 counts as 1.
    pub cores: usize,
}

/// The cost of moving a tensor between any two devices.
#[derive(Clone, Copy)]
pub struct TransferCosts<'a>(pub &'a [Site]);

impl TransferCosts<'_> {
    /// The latencies include waking a sleeping worker. The network is assumed to be slow enough for
    /// TCP to saturate, so that plans err towards keeping work local.
    pub fn cost(self, from: usize, to: usize, bytes: f64) -> f64 {
        let one = self.0[from];
        let other = self.0[to];
        match (from == to, one.host == other.host, one.numa == other.numa) {
            (true, ..) => 0.0,
            (_, true, true) => 5_000.0 + bytes / 12.0,
            (_, true, false) => 8_000.0 + bytes / 6.0,
            (_, false, _) => 30_000.0 + bytes / 2.0,
        }
    }
}

/// One end of an edge, as seen from the other.
#[derive(Clone, Copy)]
pub struct End {
    pub node: NodeId,
    /// The tensor, or `None` for a control edge.
    tensor: Option<Output>,
    pub bytes: f64,
}

/// A graph with costs, in tables indexed by node. Two extra nodes at the end stand for the client:
/// a source for the feeds, and a sink for the fetches.
pub struct CostGraph {
    /// The nodes that run, in topological order.
    pub order: Vec<NodeId>,
    pub nanos: Vec<f64>,
    pub inputs: Vec<Vec<End>>,
    pub readers: Vec<Vec<End>>,
}

impl CostGraph {
    pub fn new(request: &Request<'_>, order: &[NodeId], estimates: &Estimates<'_>) -> Self {
        let nodes = request.graph.nodes();
        let source = nodes.len();
        let sink = nodes.len() + 1;
        let ends = |tensors: &[Output], controls: &[NodeId]| -> Vec<End> {
            // A loop counts as one iteration.
            let forward = tensors.iter().filter(|it| nodes[it.node].role() != Role::Next);
            let data = forward.map(|&tensor| End {
                node: request.feed_of(tensor).map_or(tensor.node, |_| source),
                tensor: Some(tensor),
                bytes: estimates.bytes(tensor),
            });
            let controls = controls.iter().filter(|&&node| request.must_run(node));
            data.chain(controls.map(|&node| End { node, tensor: None, bytes: 0.0 })).collect()
        };
        let mut inputs = vec![Vec::new(); sink + 1];
        let mut readers = vec![Vec::new(); sink + 1];
        order.iter().for_each(|&id| inputs[id] = ends(&nodes[id].inputs, &nodes[id].controls));
        inputs[sink] = ends(&request.fetches, &request.targets);
        for &node in order.iter().chain([&sink]) {
            inputs[node].iter().for_each(|&input| readers[input.node].push(End { node, ..input }));
        }
        let nanos = [&estimates.nanos[..], &[0.0; 2]].concat();
        Self { order: [&[source], order, &[sink]].concat(), nanos, inputs, readers }
    }

    /// Each transfer's source device, destination device and bytes. A tensor is sent once to each
    /// device that reads it.
    pub fn transfers<'a>(
        &'a self,
        devices: &'a [usize],
    ) -> impl Iterator<Item = (usize, usize, f64)> + 'a {
        let mut sent = HashSet::default();
        let edges = self
            .order
            .iter()
            .flat_map(move |&id| self.inputs[id].iter().map(move |it| (it, devices[id])));
        edges
            .filter(move |&(it, to)| {
                devices[it.node] != to && sent.insert((it.node, it.tensor, to))
            })
            .map(move |(it, to)| (devices[it.node], to, it.bytes))
    }

    /// Each node's bottom level: the longest path from its start to the end of the step, if edges
    /// take `cost`.
    pub fn bottom_levels(&self, cost: impl Fn(NodeId, End) -> f64) -> Vec<f64> {
        let mut bottom_levels = vec![0.0; self.nanos.len()];
        for &id in self.order.iter().rev() {
            let onward =
                self.readers[id].iter().map(|&end| cost(id, end) + bottom_levels[end.node]);
            bottom_levels[id] = self.nanos[id] + onward.fold(0.0, f64::max);
        }
        bottom_levels
    }

    /// Each node's slack: how long it can be delayed without lengthening the critical path.
    pub fn slack(&self, devices: &[usize], links: TransferCosts<'_>) -> Vec<u64> {
        let cost = |from: NodeId, to: NodeId, bytes| links.cost(devices[from], devices[to], bytes);
        let bottom_levels = self.bottom_levels(|id, end| cost(id, end.node, end.bytes));
        let mut starts = vec![0.0; self.nanos.len()];
        for &id in &self.order {
            let arrival =
                |it: &End| starts[it.node] + self.nanos[it.node] + cost(it.node, id, it.bytes);
            starts[id] = self.inputs[id].iter().map(arrival).fold(0.0, f64::max);
        }
        let critical = bottom_levels.iter().copied().fold(0.0, f64::max);
        starts
            .iter()
            .zip(bottom_levels)
            .map(|(start, bottom_level)| (critical - start - bottom_level).round() as u64)
            .collect()
    }
}
