//! A neighbour whose socket and ring hold anything at all.

use std::sync::atomic::AtomicU64;

use super::ring::{Rings, words};
use super::socket::Note;
use crate::MAX_MESSAGE;

const LINES: usize = 128;

/// Reads `bytes` as a packet and as the memory of a ring. Says whether they held a note or a message.
pub fn check(bytes: &[u8]) -> bool {
    let is_note = (0..3).any(|fds| Note::parse(bytes, 0..fds).is_some());
    let memory = |bytes: &[u8]| {
        let given = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        Vec::from_iter(given.chain(std::iter::repeat(0)).take(words(LINES)).map(AtomicU64::new))
    };
    let mut rings = Rings::<_, LINES>::new(memory(&[]), memory(bytes));
    let (message, mut count) = (&mut [0; MAX_MESSAGE], 0);
    while let Ok(Some((len, _))) = rings.receive(message) {
        count += 1;
        assert!(len <= MAX_MESSAGE && count <= LINES);
        let _ = rings.send(&message[..len]);
    }
    is_note || count > 0
}
