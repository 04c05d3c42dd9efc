//! What the two ends remember of one direction of a connection, so that a message need not repeat it.

use std::hash::{BuildHasher, Hasher};

use compact_str::CompactString;
use tensorlane_tensor::Fields;

const NAME_SLOTS: usize = 256;

/// Each end keeps a copy.
#[derive(Default)]
pub struct Names {
    /// The names recently used. A name's hash picks the slot that it takes over, so a program may use each
    /// name once.
    slots: Vec<CompactString>,
    /// Those of the tensors of records that follow.
    pub fields: Option<Fields>,
    /// As much of the next fields as has arrived.
    arriving: Vec<u8>,
}

impl Names {
    #[inline(always)]
    pub(super) fn index_of(name: &str) -> usize {
        let mut hasher = foldhash::fast::FixedState::default().build_hasher();
        hasher.write(name.as_bytes());
        hasher.finish() as usize % NAME_SLOTS
    }

    /// The slot of a name, if it has one.
    #[inline(always)]
    pub(super) fn find(&self, name: &str) -> Option<usize> {
        let index = Self::index_of(name);
        let known = self.slots.get(index)?.as_bytes();
        // A name is short, and a call of `memcmp` would take longer than this.
        let is_same =
            known.len() == name.len() && known.iter().zip(name.bytes()).all(|(a, b)| *a == b);
        is_same.then_some(index)
    }

    /// The name in a slot, and the present fields.
    #[inline(always)]
    pub(super) fn slot(&mut self, index: usize) -> Option<(&mut CompactString, &Option<Fields>)> {
        if self.slots.is_empty() {
            self.make_slots();
        }
        Some((self.slots.get_mut(index)?, &self.fields))
    }

    #[cold]
    fn make_slots(&mut self) {
        self.slots.resize(NAME_SLOTS, CompactString::default());
    }

    /// Takes in the bytes from `start` of a description of `total`. Doing that twice in a row is harmless.
    #[cold]
    pub(super) fn learn_fields(&mut self, start: usize, total: usize, part: &[u8]) -> Option<()> {
        if start > self.arriving.len() || start + part.len() > total.min(Fields::MAX_LEN) {
            return None;
        }
        self.arriving.truncate(start);
        self.arriving.extend(part);
        if self.arriving.len() == total {
            self.fields = Fields::new(str::from_utf8(&self.arriving).ok()?).ok()?;
        }
        Some(())
    }
}
