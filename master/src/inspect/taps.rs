//! Resolves watches to node outputs in a plan, and builds the debug graphs that sinks receive.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use tensorlane_base::{Rank, Result, ensure};
use tensorlane_debugger::{DebugOp, Selector, Watch};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{AttrValue, GraphDef, NodeDef};
use tensorlane_graph::{Node, ops, split_name};
use tensorlane_tensor::DType;
use tensorlane_worker::protocol::Tap;

use crate::Prepared;

/// The watched outputs of each partition.
pub struct Taps(pub Vec<Tapped>);

pub struct Tapped {
    pub rank: Rank,
    pub device: String,
    /// Each tap, with its tensor's node name and slot in the user's graph, and the indexes of the
    /// watches that select it.
    pub taps: Vec<(Tap, (String, usize), Vec<usize>)>,
}

/// An output that a watch could select.
struct Candidate {
    partition: usize,
    node: usize,
    slot: usize,
    dtype: DType,
}

/// An output's node name and slot in the user's graph. `None` if planning added the node.
fn known_as<'a>(prepared: &'a Prepared, node: &'a Node, slot: usize) -> Option<(&'a str, usize)> {
    if node.op == ops::ARG {
        return Some(split_name(
            prepared.signature.feeds.get(node.attrs.get::<usize>("index").ok()?)?,
        ));
    }
    let stands_for =
        prepared.plan.lowered_outputs.get(&node.name).map(|(name, slot)| (&**name, *slot));
    stands_for.or((!node.name.starts_with('_')).then_some((&node.name, slot)))
}

/// Lists the outputs that can be watched. For a node that is copied to several devices, such as a
/// loop's constant, only the first copy is listed.
fn candidates(prepared: &Prepared) -> BTreeMap<(&str, usize), Candidate> {
    let mut all = BTreeMap::new();
    for (partition, part) in prepared.plan.partitions.iter().enumerate() {
        for (id, node) in part.graph.nodes().iter().enumerate() {
            for slot in 0..node.output_count() {
                if let (Some(name), Ok(dtype)) =
                    (known_as(prepared, node, slot), node.output_dtype(slot))
                {
                    all.entry(name).or_insert(Candidate { partition, node: id, slot, dtype });
                }
            }
        }
    }
    all
}

impl Taps {
    pub fn find(prepared: &Prepared, watches: &[Watch]) -> Result<Self> {
        let all = if watches.is_empty() { BTreeMap::new() } else { candidates(prepared) };
        let mut picked = BTreeMap::<(_, _, _, DebugOp), (_, Vec<_>)>::new();
        for (index, Watch { selector, op, is_strict, is_required, .. }) in
            watches.iter().enumerate()
        {
            let among = match selector {
                Selector::Exact(Some(name), _) => all.range((&**name, 0)..=(&**name, usize::MAX)),
                _ => all.range(..),
            };
            let mut among =
                among.filter(|((node, slot), _)| selector.picks(node, *slot)).peekable();
            if *is_required && among.peek().is_none() {
                return Err(selector.no_match_error("tensor that the step computes"));
            }
            for (&name, &Candidate { partition, node, slot, dtype }) in among {
                ensure!(
                    op.takes(dtype) || !is_strict,
                    InvalidArgument,
                    "{op} cannot watch node '{}', which gives {dtype}",
                    name.0
                );
                if op.takes(dtype) {
                    picked
                        .entry((partition, node, slot, *op))
                        .or_insert((name, Vec::new()))
                        .1
                        .push(index);
                }
            }
        }
        let devices = &prepared.lifetime.env.devices;
        let untapped =
            |rank: Rank| Tapped { rank, device: devices[rank].to_string(), taps: Vec::new() };
        let mut parts =
            Vec::from_iter(prepared.plan.partitions.iter().map(|part| untapped(part.device)));
        for ((partition, node, slot, op), (name, wanted)) in picked {
            let is_gated = wanted.iter().all(|&it| watches[it].is_gated);
            parts[partition].taps.push((
                Tap { node, slot, op, is_gated },
                (name.0.into(), name.1),
                wanted,
            ));
        }
        Ok(Self(parts))
    }

    pub fn of(&self, partition: usize) -> Vec<Tap> {
        self.0[partition].taps.iter().map(|it| it.0).collect()
    }

    /// Returns each device's name and debug graph. TensorFlow's debugger needs a debug node for
    /// each sample, on the sample's device, and node names that are unique across devices.
    pub fn annotate(&self, graphs: Vec<GraphDef>) -> Vec<(String, GraphDef)> {
        let tapped =
            self.0.iter().flat_map(|part| part.taps.iter().map(|it| (it.1.0.clone(), part.rank)));
        let mut homes = HashMap::from_iter(tapped);
        let mut all = Vec::new();
        for (part, mut graph) in self.0.iter().zip(graphs).filter(|it| !it.1.node.is_empty()) {
            let names = graph.node.iter().map(|node| node.name.clone());
            let repeats = HashSet::from_iter(
                names.filter(|it| *homes.entry(it.clone()).or_insert(part.rank) != part.rank),
            );
            for text in
                graph.node.iter_mut().flat_map(|it| it.input.iter_mut().chain([&mut it.name]))
            {
                let name = split_name(text.trim_start_matches('^')).0;
                if repeats.contains(name) {
                    *text = text.replacen(name, &format!("{name}/_on_rank_{}", part.rank), 1);
                }
            }
            part.add_nodes(&mut graph);
            graph.node.iter_mut().for_each(|node| node.device.clone_from(&part.device));
            all.push((part.device.clone(), graph));
        }
        all
    }
}

impl Tapped {
    fn add_nodes(&self, graph: &mut GraphDef) {
        let mut names = HashSet::from_iter(graph.node.iter().map(|it| it.name.clone()));
        for (index, (Tap { op, is_gated, .. }, (node, slot), _)) in self.taps.iter().enumerate() {
            if names.insert(node.clone()) {
                graph.node.push(NodeDef {
                    name: node.clone(),
                    op: "IdentityN".into(),
                    ..NodeDef::default()
                });
            }
            graph.node.push(NodeDef {
                name: format!("__dbg_{node}:{slot}_{index}_{op}"),
                op: op.to_string(),
                input: vec![format!("{node}:{slot}")],
                attr: [("gated_grpc".into(), AttrValue { value: Some(Value::B(*is_gated)) })]
                    .into(),
                ..NodeDef::default()
            });
        }
    }
}
