//! A device that moves no bytes, for tests and the fuzzer.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::os::fd::RawFd;
use std::sync::Arc;

use tensorlane_base::{Rank, Result, Transport, error};
use tensorlane_transport::{
    Capabilities, Event, MAX_MESSAGE, MessageBuffer, Proofs, Provider, Region,
};

use super::device::{
    Completion, Device, Limits, Port, QpAttributes, QpInfo, ReadRequest, RemoteKey, WrId,
};
use super::path::{Fabric, Path};
use super::{Opened, Profile, Reliable};

/// Completes its first READ and no other. If it `is_stuck`, destroying a queue pair fails.
struct Mock {
    port: Port,
    is_stuck: bool,
    completions: VecDeque<Completion>,
}

impl Device for Mock {
    fn port(&self) -> &Port {
        &self.port
    }
    fn register(&mut self, _: &Arc<Region>) -> Result<RemoteKey> {
        Ok(RemoteKey::default())
    }
    fn deregister(&mut self, _: u64) {}
    fn create(&mut self, _: Rank) -> Result<QpInfo> {
        Ok(QpInfo { qpn: 2, psn: 0 })
    }
    fn connect(&mut self, _: Rank, _: &QpAttributes) -> Result<()> {
        Ok(())
    }
    fn enable_messages(&mut self, _: Rank) -> Result<()> {
        Ok(())
    }
    fn send(&mut self, _: Rank, _: WrId, _: u32, _: &[u8]) -> Result<()> {
        Ok(())
    }
    unsafe fn read(&mut self, _: Rank, chain: &[ReadRequest]) -> Result<()> {
        self.completions.extend((chain[0].wr_id.id == 0).then_some(Completion::Done(0)));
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
        let port = Port { name: "mock".into(), path, limits, inline: 0 };
        let device = Mock { port, is_stuck, completions: VecDeque::new() };
        Ok(Opened { devices: vec![Box::new(device)], ..Opened::default() })
    };
    let profile = Profile {
        transport: Transport::Verbs,
        capabilities: Capabilities::NIC,
        is_hardware: false,
    };
    let mut provider = Reliable::new(profile, 0, 1 << 20, open).unwrap();
    let address = provider.open(1, Proofs { ours: [0; 32], theirs: [0; 32] }).unwrap();
    provider.connect(1, &address).unwrap();
    provider.greet(1);
    let message = &mut [0; MAX_MESSAGE];
    assert!(matches!(provider.poll(message), Some(Event::Connected { peer: 1 })));
    provider
}
