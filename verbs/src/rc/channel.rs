//! The frames between two ends: their numbers, credits and copies.
//!
//! Each end sends over one rail of its choice. If that fails it moves to another, and sends again all
//! that is unacknowledged. An acknowledgement also returns credits, which keep a receive posted for
//! every frame. A frame that only acknowledges costs none, and is sent only when half a window is
//! owed, so at most two can be unread.
//!
//! ```text
//! immediate = kind:2 len:12 moves:6 number:6 received:6
//! ```
//!
//! `len` is the message's, and any bytes after it are its eager payload. The others count modulo 64:
//! how often the sender has moved, its frames before this one, and those that it has received.

use tensorlane_base::{Error, Result, ensure, error};
use tensorlane_transport::{Journal, JournalEntry, MAX_MESSAGE, Read, Remains};

/// Besides its window, a peer's receives hold two acknowledgements and the frame that is being read.
const EXTRA_RECEIVES: usize = 3;
const COUNT_BITS: u32 = 6;
const COUNT_MASK: u32 = (1 << COUNT_BITS) - 1;
const LEN_BITS: u32 = 12;
const _: () = assert!(MAX_MESSAGE < 1 << LEN_BITS);

/// What a frame holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A message of the caller's.
    Message,
    /// A serialised `Control`.
    Control,
    /// Nothing but its immediate data.
    Acknowledgement,
}

/// A frame that has come for the first time, and the length of its message.
pub struct Arrival {
    pub kind: Kind,
    pub len: usize,
}

/// Both directions of one connection. The default allows no frame that costs a credit.
#[derive(Default)]
pub struct Channel {
    /// The frames that the peer has not acknowledged.
    journal: Journal,
    /// The number of the first of them, and how many have been posted to the present rail.
    first: u32,
    posted: usize,
    moves: u32,
    /// The moves since a frame was last seen to arrive.
    unconfirmed_moves: u32,
    send_window: usize,
    /// The number of the peer's next frame, and how many before it we have yet to acknowledge.
    expected: u32,
    owed: usize,
    /// An acknowledgement may have been lost with a rail.
    must_repeat: bool,
    their_moves: u32,
    receive_window: usize,
    messages_sent: u64,
    messages_received: u64,
}

impl Channel {
    /// For ends that keep these many receives posted.
    pub fn new(local_receives: usize, remote_receives: usize) -> Self {
        Self {
            send_window: remote_receives - EXTRA_RECEIVES,
            receive_window: local_receives - EXTRA_RECEIVES,
            ..Self::default()
        }
    }

    /// Whether a new frame may be posted.
    #[inline]
    pub fn has_credit(&self) -> bool {
        self.is_all_posted() && self.journal.len() < self.send_window
    }

    #[inline]
    pub fn is_all_posted(&self) -> bool {
        self.posted == self.journal.len()
    }

    /// Whether the peer has acknowledged every frame.
    pub fn is_settled(&self) -> bool {
        self.journal.is_empty()
    }

    /// The immediate data of the frame that is posted next.
    #[inline]
    pub fn immediate(&self, kind: Kind, len: usize) -> u32 {
        let number = self.first.wrapping_add(self.posted as u32);
        let counts = [self.moves, number, self.expected];
        let head = (kind as u32) << LEN_BITS | len as u32;
        counts.iter().fold(head, |word, count| word << COUNT_BITS | count & COUNT_MASK)
    }

    /// Says that a frame with that immediate data has been posted.
    #[inline]
    pub fn note_posted(&mut self, kind: Kind) {
        self.posted += usize::from(kind != Kind::Acknowledgement);
        self.owed = 0;
        self.must_repeat = false;
    }

    /// Keeps a copy of a new frame.
    #[inline]
    pub fn keep(&mut self, entry: JournalEntry<'_>) {
        self.messages_sent += u64::from(entry.is_message);
        self.journal.push(entry);
    }

    /// The next frame to post again.
    pub fn next_repeat(&self) -> Option<JournalEntry<'_>> {
        self.journal.iter().nth(self.posted)
    }

    /// A frame has reached the peer over the present rail.
    #[inline]
    pub fn confirm_move(&mut self) {
        self.unconfirmed_moves = 0;
    }

    /// Whether the peer could still tell the frames after another move from late ones.
    pub fn can_move(&self) -> bool {
        self.unconfirmed_moves < COUNT_MASK / 4
    }

    /// Our frames go over another rail from now on.
    pub fn handle_move(&mut self) {
        self.unconfirmed_moves += 1;
        self.moves = self.moves.wrapping_add(1);
        self.posted = 0;
        self.must_repeat = self.moves > 1;
    }

    /// Whether an acknowledgement needs a frame of its own.
    #[inline]
    pub fn must_acknowledge(&self) -> bool {
        2 * self.owed >= self.receive_window.max(1) || self.must_repeat
    }

    /// Accounts for a frame of `size` bytes. Gives `None` if it has nothing new.
    #[inline]
    pub fn receive(&mut self, immediate: u32, size: usize) -> Result<Option<Arrival>> {
        let [received, number, moves] = [0, 1, 2].map(|n| immediate >> (n * COUNT_BITS));
        let head = immediate >> (3 * COUNT_BITS);
        let kinds = [Kind::Message, Kind::Control, Kind::Acknowledgement];
        let kind = *kinds.get((head >> LEN_BITS) as usize).ok_or_else(malformed)?;
        let len = head as usize % (1 << LEN_BITS);
        if len > size.min(MAX_MESSAGE) {
            return Err(malformed());
        }
        if distance(self.their_moves, moves) > COUNT_MASK as usize / 2 {
            // It has come late, over a rail that the peer has left.
            return Ok(None);
        }
        self.their_moves = moves;
        let acknowledged = distance(self.first, received);
        let behind = distance(number, self.expected);
        let is_counted = self.journal.acknowledge(acknowledged)
            && (kind == Kind::Acknowledgement || behind <= self.receive_window);
        ensure!(is_counted, Internal, "it has miscounted its frames");
        self.first = self.first.wrapping_add(acknowledged as u32);
        // Frames that had arrived over the last rail need not be posted to this one.
        self.posted = self.posted.saturating_sub(acknowledged);
        if kind == Kind::Acknowledgement || behind > 0 {
            return Ok(None);
        }
        self.expected = self.expected.wrapping_add(1);
        self.owed += 1;
        self.messages_received += u64::from(kind == Kind::Message);
        Ok(Some(Arrival { kind, len }))
    }

    pub fn into_remains(self, reads: Vec<Read>) -> Remains {
        let sent = self.messages_sent;
        Remains { sent, received: self.messages_received, journal: self.journal, reads }
    }
}

/// How far `to` is ahead of `from`, modulo 64.
#[inline]
fn distance(from: u32, to: u32) -> usize {
    (to.wrapping_sub(from) & COUNT_MASK) as usize
}

/// The error for a SEND that cannot be parsed.
pub fn malformed() -> Error {
    error!(Internal, "it sent a malformed frame")
}
