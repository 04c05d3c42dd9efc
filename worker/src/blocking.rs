//! Threads for nodes that block on files, a GPU or other ranks. A GPU copy or a collective op gets
//! a thread of its own, because they can wait for each other and queuing them could deadlock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tensorlane_base::{Result, ensure};

use crate::pool::Task;

const MAX_THREADS: usize = 4096;
/// The thread limit of a bounded pool.
const SHARED_THREADS: usize = 64;
/// How long an idle thread lives.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct BlockingPool {
    state: Mutex<State>,
    work: Condvar,
    is_bounded: bool,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    threads: usize,
    /// The threads that are running a task.
    busy: usize,
}

impl BlockingPool {
    /// A pool that queues tasks beyond `SHARED_THREADS`. Its tasks must not wait for each other.
    pub fn bounded() -> Self {
        Self { is_bounded: true, ..Self::default() }
    }

    pub fn spawn(self: &Arc<Self>, task: Task) -> Result<()> {
        let mut state = self.state.lock();
        let is_full = self.is_bounded && state.threads == SHARED_THREADS;
        if state.busy + state.tasks.len() >= state.threads && !is_full {
            let has_room = state.threads < MAX_THREADS;
            ensure!(
                has_room,
                ResourceExhausted,
                "{MAX_THREADS} collective ops and GPU copies are under way on one worker"
            );
            let all = self.clone();
            let builder = thread::Builder::new().name("tl-blocking".into());
            builder.spawn(move || all.run()).map_err(tensorlane_base::no_thread)?;
            state.threads += 1;
        }
        state.tasks.push_back(task);
        self.work.notify_one();
        Ok(())
    }

    fn run(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(Task(task)) = state.tasks.pop_front() {
                state.busy += 1;
                MutexGuard::unlocked(&mut state, || task(None));
                state.busy -= 1;
            } else if self.work.wait_for(&mut state, LINGER).timed_out() && state.tasks.is_empty() {
                return state.threads -= 1;
            }
        }
    }
}
