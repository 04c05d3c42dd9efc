//! The command over an RDMA device.

use crate::skip::*;
use crate::*;

/// The command on the software device, whatever other this host has.
fn on_loopback(args: &[&str]) -> Command {
    let mut command = tensorlane(["soft-roce", "--address", "127.0.0.1", "--library"]);
    command.arg(soft_roce::library()).args(["--", env!("CARGO_BIN_EXE_tensorlane")]).args(args);
    command
}

#[test]
fn the_demo_runs_on_three_ranks() {
    if has_rdma() {
        run::check_demo("-n 3 --transport verbs", "verbs");
    }
}

#[test]
fn graphs_match_tensorflow() {
    if has_rdma() {
        run::check_cases("verbs");
    }
}

#[test]
fn every_benchmark_and_mode_gives_its_rows() {
    if has_rdma() {
        bench::check_rows("verbs");
        let step = json(&mut tensorlane("bench step --samples 2 --transport verbs".split(' ')));
        assert_eq!(step[0]["transport"], "verbs");
    }
}

#[test]
fn doctor_shows_the_device_and_verifies_every_pair() {
    let doctor = || on_loopback(&["doctor", "-n", "3", "--transport", "verbs"]);
    let report = json(&mut doctor());
    let pairs = report["pairs"].as_array().unwrap();
    assert!(pairs.len() == 6 && report["problems"] == serde_json::json!([]), "{report}");
    assert!(pairs.iter().all(|it| it["transport"] == "verbs" && it["error"].is_null()));
    let text = succeeds(&mut doctor());
    for words in [
        "ranks 0-2 on ",
        "verbs: usable",
        "device softroce0, used: port 1, GID 0 = RoCE v2 127.0.0.1 on lo",
        "port 1: active, Ethernet",
        "rank 2 reading ranks 0-1: verified, by verbs (it was asked for by name; softroce0:1 to",
    ] {
        assert!(text.contains(words), "{words:?} is not in {text}");
    }
}

/// F4, and its like for each setting.
#[test]
fn each_setting_is_obeyed_or_lists_what_there_is() {
    let bench = |settings: &[(&str, &str)]| {
        let mut command =
            on_loopback(&["bench", "get", "--sizes=8", "--samples=1", "--transport=verbs"]);
        command.envs(settings.iter().map(|(name, it)| (format!("TENSORLANE_RDMA_{name}"), it)));
        command
    };
    fails(&mut bench(&[("GID_INDEX", "9")]), &["no GID at index 9", "0 = RoCE v2 127.0.0.1"]);
    fails(&mut bench(&[("DEVICE", "mlx5_0")]), &["no device mlx5_0", "some of: softroce0"]);
    fails(&mut bench(&[("PORT", "2")]), &["no such port", "one of: 1"]);
    fails(&mut bench(&[("PKEY", "0x8001")]), &["not in that partition", "0xffff"]);
    succeeds(&mut bench(&[
        ("DEVICE", "softroce0"),
        ("PORT", "1"),
        ("GID_INDEX", "0"),
        ("PKEY", "0x7fff"),
        ("SERVICE_LEVEL", "3"),
        ("TRAFFIC_CLASS", "106"),
    ]));
}
