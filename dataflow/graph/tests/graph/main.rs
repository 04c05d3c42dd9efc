//! Checking and planning, through the public interface.

mod checking;
mod feeding;
mod flow;
mod planning;
mod spreading;

use tensorlane_base::Result;
use tensorlane_formats::parse_graph;
use tensorlane_graph::{Graph, Plan, Signature, Target};
use tensorlane_tensor::DeviceName;

/// Builds a graph from lines of `name Op input... /device attribute=value...`.
///
/// A value is in protobuf's text format. `T` and `dtype` are float32 unless given.
fn try_graph(lines: &str) -> Result<Graph> {
    let mut text = String::from("versions { producer: 1000 }");
    for line in lines.split([';', '\n']).filter(|line| !line.trim().is_empty()) {
        let mut words = line.split_whitespace();
        let name = words.next().unwrap();
        let op = words.next().unwrap();
        text += &format!("node {{ name: '{name}' op: '{op}'");
        for word in ["T=type:DT_FLOAT", "dtype=type:DT_FLOAT"].into_iter().chain(words) {
            text += &match word.split_once('=') {
                Some((key, value)) => format!(" attr {{ key: '{key}' value {{ {value} }} }}"),
                None if word.starts_with('/') => format!(" device: '{word}'"),
                None => format!(" input: '{word}'"),
            };
        }
        text += "}";
    }
    Graph::from_def(parse_graph(&text)?)
}

/// Plans `feeds -> fetches ^targets` on three tasks, of which the first is the client's.
fn try_plan(lines: &str, request: &str) -> Result<Plan> {
    let devices = [0, 1, 2].map(|task| DeviceName::cpu("worker", task));
    plan_on(lines, request, &Target { devices: &devices, ..Target::default() })
}

fn plan_on(lines: &str, request: &str, target: &Target<'_>) -> Result<Plan> {
    let (feeds, wanted) = request.split_once("->").unwrap();
    let wanted = || wanted.split_whitespace();
    let signature = Signature {
        feeds: feeds.split_whitespace().map(String::from).collect(),
        fetches: wanted().filter(|name| !name.starts_with('^')).map(String::from).collect(),
        targets: wanted().filter_map(|name| name.strip_prefix('^')).map(String::from).collect(),
    };
    tensorlane_graph::plan(&try_graph(lines)?, &signature, target)
}

#[track_caller]
fn refused<T>(result: Result<T>, hint: &str) {
    let message = result.err().expect("should be refused").to_string();
    assert!(message.contains(hint), "{message}");
}
