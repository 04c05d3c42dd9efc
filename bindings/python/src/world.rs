//! `World`.

use std::cell::Cell;
use std::collections::BTreeMap;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use tensorlane_base::{Result, error};
use tensorlane_collective::Groups;
use tensorlane_rendezvous_rdma::{Endpoint, Key, Version};
use tensorlane_tensor::{Allocator, Shape, raw};

use crate::arguments::{Count, Timeout, counts, items};
use crate::array::Array;
use crate::dtypes;
use crate::errors::invalid;
use crate::group::Group;
use crate::pending::Pending;
use crate::published::PublishedSet;
use crate::tensor::Tensor;
use crate::transfers::{Arrival, Transfer, give_back};
use crate::waiting::wait;

/// This process's place in a job, from `tensorlane.join`.
#[pyclass(frozen, module = "tensorlane")]
pub struct World {
    pub endpoint: Endpoint,
    pub library: tensorlane::World,
    groups: Groups,
}

impl World {
    pub fn new(endpoint: Endpoint) -> Self {
        let library = tensorlane::World::of_endpoint(endpoint.clone());
        Self { endpoint, library, groups: Groups::default() }
    }

    fn allocate(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        is_zeroed: bool,
    ) -> PyResult<Tensor> {
        let dims =
            if shape.len().is_ok() { counts(shape)? } else { vec![shape.extract::<Count>()?.0] };
        let dtype = dtype.map_or(Ok(tensorlane::DType::F32), dtypes::named)?;
        wait(shape.py(), None, |wait| {
            self.endpoint.check_open()?;
            let memory = self.endpoint.with_backpressure(wait);
            let mut buffer = memory.allocate(Shape::new(&dims)?.bytes(dtype)?)?;
            if is_zeroed || dtype == tensorlane::DType::Bool {
                buffer.fill(0);
            }
            Ok(Tensor::new(dtype, &dims, buffer))
        })
    }
}

