//! Flow control. A receiver always drains the wire into its table, so the sender counts what has not
//! left that table, and never sends more than it can hold.

use crate::wire::CONSUMED_BATCH;

#[derive(Default)]
pub struct Credits {
    /// Our items that are not known to have left the peer's table.
    spent: usize,
    /// The peer's items in our tables.
    unexpected: usize,
    /// The peer's items that have left our tables since we last told it.
    consumed: usize,
}

impl Credits {
    #[inline]
    pub fn spent(&self) -> usize {
        self.spent
    }

    #[inline]
    pub fn spend(&mut self) {
        self.spent += 1;
    }

    #[inline]
    pub fn refund(&mut self, count: usize) {
        self.spent = self.spent.saturating_sub(count);
    }

    #[inline]
    pub fn unexpected(&self) -> usize {
        self.unexpected
    }

    #[inline]
    pub fn add_unexpected(&mut self) {
        self.unexpected += 1;
    }

    #[inline]
    pub fn remove_unexpected(&mut self) {
        self.unexpected = self.unexpected.saturating_sub(1);
    }

    /// Counts one of the peer's items as consumed, and says whether a batch is now due to it.
    #[inline(always)]
    pub fn consume(&mut self) -> bool {
        self.consumed = (self.consumed + 1) % CONSUMED_BATCH;
        self.consumed == 0
    }
}
