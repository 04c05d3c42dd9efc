//! What waits from processes that have gone, and from their replacements.
//!
//! What a rank's old process sent is dropped when it is replaced. What the new one sends is withheld from every
//! receive until the program has accepted it.

use std::collections::{BTreeMap, BTreeSet};

use tensorlane_base::{Error, Rank};

use super::receiver::Receiver;

/// The most tensors that are kept from attached processes that have gone. None has over 1 KiB here.
const MAX_LEFT_BEHIND: usize = 1 << 15;

impl Receiver<'_> {
    /// Drops all that `rank` has sent, and fails with `cause` the groups that it was in.
    pub fn forget_rank(&mut self, rank: Rank, cause: &Error) {
        self.queues.withheld.remove(&rank);
        let now = self.queues.tick();
        self.queues.replaced.insert(rank, now);
        self.forget_items(|from| from == rank);
        for step in self.queues.steps.groups_with(rank) {
            self.abort_step(step, cause);
        }
    }

    fn forget_items(&mut self, is_from: impl Fn(Rank) -> bool) {
        let given_back = self.queues.table.remove_items(is_from);
        given_back.into_iter().for_each(|id| self.decline_given_back(id));
    }

    /// Notes that an attached process has gone, with `count` tensors that no receive has taken. They can still be
    /// received. But there is no end to such processes, so past a limit those of the earliest are dropped.
    pub fn note_left_behind(&mut self, count: usize) {
        self.queues.left_behind += count;
        if self.queues.left_behind <= MAX_LEFT_BEHIND {
            return;
        }
        let mut counts = BTreeMap::<Rank, usize>::new();
        let senders = self.queues.table.items().map(|(key, _)| key.peer);
        for rank in senders.filter(|&rank| self.transfers.peers.has_departed(rank)) {
            *counts.entry(rank).or_default() += 1;
        }
        let mut kept: usize = counts.values().sum();
        let mut dropped = BTreeSet::new();
        // Going well below the limit makes this rare.
        let goal = if kept > MAX_LEFT_BEHIND { MAX_LEFT_BEHIND / 2 } else { kept };
        while kept > goal
            && counts.len() > 1
            && let Some((rank, count)) = counts.pop_first()
        {
            kept -= count;
            dropped.insert(rank);
            let what = format!(
                "it has gone, and {count} of its tensors were never received; they are dropped, since \
                 over {MAX_LEFT_BEHIND} of such processes' were waiting"
            );
            self.transfers.context.announce(rank, &what);
        }
        self.queues.left_behind = kept;
        self.forget_items(|from| dropped.contains(&from));
    }

    /// Lets receives have what the replacement of `rank` has sent so far.
    pub fn release_withheld(&mut self, rank: Rank) {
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
