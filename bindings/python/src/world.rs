//! `World`.

use std::cell::Cell;
use std::collections::BTreeMap;

use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use tensorlane::binding::{Sharing, Sources};
use tensorlane::{DType, Version};
use tensorlane_base::{Result, error};

use crate::arguments::{Count, Timeout, counts, items};
use crate::array::Array;
use crate::dtypes;
use crate::errors::{OrRaise, invalid};
use crate::group::Group;
use crate::pending::{Pending, give_back, received_object};
use crate::placement::{Locality, Route};
use crate::published::PublishedSet;
use crate::registration::Registration;
use crate::tensor::Tensor;
use crate::waiting::wait;

/// This process's place in a job, from `tensorlane.join`.
#[pyclass(frozen, module = "tensorlane")]
pub struct World(pub tensorlane::World);

fn sharing(copy: bool) -> Sharing {
    if copy { Sharing::Copy } else { Sharing::InPlace }
}

impl World {
    /// Makes a call of the library's, through a handle that waits as Python does.
    #[inline]
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Timeout>,
        call: impl FnOnce(tensorlane::World) -> Result<T> + Send,
    ) -> PyResult<T> {
        wait(py, timeout, |options| call(self.0.with_wait_options(options)))
    }

    /// Checks that the argument `name` is a rank of this world.
    fn rank_in(&self, name: &str, number: i64) -> PyResult<usize> {
        let last = self.0.size() - 1;
        let rank = usize::try_from(number).ok().filter(|&it| it <= last);
        rank.ok_or_else(|| invalid!("{name} must be from 0 to {last}, but is {number}"))
    }

    fn allocate(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        is_zeroed: bool,
    ) -> PyResult<Tensor> {
        let dims =
            if shape.len().is_ok() { counts(shape)? } else { vec![shape.extract::<Count>()?.0] };
        let dtype = dtype.map_or(Ok(DType::F32), dtypes::named)?;
        self.call(shape.py(), None, |world| {
            let mut buffer = world.empty_bytes(dtype, &dims)?;
            if is_zeroed {
                buffer.fill(0);
            }
            Ok(Tensor::new(dtype, &dims, buffer))
        })
    }

    fn start_recv_into(
        &self,
        from: Sources<'_>,
        name: &str,
        out: Bound<'_, PyAny>,
    ) -> PyResult<Pending> {
        let array = Array::destination(&out)?;
        // SAFETY: the `Pending` keeps `array` until after the request has gone, and the program leaves
        // the elements alone until then.
        #[allow(unsafe_code)]
        let elements = unsafe { array.elements.alias() };
        let mut request = None;
        let waited = self.call(out.py(), None, |world| {
            world.endpoint().check_open()?;
            request = Some(world.start_recv_array(from, name, elements)?.map(|()| None));
            Ok(())
        });
        // If the call was interrupted, this gives the receive up as it drops.
        let pending =
            request.map(|it| Pending::new(&self.0, name, it, Some((array, out.unbind()))));
        waited.map(|()| pending.expect("it has been started"))
    }
}

