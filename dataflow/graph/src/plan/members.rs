//! Telling each collective op which devices take part in its group in the same step.
//!
//! If those are the whole group, as they usually are, its members need no group rendezvous, and
//! their messages are scoped to the step.

use std::collections::{BTreeMap, BTreeSet};

use tensorlane_formats::proto::attr_value::{ListValue, Value};
use tensorlane_tensor::DeviceName;

use super::Partition;
use super::estimate::Estimates;
use crate::{Graph, Node, NodeId, ops};

/// The key of the node's group, if it is known before the step.
fn group_key(node: &Node, estimates: &Estimates<'_>) -> Option<i64> {
    let input = match &*node.op {
        "CollectiveBcastRecvV2" => 1,
        op if op.ends_with("V2") => 2,
        _ => return node.attrs.get("group_key").ok(),
    };
    estimates.ints(node.inputs.get(input)?)?.first().copied()
}

/// Sets [`ops::MEMBERS`] on each collective op. `placement` is indexed by the nodes of `graph`.
pub fn annotate(
    partitions: &mut [Partition],
    graph: &Graph,
    order: &[NodeId],
    placement: &[usize],
    estimates: &Estimates<'_>,
    devices: &[DeviceName],
    is_call: bool,
) {
    let collectives = order.iter().filter(|&&id| graph.nodes()[id].op.starts_with("Collective"));
    let keyed: Vec<_> =
        collectives.map(|&id| (id, group_key(&graph.nodes()[id], estimates))).collect();
    let mut groups = BTreeMap::<_, BTreeSet<_>>::new();
    for &(id, key) in &keyed {
        // TensorFlow orders members by name.
        groups.entry(key).or_default().insert((&devices[placement[id]], placement[id] as i64));
    }
    // A key computed at run time could name any group. An eager call always contains whole groups.
    let is_known = !groups.contains_key(&None) || (is_call && groups.len() == 1);
    for (id, key) in keyed {
        let i = groups[&key].iter().filter(|_| is_known).map(|&(_, device)| device).collect();
        let members = Value::List(Box::new(ListValue { i, ..ListValue::default() }));
        let part = partitions.iter_mut().find(|part| part.device == placement[id]);
        if let Some((copy, part)) =
            part.and_then(|it| Some((it.graph.find(&graph.nodes()[id].name)?, it)))
        {
            let node = part.graph.node_mut(copy);
            node.attrs = node.attrs.with(ops::MEMBERS, members);
        }
    }
}
