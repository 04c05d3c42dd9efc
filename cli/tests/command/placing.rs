//! `run --place auto` and `--explain`.

use std::fs;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::hosts::report_of_ranks_on;
use crate::network::Network;
use crate::skip::*;
use crate::*;

const SIDE: usize = 384;

/// Four chains of products, added in pairs; `out` is the sum of all elements, which is known.
fn branches() -> NamedTempFile {
    let node = |name: &str, op: &str, inputs: &[&str]| {
        format!(
            "node {{ name: '{name}' op: '{op}' input: {inputs:?} attr {{ key: 'T' value {{ type: DT_FLOAT }} }} }}"
        )
    };
    let constant = |name: &str, dtype: &str, tensor: &str| {
        let value =
            format!("attr {{ key: 'value' value {{ tensor {{ dtype: {dtype} {tensor} }} }} }}");
        format!(
            "node {{ name: '{name}' op: 'Const' attr {{ key: 'dtype' value {{ type: {dtype} }} }} {value} }}"
        )
    };
    let mut text = constant("axes", "DT_INT32", "tensor_shape { dim { size: 2 } } int_val: [0, 1]");
    for (name, depth) in [("a", 9), ("c", 8), ("b", 7), ("d", 6)] {
        let square = format!(
            "tensor_shape {{ dim {{ size: {SIDE} }} dim {{ size: {SIDE} }} }} float_val: {}",
            1.0 / SIDE as f64
        );
        text += &constant(&format!("{name}0"), "DT_FLOAT", &square);
        for n in 0..depth {
            let last = format!("{name}{n}");
            text += &node(&format!("{name}{}", n + 1), "MatMul", &[&last, &last]);
        }
    }
    text += &(node("ab", "Add", &["a9", "b7"]) + &node("s", "Sum", &["ab", "axes"]));
    text += &(node("cd", "Add", &["c8", "d6"]) + &node("t", "Sum", &["cd", "axes"]));
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text + &node("out", "Add", &["s", "t"])).unwrap();
    file
}

/// Each rank believes that it has one core, whatever this machine has.
fn run(command: &mut Command, model: &NamedTempFile) {
    command.env("HWLOC_SYNTHETIC", "pu:1").arg("run").arg(model.path());
    command.args(["--fetch", "out", "--explain"]);
}

#[track_caller]
fn busy_ranks(report: &Value) -> usize {
    let sum = report["fetches"][0]["values"]
        .as_array()
        .map_or(&report["fetches"][0]["values"], |it| &it[0]);
    assert!((sum.as_f64().unwrap() / (4 * SIDE) as f64 - 1.0).abs() < 0.01, "{sum}");
    report["placement"].as_array().unwrap().len()
}

#[test]
fn nodes_are_spread_only_on_request_and_every_node_and_byte_is_explained() {
    let model = branches();
    let mut command = tensorlane([""; 0]);
    run(&mut command, &model);
    let home = json(&mut command);
    assert_eq!((busy_ranks(&home), &home["links"]), (1, &json!([])));

    let mut command = tensorlane([""; 0]);
    run(&mut command, &model);
    let text = succeeds(command.args(["--place", "auto"]));
    assert!(
        text.contains("\nrank 1 (host ")
            && text.contains("\n  a9\n")
            && text.contains("1 -> 0  numa    shm"),
        "{text}"
    );
    let spread = json(&mut command);
    let total = |report: &Value, list: &str, size: fn(&Value) -> u64| {
        report[list].as_array().unwrap().iter().map(size).sum::<u64>()
    };
    let nodes = |it: &Value| it["nodes"].as_array().unwrap().len() as u64;
    let bytes = |it: &Value| it["bytes"].as_u64().unwrap();
    assert_eq!((busy_ranks(&spread), total(&spread, "placement", nodes)), (2, 40));
    assert_eq!(total(&spread, "links", bytes), total(&spread, "edges", bytes));
}

#[test]
fn across_two_hosts_the_heaviest_edges_stay_inside_one() {
    if !is_isolated() {
        return;
    }
    let model = branches();
    let mut network = Network::new();
    let hosts = [network.host(1500), network.host(1500)];
    let report = report_of_ranks_on([0, 1, 0, 1].map(|host| &hosts[host]), |command| {
        run(command, &model);
        command.args(["--place", "auto", "--json"]);
    });
    assert_eq!(busy_ranks(&report), 4);
    for link in report["links"].as_array().unwrap() {
        let is_heavy = link["bytes"].as_u64().unwrap() >= (4 * SIDE * SIDE) as u64;
        let expected = if is_heavy { ["numa", "shm"] } else { ["network", "tcp"] };
        assert!([&link["within"], &link["transport"]] == expected, "{}", report["links"]);
    }
}
