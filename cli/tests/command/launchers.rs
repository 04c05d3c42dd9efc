//! The command under the real mpirun, mpiexec, prterun and srun, with no setting of ours.

use std::thread;

use crate::network::{Host, Network};
use crate::skip::*;
use crate::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";
const MPICH: &str = "mpiexec.mpich";
const PRTERUN: &str = "target/mpi/bin/prterun --allow-run-as-root --map-by :oversubscribe";

/// A shell script in which `$T` is the command.
fn script(wrapper: &[&str], text: &str) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).args(["bash", "-ec", text]).current_dir(ROOT);
    command.env("T", env!("CARGO_BIN_EXE_tensorlane"));
    command
}

/// The transport of each read that `doctor --json` has verified, in each report that it printed.
#[track_caller]
fn verified(command: &mut Command) -> Vec<Vec<String>> {
    let (status, stdout, stderr) = outcome(command);
    assert_eq!(status, 0, "{command:?}: {stdout}{stderr}");
    let reports = serde_json::Deserializer::from_str(&stdout).into_iter::<serde_json::Value>();
    let transports = |report: serde_json::Value| {
        let pairs = report["pairs"].as_array().unwrap().iter();
        pairs.map(|pair| pair["transport"].as_str().unwrap().to_owned()).collect()
    };
    reports.map(Result::unwrap).map(transports).collect()
}

#[test]
fn jobs_of_open_mpi_and_mpich_run_at_once_and_never_meet() {
    if !is_isolated() {
        return;
    }
    thread::scope(|scope| {
        for (launcher, ranks) in [(OPEN_MPI, 2), (OPEN_MPI, 3), (MPICH, 2), (MPICH, 4), (MPICH, 1)]
        {
            scope.spawn(move || {
                // Two of Open MPI's that start at once race to make their common folder.
                let folder = tempfile::tempdir().unwrap();
                let mut job = script(&[], &format!("{launcher} -n {ranks} $T doctor --json"));
                let reports = verified(job.env("TMPDIR", folder.path()));
                assert_eq!(reports, [vec!["shm"; ranks * (ranks - 1)]]);
            });
        }
    });
}

