//! The join deadline, and the waits that it bounds while a rank looks for rank 0.

use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Duration;

use tensorlane_base::{Error, Result, Settings, Wait, bail, error, unparker};
use tensorlane_os::limits::explain_thread;

/// The longest pause when polling something that cannot wake this thread.
const MAX_PAUSE: Duration = Duration::from_millis(50);

/// Pauses that double up to a limit.
pub fn backoff() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(Duration::from_millis(1)), |&it| Some(MAX_PAUSE.min(it * 2)))
}

#[derive(Clone, Copy)]
pub struct Deadline<'a> {
    wait: Wait<'a>,
    /// The setting that the timeout came from, for error messages.
    source: &'static str,
}

impl<'a> Deadline<'a> {
    pub fn new(settings: &Settings, wait: Wait<'a>) -> Self {
        Self { wait: wait.or_within(settings.join_timeout), source: settings.join_timeout_source }
    }

    /// Fails if joining was cancelled or has timed out. `late` builds the timeout error from the
    /// text "in time (SETTING)".
    pub fn check(&self, late: impl FnOnce(String) -> Error) -> Result<()> {
        self.wait.poll();
        self.wait.check_cancel()?;
        self.wait.check().map(drop).map_err(|_| late(format!("in time ({})", self.source)))
    }

    /// Polls `look` until it returns what rank 0 has published. `hint` is appended to the timeout
    /// error.
    pub fn await_root<T>(
        &self,
        hint: &str,
        mut look: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let late = |it| error!(DeadlineExceeded, "rank 0 did not join {it}{hint}").caused_by(0);
        let mut backoff = backoff();
        loop {
            if let Some(found) = look()? {
                return Ok(found);
            }
            self.check(late)?;
            thread::sleep(backoff.next().unwrap_or(MAX_PAUSE));
        }
    }

    /// Runs `call` on a thread that is abandoned at the deadline, because PMI and PMIx calls have
    /// no timeout.
    pub fn run_on_thread<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (finished, outcome) = mpsc::channel();
        let waker = unparker();
        let _watch = self.wait.watch(|| waker.clone());
        let thread = thread::Builder::new().name("tl-launcher".into());
        let started = thread.spawn(move || {
            let _ = finished.send(call());
            waker.wake();
        });
        started.map_err(explain_thread)?;
        loop {
            match outcome.try_recv() {
                Ok(result) => return result,
                Err(TryRecvError::Disconnected) => {
                    bail!(Internal, "the launcher's thread has ended")
                }
                Err(TryRecvError::Empty) => {}
            }
            self.check(|it| error!(DeadlineExceeded, "some rank did not join {it}"))?;
            // The next `check` reports a timeout or a cancellation.
            let _ = self.wait.park();
        }
    }
}
