//! Benchmarks between hosts. The sound links are throttled too, so that their speed does not depend on
//! how busy this machine is.

use std::fs;

use super::*;
use crate::network::{Host, Network};
use crate::skip::is_isolated;

const SOUND: u32 = 60;
const SLOW: u32 = 10;
const SECRET: &str = "open sesame 7f3a";
const RAILS: &str = "--devices=2";
const LINKS: &str = "bench links --time 300ms --min-gbit 0";

/// Runs a rank on each of `hosts`, which is named after its address. All but rank 0 must succeed, and
/// its outcome is given. `devices` are the flags of each rank's software RDMA devices, if it has any.
#[track_caller]
fn job(hosts: &[&Host], devices: &[&str], words: &str) -> (i32, String, String) {
    let program = env!("CARGO_BIN_EXE_tensorlane");
    let start = |(rank, host): (usize, &&Host)| {
        let name = format!("node{}", host.address(0).to_string().rsplit('.').next().unwrap());
        let mut command = Command::new("env");
        command.args(&host.wrapper).args([
            "unshare",
            "--uts",
            "sh",
            "-ec",
            "hostname $0; exec \"$@\"",
            &name,
        ]);
        if let Some(flags) = devices.get(rank) {
            command.args([program, "soft-roce", "--library"]).arg(soft_roce::library());
            command.args(flags.split(' ')).arg("--");
        }
        command.arg(program).args(words.split_whitespace());
        command
            .env("TENSORLANE_RANK", rank.to_string())
            .env("TENSORLANE_SIZE", hosts.len().to_string());
        command.env("TENSORLANE_ADDR", format!("{}:7000", hosts[0].address(0)));
        command.env("TENSORLANE_SECRET", SECRET).env("TENSORLANE_PEER_TIMEOUT", "10s");
        std::thread::spawn(move || outcome(&mut command))
    };
    let ranks = Vec::from_iter(hosts.iter().enumerate().map(start));
    let mut outcomes = Vec::from_iter(ranks.into_iter().map(|it| it.join().unwrap()));
    assert!(outcomes[1..].iter().all(|it| it.0 == 0 && it.1.is_empty()), "{outcomes:?}");
    outcomes.swap_remove(0)
}

fn parse(text: &str) -> Vec<Value> {
    serde_json::from_str(text).unwrap()
}

/// Runs `bench links`, and checks which links are slow, as owner and reader, and what is blamed.
#[track_caller]
fn check_links(hosts: &[&Host], devices: &[&str], slow: &[[usize; 2]], cause: &str) -> Vec<Value> {
    let (status, stdout, stderr) = job(hosts, devices, &format!("{LINKS} --json"));
    let rows = parse(&stdout);
    let ends = |row: &Value| ["owner", "reader"].map(|it| row[it].as_u64().unwrap() as usize);
    let mut found = Vec::from_iter(rows.iter().filter(|it| it["slow"] == true).map(ends));
    found.sort_unstable();
    assert_eq!((status, &found[..]), (i32::from(!slow.is_empty()), slow), "{stdout}{stderr}");
    for row in rows.iter().filter(|it| it["slow"] == true) {
        assert!(row["cause"] == cause && stderr.contains(cause), "{row}\n{stderr}");
        assert!(row["attempts"].as_u64() > Some(1) || row["error"].is_string(), "{row}");
    }
    rows
}

