//! `World`.

use std::cell::Cell;
use std::collections::BTreeMap;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PySystemExit;
use pyo3::prelude::*;
use pyo3::types::PyMapping;
use tensorlane::binding::Sharing;
use tensorlane::{DType, Invitation, Version};
use tensorlane_base::{Result, error};
use tensorlane_tensor::Shape;

use crate::arguments::{Timeout, natural, naturals};
use crate::array::Array;
use crate::cuda::{AnyArray, means_gpu};
use crate::dtypes;
use crate::errors::{OrRaise, invalid};
use crate::gpu_tensor::GpuTensor;
use crate::group::Group;
use crate::pending::Pending;
use crate::placement::{Locality, Route};
use crate::published::PublishedSet;
use crate::publishing::Publishable;
use crate::receive::{self, Place, Senders};
use crate::received::Transferred;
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
        self.0.check_rank(name, number).or_raise()
    }

    fn allocate(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        device: Option<&Bound<'_, PyAny>>,
        is_zeroed: bool,
    ) -> PyResult<Py<PyAny>> {
        let mut dims = match shape.len() {
            Ok(_) => naturals("shape", shape)?,
            Err(_) => vec![natural("shape", shape.extract()?)?],
        };
        let (dtype, fields) = match dtype.map(|given| (given, dtypes::named(given))) {
            None => (DType::F32, None),
            Some((_, Ok(dtype))) => (dtype, None),
            Some((given, Err(unknown))) => {
                let (size, fields) = dtypes::record(given)?.ok_or(unknown)?;
                dims.push(size);
                (DType::Record, fields)
            }
        };
        let py = shape.py();
        if means_gpu(&self.0, device)? {
            let allocate = |world| GpuTensor::allocate(&world, dtype, &dims, is_zeroed);
            return self.call(py, None, allocate)?.into_py_any(py);
        }
        let tensor = self.call(py, None, |world| {
            let mut buffer = world.empty_bytes(dtype, &dims)?;
            if is_zeroed {
                buffer.fill(0);
            }
            Ok(Tensor::new(dtype, &Shape::new(&dims)?.with_fields(fields.as_ref()), buffer))
        })?;
        tensor.into_py_any(py)
    }
}

#[pymethods]
impl World {
    /// This process's number, from 0. If it has attached, that is at or past `size`.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks, without any processes that have attached.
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
    /// With `device="cuda"` it is a `GpuTensor`.
    #[pyo3(signature = (shape, dtype=None, *, device=None))]
    fn empty(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        device: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        self.allocate(shape, dtype, device, false)
    }

    /// As `empty`, with zeros.
    #[pyo3(signature = (shape, dtype=None, *, device=None))]
    fn zeros(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        device: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        self.allocate(shape, dtype, device, true)
    }

    /// Makes a long-lived, contiguous array registered memory where it is, until the result is closed or
    /// dropped. Transfers of the array, of its contiguous views and of the result then need no copy to
    /// cross a network.
    fn register(&self, array: &Bound<'_, PyAny>) -> PyResult<Registration> {
        Registration::new(&self.0, array)
    }

    /// Sends an array or a plain number. The array may be written again when this returns.
    ///
    /// It is copied, and the call does not wait for the receiver. With `copy=False` the receiver reads
    /// one in registered memory where it is, and the call waits for that.
    #[pyo3(signature = (to, name, array, *, copy=true, timeout=None))]
    fn send(
        &self,
        to: i64,
        name: &str,
        array: &Bound<'_, PyAny>,
        copy: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let py = array.py();
        let to = self.rank_in("to", to)?;
        let array = AnyArray::of(&self.0, array, Array::source)?;
        self.call(py, timeout, |world| match &array {
            AnyArray::Host(array) => world.send_array(to, name, &array.elements, sharing(copy)),
            AnyArray::Gpu(array) => world.send_gpu_array(to, name, array, sharing(copy)),
        })
    }

