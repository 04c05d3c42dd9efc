//! The receives that one thread has posted, for any number of steps, each with what it is for.

use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;
use tensorlane_base::{Result, Wait};
use tensorlane_rendezvous_rdma::{Delivery, Endpoint, Inbox, Key, Take};

/// Wakes the thread that waits on a mailbox. This is all that a step needs from one.
pub trait Wake: Send + Sync {
    fn wake(&self);
}

/// Posted receives, each with a context of type `T` that comes back when the receive completes.
pub struct Mailbox<T> {
    inbox: Inbox,
    pending: Mutex<Slab<T>>,
}

impl<T> Mailbox<T> {
    pub fn new(endpoint: &Endpoint) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { inbox: endpoint.inbox()?, pending: Mutex::default() }))
    }

    /// Posts a receive of a view. Any thread may post.
    #[inline]
    pub fn post(&self, key: Key<'_>, context: T) -> Result<()> {
        self.post_taking(key, Take::View, context)
    }

    #[inline]
    pub fn post_taking(&self, key: Key<'_>, take: Take, context: T) -> Result<()> {
        let tag = self.pending.lock().insert(context);
        self.inbox.post(take, [(tag, key)].into_iter())
    }

    /// Waits for one receive to complete. Returns `None` if the thread was woken instead.
    #[inline(always)]
    pub fn next(&self, wait: Wait<'_>) -> Result<Option<(T, Result<Delivery>)>> {
        let Some((tag, outcome)) = self.inbox.next(wait)? else { return Ok(None) };
        let context = self.pending.lock().remove(tag);
        Ok(Some((context, outcome)))
    }

    /// Collects what `pick` returns for the context of each pending receive.
    pub fn filter_pending<U>(&self, pick: impl Fn(&T) -> Option<U>) -> Vec<U> {
        self.pending.lock().iter().filter_map(|(_, context)| pick(context)).collect()
    }

    /// Removes the contexts of all pending receives. Do not call `next` afterwards.
    pub fn take_pending(&self) -> impl Iterator<Item = T> {
        let all = std::mem::take(&mut *self.pending.lock());
        all.into_iter().map(|(_, context)| context)
    }
}

impl<T: Send> Wake for Mailbox<T> {
    fn wake(&self) {
        self.inbox.poke();
    }
}
