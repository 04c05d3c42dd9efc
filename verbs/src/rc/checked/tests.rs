//! Each rule is broken once, over a device that forgives everything.

use std::panic::catch_unwind;

use super::*;
use crate::rc::device::{Limits, READ_DEPTH};
use crate::rc::path::{Fabric, Path};
use crate::rc::simulator::Network;

const GID: Ipv6Addr = Ipv6Addr::LOCALHOST;

/// A device with a region, and rails 0 and 1 that are ready for anything.
struct Fixture {
    device: Checked,
    region: u64,
    next: u64,
}

fn remote() -> RailEnd {
    let limits = Limits { mtu: 1024, max_message: 100, reads: 4 };
    RailEnd { path: Path { fabric: Fabric::RoceV2, gid: GID }, limits, qps: Vec::new() }
}

impl Fixture {
    fn new() -> Self {
        let mut device = Checked::new(Network::new(0).device(0, 0, true, 1));
        let region = Arc::new(Region::new(4096).unwrap());
        device.register(&region).unwrap();
        for rail in 0..2 {
            device.create(rail, 1, GID);
            device.connect(rail, &remote());
            device.enable(rail).unwrap();
        }
        device.reserve_staging(0).unwrap();
        Self { device, region: region.id(), next: 0 }
    }

    fn wr_id(&mut self, signalled: bool) -> WrId {
        self.next += 1;
        WrId { id: self.next, signalled }
    }

    fn send(&mut self, rail: RailId, len: usize, staged_at: Option<usize>, signalled: bool) {
        let wr_id = self.wr_id(signalled);
        let request = SendRequest { wr_id, immediate: 0, parts: [&vec![0; len], &[]], staged_at };
        self.device.send(rail, request).unwrap();
    }

    fn read(&mut self, rail: RailId, offset: usize, len: usize, signalled: bool) {
        let wr_id = self.wr_id(signalled);
        let from = RemoteKey::default();
        let read = ReadRequest { wr_id, from, region: self.region, offset, len };
        // SAFETY: nothing else uses the region.
        unsafe { self.device.read(rail, 0, &[read]) }.unwrap();
    }

    fn read_many(&mut self, rail: RailId, count: usize) {
        (0..count).for_each(|_| self.read(rail, 3996, 100, true));
    }
}

#[test]
fn use_up_to_every_limit_passes() {
    let mut fixture = Fixture::new();
    (0..4).for_each(|n| fixture.send(0, MAX_FRAME, Some(STAGING - (n + 1) * MAX_FRAME), true));
    (4..SEND_DEPTH).for_each(|_| fixture.send(0, 64, None, false));
    fixture.read_many(0, READ_DEPTH);
    fixture.read_many(1, 300 + 2 * OWN_READS - READ_DEPTH);
    (0..2).for_each(|rail| fixture.device.destroy(rail).unwrap());
    fixture.device.deregister(fixture.region);
}

#[test]
fn each_broken_rule_is_caught() {
    type Misuse = fn(&mut Fixture);
    let cases: [(&str, Misuse); 16] = [
        ("more than 32 SENDs", |it| (0..=SEND_DEPTH).for_each(|_| it.send(0, 1, None, true))),
        ("full of unsignalled", |it| (0..SEND_DEPTH).for_each(|_| it.send(0, 1, None, false))),
        ("is overwritten", |it| (0..2).for_each(|n| it.send(0, 100, Some(n * 99), true))),
        ("too long to inline", |it| it.send(0, 65, None, true)),
        ("only for READs", |it| it.send(1, 1, None, true)),
        ("more than 224 READs", |it| it.read_many(0, READ_DEPTH + 1)),
        ("could overflow", |it| (0..2).for_each(|rail| it.read_many(rail, READ_DEPTH))),
        ("ends unsignalled", |it| it.read(0, 0, 1, false)),
        ("longer than a message", |it| it.read(0, 0, 101, true)),
        ("outside registered", |it| it.read(0, 3997, 100, true)),
        ("not ready to send", |it| {
            it.device.create(2, 1, GID);
            it.read(2, 0, 1, true);
        }),
        ("connected already", |it| drop(it.device.connect(0, &remote()))),
        ("cannot do that", |it| drop(it.device.create(2, 2, GID))),
        ("does not exist", |it| it.device.destroy(0).map(|()| it.send(0, 1, None, true)).unwrap()),
        ("may land in the region", |it| {
            it.read(0, 0, 1, true);
            it.device.deregister(it.region);
        }),
        ("closed before its queue pairs", |_| {}),
    ];
    for (words, misuse) in cases {
        let panic = catch_unwind(|| misuse(&mut Fixture::new())).unwrap_err();
        let said = panic.downcast_ref::<String>().map(String::as_str);
        let said = said.or(panic.downcast_ref::<&str>().copied()).unwrap();
        assert!(said.contains(words), "{said:?} is not {words:?}");
    }
}
