//! Calls that let go of the interpreter, and still answer its signals.

use std::cell::RefCell;

use pyo3::prelude::*;
use tensorlane_base::{Cancel, Result, Wait, error, polled_cancel};

use crate::arguments::Timeout;
use crate::errors::OrRaise;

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

/// Runs `call` while other threads run. It is given what a signal handler that raises will throw.
#[inline]
pub fn interruptible<T: Send>(
    py: Python<'_>,
    call: impl FnOnce(Option<&Cancel>) -> Result<T> + Send,
) -> PyResult<T> {
    let interrupt = INTERRUPT.with_borrow(Clone::clone);
    let outcome = py.detach(|| call(interrupt.as_ref()));
    if interrupt.is_some_and(|it| it.is_cancelled()) {
        INTERRUPT.set(new_interrupt());
        RAISED.take().map_or(Ok(()), Err)?;
    }
    outcome.or_raise()
}

#[inline]
pub fn wait<T: Send>(
    py: Python<'_>,
    timeout: Option<Timeout>,
    call: impl FnOnce(Wait<'_>) -> Result<T> + Send,
) -> PyResult<T> {
    interruptible(py, |interrupt| call(Wait::new(timeout.map(|it| it.0), interrupt)))
}