    /// Starts a send, which has ended once the receiver has the array. With `copy=False`, wait for
    /// that before writing to it.
    ///
    /// `timeout` bounds only the wait for room, on the connection or in the arena. `Pending.wait` takes its own.
    #[pyo3(signature = (to, name, array, *, copy=true, timeout=None))]
    fn start_send(
        &self,
        to: i64,
        name: &str,
        array: &Bound<'_, PyAny>,
        copy: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<Pending> {
        let py = array.py();
        let to = self.rank_in("to", to)?;
        let array = AnyArray::of(&self.0, array, Array::source)?;
        let request = self.call(py, timeout, |world| match &array {
            AnyArray::Host(it) => world.start_send_array(to, name, &it.elements, sharing(copy)),
            AnyArray::Gpu(it) => world.start_send_gpu_array(to, name, it, sharing(copy)),
        })?;
        Ok(Pending::of_transfer(request.map(|()| Transferred::Whole), None, None))
    }

    /// Waits for the next array that `source` sends under `name`. Gives it as a new `Tensor`, or fills
    /// and gives `out`, which must have its dtype and shape. With `device="cuda"` it is a new `GpuTensor`.
    ///
    /// With `prefix=True`, `out` may have more elements. Its first ones are filled, and given with the array's shape.
    #[pyo3(signature = (source, name, out=None, *, device=None, prefix=false, timeout=None))]
    #[expect(clippy::too_many_arguments, reason = "most are keywords")]
    fn recv(
        &self,
        py: Python<'_>,
        source: Option<i64>,
        name: &str,
        out: Option<Bound<'_, PyAny>>,
        device: Option<Bound<'_, PyAny>>,
        prefix: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<Py<PyAny>> {
        let senders = Senders::one(&self.0, source, "recv_any")?;
        receive::recv(
            py,
            &self.0,
            (senders, name),
            Place { out, is_prefix: prefix, device },
            timeout,
        )
    }

    /// Starts a `recv`. Leave `out` alone until it has been waited for.
    #[pyo3(signature = (source, name, out=None, *, device=None, prefix=false))]
    fn start_recv(
        &self,
        py: Python<'_>,
        source: Option<i64>,
        name: &str,
        out: Option<Bound<'_, PyAny>>,
        device: Option<Bound<'_, PyAny>>,
        prefix: bool,
    ) -> PyResult<Pending> {
        let senders = Senders::one(&self.0, source, "start_recv_any")?;
        receive::start_recv(py, &self.0, (senders, name), Place { out, is_prefix: prefix, device })
    }

    /// As `recv`, from whichever rank sends, or whichever of `sources`. Gives `(source, array)`.
    ///
    /// Each sender's arrays come in its order, and senders that have some waiting take turns. A rank that has gone
    /// fails the call only if no sender is left, or with `fail_on_loss=True`.
    #[pyo3(signature = (name, out=None, *, device=None, sources=None, fail_on_loss=false, prefix=false, timeout=None))]
    #[expect(clippy::too_many_arguments, reason = "most are keywords")]
    fn recv_any(
        &self,
        py: Python<'_>,
        name: &str,
        out: Option<Bound<'_, PyAny>>,
        device: Option<Bound<'_, PyAny>>,
        sources: Option<&Bound<'_, PyAny>>,
        fail_on_loss: bool,
        prefix: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<Py<PyAny>> {
        let senders = Senders::any(&self.0, sources, fail_on_loss)?;
        receive::recv(
            py,
            &self.0,
            (senders, name),
            Place { out, is_prefix: prefix, device },
            timeout,
        )
    }

    /// Starts a `recv_any`.
    #[pyo3(signature = (name, out=None, *, device=None, sources=None, fail_on_loss=false, prefix=false))]
    #[expect(clippy::too_many_arguments, reason = "most are keywords")]
    fn start_recv_any(
        &self,
        py: Python<'_>,
        name: &str,
        out: Option<Bound<'_, PyAny>>,
        device: Option<Bound<'_, PyAny>>,
        sources: Option<&Bound<'_, PyAny>>,
        fail_on_loss: bool,
        prefix: bool,
    ) -> PyResult<Pending> {
        let senders = Senders::any(&self.0, sources, fail_on_loss)?;
        receive::start_recv(py, &self.0, (senders, name), Place { out, is_prefix: prefix, device })
    }

    /// Gives the `(dtype, shape)` of the array that `recv` would get now, or None if none is waiting. With
    /// `block=True` it sleeps until there is one. It takes nothing, and fails if that receive would.
    #[pyo3(signature = (source, name, *, block=false, timeout=None))]
    fn probe<'py>(
        &self,
        py: Python<'py>,
        source: Option<i64>,
        name: &str,
        block: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let senders = Senders::one(&self.0, source, "probe_any")?;
        receive::probe(py, &self.0, (senders, name), block, timeout)
    }

    /// As `probe`, for the array that `recv_any` would get. Gives `(source, dtype, shape)`.
    #[pyo3(signature = (name, *, sources=None, fail_on_loss=false, block=false, timeout=None))]
    fn probe_any<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        sources: Option<&Bound<'_, PyAny>>,
        fail_on_loss: bool,
        block: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let senders = Senders::any(&self.0, sources, fail_on_loss)?;
        receive::probe(py, &self.0, (senders, name), block, timeout)
    }

    /// Lets any rank fetch these named arrays as one set. The last `keep` versions stay published, with this one.
    ///
    /// They are copied. With `copy=False` those in registered memory are not, and must never be written again.
    /// CUDA arrays are always copied, within the GPU. It may be a `state_dict`: of a DTensor, this rank's shard is
    /// published, tied weights are copied once, and entries may be small plain values or nested.
    #[pyo3(signature = (name, arrays, version, *, copy=true, keep=1))]
    fn publish(
        &self,
        name: &str,
        arrays: &Bound<'_, PyMapping>,
        version: i64,
        copy: bool,
        keep: i64,
    ) -> PyResult<()> {
        let version = natural("version", version)? as u64;
        let keep = natural("keep", keep)?;
        let given = Publishable::of(&self.0, arrays)?;
        self.call(arrays.py(), None, |world| {
            given.publish(&world, name, version, keep, sharing(copy))
        })
    }

    /// Stops publishing `name`, and says whether it was published. Its readers keep what they have open.
    fn withdraw(&self, py: Python<'_>, name: &str) -> PyResult<bool> {
        self.call(py, None, |world| world.withdraw(name))
    }

    /// Takes hold of the set that `source` publishes as `name`: whichever version that is, or just
    /// `version`, or one of `at_least` that number, which is waited for.
    ///
    /// `source` may be several ranks, each with its own tensors or shards. One version is then held at all of them.
    /// With `relay=True`, readers that fetch the same parts pass them on to each other until they close the set.
    #[pyo3(signature = (source, name, *, version=None, at_least=None, relay=false, timeout=None))]
    fn open(
        &self,
        source: &Bound<'_, PyAny>,
        name: &str,
        version: Option<i64>,
        at_least: Option<i64>,
        relay: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<PublishedSet> {
        let sources = match source.try_iter() {
            Ok(ranks) => naturals("source", &ranks)?,
            Err(_) => vec![self.rank_in("source", source.extract()?)?],
        };
        let version = match (version, at_least) {
            (None, None) => Version::Current,
            (Some(version), None) => Version::Exactly(natural("version", version)? as u64),
            (None, Some(least)) => Version::AtLeast(natural("at_least", least)? as u64),
            _ => return Err(invalid!("give either version or at_least")),
        };
        let set =
            self.call(source.py(), timeout, |world| world.open_shards(sources, name, version))?;
        Ok(PublishedSet::new(if relay { set.relaying() } else { set }, self.0.clone()))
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
        let ranks =
            ranks.map_or_else(|| Ok((0..self.size()).collect()), |it| naturals("ranks", it))?;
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

    /// A ticket, as one line of text, with which any number of processes can `tensorlane.attach` to this job.
    ///
    /// It lasts until it is revoked, or for `expires_in` seconds. A job on one host listens only on loopback, and
    /// its ticket says so. For other hosts, give an `address` or an `interface` of rank 0's host.
    #[pyo3(signature = (*, expires_in=None, address=None, interface=None, timeout=None))]
    fn invite(
        &self,
        py: Python<'_>,
        expires_in: Option<Timeout>,
        address: Option<String>,
        interface: Option<String>,
        timeout: Option<Timeout>,
    ) -> PyResult<String> {
        let terms =
            expires_in.iter().fold(Invitation::default(), |terms, it| terms.expires_in(it.0));
        let terms = address.into_iter().fold(terms, Invitation::address);
        let terms = interface.into_iter().fold(terms, Invitation::interface);
        self.call(py, timeout, |world| Ok(world.invite_with(&terms)?.to_string()))
    }

    /// Lets nobody else attach with `ticket`. Those that have stay, until they are detached.
    #[pyo3(signature = (ticket, *, timeout=None))]
    fn revoke(&self, py: Python<'_>, ticket: &str, timeout: Option<Timeout>) -> PyResult<()> {
        self.call(py, timeout, |world| world.revoke(ticket))
    }

    /// Puts out an attached process, as if it had died.
    #[pyo3(signature = (rank, *, timeout=None))]
    fn detach(&self, py: Python<'_>, rank: i64, timeout: Option<Timeout>) -> PyResult<()> {
        let rank = self.rank_in("rank", rank)?;
        self.call(py, timeout, |world| world.detach(rank))
    }

    /// The ranks of the processes that are attached now.
    #[pyo3(signature = (*, timeout=None))]
    fn attached(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Vec<usize>> {
        self.call(py, timeout, |world| world.attached())
    }

    /// Waits for a process to attach, and gives its rank. Each is given once, even if it came before the call.
    #[pyo3(signature = (*, timeout=None))]
    fn next_arrival(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<usize> {
        self.call(py, timeout, |world| world.next_arrival())
    }

    /// The same for an attached process that leaves, dies, goes silent or is detached.
    #[pyo3(signature = (*, timeout=None))]
    fn next_departure(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<usize> {
        self.call(py, timeout, |world| world.next_departure())
    }

    /// Waits until another process has joined in place of `rank`, and has sends, receives, new groups and barriers
    /// mean that one from now on. Gives False at once if the rank is alive and needs no accepting.
    #[pyo3(signature = (rank, *, timeout=None))]
    fn accept(&self, py: Python<'_>, rank: i64, timeout: Option<Timeout>) -> PyResult<bool> {
        let rank = self.rank_in("rank", rank)?;
        self.call(py, timeout, |world| world.accept(rank))
    }

    /// The ranks whose replacements have joined and wait to be accepted.
    #[pyo3(signature = (*, timeout=None))]
    fn restarted(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Vec<usize>> {
        self.call(py, timeout, |world| world.restarted())
    }

    /// How many processes had this rank before this one.
    #[getter]
    fn restarts(&self) -> usize {
        self.0.restarts()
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

    /// Waits for the process's callbacks for at most the peer timeout, and says whether they have all returned.
    fn _finish_callbacks(&self, py: Python<'_>) -> bool {
        py.detach(|| crate::callbacks::finish(self.0.endpoint().settings().peer_timeout))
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
