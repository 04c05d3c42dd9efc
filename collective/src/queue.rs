//! Keeping a member's calls in the order that they were made, when some go on in the background.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tensorlane_base::{Result, Wait, catching, contain, error, unparker};
use tensorlane_rendezvous_rdma::Completion;

/// How long an idle worker waits for more, so that a training loop does not start a thread for each call.
const LINGER: Duration = Duration::from_secs(1);

type Work = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    waiting: VecDeque<Work>,
    /// The thread that works through them.
    worker: Option<ThreadId>,
}

#[derive(Default)]
pub struct Queue(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_work: Condvar,
    /// Whether any work is unfinished, which a call can learn without the lock.
    is_busy: AtomicBool,
}

/// The result of work that goes on in the background.
pub struct Started<T> {
    outcome: Arc<Mutex<Option<Result<T>>>>,
    completion: Completion,
}

impl Queue {
    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Started<T>> {
        let slot = Arc::new(Mutex::new(None));
        let completion = Completion::default();
        let started = Started { outcome: slot.clone(), completion: completion.clone() };
        let mut state = self.0.state.lock();
        if state.worker.is_none() {
            let shared = self.0.clone();
            let builder = thread::Builder::new().name("tl-collective".into());
            let worker =
                builder.spawn(move || shared.work()).map_err(tensorlane_base::no_thread)?;
            state.worker = Some(worker.thread().id());
        }
        self.0.is_busy.store(true, Release);
        self.0.has_work.notify_one();
        state.waiting.push_back(Box::new(move || {
            let outcome = catching("the call", work);
            let has_failed = outcome.is_err();
            *slot.lock() = Some(outcome);
            contain(|| completion.finish(has_failed));
        }));
        Ok(started)
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.0.is_busy.load(Acquire)
    }

    pub fn is_worker(&self) -> bool {
        self.0.state.lock().worker == Some(thread::current().id())
    }

    /// For work that waits for later work. Says whether any was waiting.
    pub fn run_next(&self) -> bool {
        let next = self.0.state.lock().waiting.pop_front();
        next.map(|work| work()).is_some()
    }

    /// Waits for all that was started before, unless the caller is part of that.
    #[inline]
    pub fn drain(&self, wait: Wait<'_>) -> Result<()> {
        if self.is_busy() { self.drain_busy(wait) } else { Ok(()) }
    }

    fn drain_busy(&self, wait: Wait<'_>) -> Result<()> {
        if self.is_worker() { Ok(()) } else { self.start(|| Ok(()))?.wait(wait)? }
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            while let Some(work) = state.waiting.pop_front() {
                MutexGuard::unlocked(&mut state, work);
            }
            self.is_busy.store(false, Release);
            self.has_work.wait_for(&mut state, LINGER);
            if state.waiting.is_empty() {
                return state.worker = None;
            }
        }
    }
}

impl<T> Started<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.completion.has_ended()
    }

    /// What says when it has ended.
    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    /// Takes the work's outcome, which can be done once. If `wait` ends first, the work goes on.
    pub fn wait(&self, wait: Wait<'_>) -> Result<Result<T>> {
        let _subscription = self.completion.subscribe(&unparker(), wait)?;
        while !self.is_ready() {
            wait.park()?;
        }
        let taken = || Err(error!(FailedPrecondition, "it has ended already"));
        Ok(self.outcome.lock().take().unwrap_or_else(taken))
    }
}
