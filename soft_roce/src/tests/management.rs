//! Connection management between two managers, on a network that loses and repeats messages.

use std::time::Duration;

use fastrand::Rng;

use crate::cm::*;
use crate::icrc::Flow;

const TICK: Duration = Duration::from_millis(50);

struct Pair {
    ends: [Manager; 2],
    rng: Rng,
    loss: f64,
}

fn flow() -> Flow {
    Flow { from: "192.0.2.1:4791".parse().unwrap(), to: "192.0.2.2:4791".parse().unwrap() }
}

fn parameters(qpn: u32, len: usize) -> Parameters {
    Parameters {
        qpn,
        psn: 0xab_cdef,
        responder_resources: 3,
        initiator_depth: 5,
        rnr_retry_count: 6,
        srq: true,
        flow_control: true,
        private_data: (0..len as u8).collect(),
    }
}

fn request() -> Request {
    Request {
        source: "[2001:db8::1]:40000".parse().unwrap(),
        destination: "[2001:db8::2]:7174".parse().unwrap(),
        mtu: 2048,
        ack_timeout: 17,
        retry_count: 4,
        traffic_class: 106,
        parameters: parameters(17, MAX_REQUEST_DATA),
    }
}

impl Pair {
    fn new(seed: u64, loss: f64) -> Self {
        let ends = [Manager::new(100..200, 199), Manager::new(300..400, 300)];
        Self { ends, rng: Rng::with_seed(seed), loss }
    }

    fn step(&mut self) {
        for near in 0..2 {
            self.ends[near].now += TICK;
            self.ends[near].handle_timeout();
            while let Some((flow, bytes)) = self.ends[near].outbox.pop_front() {
                let copies = if self.rng.f64() < self.loss { 0 } else { self.rng.u8(1..3) };
                for _ in 0..copies {
                    self.ends[1 - near].handle(
                        Flow { from: flow.to, to: flow.from },
                        false,
                        &bytes,
                    );
                }
            }
        }
    }

    /// The next event of one end.
    fn next(&mut self, end: usize) -> (u32, CmEvent) {
        for _ in 0..10_000 {
            if let Some(event) = self.ends[end].events.pop_front() {
                return event;
            }
            self.step();
        }
        panic!("no event came");
    }

    /// Both ends' ids, once the request has arrived.
    fn ask(&mut self) -> [u32; 2] {
        let active = self.ends[0].connect(flow(), request()).unwrap();
        let (passive, event) = self.next(1);
        assert_eq!(event, CmEvent::Requested(Flow { from: flow().to, to: flow().from }, request()));
        [active, passive]
    }

    fn wait(&mut self, seconds: u32) {
        (0..seconds * 20).for_each(|_| self.step());
    }
}

#[test]
fn each_event_comes_once_and_in_order_whatever_is_lost() {
    for seed in 0..200 {
        let mut pair = Pair::new(seed, 0.3);
        let ids = pair.ask();
        // Either program may take far longer than a silent peer is waited for.
        pair.wait(seed as u32 % 2 * 20);
        assert!(pair.ends[1].accept(ids[1], parameters(18, MAX_REPLY_DATA)));
        assert_eq!(
            pair.next(0),
            (ids[0], CmEvent::Replied(flow(), parameters(18, MAX_REPLY_DATA)))
        );
        pair.wait(seed as u32 % 3 * 10);
        assert!(pair.ends[0].establish(ids[0]));
        assert_eq!(pair.next(1), (ids[1], CmEvent::Established));
        let first = seed as usize / 2 % 2;
        assert!(pair.ends[first].disconnect(ids[first]));
        for (end, own) in ids.into_iter().enumerate() {
            assert!(matches!(pair.next(end), (id, CmEvent::Disconnected(_)) if id == own));
            assert_eq!(pair.next(end), (own, CmEvent::TimewaitExit));
        }
        pair.wait(5);
        assert!(pair.ends.iter().all(|end| end.events.is_empty() && end.deadline().is_none()));
    }
}

#[test]
fn a_rejection_carries_its_reason_and_data() {
    for seed in 0..20 {
        let mut pair = Pair::new(seed, 0.3);
        let ids = pair.ask();
        assert!(pair.ends[1].reject(ids[1], CONSUMER_REJECT, vec![7; MAX_REJECT_DATA]));
        assert_eq!(
            pair.next(0),
            (ids[0], CmEvent::Rejected(CONSUMER_REJECT, vec![7; MAX_REJECT_DATA]))
        );
        assert!(!pair.ends[1].accept(ids[1], parameters(18, 0)) && !pair.ends[0].establish(ids[0]));
    }
}

#[test]
fn a_listener_may_be_half_a_second_late() {
    let mut pair = Pair::new(0, 0.0);
    let active = pair.ends[0].connect(flow(), request()).unwrap();
    let mut refusals = 0;
    while pair.ends[0].events.is_empty() {
        pair.step();
        if let Some((passive, CmEvent::Requested(..))) = pair.ends[1].events.pop_front() {
            refusals += u32::from(pair.ends[1].reject(passive, INVALID_SERVICE, Vec::new()));
        }
    }
    assert!(refusals >= 5 && (500..700).contains(&pair.ends[0].now.as_millis()), "{refusals}");
    assert!(matches!(pair.next(0), (id, CmEvent::Rejected(INVALID_SERVICE, _)) if id == active));
}

#[test]
fn no_wait_is_for_ever() {
    let mut pair = Pair::new(0, 1.0);
    let id = pair.ends[0].connect(flow(), request()).unwrap();
    assert_eq!((pair.next(0), pair.ends[0].now.as_secs()), ((id, CmEvent::Unreachable), 10));

    let mut pair = Pair::new(0, 0.0);
    let ids = pair.ask();
    assert_eq!((pair.next(0), pair.ends[0].now.as_secs()), ((ids[0], CmEvent::Unreachable), 70));
    assert!(matches!(pair.next(1), (_, CmEvent::Rejected(4, _))));

    let mut pair = Pair::new(0, 0.0);
    let ids = pair.ask();
    pair.loss = 1.0;
    assert!(pair.ends[1].accept(ids[1], parameters(18, 0)) && pair.ends[1].disconnect(ids[1]));
    assert_eq!(pair.next(1), (ids[1], CmEvent::Disconnected(true)));
}

#[test]
fn a_stranger_cannot_end_a_connection() {
    let mut pair = Pair::new(0, 0.0);
    let ids = pair.ask();
    pair.ends[1].accept(ids[1], parameters(18, 0));
    pair.next(0);
    pair.ends[0].establish(ids[0]);
    pair.next(1);
    pair.ends[0].disconnect(ids[0]);
    let (_, bytes) = pair.ends[0].outbox.pop_back().unwrap();
    pair.ends[1].handle(
        Flow { from: flow().to, to: "192.0.2.9:4791".parse().unwrap() },
        false,
        &bytes,
    );
    assert!(pair.ends[1].events.is_empty());
    pair.ends[1].handle(Flow { from: flow().to, to: flow().from }, false, &bytes);
    assert_eq!(pair.ends[1].events, [(ids[1], CmEvent::Disconnected(false))]);
}
