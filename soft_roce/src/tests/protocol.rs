//! One case for each rule of the protocol.

use std::net::SocketAddr;
use std::time::Duration;

use tensorlane_base::settings::Faults;

use super::simulator::{Plan, RETRY_TIMEOUT, Simulator};
use crate::batch::Batch;
use crate::icrc::gid;
use crate::packet::{Body, Packet, Part, Psn, RemoteRange};
use crate::work::{NewQp, QpAttributes, ReadRequest, WrId};

const ONLY: Part = Part { first: true, last: true };

/// Gives rank 0 a packet for its queue pair to rank 1, with the PSN that it expects first.
fn forge(sim: &mut Simulator, from: SocketAddr, body: Body) {
    let psn = Psn::new(sim.nodes[1].links[0].qp.psn);
    let node = &mut sim.nodes[0];
    let mut batch = Batch::new(from, 1);
    batch.flow.to = node.address;
    assert!(batch.push(&Packet { dest_qpn: node.links[1].qp.qpn, psn, body }));
    node.machine.handle_datagram(batch.flow, batch.bytes());
    sim.step();
}

#[test]
fn a_good_network_needs_no_second_try_and_few_acknowledgements() {
    let mut sim = Simulator::new(Plan::default());
    for _ in 0..64 {
        sim.send(0, 1, 0, b"ping");
        sim.step();
    }
    sim.read(0, 1, 0, 0, 1 << 16);
    sim.settle();
    let sender = sim.nodes[0].machine.shared.counters;
    let owner = sim.nodes[1].machine.shared.counters;
    assert_eq!((sender.retransmits, sender.duplicates, owner.out_of_order), (0, 0, 0));
    assert!(owner.packets <= 64 + 8, "{owner:?}");
}

#[test]
fn a_partition_backs_off_then_fails_and_holds_up_nobody_else() {
    let mut sim = Simulator::new(Plan { ranks: 3, region: 1 << 20, ..Plan::default() });
    sim.nodes[1].is_reachable = false;
    sim.read(0, 1, 0, 0, 1 << 20);
    sim.step();
    sim.read(0, 2, 0, 0, 1 << 20);
    while !sim.nodes[0].links[2].posted.is_empty() {
        sim.step();
    }
    assert!(sim.now < Duration::from_millis(50), "{:?}", sim.now);
    sim.settle();
    assert!(
        (RETRY_TIMEOUT..RETRY_TIMEOUT + Duration::from_secs(2)).contains(&sim.now),
        "{:?}",
        sim.now
    );
    let words = "it has answered none of 37 tries in 30.0s";
    assert!(matches!(&sim.failures()[..], [only] if only.starts_with(words)));
}

#[test]
fn a_network_that_comes_back_is_used_again() {
    let mut sim = Simulator::new(Plan::default());
    sim.nodes[1].is_reachable = false;
    sim.read(0, 1, 0, 0, 1 << 16);
    sim.send(0, 1, 7, b"still here");
    while sim.now < RETRY_TIMEOUT / 2 {
        sim.step();
    }
    sim.nodes[1].is_reachable = true;
    sim.settle();
    assert!(sim.failures().is_empty());
    assert_eq!(sim.nodes[1].links[0].received, [(7, b"still here".to_vec())]);
}

#[test]
fn a_receiver_that_is_never_ready_is_an_error() {
    let mut sim = Simulator::new(Plan::default());
    sim.nodes[1].is_polling = false;
    (0..33).for_each(|n| sim.send(0, 1, n, b""));
    sim.settle();
    assert_eq!(sim.failures(), ["it has had no room for a message for 30.0s"]);
    assert_eq!(sim.nodes[0].links[1].posted.len(), 1);
}

#[test]
fn seven_senders_never_overflow_a_slow_receiver() {
    let mut sim = Simulator::new(Plan { ranks: 8, intake: 4, region: 1 << 20, ..Plan::default() });
    (1..8).for_each(|peer| sim.read(0, peer, 0, 0, 1 << 20));
    while sim.nodes[0].links[1..].iter().all(|link| !link.posted.is_empty()) {
        sim.step();
    }
    let first = sim.now;
    sim.settle();
    assert_eq!((sim.overflows, sim.nodes[0].machine.shared.counters.retransmits), (0, 0));
    assert!(first > sim.now * 3 / 4, "one sender was favoured: {first:?} of {:?}", sim.now);
}

#[test]
fn loss_costs_a_bounded_share_of_the_traffic() {
    let faults = Faults { drop: 0.02, ..Faults::default() };
    let mut sim = Simulator::new(Plan {
        faults,
        mtu: 4096,
        buffer: 8 << 20,
        region: 16 << 20,
        ..Plan::default()
    });
    sim.read(0, 1, 0, 0, 16 << 20);
    sim.settle();
    let sent = sim.nodes[1].machine.shared.counters.packets;
    assert!(sim.failures().is_empty() && sent < 2 * 4096, "{sent} packets for 4096");
}

