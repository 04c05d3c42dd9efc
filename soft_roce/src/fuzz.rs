//! The fuzz target for the packet parser, and its seeds.

use std::net::Ipv4Addr;

use crate::icrc::{self, Flow};
use crate::packet::{self, Body, MAX_MTU, PORT, Packet, Part, Psn, RemoteRange, Syndrome};

/// Panics unless `bytes`, taken both as a datagram and as a packet, are refused or read soundly.
pub fn check(bytes: &[u8]) -> bool {
    let end = (Ipv4Addr::LOCALHOST, PORT).into();
    let flow = Flow { from: end, to: end };
    if let Some((packet, identification)) = icrc::verify(flow, bytes) {
        assert!(bytes.ends_with(&icrc::compute(flow, identification, packet).to_le_bytes()));
    }
    packet::check(bytes)
}

/// One of each opcode that we send, and a SEND with its CRC, as it is in a datagram.
pub fn seeds() -> Vec<Vec<u8>> {
    let whole = Part { first: true, last: true };
    let mut bodies = vec![
        Body::Send { part: whole, immediate: Some(0x102), payload: b"an offer." },
        Body::Read(RemoteRange { address: 1 << 40, rkey: 9, len: 1 << 20 }),
    ];
    for (first, last) in [(true, false), (false, false), (false, true), (true, true)] {
        let part = Part { first, last };
        let payload: &[u8] = if last { b"end" } else { &[7; MAX_MTU / 16] };
        bodies.push(Body::Send { part, immediate: None, payload });
        bodies.push(Body::Response { part, msn: 3, payload });
    }
    for syndrome in [Syndrome::Ack, Syndrome::NotReady(4), Syndrome::AccessError] {
        bodies.push(Body::Acknowledge { syndrome, msn: 3 });
    }
    let emit = |body| {
        let mut bytes = Vec::new();
        Packet { dest_qpn: 2, psn: Psn::new(100), body }.emit(&mut bytes);
        bytes
    };
    let mut seeds = Vec::from_iter(bodies.into_iter().map(emit));
    let end = (Ipv4Addr::LOCALHOST, PORT).into();
    let crc = icrc::compute(Flow { from: end, to: end }, 77, &seeds[0]);
    seeds.push([&seeds[0][..], &crc.to_le_bytes()].concat());
    seeds
}
