//! Receives of the user's from any of several ranks.
//!
//! As in MPI, a tensor goes to the earliest posted receive that it matches, wildcard or not. A new
//! wildcard receive takes whichever of its sources' tensors has waited longest.

use std::collections::VecDeque;

use compact_str::CompactString;
use foldhash::HashMap;
use tensorlane_base::Rank;

use crate::key::Key;
use crate::request::RequestId;

struct Wildcard {
    id: RequestId,
    sources: Vec<Rank>,
}

/// By name, in the order posted. No queue is empty.
#[derive(Default)]
pub struct Wildcards(HashMap<CompactString, VecDeque<Wildcard>>);

impl Wildcards {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn knows(&self, name: &str) -> bool {
        !self.is_empty() && self.0.contains_key(name)
    }

    pub fn push(&mut self, name: &str, sources: &[Rank], id: RequestId) {
        self.0
            .entry(name.into())
            .or_default()
            .push_back(Wildcard { id, sources: sources.to_vec() });
    }

    /// The earliest receive that matches `key`.
    pub fn first_match(&self, key: Key<'_>) -> Option<RequestId> {
        self.0.get(key.name)?.iter().find(|it| it.sources.contains(&key.peer)).map(|it| it.id)
    }

    /// The name and the sources of a posted wildcard receive.
    pub fn find(&self, id: RequestId) -> Option<(&str, &[Rank])> {
        self.0.iter().find_map(|(name, queue)| {
            queue.iter().find(|it| it.id == id).map(|it| (name.as_str(), &it.sources[..]))
        })
    }

    pub fn remove(&mut self, name: &str, id: RequestId) {
        let Some(queue) = self.0.get_mut(name) else { return };
        if let Some(place) = queue.iter().position(|it| it.id == id) {
            queue.remove(place);
        }
        if queue.is_empty() {
            self.0.remove(name);
        }
    }

    /// Removes the receives all of whose sources have ended.
    pub fn take_unmatchable(&mut self, has_ended: impl Fn(Rank) -> bool) -> Vec<RequestId> {
        let mut taken = Vec::new();
        self.0.retain(|_, queue| {
            queue.retain(|it| {
                let is_unmatchable = it.sources.iter().all(|&rank| has_ended(rank));
                taken.extend(is_unmatchable.then_some(it.id));
                !is_unmatchable
            });
            !queue.is_empty()
        });
        taken
    }
}
