//! Keeping a member's calls in the order that they were made, when some go on in the background.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;
use tensorlane_base::{Result, Wait, catching, error, unparker};

type Work = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    waiting: VecDeque<Work>,
    /// The thread that works through them, while there are any.
    worker: Option<ThreadId>,
}

#[derive(Clone, Default)]
pub struct Queue(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// Whether there is a worker, which a call can learn without the lock.
    is_busy: AtomicBool,
}

struct Slot<T> {
    outcome: Option<Result<T>>,
    sleeper: Option<Waker>,
}

/// The result of work that goes on in the background.
pub struct Started<T>(Arc<Mutex<Slot<T>>>);

impl Queue {
    pub fn start<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Started<T>> {
        let slot = Arc::new(Mutex::new(Slot { outcome: None, sleeper: None }));
        let started = Started(slot.clone());
        let mut state = self.0.state.lock();
        if state.worker.is_none() {
            let queue = self.clone();
            let builder = thread::Builder::new().name("tl-collective".into());
            state.worker = Some(
                builder
                    .spawn(move || queue.work())
                    .map_err(tensorlane_base::no_thread)?
                    .thread()
                    .id(),
            );
            self.0.is_busy.store(true, Release);
        }
        state.waiting.push_back(Box::new(move || {
            let outcome = catching("the call", work);
            let mut slot = slot.lock();
            slot.outcome = Some(outcome);
            slot.sleeper.take().into_iter().for_each(Waker::wake);
        }));
        Ok(started)
    }

    fn work(&self) {
        loop {
            let mut state = self.0.state.lock();
            let Some(work) = state.waiting.pop_front() else {
                state.worker = None;
                return self.0.is_busy.store(false, Release);
            };
            drop(state);
            work();
        }
    }

    /// Waits for all that was started before, unless the caller is part of that.
    #[inline]
    pub fn drain(&self, wait: Wait<'_>) -> Result<()> {
        if self.0.is_busy.load(Acquire) { self.drain_busy(wait) } else { Ok(()) }
    }

    fn drain_busy(&self, wait: Wait<'_>) -> Result<()> {
        let worker = self.0.state.lock().worker;
        match worker {
            Some(worker) if worker != thread::current().id() => {
                self.start(|| Ok(()))?.wait(wait)?
            }
            _ => Ok(()),
        }
    }
}

impl<T> Started<T> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.0.lock().outcome.is_some()
    }

    /// Takes the work's outcome, which can be done once. If `wait` ends first, the work goes on.
    pub fn wait(&self, wait: Wait<'_>) -> Result<Result<T>> {
        let _watch = wait.watch(unparker);
        loop {
            let mut slot = self.0.lock();
            if slot.outcome.is_some() {
                let taken = Err(error!(FailedPrecondition, "it has ended already"));
                return Ok(slot.outcome.replace(taken).expect("there is one"));
            }
            slot.sleeper = Some(unparker());
            drop(slot);
            wait.park()?;
        }
    }
}