#[test]
fn srun_works_with_each_exchange_and_the_sbatch_example_runs() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let home = tempfile::tempdir().unwrap();
    let host = network.host(1500);
    let wrapper: Vec<_> =
        host.wrapper.iter().map(String::as_str).chain(["scripts/slurm.sh"]).collect();
    let text = r#"
        for kind in pmix pmi2 none; do srun --mpi=$kind -n 3 $T doctor --json; done
        typed='$T doctor -n 2 --json >~/typed && srun --overlap -n 3 $T doctor --json >>~/typed'
        python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' srun -n 3 --pty bash -c \
            "[ \$SLURM_PROCID != 0 ] || { $typed; }; exit" >&2
        cat ~/typed
        alone='TENSORLANE_RANK=0 TENSORLANE_SIZE=1'
        env $alone srun -n 3 $T doctor --json
        env $alone srun -n 3 bash -c 'exec $T doctor --json'
        env $alone srun -n 3 sh -c 'exec $T doctor --json'
        srun -n 2 --output ~/alone%t env $alone $T doctor --json; cat ~/alone?
        export MASTER_ADDR=127.0.0.1
        for shell in bash sh; do
            part='RANK=$((SLURM_PROCID + 1)) WORLD_SIZE=3 exec $T doctor --json'
            srun -n 2 $shell -c "$part" & RANK=0 WORLD_SIZE=3 $T doctor --json; wait $!
        done
        RANK=0 WORLD_SIZE=7 srun -n 2 $T doctor --json
        PATH=${T%/*}:$PATH sbatch --quiet --wait --nodes 1 --output ~/log examples/digits/job.sbatch"#;
    let reads = verified(script(&wrapper, text).env("HOME", home.path()));
    assert_eq!(reads, [6, 6, 6, 2, 6, 6, 6, 6, 0, 0, 6, 6, 2].map(|count| vec!["shm"; count]));
    let log = std::fs::read_to_string(home.path().join("log")).unwrap();
    assert!(log.contains("all 2 reads were verified") && log.contains("digit: int64[10]"), "{log}");
    assert_eq!(home.path().join(".cache/tensorlane").read_dir().unwrap().count(), 0);
}

#[test]
fn launchers_that_do_not_give_the_size_are_asked_for_it() {
    if !is_isolated() {
        return;
    }
    if !std::path::Path::new(ROOT).join("target/mpi").exists() {
        return skip("it needs `scripts/setup.sh mpi`");
    }
    for launcher in [PRTERUN, "mpiexec.mpich -pmi-port"] {
        let text = format!(
            "{launcher} -n 3 $T doctor --json; {launcher} -n 1 $T doctor --json
             {launcher} -n 2 $T bench latency --sizes 8 --samples 1 >&2"
        );
        assert_eq!(verified(&mut script(&[], &text)), [vec!["shm"; 6], vec![]]);
    }
}

/// Rank 0 starts last. The port is PyTorch's default, in a network namespace of the test's own.
#[test]
fn pytorchs_variables_alone_form_a_job() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [network.host(1500), network.host(1500)];
    let [a, b] = hosts.each_ref().map(|host| host.wrapper.join(" "));
    for master in ["192.0.2.1", "2001:db8::1"] {
        let text = format!(
            "export WORLD_SIZE=3 MASTER_ADDR={master}
             RANK=2 {b} $T doctor --json & far=$!; RANK=1 {a} $T doctor --json & near=$!
             sleep 0.3; MASTER_ADDR=localhost RANK=0 {a} $T doctor --json; wait $far; wait $near"
        );
        let mut reads = verified(&mut script(&[], &text)).concat();
        reads.sort();
        assert_eq!(reads, [&["shm"; 2][..], &["tcp"; 4]].concat());
    }
}

#[test]
fn a_wrapper_that_sets_pytorchs_variables_joins_the_ranks_of_other_launchers() {
    if !is_isolated() {
        return;
    }
    let wrapper =
        "env RANK=$r WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 sh -c 'exec $T doctor --json >>\"$R\"'";
    for launcher in ["PALS_RANKID=$r", "$T launch -n 1 --"] {
        let report = tempfile::NamedTempFile::new().unwrap();
        let text = format!(r#"for r in 0 1; do {launcher} {wrapper} & done; wait; cat "$R""#);
        assert_eq!(verified(script(&[], &text).env("R", report.path())), [["shm"; 2]], "{text}");
    }
}

/// Rank 0 is asked while it waits for rank 1.
#[test]
fn a_loopback_master_address_keeps_a_job_off_the_network() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let host = network.host(1500);
    let wrapper = Vec::from_iter(host.wrapper.iter().map(String::as_str));
    for master in ["127.0.0.1", "::1", "localhost LOCAL_WORLD_SIZE=2"] {
        let text = format!(
            "export WORLD_SIZE=2 MASTER_ADDR={master}
             RANK=0 $T doctor >&2 & root=$!
             until ss -Hltn | grep -q :29500; do kill -0 $root; sleep 0.05; done
             ss -Hltn; RANK=1 $T doctor >&2; wait $root"
        );
        let (status, sockets, stderr) = outcome(&mut script(&wrapper, &text));
        assert_eq!(status, 0, "{stderr}");
        let is_local = |line: &str| line.contains(" 127.0.0.1:") || line.contains(" [::1]:");
        assert!(sockets.lines().count() > 1 && sockets.lines().all(is_local), "{sockets}");
    }
}

#[test]
fn the_inner_of_two_launchers_makes_the_job() {
    if !is_isolated() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("report");
    let ours = "$T launch -n 2 --";
    let bare = "env RANK=0 WORLD_SIZE=7 MASTER_ADDR=127.0.0.1";
    for (outer, inner) in [
        ("$T launch -n 1 --", &*format!("{OPEN_MPI} -n 2")),
        ("$T launch -n 1 --", &format!("{MPICH} -n 2")),
        (&format!("{OPEN_MPI} -n 1"), &format!("{MPICH} -n 2")),
        (&format!("{MPICH} -n 1"), &format!("{OPEN_MPI} -n 2")),
        (&format!("{MPICH} -n 1"), ours),
        (bare, &format!("{MPICH} -n 2")),
    ] {
        let text = format!(r#"{outer} {inner} sh -c '$T doctor --json >>"$R"'; cat "$R"; rm "$R""#);
        let mut job = script(&[], &text);
        let reports = verified(job.env("R", &report).env("TMPDIR", folder.path()));
        assert_eq!(reports, [["shm"; 2]], "{text}");
    }
}

/// A command for mpiexec that runs `doctor` with a rank on each of `hosts`.
fn doctor_on(hosts: &[&Host]) -> Command {
    let names = (1..=hosts.len()).map(|number| format!("127.0.0.{number}"));
    let ranks =
        hosts.iter().map(|host| format!("-n 1 {} $T doctor --json", host.wrapper.join(" ")));
    let names = Vec::from_iter(names).join(",");
    let ranks = Vec::from_iter(ranks).join(" : ");
    script(&[], &format!("{MPICH} -launcher fork -hosts {names} {ranks}"))
}

#[test]
fn hosts_that_share_an_address_family_connect_and_a_pair_that_does_not_is_named() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let [head, dual, only_4, only_6] = [(); 4].map(|()| network.host(1500));
    only_4.shell("ip -6 address flush dev eth0");
    only_6.shell("ip -4 address flush dev eth0");
    // As a container bridge's would be, an address of rank 0's is of no use to anyone.
    head.shell("ip address add 172.17.0.1/16 dev eth0");
    for transport in ["tcp", "soft-roce"] {
        let mut job = doctor_on(&[&head, &dual, &only_6]);
        let reads = verified(job.env("TENSORLANE_TRANSPORT", transport)).concat();
        assert_eq!(reads, [transport; 6]);
    }
    let by_hand = format!(
        "TENSORLANE_RANK=1 TENSORLANE_SIZE=2 TENSORLANE_ADDR=192.0.2.3:7000 TENSORLANE_SECRET=s {} $T doctor",
        only_6.wrapper.join(" ")
    );
    for (mut job, words) in [
        (doctor_on(&[&head, &only_4, &only_6]), "have no address family in common"),
        (script(&[], &by_hand), "has no route to rank 0"),
    ] {
        let (status, stdout, stderr) = outcome(&mut job);
        let said = stdout + &stderr;
        let names_both =
            |line: &str| ["192.0.2.3", "2001:db8::4", words].map(|it| line.contains(it));
        assert!(status != 0 && said.lines().any(|it| names_both(it) == [true; 3]), "{said}");
    }
    // IPv4 looks right from both ends, and carries nothing.
    network.filter("meta protocol ip drop");
    assert_eq!(verified(&mut doctor_on(&[&head, &dual])).concat(), ["tcp"; 2]);
}

#[test]
fn ranks_on_two_ipv4_networks_use_the_ipv6_one_that_they_share() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let [head, first, second] = [(); 3].map(|()| network.host(1500));
    head.shell("ip address add 198.51.100.1/24 dev eth0");
    second.shell("ip -4 address flush dev eth0; ip address add 198.51.100.3/24 dev eth0");
    for transport in ["tcp", "soft-roce"] {
        let mut job = doctor_on(&[&head, &first, &second]);
        assert_eq!(verified(job.env("TENSORLANE_TRANSPORT", transport)).concat(), [transport; 6]);
    }
}

/// mpiexec starts its proxies here, and each rank then enters the host that it was dealt to. Both
/// hosts have a container bridge with the same address, and neither can resolve the other's name.
#[test]
fn ranks_on_two_hosts_find_rank_0_among_its_addresses() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [network.host(1500), network.host(1500)];
    for host in &hosts {
        host.shell(
            "ip link add docker0 index 90 up type veth peer inside index 91; ip link set inside up
             ip address add 172.17.0.1/16 dev docker0",
        );
    }
    let [a, b] =
        hosts.each_ref().map(|host| format!("-n 2 {} $T doctor --json", host.wrapper.join(" ")));
    let text = format!("{MPICH} -launcher fork -hosts 127.0.0.1:2,127.0.0.2:2 {a} : {b}");
    for interface in ["", "eth0"] {
        let mut reads =
            verified(script(&[], &text).env("TENSORLANE_INTERFACE", interface)).concat();
        reads.sort();
        assert_eq!(reads, [&["shm"; 4][..], &["tcp"; 8]].concat());
    }
}

#[test]
fn a_rank_that_fails_gives_the_others_its_cause() {
    if is_isolated() {
        let text = format!("{MPICH} -n 2 sh -c '$T run absent.pb --fetch y || true'");
        let (.., stderr) = outcome(&mut script(&[], &text));
        assert!(stderr.contains("rank 0 aborted the job: absent.pb"), "{stderr}");
    }
}

#[test]
fn what_goes_wrong_under_a_launcher_is_an_error_with_its_cause() {
    if !is_isolated() {
        return;
    }
    let absent = "-n 1 $T doctor : -n 1 sleep 100";
    let step = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1";
    for (text, words) in [
        (format!("{OPEN_MPI} {absent}"), "did not join in time (TENSORLANE_JOIN_TIMEOUT)"),
        (format!("{MPICH} {absent}"), "did not join in time (TENSORLANE_JOIN_TIMEOUT)"),
        (format!("TENSORLANE_INTERFACE=ib7 {MPICH} -n 2 $T doctor"), "TENSORLANE_INTERFACE=ib7"),
        (format!("{step} $T doctor"), "if the hosts do not share that folder"),
        ("PALS_RANKID=0 $T doctor".into(), "PALS_RANKID=0 says that a launcher started"),
        ("$T launch -n 1 -- env RANK=1 $T doctor".into(), "RANK=1 says that a launcher started"),
        (format!("{MPICH} -pmi-port -n 1 env HOROVOD_SIZE=2 $T doctor"), "HOROVOD_SIZE=2 says"),
        ("RANK=1 WORLD_SIZE=2 $T doctor".into(), "WORLD_SIZE=2 says that a launcher started"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=9 $T doctor".into(), "127.0.0.1:9"),
        (format!("TENSORLANE_INTERFACE=lo {OPEN_MPI} {absent}"), "PMIx: some rank did not join"),
        ("PMI_FD=99 PMI_RANK=1 PMI_SIZE=2 $T doctor".into(), "PMI_FD=99 is not an open socket"),
    ] {
        let (status, _, stderr) = outcome(script(&[], &text).env("TENSORLANE_JOIN_TIMEOUT", "1s"));
        assert!(status != 0 && stderr.contains(words), "{text}: {stderr}");
    }
}
