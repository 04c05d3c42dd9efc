//! `doctor`, and asking for `verbs`, on any machine.

use std::process::{Command, Stdio};

use crate::*;

#[test]
fn every_pair_of_a_small_job_is_verified_and_a_sample_of_a_large_one() {
    for (ranks, expected) in [(1, 0), (4, 4 * 3), (17, 17 * 5)] {
        let report = json(&mut tensorlane(["doctor", "-n", &ranks.to_string()]));
        let pairs = report["pairs"].as_array().unwrap();
        assert_eq!((report["ranks"].as_array().unwrap().len(), pairs.len()), (ranks, expected));
        assert!(pairs.iter().all(|it| it["transport"] == "shm" && it["error"].is_null()));
    }
}

/// F16, with a library that cannot be loaded, and with a device that no machine has.
#[test]
fn without_rdma_auto_works_verbs_fails_and_doctor_gives_the_remedy() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    for (name, value, cause) in [
        ("LD_LIBRARY_PATH", folder.path().to_str().unwrap(), "libibverbs.so.1 cannot be loaded"),
        ("TENSORLANE_RDMA_DEVICE", "none_0", "there is no "),
    ] {
        let command = |words: &str| {
            let mut command = tensorlane(words.split(' '));
            command.env(name, value);
            command
        };
        let mut auto = command("bench get --sizes 8 --samples 1");
        match name {
            "LD_LIBRARY_PATH" => drop(succeeds(&mut auto)),
            _ => fails(&mut auto, &["the RDMA device that was asked for cannot be used", cause]),
        }
        assert_eq!(outcome(&mut command("doctor -n 1 --transport verbs")).0, 1);
        fails(&mut command("bench get --transport verbs"), &["cannot be used", cause]);
        let (status, stdout, stderr) = outcome(&mut command("doctor --transport verbs"));
        assert_eq!((status, &*stderr), (1, "tensorlane: 2 of 2 reads between ranks failed\n"));
        let problem = format!("ranks 0-1: verbs cannot be used: {cause}");
        for words in ["rank 1 reading rank 0: FAILED", &problem, "  remedy: "] {
            assert!(stdout.contains(words), "{words:?} is not in {stdout}");
        }
    }
}

#[test]
fn the_transports_that_need_no_device_are_usable_and_verified() {
    for transport in ["tcp", "soft-roce", "ofi"] {
        let text = succeeds(&mut tensorlane(["doctor", "-n", "3", "--transport", transport]));
        let read = format!("rank 2 reading rank 1: verified, by {transport} (");
        let either = format!("rank 2 reading ranks 0-1: verified, by {transport} (");
        assert!(text.contains(&format!("{transport}: usable")), "{text}");
        assert!(text.contains(&read) || text.contains(&either), "{text}");
        assert!(text.ends_with("The ranks can talk: all 6 reads were verified.\n"), "{text}");
    }
}

#[test]
fn a_network_that_passes_only_heartbeats_is_diagnosed() {
    let mut doctor = tensorlane(["doctor", "--transport", "soft-roce"]);
    doctor.env("TENSORLANE_SOFT_ROCE_FAULTS", "drop=100%").env("TENSORLANE_PEER_TIMEOUT", "3s");
    let (status, stdout, _) = outcome(&mut doctor);
    assert!(status == 1 && stdout.contains("a firewall that drops UDP"), "{stdout}");
}

#[test]
fn faults_that_would_strike_nothing_are_refused() {
    let mut doctor = tensorlane(["doctor", "-n", "1"]);
    doctor.env("TENSORLANE_SOFT_ROCE_FAULTS", "drop=1%");
    fails(&mut doctor, &["TENSORLANE_SOFT_ROCE_FAULTS needs", "TENSORLANE_TRANSPORT=soft-roce"]);
}

