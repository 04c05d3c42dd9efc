//! What the threads that work on one step share.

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

/// The benchmark builds a worker that cannot be probed, to measure what that ability costs.
const CAN_PROBE: bool = option_env!("BUILD_WITHOUT_PROBES").is_none();

/// What a step is for, beyond running its program.
pub enum Purpose {
    Step(Option<Box<Probe>>),
    Call(EagerCall),
}

pub struct EagerCall {
    /// Where its results go.
    pub events: Arc<CallEvents>,
    /// The file and the line in which it was made.
    pub origin: (String, u32),
}

/// One worker's part in a step.
pub struct Step {
    pub id: StepId,
    pub worker: Arc<Worker>,
    pub program: Arc<Program>,
    /// The mailbox of the thread that drives the step.
    mailbox: Weak<dyn Wake>,
    /// Whom to tell of a failure: on the master the workers, and on them the master. In an eager
    /// call it is the other workers.
    pub others: Arc<[Rank]>,
    failure: OnceLock<Error>,
    /// Thrown by a failure, for the threads that block.
    pub cancel: Cancel,
    /// Whether all of its nodes have run.
    pub is_over: AtomicBool,
    /// The calls of functions that have not returned.
    pub calls: AtomicUsize,
    /// On the master, the workers that have not finished.
    pub pending_workers: Mutex<SmallVec<[Rank; 8]>>,
    /// Its collective ops that are under way here.
    pub collectives: AtomicUsize,
    /// On the master, what the workers that have finished found.
    pub reports: Mutex<Vec<(Rank, ProbeReport)>>,
    probing: Option<Box<StepProbe>>,
    pub call: Option<EagerCall>,
    reports_stop: AtomicBool,
    /// Those that it has used.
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

    /// For a thread that blocks on its behalf.
    pub fn wait(&self) -> Wait<'_> {
        Wait::new(None, Some(&self.cancel))
    }

    /// Ends the step everywhere, unless it has failed already. Gives the first cause.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.fail_verbatim(match &self.call {
            Some(EagerCall { origin: (file, line), .. }) if !self.is_aborted() => {
                error.context(format_args!("{file}:{line}"))
            }
            _ => error,
        })
    }

    /// The same, for an error that already says which call it began in.
    #[cold]
    pub fn fail_verbatim(&self, error: Error) -> Error {
        if self.failure.set(error.clone()).is_ok() {
            // A log's subscriber is the program's code, and the others have yet to be told.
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

    /// Whether it has been given up, even if that news is still in the mailbox.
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

    /// Has a failure withdraw what the step waits for in `queue`. Call it before waiting there.
    pub fn note_queue(&self, queue: &Arc<Queue>) {
        let mut queues = self.queues.lock();
        if !queues.iter().any(|it| Arc::ptr_eq(it, queue)) {
            queues.push(queue.clone());
        }
    }

    /// Has an eager call say that one of its nodes waits at `end` of `queue`.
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

    /// On the master, takes a worker's word that it has finished.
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

    /// Has an eager call say when the last thread has let go of it.
    pub fn report_stop(&self) {
        self.reports_stop.store(true, Release);
    }

    /// Says that all of its nodes have run.
    pub fn finish(&self) -> Result<()> {
        self.is_over.store(true, Release);
        if self.worker.endpoint.rank() == MASTER {
            self.wake_master();
            return Ok(());
        }
        protocol::send(&self.worker.endpoint, done_key(MASTER, self.id), &self.take_report())
    }

    /// Has the thread that waits for the step, if this is the master, look at it again.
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