#[test]
fn a_replay_of_everything_delivers_nothing_twice() {
    let mut sim = Simulator::new(Plan::default());
    sim.capture = Some(Vec::new());
    sim.send(0, 1, 1, &[1; 3000]);
    sim.read(0, 1, 5, 0, 5000);
    sim.settle();
    let capture = sim.capture.take().unwrap();
    for (flow, datagram) in &capture {
        let node = sim.nodes.iter_mut().find(|node| node.address == flow.to).unwrap();
        node.machine.handle_datagram(*flow, datagram);
    }
    let duplicates = sim.nodes.iter().map(|node| node.machine.shared.counters.duplicates);
    assert_eq!(duplicates.sum::<u64>(), capture.len() as u64);
    sim.send(0, 1, 2, b"");
    sim.settle();
    assert_eq!(sim.nodes[1].links[0].received, [(1, vec![1; 3000]), (2, vec![])]);
}

#[test]
fn only_packets_from_the_connected_peer_are_accepted() {
    let mut sim = Simulator::new(Plan { ranks: 3, ..Plan::default() });
    let peer = sim.nodes[1].address;
    let other = sim.nodes[2].address;
    for (immediate, from) in (0..).zip([other, SocketAddr::new(peer.ip(), 4792), peer]) {
        forge(&mut sim, from, Body::Send { part: ONLY, immediate: Some(immediate), payload: b"" });
    }
    assert_eq!(sim.nodes[0].links[1].received, [(2, vec![])]);
    assert_eq!(sim.nodes[0].machine.shared.counters.refused, 2);
}

#[test]
fn a_wrong_request_ends_its_own_queue_pair_and_no_other() {
    let read = |rkey, address, len| Body::Read(RemoteRange { address, rkey, len });
    let send =
        |first, last, payload| Body::Send { part: Part { first, last }, immediate: None, payload };
    for (body, complaint) in [
        (read(12345, 0, 1), "wrong key or range"),
        (read(u32::MAX, 1, 1 << 16), "wrong key or range"),
        (read(u32::MAX, u64::MAX, 2), "wrong key or range"),
        (read(u32::MAX, 0, u32::MAX as usize), "too long"),
        (Body::Unsupported(0x0a), "neither a SEND nor a READ"),
        (send(false, true, b"end"), "wrong order"),
        (send(true, false, b"short"), "wrong length"),
        (send(true, true, &[0; 1025]), "wrong length"),
    ] {
        let mut sim = Simulator::new(Plan { ranks: 3, ..Plan::default() });
        let from = sim.nodes[1].address;
        forge(&mut sim, from, body);
        sim.read(2, 0, 0, 0, 5000);
        sim.settle();
        assert!(matches!(&sim.failures()[..], [only] if only.contains(complaint)), "{body:?}");
        assert_eq!(sim.nodes[0].machine.shared.counters.refused, 1);
    }
}

#[test]
fn a_reader_is_told_of_its_wrong_key() {
    let mut sim = Simulator::new(Plan::default());
    sim.nodes[1].rkey = 12345;
    sim.read(0, 1, 0, 0, 8);
    sim.settle();
    assert_eq!(sim.failures()[0], "it refused a READ's key or range");
}

#[test]
fn invalid_attributes_and_destinations_are_refused() {
    let mut sim = Simulator::new(Plan::default());
    let node = &mut sim.nodes[0];
    let gid = gid(node.address.ip());
    let valid =
        QpAttributes { gid, udp_port: None, dest_qpn: 2, rq_psn: 0, mtu: 256, max_reads: 1 };
    let qpn = 5000;
    assert!(node.machine.connect(qpn, &valid).is_err(), "it has not been created");
    assert!(node.machine.create(NewQp { qpn, psn: 0 }, 0));
    for invalid in [
        QpAttributes { mtu: 128, ..valid },
        QpAttributes { mtu: 1500, ..valid },
        QpAttributes { dest_qpn: 1 << 24, ..valid },
        QpAttributes { max_reads: 0, ..valid },
    ] {
        assert!(node.machine.connect(qpn, &invalid).is_err(), "{invalid:?}");
    }
    assert_eq!(node.machine.connect(qpn, &valid), Ok(()));
    assert!(node.machine.connect(qpn, &valid).is_err(), "it is connected already");

    let wr_id = WrId { id: 0, signalled: true };
    for (lkey, offset, len) in [(12345, 0, 1), (1, 1, 1 << 16), (1, usize::MAX, 2)] {
        let request = ReadRequest { wr_id, remote_address: 0, rkey: 0, lkey, offset, len };
        // SAFETY: the machine is given no packet after this, so nothing is written.
        #[allow(unsafe_code)]
        let posted = unsafe { node.machine.post_read(qpn, &request) };
        assert!(posted.is_err(), "{request:?}");
    }
}
