//! The transport's device, with a bare socket as its peer.
#![allow(unsafe_code)]

use std::net::{Ipv4Addr, UdpSocket};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tensorlane_base::Settings;

use crate::batch::Batch;
use crate::packet::{Atomic, Body, Packet, Part, Psn, RemoteRange};
use crate::{Device, Flow, Outcome, Peer, Polled, gid};

fn open() -> (Device, UdpSocket, Peer) {
    let ip = Ipv4Addr::LOCALHOST.into();
    let device = Device::open(0, ip, 64, &Settings::default()).unwrap();
    let socket = UdpSocket::bind((ip, 0)).unwrap();
    let udp_port = Some(socket.local_addr().unwrap().port());
    (
        device,
        socket,
        Peer { gid: gid(ip), udp_port, dest_qpn: 2, rq_psn: 0, mtu: 256, max_reads: 1 },
    )
}

#[test]
fn a_peer_that_has_the_key_still_cannot_write() {
    for is_atomic in [false, true] {
        let (mut device, socket, peer) = open();
        let word = Arc::new(AtomicU64::new(0));
        let bytes = NonNull::slice_from_raw_parts(NonNull::new(word.as_ptr()).unwrap().cast(), 8);
        // SAFETY: the owner keeps the word, which is only ever used atomically.
        let rkey = unsafe { device.register(bytes, word.clone()) }.unwrap();
        let qpn = device.create_qp(0).unwrap().qpn;
        device.connect_qp(qpn, &peer).unwrap();
        let part = Part { first: true, last: true };
        let range = Some(RemoteRange { address: 0, rkey, len: 8 });
        let body = match is_atomic {
            true => Body::Atomic { address: 0, rkey, operation: Atomic::FetchAdd(1) },
            false => Body::Write { part, range, immediate: None, payload: &[1; 8] },
        };
        let mut batch = Batch::new(1);
        batch.flow = Flow { from: socket.local_addr().unwrap(), to: device.address() };
        batch.push(&Packet::new(qpn, Psn::new(0), body));
        socket.send_to(batch.bytes(), device.address()).unwrap();
        let outcome = loop {
            match device.poll(&mut [0; 64]) {
                Polled::Completion(completion) => break completion.outcome,
                _ => assert_eq!(word.load(Relaxed), 0),
            }
        };
        let Outcome::Failed { error, is_fatal: true } = outcome else { panic!("{outcome:?}") };
        assert!(error.to_string().contains("access_flags"), "{error}");
        assert_eq!(word.load(Relaxed), 0);
    }
}

#[test]
fn invalid_attributes_are_refused() {
    let (mut device, _socket, valid) = open();
    assert!(device.connect_qp(5000, &valid).is_err(), "it has not been created");
    let qpn = device.create_qp(0).unwrap().qpn;
    for invalid in [
        Peer { mtu: 128, ..valid },
        Peer { mtu: 1500, ..valid },
        Peer { dest_qpn: 1 << 24, ..valid },
        Peer { max_reads: 0, ..valid },
    ] {
        assert!(device.connect_qp(qpn, &invalid).is_err(), "{invalid:?}");
    }
    assert_eq!(device.connect_qp(qpn, &valid), Ok(()));
    assert!(device.connect_qp(qpn, &valid).is_err(), "it is connected already");
}
