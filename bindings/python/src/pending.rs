//! `Pending`, and the results of receives.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyList;
use tensorlane::binding::{Receipt, Request, Results};
use tensorlane::{Tensor, World};
use tensorlane_base::{Error, Rank, Result, error};

use crate::arguments::Timeout;
use crate::array::Array;
use crate::collective::Call;
use crate::errors::{OrRaise, exception};
use crate::tensor::Output;
use crate::waiting;

/// A send, a receive or a collective that goes on while the program does something else. Dropping a receive
/// cancels it, and it has then consumed nothing.
#[pyclass(frozen, module = "tensorlane")]
pub struct Pending {
    /// Where a receive's result can be given back.
    origin: Option<(World, Box<str>)>,
    state: Mutex<State>,
}

/// The array that a receive goes into, and that as the caller gave it.
type Destination = (Array, Py<PyAny>);

enum State {
    /// The request ends in a tensor if it is a receive with no destination. It drops before that does.
    Going(Box<Request<Option<Tensor>>>, Option<Box<Destination>>),
    /// With this member's index.
    Collective(Box<Request<Results>>, Arc<Call>, usize),
    Ended {
        result: Py<PyAny>,
        /// If it is a receive.
        receipt: Option<Receipt>,
        /// An interrupt may keep `wait` from returning the result.
        is_returned: bool,
    },
    Failed(Error),
}

/// What a transfer gives the program: a new tensor, its own array, or None.
#[inline]
pub fn received_object(
    py: Python<'_>,
    tensor: Option<Tensor>,
    out: Option<Py<PyAny>>,
) -> PyResult<Py<PyAny>> {
    match tensor {
        Some(tensor) => Output::of(tensor).or_raise()?.into_object(py),
        None => Ok(out.unwrap_or_else(|| py.None())),
    }
}

/// Leaves a copy of what a receive has given for the next receive of `name`.
#[cold]
pub fn give_back(
    world: &World,
    name: &str,
    receipt: Receipt,
    result: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let py = result.py();
    if let Ok(strings) = result.cast::<PyList>() {
        let strings: Vec<Vec<u8>> = strings.extract()?;
        let tensor = Tensor::from_strings([strings.len()], &strings).or_raise()?;
        py.detach(|| world.give_back(name, receipt, (&tensor).into()));
    } else {
        let array = Array::of(result)?;
        py.detach(|| world.give_back(name, receipt, (&array.elements).into()));
    }
    Ok(())
}

/// What the wait raised, and the request's outcome if it has ended.
fn wait_for<T>(
    py: Python<'_>,
    request: &mut Request<T>,
    timeout: Option<Timeout>,
) -> (PyResult<()>, Option<Result<T>>)
where
    T: Send,
{
    let mut ended = None;
    let waited = waiting::wait(py, timeout, |options| {
        match request.wait(options.start()) {
            Err(error) if request.is_going_on() => return Err(error),
            outcome => ended = Some(outcome),
        }
        Ok(())
    });
    (waited, ended)
}

fn busy() -> PyErr {
    exception(error!(FailedPrecondition, "another thread is waiting for this transfer"))
}

impl Pending {
    pub fn new(
        world: &World,
        name: &str,
        request: Request<Option<Tensor>>,
        into: Option<Destination>,
    ) -> Self {
        let state = Mutex::new(State::Going(Box::new(request), into.map(Box::new)));
        Self { origin: Some((world.clone(), name.into())), state }
    }

    pub fn of_collective(request: Request<Results>, call: Arc<Call>, index: usize) -> Self {
        Self { origin: None, state: Mutex::new(State::Collective(Box::new(request), call, index)) }
    }

    /// Gives the transfer up, or its result back. Says false if it had failed or is a finished send.
    fn give_up(&self, py: Python<'_>, state: &mut State) -> PyResult<bool> {
        if matches!(state, State::Failed(_) | State::Ended { receipt: None, .. }) {
            return Ok(false);
        }
        match std::mem::replace(
            state,
            State::Failed(error!(Cancelled, "the transfer was given up")),
        ) {
            // This may wait for a read that is landing in the caller's array.
            State::Going(request, _into) => py.detach(|| drop(request)),
            // It goes on. Letting go of its arrays needs the interpreter, which progress must not wait for.
            State::Collective(request, call, _) => {
                py.detach(|| drop(request.on_completion(move |_| drop(call))));
            }
            State::Ended { result, receipt: Some(receipt), .. } => {
                if let Some((world, name)) = &self.origin {
                    give_back(world, name, receipt, result.bind(py))?;
                }
            }
            _ => {}
        }
        Ok(true)
    }
}

#[pymethods]
impl Pending {
    /// Whether `wait` would return at once.
    fn is_ready(&self, py: Python<'_>) -> bool {
        py.detach(|| match self.state.try_lock().as_deref() {
            Some(State::Going(request, _)) => request.is_ready(),
            Some(State::Collective(request, ..)) => request.is_ready(),
            state => state.is_some(),
        })
    }

    /// Waits for it, and gives what the call that does wait would. After a timeout or an interrupt it is still going on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        let state = &mut *self.state.try_lock().ok_or_else(busy)?;
        if let State::Collective(request, call, index) = state {
            let (waited, ended) = wait_for(py, request, timeout);
            match ended {
                Some(Ok(results)) => {
                    let result = call.result(py, *index, results)?;
                    *state = State::Ended { result, receipt: None, is_returned: false };
                }
                Some(Err(error)) => *state = State::Failed(error),
                None => {}
            }
            waited?;
        }
        if let State::Going(request, into) = state {
            let (waited, ended) = wait_for(py, request, timeout);
            match ended {
                Some(Ok(tensor)) => {
                    let result = received_object(py, tensor, into.take().map(|it| it.1))?;
                    *state =
                        State::Ended { result, receipt: request.receipt(), is_returned: false };
                }
                Some(Err(error)) => *state = State::Failed(error),
                None => {}
            }
            waited.and_then(|()| py.check_signals())?;
        }
        match state {
            State::Ended { result, is_returned, .. } => {
                *is_returned = true;
                Ok(result.clone_ref(py))
            }
            State::Failed(error) => Err(exception(error.clone())),
            State::Going(..) | State::Collective(..) => {
                unreachable!("a wait that leaves it going on has raised")
            }
        }
    }

    /// The rank that sent what `wait` has given.
    fn _source(&self) -> PyResult<Option<Rank>> {
        Ok(match *self.state.try_lock().ok_or_else(busy)? {
            State::Ended { receipt: Some(receipt), is_returned: true, .. } => Some(receipt.source),
            _ => None,
        })
    }

    /// Gives a receive up, even if `wait` has returned, so that it has consumed nothing. Says false
    /// if it had failed.
    fn _cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.give_up(py, &mut *self.state.try_lock().ok_or_else(busy)?)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let state = &mut *self.state.lock();
        if !matches!(state, State::Ended { is_returned: true, .. }) {
            Python::try_attach(|py| drop(self.give_up(py, state)));
        }
    }
}
