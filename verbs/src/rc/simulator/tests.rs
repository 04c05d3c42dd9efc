//! What the protocol does while rails come and go, and when a device misbehaves.

use std::collections::BTreeMap;
use std::sync::Arc;

use tensorlane_tensor::BufferMut;
use tensorlane_transport::{Payload, Read, Region, Segment, Span};

use super::*;
use crate::rc::rails::QUICK_TICK;

const SOURCE_LEN: usize = 400_000;

fn bytes(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// A message's length and its payload's, from its number.
fn lengths(number: usize) -> (usize, usize) {
    [(8, 0), (200, 0), (0, 0), (100, 8192), (4000, 0), (56, 3000)][number * 7 / 3 % 6]
}

/// One rank's traffic.
struct Traffic {
    source: Arc<Region>,
    is_connected: bool,
    is_exposed: bool,
    sent: usize,
    received: usize,
    /// By token, what each read should bring.
    reads: BTreeMap<usize, Vec<Segment>>,
    posted: usize,
    changes: Vec<String>,
    has_broken: bool,
}

struct Run {
    network: Network,
    pair: Pair,
    traffic: [Traffic; 2],
}

impl Run {
    fn new(seed: u64, nearness: [&[bool]; 2], queue_pairs: usize) -> Self {
        let network = Network::new(!seed);
        let mut pair = Pair::new(&network, seed, nearness, queue_pairs);
        let traffic = [0, 1].map(|rank| {
            let source = Arc::new(Region::adopt(BufferMut::adopt(bytes(rank, SOURCE_LEN))));
            pair.ends[rank].register(&source).unwrap();
            Traffic {
                source,
                is_connected: false,
                is_exposed: false,
                sent: 0,
                received: 0,
                reads: BTreeMap::new(),
                posted: 0,
                changes: Vec::new(),
                has_broken: false,
            }
        });
        Self { network, pair, traffic }
    }

    fn send(&mut self, rank: usize) {
        if !self.traffic.iter().all(|it| it.is_connected) {
            return;
        }
        let traffic = &mut self.traffic[rank];
        let end = &mut self.pair.ends[rank];
        traffic.is_exposed =
            traffic.is_exposed || end.expose(1 - rank, traffic.source.id()).unwrap();
        let (len, extra) = lengths(traffic.sent);
        let whole = bytes(traffic.sent, len + extra);
        let payload = Payload { bytes: &whole[len..], is_needed: true };
        let is_sent = traffic.is_exposed && end.send_with_payload(1 - rank, &whole[..len], payload);
        traffic.sent += usize::from(is_sent);
    }

    /// Reads `count` pieces of `len` bytes, once a message has shown that they are exposed.
    fn read(&mut self, rank: usize, count: usize, len: usize) {
        let region = self.traffic[1 - rank].source.id();
        let traffic = &mut self.traffic[rank];
        if traffic.received == 0 || traffic.reads.len() > 4 {
            return;
        }
        let segment = |index| {
            let offset = self.pair.rng.usize(..=SOURCE_LEN - len);
            Segment { from: Span { region, offset, len }, at: index * len }
        };
        let segments = Vec::from_iter((0..count).map(segment));
        let into = Arc::new(Region::adopt(BufferMut::adopt(vec![0u8; count * len])));
        self.pair.ends[rank].register(&into).unwrap();
        let into = BufferMut::owning(Destination(into));
        let read = Read { token: traffic.posted, into, segments: segments.clone().into() };
        if self.pair.ends[rank].read(1 - rank, read).is_ok() {
            traffic.reads.insert(traffic.posted, segments);
            traffic.posted += 1;
        }
    }

    fn check_events(&mut self) {
        for (rank, traffic) in self.traffic.iter_mut().enumerate() {
            for (event, message) in self.pair.events[rank].drain(..) {
                match event {
                    Event::Connected { .. } => traffic.is_connected = true,
                    Event::Message { .. } => {
                        let (len, extra) = lengths(traffic.received);
                        assert!(
                            message == bytes(traffic.received, len + extra),
                            "a message is wrong"
                        );
                        traffic.received += 1;
                    }
                    Event::Read { token, into, result } => {
                        result.unwrap();
                        let source = bytes(1 - rank, SOURCE_LEN);
                        for Segment { from, at } in traffic.reads.remove(&token).unwrap() {
                            assert!(into[at..][..from.len] == source[from.offset..][..from.len]);
                        }
                        self.pair.ends[rank].deregister(into.place().unwrap().region);
                    }
                    Event::Changed { how, .. } => traffic.changes.push(how),
                    Event::Broken { .. } => traffic.has_broken = true,
                    Event::Failed { error, .. } => panic!("{error}"),
                    _ => {}
                }
            }
        }
    }

    fn pass(&mut self, ticks: usize) {
        for _ in 0..ticks {
            self.pair.run_until_quiet();
            self.pair.ends.iter_mut().for_each(|end| end.handle_tick(QUICK_TICK));
        }
        self.pair.run_until_quiet();
        self.check_events();
    }

    /// Passes a message and a read each way.
    fn exchange(&mut self) {
        (0..2).for_each(|rank| self.send(rank));
        self.pass(5);
        (0..2).for_each(|rank| self.read(rank, 1, SOURCE_LEN));
        self.pass(5);
        self.check_complete();
    }

    fn check_complete(&self) {
        for (rank, traffic) in self.traffic.iter().enumerate() {
            assert!(traffic.received > 0 && traffic.received == self.traffic[1 - rank].sent);
            assert!(traffic.reads.is_empty() && !traffic.has_broken);
        }
    }

    fn counter(&self, rank: usize, name: &str) -> u64 {
        self.pair.ends[rank].counters().iter().find(|it| it.0 == name).unwrap().1
    }
}

#[test]
fn flaps_outages_resets_and_lost_rails_lose_and_repeat_nothing() {
    let seeds = std::env::var("SIMULATOR_SEEDS").map_or(120, |count| count.parse().unwrap());
    let mut failures = 0;
    for seed in 0..seeds {
        println!("Seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let rails = rng.usize(1..=3);
        let queue_pairs = rng.usize(1..=2);
        let mut run = Run::new(seed, [&[true; 3][..rails]; 2], queue_pairs);
        let mut outage = 0;
        for _ in 0..20_000 {
            let rank = rng.usize(..2);
            match rng.u16(..4000) {
                0..3 => run.network.lock().fail_any(),
                3..6 => {
                    let rail = rng.usize(..rails);
                    run.network.lock().down |= 1 << rail;
                    if rng.bool() {
                        run.network.lock().report_down(rank, rail);
                    }
                }
                6..12 => run.network.lock().down &= !(1 << rng.usize(..rails)),
                12..60 => {
                    // Time stands still in an outage that would outlast the link timeout.
                    let is_up = run.pair.ends[0].troubles(1).is_some();
                    outage = if is_up { 0 } else { outage + 1 };
                    if outage < 25 {
                        run.pair.ends.iter_mut().for_each(|end| end.handle_tick(QUICK_TICK));
                    }
                }
                60..80 => run.read(rank, rng.usize(1..300), rng.usize(1..100)),
                80..90 => run.read(rank, rng.usize(1..4), rng.usize(1..SOURCE_LEN)),
                90..500 => run.send(rank),
                _ => _ = run.pair.step(rank),
            }
            run.check_events();
        }
        run.network.lock().down = 0;
        run.pass(700);
        run.exchange();
        assert_eq!(run.network.lock().queue_pairs(), 2 * rails * queue_pairs, "a rail is not back");
        for rank in 0..2 {
            let [failed, back] =
                ["rail_failures", "rail_recoveries"].map(|it| run.counter(rank, it));
            assert_eq!((failed, run.traffic[rank].changes.len() as u64), (back, 2 * back));
            let shared = &run.pair.ends[rank].shared;
            assert!(
                shared.owners.len() == rails
                    && shared.devices.spare_reads.iter().all(|&it| it == 300)
            );
            assert!(run.pair.ends[rank].connections[&(1 - rank)].tick(shared).is_none());
            failures += failed;
        }
    }
    assert!(failures > 17 * seeds, "only {failures} rails failed");
}

#[test]
fn ranks_on_different_rails_meet_on_their_other_ports_and_register_with_no_more() {
    let mut run = Run::new(1, [&[true, false, false], &[false, false, true]], 1);
    run.pass(10);
    run.exchange();
    let mut state = run.network.lock();
    let in_use = [0, 1].map(|rank| [0, 1, 2].map(|rail| state.is_in_use(rank, rail)));
    assert_eq!(in_use, [[true, false, true]; 2]);
    assert!(run.traffic.iter().all(|it| it.changes.is_empty()));
    assert!((0..2).all(|rank| run.pair.ends[rank].troubles(1 - rank) == Some(Vec::new())));
}

#[test]
fn ranks_that_have_lost_different_ports_meet_on_those_that_are_left() {
    let two = &[true; 2][..];
    for (second, lost) in [(two, [0, 1]), (two, [1, 0]), (&two[..1], [0, 1])] {
        let mut run = Run::new(7, [two, second], 1);
        run.pass(1);
        run.exchange();
        run.network.lock().joined_but = Some(lost);
        run.send(0);
        run.read(0, 1, SOURCE_LEN);
        run.pass(20);
        run.exchange();
    }
}

#[test]
fn a_rail_that_drops_long_packets_in_either_direction_never_counts_as_working() {
    for rank in 0..2 {
        let mut run = Run::new(8, [&[true]; 2], 1);
        run.network.lock().short_only = Some(rank);
        run.pass(50);
        assert!(run.traffic[0].has_broken);
        assert!(run.traffic.iter().all(|it| !it.is_connected && it.changes.is_empty()));
    }
}

#[test]
fn a_rail_that_passes_its_probes_and_fails_under_load_is_tried_less_and_less() {
    let mut run = Run::new(9, [&[true; 2]; 2], 1);
    run.pass(1);
    run.exchange();
    run.network.lock().sick = 2;
    for _ in 0..300 {
        run.read(0, 1, SOURCE_LEN);
        run.pass(1);
    }
    run.check_complete();
    assert_eq!(run.counter(0, "rail_failures"), 5);
}

#[test]
fn memory_is_still_registered_after_a_device_has_died() {
    let mut run = Run::new(10, [&[true; 2]; 2], 1);
    run.pass(1);
    run.exchange();
    run.network.lock().kill(0, 0);
    run.pass(1);
    run.exchange();
    assert_eq!(run.traffic[0].posted, 2);
}

#[test]
fn other_ports_stand_in_for_a_ranks_own_until_that_is_back() {
    let mut run = Run::new(2, [&[true, false]; 2], 1);
    run.pass(1);
    run.exchange();
    assert!(!run.network.lock().is_in_use(0, 1));
    run.network.lock().down = 1;
    run.send(0);
    run.pass(20);
    run.exchange();
    assert!(run.pair.ends[0].describe(1)[0].starts_with("sim1 to"));
    run.network.lock().down = 0;
    run.pass(20);
    run.exchange();
    assert_eq!(run.pair.ends[0].describe(1), ["sim0 to RoCE v2 10.0.0.1, MTU 1024"]);
    assert_eq!(run.network.lock().queue_pairs(), 2);
}

#[test]
fn the_wire_breaks_when_no_rail_has_worked_for_the_link_timeout() {
    let mut run = Run::new(3, [&[true; 2]; 2], 1);
    run.pass(1);
    run.exchange();
    run.network.lock().down = 3;
    run.send(0);
    run.pass(36);
    assert!(!run.traffic[0].has_broken);
    run.pass(4);
    assert!(run.traffic[0].has_broken);
}

#[test]
fn a_port_with_no_partner_is_reported_at_both_ends() {
    let mut run = Run::new(4, [&[true; 2], &[true]], 1);
    run.pass(1);
    let line = "sim1 of rank 0 (RoCE v2 10.1.0.0) has no partner among rank 1's ports";
    (0..2).for_each(|rank| assert_eq!(run.pair.ends[rank].troubles(1 - rank).unwrap(), [line]));
}

#[test]
fn ten_thousand_small_reads_keep_the_send_queue_over_half_full() {
    let mut run = Run::new(5, [&[true]; 2], 1);
    run.pass(1);
    run.exchange();
    run.read(0, 10_000, 64);
    run.pass(1);
    run.check_complete();
    assert!(run.counter(0, "refills") > 500 && run.counter(0, "low_refills") == 0);
}

#[test]
fn a_queue_pair_that_cannot_be_stopped_keeps_its_destinations_and_revokes_nothing() {
    for is_cut in [false, true] {
        let mut run = Run::new(6, [&[true]; 2], 1);
        run.pass(1);
        run.exchange();
        run.read(0, 1, 8);
        run.network.lock().is_stuck = true;
        if is_cut {
            run.pair.ends[0].cut(1)
        } else {
            run.pair.ends[0].disconnect(1)
        }
        run.pair.run_until_quiet();
        let events = Vec::from_iter(run.pair.events[0].drain(..).map(|it| it.0));
        let (failure, read) = events.split_at(is_cut.into());
        assert!(failure.iter().all(|it| matches!(it, Event::Failed { .. })));
        assert!(matches!(read, [Event::Read { into, result: Err(_), .. }] if into.is_empty()));
    }
}
