//! `Pending`.

use std::cell::{RefCell, RefMut};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorlane::binding::{self, Completion, Receipt, Request, Results};
use tensorlane::{Group, World};
use tensorlane_base::{Error, Rank, Result, Wait, error};

use crate::arguments::Timeout;
use crate::array::Array;
use crate::collective::Call;
use crate::errors::{OrRaise, exception};
use crate::received::{Transferred, give_back};
use crate::{callbacks, waiting};

/// A send, a receive or a collective that goes on while the program does something else. Dropping a receive
/// cancels it, and it has then consumed nothing. Under asyncio it can be awaited.
#[pyclass(frozen, module = "tensorlane")]
pub struct Pending {
    receive: Option<Receive>,
    pub completion: Completion,
    /// A signal handler may come for it while its own thread has it.
    state: ReentrantMutex<RefCell<State>>,
}

/// What only a receive has.
pub struct Receive {
    /// Where its result can be given back.
    pub world: World,
    pub name: Box<str>,
    /// Whether its result comes in a tuple, after its source.
    pub gives_source: bool,
}

/// Keeps a function to call when a `Pending` ends.
#[pyclass(frozen, module = "tensorlane")]
pub struct Subscription(
    #[expect(dead_code, reason = "it is kept to be dropped")] binding::Subscription,
);

/// The host array that a receive goes into, and its destination as the caller gave it.
type Destination = (Option<Array>, Py<PyAny>);

enum State {
    /// The request drops before the destination does.
    Going(Box<Request<Transferred>>, Option<Box<Destination>>),
    Collective(Box<Request<Results>>, Arc<Call>, Group),
    Ended {
        result: Py<PyAny>,
        /// If it is a receive.
        receipt: Option<Receipt>,
        /// An interrupt may keep `wait` from returning the result.
        is_returned: bool,
    },
    Failed(Error),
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
    exception(error!(FailedPrecondition, "this transfer is being waited for already"))
}

type Locked<'a> = ReentrantMutexGuard<'a, RefCell<State>>;

/// About how long a thread takes to put a result in its place.
const HANDOVER: Duration = Duration::from_micros(50);

fn borrow<'a>(state: &'a Locked<'_>) -> PyResult<RefMut<'a, State>> {
    state.try_borrow_mut().map_err(|_| busy())
}

impl Pending {
    pub fn of_transfer(
        request: Request<Transferred>,
        receive: Option<Receive>,
        into: Option<Destination>,
    ) -> Self {
        let completion = request.completion().clone();
        let state = State::Going(Box::new(request), into.map(Box::new));
        Self { receive, completion, state: ReentrantMutex::new(state.into()) }
    }

    pub fn of_collective(request: Request<Results>, call: Arc<Call>, group: Group) -> Self {
        let completion = request.completion().clone();
        let state = State::Collective(Box::new(request), call, group);
        Self { receive: None, completion, state: ReentrantMutex::new(state.into()) }
    }

    /// Another thread has the state only while it waits, so this waits for the same end.
    fn lock(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Locked<'_>> {
        loop {
            if let Some(state) = self.state.try_lock() {
                return Ok(state);
            }
            waiting::wait(py, timeout, |options| {
                if self.completion.has_ended() {
                    thread::sleep(HANDOVER);
                }
                Completion::wait_any(&[&self.completion], options.start())
            })?;
        }
    }

