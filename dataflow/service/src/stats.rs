//! A trace as TensorFlow's StepStats.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use tensorlane_debugger::{NodeTiming, OutputInfo, Trace};

use crate::wire::proto::tensor_description::{Allocation, Shape, shape};
use crate::wire::proto::*;

pub fn of(trace: &Trace) -> StepStats {
    let start = trace.start.duration_since(UNIX_EPOCH).unwrap_or_default();
    let mut stats = Vec::from_iter(trace.nodes.iter().map(|node| of_node(node, start)));
    for it in &trace.transfers {
        let from = &trace.nodes[it.send];
        let to = &trace.nodes[it.receive];
        for (index, node) in [(it.send, from), (it.receive, to)] {
            let bytes = it.bytes;
            let waited = it.waited.as_micros();
            let by = it.transport.map(|transport| format!(" by {transport}")).unwrap_or_default();
            // TensorFlow's timeline draws an arrow to a node from each name in its brackets.
            let source = it.name.strip_suffix(":0").unwrap_or(it.name.trim_start_matches('^'));
            stats[index].timeline_label = format!(
                "{} = {}({source}) {bytes} bytes of {} from rank {} to rank {}{by}, waited for {waited} us",
                node.name, node.op, it.name, from.rank, to.rank
            );
        }
    }
    let mut devices = BTreeMap::<_, Vec<_>>::new();
    trace
        .nodes
        .iter()
        .zip(stats)
        .for_each(|(node, it)| devices.entry(&*node.device).or_default().push(it));
    let device =
        |(name, node_stats): (&str, _)| DeviceStepStats { device: name.into(), node_stats };
    StepStats { dev_stats: devices.into_iter().map(device).collect() }
}

fn of_node(node: &NodeTiming, epoch: Duration) -> NodeExecStats {
    let ready = (epoch + node.ready).as_nanos() as i64;
    let start = (epoch + node.start).as_nanos() as i64;
    let took = node.end.saturating_sub(node.start).as_nanos() as i64;
    let output = |OutputInfo { slot, dtype, shape, bytes, .. }: &OutputInfo| NodeOutput {
        slot: *slot as i32,
        tensor_description: Some(TensorDescription {
            dtype: *dtype as i32,
            shape: Some(Shape {
                dim: shape.iter().map(|&it| shape::Dim { size: it as i64 }).collect(),
            }),
            allocation_description: Some(Allocation {
                requested_bytes: *bytes as i64,
                allocator_name: "tensorlane".into(),
            }),
        }),
    };
    NodeExecStats {
        node_name: node.name.to_string(),
        timeline_label: format!("{} = {}()", node.name, node.op),
        thread_id: node.thread,
        output: node.outputs.iter().map(output).collect(),
        scheduled_nanos: ready,
        scheduled_micros: ready / 1000,
        all_start_nanos: start,
        all_start_micros: start / 1000,
        op_end_rel_nanos: took,
        op_end_rel_micros: took / 1000,
        all_end_rel_nanos: took,
        all_end_rel_micros: took / 1000,
    }
}
