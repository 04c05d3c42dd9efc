//! The command over the transports that need no device, on one host and on two.

use std::process::Stdio;

use crate::network::{Host, Network};
use crate::skip::*;
use crate::*;

/// Joins a rank on each of `hosts` by hand. All must succeed, and rank 0 must print JSON.
#[track_caller]
pub fn report_of_ranks_on(hosts: [&Host; 4], prepare: impl Fn(&mut Command)) -> serde_json::Value {
    let start = |rank: usize| {
        let mut command = Command::new("env");
        command.args(&hosts[rank].wrapper).arg(env!("CARGO_BIN_EXE_tensorlane"));
        prepare(&mut command);
        let job = [
            ("RANK", &*rank.to_string()),
            ("SIZE", "4"),
            ("ADDR", "192.0.2.1:7000"),
            ("SECRET", "hush"),
        ];
        command.envs(job.map(|(name, value)| (format!("TENSORLANE_{name}"), value)));
        let child = command.stdout(Stdio::piped()).spawn().unwrap();
        (command, child)
    };
    let ranks = [0, 1, 2, 3].map(start).map(|it| (it.0, it.1.wait_with_output().unwrap()));
    for (command, output) in &ranks {
        assert!(output.status.success(), "{command:?}");
    }
    serde_json::from_slice(&ranks[0].1.stdout).unwrap()
}

#[test]
fn graphs_match_tensorflow_and_every_benchmark_gives_its_rows() {
    for transport in ["tcp", "soft-roce"] {
        run::check_demo(&format!("-n 3 --transport {transport}"), transport);
        run::check_cases(transport);
        bench::check_rows(transport);
    }
}

/// The model's layers are on ranks 0 and 1, so the order of the ranks decides what its edges cross.
#[test]
fn two_hosts_of_two_ranks_run_the_demo() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [network.host(1500), network.host(1500)];
    let words = "run model.pb --feed pixels=pixels.npy --fetch digit --fetch probabilities --json";
    let in_demo = |command: &mut Command| {
        command.args(words.split(' '));
        command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/digits"));
    };
    let mut alone = tensorlane([""; 0]);
    in_demo(&mut alone);
    let expected: serde_json::Value = serde_json::from_str(&succeeds(&mut alone)).unwrap();
    for (layout, asked, used) in [
        ([0, 0, 1, 1], "auto", "shm"),
        ([0, 1, 0, 1], "auto", "tcp"),
        ([0, 1, 0, 1], "soft-roce", "soft-roce"),
    ] {
        let report = report_of_ranks_on(layout.map(|host| &hosts[host]), |command| {
            in_demo(command.env("TENSORLANE_TRANSPORT", asked));
        });
        assert_eq!(report["fetches"], expected["fetches"]);
        assert_eq!(report["edges"][0]["transport"], used);
    }
}
