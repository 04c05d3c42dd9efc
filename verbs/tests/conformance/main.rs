//! What every provider must do.

mod capabilities;
mod harness;
mod repair;
#[path = "../../../tests/support/skip.rs"]
mod skip;

use std::thread;

use capabilities::*;
use harness::*;
use repair::*;
use tensorlane_tensor::BufferMut;
use tensorlane_transport::{MAX_MESSAGE, Read, Region, Segment, Span};

const ANY_SIZE: usize = 1 << 30;

fn messages_of_every_length_arrive_in_order(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    for len in 0..=MAX_MESSAGE {
        until([&mut a, &mut b], |[a, _]| a.provider.send(1, &random_bytes(len, len)));
    }
    until([&mut a, &mut b], |[_, b]| b.messages.len() > MAX_MESSAGE);
    assert!(b.messages.into_iter().eq((0..=MAX_MESSAGE).map(|len| (0, random_bytes(len, len)))));
}

fn a_full_wire_refuses_and_loses_nothing(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let accepted = (0..1 << 20).take_while(|&n| a.provider.send(1, &random_bytes(n, 900))).count();
    assert!((1..1 << 20).contains(&accepted), "the wire must be finite");
    until([&mut a, &mut b], |[a, _]| a.provider.send(1, &random_bytes(accepted, 900)));
    until([&mut a, &mut b], |[_, b]| b.messages.len() > accepted);
    assert!(b.messages.into_iter().eq((0..=accepted).map(|n| (0, random_bytes(n, 900)))));
}

fn sleepers_are_woken_by_messages_and_by_room(make: Make) {
    const COUNT: usize = 5000;
    let (mut a, mut b) = pair(make, ANY_SIZE);
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            (0..COUNT).for_each(|n| a.sleep_until(|a| a.provider.send(1, &random_bytes(n, 2000))));
            a.sleep_until(|a| !a.messages.is_empty());
        });
        b.sleep_until(|b| b.messages.len() == COUNT);
        b.sleep_until(|b| b.provider.send(0, b"done"));
        // The network may lose that, and a transport in software resends only while it is driven.
        until([&mut b], |_| sender.is_finished());
    });
    assert!(b.messages.into_iter().eq((0..COUNT).map(|n| (0, random_bytes(n, 2000)))));
}

fn reads_of_any_size_and_alignment_are_exact(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let (source, span) = offer(&mut a, &mut b, 18 << 20);
    for (offset, len) in [(0, 0), (5, 1), (1, 4097), (4096, 1 << 20), (3, (17 << 20) + 5)] {
        let read = read_of(0, b.buffer(len + 1), Span { offset, len, ..span });
        let (into, result) = complete(&mut a, &mut b, read);
        assert_eq!(result, Ok(()));
        assert!(into[..len] == source[offset..][..len] && into[len] == 0, "{len} at {offset}");
    }
}

fn a_tiny_read_limit_still_moves_a_whole_batch(make: Make) {
    let (mut a, mut b) = pair(make, 100);
    let (source, span) = offer(&mut a, &mut b, 10_010);
    let swapped = |n: usize| Segment {
        from: Span { offset: n * 1001, len: 1001, ..span },
        at: (9 - n) * 1001,
    };
    let read = Read { token: 0, into: b.buffer(10_010), segments: (0..10).map(swapped).collect() };
    let (into, result) = complete(&mut a, &mut b, read);
    assert_eq!(result, Ok(()));
    assert!(into.chunks(1001).eq(source.chunks(1001).rev()));
}

fn the_read_queue_is_finite_and_every_read_completes(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let (source, span) = offer(&mut a, &mut b, 4096);
    let mut post = |&token: &usize| {
        let read = read_of(token, b.buffer(8), Span { offset: token, len: 8, ..span });
        b.provider.read(0, read).is_ok()
    };
    let posted = (0..4000).take_while(&mut post).count();
    assert!((1..4000).contains(&posted), "the queue must be finite");
    until([&mut a, &mut b], |[_, b]| b.reads.len() == posted);
    b.reads.make_contiguous().sort_by_key(|read| read.0);
    for (n, (token, into, result)) in b.reads.into_iter().enumerate() {
        assert_eq!((token, &*into, result), (n, &source[n..n + 8], Ok(())));
    }
}

