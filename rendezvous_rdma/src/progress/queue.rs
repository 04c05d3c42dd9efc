//! Threads that run jobs with no lock held. They start when there is work for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::thread::{Pid, gettid};
use tensorlane_base::{Result, Wait, contain, no_thread, unparker};

type Work = Box<dyn FnOnce() + Send>;

/// With one thread, it runs its jobs in order. A panic in a job is printed and goes no further.
pub struct JobQueue {
    name: &'static str,
    most_threads: usize,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_news: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Work>,
    handles: Vec<JoinHandle<()>>,
    threads: usize,
    idle: usize,
    /// From now on a thread ends when it finds nothing to do.
    is_stopped: bool,
    /// The threads that are inside a job.
    running: Vec<Pid>,
    /// A job is ending the process, and so will never return.
    is_exiting: bool,
    /// Who waits for the last thread to end.
    waiters: Vec<Waker>,
}

impl JobQueue {
    pub fn new(name: &'static str, most_threads: usize) -> Self {
        Self { name, most_threads, shared: Arc::default() }
    }

    /// For rare jobs: a thread ends as soon as it finds nothing to do.
    pub fn retiring(self) -> Self {
        self.stop();
        self
    }

    /// Makes sure that it has a thread, which then stays until [`stop`](Self::stop).
    pub fn start(&self) -> Result<()> {
        let mut state = self.shared.state.lock();
        if state.threads == 0 { self.add_thread(&mut state) } else { Ok(()) }
    }

    /// Returns at once. If no thread can be started, the job waits for the next `push` or `finish`.
    pub fn push(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.shared.state.lock();
        state.jobs.push_back(Box::new(job));
        if state.jobs.len() > state.idle && state.threads < self.most_threads {
            let _ = self.add_thread(&mut state);
        }
        self.shared.has_news.notify_one();
    }

    /// As `push`, but with no thread to be had, the caller runs the job.
    pub fn push_or_run(&self, job: impl FnOnce() + Send + 'static) {
        self.push(job);
        let mut state = self.shared.state.lock();
        if state.threads == 0
            && let Some(job) = state.jobs.pop_front()
        {
            drop(state);
            contain(job);
        }
    }

    /// Has the threads end once they have run every job.
    pub fn stop(&self) {
        self.shared.state.lock().is_stopped = true;
        self.shared.has_news.notify_all();
    }

    /// As `stop`, and waits for that unless a job is the caller.
    pub fn finish(&self) {
        self.stop();
        let mut state = self.shared.state.lock();
        if state.handles.iter().any(|it| it.thread().id() == thread::current().id()) {
            return;
        }
        let handles = std::mem::take(&mut state.handles);
        MutexGuard::unlocked(&mut state, || handles.into_iter().for_each(|it| drop(it.join())));
        while state.threads == 0
            && let Some(job) = state.jobs.pop_front()
        {
            MutexGuard::unlocked(&mut state, || contain(job));
        }
    }

    /// As `finish`, for jobs that run a user's code. They go on if `wait` ends first.
    pub fn finish_within(&self, wait: Wait<'_>) -> Result<()> {
        self.stop();
        let _watch = wait.watch(unparker);
        loop {
            let mut state = self.shared.state.lock();
            if state.is_exiting || state.running.contains(&gettid()) {
                return Ok(());
            }
            if state.threads == 0 {
                break;
            }
            state.waiters.push(unparker());
            drop(state);
            wait.park()?;
        }
        self.finish();
        Ok(())
    }

    /// Says that the caller is ending the process. If it is a job, nothing waits for it from now on.
    pub fn note_exit(&self) {
        let mut state = self.shared.state.lock();
        state.is_exiting |= state.running.contains(&gettid());
    }

    fn add_thread(&self, state: &mut State) -> Result<()> {
        let shared = self.shared.clone();
        let builder = thread::Builder::new().name(self.name.into());
        state.handles.retain(|it| !it.is_finished());
        state.handles.push(builder.spawn(move || shared.work()).map_err(no_thread)?);
        state.threads += 1;
        Ok(())
    }
}

impl Shared {
    fn work(&self) {
        let thread = gettid();
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                state.running.push(thread);
                MutexGuard::unlocked(&mut state, || contain(job));
                state.running.retain(|&it| it != thread);
            } else if state.is_stopped {
                state.waiters.drain(..).for_each(Waker::wake);
                return state.threads -= 1;
            } else {
                state.idle += 1;
                self.has_news.wait(&mut state);
                state.idle -= 1;
            }
        }
    }
}
