//! Calls that let go of the interpreter, and still answer its signals.

use std::cell::RefCell;

use pyo3::prelude::*;
use tensorlane::binding::WaitOptions;
use tensorlane_base::{Cancel, Result, error, polled_cancel};

use crate::arguments::Timeout;
use crate::errors::OrRaise;
use crate::owners::release_due;

thread_local! {
    /// Only the main thread runs signal handlers, so only it has one.
    static INTERRUPT: RefCell<Option<Cancel>> = RefCell::new(new_interrupt());
    /// What a handler has raised.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

fn new_interrupt() -> Option<Cancel> {
    let is_main = rustix::thread::gettid() == rustix::process::getpid();
    is_main.then(|| polled_cancel(run_handlers))
}

fn run_handlers() -> Result<()> {
    Python::attach(|py| py.check_signals()).map_err(|raised| {
        RAISED.set(Some(raised));
        error!(Cancelled, "interrupted")
    })
}

/// Runs `call` while other threads run. Its waits end after `timeout`, or when a signal handler raises.
#[inline]
pub fn wait<T: Send>(
    py: Python<'_>,
    timeout: Option<Timeout>,
    call: impl FnOnce(WaitOptions) -> Result<T> + Send,
) -> PyResult<T> {
    let options = WaitOptions {
        timeout: timeout.map(|it| it.0),
        cancel: INTERRUPT.with_borrow(Clone::clone),
    };
    let outcome = py.detach(|| call(options));
    if let Some(raised) = RAISED.take() {
        INTERRUPT.set(new_interrupt());
        return Err(raised);
    }
    release_due(py);
    outcome.or_raise()
}
