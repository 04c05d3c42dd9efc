//! The two message rings between a pair of processes, and the rule for waking a sleeper.
//!
//! Each side writes only its own memory and reads the other's. A message starts on a cache line
//! whose first word says that it is there, so a small one moves a single line between cores: there
//! is no shared head or tail on that path. The first word of every line is kept for such headers,
//! and a header holds its own position, so neither old payload nor an old header can pass for a new
//! one.
//!
//! The peer's memory is mapped read-only, where only relaxed loads are allowed; hence the memory
//! fences. `tests/loom.rs` compiles this file against loom's atomics.

use std::ops::Deref;

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU64, fence};

const LINE_WORDS: usize = 8;
const LINE_PAYLOAD: usize = (LINE_WORDS - 1) * 8;
const LEN_BITS: u32 = 16;

/// Twice the number of times the owner has armed, plus `WANTS_ROOM`.
const ARMED: usize = 0;
const WANTS_ROOM: u64 = 1;
/// How many of the other side's lines the owner has read. Lines are prefetched in pairs, so this
/// and the ring each start a pair of their own.
const CONSUMED: usize = 2 * LINE_WORDS;
const FIRST_LINE: usize = 4 * LINE_WORDS;

/// The words that each side needs for a ring of `lines`.
pub const fn words(lines: usize) -> usize {
    FIRST_LINE + lines * LINE_WORDS
}

/// Whether the caller must now ring the peer's doorbell.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wake(pub bool);

/// The peer wrote a length that no message can have.
#[derive(Debug)]
pub struct Corrupt;

/// One side's view of both rings.
pub struct Rings<W, const LINES: usize> {
    ours: W,
    theirs: W,
    /// Lines written, and how many of them the peer is known to have read.
    sent: u64,
    freed: u64,
    /// Lines read, and how many of them the peer has been told of.
    received: u64,
    reported: u64,
    /// A send was refused and none has succeeded since.
    full: bool,
    armed: u64,
    /// The peer's `ARMED` word when we last woke it: one wake-up for each time that it arms.
    woken: u64,
}

impl<W: Deref<Target = [AtomicU64]>, const LINES: usize> Rings<W, LINES> {
    /// Both buffers start zeroed and hold `words(LINES)` words. No message may need more than three
    /// quarters of the lines, since room is reported a quarter at a time.
    pub fn new(ours: W, theirs: W) -> Self {
        Self {
            ours,
            theirs,
            sent: 0,
            freed: 0,
            received: 0,
            reported: 0,
            full: false,
            armed: 0,
            woken: 0,
        }
    }

    #[inline]
    fn line(memory: &[AtomicU64], position: u64) -> &[AtomicU64] {
        &memory[FIRST_LINE + position as usize % LINES * LINE_WORDS..][..LINE_WORDS]
    }

    /// Writes a message, or gives `None` if there is no room.
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> Option<Wake> {
        let end = self.sent + lines_for(message.len());
        if !self.has_room_until(end) {
            return None;
        }
        // The first line is written last: the peer spins on it, and its cached copy should be
        // invalidated only once.
        let ours = &*self.ours;
        let (first, rest) = message.split_at(message.len().min(LINE_PAYLOAD));
        for (position, payload) in (self.sent + 1..).zip(rest.chunks(LINE_PAYLOAD)) {
            store(Self::line(ours, position), payload);
        }
        store(Self::line(ours, self.sent), first);
        let header = stamp(self.sent) | message.len() as u64;
        Self::line(ours, self.sent)[0].store(header, Release);
        self.sent = end;
        Some(self.wake_if(0))
    }

    /// As `send`, of the first `len` bytes of one line's payload.
    #[inline(always)]
    pub fn send_line(&mut self, payload: &[[u8; 8]; LINE_WORDS - 1], len: usize) -> Option<Wake> {
        if !self.has_room_until(self.sent + 1) {
            return None;
        }
        let line = Self::line(&self.ours, self.sent);
        for (to, word) in line[1..].iter().zip(payload) {
            to.store(u64::from_le_bytes(*word), Relaxed);
        }
        line[0].store(stamp(self.sent) | len as u64, Release);
        self.sent += 1;
        Some(self.wake_if(0))
    }

