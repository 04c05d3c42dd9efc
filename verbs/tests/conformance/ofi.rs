//! What `ofi` must do because all its wires share one endpoint, which it replaces.

use std::thread;
use std::time::{Duration, Instant};

use tensorlane_base::{Rank, Settings};
use tensorlane_transport::{Payload, Provider};

use super::{has_libfabric, ofi_settings, on_libfabric, on_libfabric_with};
use crate::ANY_SIZE;
use crate::harness::*;
use crate::skip::is_emulated;

fn link_timeout() -> Duration {
    Duration::from_millis(if is_emulated() { 4000 } else { 1000 })
}

fn impatient(rank: Rank, max_read: usize) -> Box<dyn Provider> {
    on_libfabric_with(
        rank,
        Settings { link_timeout: Some(link_timeout()), ..ofi_settings(max_read) },
    )
}

fn replacements(node: &Node) -> u64 {
    node.provider.counters().into_iter().find(|it| it.0 == "replacements").unwrap().1
}

/// Rank 0, with wires to ranks 1 and 2.
fn three(make: Make) -> (Node, Node, Node) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let mut c = Node::new(make, 2, ANY_SIZE);
    connect(&mut a, &mut c);
    until([&mut a, &mut b, &mut c], |all| {
        all.iter().all(|it| (0..3).all(|peer| it.provider.is_flushed(peer)))
    });
    (a, b, c)
}

#[test]
fn a_busy_wire_loses_nothing_and_replaces_nothing_while_another_is_cut() {
    const LEN: usize = 10 << 20;
    if !has_libfabric() {
        return;
    }
    let (mut a, mut b, mut c) = three(on_libfabric);
    let (of_a, span_of_a) = offer(&mut a, &mut c, LEN);
    let (of_c, span_of_c) = offer(&mut c, &mut a, LEN + 1);
    let send = |node: &mut Node, peer, count: &mut usize| {
        let payload = Payload { bytes: &[1; 3000], is_needed: true };
        while *count % 100 != 99
            && node.provider.send_with_payload(peer, &count.to_le_bytes(), payload)
        {
            *count += 1;
        }
        *count % 100 == 99
    };
    for round in 0..3 {
        let mut sent = [round * 100; 2];
        let by_a = read_of(0, a.buffer(LEN + 1), span_of_c);
        let by_c = read_of(0, c.buffer(LEN), span_of_a);
        assert!(a.provider.read(2, by_a).is_ok() && c.provider.read(0, by_c).is_ok());
        send(&mut a, 2, &mut sent[0]);
        send(&mut c, 0, &mut sent[1]);
        a.provider.cut(1);
        b.provider.cut(0);
        until([&mut a, &mut b, &mut c], |[a, _, c]| {
            let is_sent = send(a, 2, &mut sent[0]) & send(c, 0, &mut sent[1]);
            let is_done = |it: &Node| it.messages.len() == 99 && it.reads.len() == 1;
            assert!(c.failed.is_empty() && !a.failed.contains(&2));
            is_sent && is_done(a) && is_done(c) && replacements(a) > round as u64
        });
        for (node, source) in [(&mut a, &of_c), (&mut c, &of_a)] {
            let numbers = (round * 100..).take(99).map(|it| it.to_le_bytes().to_vec());
            assert!(node.messages.drain(..).map(|it| it.1).eq(numbers));
            let (_, into, result) = node.reads.pop_front().unwrap();
            assert!(result.is_ok() && *into == **source);
        }
        a.forget_wires();
        b.forget_wires();
        connect(&mut a, &mut b);
    }
    assert_eq!([replacements(&a), replacements(&c)], [3, 0]);
}

#[test]
fn a_peer_that_sleeps_through_a_replacement_neither_holds_it_up_nor_breaks() {
    if !has_libfabric() {
        return;
    }
    let (mut a, mut b, mut c) = three(impatient);
    let _for_b = offer(&mut a, &mut b, 4096);
    let (source, span) = offer(&mut a, &mut c, 5000);
    revoke(&mut a, 1);
    a.sleep_until(|a| a.revoked == [1]);
    until([&mut a, &mut c], |[a, _]| a.provider.send(2, b"still there?"));
    until([&mut a, &mut c], |[_, c]| c.messages.len() == 1);
    let read = read_of(0, c.buffer(span.len), span);
    assert!(*complete(&mut a, &mut c, read).0 == *source);
    assert!(c.failed.is_empty() && replacements(&c) == 0);
}