fn a_bad_range_fails_and_other_peers_go_on(make: Make) {
    let spoilers: [fn(Span) -> Span; 4] = [
        |span| Span { region: u64::MAX, ..span },
        |span| Span { offset: 1, ..span },
        |span| Span { offset: usize::MAX, len: 2, ..span },
        |span| Span { len: usize::MAX, ..span },
    ];
    for spoil in spoilers {
        let (mut a, mut b) = pair(make, ANY_SIZE);
        let mut c = Node::new(make, 2, ANY_SIZE);
        connect(&mut b, &mut c);
        let (_source, span) = offer(&mut a, &mut b, 4096);
        let read = read_of(0, b.buffer(8192), spoil(span));
        assert!(complete(&mut a, &mut b, read).1.is_err(), "{:?}", spoil(span));
        let (source, span) = offer(&mut c, &mut b, 4096);
        let read = read_of(0, b.buffer(4096), span);
        assert_eq!(*complete(&mut c, &mut b, read).0, *source);
    }
}

fn a_read_never_overruns_its_destination(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let (_source, span) = offer(&mut a, &mut b, 4096);
    let read = read_of(0, b.buffer(4095), span);
    assert!(complete(&mut a, &mut b, read).1.is_err());
}

fn a_deregistered_region_cannot_be_read(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let (_old, span) = offer(&mut a, &mut b, 4096);
    a.provider.deregister(span.region);
    let _new = offer(&mut a, &mut b, 4096);
    let read = read_of(0, b.buffer(4096), span);
    assert!(complete(&mut a, &mut b, read).1.is_err());
}

fn a_dead_peer_is_reported_after_its_messages_and_revoked(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    assert!(a.provider.send(1, b"last words"));
    flush(&mut a, &mut b);
    drop(a);
    report_gone(&mut b, 0);
    b.sleep_until(|b| b.failed == [0]);
    revoke(&mut b, 0);
    b.sleep_until(|b| b.revoked == [0]);
    assert_eq!((b.messages, b.failed), ([(0, b"last words".to_vec())].into(), vec![0]));
    assert!(!b.provider.send(0, b"anyone?"));
}

fn hanging_up_on_a_silent_peer_keeps_its_messages(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    assert!(a.provider.send(1, b"last words"));
    flush(&mut a, &mut b);
    b.provider.hang_up(0);
    b.sleep_until(|b| b.failed == [0]);
    assert_eq!(b.messages, [(0, b"last words".to_vec())]);
}

/// Otherwise the caller would take the read's error for the cause, and drop the last messages.
fn a_read_on_a_failing_connection_does_not_overtake_the_failure(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let (source, span) = offer(&mut a, &mut b, 4096);
    let read = read_of(0, b.buffer(span.len), span);
    assert!(a.provider.send(1, b"last words"));
    flush(&mut a, &mut b);
    b.provider.hang_up(0);
    assert!(b.provider.read(0, read).is_ok());
    b.sleep_until(|b| b.failed == [0] && b.reads.len() == 1);
    assert_eq!(b.messages, [(0, b"last words".to_vec())]);
    let (_, into, result) = b.reads.pop_front().unwrap();
    match result {
        Ok(()) => assert_eq!(*into, *source),
        Err(error) => assert_eq!(b.reads_before_failure, 0, "{error}"),
    }
}

fn disconnecting_returns_destinations_and_revokes_both_ends(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let (source, span) = offer(&mut a, &mut b, 8 << 20);
    let read = read_of(7, b.buffer(span.len), span);
    assert!(b.provider.read(0, read).is_ok());
    b.provider.disconnect(0);
    b.provider.revoke(0);
    report_gone(&mut a, 1);
    until([&mut a, &mut b], |[a, _]| a.failed == [1]);
    revoke(&mut a, 1);
    until([&mut a, &mut b], |[a, b]| a.revoked == [1] && b.revoked == [0] && b.reads.len() == 1);
    let (token, into, result) = b.reads.pop_front().unwrap();
    assert!(token == 7 && (result.is_err() || *into == *source));
    assert_eq!(a.failed, [1]);
}

fn a_view_delays_revocation(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let (source, span) = offer(&mut a, &mut b, 4096);
    // SAFETY: the source is not written again.
    #[allow(unsafe_code)]
    let view = unsafe { b.provider.view(0, span) }.map(Result::unwrap);
    let mut peeked = Vec::new();
    b.provider.peek(0, span).inspect(|bytes| bytes.append_to(&mut peeked));
    assert_eq!(peeked, view.as_deref().unwrap_or_default());
    assert!(b.provider.peek(0, Span { offset: 1, ..span }).is_none());
    drop(b);
    revoke(&mut a, 1);
    if let Some(view) = view {
        a.drain();
        assert!(a.revoked.is_empty() && view.is_lent() && *view == *source);
    }
    a.sleep_until(|a| a.revoked == [1]);
}

