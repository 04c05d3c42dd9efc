//! Receives into arrays, and `Pending`.

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorlane_base::{Result, Wait, error};
use tensorlane_rendezvous_rdma::{self as rendezvous, Delivery, Endpoint, Key, Take};
use tensorlane_tensor::{BufferMut, raw};

use crate::arguments::Timeout;
use crate::array::Array;
use crate::errors::exception;
use crate::memory::Loan;
use crate::tensor::Output;
use crate::waiting;

pub enum Transfer {
    Send(rendezvous::Pending<()>),
    /// Into new memory.
    New(rendezvous::Pending<tensorlane::Tensor>),
    /// In place if it can be, and then copied into the array.
    Copied(rendezvous::Pending<Delivery>),
    /// Into new memory, and then copied into the array.
    Staged(rendezvous::Pending<BufferMut>),
    /// Straight into the array.
    Direct(
        rendezvous::Pending<BufferMut>,
        #[allow(dead_code, reason = "it is kept to be dropped")] Loan,
    ),
}

impl Transfer {
    /// One that `is_awaited` at once may hold the sender's memory until then. Any other must not: its
    /// caller may first wait for something that the sender does only after the release.
    pub fn receive(
        endpoint: &Endpoint,
        key: Key<'_>,
        into: Option<&Array>,
        is_awaited: bool,
    ) -> Result<Self> {
        let Some(into) = into else { return endpoint.start_recv(key, Take::Copy).map(Self::New) };
        let (dtype, shape) = (into.dtype, into.shape.clone());
        match into.share(endpoint).map(|it| it.lend(endpoint)) {
            Some((buffer, loan)) => {
                Ok(Self::Direct(endpoint.start_recv_over(key, dtype, shape, buffer)?, loan))
            }
            None if is_awaited => endpoint.start_recv_like(key, dtype, shape).map(Self::Copied),
            None => {
                let stage = BufferMut::new(endpoint, into.len)?;
                endpoint.start_recv_over(key, dtype, shape, stage).map(Self::Staged)
            }
        }
    }

    /// If `wait` ends first it goes on, unless it `is_last`. Gives what came, if that is not in `into`.
    pub fn wait(
        &mut self,
        endpoint: &Endpoint,
        into: Option<&mut Array>,
        wait: Wait<'_>,
        is_last: bool,
    ) -> Result<Option<Output>> {
        fn end<T>(it: &mut rendezvous::Pending<T>, wait: Wait<'_>, is_last: bool) -> Result<T> {
            if is_last { it.conclude(wait) } else { it.wait(wait) }
        }
        match self {
            Self::Send(it) => end(it, wait, is_last)?,
            Self::Direct(it, _) => drop(end(it, wait, is_last)?),
            Self::Staged(it) => {
                let stage = end(it, wait, is_last)?;
                into.into_iter().for_each(|array| array.unpack(&stage));
            }
            Self::New(it) => return Output::of(end(it, wait, is_last)?, endpoint).map(Some),
            Self::Copied(it) => {
                let tensor = end(it, wait, is_last)?.on_host(wait)?;
                into.into_iter().for_each(|array| array.unpack(raw::buffer(&tensor)));
            }
        }
        Ok(None)
    }

    /// Whether it has not been taken, and whether it can be at once.
    fn state(&self) -> (bool, bool) {
        match self {
            Self::Send(it) => (it.is_going_on(), it.is_ready()),
            Self::Staged(it) | Self::Direct(it, _) => (it.is_going_on(), it.is_ready()),
            Self::New(it) => (it.is_going_on(), it.is_ready()),
            Self::Copied(it) => (it.is_going_on(), it.is_ready()),
        }
    }
}

/// A send or a receive that goes on while the program does something else. Dropping a receive cancels it.
#[pyclass(frozen, module = "tensorlane")]
pub struct Pending {
    endpoint: Endpoint,
    state: Mutex<State>,
}

/// The array that a receive goes into, and that as the caller gave it.
type Destination = (Array, Py<PyAny>);

enum State {
    Going(Box<(Transfer, Option<Destination>)>),
    Ended(Result<Py<PyAny>>),
}

impl Pending {
    pub fn new(endpoint: &Endpoint, transfer: Transfer, into: Option<Destination>) -> Self {
        Self {
            endpoint: endpoint.clone(),
            state: Mutex::new(State::Going(Box::new((transfer, into)))),
        }
    }
}

#[pymethods]
impl Pending {
    /// Whether `wait` would return at once.
    fn is_ready(&self, py: Python<'_>) -> bool {
        py.detach(|| match self.state.try_lock().as_deref() {
            Some(State::Going(going)) => going.0.state().1,
            state => state.is_some(),
        })
    }

    /// Waits for it, and gives what `recv` would. After a timeout or an interrupt it is still going on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        let busy =
            || exception(error!(FailedPrecondition, "another thread is waiting for this transfer"));
        let state = &mut *self.state.try_lock().ok_or_else(busy)?;
        if let State::Going(going) = state {
            let ((transfer, into), mut ended) = (&mut **going, None);
            let waited = waiting::wait(py, timeout, |wait| {
                match transfer.wait(&self.endpoint, into.as_mut().map(|it| &mut it.0), wait, false)
                {
                    Err(error) if transfer.state().0 => return Err(error),
                    outcome => ended = Some(outcome),
                }
                Ok(())
            });
            if let Some(outcome) = ended {
                let given = into.as_ref().map_or_else(|| py.None(), |it| it.1.clone_ref(py));
                *state = State::Ended(match outcome {
                    Ok(output) => Ok(output.map_or(Ok(given), |it| it.into_object(py))?),
                    Err(error) => Err(error),
                });
            }
            waited?;
        }
        match state {
            State::Ended(outcome) => {
                outcome.as_ref().map(|it| it.clone_ref(py)).map_err(|it| exception(it.clone()))
            }
            State::Going(_) => unreachable!("a wait that succeeds ends it"),
        }
    }
}