/// Each rank has a host of its own, whose kernel seems to list a device that libibverbs cannot find.
#[test]
fn falling_to_tcp_between_hosts_with_rdma_devices_is_a_warning_and_a_problem() {
    if !skip::is_isolated() {
        return;
    }
    let mut network = network::Network::new();
    let hosts = [0; 4].map(|_| network.host(1500));
    let start = |(rank, host): (usize, &network::Host)| {
        let device = if rank == 3 { "" } else { "mock_0" };
        let script = format!(
            "mount -t tmpfs mock /sys/class; mkdir -p /sys/class/infiniband/{device}; exec \"$@\""
        );
        let mut command = Command::new("env");
        command.args(&host.wrapper).args(["unshare", "--mount", "sh", "-ec", &script, "sh"]);
        command.args([env!("CARGO_BIN_EXE_tensorlane"), "doctor", "--json"]);
        command.env("TENSORLANE_RANK", rank.to_string()).env("TENSORLANE_SIZE", "4");
        command.env("TENSORLANE_ADDR", format!("{}:7000", hosts[0].address(0)));
        command.env("TENSORLANE_SECRET", "a test's secret");
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let ranks = Vec::from_iter(hosts.iter().enumerate().map(start));
    let outputs = Vec::from_iter(ranks.into_iter().map(|it| it.wait_with_output().unwrap()));
    let words = "by tcp, though both ends have an RDMA device, because on rank ";
    for (rank, output) in outputs.iter().enumerate() {
        let said = String::from_utf8_lossy(&output.stderr);
        let warnings = said.lines().filter(|it| it.contains("warning: ") && it.contains(words));
        assert!(output.status.success() && warnings.count() == usize::from(rank < 3), "{said}");
    }
    let report: serde_json::Value = serde_json::from_slice(&outputs[0].stdout).unwrap();
    for pair in report["pairs"].as_array().unwrap() {
        let have_devices = pair["reader"] != 3 && pair["owner"] != 3;
        assert!(
            pair["transport"] == "tcp" && pair["fallback"].is_string() == have_devices,
            "{pair}"
        );
    }
    let problems = report["problems"].to_string();
    let names = |rank| problems.contains(&format!("rank {rank} is reached {words}"));
    assert_eq!([0, 1, 2, 3].map(names), [true, true, true, false], "{problems}");
}

#[test]
fn a_port_that_only_one_end_has_is_reported_to_both() {
    if !skip::is_isolated() {
        return;
    }
    let mut network = network::Network::new();
    let hosts = [network.host_on_both_rails(9000), network.host(9000)];
    let start = |(rank, host): (usize, &network::Host)| {
        let program = env!("CARGO_BIN_EXE_tensorlane");
        let mut command = Command::new("env");
        command.args(&host.wrapper).args([program, "soft-roce", "--library"]);
        command.arg(soft_roce::library()).arg(format!("--devices={}", 2 - rank));
        command.args(["--", program, "doctor", "--json"]);
        command.env("TENSORLANE_RANK", rank.to_string()).env("TENSORLANE_SIZE", "2");
        command.env("TENSORLANE_ADDR", format!("{}:7000", hosts[0].address(0)));
        command.env("TENSORLANE_SECRET", "a test's secret");
        command.stdout(Stdio::piped()).spawn().unwrap()
    };
    let ranks = Vec::from_iter(hosts.iter().enumerate().map(start));
    let outputs = Vec::from_iter(ranks.into_iter().map(|it| it.wait_with_output().unwrap()));
    let report: serde_json::Value = serde_json::from_slice(&outputs[0].stdout).unwrap();
    // How fast the other rail is depends on how busy this machine is.
    let is_of_speed = |it: &&serde_json::Value| it["what"].as_str().unwrap().starts_with("slow: ");
    let all = report["problems"].as_array().unwrap().iter();
    let problems = Vec::from_iter(all.filter(|it| !is_of_speed(it)));
    assert_eq!(problems.len(), 2, "{report}");
    for problem in problems {
        let what = "softroce1:1 of rank 0 (RoCE v2 198.51.100.1) has no partner";
        assert!(problem["what"].as_str().unwrap().contains(what), "{problem}");
        assert!(problem["remedy"].as_str().unwrap().contains("give both hosts a port"));
    }
}
