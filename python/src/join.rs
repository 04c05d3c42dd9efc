//! Joining a job.

use std::ffi::CString;
use std::sync::Arc;

use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use tensorlane_base::settings::{Exchange, Job, MAX_RANKS, Meeting, Relay};
use tensorlane_base::{Settings, error};
use tensorlane_rendezvous_rdma::Endpoint;

use crate::errors::{OrRaise, invalid};
use crate::waiting::wait;
use crate::world::World;

/// Whether the environment says which job this process is in.
#[pyfunction]
pub fn is_launched() -> PyResult<bool> {
    Ok(Settings::from_env().or_raise()?.0.job.is_some())
}

/// A rank, a size, whether all are on one host, and what passes a text of rank 0's to all.
type Relayed = (usize, usize, bool, Py<PyAny>);

#[pyfunction]
#[pyo3(signature = (relayed=None))]
pub fn join(py: Python<'_>, relayed: Option<Relayed>) -> PyResult<World> {
    let (mut settings, warnings) = Settings::from_env().or_raise()?;
    for warning in warnings {
        PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &CString::new(warning)?, 2)?;
    }
    if let Some((rank, size, on_one_host, relay)) = relayed {
        if rank >= size || size > MAX_RANKS {
            return Err(invalid!(
                "there is no rank {rank} in a job of {size}, which may have {MAX_RANKS}"
            ));
        }
        let relay = move |text| {
            let shared = Python::attach(|py| relay.call1(py, (text,))?.extract(py));
            shared.map_err(|why: PyErr| error!(Unavailable, "PyTorch's store failed: {why}"))
        };
        let (exchange, interface) =
            (Exchange::Relay(Relay(Arc::new(relay))), settings.interface.clone());
        settings.job = Some(Job {
            rank,
            size,
            meeting: Meeting::Launched { exchange, on_one_host, interface },
            launcher: None,
        });
    }
    let endpoint = wait(py, None, |wait| {
        Endpoint::check(&settings).and_then(|()| Endpoint::join(settings, wait))
    })?;
    Ok(World::new(endpoint))
}
