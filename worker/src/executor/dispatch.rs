//! What a thread does with each receive that completes in its mailbox.

use tensorlane_base::{Error, Result, Wait};
use tensorlane_tensor::Tensor;

use super::{Awaited, Scratch};
use crate::mailbox::Mailbox;
use crate::protocol;
use crate::step::Step;

impl Mailbox<Awaited> {
    /// The edges on which `step` has a receive pending.
    pub fn awaited_edges(&self, step: &Step) -> Vec<usize> {
        self.filter_pending(|it| if let Awaited::Edge(it) = it { it.edge_of(step) } else { None })
    }

    /// Fails the running steps, which would otherwise keep their threads and never be freed.
    pub fn fail_steps(&self, error: &Error) {
        for awaited in self.take_pending() {
            if let Awaited::Abort(step) = awaited {
                step.upgrade().map(|step| step.fail(error.clone()));
            }
        }
    }

    /// Waits for one receive or a wake-up, and handles it. A request from the master is returned
    /// for the caller to handle.
    pub fn dispatch(&self, scratch: &mut Scratch<'_>, wait: Wait<'_>) -> Result<Option<Tensor>> {
        let Some((awaited, outcome)) = self.next(wait)? else { return Ok(None) };
        match awaited {
            Awaited::Request => return outcome?.on_host(wait).map(Some),
            Awaited::Edge(paused) => paused.receive(outcome, scratch),
            Awaited::WorkerDone(step, worker) => {
                match outcome.and_then(|it| protocol::parse(worker, &it.on_host(wait)?)) {
                    Ok(report) => step.handle_worker_done(worker, report),
                    Err(error) => _ = step.fail(error),
                }
            }
            Awaited::Abort(step) => {
                _ = step.upgrade().zip(outcome.err()).map(|(step, error)| step.fail(error))
            }
        }
        Ok(None)
    }
}
