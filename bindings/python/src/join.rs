//! Joining a job.

use std::ffi::CString;
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::Arc;

use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use tensorlane::binding::Collective;
use tensorlane_base::settings::{Store, host_and_port};
use tensorlane_base::{Result, Settings, error, list_first};

use crate::arguments::{Timeout, natural};
use crate::errors::{OrRaise, invalid};
use crate::waiting::wait;
use crate::world::World;

/// A `torch.distributed.Store`.
struct TorchStore(Py<PyAny>);

impl TorchStore {
    fn call<T>(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
        extract: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T> {
        Python::attach(|py| extract(&self.0.bind(py).call_method1(method, arguments)?))
            .map_err(|why| error!(Unavailable, "PyTorch's store failed: {why}"))
    }
}

impl Store for TorchStore {
    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.call("add", (key, amount), |sum| sum.extract())
    }

    fn set(&self, key: &str, value: &str) -> Result<()> {
        self.call("set", (key, value), |_| Ok(()))
    }

    fn get(&self, key: &str) -> Result<String> {
        let bytes: Vec<u8> = self.call("get", (key,), |value| value.extract())?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }
}

/// Whether the environment says which job this process is in, and whether it also has a `RANK` from
/// a launcher around that job's.
#[pyfunction]
pub fn launcher() -> PyResult<(bool, bool)> {
    let settings = Settings::from_env().or_raise()?.0;
    Ok((settings.job.is_some(), settings.inherits_torch_rank))
}

fn settings(py: Python<'_>) -> PyResult<Settings> {
    let (settings, warnings) = Settings::from_env().or_raise()?;
    for warning in warnings {
        PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &CString::new(warning)?, 2)?;
    }
    Ok(settings)
}

fn join_with(py: Python<'_>, settings: Settings) -> PyResult<World> {
    let world = wait(py, None, |options| tensorlane::World::join_with(settings, options))?;
    Ok(World(world.with_wait_options(Default::default())))
}

#[pyfunction]
pub fn join(py: Python<'_>) -> PyResult<World> {
    join_with(py, settings(py)?)
}

#[pyfunction]
pub fn attach(py: Python<'_>, ticket: &str, timeout: Option<Timeout>) -> PyResult<World> {
    wait(py, timeout, |options| tensorlane::World::attach_as(ticket, options)).map(World)
}

/// Joins through a collective of the program's, which is an all-gather or else a broadcast.
#[pyfunction]
pub fn join_through(
    py: Python<'_>,
    rank: i64,
    size: i64,
    function: Py<PyAny>,
    is_all_gather: bool,
) -> PyResult<World> {
    let rank = natural("rank", rank)?;
    let size = natural("size", size)?;
    let mut raised = None;
    let mut call = |ours: &[u8], into: &mut [u8]| {
        let called = Python::attach(|py| {
            let given = function.call1(py, (PyBytes::new(py, ours),))?.into_bound(py);
            let parts: Vec<PyBackedBytes> =
                if is_all_gather { given.extract()? } else { vec![given.extract()?] };
            let is_whole = parts.iter().all(|it| it.len() == ours.len());
            if !is_whole || parts.len() * ours.len() != into.len() {
                let lengths = list_first(parts.iter().map(|it| it.len().to_string()), 8);
                return Err(invalid!(
                    "the collective must give {} bytes from each of {} ranks, but gave [{lengths}]",
                    ours.len(),
                    into.len() / ours.len()
                ));
            }
            into.chunks_mut(ours.len()).zip(parts).for_each(|(to, part)| to.copy_from_slice(&part));
            Ok(())
        });
        called.map_err(|error| {
            raised = Some(error);
            error!(Unavailable, "it raised an exception")
        })
    };
    let joined = wait(py, None, |options| {
        let join = |collective| tensorlane::World::join_through(collective, rank, size, options);
        match is_all_gather {
            true => join(Collective::AllGather(&mut call)),
            false => join(Collective::Broadcast(&mut |bytes| call(&Vec::from(&*bytes), bytes))),
        }
    });
    raised.map_or(joined, Err).map(World)
}

/// One of PyTorch's stores, its host and port if it has those, a rank and a size.
type Relayed = (Py<PyAny>, Option<(String, u16)>, usize, usize);

/// Joins for `init_process_group`: the job of those who share a store, or else the launcher's.
#[pyfunction]
#[pyo3(signature = (timeout, relayed=None))]
pub fn join_for_torch(
    py: Python<'_>,
    timeout: Option<Timeout>,
    relayed: Option<Relayed>,
) -> PyResult<World> {
    let mut settings = settings(py)?;
    settings.keep_cpu_mask();
    if let Some(timeout) = timeout {
        settings.join_within(timeout.0, "the timeout of init_process_group");
    }
    if let Some((store, address, rank, size)) = relayed {
        let address = address.map(|(host, port)| host_and_port(&host, port));
        settings.bootstrap_with_store(Arc::new(TorchStore(store)), address, rank, size);
    }
    join_with(py, settings)
}

/// Whether on every rank `other` is the same world, in which that rank has the same number as in `world`.
#[pyfunction]
pub fn mirrors(
    py: Python<'_>,
    world: &World,
    other: Option<&World>,
    timeout: Option<Timeout>,
) -> PyResult<bool> {
    let other = other.map(|it| it.0.endpoint());
    wait(py, timeout, |options| world.0.endpoint().mirrors(other, options.start()))
}

/// The descriptor of a socket at which the other ranks can reach this one, which the caller then owns,
/// and its port.
#[pyfunction]
pub fn listen(world: &World) -> PyResult<(RawFd, u16)> {
    let listener = world.0.endpoint().listen().or_raise()?;
    let port = listener.local_addr()?.port();
    Ok((listener.into_raw_fd(), port))
}

/// How many restarts there have been of all ranks, as far as this one has accepted them.
#[pyfunction]
pub fn total_restarts(world: &World) -> PyResult<u64> {
    world.0.endpoint().total_restarts().or_raise()
}

/// Where this rank reaches rank 0.
#[pyfunction]
pub fn root_ip(world: &World) -> PyResult<String> {
    Ok(world.0.endpoint().root_ip().or_raise()?.to_string())
}
