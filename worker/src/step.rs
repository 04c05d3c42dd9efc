//! The state that all threads working on one step share.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorlane_base::{Cancel, Error, Rank, Result, Wait, cancel_with, contain};
use tensorlane_rendezvous_rdma::StepId;
use tensorlane_tensor::Tensor;

use crate::call_events::{CallEvent, CallEvents};
use crate::collectives::{Collective, StepContext};
use crate::crossing::CrossEdge;
use crate::mailbox::Wake;
use crate::probe::StepProbe;
use crate::program::Program;
use crate::protocol::{self, MASTER, Probe, ProbeReport, done_key};
use crate::state::{End, Queue};
use crate::value::Value;
use crate::worker::Worker;

/// A benchmark builds a worker without probes, to measure their overhead.
const CAN_PROBE: bool = option_env!("BUILD_WITHOUT_PROBES").is_none();

/// Whether this is a graph step, perhaps probed, or an eager call.
pub enum Purpose {
    Step(Option<Box<Probe>>),
    Call(EagerCall),
}

pub struct EagerCall {
    /// Where the call reports its results.
    pub events: Arc<CallEvents>,
    /// The file and line of the call site.
    pub origin: (String, u32),
}

/// One worker's part in a step.
pub struct Step {
    pub id: StepId,
    pub worker: Arc<Worker>,
    pub program: Arc<Program>,
    /// The mailbox of the thread that drives the step.
    mailbox: Weak<dyn Wake>,
    /// The ranks to notify of a failure: the workers on the master, and the master on a worker. In
    /// an eager call, the other workers.
    pub others: Arc<[Rank]>,
    failure: OnceLock<Error>,
    /// Cancelled when the step fails, which wakes its blocked threads.
    pub cancel: Cancel,
    /// Whether all of its nodes have run.
    pub is_over: AtomicBool,
    /// The number of function calls that have not returned.
    pub calls: AtomicUsize,
    /// On the master, the workers that have not finished.
    pub pending_workers: Mutex<SmallVec<[Rank; 8]>>,
    /// The number of collective ops running on this rank.
    pub collectives: AtomicUsize,
    /// On the master, the probe reports of the workers that have finished.
    pub reports: Mutex<Vec<(Rank, ProbeReport)>>,
    probing: Option<Box<StepProbe>>,
    pub call: Option<EagerCall>,
    reports_stop: AtomicBool,
    /// The queues that the step has used.
    queues: Mutex<Vec<Arc<Queue>>>,
}

impl Step {
    pub fn new(
        id: StepId,
        worker: &Arc<Worker>,
        program: &Arc<Program>,
        mailbox: &Arc<impl Wake + 'static>,
        others: Arc<[Rank]>,
        purpose: Purpose,
    ) -> Arc<Self> {
        let (probing, call) = match purpose {
            Purpose::Step(probe) => (probe.map(|it| StepProbe::new(*it)), None),
            Purpose::Call(call) => (None, Some(call)),
        };
        Arc::new(Self {
            id,
            worker: worker.clone(),
            program: program.clone(),
            mailbox: Arc::downgrade(mailbox) as Weak<dyn Wake>,
            pending_workers: Mutex::new(others[..].into()),
            collectives: AtomicUsize::new(0),
            others,
            failure: OnceLock::new(),
            cancel: Cancel::new(),
            is_over: AtomicBool::new(false),
            calls: AtomicUsize::new(0),
            reports: Mutex::default(),
            probing,
            call,
            reports_stop: AtomicBool::new(false),
            queues: Mutex::default(),
        })
    }

    #[inline]
    pub fn probing(&self) -> Option<&StepProbe> {
        self.probing.as_deref().filter(|_| CAN_PROBE)
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Wait options for a blocking call, which end the wait if the step fails.
    pub fn wait(&self) -> Wait<'_> {
        Wait::new(None, Some(&self.cancel))
    }

