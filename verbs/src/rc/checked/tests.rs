//! Each rule is broken once, over a device that forgives everything.

use std::net::Ipv6Addr;
use std::panic::catch_unwind;

use super::*;
use crate::rc::device::Limits;
use crate::rc::path::{Fabric, Path};

const PATH: Path = Path { fabric: Fabric::RoceV2, gid: Ipv6Addr::LOCALHOST };
const QP: QpInfo = QpInfo { qpn: 1, psn: 0 };
const ATTRIBUTES: QpAttributes = QpAttributes { path: PATH, remote: QP, mtu: 1024, reads: 2 };

/// Completes its last signalled request whenever it is polled.
struct Lenient(Port, Option<u64>);

impl Device for Lenient {
    fn port(&self) -> &Port {
        &self.0
    }
    fn register(&mut self, _: &Arc<Region>) -> Result<RemoteKey> {
        Ok(RemoteKey::default())
    }
    fn deregister(&mut self, _: u64) {}
    fn create(&mut self, _: Rank) -> Result<QpInfo> {
        Ok(QP)
    }
    fn connect(&mut self, _: Rank, _: &QpAttributes) -> Result<()> {
        Ok(())
    }
    fn enable_messages(&mut self, _: Rank) -> Result<()> {
        Ok(())
    }
    fn send(&mut self, _: Rank, wr_id: WrId, _: u32, _: &[u8]) -> Result<()> {
        self.1 = wr_id.signalled.then_some(wr_id.id).or(self.1);
        Ok(())
    }
    unsafe fn read(&mut self, _: Rank, _: &[ReadRequest]) -> Result<()> {
        Ok(())
    }
    fn destroy(&mut self, _: Rank) -> Result<()> {
        Ok(())
    }
    fn poll(&mut self, _: &mut MessageBuffer) -> Option<(Rank, Completion)> {
        self.1.take().map(|id| (0, Completion::Done(id)))
    }
    fn arm(&mut self) {}
    fn wake_fds(&self) -> Vec<RawFd> {
        Vec::new()
    }
}

/// A device with a region, and a queue pair to rank 0 that is ready for anything.
struct Fixture {
    device: Checked,
    region: u64,
    next: u64,
}

impl Fixture {
    fn new() -> Self {
        let limits = Limits { mtu: 1024, max_message: 100, reads: 4, receives: 8 };
        let port = Port { name: "lenient".into(), path: PATH, limits, inline: 10 };
        let mut device = Checked::new(Box::new(Lenient(port, None)));
        let region = Arc::new(Region::new(4096).unwrap());
        device.register(&region).and_then(|_| device.create(0)).unwrap();
        device.connect(0, &ATTRIBUTES).and_then(|()| device.enable_messages(0)).unwrap();
        Self { device, region: region.id(), next: 0 }
    }

    fn wr_id(&mut self, signalled: bool) -> WrId {
        self.next += 1;
        WrId { id: self.next, signalled }
    }

    fn send(&mut self, count: usize, len: usize, signalled: bool) {
        for _ in 0..count {
            let wr_id = self.wr_id(signalled);
            self.device.send(0, wr_id, 0, &vec![0; len]).unwrap();
        }
    }

    fn read(&mut self, peer: Rank, offset: usize, len: usize, signalled: bool) {
        let wr_id = self.wr_id(signalled);
        let from = RemoteKey::default();
        let read = ReadRequest { wr_id, from, region: self.region, offset, len };
        // SAFETY: this device writes nothing.
        unsafe { self.device.read(peer, &[read]) }.unwrap();
    }
}

#[test]
fn use_up_to_every_limit_passes() {
    let mut fixture = Fixture::new();
    for _ in 0..3 {
        fixture.send(STAGED_DEPTH, 11, true);
        fixture.send(SEND_DEPTH - STAGED_DEPTH, 10, true);
        assert!(fixture.device.poll(&mut [0; MAX_MESSAGE]).is_some());
    }
    (0..2).for_each(|_| fixture.read(0, 3996, 100, true));
    fixture.device.destroy(0).unwrap();
    fixture.device.deregister(fixture.region);
}

#[test]
fn each_broken_rule_is_caught() {
    type Misuse = fn(&mut Fixture);
    let cases: [(&str, Misuse); 13] = [
        ("more than 32 SENDs", |it| it.send(SEND_DEPTH + 1, 1, true)),
        ("more than 8 staged", |it| it.send(STAGED_DEPTH + 1, 11, true)),
        ("full of unsignalled", |it| it.send(SEND_DEPTH, 1, false)),
        ("more than 2 READs", |it| (0..3).for_each(|_| it.read(0, 0, 1, true))),
        ("ends unsignalled", |it| it.read(0, 0, 1, false)),
        ("longer than a message", |it| it.read(0, 0, 101, true)),
        ("outside registered", |it| it.read(0, 3997, 100, true)),
        ("not ready to send", |it| it.device.create(1).map(|_| it.read(1, 0, 1, true)).unwrap()),
        ("connected already", |it| it.device.connect(0, &ATTRIBUTES).unwrap()),
        ("cannot do that", |it| {
            it.device.connect(0, &QpAttributes { mtu: 4096, ..ATTRIBUTES }).unwrap()
        }),
        ("does not exist", |it| it.device.destroy(0).map(|()| it.send(1, 1, true)).unwrap()),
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
