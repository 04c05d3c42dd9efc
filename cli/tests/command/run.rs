//! The expected values in `tests/data` and `examples/digits` come from TensorFlow.

mod interrupted;
mod stored;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;
use tensorlane::{DType, Tensor};
use tensorlane_formats::{npy, safetensors};
use tensorlane_tensor::Heap;

use crate::*;

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data").join(name)
}

fn run(model: impl AsRef<Path>, flags: &str) -> Command {
    let mut command = tensorlane(["run"]);
    command.arg(model.as_ref()).args(flags.split_whitespace());
    command
}

/// Runs `command` and compares what it stores with what TensorFlow gave.
#[track_caller]
fn matches_tensorflow(command: &mut Command, expected: &str) {
    let folder = TempDir::new().unwrap();
    let out = folder.path().join("out.safetensors");
    succeeds(command.arg("--out").arg(&out));
    let [got, want] = [out, data(expected)].map(|path| safetensors::read(&path, &Heap).unwrap());
    assert_eq!(format!("{got:?}"), format!("{want:?}"));
    for ((name, got), (_, want)) in got.iter().zip(&want) {
        if want.dtype() == DType::F32 {
            let mut pairs =
                got.as_slice::<f32>().unwrap().iter().zip(want.as_slice::<f32>().unwrap());
            assert!(pairs.all(|(got, want)| (got - want).abs() <= 1e-4), "{name} in {command:?}");
        } else {
            assert_eq!(got, want, "{name} in {command:?}");
        }
    }
}

#[test]
fn split_graphs_match_tensorflow() {
    check_cases("shm");
}

pub fn check_cases(transport: &str) {
    let cases: serde_json::Value =
        serde_json::from_slice(&fs::read(data("cases.json")).unwrap()).unwrap();
    assert!(cases.as_array().unwrap().len() > 10);
    for (case, flags) in
        cases.as_array().unwrap().iter().zip(["", "-n 3 --steps 20"].iter().cycle())
    {
        let mut command = run(case["graph"].as_str().unwrap(), flags);
        command.args(["--transport", transport]);
        for (name, file) in case["feeds"].as_object().unwrap() {
            command.arg(format!("--feed={name}={}", file.as_str().unwrap()));
        }
        for fetch in case["fetches"].as_array().unwrap() {
            command.args(["--fetch", fetch.as_str().unwrap()]);
        }
        matches_tensorflow(&mut command, case["expected"].as_str().unwrap());
    }
}

#[test]
fn the_demo_reads_its_digits_and_shows_what_crossed() {
    check_demo("", "shm");
}

pub fn check_demo(flags: &str, transport: &str) {
    let demo = || {
        let feed = "--feed pixels=../../examples/digits/pixels.npy";
        let flags = format!("{feed} --fetch digit --fetch probabilities {flags}");
        run("../../examples/digits/model.pb", &flags)
    };
    matches_tensorflow(&mut demo(), "../../examples/digits/expected.safetensors");
    let report = json(&mut demo());
    let labels = npy::read(&data("../../examples/digits/labels.npy"), &Heap).unwrap();
    assert_eq!(report["fetches"][0]["values"], json!(labels.as_slice::<i64>().unwrap()));
    let activations =
        json!({"name": "hidden/Relu:0", "from": 0, "to": 1, "bytes": 5120, "transport": transport});
    assert!(report["edges"][0] == activations && report["edges"].as_array().unwrap().len() == 3);
    let text = succeeds(&mut demo());
    assert!(
        text.starts_with("digit: int64[10]\n")
            && text.contains(&format!("0 -> 1   5120  {transport}")),
        "{text}"
    );
}

