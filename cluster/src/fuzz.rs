//! A rank that hears arbitrary bytes on its links.

use std::net::SocketAddr;

use tensorlane_base::{Settings, error};

use crate::frame::{Lodging, Member};
use crate::handshake::Handshake;
use crate::meeting::invitation::Invitation;
use crate::meeting::pmi::field_of;
use crate::membership::{Membership, Output};

const SIZE: usize = 3;

/// Reads `bytes` as a launcher's answer with an invitation, as a step of a handshake, and as a series of
/// frames, each after a byte that says where it arrives and what happens next. Says whether they held a frame.
pub fn check_link(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let _ = Invitation::parse(field_of(&text, "value").unwrap_or(&text));
    if let Ok(step) = postcard::from_bytes(bytes) {
        let mut listener = Handshake::Listening { ours: [0; 16] };
        assert!(listener.advance(&"a secret".into(), step, drop).is_err());
    }
    (0..2).filter(|&rank| hear(rank, bytes)).count() > 0
}

fn hear(rank: usize, mut bytes: &[u8]) -> bool {
    let address = SocketAddr::from(([127, 0, 0, 1], 1));
    let me = (Member { address, incarnation: 1 }, Lodging::default());
    let (mut it, len) =
        (Membership::new(rank, SIZE, me, address, &Settings::default()), bytes.len());
    if it.seeks_root() {
        it.handle_root_found();
    }
    while let Ok(((what, frame), rest)) = postcard::take_from_bytes::<(u8, _)>(bytes) {
        let link = usize::from(what & 7);
        it.handle_frame(link, frame);
        match what >> 3 {
            1 => it.handle_tick(),
            2 => it.handle_closed(link, error!(Unavailable, "its connection closed")),
            3 => it.watch(SIZE - 1),
            _ => {}
        }
        while let Some(output) = it.poll_output() {
            if let Output::Joined(Ok(roster)) = output {
                let neighbours = Vec::from_iter(roster.neighbours.values().flatten().copied());
                assert!(neighbours.contains(&rank) && neighbours.iter().all(|&it| it < SIZE));
                assert_eq!(roster.members.len(), SIZE);
            }
        }
        bytes = rest;
    }
    bytes.len() < len
}