#[test]
fn a_slow_link_direction_or_host_is_named() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [0; 4].map(|_| network.host(9000));
    let [a, b, c, d] = hosts.each_ref();
    // Rank 1 shares a host with rank 0, and so takes no part.
    let ranks = [a, a, b, c, d];
    let restore = || hosts.iter().for_each(|host| host.throttle(SOUND, &[]));
    restore();
    assert_eq!(check_links(&ranks, &[], &[], "").len(), 12);

    b.throttle(SOUND, &[(d, SLOW)]);
    check_links(
        &ranks,
        &[],
        &[[2, 4]],
        "the direction from node2 (rank 2, eth0) to node4 (rank 4, eth0)",
    );
    d.throttle(SOUND, &[(b, SLOW)]);
    let cause = "the link between node2 (rank 2, eth0) and node4 (rank 4, eth0), both ways";
    check_links(&ranks, &[], &[[2, 4], [4, 2]], cause);

    restore();
    c.throttle(SLOW, &[]);
    check_links(&ranks, &[], &[[3, 0], [3, 2], [3, 4]], "host node3 (rank 3, eth0), when it sends");
    [a, b, d].iter().for_each(|host| host.throttle(SOUND, &[(c, SLOW)]));
    let slow = [[0, 3], [2, 3], [3, 0], [3, 2], [3, 4], [4, 3]];
    check_links(&ranks, &[], &slow, "host node3 (rank 3, eth0), in both directions");
}

#[test]
fn each_rail_is_measured_apart_and_a_slow_or_dead_port_is_named() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [0; 3].map(|_| network.host_on_both_rails(9000));
    let ranks = hosts.each_ref();
    for rail in 0..2 {
        hosts.iter().for_each(|host| host.throttle_rail(rail, SOUND, &[]));
    }
    hosts[2].throttle_rail(1, SLOW, &[]);
    let cause = "port softroce1:1 of node3 (rank 2), on rail 1, when it sends";
    let rows = check_links(&ranks, &[RAILS; 3], &[[2, 0], [2, 1]], cause);
    assert_eq!(rows.len(), 12);
    for row in rows {
        let device = format!("softroce{}:1", row["rail"]);
        assert!(row["transport"] == "verbs" && row["reader_device"] == device, "{row}");
    }

    let dead = [[0, 2], [1, 2], [2, 0], [2, 1]];
    let cause = "port softroce1 of node3 (rank 2), on rail 1, in both directions";
    check_links(&ranks, &[RAILS, RAILS, "--devices=2 --port-down=2@0s"], &dead, cause);
    check_links(&ranks, &[RAILS, RAILS, "--devices=1"], &dead, cause);
    // Its port is now up, and reaches nobody.
    network.shell("ip link set second3 nomaster");
    check_links(&ranks, &[RAILS; 3], &dead, &cause.replace("softroce1", "softroce1:1"));
}

#[test]
fn two_hosts_are_held_to_their_ports_rated_speed_by_links_and_by_doctor() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [0; 2].map(|_| network.host(9000));
    hosts.iter().for_each(|host| host.throttle(SLOW, &[]));
    let finding = "slow: the link between node1 (rank 0, eth0) and node2 (rank 1, eth0), both ways";
    let (status, text, said) = job(&hosts.each_ref(), &[], "bench links");
    assert!(text.contains(finding) && text.contains("Mb/s on ports of 10.0 Gb/s"), "{text}");
    assert_eq!((status, &*said), (1, "tensorlane: 2 of 2 links are slow\n"));
    let (status, text, _) = job(&hosts.each_ref(), &[], "doctor");
    assert!(status == 0 && text.contains(&format!("ranks 0-1: {finding}")), "{text}");
    assert!(text.ends_with("All 2 reads were verified, but 2 of 2 links are slow.\n"), "{text}");
}

#[test]
fn a_pair_crosses_hosts_and_a_row_names_the_transports_that_it_used() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let [a, b] = &[0; 2].map(|_| network.host(1500));
    for (words, transport, pairs, hosts) in [
        ("latency", "tcp", json!([[0, 2]]), json!(["node1", "node2"])),
        ("step", "tcp", json!([[0, 2]]), json!(["node1", "node2"])),
        ("latency --pair 3,2", "shm", json!([[3, 2]]), json!(["node2"])),
        ("rate", "tcp", json!([[0, 2], [1, 3]]), json!(["node1", "node2"])),
        ("allreduce", "shm+tcp", json!([]), json!(["node1", "node2"])),
    ] {
        let (_, text, _) =
            job(&[a, a, b, b], &[], &format!("bench {words} --sizes 8 --samples 2 --json"));
        let row = &parse(&text)[0];
        assert!(
            row["transport"] == transport && row["pairs"] == pairs && row["hosts"] == hosts,
            "{row}"
        );
        assert_eq!(row["devices"] == json!(["eth0"]), transport != "shm", "{row}");
    }
}