    /// Gives the state to `action`, unless something is waiting with it.
    fn if_idle<T>(&self, action: impl FnOnce(&mut State) -> PyResult<T>) -> PyResult<T> {
        action(&mut *borrow(&self.state.try_lock().ok_or_else(busy)?)?)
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
                if let Some(Receive { world, name, .. }) = &self.receive {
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
        py.detach(|| {
            let state = self.state.try_lock();
            match state.as_ref().and_then(|it| it.try_borrow().ok()).as_deref() {
                Some(State::Going(request, _)) => request.is_ready(),
                Some(State::Collective(request, ..)) => request.is_ready(),
                _ => self.completion.has_ended(),
            }
        })
    }

    /// Waits for it, and gives what the call that does wait would. After a timeout or an interrupt it is still going on.
    #[pyo3(signature = (timeout=None))]
    pub fn wait(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        let locked = self.lock(py, timeout)?;
        let state = &mut *borrow(&locked)?;
        if let State::Collective(request, call, group) = state {
            let (waited, ended) = wait_for(py, request, timeout);
            match ended {
                Some(Ok(results)) => {
                    let result = call.result(py, group, results)?;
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
                Some(Ok(transferred)) => {
                    let receipt = transferred.receipt().or(request.receipt());
                    let result = transferred.into_object(py, into.take().map(|it| it.1))?;
                    *state = State::Ended { result, receipt, is_returned: false };
                }
                Some(Err(error)) => *state = State::Failed(error),
                None => {}
            }
            waited.and_then(|()| py.check_signals())?;
        }
        match state {
            State::Ended { result, receipt, is_returned } => {
                *is_returned = true;
                match receipt.filter(|_| self.receive.as_ref().is_some_and(|it| it.gives_source)) {
                    Some(receipt) => (receipt.source, &*result).into_py_any(py),
                    None => Ok(result.clone_ref(py)),
                }
            }
            State::Failed(error) => Err(exception(error.clone())),
            State::Going(..) | State::Collective(..) => {
                unreachable!("a wait that leaves it going on has raised")
            }
        }
    }

    /// Has `callback(pending)` run when it ends, on the world's thread for callbacks. Its `wait` then returns at once,
    /// or raises. Until then it is kept, so a receive goes on though the program drops it.
    fn on_completion(this: Py<Self>, callback: Bound<'_, PyAny>) -> PyResult<()> {
        let py = callback.py();
        if !callback.is_callable() {
            let kind = callback.get_type().name()?;
            return Err(PyTypeError::new_err(format!("callback must be a function, not {kind}")));
        }
        let completion = this.get().completion.clone();
        let callback = callback.unbind();
        let run = move |py: Python<'_>| {
            // The result is taken first, since the callback may use its `out` and never ask.
            drop(this.get().wait(py, None));
            if let Err(error) = callback.call1(py, (this,)) {
                error.write_unraisable(py, Some(callback.bind(py)));
            }
        };
        py.detach(|| callbacks::on_end(&completion, run)).or_raise()
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let awaiting = this.py().import("tensorlane._awaiting")?;
        awaiting.call_method1("result", (this,))?.call_method0("__await__")
    }

    /// Has `wake()` called on another thread when it ends, unless it has ended already.
    fn _subscribe(&self, wake: Py<PyAny>) -> PyResult<Subscription> {
        let waker = callbacks::waker(wake);
        self.completion.subscribe(&waker, Wait::FOREVER).map(Subscription).or_raise()
    }

    /// Gives it up if it is a receive whose result nobody has had, and for which no thread is waiting.
    fn _cancel_receive(&self, py: Python<'_>) {
        let cancel = |state: &mut State| {
            let is_returned = matches!(state, State::Ended { is_returned: true, .. });
            if self.receive.is_some() && !is_returned && self.give_up(py, state)? {
                *state = State::Failed(error!(
                    Cancelled,
                    "the receive was cancelled along with a task that awaited it, and has consumed \
                     nothing; to keep one going, await asyncio.shield(pending)"
                ));
            }
            Ok(())
        };
        drop(self.if_idle(cancel));
    }

    /// The rank that sent what `wait` has given.
    fn _source(&self) -> PyResult<Option<Rank>> {
        self.if_idle(|state| match state {
            State::Ended { receipt: Some(receipt), is_returned: true, .. } => {
                Ok(Some(receipt.source))
            }
            _ => Ok(None),
        })
    }

    /// Gives a receive up, even if `wait` has returned, so that it has consumed nothing. Says false
    /// if it had failed.
    fn _cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.if_idle(|state| self.give_up(py, state))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let locked = self.state.lock();
        let state = &mut *locked.borrow_mut();
        if !matches!(state, State::Ended { is_returned: true, .. }) {
            Python::try_attach(|py| drop(self.give_up(py, state)));
        }
    }
}
