//! Numbering a connection's messages across its wires, so that each arrives once and in order.
//!
//! The providers count, and keep what is unacknowledged, so this costs nothing until a wire ends.
//! The first message on a wire that can break says how many of the peer's have arrived before. It
//! has no number itself, and nothing follows it until the peer's has come.

use std::collections::VecDeque;

use tensorlane_base::{Result, bail, ensure};
use tensorlane_transport::{JournalEntry, Remains};

/// A message to send again, with the eager payload that it needs.
pub struct Repeat {
    pub message: Box<[u8]>,
    pub payload: Box<[u8]>,
}

#[derive(Default)]
pub struct Sequence {
    /// How many of the peer's messages the wires that have ended delivered.
    received: u64,
    /// The last of ours that were sent over those wires, which the peer may lack.
    unconfirmed: VecDeque<Repeat>,
    /// The number of the first of those, or else of the first message on the present wire.
    first: u64,
    /// The provider whose wire has carried numbered messages, until that has ended.
    carrier: Option<usize>,
    /// What the peer's first message on a provider's wire has said.
    their_count: Option<(usize, u64)>,
}

impl Sequence {
    pub fn received(&self) -> u64 {
        self.received
    }

    /// The number of the first message on the present wire.
    pub fn first(&self) -> u64 {
        self.first
    }

    /// The peer has said, over the wire of `provider`, that `count` of our messages have arrived.
    pub fn handle_count(&mut self, provider: usize, count: u64) -> Result<()> {
        ensure!(self.carrier != Some(provider), Internal, "it resumed a wire twice");
        self.their_count = Some((provider, count));
        Ok(())
    }

    pub fn has_count(&self, provider: usize) -> bool {
        self.their_count.is_some_and(|it| it.0 == provider)
    }

    /// Moves to the wire whose count has come, and gives what must be sent first.
    pub fn resume(&mut self) -> Result<VecDeque<Repeat>> {
        let Some((provider, count)) = self.their_count else { return Ok(VecDeque::new()) };
        let arrived =
            count.checked_sub(self.first).filter(|&it| it <= self.unconfirmed.len() as u64);
        let Some(arrived) = arrived else {
            bail!(Internal, "it has miscounted the messages that it received")
        };
        self.unconfirmed.drain(..arrived as usize);
        self.first = count;
        self.carrier = Some(provider);
        Ok(std::mem::take(&mut self.unconfirmed))
    }

    /// Takes over from a wire that has ended.
    pub fn handle_remains(&mut self, provider: usize, remains: &Remains) {
        self.received += remains.received.saturating_sub(1);
        self.their_count.take_if(|it| it.0 == provider);
        if self.carrier.take_if(|it| *it == provider).is_none() {
            return;
        }
        let kept = remains.journal.iter().filter(|entry| entry.is_message);
        let repeat =
            |it: JournalEntry<'_>| Repeat { message: it.body.into(), payload: it.payload.into() };
        self.unconfirmed = kept.map(repeat).collect();
        let numbered = remains.sent.saturating_sub(1);
        if self.unconfirmed.len() as u64 > numbered {
            self.unconfirmed.pop_front();
        }
        self.first += numbered - self.unconfirmed.len() as u64;
    }
}
