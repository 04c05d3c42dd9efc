//! A step's partition on the master's rank, driven by the thread that called for the step.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use tensorlane_base::{Error, ErrorKind, Rank, Result, Wait, cancel_with, error, list_ranks};
use tensorlane_rendezvous_rdma::StepId;
use tensorlane_tensor::Tensor;

use crate::executor::{Awaited, Execution, Feed, Scratch};
use crate::mailbox::Mailbox;
use crate::program::Program;
use crate::protocol::{MASTER, Probe, ProbeReport, done_key};
use crate::step::{Purpose, Step};
use crate::value::Value;
use crate::worker::Worker;

/// How long after a deadline to wait for a collective op to report which ranks it was waiting for.
const COLLECTIVE_GRACE: Duration = Duration::from_secs(1);

/// A running step. An error, or dropping this before the end, aborts the step on every worker.
pub struct Running {
    mailbox: Arc<Mailbox<Awaited>>,
    execution: Arc<Execution>,
}

impl Running {
    /// Starts the master's partition of a step that `workers` have been told to run. `feeds` may be
    /// a prefix, with the rest supplied later through [`feed`](Self::feed).
    pub fn start(
        worker: &Arc<Worker>,
        program: &Arc<Program>,
        id: StepId,
        workers: &Arc<[Rank]>,
        feeds: Vec<Tensor>,
        probe: Option<Box<Probe>>,
    ) -> Result<Self> {
        let mailbox = Mailbox::new(&worker.endpoint)?;
        let step = Step::new(id, worker, program, &mailbox, workers.clone(), Purpose::Step(probe));
        let feeds = feeds.into_iter().map(|it| Feed::Given(it.into())).collect();
        let running = Self {
            execution: Execution::start(&step, &mailbox, feeds, &mut Scratch::default()),
            mailbox,
        };
        for &worker in workers.iter() {
            running
                .mailbox
                .post(done_key(worker, id), Awaited::WorkerDone(step.clone(), worker))?;
        }
        if !step.is_over.load(Acquire) {
            running.mailbox.post(done_key(MASTER, id), Awaited::Abort(Arc::downgrade(&step)))?;
        }
        Ok(running)
    }

    /// Supplies a feed that was absent at the start.
    pub fn feed(&self, index: usize, tensor: Tensor) {
        self.execution.feed(index, tensor, &mut Scratch::default());
    }

    /// Waits for a fetch, which can be taken only once. Returns `None` if it is dead.
    pub fn fetch(&self, index: usize, wait: Wait<'_>) -> Result<Option<Tensor>> {
        self.until(wait, |step| {
            let was_over = step.is_over.load(Acquire);
            match self.execution.take_fetch(index) {
                None => Ok(was_over.then_some(None)),
                Some(Value::Dead) => Ok(Some(None)),
                Some(value) => Ok(Some(Some(value.tensor()?))),
            }
        })
    }

    /// Waits until the step has finished on every rank. Returns each rank's probe report, if it was
    /// probed.
    pub fn finish(&self, wait: Wait<'_>) -> Result<Vec<(Rank, ProbeReport)>> {
        self.until(wait, |_| Ok(self.is_over().then_some(())))?;
        let step = &self.execution.step;
        let Some(own) = step.take_report() else { return Ok(Vec::new()) };
        Ok(step.reports.lock().drain(..).chain([(MASTER, own)]).collect())
    }

    /// The edges that the master's partition is waiting on, or was when the step failed.
    pub fn awaited_edges(&self) -> Vec<usize> {
        self.mailbox.awaited_edges(&self.execution.step)
    }

    fn is_over(&self) -> bool {
        let step = &self.execution.step;
        step.is_over.load(Acquire) && step.pending_workers.lock().is_empty()
    }

    fn until<T>(&self, wait: Wait<'_>, goal: impl Fn(&Step) -> Result<Option<T>>) -> Result<T> {
        let step = &self.execution.step;
        let mut scratch = Scratch::default();
        let mut drive = || loop {
            step.check()?;
            if let Some(outcome) = goal(step)? {
                return Ok(outcome);
            }
            self.mailbox.dispatch(&mut scratch, wait)?;
            // A wait checks its deadline only when nothing arrives, and a loop may never stop
            // receiving.
            if step.program.frames.len() > 1 {
                wait.check()?;
            }
        };
        drive().map_err(|error: Error| step.fail(self.name_late_ranks(error)))
    }

    #[cold]
    fn name_late_ranks(&self, error: Error) -> Error {
        let step = &self.execution.step;
        if error.kind() != ErrorKind::DeadlineExceeded || step.check().is_err() {
            return error;
        }
        if step.collectives.load(Acquire) > 0 {
            // The cancelled collective op fails the step, with an error that names the late ranks.
            cancel_with(&step.cancel, error.clone());
            let wait = Wait::within(COLLECTIVE_GRACE);
            let mut scratch = Scratch::default();
            while step.check().and(wait.check()).is_ok()
                && self.mailbox.dispatch(&mut scratch, wait).is_ok()
            {}
        }
        let own = (!step.is_over.load(Acquire)).then_some(MASTER);
        let late: Vec<_> = own.into_iter().chain(step.pending_workers.lock().clone()).collect();
        error!(DeadlineExceeded, "{error}, with work left on {}", list_ranks(&late))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.is_over() {
            self.execution.step.fail(error!(Cancelled, "the step was given up"));
        }
    }
}
