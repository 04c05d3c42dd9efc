//! Numbers the payloads between two ranks, and keeps ours until they are acknowledged.

use std::collections::VecDeque;

use super::loss::{Loss, MAX_UNACKNOWLEDGED};
use crate::frame::{Frame, Payload};

/// What a payload counts for, besides the bytes of a message. A roster is shared among its
/// receivers.
const OVERHEAD: usize = size_of::<Payload>();
/// Receiving this much is acknowledged without waiting for the next heartbeat.
const ACKNOWLEDGE_AFTER: usize = 256 << 10;

#[derive(Default)]
pub struct Journal {
    unacknowledged: VecDeque<Payload>,
    /// The cost of `unacknowledged`.
    kept: usize,
    /// The number of the first in `unacknowledged`.
    acknowledged: u64,
    received: u64,
    /// The cost of what has been received since our last acknowledgement.
    owed: usize,
}

fn cost(payload: &Payload) -> usize {
    OVERHEAD + if let Payload::Message(bytes) = payload { bytes.len() } else { 0 }
}

impl Journal {
    /// Keeps `payload`, and returns the frame that carries it.
    pub fn push(&mut self, payload: Payload) -> Result<Frame, Loss> {
        if self.kept + cost(&payload) > MAX_UNACKNOWLEDGED {
            return Err(Loss::Overflow);
        }
        self.kept += cost(&payload);
        let number = self.acknowledged + self.unacknowledged.len() as u64;
        self.unacknowledged.push_back(payload.clone());
        Ok(Frame::Data { number, received: self.acknowledgement(), payload })
    }

    /// The frames with which a new link starts.
    pub fn replay(&self) -> impl Iterator<Item = Frame> {
        let received = self.received;
        let numbered = (self.acknowledged..).zip(self.unacknowledged.iter().cloned());
        numbered.map(move |(number, payload)| Frame::Data { number, received, payload })
    }

    /// Takes the peer's count of what it has received.
    pub fn handle_acknowledgement(&mut self, received: u64) -> Result<(), Loss> {
        while self.acknowledged < received {
            self.kept -= cost(&self.unacknowledged.pop_front().ok_or(Loss::Protocol)?);
            self.acknowledged += 1;
        }
        if self.unacknowledged.is_empty() {
            self.unacknowledged.shrink_to(4);
        }
        Ok(())
    }

    /// Returns `payload`, unless it came before on an earlier link.
    pub fn receive(&mut self, number: u64, payload: Payload) -> Result<Option<Payload>, Loss> {
        if number > self.received {
            return Err(Loss::Protocol);
        }
        self.owed += cost(&payload);
        let is_new = number == self.received;
        self.received += u64::from(is_new);
        Ok(is_new.then_some(payload))
    }

    pub fn is_acknowledgement_due(&self) -> bool {
        self.owed >= ACKNOWLEDGE_AFTER
    }

    /// The `received` of a frame that is about to be sent.
    pub fn acknowledgement(&mut self) -> u64 {
        self.owed = 0;
        self.received
    }
}
