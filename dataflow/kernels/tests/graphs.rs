//! Whole graphs from TensorFlow, planned for two devices and interpreted on one thread.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tensorlane_formats::{npy, read_graph, safetensors};
use tensorlane_graph::{Graph, Plan, Signature, ops};
use tensorlane_tensor::{DeviceName, Heap, Tensor};

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(name)
}

/// Takes the partitions in turn, running each until it needs a tensor that is not yet sent.
fn interpret(plan: &Plan, feeds: &[Tensor]) -> HashMap<usize, Tensor> {
    let mut done = vec![Vec::<Vec<Tensor>>::new(); plan.partitions.len()];
    let mut sent = HashMap::new();
    let mut fetched = HashMap::new();
    for _ in 0..=plan.edges.len() {
        for (part, done) in plan.partitions.iter().zip(&mut done) {
            for node in &part.graph.nodes()[done.len()..] {
                let mut inputs: Vec<_> =
                    node.inputs.iter().map(|it| done[it.node][it.slot].clone()).collect();
                let number = |name| node.attrs.get::<usize>(name).unwrap();
                let mut outputs = Vec::new();
                match &*node.op {
                    ops::ARG => outputs.push(feeds[number("index")].clone()),
                    ops::RETVAL => drop(fetched.insert(number("index"), inputs[0].clone())),
                    ops::SEND => drop(sent.insert(number("edge"), inputs)),
                    ops::RECV => match sent.remove(&number("edge")) {
                        Some(tensors) => outputs = tensors,
                        None => break,
                    },
                    _ => {
                        let kernel = tensorlane_kernels::instantiate(node, &Heap).unwrap();
                        kernel.run(&mut inputs, &Heap, &mut outputs).unwrap();
                    }
                }
                done.push(outputs);
            }
        }
    }
    fetched
}

/// Runs a case in the form of `tests/data/cases.json`, and gives its fetches.
fn check(folder: &Path, case: &Value) -> HashMap<usize, Tensor> {
    let path = |name: &Value| folder.join(name.as_str().unwrap());
    let graph = Graph::from_def(read_graph(&path(&case["graph"])).unwrap()).unwrap();
    let files = case["feeds"].as_object().unwrap();
    let signature = Signature {
        feeds: files.keys().cloned().collect(),
        fetches: serde_json::from_value(case["fetches"].clone()).unwrap(),
        targets: Vec::new(),
    };
    let devices = [0, 1].map(|task| DeviceName::cpu("worker", task));
    let plan = tensorlane_graph::plan(
        &graph,
        &signature,
        &tensorlane_graph::Target { devices: &devices, ..Default::default() },
    )
    .unwrap();
    assert_eq!(plan.partitions.len(), 2, "{case}");
    let feeds = plan.feeds.iter().zip(files.values());
    let feeds = feeds.map(|(feed, file)| feed.accept(npy::read(&path(file), &Heap)?, &Heap));
    let fetched = interpret(&plan, &feeds.map(Result::unwrap).collect::<Vec<_>>());

    let expected = safetensors::read(&path(&case["expected"]), &Heap).unwrap();
    let expected = HashMap::<_, _>::from_iter(expected);
    for (i, name) in signature.fetches.iter().enumerate() {
        let got = &fetched[&i];
        let want = &expected[name];
        let close = match (got.as_slice::<f32>(), want.as_slice::<f32>()) {
            (Ok(got), Ok(want)) => got.iter().zip(want).all(|(a, b)| (a - b).abs() <= 1e-4),
            _ => got == want,
        };
        assert!(close && got.shape() == want.shape(), "'{name}' differs in {case}");
    }
    fetched
}

#[test]
fn split_graphs_match_tensorflow() {
    let folder = folder("tests/data");
    let cases = std::fs::read(folder.join("cases.json")).unwrap();
    let cases: Vec<Value> = serde_json::from_slice(&cases).unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        check(&folder, &case);
    }
}

#[test]
fn the_demo_model_matches_tensorflow_and_reads_its_digits() {
    let folder = folder("examples/digits");
    let case = json!({
        "graph": "model.pb",
        "feeds": {"pixels": "pixels.npy"},
        "fetches": ["digit", "probabilities"],
        "expected": "expected.safetensors",
    });
    assert_eq!(check(&folder, &case)[&0], npy::read(&folder.join("labels.npy"), &Heap).unwrap());
}
