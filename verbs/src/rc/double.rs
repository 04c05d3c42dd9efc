//! A device that moves no bytes, for tests and the fuzzer.
#![allow(unsafe_code)]

use std::net::Ipv6Addr;

use super::address::{Fabric, Path};
use super::device::{Completion, Limits, Numbers, Piece, Port, Terms, Ticket};
use super::*;

/// Completes its first READ and no other, and if it `is_stuck` cannot stop a queue pair.
struct Double {
    port: Port,
    is_stuck: bool,
    completions: VecDeque<Completion>,
}

impl Device for Double {
    fn port(&self) -> &Port {
        &self.port
    }
    fn register(&mut self, _: &Arc<Region>) -> Result<RemoteKey> {
        Ok(RemoteKey::default())
    }
    fn deregister(&mut self, _: u64) {}
    fn create(&mut self, _: Rank) -> Result<Numbers> {
        Ok(Numbers { queue: 2, first_psn: 0 })
    }
    fn connect(&mut self, _: Rank, _: &Terms) -> Result<()> {
        Ok(())
    }
    fn carry_messages(&mut self, _: Rank) -> Result<()> {
        Ok(())
    }
    fn send(&mut self, _: Rank, _: Ticket, _: u32, _: &[u8]) -> Result<()> {
        Ok(())
    }
    unsafe fn read(&mut self, _: Rank, chain: &[Piece]) -> Result<()> {
        self.completions.extend((chain[0].ticket.id == 0).then_some(Completion::Done(0)));
        Ok(())
    }
    fn destroy(&mut self, _: Rank) -> Result<()> {
        self.completions.push_back(Completion::Destroyed);
        if self.is_stuck { Err(error!(Unavailable, "the firmware is stuck")) } else { Ok(()) }
    }
    fn poll(&mut self, _: &mut MessageBuffer) -> Option<(Rank, Completion)> {
        self.completions.pop_front().map(|completion| (1, completion))
    }
    fn arm(&mut self) {}
    fn wake_fds(&self) -> Vec<RawFd> {
        Vec::new()
    }
}

pub struct Destination(pub Arc<Region>);

// SAFETY: no other buffer is made from the region.
unsafe impl tensorlane_tensor::Memory for Destination {
    fn bytes(&self) -> std::ptr::NonNull<[u8]> {
        self.0.bytes()
    }
    fn is_writable(&self) -> bool {
        true
    }
    fn place(&self) -> Option<tensorlane_tensor::Place> {
        Some(tensorlane_tensor::Place { region: self.0.id(), offset: 0 })
    }
}

/// A provider on that device, connected to rank 1.
pub fn connected(is_stuck: bool) -> Reliable {
    let open = move || {
        let path = Path { fabric: Fabric::RoceV2, gid: Ipv6Addr::LOCALHOST };
        let limits = Limits { mtu: 1024, max_message: 1 << 20, reads: 16, receives: 32 };
        let port = Port { name: "double".into(), path, limits, inline: 0 };
        Ok((
            vec![Box::new(Double { port, is_stuck, completions: VecDeque::new() }) as _],
            Vec::new(),
        ))
    };
    let mut provider = Reliable::new(Transport::Verbs, 0, 1 << 20, open).unwrap();
    let address = provider.open(1, Proofs { ours: [0; 32], theirs: [0; 32] }).unwrap();
    provider.connect(1, &address).unwrap();
    provider.greet(1);
    let message = &mut [0; MAX_MESSAGE];
    assert!(matches!(provider.poll(message), Some(Event::Connected { peer: 1 })));
    provider
}
