//! A trace in the Trace Event Format: a process for each rank, and an arrow for each transfer.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use tensorlane_base::{Context, Result};

use crate::{NodeTiming, Trace};

/// Receives, which mostly wait, are drawn in rows below those of other nodes.
const FIRST_WAITING_ROW: usize = 1 << 20;

/// Assigns slices to rows. Slices in a row may not overlap, and a waiting node holds no thread, so
/// a row is not a thread.
#[derive(Default)]
struct Rows {
    /// The occupied rows, each with the time at which it becomes free.
    busy: BTreeSet<(Duration, usize)>,
    free: BTreeSet<usize>,
}

impl Rows {
    /// Nodes must be given in order of start time.
    fn place(&mut self, node: &NodeTiming) -> usize {
        while let Some(&(_, row)) = self.busy.first().filter(|it| it.0 < node.start) {
            self.busy.pop_first();
            self.free.insert(row);
        }
        let row = self.free.pop_first().unwrap_or(self.busy.len());
        self.busy.insert((node.end, row));
        row
    }
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

fn encode(trace: &Trace) -> String {
    let mut text = String::from("{\"traceEvents\":[");
    let mut add = |event: Value| {
        let comma = if text.ends_with('[') { "" } else { "," };
        text += &format!("{comma}\n{event}");
    };
    let carried = BTreeMap::from_iter(
        trace.transfers.iter().flat_map(|it| [(it.send, it), (it.receive, it)]),
    );
    let mut rows = BTreeMap::<_, Rows>::new();
    let mut placed = Vec::with_capacity(trace.nodes.len());
    let mut named_ranks = BTreeSet::new();
    let mut named_rows = BTreeSet::new();
    for (index, node) in trace.nodes.iter().enumerate() {
        let pid = node.rank;
        let waits = &*node.op == "_Recv";
        let row = rows.entry((pid, waits)).or_default().place(node);
        let tid = row + 1 + if waits { FIRST_WAITING_ROW } else { 0 };
        placed.push(tid);
        if named_ranks.insert(pid) {
            let name =
                format!("rank {pid} {}", node.device.split("/device:").next().unwrap_or_default());
            add(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));
        }
        if named_rows.insert((pid, tid)) {
            let name = format!("{} {row}", if waits { "receives" } else { "nodes" });
            add(
                json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}),
            );
        }
        let outputs =
            Vec::from_iter(node.outputs.iter().map(|it| format!("{}{:?}", it.dtype, it.shape)));
        let mut slice = json!({
            "ph": "X", "cat": "node", "name": *node.name, "pid": pid, "tid": tid,
            "ts": micros(node.start), "dur": micros(node.end.saturating_sub(node.start)),
            "args": {
                "op": *node.op, "device": *node.device, "thread": node.thread, "outputs": outputs,
                "queued_us": micros(node.start.saturating_sub(node.ready)),
            },
        });
        if let Some(it) = carried.get(&index) {
            slice["name"] =
                format!("{} {}", if waits { "receive" } else { "send" }, it.name).into();
            slice["cat"] = "transfer".into();
            slice["args"]["bytes"] = it.bytes.into();
            slice["args"]["transport"] = it.transport.map(|it| it.name()).into();
            slice["args"]["waited_us"] = micros(it.waited).into();
        }
        add(slice);
    }
    for (id, it) in trace.transfers.iter().enumerate() {
        // An arrow's ends must lie inside their slices.
        let from = &trace.nodes[it.send];
        let to = &trace.nodes[it.receive];
        let inset = Duration::from_nanos(2);
        let ends =
            [("s", it.send, from.start + inset), ("f", it.receive, to.end.saturating_sub(inset))];
        for (phase, node, time) in ends {
            add(json!({
                "ph": phase, "bp": "e", "cat": "transfer", "name": it.name, "id": id,
                "pid": trace.nodes[node].rank, "tid": placed[node], "ts": micros(time),
            }));
        }
    }
    let about =
        json!({"clock_error_us": micros(trace.clock_error), "omitted_nodes": trace.omitted_nodes});
    text + &format!("\n],\"displayTimeUnit\":\"ns\",\"otherData\":{about}}}\n")
}

impl Trace {
    /// Writes it as a Chrome trace, which Perfetto opens too. Replaces any existing file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let text = encode(self);
        tensorlane_formats::replace_file(path, [text.as_bytes()])
            .context(|| format!("cannot write {}", path.display()))
    }
}