    #[inline(always)]
    fn has_room_until(&mut self, end: u64) -> bool {
        if end - self.freed <= LINES as u64 {
            return true;
        }
        self.freed = self.theirs[CONSUMED].load(Relaxed).min(self.sent);
        fence(Acquire);
        self.full = end - self.freed > LINES as u64;
        !self.full
    }

    /// Looks up to `polls` times for the next message. If that is one line, it copies it and gives its length.
    #[inline(always)]
    pub fn peek_line(&self, polls: u32, payload: &mut [[u8; 8]; LINE_WORDS - 1]) -> Option<usize> {
        let line = Self::line(&self.theirs, self.received);
        let stamp = stamp(self.received);
        let mut lengths = (0..polls).map(|_| line[0].load(Relaxed) ^ stamp);
        let len = lengths.find(|len| len >> LEN_BITS == 0)? as usize;
        fence(Acquire);
        for (word, from) in payload.iter_mut().zip(&line[1..]) {
            *word = from.load(Relaxed).to_le_bytes();
        }
        (len <= LINE_PAYLOAD).then_some(len)
    }

    /// Passes the message that `peek_line` has given.
    #[inline(always)]
    pub fn take_line(&mut self) -> Wake {
        self.received += 1;
        self.report()
    }

    /// Tells the peer how much has been read, if that is due.
    #[inline(always)]
    fn report(&mut self) -> Wake {
        if self.received - self.reported < LINES.div_ceil(4) as u64 {
            return Wake(false);
        }
        self.reported = self.received;
        self.ours[CONSUMED].store(self.reported, Release);
        self.wake_if(WANTS_ROOM)
    }

    /// Copies the next message, if there is one, to the start of `into`, and gives its length.
    /// Whole lines are copied, so `into` holds a multiple of `LINE_PAYLOAD`.
    #[inline(always)]
    pub fn receive(&mut self, into: &mut [u8]) -> Result<Option<(usize, Wake)>, Corrupt> {
        let theirs = &*self.theirs;
        let len = Self::line(theirs, self.received)[0].load(Relaxed) ^ stamp(self.received);
        if len >> LEN_BITS != 0 {
            return Ok(None);
        }
        fence(Acquire);
        let len = len as usize;
        let lines = into.as_chunks_mut::<LINE_PAYLOAD>().0.get_mut(..lines_for(len) as usize);
        for payload in lines.ok_or(Corrupt)? {
            let line = Self::line(theirs, self.received);
            for (word, from) in payload.as_chunks_mut().0.iter_mut().zip(&line[1..]) {
                *word = from.load(Relaxed).to_le_bytes();
            }
            self.received += 1;
        }
        Ok(Some((len, self.report())))
    }

    /// Asks to be woken by the next message or, if a send was refused, by room for it. Try both
    /// once more before sleeping.
    pub fn arm(&mut self) {
        self.armed += 2;
        self.ours[ARMED].store(self.armed | u64::from(self.full), Relaxed);
        fence(SeqCst);
    }

    /// This fence and the one in `arm` ensure that either we see the peer's request, or its last
    /// poll before sleeping sees what we have just written.
    #[inline]
    fn wake_if(&mut self, wants: u64) -> Wake {
        fence(SeqCst);
        let armed = self.theirs[ARMED].load(Relaxed);
        let wake = armed != self.woken && armed & wants == wants;
        if wake {
            self.woken = armed;
        }
        Wake(wake)
    }
}

#[inline]
fn lines_for(len: usize) -> u64 {
    if len <= LINE_PAYLOAD { 1 } else { len.div_ceil(LINE_PAYLOAD) as u64 }
}

/// The header of a message at `position`, less its length. Zeroed memory never matches.
#[inline]
fn stamp(position: u64) -> u64 {
    (position + 1) << LEN_BITS
}

#[inline(always)]
fn store(line: &[AtomicU64], payload: &[u8]) {
    let (words, rest) = payload.as_chunks();
    for (to, word) in line[1..].iter().zip(words) {
        to.store(u64::from_le_bytes(*word), Relaxed);
    }
    if !rest.is_empty() {
        let word = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        line[1 + words.len()].store(word, Relaxed);
    }
}