#[pymethods]
impl World {
    /// This process's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.endpoint.rank()
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.endpoint.size()
    }

    /// Whether this rank has left the job.
    #[getter]
    fn closed(&self) -> bool {
        self.endpoint.is_closed()
    }

    /// A tensor in registered memory, whose elements are whatever that last held. The default dtype is float32.
    #[pyo3(signature = (shape, dtype=None))]
    fn empty(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Tensor> {
        self.allocate(shape, dtype, false)
    }

    /// As `empty`, with zeros.
    #[pyo3(signature = (shape, dtype=None))]
    fn zeros(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Tensor> {
        self.allocate(shape, dtype, true)
    }

    /// Sends an array, which may be written again when this returns.
    ///
    /// It is copied, and the call does not wait for the receiver. With `copy=False` the receiver reads
    /// one in registered memory where it is, and the call waits for that.
    #[pyo3(signature = (to, name, array, *, copy=true, timeout=None))]
    fn send(
        &self,
        to: Count,
        name: &str,
        array: &Bound<'_, PyAny>,
        copy: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let py = array.py();
        let array = Array::of(array)?;
        let endpoint = &self.endpoint;
        wait(py, timeout, |wait| {
            let tensor = array.to_tensor(endpoint, !copy, wait)?;
            match raw::buffer(&tensor).is_lent() {
                true => endpoint.start_send(Key::user(to.0, name), &tensor, wait)?.wait(wait),
                false => endpoint.send(Key::user(to.0, name), &tensor, wait),
            }
        })
    }

    /// Starts a send, which has ended once the receiver has the array. With `copy=False`, wait for
    /// that before writing to it.
    ///
    /// `timeout` bounds only the wait for room, on the connection or in the arena. `Pending.wait` takes its own.
    #[pyo3(signature = (to, name, array, *, copy=true, timeout=None))]
    fn start_send(
        &self,
        to: Count,
        name: &str,
        array: &Bound<'_, PyAny>,
        copy: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<Pending> {
        let py = array.py();
        let array = Array::of(array)?;
        let endpoint = &self.endpoint;
        let send = wait(py, timeout, |wait| {
            endpoint.start_send(
                Key::user(to.0, name),
                &array.to_tensor(endpoint, !copy, wait)?,
                wait,
            )
        })?;
        Ok(Pending::new(endpoint, name, Transfer::Send(send), None))
    }

    /// Waits for the next array that `source` sends under `name`. Gives it as a new `Tensor`, or fills
    /// and gives `out`, which must have its dtype and shape.
    #[pyo3(signature = (source, name, out=None, *, timeout=None))]
    fn recv(
        &self,
        py: Python<'_>,
        source: Count,
        name: &str,
        out: Option<Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Py<PyAny>> {
        let key = Key::user(source.0, name);
        let mut into = out.as_ref().map(Array::destination).transpose()?;
        let mut arrival = None;
        let waited = wait(py, timeout, |wait| {
            arrival = Arrival::wait_for(&self.endpoint, key, into.as_mut(), wait)?;
            Ok(())
        });
        let receipt = arrival.as_ref().map(|it| it.receipt);
        let new = arrival.map(|it| it.into_object(py)).transpose()?.flatten();
        let result = new.or(out.map(Bound::unbind)).unwrap_or_else(|| py.None());
        drop(into);
        // This comes last, since a signal that is pending now is raised before the caller has the result.
        if let Err(raised) = waited.and_then(|()| py.check_signals()) {
            if let Some(receipt) = receipt {
                give_back(&self.endpoint, name, receipt, result.bind(py))?;
            }
            return Err(raised);
        }
        Ok(result)
    }

    /// Starts a `recv`. Leave `out` alone until it has been waited for.
    #[pyo3(signature = (source, name, out=None))]
    fn start_recv(
        &self,
        py: Python<'_>,
        source: Count,
        name: &str,
        out: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Pending> {
        let into = out
            .map(|out| Array::destination(&out).map(|array| (array, out.unbind())))
            .transpose()?;
        let receive = wait(py, None, |wait| {
            self.endpoint.check_open()?;
            Transfer::receive(
                &self.endpoint,
                Key::user(source.0, name),
                into.as_ref().map(|it| &it.0),
                false,
                wait,
            )
        })?;
        Ok(Pending::new(&self.endpoint, name, receive, into))
    }

    /// As `start_recv`, from whichever of `sources` sends first.
    fn _start_recv_any(
        &self,
        sources: &Bound<'_, PyAny>,
        name: &str,
        out: Bound<'_, PyAny>,
    ) -> PyResult<Pending> {
        let sources = counts(sources)?;
        let into = Array::destination(&out)?;
        let receive = wait(out.py(), None, |wait| {
            Transfer::receive_any(&self.endpoint, &sources, name, &into, wait)
        })?;
        Ok(Pending::new(&self.endpoint, name, receive, Some((into, out.unbind()))))
    }

    /// Lets any rank fetch these named arrays as one set, in place of any lower version.
    ///
    /// They are copied. With `copy=False` those in registered memory are not, and must never be written again.
    #[pyo3(signature = (name, arrays, version, *, copy=true))]
    fn publish(
        &self,
        name: &str,
        arrays: &Bound<'_, PyMapping>,
        version: Count,
        copy: bool,
    ) -> PyResult<()> {
        let borrow = |(name, array): (String, Bound<'_, PyAny>)| {
            Array::of(&array)
                .map(|array| (name.clone(), array))
                .inspect_err(|it| _ = it.add_note(array.py(), format!("in {name:?}")))
        };
        let given = items(arrays)?.into_iter().map(borrow).collect::<PyResult<Vec<_>>>()?;
        wait(arrays.py(), None, |wait| {
            self.endpoint.check_open()?;
            let tensors = given
                .iter()
                .map(|it| it.1.to_tensor(&self.endpoint, !copy, wait))
                .collect::<Result<Vec<_>>>()?;
            let named = Vec::from_iter(given.iter().map(|it| &*it.0).zip(&tensors));
            self.endpoint.publish_set(name, version.0 as u64, &named)
        })
    }

    /// Stops publishing `name`, and says whether it was published. Its readers keep what they have open.
    fn withdraw(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        wait(py, None, |_| self.endpoint.withdraw(name))
    }

    /// Takes hold of the set that `source` publishes as `name`: whichever version that is, or just
    /// `version`, or one of `at_least` that number, which is waited for.
    #[pyo3(signature = (source, name, *, version=None, at_least=None, timeout=None))]
    fn open(
        &self,
        py: Python<'_>,
        source: Count,
        name: &str,
        version: Option<Count>,
        at_least: Option<Count>,
        timeout: Option<Timeout>,
    ) -> PyResult<PublishedSet> {
        let version = match (version, at_least) {
            (None, None) => Version::Current,
            (Some(version), None) => Version::Exactly(version.0 as u64),
            (None, Some(least)) => Version::AtLeast(least.0 as u64),
            _ => return Err(invalid!("give either version or at_least")),
        };
        let set = wait(py, timeout, |wait| self.endpoint.lease_set(source.0, name, version, wait))?;
        Ok(PublishedSet::new(&self.endpoint, set))
    }

    /// The group of these ranks, or of all, for collectives. Its members give the same name and order.
    #[pyo3(signature = (name="all", ranks=None, *, timeout=None))]
    fn group(
        &self,
        py: Python<'_>,
        name: &str,
        ranks: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Group> {
        let ranks = ranks.map_or_else(|| Ok((0..self.size()).collect()), counts)?;
        let group = wait(py, timeout, |wait| {
            self.endpoint
                .check_open()
                .and_then(|()| self.groups.get(&self.endpoint, name, &ranks, wait))
        })?;
        Ok(Group { group, endpoint: self.endpoint.clone() })
    }

    /// Waits until every rank has come here.
    #[pyo3(signature = (*, timeout=None))]
    fn barrier(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        wait(py, timeout, |wait| self.endpoint.barrier(wait))
    }

    /// The ranks that have not left, died or gone silent.
    #[pyo3(signature = (*, timeout=None))]
    fn alive(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Vec<usize>> {
        wait(py, timeout, |wait| self.endpoint.alive(wait))
    }

    /// Has whatever depends on another rank fail with `why`, on every rank.
    fn abort(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.endpoint.abort(why));
    }

    /// This rank's running totals, such as "bytes_sent" and "arena.in_use".
    fn counters(&self, py: Python<'_>) -> BTreeMap<String, u64> {
        py.detach(|| self.endpoint.counters())
    }

    /// Leaves the job. What was sent is served until it is received, for as long as its receiver is
    /// alive or until `timeout`. The error says what was not.
    #[pyo3(signature = (*, timeout=None))]
    fn close(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        thread_local!(static IS_CLOSING: Cell<bool> = const { Cell::new(false) });
        // A signal handler runs inside the first call, and so cannot wait for it.
        if IS_CLOSING.replace(true) {
            return Ok(());
        }
        let closed = wait(py, timeout, |wait| self.endpoint.close(wait));
        IS_CLOSING.set(false);
        closed
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    /// After a failure nothing is waited for, and nothing hides it.
    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        if self.endpoint.is_inherited() {
            return Ok(());
        }
        let is_success = || -> PyResult<bool> {
            let code = error.getattr("code")?;
            Ok(code.is_none() || code.extract::<i64>().is_ok_and(|code| code == 0))
        };
        if error.is_none() || (error.is_instance_of::<PySystemExit>() && is_success()?) {
            return self.close(error.py(), None);
        }
        self._close_unattended(error.py());
        Ok(())
    }

    /// Closes in the background. An exit with status 0 waits for that, and fails if it does.
    fn _close_unattended(&self, py: Python<'_>) {
        py.detach(|| self.endpoint.close_unattended());
    }

    /// Prints `why` something was not delivered, and keeps the process from exiting with 0.
    fn _report_undelivered(&self, why: &str) {
        self.endpoint.report_undelivered(error!(Aborted, "{why}"));
    }

    /// Begins to close, and waits until all that was sent is settled. After an error it still serves.
    fn _serve(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        wait(py, timeout, |wait| self.endpoint.serve(wait))
    }

    fn __repr__(&self) -> String {
        format!("<tensorlane.World: rank {} of {}>", self.rank(), self.size())
    }
}
