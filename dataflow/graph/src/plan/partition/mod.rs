//! Partitioning a placed graph into one graph for each device, joined by sends and receives.

mod copies;
mod feed_fetch;
mod loops;

use std::collections::BTreeMap;

use foldhash::HashMap;
use tensorlane_base::Result;
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_tensor::DeviceName;

use super::request::Request;
use crate::{Attrs, Frames, Graph, Node, NodeId, Output, Role, TypeCode, ops};

/// One device's share of a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    /// The device's index.
    pub device: usize,
    /// Its nodes, in topological order but for the back edges of loops. All their ops and dtypes
    /// are supported.
    pub graph: Graph,
    /// For each node, an estimate in nanoseconds of how long it can be delayed without delaying the
    /// step. It is 0 on the critical path.
    pub slack: Vec<u64>,
}

/// One transfer in each step, or in each iteration of a loop.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edge {
    /// What is sent: `node:slot`, or `^node` for a control edge.
    pub name: String,
    /// The index of the device that sends.
    pub from: usize,
    /// The index of the device that receives.
    pub to: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FeedFetchMode {
    /// Feeds and fetches are in the client's host memory.
    AtClient,
    /// Each device that reads a feed is given it directly. Fetches stay where they are computed or,
    /// if `gathered`, go to the client's device unless they are resource handles.
    InPlace { gathered: bool },
}

/// A data or control dependency in the unpartitioned graph.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Tensor(Output),
    Control(NodeId),
}

/// A node of a partition.
#[derive(Clone, Copy)]
struct Location {
    device: usize,
    node: NodeId,
}

/// Builds the partitions. Add the feeds first, then the nodes in topological order, then the
/// fetches.
pub struct Partitioner<'a> {
    request: &'a Request<'a>,
    frames: &'a Frames,
    devices: &'a [DeviceName],
    /// Whether each node was placed on a GPU. Empty if there are no GPUs.
    on_gpu: &'a [bool],
    /// The `_ToGpu` or `_ToHost` node already added for a tensor on a device.
    copies: HashMap<(usize, Output), NodeId>,
    client: usize,
    parts: BTreeMap<usize, (Graph, Vec<u64>)>,
    edges: Vec<Edge>,
    locations: HashMap<NodeId, Location>,
    mode: FeedFetchMode,
    /// The `_Arg` node for each feed and device.
    args: HashMap<(usize, usize), NodeId>,
    /// How many `_Arg` and `_Retval` nodes each device has so far.
    ports: HashMap<(usize, &'static str), usize>,
    /// The `_Send` and `_Recv` already added for each source and receiving device.
    received: HashMap<(Source, usize), (NodeId, NodeId)>,
    /// Each device's own copy of each `Enter`, so that a loop constant is sent only once.
    enters: HashMap<(NodeId, usize), NodeId>,
    /// The `Merge` inputs that still refer to a `NextIteration` of the unpartitioned graph.
    back_edges: Vec<(Location, usize)>,
    /// For each frame and device, a node that runs once in each iteration.
    pivots: BTreeMap<(usize, usize), NodeId>,
    /// The slack of the node being added.
    slack: u64,
}

impl<'a> Partitioner<'a> {
    pub fn new(
        request: &'a Request<'a>,
        frames: &'a Frames,
        devices: &'a [DeviceName],
        on_gpu: &'a [bool],
        client: usize,
    ) -> Self {
        Self {
            request,
            frames,
            devices,
            on_gpu,
            copies: HashMap::default(),
            client,
            parts: BTreeMap::from([(client, Default::default())]),
            edges: Vec::new(),
            locations: HashMap::default(),
            mode: FeedFetchMode::AtClient,
            args: HashMap::default(),
            ports: HashMap::default(),
            received: HashMap::default(),
            enters: HashMap::default(),
            back_edges: Vec::new(),
            pivots: BTreeMap::new(),
            slack: 0,
        }
    }

    pub fn add_node(&mut self, id: NodeId, device: usize, slack: u64) -> Result<()> {
        self.slack = slack;
        if self.request.graph.nodes()[id].role() != Role::Enter {
            let location = self.copy(id, device)?;
            self.locations.insert(id, location);
        }
        Ok(())
    }

    fn copy(&mut self, id: NodeId, device: usize) -> Result<Location> {
        let nodes = self.request.graph.nodes();
        let mut node = nodes[id].clone();
        let mut back_edges = Vec::new();
        let is_placed_on_gpu = self.on_gpu.get(id) == Some(&true);
        for (index, input) in node.inputs.iter_mut().enumerate() {
            if nodes[input.node].role() == Role::Next && self.request.feed_of(*input).is_none() {
                back_edges.push(index);
            } else {
                *input = self.import_for(Source::Tensor(*input), device, is_placed_on_gpu)?;
            }
        }
        node.controls.retain(|&control| self.request.must_run(control));
        node.controls.sort_unstable();
        node.controls.dedup();
        for control in &mut node.controls {
            *control = self.import(Source::Control(*control), device)?.node;
        }
        let is_on_gpu = self.add_copies(&mut node, &back_edges, device, is_placed_on_gpu)?;
        let location = Location { device, node: self.push(device, node, self.slack) };
        self.move_to_gpu_if(is_on_gpu, location);
        self.back_edges.extend(back_edges.into_iter().map(|index| (location, index)));
        Ok(location)
    }

