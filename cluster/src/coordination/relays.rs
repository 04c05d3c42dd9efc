//! Which readers offer to pass on what they read, so that the next can read from them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use tensorlane_base::Rank;

/// Stands for all that a reader reads in one call.
pub type ReadDigest = [u8; 16];

/// One reader's offer. A reader that comes again has another id, and so another place in the order. Were it
/// known by its rank alone, two readers could come to follow each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayOffer {
    /// Who reads.
    pub rank: Rank,
    /// A random number.
    pub id: u64,
}

/// Past so many offers, further readers are not listed.
const MAX_RELAYS: usize = 1 << 16;
/// How many readers a newcomer is told of, in case the last ones go.
const CANDIDATES: usize = 8;

#[derive(Default)]
pub struct Relays {
    /// In the order in which they came.
    readers: HashMap<ReadDigest, Vec<RelayOffer>>,
    count: usize,
}

impl Relays {
    /// Lists an offer in place of any other of its rank's, and gives the last few that came before it.
    pub fn enlist(&mut self, digest: ReadDigest, offer: RelayOffer) -> Vec<RelayOffer> {
        self.remove(digest, |it| it.rank == offer.rank);
        let earlier = self.readers.get(&digest).map_or(&[][..], Vec::as_slice);
        let earlier = earlier[earlier.len().saturating_sub(CANDIDATES)..].to_vec();
        if self.count < MAX_RELAYS {
            self.count += 1;
            self.readers.entry(digest).or_default().push(offer);
        }
        earlier
    }

    pub fn unlist(&mut self, digest: ReadDigest, offer: RelayOffer) {
        self.remove(digest, |it| *it == offer);
    }

    fn remove(&mut self, digest: ReadDigest, is_gone: impl Fn(&RelayOffer) -> bool) {
        let Some(readers) = self.readers.get_mut(&digest) else { return };
        self.count -= readers.extract_if(.., |it| is_gone(it)).count();
        if readers.is_empty() {
            self.readers.remove(&digest);
        }
    }

    pub fn handle_down(&mut self, rank: Rank) {
        self.readers.retain(|_, readers| {
            self.count -= readers.extract_if(.., |it| it.rank == rank).count();
            !readers.is_empty()
        });
    }
}
