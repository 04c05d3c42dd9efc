//! Who hears the outcome of closing: the program, or else the exit status.
//!
//! A world that is dropped cannot tell whether its program is ending well or failing. Only the exit
//! status says. So it goes on serving in the background, and an exit with status 0 waits for that.

use std::process;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use tensorlane_base::{Context, Error, Rank, Result, Wait, complain};
use tensorlane_cluster::launcher;

use super::handle::Endpoint;

/// What takes the place of 0 when a tensor was not delivered.
const UNDELIVERED: i32 = 1;

/// How long a drop waits. Unless a receiver is late, that is enough for the world to be gone.
const GRACE: Duration = Duration::from_millis(500);

struct Worlds {
    /// Those whose closing nobody has been told the outcome of.
    unreported: Vec<Endpoint>,
    undelivered: Option<Undelivered>,
}

/// The first failure to deliver.
struct Undelivered {
    rank: Rank,
    error: Error,
    launcher: Option<String>,
}

static WORLDS: Mutex<Worlds> = Mutex::new(Worlds { unreported: Vec::new(), undelivered: None });
/// The process that `WORLDS` is of. In its forked child that may be locked for ever.
static PROCESS: AtomicU32 = AtomicU32::new(0);

impl Endpoint {
    /// Leaves the job. Tensors on offer are served until each is received or declined, its receiver
    /// has gone, or the `wait` of any `close` ends. The error says which were not delivered.
    pub fn close(&self, wait: Wait<'_>) -> Result<()> {
        self.check_origin()?;
        let report = self.serve_and_leave(wait);
        // Callbacks that outlast the wait go on, and are no part of the outcome.
        let _ = self.0.threads.callbacks.finish_within(wait);
        // The program is given the outcome, so the exit need not report it.
        WORLDS.lock().take(self);
        report.map_err(|error| self.blame(error))
    }

    /// Has an exit with status 0 close this first, unless something else has.
    pub fn close_at_exit(&self) {
        let mut worlds = WORLDS.lock();
        if PROCESS.swap(process::id(), Relaxed) != process::id() {
            std::mem::forget(std::mem::take(&mut worlds.unreported));
            worlds.undelivered = None;
            tensorlane_os::on_exit(close_before_exit);
        }
        worlds.unreported.push(self.clone());
    }

    /// As [`close_unattended`](Self::close_unattended), for a handle that is going out of scope. A
    /// forked child waits, since its `_exit` will not.
    pub fn close_on_drop(&self) {
        let is_last_chance = !thread::panicking() && tensorlane_os::is_forked_child();
        self.close_within(if is_last_chance { Duration::MAX } else { GRACE });
    }

    /// Closes with nobody to give the outcome to, in the background if that takes long. If a tensor
    /// is not delivered, that is printed and the process does not exit with 0.
    pub fn close_unattended(&self) {
        self.close_within(GRACE);
    }

    /// Prints that something was not delivered, and keeps the process from exiting with 0.
    pub fn report_undelivered(&self, error: Error) {
        WORLDS.lock().report(self, error);
    }

    fn close_within(&self, grace: Duration) {
        if self.is_inherited() {
            return;
        }
        let wait = Wait::within(grace);
        if self.serve(wait).is_ok() && self.close_and_report(wait).is_ok() {
            return;
        }
        // Handlers run in reverse, and a library that started since, such as CUDA, must outlast ours.
        tensorlane_os::on_exit(close_before_exit);
        let endpoint = self.clone();
        let builder = thread::Builder::new().name("tl-close".into());
        // With no thread the service thread still serves, and the exit does the rest.
        let _ = builder.spawn(move || endpoint.close_and_report(Wait::FOREVER));
    }

    /// Fails if callbacks are still running when `for_callbacks` ends. The world then stays unreported.
    fn close_and_report(&self, for_callbacks: Wait<'_>) -> Result<()> {
        let report = self.serve_and_leave(Wait::FOREVER);
        self.0.threads.callbacks.finish_within(for_callbacks)?;
        self.report(report);
        Ok(())
    }

    /// The wait for callbacks has a bound here, since one that calls `exit` waits for this very exit.
    fn close_in_exit(&self) {
        let report = self.serve_and_leave(Wait::FOREVER);
        let wait = Wait::within(self.settings().peer_timeout);
        let finished = self.0.threads.callbacks.finish_within(wait);
        self.report(report.and(finished.context(|| "waiting at exit for a callback to return")));
    }

    fn report(&self, outcome: Result<()>) {
        let mut worlds = WORLDS.lock();
        if let (Some(_), Err(error)) = (worlds.take(self), outcome) {
            worlds.report(self, error);
        }
    }
}

impl Worlds {
    fn report(&mut self, endpoint: &Endpoint, error: Error) {
        let rank = endpoint.rank();
        complain(format_args!("rank {rank}: {error}"));
        let launcher = endpoint.0.launcher.lock().take();
        self.undelivered.get_or_insert(Undelivered { rank, error, launcher });
    }

    fn take(&mut self, endpoint: &Endpoint) -> Option<Endpoint> {
        let place = self.unreported.iter().position(|it| Arc::ptr_eq(&it.0, &endpoint.0))?;
        Some(self.unreported.swap_remove(place))
    }
}

/// Gives the status with which to exit in place of `status`. If that is 0, this first closes every
/// world of the process, and so waits for their receivers.
pub fn close_before_exit(status: i32) -> i32 {
    if status != 0 || PROCESS.load(Relaxed) != process::id() {
        return status;
    }
    let close_all = || {
        let all = WORLDS.lock().unreported.clone();
        // A rank may be waiting on one of them before it receives from another.
        all.iter().for_each(Endpoint::begin_close);
        all.iter().for_each(Endpoint::close_in_exit);
    };
    WORLDS.lock().unreported.iter().for_each(|it| it.0.threads.callbacks.note_exit());
    if !WORLDS.lock().unreported.is_empty() {
        // The exiting thread has lost its thread-local data by now.
        match thread::Builder::new().name("tl-close".into()).spawn(close_all) {
            Ok(thread) => drop(thread.join()),
            Err(_) => close_all(),
        }
    }
    let Some(Undelivered { rank, error, launcher }) = WORLDS.lock().undelivered.take() else {
        return 0;
    };
    // The receiver may have left because it failed, and then that is what the launcher reports.
    launcher.inspect(|to| launcher::blame(to, rank, &error));
    UNDELIVERED
}

/// Waits for the worlds that are closing in the background, whose ports a new one may need.
pub(super) fn await_closing_worlds(wait: Wait<'_>) {
    if PROCESS.load(Relaxed) != process::id() {
        return;
    }
    let all = WORLDS.lock().unreported.clone();
    let settled = all.iter().filter(|it| it.is_closed() && it.serve(wait).is_ok());
    // Ports are free before callbacks have run, so those are not waited for.
    settled.for_each(|it| drop(it.close_and_report(Wait::within(Duration::ZERO))));
}
