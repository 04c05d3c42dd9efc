//! `Pending`.

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensorlane_base::{Error, Rank, error};
use tensorlane_rendezvous_rdma::{Endpoint, Receipt};

use crate::arguments::Timeout;
use crate::array::Array;
use crate::errors::exception;
use crate::transfers::{Arrival, Transfer, give_back};
use crate::waiting;

/// A send or a receive that goes on while the program does something else. Dropping a receive cancels
/// it, and it has then consumed nothing.
#[pyclass(frozen, module = "tensorlane")]
pub struct Pending {
    endpoint: Endpoint,
    name: Box<str>,
    state: Mutex<State>,
}

/// The array that a receive goes into, and that as the caller gave it.
type Destination = (Array, Py<PyAny>);

enum State {
    Going(Box<Going>),
    /// With a receipt if it is a receive.
    Ended(Py<PyAny>, Option<Receipt>),
    Failed(Error),
}

struct Going {
    /// `None` once it has succeeded. An interrupt may still keep `wait` from returning.
    transfer: Option<Transfer>,
    arrival: Option<Arrival>,
    into: Option<Destination>,
}

impl Pending {
    pub fn new(
        endpoint: &Endpoint,
        name: &str,
        transfer: Transfer,
        into: Option<Destination>,
    ) -> Self {
        let going = Going { transfer: Some(transfer), arrival: None, into };
        Self {
            endpoint: endpoint.clone(),
            name: name.into(),
            state: Mutex::new(State::Going(Box::new(going))),
        }
    }
}

impl Going {
    /// This may wait for a read that is landing in the caller's array, so other threads run meanwhile.
    fn give_up(&mut self, py: Python<'_>, endpoint: &Endpoint, name: &str) {
        py.detach(|| {
            self.transfer = None;
            if let Some(arrival) = self.arrival.take() {
                arrival.give_back(endpoint, name, self.into.as_ref().map(|it| &it.0));
            }
        });
    }
}

fn busy() -> PyErr {
    exception(error!(FailedPrecondition, "another thread is waiting for this transfer"))
}

#[pymethods]
impl Pending {
    /// Whether `wait` would return at once.
    fn is_ready(&self, py: Python<'_>) -> bool {
        py.detach(|| match self.state.try_lock().as_deref() {
            Some(State::Going(going)) => going.transfer.as_ref().is_none_or(Transfer::is_ready),
            state => state.is_some(),
        })
    }

    /// Waits for it, and gives what `recv` would. After a timeout or an interrupt it is still going on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Py<PyAny>> {
        let state = &mut *self.state.try_lock().ok_or_else(busy)?;
        let going = match state {
            State::Going(going) => going,
            State::Ended(result, _) => return Ok(result.clone_ref(py)),
            State::Failed(error) => return Err(exception(error.clone())),
        };
        let mut failure = None;
        let waited = waiting::wait(py, timeout, |wait| {
            let Some(transfer) = &mut going.transfer else { return Ok(()) };
            match transfer.wait(going.into.as_mut().map(|it| &mut it.0), wait, false) {
                Ok(arrival) => going.arrival = arrival,
                Err(error) if transfer.is_going_on() => return Err(error),
                Err(error) => failure = Some(error),
            }
            going.transfer = None;
            failure.clone().map_or(Ok(()), Err)
        });
        if let Some(error) = failure {
            *state = State::Failed(error);
            return waited.map(|()| py.None());
        }
        waited.and_then(|()| py.check_signals())?;
        let receipt = going.arrival.as_ref().map(|it| it.receipt);
        let new = going.arrival.take().map(|it| it.into_object(py)).transpose()?.flatten();
        let result = new.or(going.into.take().map(|it| it.1)).unwrap_or_else(|| py.None());
        *state = State::Ended(result.clone_ref(py), receipt);
        Ok(result)
    }

    /// The rank that sent what `wait` has given.
    fn _source(&self) -> PyResult<Option<Rank>> {
        let state = self.state.try_lock().ok_or_else(busy)?;
        Ok(if let State::Ended(_, receipt) = *state { receipt.map(|it| it.source) } else { None })
    }

    /// Gives a receive up, even if `wait` has returned, so that it has consumed nothing. Says false
    /// if it had failed.
    fn _cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let state = &mut *self.state.try_lock().ok_or_else(busy)?;
        match state {
            State::Going(going) => going.give_up(py, &self.endpoint, &self.name),
            State::Ended(result, Some(receipt)) => {
                give_back(&self.endpoint, &self.name, *receipt, result.bind(py))?
            }
            _ => return Ok(false),
        }
        *state = State::Failed(error!(Cancelled, "the transfer was given up"));
        Ok(true)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let State::Going(going) = self.state.get_mut() {
            Python::try_attach(|py| going.give_up(py, &self.endpoint, &self.name));
        }
    }
}
