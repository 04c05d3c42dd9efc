//! What the calls and results of one eager session share. The session closes when this drops.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tensorlane_base::{Error, ErrorKind, Rank, Result, Wait};
use tensorlane_rendezvous_rdma::{StepId, Take};
use tensorlane_tensor::Tensor;
use tensorlane_worker::protocol::{ArgumentTransfer, HandleId, MASTER, Request};

use super::tracker::{CallTracker, Progress};
use crate::env::MasterEnv;
use crate::session::Session;

/// A worker is sent `Request::Retire` once in this many requests. That message lists the open
/// calls, so the interval grows to their number when there are more.
const RETIRE_INTERVAL: usize = 128;

pub struct EagerContext {
    pub session: Session,
    pub tracker: CallTracker,
    /// One for each rank. Calls are issued under this lock, so all workers see them in one order.
    outboxes: Mutex<Vec<Outbox>>,
}

/// What a worker has yet to be told.
#[derive(Clone, Default)]
pub struct Outbox {
    /// The requests sent since it was last told which calls have ended.
    since_retire: usize,
    /// The results that it may free.
    dropped: Vec<HandleId>,
}

impl EagerContext {
    pub fn new(session: Session) -> Result<Self> {
        let lifetime = &session.lifetime;
        let tracker =
            lifetime.hold().and_then(|_open| CallTracker::new(&lifetime.env, lifetime.id))?;
        let outboxes = Mutex::new(vec![Outbox::default(); lifetime.env.endpoint().size()]);
        Ok(Self { session, tracker, outboxes })
    }

    pub fn env(&self) -> &MasterEnv {
        &self.session.lifetime.env
    }

    /// Fails in a forked child, which must not wait for its parent's calls.
    pub fn checked_tracker(&self) -> Result<&CallTracker> {
        self.env().endpoint().check_origin().map(|()| &self.tracker)
    }

    pub fn lock_outboxes(&self) -> MutexGuard<'_, Vec<Outbox>> {
        self.outboxes.lock()
    }

    /// Sends `rank` a request, after any notices that are due.
    pub fn send_request(
        &self,
        outboxes: &mut [Outbox],
        rank: Rank,
        request: &Request<'_>,
    ) -> Result<()> {
        let env = self.env();
        let outbox = &mut outboxes[rank];
        outbox.since_retire += 1;
        if outbox.since_retire >= RETIRE_INTERVAL && outbox.since_retire >= self.tracker.len() {
            env.send_request(rank, &Request::Retire(env.steps.retire_calls()?))?;
            outbox.since_retire = 0;
        }
        self.send_drops(rank, outbox);
        env.send_request(rank, request)
    }

    /// Sends the pending `Request::Drop`. If the worker's queue is full the ids are kept for later;
    /// if the worker is lost they are discarded.
    fn send_drops(&self, rank: Rank, outbox: &mut Outbox) {
        if !outbox.dropped.is_empty() {
            let request = Request::Drop(std::mem::take(&mut outbox.dropped));
            if let (Err(error), Request::Drop(all)) =
                (self.env().send_request(rank, &request), request)
            {
                outbox.dropped =
                    if error.kind() == ErrorKind::ResourceExhausted { all } else { Vec::new() };
            }
        }
    }

    /// Lets `rank` free a result.
    pub fn forget(&self, rank: Rank, handle: HandleId) {
        if self.env().endpoint().is_inherited() {
            return;
        }
        let mut outboxes = self.outboxes.lock();
        if let Ok(_open) = self.session.lifetime.hold() {
            let outbox = &mut outboxes[rank];
            outbox.dropped.push(handle);
            // Each attempt encodes the whole list, so retries back off exponentially.
            if outbox.dropped.len().is_power_of_two() {
                self.send_drops(rank, outbox);
            }
        }
    }

    /// Reads a result of `call` from the rank that owns it.
    pub fn fetch(
        &self,
        call: &Progress,
        owner: Rank,
        id: HandleId,
        wait: Wait<'_>,
    ) -> Result<Tensor> {
        let env = self.env();
        let lifetime = &self.session.lifetime;
        env.take_back_workers()?;
        env.restarts.check(owner, call.program).map_err(|error| env.explain(error))?;
        let mut outboxes = self.outboxes.lock();
        let open = lifetime.hold()?;
        let step = env.steps.open_call(lifetime.id, Arc::default())?;
        let transfer = |peer| ArgumentTransfer { peer, step, place: 0 };
        let asked =
            self.send_request(&mut outboxes, owner, &Request::SendResult(id, transfer(MASTER)));
        drop((open, outboxes));
        let receive =
            |()| transfer(owner).with_key(|key| env.endpoint().recv(key, Take::Copy, wait));
        let outcome =
            asked.and_then(receive).inspect_err(|error| self.abort(step, error, &[owner]));
        env.steps.end_call(step);
        outcome.map_err(|error| self.explain(call, error, wait))
    }

    pub fn abort(&self, step: StepId, why: &Error, workers: &[Rank]) {
        self.env().endpoint().abort_step(step, why.clone(), workers);
    }

    /// If `error` is the timeout or cancellation of `wait`, adds the ranks that `call` was waiting for.
    #[cold]
    pub fn explain(&self, call: &Progress, error: Error, wait: Wait<'_>) -> Error {
        match wait.check().err().as_ref() == Some(&error) {
            true => call.explain(error),
            false => self.env().explain(error),
        }
    }
}
