//! Debian's programs, each end under a command of its own, with no flags.

use super::*;
use crate::network::{Host, Network};

/// A server's command line, the client's with `HOST` for the server's address, and words that the
/// client prints when it has finished. Each uses the port `PORT`, and the GID index `GID`.
pub type Pair = (String, String, &'static str);

fn both(line: &str, words: &'static str) -> Pair {
    (line.into(), format!("{line} HOST"), words)
}

pub fn ping_pongs() -> Vec<Pair> {
    let mut pairs = Vec::new();
    for kind in ["rc", "srq", "ud"] {
        for flags in ["-c", "-c -e"] {
            let line = format!("ibv_{kind}_pingpong -p PORT -g GID -s 1000 -n 100 {flags}");
            pairs.push(both(&line, "100 iters"));
        }
    }
    let rping = "rping -p PORT -V -C 20 -S 5000";
    pairs.push((
        format!("{rping} -s -a 0.0.0.0"),
        format!("{rping} -v -c -a HOST"),
        "rdma-ping-19",
    ));
    pairs
}

pub fn perftests() -> Vec<Pair> {
    let mut pairs = Vec::new();
    for operation in ["send", "read", "write", "atomic"] {
        for measure in ["lat", "bw"] {
            for setup in ["-x GID", "-R"] {
                let line = format!("ib_{operation}_{measure} -F -p PORT -n 50 {setup}");
                pairs.push(both(&line, "#iterations"));
            }
        }
    }
    pairs
}

/// Tests of UCX's protocol layer. Those of a bare transport need one device name at both ends.
pub const UCX_PROTOCOLS: [&str; 4] = ["tag_lat", "tag_bw -s 300000", "ucp_get -s 9000", "ucp_fadd"];

pub fn ucx_tests(tests: &[&str]) -> Vec<Pair> {
    // UCX sets its connections up over datagrams.
    let ucx = "UCX_TLS=rc_verbs,ud_verbs UCX_IB_GID_INDEX=GID ucx_perftest -p PORT";
    let pair = |test| (ucx.into(), format!("{ucx} HOST -n 100 -w 10 -t {test}"), "Final:");
    tests.iter().map(pair).collect()
}

pub fn fill(line: &str, server: &Host, port: u16, gid: u8) -> String {
    let line =
        line.replace("HOST", &server.address(0).to_string()).replace("PORT", &port.to_string());
    line.replace("=GID", &format!("={gid}")).replace(" GID", &format!(" {gid}"))
}

/// Runs each pair, with a port of its own from `first_port`.
pub fn run(pairs: &[Pair], server: &Host, client: &Host, flags: &str, first_port: u16) {
    for (port, (serving, asking, words)) in (first_port..).zip(pairs) {
        let child = start(&mut on_device(&server.wrapper, flags, &fill(serving, server, port, 0)));
        await_listener(server, port);
        let text = finish(
            start(&mut on_device(&client.wrapper, flags, &fill(asking, server, port, 0))),
            asking,
        );
        let served = finish(child, serving);
        assert!(
            text.contains(words) && !served.contains("invalid data"),
            "{asking}: {text}{served}"
        );
    }
}

fn on_one_host(pairs: &[Pair]) {
    if is_isolated() {
        let mut network = Network::new();
        let host = network.host(1500);
        run(pairs, &host, &host, "", 7000);
    }
}

#[test]
fn ibv_devinfo_shows_one_active_roce_port() {
    let text = succeeds(&mut on_device(&lone_host(), "", "ibv_devinfo -v"));
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for words in [
        "hca_id: softroce0",
        "phys_port_cnt: 1",
        "state: PORT_ACTIVE",
        "active_mtu: 4096",
        "link_layer: Ethernet",
        "GID[ 0]: ::ffff:127.0.0.1, RoCE v2",
    ] {
        assert!(text.contains(words), "{words:?} is not in {text}");
    }
}

#[test]
fn the_ping_pongs_and_rping() {
    on_one_host(&ping_pongs());
}

#[test]
fn perftest_with_and_without_connection_management() {
    on_one_host(&perftests());
}

#[test]
fn ucx_perftest_on_rc_verbs() {
    on_one_host(&ucx_tests(&UCX_PROTOCOLS));
    on_one_host(&ucx_tests(&[
        "am_lat -x rc_verbs -d softroce0:1",
        "put_bw -x rc_verbs -d softroce0:1",
    ]));
}
