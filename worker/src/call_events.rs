//! How the threads that run an eager call report to the thread that owns the call tables.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;
use tensorlane_base::Result;
use tensorlane_rendezvous_rdma::StepId;

use crate::mailbox::Wake;
use crate::state::{End, Queue};
use crate::value::Value;

pub enum CallEvent {
    /// One of the call's nodes is blocked at this end of a queue.
    Blocked(Arc<Queue>, End),
    Results(Result<Vec<Value>>),
    /// No thread is working on a failed call any more. This can come a whole kernel after the
    /// failure.
    Stopped,
}

/// The events that the owning thread has not yet handled.
pub struct CallEvents {
    all: Mutex<VecDeque<(StepId, CallEvent)>>,
    owner: ThreadId,
    mailbox: Weak<dyn Wake>,
}

impl CallEvents {
    /// The calling thread becomes the owner. It waits on `mailbox`.
    pub fn new(mailbox: Weak<dyn Wake>) -> Arc<Self> {
        Arc::new(Self { all: Mutex::default(), owner: thread::current().id(), mailbox })
    }

    pub fn push(&self, call: StepId, event: CallEvent) {
        self.all.lock().push_back((call, event));
        if thread::current().id() != self.owner
            && let Some(mailbox) = self.mailbox.upgrade()
        {
            mailbox.wake();
        }
    }

    pub fn pop(&self) -> Option<(StepId, CallEvent)> {
        self.all.lock().pop_front()
    }
}