#[test]
fn a_tensor_crosses_once_for_each_destination_and_control_edges_cross_too() {
    let names = |model, fetch| {
        let report = json(&mut run(model, &format!("--feed x=x.npy --fetch {fetch}")));
        report["edges"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["name"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(names("cross_task_edges.pb", "total"), ["product:0", "halves:0", "halves:1"]);
    assert!(names("control_edges.pb", "result").iter().any(|name| name.starts_with('^')));
}

#[test]
fn with_no_fetch_it_lists_inputs_and_outputs() {
    let listing = json(&mut run("../../examples/digits/model.pb", ""));
    assert!(
        listing["inputs"][0]["name"] == "pixels"
            && listing["inputs"][0]["shape"] == json!([null, 64])
    );
    assert!(
        listing["outputs"][0]["name"] == "probabilities"
            && listing["outputs"][1]["dtype"] == "int64"
    );
    let text = succeeds(&mut run("cross_task_edges.pbtxt", ""));
    assert!(text.contains("float32  [4, 4]") && text.contains("total"), "{text}");
}

/// A text graph of float32 nodes: name, op, device and inputs.
fn graph(folder: &TempDir, nodes: &[(&str, &str, &str, &[&str])]) -> PathBuf {
    let node = |&(name, op, device, inputs): &(&str, &str, &str, &[&str])| {
        let types =
            ["T", "dtype"].map(|it| format!("attr {{ key: '{it}' value {{ type: DT_FLOAT }} }}"));
        format!(
            "node {{ name: '{name}' op: '{op}' device: '{device}' input: {inputs:?} {} }}\n",
            types.join(" ")
        )
    };
    let path = folder.path().join("graph.pbtxt");
    fs::write(&path, nodes.iter().map(node).collect::<String>()).unwrap();
    path
}

#[test]
fn a_bad_graph_gets_one_line() {
    let folder = TempDir::new().unwrap();
    for name in ["transformer_block.pb", "cross_task_edges.pbtxt"] {
        let cut = folder.path().join(name);
        fs::write(&cut, &fs::read(data(name)).unwrap()[..333]).unwrap();
        fails(&mut run(&cut, "--fetch total"), &[name]);
        fails(&mut run(&cut, ""), &[name]);
    }
    fails(&mut run("absent.pb", "--fetch y"), &["absent.pb"]);
    fails(&mut run("x.npy", "--fetch y"), &["x.npy"]);

    let x = ("x", "Placeholder", "", &[][..]);
    let case = |nodes: &[_], words| {
        fails(&mut run(graph(&folder, nodes), "--feed x=x.npy --fetch y"), words)
    };
    case(
        &[x, ("y", "Neg", "", &["loop"]), ("loop", "AddV2", "", &["x", "loop"])],
        &["cycle", "'loop'"],
    );
    case(&[x, ("a", "Frob", "", &["x"]), ("y", "Twiddle", "", &["a"])], &["Frob", "Twiddle"]);
    case(
        &[x, ("y", "Neg", "/task:7", &["x"])],
        &["/task:7", "/job:worker/replica:0/task:1/device:CPU:0"],
    );
    case(&[x, ("y", "Neg", "/gpu:0", &["x"])], &["GPU:0", "CPU:0"]);
    case(&[x, ("y", "Neg", "", &["nobody"])], &["'y'", "nobody"]);
}

#[test]
fn a_bad_request_gets_one_line() {
    let folder = TempDir::new().unwrap();
    let feed = |name: &str, tensor: tensorlane::Result<Tensor>| {
        let path = folder.path().join(format!("{name}.npy"));
        npy::write(&path, &tensor.unwrap()).unwrap();
        format!("--feed={name}={}", path.display())
    };
    let edges = |flags| run("cross_task_edges.pb", flags);
    fails(&mut edges("--feed x=x.npy --fetch totl"), &["totl", "total"]);
    fails(&mut edges("--feed ex=x.npy --fetch total"), &["ex", "x"]);
    fails(&mut edges("--fetch total"), &["'x'", "float32[4, 4]"]);
    fails(&mut edges("--feed x=absent.npy --fetch total"), &["absent.npy"]);
    fails(&mut edges("--feed x=tokens.npy --fetch total"), &["'x'", "int32[2, 6]"]);
    fails(&mut edges("--feed x=x.npy --fetch total -n 1"), &["task:1", "task:0"]);
    let bools = feed("x", Tensor::from_slice([4, 4], &[true; 16]));
    fails(edges("--fetch total").arg(bools), &["wrong dtype", "'x'", "bool"]);
    // This one is found by a kernel on the other rank.
    let odd = feed("product", Tensor::from_slice([3], &[0f32; 3]));
    fails(edges("--fetch total").arg(odd), &["node 'halves' (Split) on rank 1"]);
    let huge = feed("tokens", Tensor::from_slice([2, 6], &[1i64 << 40; 12]));
    fails(run("transformer_block.pb", "--fetch encoded").arg(huge), &["'tokens'", "1099511627776"]);
}

#[test]
fn a_failed_run_leaves_an_earlier_output_whole() {
    let folder = TempDir::new().unwrap();
    let out = folder.path().join("out.safetensors");
    let edges = |flags| {
        let mut command = run("cross_task_edges.pb", flags);
        command.arg("--out").arg(&out);
        command
    };
    succeeds(&mut edges("--feed x=x.npy --fetch total:0"));
    let earlier = fs::read(&out).unwrap();
    assert_eq!(safetensors::read(&out, &Heap).unwrap()[0].0, "total:0");
    fails(&mut edges("--feed product=tokens.npy --fetch total"), &["'product'"]);
    assert!(
        fs::read(&out).unwrap() == earlier && fs::read_dir(folder.path()).unwrap().count() == 1
    );
}

#[test]
fn an_idle_rank_that_is_stopped_cannot_hold_up_the_end() {
    // Rank 0 waits for its feed on a pipe, by which time every rank has joined.
    let folder = TempDir::new().unwrap();
    let pipe = folder.path().join("x.npy");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let mut command = run("cross_task_edges.pb", "-n 3 --fetch total");
    command.arg(format!("--feed=x={}", pipe.display())).env("TENSORLANE_PEER_TIMEOUT", "3s");
    let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut feed = fs::File::options().write(true).open(&pipe).unwrap();
    let of_job = |pid: &i32| {
        let read = |file| {
            fs::read(format!("/proc/{pid}/{file}"))
                .map(|it| String::from_utf8_lossy(&it).into_owned())
        };
        read("status").is_ok_and(|it| it.contains(&format!("PPid:\t{}\n", child.id())))
            && read("environ").is_ok_and(|it| it.contains("TENSORLANE_RANK=2"))
    };
    let mut pids =
        fs::read_dir("/proc").unwrap().filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    kill_process(Pid::from_raw(pids.find(of_job).unwrap()).unwrap(), Signal::STOP).unwrap();
    feed.write_all(&fs::read(data("x.npy")).unwrap()).unwrap();
    drop(feed);
    let Output { status, stderr, .. } = child.wait_with_output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(status.code() == Some(1) && stderr.contains("rank 2"), "{stderr}");
}

#[test]
fn a_constant_is_expanded_only_if_a_fetch_needs_it() {
    let constant = |name: &str, size: u64| {
        let tensor = format!(
            "tensor {{ dtype: DT_FLOAT tensor_shape {{ dim {{ size: {size} }} }} float_val: [2, 3] }}"
        );
        let attrs = format!(
            "attr {{ key: 'dtype' value {{ type: DT_FLOAT }} }} attr {{ key: 'value' value {{ {tensor} }} }}"
        );
        format!("node {{ name: '{name}' op: 'Const' device: '/task:1' {attrs} }}")
    };
    let folder = TempDir::new().unwrap();
    let model = folder.path().join("constants.pbtxt");
    fs::write(&model, constant("small", 2) + &constant("vast", 1 << 50) + &constant("overfull", 1))
        .unwrap();
    assert_eq!(json(&mut run(&model, "--fetch small"))["fetches"][0]["values"], json!([2.0, 3.0]));
    fails(&mut run(&model, "--fetch vast"), &["'vast'", "TENSORLANE_ARENA_LIMIT"]);
    fails(&mut run(&model, "--fetch overfull"), &["node 'overfull' (Const): attribute 'value'"]);
}