fn the_wrong_proof_or_address_never_connects(make: Make) {
    let mut a = Node::new(make, 0, ANY_SIZE);
    let mut b = Node::new(make, 1, ANY_SIZE);
    let address_a = a.provider.open(1, proofs(9, 1)).unwrap();
    let address_b = b.provider.open(0, proofs(1, 0)).unwrap();
    if b.provider.connect(0, &address_a).and(a.provider.connect(1, &address_b)).is_ok() {
        a.provider.greet(1);
        b.provider.greet(0);
        until([&mut a, &mut b], |[a, _]| a.failed == [1]);
    }
    a.drain();
    b.drain();
    assert!(a.connected.is_empty() && b.connected.is_empty());
    for (peer, nonsense) in [(2, &b""[..]), (3, &[0xff; 4096])] {
        a.provider.open(peer, proofs(0, peer)).unwrap();
        assert!(a.provider.connect(peer, nonsense).is_err());
    }
}

/// F15: rank 0 has restarted, and the address of its earlier incarnation reaches rank 1.
fn an_earlier_incarnation_is_refused(make: Make) {
    let mut old = Node::new(make, 0, ANY_SIZE);
    let mut b = Node::new(make, 1, ANY_SIZE);
    let stale = old.provider.open(1, proofs(0, 1)).unwrap();
    let address_b = b.provider.open(0, proofs(1, 7)).unwrap();
    match b.provider.connect(0, &stale).and(old.provider.connect(1, &address_b)) {
        Err(error) => assert!(error.to_string().contains("stale"), "{error}"),
        Ok(()) => until([&mut old, &mut b], |[old, _]| old.failed == [1]),
    }
    assert!(b.connected.is_empty() && !old.provider.send(1, b"offer"));
}

fn a_callers_own_memory_is_a_destination(make: Make) {
    let (mut a, mut b) = pair(make, ANY_SIZE);
    let (source, span) = offer(&mut a, &mut b, 5001);
    let into = b.register(Region::adopt(BufferMut::adopt(vec![0u8; 5001])));
    assert_eq!(*complete(&mut a, &mut b, read_of(0, into, span)).0, *source);
}

macro_rules! enrol {
    ($provider:ident, $make:expr) => {
        enrol!($provider, $make, true);
    };
    ($provider:ident, $make:expr, $can_run:expr) => {
        enrol!($provider, $make, $can_run;
            messages_of_every_length_arrive_in_order
            a_full_wire_refuses_and_loses_nothing
            sleepers_are_woken_by_messages_and_by_room
            reads_of_any_size_and_alignment_are_exact
            a_tiny_read_limit_still_moves_a_whole_batch
            the_read_queue_is_finite_and_every_read_completes
            a_bad_range_fails_and_other_peers_go_on
            a_read_never_overruns_its_destination
            a_deregistered_region_cannot_be_read
            a_dead_peer_is_reported_after_its_messages_and_revoked
            hanging_up_on_a_silent_peer_keeps_its_messages
            a_read_on_a_failing_connection_does_not_overtake_the_failure
            disconnecting_returns_destinations_and_revokes_both_ends
            a_view_delays_revocation
            the_wrong_proof_or_address_never_connects
            an_earlier_incarnation_is_refused
            a_callers_own_memory_is_a_destination
            reads_into_unregistered_memory_only_if_it_says_so
            serves_private_memory_only_if_it_says_so
            maps_a_peers_memory_only_if_it_says_so
            reaches_gpu_memory_if_it_says_so
            eager_payloads_arrive_up_to_the_limit
            a_pinned_region_is_registered_once_and_until_its_last_pin
            a_failed_pin_is_reported_by_register
            the_journal_of_a_cut_wire_has_every_message_that_did_not_arrive
            what_was_flushed_is_delivered_though_the_wire_is_cut
            a_read_that_is_cut_off_is_finished_over_the_next_wire
            a_wire_that_is_cut_before_it_connects_ends_once
        );
    };
    ($provider:ident, $make:expr, $can_run:expr; $($case:ident)+) => {
        mod $provider {
            use super::*;
            $(#[test] fn $case() { if $can_run { crate::$case($make) } })+
        }
    };
}

mod providers;
