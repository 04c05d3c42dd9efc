//! `tensorlane soft-roce`, under ordinary verbs programs, as a user that is not root.

mod cases;
mod hosts;
mod stock;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use crate::skip::is_isolated;
use crate::*;

const TENSORLANE: &str = env!("CARGO_BIN_EXE_tensorlane");
const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The library, which Cargo has built as a dependency of these tests.
pub fn library() -> PathBuf {
    Path::new(TENSORLANE).with_file_name("deps/libtensorlane_soft_verbs.so")
}

/// A network namespace with only a loopback interface, in which a test has the ports to itself.
fn lone_host() -> Vec<String> {
    vec![format!("{ROOT}/scripts/isolated.sh")]
}

/// The command line that runs `program` on the device, on the host that `wrapper` leads to. The
/// program is ended if it hangs.
fn on_device(wrapper: &[String], flags: &str, program: &str) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(format!("{ROOT}/scripts/unprivileged.sh"));
    command.args(["timeout", "300", TENSORLANE, "soft-roce", "--library"]).arg(library());
    command.args(flags.split_whitespace()).args(["--", "sh", "-ec", program]).current_dir("/");
    command
}

/// A folder in which any user may write.
fn open_folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    network::shell(&format!("chmod 777 '{}'", folder.path().display()));
    folder
}

fn start(command: &mut Command) -> Child {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// What a program that must succeed has printed, on both streams.
#[track_caller]
fn finish(child: Child, what: &str) -> String {
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success(), "{what} ended with {status}:\n{text}");
    text
}

/// Waits until a server on `host` listens at `port`, of TCP or of connection management.
fn await_listener(host: &network::Host, port: u16) {
    let start = Instant::now();
    let is_there =
        format!("ss -Hltn sport {port}; ss -Hxa | grep tensorlane-soft-roce/{port}/ || true");
    while host.shell(&is_there).is_empty() {
        assert!(start.elapsed() < Duration::from_secs(60), "nobody listens at {port}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn the_program_is_not_root_and_keeps_its_arguments_status_and_preloads() {
    let mut command = on_device(
        &lone_host(),
        "",
        r#"cat /proc/self/uid_map; id -u; echo "$0|$1|$LD_PRELOAD"; exit 7"#,
    );
    let (status, stdout, _) =
        outcome(command.args(["--explain", "a b"]).env("LD_PRELOAD", "libm.so.6"));
    let [map, user, words] = stdout.lines().collect::<Vec<_>>()[..] else { panic!("{stdout}") };
    assert!(user != "0" || !map.ends_with("4294967295"), "it ran as root");
    assert_eq!((status, words), (7, &*format!("--explain|a b|libm.so.6:{}", library().display())));
}

#[test]
fn the_library_is_found_beside_the_command_or_the_way_to_get_it_is_given() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let home = folder.path().join("a folder");
    fs::create_dir(&home).unwrap();
    fs::hard_link(TENSORLANE, home.join("tensorlane")).unwrap();
    let devices = || {
        let mut command = Command::new(home.join("tensorlane"));
        command.args(["soft-roce", "--devices", "2", "--", "ibv_devices"]);
        command
    };
    fails(&mut devices(), &["libtensorlane_soft_verbs.so", "wheel", "make build", "a folder"]);
    fs::hard_link(library(), home.join("libtensorlane_soft_verbs.so")).unwrap();
    assert!(succeeds(&mut devices()).contains("softroce1"));
}

#[test]
fn what_cannot_be_done_is_said_before_the_program_starts() {
    let run = |flags: &str, program| {
        let mut command = tensorlane(["soft-roce", "--library"]);
        command.arg(library()).args(flags.split_whitespace()).args(["--", program]);
        command
    };
    fails(&mut run("--address 203.0.113.9", "true"), &["203.0.113.9", "127.0.0.1 on lo"]);
    fails(&mut run("--port-down 2@1s", "true"), &["no port 2", "--ports"]);
    fails(&mut run("--pcap /no/such/run.pcap", "true"), &["/no/such"]);
    let (status, _, stderr) = outcome(&mut run("", "no-such-program"));
    assert!(status == 127 && stderr.contains("cannot run \"no-such-program\""), "{stderr}");
}

#[test]
fn scripts_find_the_device_in_sysfs() {
    let script = "cd /; test -c /dev/infiniband/uverbs0; test ! -e /sys/class/infiniband/mlx5_0
        ls -l /dev/infiniband >/dev/null; d=/sys/class/infiniband; echo $d/*/ports/*; ls $d/softroce0/device/net
        cat $d/softroce0/ports/*/state $d/softroce0/ports/2/gids/0";
    assert_eq!(
        succeeds(&mut on_device(&lone_host(), "--ports 2 --port-down 2@0s", script)),
        "/sys/class/infiniband/softroce0/ports/1 /sys/class/infiniband/softroce0/ports/2\nlo\n\
         4: ACTIVE\n1: DOWN\n0000:0000:0000:0000:0000:ffff:7f00:0002\n"
    );
}

#[test]
fn an_exec_loses_no_capture_and_one_with_no_packets_is_valid() {
    let folder = open_folder();
    let path = folder.path().display();
    let script = format!("echo earlier >{path}/run.$$.pcap; exec ibv_devinfo");
    succeeds(&mut on_device(&lone_host(), &format!("--pcap {path}/run.pcap"), &script));
    let sizes = network::shell(&format!(
        "cat {path}/run.*[0-9][0-9].pcap; wc -c <$(ls {path}/run.*-2.pcap)"
    ));
    assert_eq!(sizes, "earlier\n24\n");
}

#[test]
fn tshark_decodes_every_opcode_and_connection_management() {
    let folder = open_folder();
    let flags = format!("--pcap {}/run.pcap", folder.path().display());
    let names = "scatter_lists_and_immediate_data atomics a_datagram_can_be_answered_from_its_header \
                 a_connection_carries_its_parameters_both_ways connections_that_are_refused";
    let script = format!("for name in {names}; do {} $name; done", cases::program().display());
    succeeds(&mut on_device(&lone_host(), &flags, &script));
    let tshark = |words| {
        let folder = folder.path().display();
        network::shell(&format!("mergecap -w - {folder}/run.*.pcap | tshark -n -r - {words}"))
    };
    assert_eq!(tshark("-Y '_ws.malformed || !infiniband.invariant.crc'"), "");
    let summary = tshark("-T fields -e _ws.col.Info");
    for words in [
        "Send Last Immediate",
        "RDMA Write First",
        "RDMA Write Last Immediate",
        "RDMA Read Response Middle",
        "Compare Swap",
        "Fetch Add",
        "Atomic Acknowledge",
        "UD Send Only",
        "ConnectRequest",
        "ConnectReply",
        "ReadyToUse",
        "ConnectReject",
        "DisconnectRequest",
        "DisconnectReply",
    ] {
        assert!(summary.contains(words), "{words} is not in {summary}");
    }
}
