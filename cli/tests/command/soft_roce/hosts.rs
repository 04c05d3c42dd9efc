//! Between hosts: network namespaces that both have our device, and one against the kernel's rxe.

use std::io::{BufRead, BufReader};

use super::stock::{Pair, UCX_PROTOCOLS, fill, perftests, ping_pongs, run, ucx_tests};
use super::*;
use crate::network::{Host, Network};

/// A process that has the device open, and so RoCE's UDP port, until it is ended.
fn occupy(host: &Host) -> Child {
    let child = start(&mut on_device(&host.wrapper, "", "exec rping -s -p 6000"));
    await_listener(host, 6000);
    child
}

fn end(mut child: Child) {
    let process = rustix::process::Pid::from_child(&child);
    rustix::process::kill_process(process, rustix::process::Signal::TERM).unwrap();
    child.wait().unwrap();
}

#[test]
fn hosts_need_no_settings_and_only_roces_own_udp_port_whichever_process_has_it() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [network.host(1500), network.host(1500)];
    network.filter("udp dport != 4791 drop");
    run(&ping_pongs(), &hosts[0], &hosts[1], "", 7000);
    let [first, second] = hosts.each_ref().map(occupy);
    run(&ping_pongs(), &hosts[0], &hosts[1], "", 7100);

    // The port changes hands under a connection that is in use.
    let rping = "stdbuf -oL rping -p 7200 -V -C 3000";
    let server = start(&mut on_device(&hosts[0].wrapper, "", &format!("{rping} -s")));
    await_listener(&hosts[0], 7200);
    let asking = format!("{rping} -v -c -a {}", hosts[0].address(0));
    let mut client = start(&mut on_device(&hosts[1].wrapper, "", &asking));
    // It waits once its pipe is full.
    let mut lines = BufReader::new(client.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().contains("rdma-ping-0"));
    [first, second].into_iter().for_each(end);
    assert!(lines.last().unwrap().unwrap().contains("rdma-ping-2999"));
    finish(client, "the client");
    finish(server, "the server");
}

#[test]
fn hosts_with_only_ipv6_can_talk() {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let hosts = [network.host(1500), network.host(1500)];
    hosts.iter().for_each(|host| drop(host.shell("ip -4 address flush dev eth0")));
    let address = hosts[0].ipv6_address();
    let rping = "rping -p PORT -V -C 20 -S 5000";
    let pair = (format!("{rping} -s -a ::"), format!("{rping} -v -c -a {address}"), "rdma-ping-19");
    run(&[pair], &hosts[0], &hosts[1], "", 7000);
}

/// Runs each pair with one end on our device and the other on rxe, and then the other way round.
/// The guest boots once, so each end has a script of all its turns.
fn against_the_kernel(pairs: &[Pair]) {
    if !is_isolated() {
        return;
    }
    let mut network = Network::new();
    let ours = network.host(9000);
    let guest = network.guest(1);
    // UCX's check of a datagram's address relies on what a ConnectX reports, and rxe does not.
    let mut there = String::from("export UCX_UD_ETH_DGID_CHECK=n\n");
    let mut here = String::new();
    let meet = format!("'{ROOT}/tests/verbs/meet.sh'");
    for (port, (serving, asking, words)) in (7000..).step_by(2).zip(pairs) {
        let ends = [(&ours, 0), (&guest, 1)];
        for (turn, (server, _)) in (0..).zip(ends) {
            let port = port + turn;
            for (index, script) in [&mut here, &mut there].into_iter().enumerate() {
                let line =
                    |line| format!("timeout 40 env {}", fill(line, server, port, ends[index].1));
                *script += &match index == usize::from(turn) {
                    true => format!("{} & {meet} tell {port}; wait $!\n", line(serving)),
                    false => format!(
                        "{meet} hear {port} {}; said=$({}); echo \"$said\" | grep -F '{words}'\n",
                        server.address(0),
                        line(asking)
                    ),
                };
            }
        }
    }
    let mut kernel = Command::new("env");
    let kernel = start(kernel.args(&guest.wrapper).args(["sh", "-exc", &there]));
    let device = start(&mut on_device(&ours.wrapper, "--explain", &format!("set -x\n{here}")));
    std::thread::scope(|scope| {
        scope.spawn(|| finish(kernel, "the guest"));
        finish(device, "our end");
    });
}

#[test]
fn the_ping_pongs_and_rping_against_the_kernel() {
    against_the_kernel(&ping_pongs());
}

#[test]
fn perftest_against_the_kernel() {
    against_the_kernel(&perftests());
}

#[test]
fn ucx_against_the_kernel() {
    against_the_kernel(&ucx_tests(&UCX_PROTOCOLS));
}
