//! One case for each rule of the protocol.

use std::net::SocketAddr;
use std::time::Duration;

use tensorlane_base::settings::Faults;

use super::simulator::*;
use crate::batch::Batch;
use crate::engine::{Buffer, Operation, QpAttributes, Sge, Status};
use crate::icrc::Flow;
use crate::packet::{Atomic, Body, Packet, Part, Psn, RemoteRange};

const ONLY: Part = Part { first: true, last: true };

/// Gives rank 0 a packet for its queue pair to rank 1, with the PSN that it expects first.
fn forge(sim: &mut Simulator, from: SocketAddr, body: Body) {
    let psn = Psn::new(sim.nodes[1].links[0].first_psn);
    let node = &mut sim.nodes[0];
    let mut batch = Batch::new(1);
    batch.flow = Flow { from, to: node.address };
    assert!(batch.push(&Packet::new(node.links[1].qpn, psn, body)));
    node.machine.handle_datagram(0, batch.flow, batch.bytes());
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
    let words = "the peer has answered none of 37 tries in 30.0s";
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
    assert_eq!(sim.nodes[1].links[0].received, [(Some(7), b"still here".to_vec())]);
}

#[test]
fn a_receiver_that_is_never_ready_is_an_error() {
    let mut sim = Simulator::new(Plan::default());
    sim.nodes[1].is_polling = false;
    (0..33).for_each(|n| sim.send(0, 1, n, b""));
    sim.settle();
    assert_eq!(
        sim.failures(),
        ["the peer had no receive posted, and all 10000 RNR retries were used in 6.4s"]
    );
    assert_eq!(sim.nodes[0].links[1].errors, [(32, Status::RnrRetryExceeded)]);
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
    sim.write(0, 1, 0..3000, 0, None);
    sim.add(0, 1);
    sim.settle();
    let capture = sim.capture.take().unwrap();
    for (flow, datagram) in &capture {
        let node = sim.nodes.iter_mut().find(|node| node.address == flow.to).unwrap();
        node.machine.handle_datagram(0, *flow, datagram);
    }
    let duplicates = sim.nodes.iter().map(|node| node.machine.shared.counters.duplicates);
    assert_eq!(duplicates.sum::<u64>(), capture.len() as u64);
    sim.send(0, 1, 2, b"");
    sim.add(0, 1);
    sim.settle();
    assert_eq!(sim.nodes[1].links[0].received, [(Some(1), vec![1; 3000]), (Some(2), vec![])]);
}

#[test]
fn only_packets_from_the_connected_peer_are_accepted() {
    let mut sim = Simulator::new(Plan { ranks: 3, ..Plan::default() });
    let peer = sim.nodes[1].address;
    let other = sim.nodes[2].address;
    for (immediate, from) in (0..).zip([other, SocketAddr::new(peer.ip(), 4792), peer]) {
        forge(&mut sim, from, Body::Send { part: ONLY, immediate: Some(immediate), payload: b"" });
    }
    assert_eq!(sim.nodes[0].links[1].received, [(Some(2), vec![])]);
    assert_eq!(sim.nodes[0].machine.shared.counters.refused, 2);
}

