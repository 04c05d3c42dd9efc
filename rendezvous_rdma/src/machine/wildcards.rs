//! Receives of the user's from any of several ranks.
//!
//! As in MPI, a tensor goes to the earliest posted receive that it matches, wildcard or not. A new
//! wildcard receive takes whichever of its sources' tensors has waited longest.

use std::collections::VecDeque;

use compact_str::CompactString;
use foldhash::HashMap;
use tensorlane_base::{Rank, Result, error};

use super::Machine;
use super::request::{Owner, RequestId, Stage, Want};
use crate::key::Key;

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
    pub fn take_hopeless(&mut self, has_ended: impl Fn(Rank) -> bool) -> Vec<RequestId> {
        let mut taken = Vec::new();
        self.0.retain(|_, queue| {
            queue.retain(|it| {
                let is_hopeless = it.sources.iter().all(|&rank| has_ended(rank));
                taken.extend(is_hopeless.then_some(it.id));
                !is_hopeless
            });
            !queue.is_empty()
        });
        taken
    }
}

impl Machine {
    /// Posts a receive of the next tensor that any of `sources` sends under `name`. Its key has
    /// [`Key::ANY_PEER`], and whatever goes wrong is in its outcome.
    pub fn receive_any(&mut self, sources: &[Rank], name: &str, want: Want) -> RequestId {
        let id = self.requests.insert(Key::ANY_PEER, Owner::Caller, Stage::Posted(want));
        if let Err(error) = self.post_wildcard(sources, name, id) {
            self.fail(id, error);
        }
        id
    }

    fn post_wildcard(&mut self, sources: &[Rank], name: &str, id: RequestId) -> Result<()> {
        let last = sources.last();
        let &last = last.ok_or_else(|| error!(InvalidArgument, "there is no rank to send it"))?;
        for &source in sources {
            self.check(Key::user(source, name))?;
            self.connect(source);
        }
        let keys = sources.iter().map(|&source| Key::user(source, name));
        let waiting = keys.filter_map(|key| Some((self.table.next_arrival(key)?, key.peer)));
        if let Some((_, source)) = waiting.min() {
            self.accept_waiting(Key::user(source, name), id);
        } else if sources.iter().all(|&source| self.peers[source].ended) {
            return Err(self.cause(last));
        } else {
            self.requests.all[id].posted = self.tick();
            let wildcard = Wildcard { id, sources: sources.to_vec() };
            self.wildcards.0.entry(name.into()).or_default().push_back(wildcard);
        }
        Ok(())
    }

    /// Takes the first wildcard receive that matches `key`, unless another receive is before it.
    #[cold]
    pub(super) fn pop_wildcard(&mut self, key: Key<'_>) -> Option<RequestId> {
        let queue = self.wildcards.0.get(key.name)?;
        let id = queue.iter().find(|it| it.sources.contains(&key.peer))?.id;
        let posted = |id: RequestId| self.requests.all[id].posted;
        if self.table.next_receive(key).is_some_and(|exact| posted(exact) < posted(id)) {
            return None;
        }
        self.wildcards.remove(key.name, id);
        Some(id)
    }
}
