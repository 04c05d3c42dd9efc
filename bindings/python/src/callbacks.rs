//! Running Python code on the library's threads.
//!
//! An interpreter that is finalising kills a thread that asks for it, and on one of ours that aborts the process.
//! So the exit first waits for the code that is running or due, and none runs after that.

use std::collections::HashMap;
use std::process;
use std::sync::{Arc, LazyLock};
use std::task::{Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;
use tensorlane::binding::Completion;
use tensorlane_base::Result;

#[derive(Default)]
struct Callbacks {
    process: u32,
    /// What each callback that has not returned is for. A waker that is running has `None`.
    owed: HashMap<u64, Option<Completion>>,
    last_id: u64,
    is_exiting: bool,
}

impl Callbacks {
    /// A forked child starts afresh, since it has none of its parent's threads.
    fn lock() -> MutexGuard<'static, Self> {
        static CALLBACKS: LazyLock<Mutex<Callbacks>> = LazyLock::new(Mutex::default);
        let mut callbacks = CALLBACKS.lock();
        if callbacks.process != process::id() {
            let fresh = Self { process: process::id(), ..Self::default() };
            std::mem::forget(std::mem::replace(&mut *callbacks, fresh));
        }
        callbacks
    }
}

/// One entry of [`Callbacks::owed`].
struct Owed(u64);

impl Owed {
    fn new(completion: Option<Completion>) -> Self {
        let mut callbacks = Callbacks::lock();
        callbacks.last_id += 1;
        let id = callbacks.last_id;
        callbacks.owed.insert(id, completion);
        Self(id)
    }

    fn run(self, code: impl FnOnce(Python<'_>)) {
        let is_exiting = Callbacks::lock().is_exiting;
        if !is_exiting {
            Python::try_attach(code);
        }
    }
}

impl Drop for Owed {
    fn drop(&mut self) {
        let removed = Callbacks::lock().owed.remove(&self.0);
        drop(removed);
    }
}

/// Has `code` run on the world's thread for callbacks, once `completion` has ended.
pub fn on_end(
    completion: &Completion,
    code: impl FnOnce(Python<'_>) + Send + 'static,
) -> Result<()> {
    let owed = Owed::new(Some(completion.clone()));
    completion.on_end(|| owed.run(code))
}

/// An object that the library lets go of on any thread, with no lock held. It is released at once.
pub struct Kept(Option<Py<PyAny>>);

impl Kept {
    pub fn new(object: Py<PyAny>) -> Self {
        Self(Some(object))
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        Owed::new(None).run(|_| drop(self.0.take()));
    }
}

/// A waker that calls `function()`.
pub fn waker(function: Py<PyAny>) -> Waker {
    struct Caller(Py<PyAny>);

    impl Wake for Caller {
        fn wake(self: Arc<Self>) {
            Owed::new(None).run(|py| {
                if let Err(error) = self.0.call0(py) {
                    error.write_unraisable(py, None);
                }
            });
        }
    }

    Arc::new(Caller(function)).into()
}

/// Waits until no callback is running or due, and lets none start after that. Says false if `timeout` ends first.
pub fn finish(timeout: Duration) -> bool {
    let start = Instant::now();
    loop {
        let mut callbacks = Callbacks::lock();
        if !callbacks.owed.values().any(|it| it.as_ref().is_none_or(Completion::has_ended)) {
            callbacks.is_exiting = true;
            return true;
        }
        drop(callbacks);
        if start.elapsed() >= timeout {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
}
