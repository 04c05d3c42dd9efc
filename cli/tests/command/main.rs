//! The `tensorlane` command, run as users run it.

mod bench;
#[path = "../../../tests/support/cuda/mod.rs"]
mod cuda;
mod debugging;
mod doctor;
#[path = "../../../tests/support/topology.rs"]
mod generated;
mod gpu;
mod hosts;
mod launch;
mod launchers;
#[path = "../../../tests/support/network.rs"]
mod network;
mod placing;
mod run;
mod serve;
#[path = "../../../tests/support/skip.rs"]
mod skip;
mod soft_roce;
mod topo;
mod verbs;

use std::process::{Command, Output};

fn tensorlane<S: AsRef<std::ffi::OsStr>>(args: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlane"));
    command.args(args).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data"));
    command
}

/// The exit status, standard output and standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.code().unwrap(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

/// The standard output of a command that must succeed and say nothing else.
#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let (status, stdout, stderr) = outcome(command);
    assert_eq!((status, &*stderr), (0, ""), "{command:?}");
    stdout
}

#[track_caller]
fn json(command: &mut Command) -> serde_json::Value {
    serde_json::from_str(&succeeds(command.arg("--json"))).unwrap()
}

/// The command must end with status 1 and one line that holds all of `words`.
#[track_caller]
fn fails(command: &mut Command, words: &[&str]) {
    let (status, stdout, stderr) = outcome(command);
    assert_eq!((status, &*stdout, stderr.lines().count()), (1, "", 1), "{command:?}: {stderr}");
    assert!(words.iter().all(|word| stderr.contains(word)), "{words:?} are not all in {stderr}");
}

#[test]
fn a_wrong_call_has_status_2() {
    for args in [
        "",
        "launch -n 0 -- true",
        "launch -n 2",
        "run m.pb --feed x",
        "run m.pb --fetch y --steps 0",
        "run m.pb --out o.safetensors",
        "run m.pb --fetch y --out y.npy",
        "run m.pb --feed x=x.npy",
        "run m.pb --fetch y --watch x",
        "run m.pb --check-numerics",
        "dumps",
        "bench latency --transport pigeon",
        "bench latency --sizes 8,lots",
        "bench latency -n 1",
        "bench latency --plot latency.png",
        "bench get --mode view",
        "bench step --sizes 3",
        "bench step --device gpu",
        "topo --ranks 0",
        "soft-roce",
        "soft-roce --ports 0 -- true",
        "soft-roce --mtu 1500 -- true",
        "soft-roce --faults drop=2 -- true",
        "soft-roce --port-down 2 -- true",
        "soft-roce --change-gid 1s=here -- true",
        "soft-roce --rtr-fail 101% -- true",
        "soft-roce --limit max_qp=1000000 -- true",
        "soft-roce --limit queues=1 -- true",
        "run m.pb --fetch y --place anywhere",
    ] {
        let (status, stdout, stderr) = outcome(&mut tensorlane(args.split_whitespace()));
        assert!(status == 2 && stdout.is_empty() && !stderr.is_empty(), "{args}: {status}");
    }
}

#[test]
fn settings_are_checked_and_a_misspelt_one_is_warned_of_once() {
    let bench = || tensorlane(["bench", "latency", "--sizes", "8", "--samples", "1"]);
    fails(bench().env("TENSORLANE_PEER_TIMEOUT", "5"), &["TENSORLANE_PEER_TIMEOUT=5", "unit"]);
    fails(bench().env("TENSORLANE_RANK", "0"), &["TENSORLANE_SIZE"]);
    let by_hand = [("RANK", "0"), ("SIZE", "2"), ("ADDR", "[fe80::1%1]:7000"), ("SECRET", "hush")];
    fails(
        bench().envs(by_hand.map(|(name, it)| (format!("TENSORLANE_{name}"), it))),
        &["link-local"],
    );
    succeeds(bench().env("TENSORLANE_TRANSPORT", "verbs").args(["--transport", "shm"]));
    let (status, _, stderr) = outcome(bench().env("TENSORLANE_TRANSPOT", "shm"));
    assert_eq!((status, stderr.lines().count()), (0, 1));
    assert!(stderr.contains("TENSORLANE_TRANSPOT is not a setting"), "{stderr}");
}

#[test]
fn bash_completes_commands_and_their_flags() {
    let script = succeeds(&mut tensorlane(["completions", "bash"]));
    let ask = r#"COMP_WORDS=(tensorlane "$@"); COMP_CWORD=$#; _tensorlane tensorlane "${!#}" ""; echo $COMPREPLY"#;
    for (words, completed) in
        [(&["doc"][..], "doctor\n"), (&["launch", "--keep"], "--keep-going\n")]
    {
        let mut bash = Command::new("bash");
        assert_eq!(
            succeeds(bash.args(["-c", &format!("{script}\n{ask}"), "bash"]).args(words)),
            completed
        );
    }
}
