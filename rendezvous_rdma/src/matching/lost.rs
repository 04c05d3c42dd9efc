//! A tensor that is lost with its sender.
//!
//! A receive that names the sender fails on it. A wildcard receive passes over it, and over all that the sender
//! had sent after it under that name, so that no sender's order has a silent gap.

use tensorlane_base::Rank;

use super::receiver::Receiver;
use crate::key::Key;
use crate::parcel::Item;
use crate::protocol::deliver::is_lost;
use crate::request::{NO_ARRIVAL, Outcome, Owner, RequestId, Stage};
use crate::sources::Sources;

impl Receiver<'_> {
    /// Takes note that a wildcard receive has failed and names `rank`. Says whether that one has gone, and
    /// another receive should take its place.
    #[cold]
    pub fn pass_over(&mut self, sources: Sources<'_>, name: &str, rank: Rank) -> bool {
        if !self.transfers.peers.is_down(rank) {
            return false;
        }
        self.mark_gap(Key::user(rank, name));
        !sources.fails_on_loss && self.check_senders(sources, name).is_ok()
    }

    /// Puts a failure in front of what waits under `key`, in place of the tensor that was lost.
    fn mark_gap(&mut self, key: Key<'_>) {
        if self
            .queues
            .table
            .next_item(key)
            .is_some_and(|it| !is_lost(self.transfers, key.peer, &it.1))
        {
            let failed = Stage::Done(Outcome::Failed(self.transfers.loss(key.peer), None));
            let id = self.transfers.requests.insert(key.peer, Owner::Table, failed);
            let earliest = self.queues.earliest_arrival(key.peer);
            self.transfers.requests[id].arrival = earliest;
            self.queues.table.return_item(key, earliest, Item::GivenBack(id));
        }
    }

    /// Posts the receive `id` again, if it is a started wildcard and `holder` has lost the tensor that it was
    /// waiting for. Says whether it was.
    #[cold]
    pub(super) fn repost_if_lost(&mut self, id: RequestId, holder: RequestId) -> bool {
        let rank = self.transfers.requests[holder].peer;
        let has_failed =
            matches!(self.transfers.requests[holder].stage, Stage::Done(Outcome::Failed(..)));
        let is_lost = has_failed && self.transfers.peers.is_down(rank);
        let request = &mut self.transfers.requests[id];
        let Some(repost) = request.repost.clone().filter(|_| is_lost) else { return false };
        request.peer = Key::ANY_PEER;
        request.arrival = NO_ARRIVAL;
        request.claim = None;
        self.transfers.requests.remove(holder);
        self.mark_gap(Key::user(rank, &repost.name));
        self.enqueue_any(repost.sources.get(), &repost.name, id)
            .unwrap_or_else(|error| self.transfers.fail(id, error));
        true
    }
}