    pub fn finish(mut self) -> Result<(Vec<Partition>, Vec<Edge>)> {
        self.close_loops()?;
        let partition = |(device, (mut graph, slack)): (_, (Graph, _))| {
            graph.functions = self.request.graph.reached_from(&graph);
            Partition { device, graph, slack }
        };
        Ok((self.parts.into_iter().map(partition).collect(), self.edges))
    }

    /// Makes `source` available on the device `to`, adding a send and a receive if needed.
    fn import(&mut self, source: Source, to: usize) -> Result<Output> {
        self.import_for(source, to, false)
    }

    /// As [`Self::import`]. If `is_for_gpu`, a tensor from another GPU is received straight into
    /// GPU memory.
    fn import_for(&mut self, source: Source, to: usize, is_for_gpu: bool) -> Result<Output> {
        let graph = self.request.graph;
        let (origin, feed) = match source {
            Source::Tensor(tensor) => (tensor, self.request.feed_of(tensor)),
            Source::Control(node) => (Output { node, slot: 0 }, None),
        };
        let (location, slot, frame) = match feed {
            Some(feed) => (self.feed_for(feed, to, is_for_gpu)?, 0, 0),
            None if graph.nodes()[origin.node].role() == Role::Enter => {
                return Ok(Output { node: self.enter(origin.node, to)?, slot: 0 });
            }
            None => {
                (self.locations[&origin.node], origin.slot, self.frames.of_outputs[origin.node])
            }
        };
        if location.device == to {
            return Ok(Output { node: location.node, slot });
        }
        // An edge has the larger slack of its two ends, and a shared send has the least of its
        // edges.
        let slack = self.slack.max(self.parts[&location.device].1[location.node]);
        if let Some(&(send, node)) = self.received.get(&(source, to)) {
            self.parts
                .entry(location.device)
                .and_modify(|(_, all)| all[send] = all[send].min(slack));
            return Ok(Output { node, slot: 0 });
        }
        let (name, slot) = match source {
            Source::Tensor(tensor) => (graph.tensor_name(tensor), Some(slot)),
            Source::Control(node) => (graph.control_name(node), None),
        };
        let ends = self.add_send_recv(
            Edge { name, from: location.device, to },
            location.node,
            slot,
            frame,
            slack,
        )?;
        let is_resident = slot.is_some_and(|slot| {
            self.is_resident(location.device, Output { node: location.node, slot })
        });
        self.move_to_gpu_if(is_for_gpu && is_resident, Location { device: to, node: ends.1 });
        self.received.insert((source, to), ends);
        Ok(Output { node: ends.1, slot: 0 })
    }

    /// Adds the `_Send` and `_Recv` for output `slot` of a partition's node, or for a control edge
    /// if `slot` is `None`.
    fn add_send_recv(
        &mut self,
        edge: Edge,
        node: NodeId,
        slot: Option<usize>,
        frame: usize,
        slack: u64,
    ) -> Result<(NodeId, NodeId)> {
        let Edge { from, to, .. } = edge.clone();
        let number = ("edge", self.edges.len());
        self.edges.push(edge);
        let tensor = slot.map(|slot| Output { node, slot });
        let code = tensor.and_then(|tensor| self.code(from, tensor));
        let mut send = self.generate(ops::SEND, &[number, ("peer", to)], code)?;
        match tensor {
            Some(tensor) => send.inputs.push(tensor),
            None => send.controls.push(node),
        }
        let mut recv = self.generate(ops::RECV, &[number, ("peer", from)], code)?;
        self.pivot(frame, from)?;
        recv.controls.extend(self.pivot(frame, to)?);
        Ok((self.push(from, send, slack), self.push(to, recv, slack)))
    }

    /// A generated node, named after its op and first attribute, and distinct from the user's
    /// nodes.
    fn generate(
        &self,
        op: &str,
        numbers: &[(&str, usize)],
        code: Option<TypeCode>,
    ) -> Result<Node> {
        let name = self.request.graph.free_name(format!("{op}_{}", numbers[0].1));
        let numbers = numbers.iter().map(|&(name, number)| (name, Value::I(number as i64)));
        let dtype = code.map(|code| ("T", Value::Type(code.0)));
        Node::new(name, op.into(), DeviceName::default(), Attrs::from_values(numbers.chain(dtype)))
    }

    fn code(&self, device: usize, tensor: Output) -> Option<TypeCode> {
        self.parts[&device].0.nodes()[tensor.node].output_code(tensor.slot)
    }

    fn push(&mut self, device: usize, mut node: Node, slack: u64) -> NodeId {
        node.device = self.devices[device].clone();
        let (graph, all) = self.parts.entry(device).or_default();
        all.push(slack);
        graph.push(node)
    }
}
