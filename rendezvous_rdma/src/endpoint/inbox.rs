//! Waiting for whichever of many receives ends first.

use tensorlane_base::{Result, Wait};

use super::gpu::Delivery;
use super::handle::Endpoint;
use super::receive::Take;
use crate::key::Key;
use crate::machine::Goal;
use crate::request::{InboxId, Owner};

/// Collects receives, each under a tag of the caller's.
///
/// Receives that are still posted when it drops stay in their table, and discard what they match.
/// Aborting or retiring their step removes them.
pub struct Inbox {
    endpoint: Endpoint,
    id: InboxId,
}

impl Endpoint {
    /// An empty inbox.
    pub fn inbox(&self) -> Result<Inbox> {
        Ok(Inbox {
            id: self.lock()?.machine.transfers.requests.open_inbox(),
            endpoint: self.clone(),
        })
    }
}

impl Inbox {
    /// Posts receives, each with its tag.
    pub fn post<'a>(
        &self,
        take: Take,
        receives: impl Iterator<Item = (usize, Key<'a>)>,
    ) -> Result<()> {
        let mut state = self.endpoint.lock()?;
        for (tag, key) in receives {
            state.machine.receiver().post(key, take.into(), Owner::Inbox(self.id, tag));
        }
        Ok(())
    }

    /// Waits for a receive to end, and gives its tag and outcome; or `None` after a poke.
    pub fn next(&self, wait: Wait<'_>) -> Result<Option<(usize, Result<Delivery>)>> {
        let mut state = self.endpoint.lock()?;
        state.wait(Goal::Inbox(self.id), wait)?;
        let requests = &mut state.machine.transfers.requests;
        let Some((tag, id)) = requests.next_in(self.id) else { return Ok(None) };
        let outcome = requests.take(id);
        drop(state);
        let tensor = Delivery::new(&self.endpoint, outcome, None);
        Ok(Some((tag, tensor.map_err(|error| self.endpoint.blame(error)))))
    }

    /// Has the present or next call of [`next`](Self::next) return.
    pub fn poke(&self) {
        self.endpoint
            .lock()
            .into_iter()
            .for_each(|mut state| state.machine.transfers.requests.poke(self.id));
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        if let Ok(mut state) = self.endpoint.lock() {
            let transfers = &mut state.machine.transfers;
            transfers.requests.close_inbox(self.id).into_iter().for_each(|id| transfers.disown(id));
        }
    }
}
