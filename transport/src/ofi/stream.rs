//! Makes frames arrive once each and in order, over endpoints that promise no order and that are
//! replaced with frames in flight. It has no endpoint and no clock.

use foldhash::HashMap;
use tensorlane_base::{Result, ensure};

use super::frame::{Frame, Kind, WireId};
use crate::{Journal, JournalEntry, Remains};

/// The most frames that may be unacknowledged. It bounds the journal, and what the receiver holds
/// out of order.
pub const WINDOW: usize = 64;

/// Both directions of one wire.
#[derive(Default)]
pub struct Stream {
    journal: Journal,
    /// The number of the journal's oldest frame.
    oldest: u32,
    /// How many of the journal's frames have been posted between the present two endpoints.
    posted: usize,
    /// The number of the next frame to deliver, and what the peer was last told of that.
    expected: u32,
    reported: u32,
    is_ack_wanted: bool,
    /// Frames that have overtaken an earlier one, by number.
    early: HashMap<u32, Vec<u8>>,
    /// Of the caller's messages.
    sent: u64,
    received: u64,
}

/// What a frame has brought.
pub struct Arrival {
    /// It is the next in order, and now counts as delivered.
    pub is_next: bool,
    /// It has acknowledged frames of ours.
    pub has_made_room: bool,
}

impl Stream {
    /// Whether the peer has delivered all that it was sent.
    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.journal.is_empty()
    }

    /// Whether a new frame may be posted now.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.posted == self.journal.len() && self.posted < WINDOW
    }

    /// The frame that would carry a new `body`.
    #[inline]
    pub fn next_frame<'a>(&self, to: WireId, kind: Kind, body: &'a [u8]) -> Frame<'a> {
        let number = self.oldest.wrapping_add(self.posted as u32);
        Frame { to, number, ack: self.expected, kind, wants_ack: false, body, payload: &[] }
    }

    /// Records that a new frame has been posted, of whose payload `kept` is needed.
    #[inline]
    pub fn push(&mut self, kind: Kind, body: &[u8], kept: &[u8]) {
        let is_message = kind == Kind::Message;
        self.journal.push(JournalEntry { is_message, body, payload: kept });
        self.sent += u64::from(is_message);
        self.note_posted(kind);
    }

    /// The oldest frame that has to be posted again.
    #[inline]
    pub fn frame_to_repeat(&self, to: WireId) -> Option<Frame<'_>> {
        if self.posted == self.journal.len() {
            return None;
        }
        let JournalEntry { is_message, body, payload } = self.journal.iter().nth(self.posted)?;
        let kind = if is_message { Kind::Message } else { Kind::Control };
        Some(Frame { payload, ..self.next_frame(to, kind, body) })
    }

    /// Records that a repeated frame or an acknowledgement has been posted.
    #[inline]
    pub fn note_posted(&mut self, kind: Kind) {
        self.posted += usize::from(kind != Kind::Ack);
        self.reported = self.expected;
        self.is_ack_wanted = false;
    }

    /// Counts all that was in flight as lost, acknowledgements too.
    pub fn rewind(&mut self) {
        self.posted = 0;
        self.is_ack_wanted = true;
    }

    /// Whether an acknowledgement cannot wait for a frame to ride on.
    #[inline]
    pub fn is_ack_due(&self) -> bool {
        self.is_ack_wanted || self.expected.wrapping_sub(self.reported) as usize >= WINDOW / 2
    }

    pub fn owes_ack(&self) -> bool {
        self.expected != self.reported
    }

    /// Takes a frame that was parsed from `bytes`.
    #[inline]
    pub fn receive(&mut self, frame: &Frame<'_>, bytes: &[u8]) -> Result<Arrival> {
        // A number that is behind belongs to a frame that was repeated or overtaken.
        let count = (frame.ack.wrapping_sub(self.oldest) as i32).max(0) as usize;
        ensure!(self.journal.acknowledge(count), Internal, "it acknowledged what was never sent");
        self.oldest = self.oldest.wrapping_add(count as u32);
        self.posted = self.posted.saturating_sub(count);
        self.is_ack_wanted |= frame.wants_ack;
        let ahead = frame.number.wrapping_sub(self.expected) as i32;
        let is_next = frame.kind != Kind::Ack && ahead == 0;
        if is_next {
            if !self.early.is_empty() {
                self.early.remove(&frame.number);
            }
            self.expected = self.expected.wrapping_add(1);
            self.received += u64::from(frame.kind == Kind::Message);
        } else if frame.kind != Kind::Ack && ahead > 0 {
            ensure!((ahead as usize) < WINDOW, Internal, "it has miscounted its credits");
            self.early.entry(frame.number).or_insert_with(|| bytes.to_vec());
        }
        Ok(Arrival { is_next, has_made_room: count > 0 })
    }

    /// A frame that came early and whose turn it now is. It must be received again.
    #[inline]
    pub fn take_early(&mut self) -> Option<Vec<u8>> {
        if self.early.is_empty() { None } else { self.early.remove(&self.expected) }
    }

    /// Ends it. The result has no reads.
    pub fn take_remains(&mut self) -> Remains {
        let Self { journal, sent, received, .. } = std::mem::take(self);
        Remains { sent, received, journal, reads: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TO: WireId = WireId { nonce: 1, index: 2 };

    fn emitted(frame: Frame<'_>) -> Vec<u8> {
        let mut bytes = vec![0; frame.len()];
        frame.emit(&mut bytes);
        bytes
    }

    #[test]
    fn frames_arrive_once_and_in_order_through_loss_and_reordering_as_numbers_wrap() {
        let mut rng = fastrand::Rng::with_seed(1);
        let start = u32::MAX - 500;
        let new =
            || Stream { oldest: start, expected: start, reported: start, ..Stream::default() };
        let mut sender = new();
        let mut receiver = new();
        let mut frames = Vec::new();
        let mut acks = Vec::new();
        let mut delivered = 0u64;
        while delivered < 5000 {
            match rng.u8(..) {
                0 => {
                    frames.retain(|_| rng.bool());
                    acks.clear();
                    sender.rewind();
                    receiver.rewind();
                }
                1..120 if sender.has_room() => {
                    let body = sender.sent.to_le_bytes();
                    frames.push(emitted(sender.next_frame(TO, Kind::Message, &body)));
                    sender.push(Kind::Message, &body, &[]);
                }
                1..120 => {
                    if let Some(bytes) = sender.frame_to_repeat(TO).map(emitted) {
                        frames.push(bytes);
                        sender.note_posted(Kind::Message);
                    }
                }
                120..230 if !frames.is_empty() => {
                    let mut next = Some(frames.swap_remove(rng.usize(..frames.len())));
                    while let Some(bytes) = next {
                        let frame = Frame::parse(&bytes).unwrap();
                        if receiver.receive(&frame, &bytes).unwrap().is_next {
                            assert_eq!(frame.body, delivered.to_le_bytes());
                            delivered += 1;
                        }
                        next = receiver.take_early();
                    }
                }
                _ if receiver.is_ack_due() => {
                    acks.push(emitted(receiver.next_frame(TO, Kind::Ack, &[])));
                    receiver.note_posted(Kind::Ack);
                }
                _ if !acks.is_empty() => {
                    let bytes = acks.swap_remove(rng.usize(..acks.len()));
                    sender.receive(&Frame::parse(&bytes).unwrap(), &bytes).unwrap();
                }
                _ => {}
            }
            assert!(sender.journal.len() <= WINDOW && receiver.early.len() < WINDOW);
        }
    }
}
