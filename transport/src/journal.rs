//! What a wire that can break keeps, so that its connection can go on over another.

use std::collections::VecDeque;

/// A journal that has emptied keeps room for this many bytes.
const IDLE_CAPACITY: usize = 512 << 10;

/// Copies of the frames that were sent and are not yet acknowledged, oldest first. The provider
/// bounds it, by refusing to send.
#[derive(Default)]
pub struct Journal {
    /// The entries' bytes, from `start` on.
    bytes: Vec<u8>,
    start: usize,
    entries: VecDeque<Lengths>,
}

#[derive(Clone, Copy)]
struct Lengths {
    is_message: bool,
    body: u32,
    payload: u32,
}

/// One frame of a [`Journal`].
#[derive(Clone, Copy)]
pub struct JournalEntry<'a> {
    /// It is a message of the caller's, and not one of the provider's own frames.
    pub is_message: bool,
    /// The message.
    pub body: &'a [u8],
    /// Its eager payload, if that is needed.
    pub payload: &'a [u8],
}

impl Lengths {
    #[inline]
    fn total(self) -> usize {
        (self.body + self.payload) as usize
    }
}

impl Journal {
    /// The number of entries.
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether everything has been acknowledged.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The bytes of all its entries.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.len() - self.start
    }

    /// Keeps a copy of a frame.
    #[inline]
    pub fn push(&mut self, JournalEntry { is_message, body, payload }: JournalEntry<'_>) {
        self.bytes.extend_from_slice(body);
        if !payload.is_empty() {
            self.bytes.extend_from_slice(payload);
        }
        let body = body.len() as u32;
        self.entries.push_back(Lengths { is_message, body, payload: payload.len() as u32 });
    }

    /// Drops the oldest `count` entries. Says false, having done nothing, if there are fewer.
    #[inline]
    pub fn acknowledge(&mut self, count: usize) -> bool {
        if count > self.entries.len() {
            return false;
        }
        if count == self.entries.len() {
            self.entries.clear();
            self.bytes.clear();
            self.bytes.shrink_to(IDLE_CAPACITY);
            self.start = 0;
        } else if count > 0 {
            self.start += self.entries.drain(..count).map(Lengths::total).sum::<usize>();
            if self.start >= self.bytes() {
                self.bytes.drain(..std::mem::take(&mut self.start));
            }
        }
        true
    }

    /// The entries, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = JournalEntry<'_>> {
        self.entries.iter().scan(&self.bytes[self.start..], |rest, lengths| {
            let whole = rest.split_off(..lengths.total())?;
            let (body, payload) = whole.split_at(lengths.body as usize);
            Some(JournalEntry { is_message: lengths.is_message, body, payload })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_holds_just_what_is_unacknowledged_in_bounded_room() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut journal = Journal::default();
        let mut model = VecDeque::new();
        for number in 0..20_000 {
            let body = vec![number as u8; rng.usize(..100)];
            let payload = vec![!number as u8; rng.usize(..2) * 300];
            journal.push(JournalEntry { is_message: true, body: &body, payload: &payload });
            model.push_back((body, payload));
            if model.len() == 30 || rng.u8(..8) == 0 {
                let count = rng.usize(1..=model.len());
                assert!(!journal.acknowledge(model.len() + 1) && journal.acknowledge(count));
                model.drain(..count);
            }
            let kept = journal.iter().map(|it| (it.body, it.payload));
            assert!(kept.eq(model.iter().map(|it| (&it.0[..], &it.1[..]))));
            assert!(journal.bytes.len() <= 2 * 30 * 400);
        }
    }
}