#[pymethods]
impl World {
    /// This process's number, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks.
    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    /// Whether this rank has left the job.
    #[getter]
    fn closed(&self) -> bool {
        self.0.endpoint().is_closed()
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

    /// Makes a long-lived, contiguous array registered memory where it is, until the result is closed or
    /// dropped. Transfers of the array, of its contiguous views and of the result then need no copy to
    /// cross a network.
    fn register(&self, array: &Bound<'_, PyAny>) -> PyResult<Registration> {
        Registration::new(&self.0, array)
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
        self.call(py, timeout, |world| world.send_array(to.0, name, &array.elements, sharing(copy)))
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
        let request = self.call(py, timeout, |world| {
            world.start_send_array(to.0, name, &array.elements, sharing(copy))
        })?;
        Ok(Pending::new(&self.0, name, request.map(|()| None), None))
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
        let mut into = out.as_ref().map(Array::destination).transpose()?;
        let mut received = None;
        let waited = self.call(py, timeout, |world| {
            received = Some(match &mut into {
                Some(array) => (None, world.recv_array(source.0, name, array.elements.as_mut()?)?),
                None => world
                    .recv_with_receipt(source.0, name)
                    .map(|(it, receipt)| (Some(it), receipt))?,
            });
            Ok(())
        });
        drop(into);
        let Some((tensor, receipt)) = received else { return waited.map(|()| py.None()) };
        let result = received_object(py, tensor, out.map(Bound::unbind))?;
        // This comes last, since a signal that is pending now is raised before the caller has the result.
        if let Err(raised) = waited.and_then(|()| py.check_signals()) {
            give_back(&self.0, name, receipt, result.bind(py))?;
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
        if let Some(out) = out {
            return self.start_recv_into(Sources::One(source.0), name, out);
        }
        let start =
            || self.0.endpoint().check_open().and_then(|()| self.0.start_recv(source.0, name));
        let request = py.detach(start).or_raise()?.into_request();
        Ok(Pending::new(&self.0, name, request.map(Some), None))
    }

    /// As `start_recv`, from whichever of `sources` sends first.
    fn _start_recv_any(
        &self,
        sources: &Bound<'_, PyAny>,
        name: &str,
        out: Bound<'_, PyAny>,
    ) -> PyResult<Pending> {
        self.start_recv_into(Sources::Any(&counts(sources)?), name, out)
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
        self.call(arrays.py(), None, |world| {
            let tensor = |(name, array): &'_ (String, Array)| {
                Ok((name.clone(), world.tensor_of(&array.elements, sharing(copy))?))
            };
            world.publish_set(
                name,
                version.0 as u64,
                given.iter().map(tensor).collect::<Result<Vec<_>>>()?,
            )
        })
    }

    /// Stops publishing `name`, and says whether it was published. Its readers keep what they have open.
    fn withdraw(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.call(py, None, |world| world.withdraw(name))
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
        self.call(py, timeout, |world| world.open_set(source.0, name, version))
            .map(PublishedSet::new)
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
        self.call(py, timeout, |world| {
            world.endpoint().check_open()?;
            world.group(name, ranks).map(Group)
        })
    }

    /// Another world of the same ranks, which shares nothing with this one. Every rank must call it.
    #[pyo3(signature = (*, timeout=None))]
    fn duplicate<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, Self>> {
        let world = self.call(py, timeout, |world| world.duplicate())?;
        let world = Bound::new(py, Self(world.with_wait_options(Default::default())))?;
        py.import("tensorlane._exit")?.call_method1("close_at_exit", (&world,))?;
        Ok(world)
    }

    /// Waits until every rank has come here.
    #[pyo3(signature = (*, timeout=None))]
    fn barrier(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        self.call(py, timeout, |world| world.barrier())
    }

    /// The ranks that have not left, died or gone silent.
    #[pyo3(signature = (*, timeout=None))]
    fn alive(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Vec<usize>> {
        self.call(py, timeout, |world| world.alive())
    }

    /// The transport to another rank, and why it was chosen. Connects if need be.
    #[pyo3(signature = (peer, *, timeout=None))]
    fn route(&self, py: Python<'_>, peer: i64, timeout: Option<Timeout>) -> PyResult<Route> {
        let peer = self.rank_in("peer", peer)?;
        self.call(py, timeout, |world| world.route(peer)).map(Route)
    }

    /// Where a rank runs, and the cores, NUMA node, NICs and GPU that it was given. Another rank is
    /// asked once, and answers whatever its program is doing. Fails if it has gone.
    #[pyo3(signature = (rank, *, timeout=None))]
    fn locality(&self, py: Python<'_>, rank: i64, timeout: Option<Timeout>) -> PyResult<Locality> {
        let rank = self.rank_in("rank", rank)?;
        self.call(py, timeout, |world| world.locality(rank)).map(Locality)
    }

    /// Has whatever depends on another rank fail with `why`, on every rank.
    fn abort(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.0.abort(why));
    }

    /// This rank's running totals, such as "bytes_sent" and "arena.in_use".
    fn counters(&self, py: Python<'_>) -> BTreeMap<String, u64> {
        py.detach(|| self.0.counters())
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
        let closed = self.call(py, timeout, |world| world.close());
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
        if self.0.endpoint().is_inherited() {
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
        py.detach(|| self.0.endpoint().close_unattended());
    }

    /// Prints `why` something was not delivered, and keeps the process from exiting with 0.
    fn _report_undelivered(&self, why: &str) {
        self.0.endpoint().report_undelivered(error!(Aborted, "{why}"));
    }

    /// Begins to close, and waits until all that was sent is settled. After an error it still serves.
    fn _serve(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        wait(py, timeout, |options| self.0.endpoint().serve(options.start()))
    }

    fn __repr__(&self) -> String {
        format!("<tensorlane.World: rank {} of {}>", self.rank(), self.size())
    }
}
