//! The outputs in a plan that watches pick.

use std::collections::BTreeMap;

use tensorlane_base::{Rank, Result, ensure};
use tensorlane_debugger::{DebugOp, Selector, Watch};
use tensorlane_formats::proto::attr_value::Value;
use tensorlane_formats::proto::{AttrValue, GraphDef, NodeDef};
use tensorlane_graph::{Graph, NodeId};
use tensorlane_worker::protocol::Tap;

use crate::Prepared;

/// By partition.
pub struct Taps(pub Vec<Tapped>);

pub struct Tapped {
    pub rank: Rank,
    pub device: String,
    /// Each with its node's name, and the indexes of the watches that want it.
    pub taps: Vec<(Tap, String, Vec<usize>)>,
}

/// Those that `selector` may pick from. Planning's own have no names that a user knows.
fn candidates(graph: &Graph, selector: &Selector) -> Vec<NodeId> {
    match selector {
        Selector::Exact(Some(name), _) => graph.find(name).into_iter().collect(),
        _ => (0..graph.nodes().len())
            .filter(|&id| !graph.nodes()[id].name.starts_with('_'))
            .collect(),
    }
}

impl Taps {
    pub fn find(prepared: &Prepared, watches: &[Watch]) -> Result<Self> {
        let (mut all, mut is_used) = (Vec::new(), vec![false; watches.len()]);
        for part in &prepared.plan.partitions {
            let (nodes, mut picked) =
                (part.graph.nodes(), BTreeMap::<(_, _, DebugOp), Vec<_>>::new());
            for (index, Watch { selector, op, is_strict, .. }) in watches.iter().enumerate() {
                let outputs =
                    |id: NodeId| (0..nodes[id].output_count()).map(move |slot| (id, slot));
                for (id, slot) in candidates(&part.graph, selector).into_iter().flat_map(outputs) {
                    let node = &nodes[id];
                    let dtype =
                        node.output_dtype(slot).ok().filter(|_| selector.picks(&node.name, slot));
                    match dtype {
                        Some(dtype) if op.takes(dtype) => {
                            picked.entry((id, slot, *op)).or_default().push(index)
                        }
                        Some(dtype) => ensure!(
                            !is_strict,
                            InvalidArgument,
                            "{op} cannot watch {node}, which gives {dtype}"
                        ),
                        None => continue,
                    }
                    is_used[index] = true;
                }
            }
            let tap = |((node, slot, op), wanted): ((NodeId, _, _), Vec<usize>)| {
                let is_gated = wanted.iter().all(|&it| watches[it].is_gated);
                (Tap { node, slot, op, is_gated }, nodes[node].name.clone(), wanted)
            };
            let device = prepared.lifetime.master.0.devices[part.device].to_string();
            all.push(Tapped {
                rank: part.device,
                device,
                taps: picked.into_iter().map(tap).collect(),
            });
        }
        match watches.iter().zip(is_used).find(|(watch, is_used)| watch.is_required && !is_used) {
            Some((watch, _)) => Err(watch.selector.in_vain("tensor that the step computes")),
            None => Ok(Self(all)),
        }
    }

    pub fn of(&self, partition: usize) -> Vec<Tap> {
        self.0[partition].taps.iter().map(|it| it.0).collect()
    }
}

impl Tapped {
    /// Adds a node for each tap to its partition's graph, under the name that TensorFlow would give.
    pub fn annotate(&self, mut graph: GraphDef) -> (String, GraphDef) {
        for (index, (Tap { slot, op, is_gated, .. }, node, _)) in self.taps.iter().enumerate() {
            graph.node.push(NodeDef {
                name: format!("__dbg_{node}:{slot}_{index}_{op}"),
                op: op.to_string(),
                input: vec![format!("{node}:{slot}")],
                attr: [("gated_grpc".into(), AttrValue { value: Some(Value::B(*is_gated)) })]
                    .into(),
                ..NodeDef::default()
            });
        }
        // Readers take a graph to be of one device, and its samples too.
        graph.node.iter_mut().for_each(|node| node.device.clone_from(&self.device));
        (self.device.clone(), graph)
    }
}
