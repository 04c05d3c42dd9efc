//! The receives that one thread waits for, of any number of steps, and what each is for.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;
use tensorlane_base::{Error, Rank, Result, Wait};
use tensorlane_rendezvous_rdma::{Endpoint, Inbox, Key, Take};
use tensorlane_tensor::Tensor;

use crate::executor::{Paused, Scratch};
use crate::protocol;
use crate::step::Step;

pub enum Awaited {
    /// The master's next order.
    Order,
    /// A `_Recv` node's tensor.
    Edge(Paused),
    /// A worker's word that it has finished.
    Report(Arc<Step>, Rank),
    /// Nothing comes: this is how a step that only computes hears that it is aborted.
    End(Weak<Step>),
}

pub struct Mailbox {
    inbox: Inbox,
    awaited: Mutex<Slab<Awaited>>,
}

impl Mailbox {
    pub fn new(endpoint: &Endpoint) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { inbox: endpoint.inbox()?, awaited: Mutex::default() }))
    }

    /// Any thread may post.
    #[inline]
    pub fn post(&self, key: Key<'_>, awaited: Awaited) -> Result<()> {
        self.post_taking(key, Take::View, awaited)
    }

    #[inline]
    pub fn post_taking(&self, key: Key<'_>, take: Take, awaited: Awaited) -> Result<()> {
        let tag = self.awaited.lock().insert(awaited);
        self.inbox.post(take, [(tag, key)].into_iter())
    }

    pub fn poke(&self) {
        self.inbox.poke();
    }

    /// The edges along which `step` waits for something.
    pub fn awaited_edges(&self, step: &Step) -> Vec<usize> {
        let edge = |it: &Awaited| if let Awaited::Edge(it) = it { it.edge_of(step) } else { None };
        self.awaited.lock().iter().filter_map(|(_, it)| edge(it)).collect()
    }

    /// Fails the steps that are under way, which would otherwise keep threads and each other.
    pub fn fail_steps(&self, error: &Error) {
        let all = std::mem::take(&mut *self.awaited.lock());
        for (_, awaited) in all {
            if let Awaited::End(step) = awaited {
                step.upgrade().map(|step| step.fail(error.clone()));
            }
        }
    }

    /// Waits for one thing, or a poke, and does what follows from it. An order is the caller's to carry out.
    pub fn turn(&self, scratch: &mut Scratch<'_>, wait: Wait<'_>) -> Result<Option<Tensor>> {
        let Some((tag, outcome)) = self.inbox.next(wait)? else { return Ok(None) };
        let awaited = self.awaited.lock().remove(tag);
        match awaited {
            Awaited::Order => return outcome?.on_host(wait).map(Some),
            Awaited::Edge(paused) => paused.receive(outcome, scratch),
            Awaited::Report(step, worker) => {
                match outcome.and_then(|it| protocol::parse(worker, &it.on_host(wait)?)) {
                    Ok(findings) => step.hear_report(worker, findings),
                    Err(error) => _ = step.fail(error),
                }
            }
            Awaited::End(step) => {
                _ = step.upgrade().zip(outcome.err()).map(|(step, error)| step.fail(error))
            }
        }
        Ok(None)
    }
}
