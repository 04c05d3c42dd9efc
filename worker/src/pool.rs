//! A work-stealing thread pool for costly nodes.

use std::sync::{Arc, OnceLock};
use std::{iter, thread};

use crossbeam_deque::{Injector, Steal, Stealer, Worker};
use parking_lot::{Condvar, Mutex};
use tensorlane_base::Result;

/// Work for another thread. Its argument is that thread's local queue, if it is a pool thread.
pub struct Task(pub Box<Work>);

type Work = dyn FnOnce(Option<&LocalQueue>) + Send;

/// One thread's own tasks.
pub type LocalQueue = Worker<Task>;

/// Once in this many tasks a thread takes the oldest shared task, and once its own oldest.
/// Otherwise a loop of costly nodes could starve other steps.
const ROUND: usize = 16;

/// `Critical` tasks run before all others, including those in a thread's local queue.
#[derive(Clone, Copy)]
pub enum Priority {
    Critical,
    Ordinary,
    /// Goes behind every task that is already queued.
    Last,
}

/// One thread per core. They start with the first task, since many graphs never have one.
#[derive(Default)]
pub struct Pool {
    critical: Injector<Task>,
    injector: Injector<Task>,
    stealers: OnceLock<Vec<Stealer<Task>>>,
    started: OnceLock<Result<()>>,
    stopped: Mutex<bool>,
    work: Condvar,
}

impl Pool {
    /// Queues a task. `local` is the caller's queue if it is one of the pool's threads, which will
    /// then take the task next, while its inputs are in that core's cache.
    pub fn spawn(
        self: &Arc<Self>,
        task: Task,
        priority: Priority,
        local: Option<&LocalQueue>,
    ) -> Result<()> {
        self.started.get_or_init(|| self.start()).clone()?;
        match (priority, local) {
            (Priority::Critical, _) => self.critical.push(task),
            (Priority::Ordinary, Some(local)) => local.push(task),
            (Priority::Ordinary, None) | (Priority::Last, _) => self.injector.push(task),
        }
        if local.is_none_or(|local| local.len() + self.critical.len() + self.injector.len() > 1) {
            // A thread checks for work under this lock before it sleeps, so the wake-up cannot be
            // lost.
            let _lock = self.stopped.lock();
            self.work.notify_one();
        }
        Ok(())
    }

    /// Makes each thread exit when it next finds no work.
    pub fn stop(&self) {
        *self.stopped.lock() = true;
        self.work.notify_all();
    }

    fn start(self: &Arc<Self>) -> Result<()> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let queues: Vec<_> = iter::repeat_with(Worker::new_lifo).take(cores).collect();
        self.stealers.get_or_init(|| queues.iter().map(Worker::stealer).collect());
        for queue in queues {
            let pool = self.clone();
            let builder = thread::Builder::new().name("tl-pool".into());
            builder.spawn(move || pool.run(&queue)).map_err(tensorlane_base::no_thread)?;
        }
        Ok(())
    }

    fn run(&self, local: &LocalQueue) {
        let take = |from: &dyn Fn() -> Steal<Task>| {
            iter::repeat_with(from).find(|it| !it.is_retry())?.success()
        };
        let own = local.stealer();
        for turn in (0..ROUND).cycle() {
            let overdue = match ROUND - turn {
                1 => take(&|| self.injector.steal()),
                2 => take(&|| own.steal()),
                _ => None,
            };
            let next = overdue.or_else(|| take(&|| self.critical.steal())).or_else(|| local.pop());
            let Some(Task(task)) = next.or_else(|| self.steal_or_sleep()) else { return };
            task(Some(local));
        }
    }

    fn steal_or_sleep(&self) -> Option<Task> {
        let mut stopped = self.stopped.lock();
        loop {
            let others = self.stealers.get().into_iter().flatten().map(Stealer::steal);
            match self
                .critical
                .steal()
                .or_else(|| self.injector.steal())
                .or_else(|| others.collect())
            {
                Steal::Success(task) => return Some(task),
                Steal::Retry => {}
                Steal::Empty if *stopped => return None,
                Steal::Empty => self.work.wait(&mut stopped),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_critical_task_overtakes_those_that_were_queued_before_it() {
        let pool = Arc::new(Pool::default());
        let (tell, done) = mpsc::channel();
        // This thread is the pool's only one.
        pool.started.set(Ok(())).unwrap();
        let local = Worker::new_lifo();
        for (name, priority, local) in [
            ("shared", Priority::Ordinary, None),
            ("critical", Priority::Critical, None),
            ("own", Priority::Ordinary, Some(&local)),
        ] {
            let tell = tell.clone();
            pool.spawn(Task(Box::new(move |_| tell.send(name).unwrap())), priority, local).unwrap();
        }
        pool.stop();
        pool.run(&local);
        assert!(done.try_iter().eq(["critical", "own", "shared"]));
    }

    #[test]
    fn no_task_waits_for_all_the_critical_ones() {
        let pool = Arc::new(Pool::default());
        let (tell, done) = mpsc::channel();
        pool.started.set(Ok(())).unwrap();
        let local = Worker::new_lifo();
        let ordinary = [(true, Priority::Ordinary, None), (true, Priority::Ordinary, Some(&local))];
        for (is_ordinary, priority, local) in
            ordinary.into_iter().chain([(false, Priority::Critical, None); 100])
        {
            let tell = tell.clone();
            let task = Task(Box::new(move |_| tell.send(is_ordinary).unwrap()));
            pool.spawn(task, priority, local).unwrap();
        }
        pool.stop();
        pool.run(&local);
        assert_eq!(done.try_iter().take(ROUND).filter(|&it| it).count(), 2);
    }
}
