//! Counting and keeping messages until they are acknowledged, in case their wire breaks.

use tensorlane_base::{Result, ensure};

use crate::{Journal, JournalEntry, Payload, Read, Remains};

/// No message is sent while the journal holds this much. It covers 100 Gb/s for 300 µs.
const MAX_KEPT: usize = 4 << 20;
/// An acknowledgement rides on the next message, or goes alone once this much is owed.
const ACKNOWLEDGE_FROM: usize = 128 << 10;
/// What each message counts for besides its bytes, in both of those.
const OVERHEAD: usize = 32;

#[derive(Default)]
pub struct Messages {
    journal: Journal,
    sent: u64,
    received: u64,
    /// The messages that we have yet to acknowledge, and at least what the peer keeps for them.
    owed: u32,
    owed_bytes: usize,
}

impl Messages {
    #[inline]
    pub fn has_room(&self) -> bool {
        self.journal.bytes() + OVERHEAD * self.journal.len() < MAX_KEPT
    }

    #[inline]
    pub fn note_sent(&mut self, body: &[u8], payload: Payload<'_>) {
        self.sent += 1;
        self.journal.push(JournalEntry { is_message: true, body, payload: payload.kept() });
    }

    /// `len` includes the eager payload.
    #[inline]
    pub fn note_received(&mut self, len: usize) {
        self.received += 1;
        self.owed += 1;
        self.owed_bytes += len + OVERHEAD;
    }

    #[inline]
    pub fn owed(&self) -> u32 {
        self.owed
    }

    #[inline]
    pub fn must_acknowledge(&self) -> bool {
        self.owed_bytes >= ACKNOWLEDGE_FROM
    }

    #[inline]
    pub fn note_acknowledged(&mut self) {
        self.owed = 0;
        self.owed_bytes = 0;
    }

    #[inline]
    pub fn handle_acknowledgement(&mut self, count: u32) -> Result<()> {
        let is_known = self.journal.acknowledge(count as usize);
        ensure!(is_known, Internal, "it acknowledged messages that were never sent");
        Ok(())
    }

    pub fn into_remains(self, reads: Vec<Read>) -> Remains {
        Remains { sent: self.sent, received: self.received, journal: self.journal, reads }
    }
}