#[test]
fn a_revoked_peer_that_still_has_its_keys_reads_nothing_new() {
    if !has_libfabric() {
        return;
    }
    for is_under_way in [false, true] {
        let (mut a, mut b) = pair(impatient, ANY_SIZE);
        let (mut source, span) = offer(&mut a, &mut b, 24 << 20);
        source.fill(1);
        let mut read = Some(read_of(0, b.buffer(span.len), span));
        if let Some(read) = read.take_if(|_| is_under_way) {
            assert!(b.provider.read(0, read).is_ok());
            (0..3).for_each(|_| _ = b.step() | a.step());
        }
        a.provider.disconnect(1);
        a.drain();
        assert!(a.revoked.is_empty() && replacements(&a) == 0, "it is revoked only on request");
        a.provider.revoke(1);
        a.sleep_until(|a| a.revoked == [1]);
        source.fill(2);
        assert!(read.is_none_or(|read| b.provider.read(0, read).is_ok()));
        until([&mut a, &mut b], |[_, b]| !b.reads.is_empty());
        let (_, into, result) = b.reads.pop_front().unwrap();
        assert!(result.is_err() && !into.contains(&2), "{result:?}");
    }
}

#[test]
fn a_destination_that_was_handed_back_is_not_written_when_the_owner_goes_on() {
    if !has_libfabric() {
        return;
    }
    let (mut a, mut b) = pair(on_libfabric, ANY_SIZE);
    let (_source, span) = offer(&mut a, &mut b, 24 << 20);
    let read = read_of(0, b.buffer(span.len), span);
    assert!(b.provider.read(0, read).is_ok());
    (0..3).for_each(|_| _ = b.step() | a.step());
    b.provider.disconnect(0);
    b.sleep_until(|b| !b.reads.is_empty());
    let (_, mut into, result) = b.reads.pop_front().unwrap();
    into.fill(0);
    let start = Instant::now();
    until([&mut a, &mut b], |_| start.elapsed() > Duration::from_millis(200));
    assert!(result.is_err() && into.iter().all(|&byte| byte == 0));
}

#[test]
fn a_wire_breaks_when_its_peer_is_silent_and_not_when_both_were_stopped() {
    if !has_libfabric() {
        return;
    }
    let (mut a, mut b) = pair(impatient, ANY_SIZE);
    assert!(a.provider.send(1, b"first"));
    thread::sleep(link_timeout() * 3 / 2);
    a.drain();
    flush(&mut a, &mut b);
    assert!(a.failed.is_empty() && a.provider.send(1, b"second"));
    let start = Instant::now();
    a.sleep_until(|a| a.failed == [1]);
    assert!(start.elapsed() >= link_timeout() * 15 / 16);
    assert_eq!(a.remains[0].journal.iter().map(|it| it.body).collect::<Vec<_>>(), [b"second"]);
}

/// No wire is greeted, so nothing is sent to any of these addresses.
#[test]
fn a_mutated_address_is_taken_or_refused_and_never_panics() {
    if !has_libfabric() {
        return;
    }
    let (mut a, mut b) = pair(on_libfabric, ANY_SIZE);
    let address = b.provider.open(3, proofs(2, 0)).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..200 {
        let mut mutant = address.clone();
        mutant[rng.usize(32..address.len())] = rng.u8(..);
        mutant.resize(address.len() + rng.usize(..300), 0xff);
        a.provider.open(2, proofs(0, 2)).unwrap();
        refused += usize::from(a.provider.connect(2, &mutant).is_err());
        a.provider.disconnect(2);
        a.drain();
    }
    assert!((1..200).contains(&refused), "{refused}");
    let (source, span) = offer(&mut a, &mut b, 4096);
    let read = read_of(0, b.buffer(span.len), span);
    assert!(*complete(&mut a, &mut b, read).0 == *source);
}

/// Three long reads, in small pieces, are enough to fill the endpoint's queue.
#[test]
fn long_reads_do_not_starve_another_peers() {
    if !has_libfabric() {
        return;
    }
    let mut reader = Node::new(on_libfabric, 0, 64);
    let mut owners = [1, 2, 3, 4].map(|rank| Node::new(on_libfabric, rank, 64));
    let mut offers = Vec::new();
    for (owner, len) in owners.iter_mut().zip([256 << 10, 256 << 10, 256 << 10, 64]) {
        connect(&mut reader, owner);
        offers.push(offer(owner, &mut reader, len));
    }
    for (rank, (_, span)) in (1..).zip(&offers) {
        let read = read_of(rank, reader.buffer(span.len), *span);
        assert!(reader.provider.read(rank, read).is_ok());
    }
    let [a, b, c, d] = &mut owners;
    until([&mut reader, a, b, c, d], |[reader, ..]| reader.reads.len() == 4);
    assert_eq!(reader.reads[0].0, 4);
    for (rank, into, result) in &reader.reads {
        assert!(result.is_ok() && **into == *offers[rank - 1].0);
    }
}