#[test]
fn a_wrong_request_ends_its_own_queue_pair_and_no_other() {
    let read = |rkey, address, len| Body::Read(RemoteRange { address, rkey, len });
    let send =
        |first, last, payload| Body::Send { part: Part { first, last }, immediate: None, payload };
    let write = |rkey, len| {
        let range = Some(RemoteRange { address: 0, rkey, len });
        Body::Write { part: ONLY, range, immediate: None, payload: b"four" }
    };
    let add = |rkey, address| Body::Atomic { address, rkey, operation: Atomic::FetchAdd(1) };
    for (body, complaint) in [
        (read(12345, 0, 1), "no region has the key"),
        (read(SOURCE, 1, 1 << 16), "lie outside the region"),
        (read(SOURCE, u64::MAX, 2), "lie outside the region"),
        (read(SOURCE, 0, u32::MAX as usize), "where the limit is"),
        (read(3, 0, 1), "without IBV_ACCESS_REMOTE_READ"),
        (write(SOURCE, 4), "without IBV_ACCESS_REMOTE_WRITE"),
        (write(3, 3), "do not add up"),
        (write(3, 5), "do not add up"),
        (add(SOURCE, 0), "without IBV_ACCESS_REMOTE_ATOMIC"),
        (add(5, 4), "not aligned"),
        (Body::Unsupported(0x17), "does not support"),
        (send(false, true, b"end"), "wrong order"),
        (send(true, false, b"short"), "path MTU is 1024"),
        (send(true, true, &[0; 1025]), "path MTU is 1024"),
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
    assert_eq!(sim.failures()[0], "the peer refused a request's key, range or access");
}

#[test]
fn the_requests_before_a_refused_one_succeed_and_those_after_it_are_flushed() {
    // The first key is wrong at the peer, and the second here.
    for (rkey, key, status) in
        [(12345, 3, Status::RemoteAccess), (SOURCE, 12345, Status::LocalProtection)]
    {
        let mut sim = Simulator::new(Plan::default());
        sim.read(0, 1, 0, 0, 50_000);
        sim.add(0, 1);
        let buffer = Buffer::Registered([Sge { address: 0, len: 8, key }].into());
        sim.post(0, 1, Operation::Read { address: 0, rkey }, buffer, Effect::None);
        sim.send(0, 1, 0, b"never");
        sim.settle();
        assert_eq!(sim.nodes[0].links[1].errors, [(2, status), (3, Status::Flushed)]);
        assert!(sim.nodes[1].links[0].received.is_empty());
    }
}

#[test]
fn a_write_that_ends_outside_its_region_changes_no_byte() {
    let mut sim = Simulator::new(Plan::default());
    sim.write(0, 1, 0..5000, (1 << 16) - 4999, None);
    sim.settle();
    assert_eq!(sim.nodes[0].links[1].errors, [(0, Status::RemoteAccess)]);
    assert_eq!(sim.nodes[1].links[0].destination.get(0, 1 << 16), [0; 1 << 16]);
}

#[test]
fn a_responder_counts_outstanding_work_requests_and_not_their_chunks() {
    for (reads, len, errors) in [(1, 1 << 20, 0), (2, 8, 1)] {
        let mut sim = Simulator::new(Plan { region: 1 << 20, ..Plan::default() });
        let owner = &mut sim.nodes[1];
        let (state, attributes, _) = owner.machine.query(owner.links[0].qpn).unwrap();
        owner.machine.modify(
            owner.links[0].qpn,
            state,
            &QpAttributes { max_dest_reads: 1, ..attributes },
        );
        (0..reads).for_each(|_| sim.read(0, 1, 0, 0, len));
        sim.settle();
        assert_eq!(sim.nodes[0].links[1].errors, [(1, Status::RemoteInvalidRequest)][..errors]);
    }
}

#[test]
fn a_requesters_own_count_shows_an_excess_that_the_responder_has_not_seen() {
    for (outstanding, failures) in [(15, 0), (16, 1)] {
        let mut sim = Simulator::new(Plan::default());
        let read = Body::Read(RemoteRange { address: 0, rkey: SOURCE, len: 8 });
        let first =
            Packet::new(sim.nodes[0].links[1].qpn, Psn::new(sim.nodes[1].links[0].first_psn), read);
        let mut batch = Batch::new(1);
        batch.flow = Flow { from: sim.nodes[1].address, to: sim.nodes[0].address };
        batch.push(&Packet { wants_ack: true, outstanding, ..first });
        sim.nodes[0].machine.handle_datagram(0, batch.flow, batch.bytes());
        sim.step();
        assert_eq!(sim.failures().len(), failures);
    }
}

#[test]
fn a_writer_never_overflows_a_slow_receiver() {
    let mut sim = Simulator::new(Plan { intake: 4, region: 4 << 20, ..Plan::default() });
    sim.write(0, 1, 0..4 << 20, 0, None);
    sim.settle();
    assert_eq!((sim.overflows, sim.nodes[0].machine.shared.counters.retransmits), (0, 0));
}

#[test]
fn a_receiver_that_is_not_ready_holds_up_no_other_queue_pair() {
    let mut sim = Simulator::new(Plan { ranks: 3, ..Plan::default() });
    sim.nodes[1].is_polling = false;
    (0..2 * RECEIVES).for_each(|_| sim.send(0, 1, 0, &[0; MAX_MESSAGE]));
    (0..2 * RECEIVES).for_each(|_| sim.send(0, 2, 0, &[0; MAX_MESSAGE]));
    while !sim.nodes[0].links[2].posted.is_empty() {
        sim.step();
    }
    assert!(sim.now < Duration::from_millis(20) && sim.failures().is_empty(), "{:?}", sim.now);
}
