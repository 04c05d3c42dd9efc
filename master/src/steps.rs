//! Allocates step ids, and tracks the steps and eager calls that are open.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tensorlane_base::{Error, Rank, Result, ensure};
use tensorlane_rendezvous_rdma::{Endpoint, StepId};
use tensorlane_worker::protocol::{NewStep, SessionId};

/// Every request that starts a step lists the open ones, so their number is bounded.
const MAX_STEPS: usize = 4096;

type Workers = Arc<[Rank]>;
type Series = BTreeMap<StepId, (SessionId, Workers)>;

pub struct Steps {
    endpoint: Endpoint,
    open: Mutex<Series>,
    calls: Mutex<Series>,
}

/// Keeps a step open. Dropping it retires the step.
pub struct OpenStep {
    steps: Arc<Steps>,
    pub new_step: NewStep,
}

impl Steps {
    pub fn new(endpoint: Endpoint) -> Arc<Self> {
        Arc::new(Self { endpoint, open: Mutex::default(), calls: Mutex::default() })
    }

    pub fn open(self: &Arc<Self>, session: SessionId, workers: &Workers) -> Result<OpenStep> {
        let mut all = self.open.lock();
        ensure!(all.len() < MAX_STEPS, ResourceExhausted, "{MAX_STEPS} steps are under way");
        let new_step =
            NewStep { step: self.endpoint.new_step()?, open: all.keys().copied().collect() };
        all.insert(new_step.step, (session, workers.clone()));
        Ok(OpenStep { steps: self.clone(), new_step })
    }

    /// Opens a step for an eager call. Calls are numbered and retired separately from graph steps.
    pub fn open_call(&self, session: SessionId, workers: Workers) -> Result<StepId> {
        let mut all = self.calls.lock();
        let step = self.endpoint.new_step()?.of_call();
        all.insert(step, (session, workers));
        Ok(step)
    }

    pub fn end_call(&self, step: StepId) {
        self.calls.lock().remove(&step);
    }

    /// Retires the calls that have ended on this rank, and returns what the workers need to do the
    /// same.
    pub fn retire_calls(&self) -> Result<NewStep> {
        let all = self.calls.lock();
        let step = self.endpoint.new_step()?.of_call();
        let open = Vec::from_iter(all.keys().copied());
        self.endpoint.retire_steps(step, &open);
        Ok(NewStep { step, open })
    }

    /// Aborts a session's steps and calls. The calls also end here, because nobody may be left to
    /// receive their outcomes.
    pub fn abort(&self, session: SessionId, why: &Error) {
        let abort = |&step: &StepId, (owner, workers): &mut (SessionId, Workers)| {
            if *owner == session {
                self.endpoint.abort_step(step, why.clone(), workers);
            }
            *owner != session
        };
        self.open.lock().iter_mut().for_each(|(step, it)| _ = abort(step, it));
        self.calls.lock().retain(abort);
    }

    /// Aborts the steps and calls in which `rank` has a part.
    pub fn abort_on(&self, rank: Rank, why: &Error) {
        for series in [&self.open, &self.calls] {
            for (&step, (_, workers)) in series.lock().iter().filter(|it| it.1.1.contains(&rank)) {
                self.endpoint.abort_step(step, why.clone(), workers);
            }
        }
    }
}

impl Drop for OpenStep {
    /// The workers learn that the step is retired from the next one that they are sent.
    fn drop(&mut self) {
        let endpoint = &self.steps.endpoint;
        let mut all = self.steps.open.lock();
        all.remove(&self.new_step.step);
        if let Ok(floor) = endpoint.new_step() {
            endpoint.retire_steps(floor, &Vec::from_iter(all.keys().copied()));
        }
    }
}
