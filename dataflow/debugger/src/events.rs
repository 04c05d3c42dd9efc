//! Runs, graphs and samples as the events that TensorFlow's debugger reads.

use std::hash::{DefaultHasher, Hasher};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;
use tensorlane_formats::proto::summary::Value;
use tensorlane_formats::proto::summary_metadata::PluginData;
use tensorlane_formats::proto::{
    Event, GraphDef, LogMessage, Summary, SummaryMetadata, TensorProto, encode_graph,
    tensor_to_proto,
};

use crate::{Run, Sample};

/// The most bytes of a graph or a tensor in one event of a stream, which fits gRPC's usual limit.
const CHUNK: usize = 4_096_000;

pub(crate) fn micros(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

fn at(time: SystemTime) -> Event {
    Event { wall_time: micros(time) as f64, ..Event::default() }
}

/// The run's metadata, which is the first event of a stream.
pub fn of_run(run: &Run, time: SystemTime) -> Event {
    let Run { index, global_step, names: [feeds, fetches, targets], .. } = run;
    let message = json!({
        "global_step": global_step, "session_run_index": index, "executor_step_index": index,
        "input_names": feeds, "output_names": fetches, "target_nodes": targets,
    });
    Event { log_message: Some(LogMessage { message: message.to_string() }), ..at(time) }
}

/// A graph's hash, and its event.
pub(crate) fn of_graph(graph: &GraphDef, time: SystemTime) -> (u64, Event) {
    let graph_def = encode_graph(graph);
    let mut hasher = DefaultHasher::new();
    hasher.write(&graph_def);
    (hasher.finish(), Event { graph_def, ..at(time) })
}

/// A graph as chunked events, for a gRPC stream.
pub fn graph_chunks(device: &str, graph: &GraphDef, time: SystemTime) -> Vec<Event> {
    let (hash, Event { graph_def, .. }) = of_graph(graph, time);
    let count = graph_def.len().div_ceil(CHUNK);
    let micros = micros(time);
    let chunk = |(index, bytes): (usize, &[u8])| {
        let head = format!("{hash},{device},{micros}|{index}|{count}|");
        Event { graph_def: [head.as_bytes(), bytes].concat(), ..at(time) }
    };
    graph_def.chunks(CHUNK).enumerate().map(chunk).collect()
}

pub(crate) fn of_sample(sample: &Sample) -> Event {
    of_chunk(sample, tensor_to_proto(&sample.tensor), 0, 1)
}

/// A sample as chunked events, for a gRPC stream. A string tensor is split only between elements.
pub fn sample_chunks(sample: &Sample) -> Vec<Event> {
    let mut whole = tensor_to_proto(&sample.tensor);
    let content = std::mem::take(&mut whole.tensor_content);
    let strings = std::mem::take(&mut whole.string_val);
    let part = |at: usize| TensorProto {
        tensor_content: content.slice(at..content.len().min(at + CHUNK)),
        ..whole.clone()
    };
    let mut parts = Vec::from_iter((0..content.len().max(1)).step_by(CHUNK).map(part));
    let mut last = 0;
    let mut room = CHUNK;
    for string in strings {
        // Allow 6 bytes for the protobuf tag and length.
        let len = 6 + string.len();
        if len > room && room < CHUNK {
            parts.push(whole.clone());
            last += 1;
            room = CHUNK;
        }
        room = room.saturating_sub(len);
        parts[last].string_val.push(string);
    }
    let count = parts.len();
    parts
        .into_iter()
        .enumerate()
        .map(|(index, part)| of_chunk(sample, part, index, count))
        .collect()
}

fn of_chunk(sample: &Sample, tensor: TensorProto, index: usize, count: usize) -> Event {
    let Sample { node, slot, op, device, time, .. } = sample;
    let about =
        json!({"device": device, "outputSlot": slot, "numChunks": count, "chunkIndex": index});
    let plugin_data =
        Some(PluginData { plugin_name: "debugger".into(), content: about.to_string().into() });
    let value = Value {
        tag: node.clone(),
        node_name: format!("{node}:{slot}:{op}"),
        tensor: Some(tensor),
        metadata: Some(SummaryMetadata { plugin_data }),
    };
    Event { summary: Some(Summary { value: vec![value] }), ..at(*time) }
}
