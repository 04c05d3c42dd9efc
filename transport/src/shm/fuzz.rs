//! The fuzz target for a peer's socket and ring, and its seeds.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use super::ring::{Rings, words};
use super::socket::{Packet, Socket};
use crate::MAX_MESSAGE;

const LINES: usize = 128;

fn memory(bytes: &[u8]) -> Vec<AtomicU64> {
    let given = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    given.chain(std::iter::repeat(0)).take(words(LINES)).map(AtomicU64::new).collect()
}

/// Reads `bytes` as a packet and as the memory of a ring. Says whether they held a valid packet or
/// a message.
pub fn check(bytes: &[u8]) -> bool {
    let is_packet = (0..3).any(|fds| Packet::parse(bytes, 0..fds).is_some());
    let mut rings = Rings::<_, LINES>::new(memory(&[]), memory(bytes));
    let message = &mut [0; MAX_MESSAGE];
    let mut count = 0;
    while let Ok(Some((len, _))) = rings.receive(message) {
        count += 1;
        assert!(len <= MAX_MESSAGE && count <= LINES);
        let _ = rings.send(&message[..len]);
    }
    is_packet || count > 0
}

/// Each kind of packet, as it comes out of a socket.
fn packets() -> [Vec<u8>; 3] {
    let listener = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    let name = format!("tensorlane-fuzz-{}-{}", std::process::id(), listener.as_raw_fd());
    net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()).unwrap();
    net::listen(&listener, 1).unwrap();
    let sender = Socket::connect(name.as_bytes()).unwrap();
    let mut receiver = File::from(net::accept(&listener).unwrap());
    let fd = listener.as_fd();
    let packets = [
        Packet::Hello { proof: [3; 32], ring: fd, bell: fd },
        Packet::Expose { region: 4, memory: fd },
        Packet::Retire { region: 4 },
    ];
    packets.map(|packet| {
        assert!(sender.send(packet).unwrap());
        let mut bytes = [0; 64];
        let len = receiver.read(&mut bytes).unwrap();
        bytes[..len].into()
    })
}

/// Each kind of packet, and rings in which messages of a few lengths have been sent.
pub fn seeds() -> Vec<Vec<u8>> {
    let ring = |lengths: &[usize]| {
        let ours = memory(&[]);
        let theirs = memory(&[]);
        let mut rings = Rings::<_, LINES>::new(&ours[..], &theirs[..]);
        assert!(lengths.iter().all(|&len| rings.send(&vec![0x5a; len]).is_some()));
        let used = ours.iter().rposition(|word| word.load(Relaxed) != 0).map_or(0, |at| at + 1);
        ours[..used].iter().flat_map(|word| word.load(Relaxed).to_le_bytes()).collect()
    };
    let rings = [&[8][..], &[0, 56, 57], &[MAX_MESSAGE]].map(ring);
    packets().into_iter().chain(rings).collect()
}