    /// Aborts the step on every rank, unless it has already failed. Returns the first cause.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.fail_verbatim(match &self.call {
            Some(EagerCall { origin: (file, line), .. }) if !self.is_aborted() => {
                error.context(format_args!("{file}:{line}"))
            }
            _ => error,
        })
    }

    /// Like `fail`, for an error that already names the eager call that it came from.
    #[cold]
    pub fn fail_verbatim(&self, error: Error) -> Error {
        if self.failure.set(error.clone()).is_ok() {
            // The subscriber is the application's code. A panic there must not stop the abort
            // below.
            contain(|| tracing::debug!(step = ?self.id, %error, "step failed"));
            self.worker.endpoint.abort_step(self.id, error.clone(), &self.others);
            cancel_with(&self.cancel, error.clone());
            let queues = std::mem::take(&mut *self.queues.lock());
            queues.iter().for_each(|queue| queue.drop_failed_waiters());
            self.wake_master();
            self.finish_call(Err(error.clone()));
        }
        self.check().err().unwrap_or(error)
    }

    /// Whether the step has failed or been aborted, even if the mailbox has not delivered the abort
    /// yet.
    pub fn is_aborted(&self) -> bool {
        self.failure.get().is_some() || self.worker.endpoint.check_step(self.id).is_err()
    }

    /// Runs a collective op, blocking this thread until it ends.
    pub fn run_collective(
        &self,
        op: &Collective,
        inputs: Vec<Value>,
        path: &str,
    ) -> Result<Tensor> {
        let context = StepContext {
            id: self.id,
            endpoint: &self.worker.endpoint,
            groups: &self.worker.groups,
            cancel: &self.cancel,
            is_eager_call: self.call.is_some(),
            device_index: self.program.scope.session_info.device_index,
        };
        self.collectives.fetch_add(1, Release);
        let outcome = op.run(inputs, &context, path);
        self.collectives.fetch_sub(1, Relaxed);
        outcome
    }

    /// Records `queue`, so that a failure removes the step's waiters from it. Call this before
    /// blocking there.
    pub fn note_queue(&self, queue: &Arc<Queue>) {
        let mut queues = self.queues.lock();
        if !queues.iter().any(|it| Arc::ptr_eq(it, queue)) {
            queues.push(queue.clone());
        }
    }

    /// In an eager call, reports that a node is blocked at `end` of `queue`.
    pub fn note_blocked(&self, queue: Arc<Queue>, end: End) {
        if let Some(call) = &self.call {
            call.events.push(self.id, CallEvent::Blocked(queue, end));
        }
    }

    #[inline]
    pub fn note_arrival(&self, from: &CrossEdge, bytes: usize) -> Result<()> {
        self.probing().map_or(Ok(()), |it| it.note_arrival(&self.worker.endpoint, from, bytes))
    }

    pub fn take_report(&self) -> Option<ProbeReport> {
        self.probing().map(StepProbe::take_report)
    }

    /// On the master, records that `worker` has finished.
    pub fn handle_worker_done(&self, worker: Rank, report: Option<ProbeReport>) {
        if let Some(report) = report {
            self.reports.lock().push((worker, report));
        }
        self.pending_workers.lock().retain(|it| *it != worker);
    }

    /// Hands over the results, if this is an eager call.
    pub fn finish_call(&self, results: Result<Vec<Value>>) {
        if let Some(call) = &self.call {
            self.is_over.store(true, Release);
            call.events.push(self.id, CallEvent::Results(results));
        }
    }

    /// Makes an eager call report `CallEvent::Stopped` when the last reference to the step drops.
    pub fn report_stop(&self) {
        self.reports_stop.store(true, Release);
    }

    /// Tells the master that all of this partition's nodes have run.
    pub fn finish(&self) -> Result<()> {
        self.is_over.store(true, Release);
        if self.worker.endpoint.rank() == MASTER {
            self.wake_master();
            return Ok(());
        }
        protocol::send(&self.worker.endpoint, done_key(MASTER, self.id), &self.take_report())
    }

    /// On the master, wakes the thread that is waiting for the step.
    pub fn wake_master(&self) {
        if let Some(mailbox) =
            self.mailbox.upgrade().filter(|_| self.worker.endpoint.rank() == MASTER)
        {
            mailbox.wake();
        }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        if let (true, Some(call)) = (*self.reports_stop.get_mut(), &self.call) {
            call.events.push(self.id, CallEvent::Stopped);
        }
    }
}
