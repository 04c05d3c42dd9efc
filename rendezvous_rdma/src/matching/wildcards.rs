//! Posted receives of the user's from any of several ranks.
//!
//! As in MPI, a tensor goes to the earliest posted receive that it matches, wildcard or not.

use std::collections::VecDeque;

use compact_str::CompactString;
use foldhash::HashMap;

use crate::key::Key;
use crate::request::RequestId;
use crate::sources::{OwnedSources, Sources};

struct Wildcard {
    id: RequestId,
    sources: OwnedSources,
}

/// By name, in the order posted. No queue is empty.
#[derive(Default)]
pub struct Wildcards {
    by_name: HashMap<CompactString, VecDeque<Wildcard>>,
    /// The last queue to have been emptied, which saves the next receive an allocation.
    spare: VecDeque<Wildcard>,
}

impl Wildcards {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    #[inline]
    pub fn knows(&self, name: &str) -> bool {
        !self.is_empty() && self.by_name.contains_key(name)
    }

    pub fn push(&mut self, name: &str, sources: Sources<'_>, id: RequestId) {
        let queue =
            self.by_name.entry(name.into()).or_insert_with(|| std::mem::take(&mut self.spare));
        queue.push_back(Wildcard { id, sources: sources.into() });
    }

    /// The earliest receive that matches `key`.
    pub fn first_match(&self, key: Key<'_>) -> Option<RequestId> {
        let queue = self.by_name.get(key.name)?;
        queue.iter().find(|it| it.sources.get().ranks.contains(key.peer)).map(|it| it.id)
    }

    /// Every receive, with its name and its sources.
    pub fn iter(&self) -> impl Iterator<Item = (RequestId, &str, Sources<'_>)> {
        let queues = self.by_name.iter();
        queues.flat_map(|(name, queue)| {
            queue.iter().map(|it| (it.id, name.as_str(), it.sources.get()))
        })
    }

    pub fn remove(&mut self, name: &str, id: RequestId) {
        let Some(queue) = self.by_name.get_mut(name) else { return };
        if let Some(place) = queue.iter().position(|it| it.id == id) {
            queue.remove(place);
        }
        if queue.is_empty() {
            self.spare = self.by_name.remove(name).unwrap_or_default();
        }
    }

    /// Removes the receives for which `why` gives a reason, and gives those with it.
    pub fn take_where<T>(
        &mut self,
        mut why: impl FnMut(Sources<'_>) -> Option<T>,
    ) -> Vec<(RequestId, T)> {
        let mut taken = Vec::new();
        self.by_name.retain(|_, queue| {
            queue.retain(|it| why(it.sources.get()).map(|why| taken.push((it.id, why))).is_none());
            !queue.is_empty()
        });
        taken
    }
}