#[test]
fn a_slow_link_gets_fewer_samples_and_a_size_that_cannot_fit_is_left_out() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [0; 2].map(|_| network.host(9000));
    hosts[0].throttle(SLOW, &[]);
    let (status, text, said) =
        job(&hosts.each_ref(), &[], "bench bandwidth --sizes 64K,1G --time 300ms --json");
    let [row] = &parse(&text)[..] else { panic!("{text}") };
    assert!(status == 0 && row["mean_of"] == 1 && row["samples"].as_u64() < Some(10), "{row}");
    assert!(said.contains("at 1 GiB is left out, since one would take about "), "{said}");
    let (status, _, said) = job(&hosts.each_ref(), &[], "bench latency --sizes 1G --time 10ms");
    assert!(status == 1 && said.ends_with("tensorlane: nothing was measured\n"), "{said}");
}

#[test]
fn a_link_slowed_by_a_third_is_a_regression_and_the_same_link_is_not() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [0; 2].map(|_| network.host(9000));
    let file = tempfile::NamedTempFile::new().unwrap();
    let baseline = format!("--baseline {}", file.path().display());
    // The two directions are slowed alike, so that only the baseline can tell. Each transfer is many
    // times the token bucket's burst, which would otherwise scatter the times.
    for words in ["bench bandwidth --sizes 512K --time 2s", "bench links --time 2s --min-gbit 0"] {
        let run = |mbit, flags: &str| {
            hosts.iter().for_each(|host| host.throttle(mbit, &[]));
            job(&hosts.each_ref(), &[], &format!("{words} {flags}"))
        };
        fs::write(&file, run(30, "--json").1).unwrap();
        let (status, text, _) = run(30, &baseline);
        assert!(status == 0 && text.contains("no regression in the"), "{text}");
        let (status, text, said) = run(20, &baseline);
        assert!(status == 1 && text.contains("regression: "), "{text}");
        assert!(said.contains("slower than in the baseline"), "{said}");
    }
}

#[test]
fn accept_runs_perftest_beside_us_and_its_report_stands_alone_without_the_secret() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let [a, b] = &[0; 2].map(|_| network.host_on_both_rails(9000));
    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("cluster.html");
    let words =
        format!("bench accept --time 10ms --min-gbit 1000 --json --report {}", report.display());
    let (status, text, said) = job(&[a, a, b, b], &[RAILS; 4], &words);
    assert!(status == 1 && said.ends_with(" of 4 links are slow\n"), "{said}");
    let rows = parse(&text);
    let values = |name: &str| BTreeSet::from_iter(rows.iter().filter_map(|it| it[name].as_str()));
    let benches = "allgather allreduce alltoall bandwidth barrier broadcast connect get incast latency \
                   links rate reducescatter register";
    assert_eq!(values("bench"), benches.split_whitespace().collect());
    assert_eq!(
        values("program"),
        ["ib_read_bw", "ib_read_lat", "ib_send_bw", "ib_send_lat"].into(),
        "{said}"
    );
    assert_eq!(values("transport"), ["shm", "shm+verbs", "verbs"].into());
    let latency = rows.iter().find(|it| it["bench"] == "latency").unwrap();
    assert_eq!(latency["devices"], json!(["softroce0:1", "softroce1:1"]));

    let page = fs::read_to_string(report).unwrap();
    let kernel = network::shell("uname -r");
    for words in [
        "Failed",
        "node2",
        kernel.trim(),
        "TENSORLANE_PEER_TIMEOUT",
        "GID 0",
        "Beside perftest",
        "rail 1: GB/s",
        "<polygon",
    ] {
        assert!(page.contains(words), "{words} is not in the report");
    }
    assert!(
        ![SECRET, "TENSORLANE_SECRET", " src=", "href=", "url(", "<script"]
            .iter()
            .any(|it| page.contains(it))
    );
    assert!(!text.contains(SECRET));
}
