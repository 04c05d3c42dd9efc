//! Which readers offer to pass on what they read, so that the next can read from them.

use std::collections::HashMap;

use tensorlane_base::Rank;

/// Stands for all that a reader reads in one call.
pub type ReadDigest = [u8; 16];

/// Past so many offers, further readers are not listed.
const MAX_RELAYS: usize = 1 << 16;
/// How many readers a newcomer is told of, in case the last ones go.
const CANDIDATES: usize = 8;

#[derive(Default)]
pub struct Relays {
    /// In the order in which they came.
    readers: HashMap<ReadDigest, Vec<Rank>>,
    count: usize,
}

impl Relays {
    /// Lists `rank`, and gives the last few that came before it.
    pub fn enlist(&mut self, digest: ReadDigest, rank: Rank) -> Vec<Rank> {
        self.unlist(digest, rank);
        let earlier = self.readers.get(&digest).map_or(&[][..], Vec::as_slice);
        let earlier = earlier[earlier.len().saturating_sub(CANDIDATES)..].to_vec();
        if self.count < MAX_RELAYS {
            self.count += 1;
            self.readers.entry(digest).or_default().push(rank);
        }
        earlier
    }

    pub fn unlist(&mut self, digest: ReadDigest, rank: Rank) {
        let Some(readers) = self.readers.get_mut(&digest) else { return };
        self.count -= readers.extract_if(.., |it| *it == rank).count();
        if readers.is_empty() {
            self.readers.remove(&digest);
        }
    }

    pub fn handle_down(&mut self, rank: Rank) {
        let digests = self.readers.iter().filter(|it| it.1.contains(&rank)).map(|it| *it.0);
        Vec::from_iter(digests).into_iter().for_each(|digest| self.unlist(digest, rank));
    }
}
