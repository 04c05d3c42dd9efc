//! What is particular to `soft-roce`, and the proof that it is RoCE. The rest of the suite runs over
//! it too.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};

use ErrorKind::*;

use crate::harness::*;

const LENS: [usize; 7] = [0, 8, 1000, 1025, 4097, 100_001, 3 * MIB + 1];

fn job(size: usize) -> Job {
    Job::of(size).over(Transport::SoftRoce)
}

fn counter(world: &World, name: &str) -> u64 {
    world.counters()[&format!("soft-roce.{name}")]
}

/// A rank on a UDP socket and one on the kernel's driver, in a guest. The driver drops any packet
/// with a wrong CRC, sequence number or length.
fn with_the_kernel(mtu: usize, ipv6: bool, faults: &str) {
    if !is_isolated() {
        return;
    }
    let job = Job::of(2).alone().define(|| {
        if ipv6 && is_emulated() {
            shell("ip address add 2001:db8::2/64 dev eth0 nodad; ip -4 address flush dev eth0");
        }
        let world = World::join()?;
        let route = world.route(1 - world.rank())?;
        assert_eq!(route.transport, [Transport::SoftRoce, Transport::Verbs][world.rank()]);
        assert!(route.reason.contains(&format!("MTU {mtu}")), "{route:?}");
        exchange(&world, &LENS);
        (0..100).for_each(|_| exchange(&world, &[900]));
        match world.rank() {
            0 => assert_eq!(counter(&world, "refused"), 0),
            _ => assert!(crate::verbs::rxe_counter("rxe0", "rcvd_pkts") > 3 * MIB / mtu),
        }
        world.close()
    });
    let mut network = Network::new();
    let host = network.host(mtu + 400);
    let guest = network.guest(1);
    let root = if ipv6 { host.ipv6_address() } else { host.address(0) };
    let settings =
        ["env", "TENSORLANE_TRANSPORT=soft-roce", &format!("TENSORLANE_SOFT_ROCE_FAULTS={faults}")];
    let job = job.on(&[&host, &guest]).at(root).wrap(0, &settings);
    job.wrap(1, &["env", "TENSORLANE_TRANSPORT=verbs"]).spawn_all().finish();
}

#[test]
fn tensors_go_both_ways_with_the_kernels_driver_over_ipv4() {
    with_the_kernel(4096, false, "");
}

#[test]
fn tensors_go_both_ways_with_the_kernels_driver_over_a_lossy_ipv6_with_short_packets() {
    with_the_kernel(1024, true, "drop=0.2%,duplicate=0.2%,reorder=0.2%");
}

#[test]
fn tshark_decodes_a_capture_with_no_malformed_packet() {
    if !is_isolated() {
        return;
    }
    let job = || {
        job(2).with("TENSORLANE_RDMA_MTU", 256).define(|| {
            let world = World::join()?;
            exchange(&world, &[8, 1000, 100_001]);
            world.close()
        })
    };
    for ipv6 in [false, true] {
        let job = job();
        let mut network = Network::new();
        let folder = tempfile::tempdir().unwrap();
        let a = network.host(1500);
        let b = network.host(1500);
        let file = folder.path().join("run.1.pcap").display().to_string();
        shell(&format!("install -m 644 /dev/null {file}"));
        let job = job.with("TENSORLANE_SOFT_ROCE_PCAP", folder.path().join("run.pcap").display());
        job.on(&[&a, &b])
            .at(if ipv6 { a.ipv6_address() } else { a.address(0) })
            .spawn_all()
            .finish();
        let tshark = |words: &str| {
            let checks = "-o ip.check_checksum:TRUE -o udp.check_checksum:TRUE";
            shell(&format!("tshark -n -r {file} {checks} {words}"))
        };
        assert_eq!(shell(&format!("stat -c %a {file}")), "600\n");
        assert_eq!(tshark("-Y '_ws.malformed || _ws.expert || !infiniband.invariant.crc'"), "");
        let opcodes = tshark("-T fields -e infiniband.bth.opcode");
        assert!(opcodes.lines().count() > 2 * 100_001 / 256);
        let seen: BTreeSet<u8> = opcodes.lines().map(|it| it.parse().unwrap()).collect();
        assert_eq!(seen, [0, 1, 3, 5, 12, 13, 14, 15, 16, 17].into());
    }
}

#[test]
fn a_capture_that_cannot_be_written_is_an_error() {
    job(2).with("TENSORLANE_SOFT_ROCE_PCAP", "/no/such/folder/run.pcap").run(|world| {
        fails(world.route(1 - world.rank()), Unavailable, "cannot write /no/such/folder/run.");
        Ok(())
    });
}

#[test]
fn every_byte_is_right_under_all_the_faults_that_a_user_can_ask_for() {
    let faults = "drop=2%,duplicate=2%,reorder=2%,delay=0.5%,corrupt=2%,seed=3";
    job(3).with("TENSORLANE_SOFT_ROCE_FAULTS", faults).run(|world| {
        exchange(&world, &LENS);
        (0..200).for_each(|_| exchange(&world, &[100]));
        for name in ["retransmits", "duplicates", "out_of_order", "refused"] {
            assert!(counter(&world, name) > 0, "no {name}");
        }
        world.close()
    });
}

#[test]
fn a_strangers_datagrams_are_refused_and_counted() {
    job(2).run(|world| {
        let reason = world.route(1 - world.rank())?.reason;
        let ours = reason.split_once("UDP ").unwrap().1.split(' ').next().unwrap();
        let ours = ours.parse::<SocketAddr>().unwrap();
        let stranger = UdpSocket::bind("127.0.0.1:0")?;
        for len in [0, 1, 11, 16, 32, 4112, 60_000] {
            stranger.send_to(&vec![0x0c; len], ours)?;
        }
        eventually(|| counter(&world, "refused") >= 7);
        exchange(&world, &LENS);
        world.close()
    });
}

/// F5.
#[test]
fn ends_with_different_mtus_use_the_smaller() {
    if !is_isolated() {
        return;
    }
    let job = job(2).define(|| {
        let world = World::join()?;
        assert!(world.route(1 - world.rank())?.reason.ends_with("MTU 1024"));
        exchange(&world, &[MIB]);
        world.close()
    });
    let mut network = Network::new();
    let hosts = [network.host(9000), network.host(1500)];
    job.on(&hosts.each_ref()).spawn_all().finish();
}

#[test]
fn a_switch_that_drops_long_packets_is_an_error_with_the_remedy() {
    if !is_isolated() {
        return;
    }
    let job = job(2).with_peer_timeout(seconds(1)).alone().define(|| {
        let world = World::join()?;
        fails(world.route(1 - world.rank()), Unavailable, "TENSORLANE_RDMA_MTU");
        Ok(())
    });
    let mut network = Network::new();
    let hosts = [network.host(9000), network.host(9000)];
    network.filter("udp length > 1500 drop");
    job.on(&hosts.each_ref()).spawn_all().finish();
}
