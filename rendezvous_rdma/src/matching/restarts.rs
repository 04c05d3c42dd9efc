//! Keeping a rank's old process apart from its replacement.
//!
//! What the old one sent is dropped when it is replaced. What the new one sends is withheld from every
//! receive until the program has accepted it.

use tensorlane_base::{Error, Rank};

use super::receiver::Receiver;

impl Receiver<'_> {
    /// Drops all that `rank` has sent, and fails with `cause` the groups that it was in.
    pub fn forget_rank(&mut self, rank: Rank, cause: &Error) {
        self.queues.withheld.remove(&rank);
        self.forget_items(rank);
        for step in self.queues.steps.groups_with(rank) {
            self.abort_step(step, cause);
        }
    }

    fn forget_items(&mut self, rank: Rank) {
        self.queues.table.remove_items(rank).into_iter().for_each(|id| self.decline_given_back(id));
    }

    /// Lets receives have what the replacement of `rank` has sent so far.
    pub fn release_withheld(&mut self, rank: Rank) {
        // A receive that was given up since may have put back a tensor of the old process's.
        self.forget_items(rank);
        for (key, arrival, item) in self.queues.withheld.remove(&rank).unwrap_or_default() {
            match self.offer_to_receives(key.get(), arrival, item) {
                Ok(()) => self.remove_unexpected(rank),
                Err(item) => self.queues.table.push_item(key.get(), arrival, item),
            }
        }
    }

    /// Declines all that is withheld, since this rank is closing.
    pub(super) fn decline_withheld(&mut self) {
        for (key, _, item) in std::mem::take(&mut self.queues.withheld).into_values().flatten() {
            self.remove_unexpected(key.get().peer);
            self.decline(key.get().peer, item);
        }
    }
}
