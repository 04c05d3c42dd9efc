//! Each rule is broken once, over a device that forgives everything.

use std::net::Ipv6Addr;
use std::panic::catch_unwind;

use super::*;
use crate::rc::address::{Fabric, Path};
use crate::rc::device::Limits;

const PATH: Path = Path { fabric: Fabric::RoceV2, gid: Ipv6Addr::LOCALHOST };
const NUMBERS: Numbers = Numbers { queue: 1, first_psn: 0 };
const TERMS: Terms = Terms { path: PATH, numbers: NUMBERS, mtu: 1024, reads: 2 };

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
    fn create(&mut self, _: Rank) -> Result<Numbers> {
        Ok(NUMBERS)
    }
    fn connect(&mut self, _: Rank, _: &Terms) -> Result<()> {
        Ok(())
    }
    fn carry_messages(&mut self, _: Rank) -> Result<()> {
        Ok(())
    }
    fn send(&mut self, _: Rank, ticket: Ticket, _: u32, _: &[u8]) -> Result<()> {
        self.1 = ticket.signalled.then_some(ticket.id).or(self.1);
        Ok(())
    }
    unsafe fn read(&mut self, _: Rank, _: &[Piece]) -> Result<()> {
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
struct Bench {
    device: Checked,
    region: u64,
    next: u64,
}

impl Bench {
    fn new() -> Self {
        let limits = Limits { mtu: 1024, max_message: 100, reads: 4, receives: 8 };
        let port = Port { name: "lenient".into(), path: PATH, limits, inline: 10 };
        let mut device = Checked::new(Box::new(Lenient(port, None)));
        let region = Arc::new(Region::new(4096).unwrap());
        device.register(&region).and_then(|_| device.create(0)).unwrap();
        device.connect(0, &TERMS).and_then(|()| device.carry_messages(0)).unwrap();
        Self { device, region: region.id(), next: 0 }
    }

    fn ticket(&mut self, signalled: bool) -> Ticket {
        self.next += 1;
        Ticket { id: self.next, signalled }
    }

    fn send(&mut self, count: usize, len: usize, signalled: bool) {
        for _ in 0..count {
            let ticket = self.ticket(signalled);
            self.device.send(0, ticket, 0, &vec![0; len]).unwrap();
        }
    }

    fn read(&mut self, peer: Rank, offset: usize, len: usize, signalled: bool) {
        let ticket = self.ticket(signalled);
        let from = RemoteKey::default();
        let piece = Piece { ticket, from, region: self.region, offset, len };
        // SAFETY: this device writes nothing.
        unsafe { self.device.read(peer, &[piece]) }.unwrap();
    }
}

#[test]
fn use_up_to_every_limit_passes() {
    let mut bench = Bench::new();
    for _ in 0..3 {
        bench.send(STAGED_DEPTH, 11, true);
        bench.send(SEND_DEPTH - STAGED_DEPTH, 10, true);
        assert!(bench.device.poll(&mut [0; MAX_MESSAGE]).is_some());
    }
    (0..2).for_each(|_| bench.read(0, 3996, 100, true));
    bench.device.destroy(0).unwrap();
    bench.device.deregister(bench.region);
}

#[test]
fn each_broken_rule_is_caught() {
    type Misuse = fn(&mut Bench);
    let cases: [(&str, Misuse); 13] = [
        ("more than 32 SENDs", |it| it.send(SEND_DEPTH + 1, 1, true)),
        ("more than 8 staged", |it| it.send(STAGED_DEPTH + 1, 11, true)),
        ("full of unsignalled", |it| it.send(SEND_DEPTH, 1, false)),
        ("more than 2 READs", |it| (0..3).for_each(|_| it.read(0, 0, 1, true))),
        ("ends unsignalled", |it| it.read(0, 0, 1, false)),
        ("longer than a message", |it| it.read(0, 0, 101, true)),
        ("outside registered", |it| it.read(0, 3997, 100, true)),
        ("not ready to send", |it| it.device.create(1).map(|_| it.read(1, 0, 1, true)).unwrap()),
        ("connected already", |it| it.device.connect(0, &TERMS).unwrap()),
        ("cannot do that", |it| it.device.connect(0, &Terms { mtu: 4096, ..TERMS }).unwrap()),
        ("does not exist", |it| it.device.destroy(0).map(|()| it.send(1, 1, true)).unwrap()),
        ("may land in the region", |it| {
            it.read(0, 0, 1, true);
            it.device.deregister(it.region);
        }),
        ("closed before its queue pairs", |_| {}),
    ];
    for (words, misuse) in cases {
        let panic = catch_unwind(|| misuse(&mut Bench::new())).unwrap_err();
        let said = panic.downcast_ref::<String>().map(String::as_str);
        let said = said.or(panic.downcast_ref::<&str>().copied()).unwrap();
        assert!(said.contains(words), "{said:?} is not {words:?}");
    }
}
