//! Who is in the job now, as rank 0 last told this rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use tensorlane_base::Rank;

use crate::frame::{Listing, Member};
use crate::keyring::TicketId;

#[derive(Default)]
pub struct Directory {
    /// The job's own ranks. Empty until the job has formed.
    pub members: Arc<[Member]>,
    pub attached: BTreeMap<Rank, Listing>,
}

impl Directory {
    pub fn has_formed(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn get(&self, rank: Rank) -> Option<Member> {
        self.members.get(rank).copied().or_else(|| Some(self.attached.get(&rank)?.member))
    }

    pub fn ticket_of(&self, rank: Rank) -> Option<TicketId> {
        self.attached.get(&rank)?.ticket
    }

    /// Adds a process that has attached, or puts a replacement in its rank's place.
    pub fn list(&mut self, listing: Listing) {
        match listing.rank < self.members.len() {
            true => Arc::make_mut(&mut self.members)[listing.rank] = listing.member,
            false => drop(self.attached.insert(listing.rank, listing)),
        }
    }
}
