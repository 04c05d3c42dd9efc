//! `PublishedSet` and `Part`.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString};
use tensorlane::World;
use tensorlane::binding::{GpuRead, PartRead};
use tensorlane_base::{Result, error};

use crate::arguments::{Timeout, items, natural, naturals};
use crate::cuda::{AnyArray, means_gpu};
use crate::dtypes;
use crate::errors::{OrRaise, invalid};
use crate::gpu_tensor::GpuTensor;
use crate::tensor::Output;
use crate::waiting::wait;

/// Chosen indexes along one axis of a tensor, with the whole of every other axis.
#[pyclass(frozen, module = "tensorlane")]
pub struct Part(tensorlane::Part);

#[pymethods]
impl Part {
    /// The indexes from `start` up to `stop`.
    #[staticmethod]
    fn slice(axis: i64, start: i64, stop: i64) -> PyResult<Self> {
        let range = natural("start", start)?..natural("stop", stop)?;
        Ok(Self(tensorlane::Part::slice(natural("axis", axis)?, range)))
    }

    /// These indexes, one after another in the result, or else at the indexes `to` of the destination.
    #[staticmethod]
    #[pyo3(signature = (axis, indexes, to=None))]
    fn blocks(
        axis: i64,
        indexes: &Bound<'_, PyAny>,
        to: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let axis = natural("axis", axis)?;
        match (naturals("indexes", indexes)?, to.map(|it| naturals("to", it)).transpose()?) {
            (from, None) => Ok(Self(tensorlane::Part::blocks(axis, from))),
            (from, Some(to)) if from.len() == to.len() => {
                Ok(Self(tensorlane::Part::placed_blocks(axis, from.into_iter().zip(to))))
            }
            (from, Some(to)) => {
                Err(invalid!("there are {} blocks, but {} places for them", from.len(), to.len()))
            }
        }
    }
}

/// A hold on one version of a published set. Its publisher keeps that until this is closed or dropped.
#[pyclass(frozen, module = "tensorlane")]
pub struct PublishedSet {
    /// Which version it is.
    #[pyo3(get)]
    version: u64,
    set: Mutex<Option<Arc<tensorlane::PublishedSet>>>,
    world: World,
}

struct Request {
    name: String,
    part: tensorlane::Part,
    into: Option<AnyArray>,
}

impl Request {
    fn new(
        world: &World,
        name: String,
        part: Option<&Bound<'_, Part>>,
        out: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let noted = |out: &Bound<'_, PyAny>| {
            AnyArray::destination(world, out)
                .inspect_err(|it| _ = it.add_note(out.py(), format!("for {name:?}")))
        };
        let into = out.map(noted).transpose()?;
        Ok(Self { name, part: part.map(|it| it.get().0.clone()).unwrap_or_default(), into })
    }
}

impl PublishedSet {
    pub fn new(set: tensorlane::PublishedSet, world: World) -> Self {
        Self { version: set.version(), set: Mutex::new(Some(Arc::new(set))), world }
    }

    fn set(&self) -> PyResult<Arc<tensorlane::PublishedSet>> {
        self.set
            .lock()
            .clone()
            .ok_or_else(|| error!(FailedPrecondition, "the set has been closed"))
            .or_raise()
    }

    /// Gives in order the results of the requests that have no destination.
    fn read(
        &self,
        py: Python<'_>,
        requests: &mut [Request],
        device: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let set = self.set()?;
        let makes_gpu_tensors = means_gpu(&self.world, device)?;
        let (on_host, on_gpu) = wait(py, timeout, |options| {
            let mut to_host = Vec::new();
            let mut to_gpu = Vec::new();
            for Request { name, part, into } in requests {
                let part = part.clone();
                match into {
                    Some(AnyArray::Host(array)) => {
                        let into = Some(array.elements.as_mut()?.into());
                        to_host.push(PartRead { name, part, into });
                    }
                    Some(AnyArray::Gpu(array)) => {
                        to_gpu.push(GpuRead { name, part, into: Some(array) })
                    }
                    None if makes_gpu_tensors => to_gpu.push(GpuRead { name, part, into: None }),
                    None => to_host.push(PartRead { name, part, into: None }),
                }
            }
            let (on_host, on_gpu) = set.read_parts(to_host, &to_gpu, &options)?;
            Ok((on_host.into_iter().map(Output::of).collect::<Result<Vec<_>>>()?, on_gpu))
        })?;
        let on_gpu =
            on_gpu.iter().map(|it| GpuTensor::of(&self.world, it).or_raise()?.into_py_any(py));
        on_host.into_iter().map(|it| it.into_object(py)).chain(on_gpu).collect()
    }
}

#[pymethods]
impl PublishedSet {
    /// Each tensor's dtype and shape by its name, in the order in which they were published.
    fn list<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        let set = self.set()?;
        for ((name, dtype, dims), fields) in set.list().zip(set.fields()) {
            all.set_item(name, dtypes::describe(py, dtype, dims, fields)?)?;
        }
        Ok(all)
    }

    /// Reads a tensor, or a part of it. Gives it as a new `Tensor`, or fills and gives `out`. With
    /// `device="cuda"` it is a new `GpuTensor`.
    #[pyo3(signature = (name, part=None, *, out=None, device=None, timeout=None))]
    fn fetch(
        &self,
        py: Python<'_>,
        name: String,
        part: Option<&Bound<'_, Part>>,
        out: Option<Bound<'_, PyAny>>,
        device: Option<&Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Option<Py<PyAny>>> {
        let request = Request::new(&self.world, name, part, out.as_ref())?;
        Ok(self.read(py, &mut [request], device, timeout)?.pop().or(out.map(Bound::unbind)))
    }

    /// Reads many at once, and gives them by name: those in `names`, or else in `out`, or else all.
    /// `names` may map each to a `Part` or to None. Those that `out` has are filled in place, and the rest
    /// are new tensors on `device`.
    #[pyo3(signature = (names=None, *, out=None, device=None, timeout=None))]
    fn fetch_all<'py>(
        &self,
        py: Python<'py>,
        names: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyMapping>>,
        device: Option<&Bound<'py, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let results = PyDict::new(py);
        let whole =
            |name: PyResult<Bound<'py, PyAny>>| Ok((name?.extract()?, py.None().into_bound(py)));
        let wanted = match (names, out) {
            (Some(names), _) if names.is_instance_of::<PyString>() => {
                return Err(invalid!("give a list of names, or use fetch for one"));
            }
            (Some(names), _) if names.is_instance_of::<PyMapping>() => items(names.cast()?)?,
            (Some(names), _) => names.try_iter()?.map(whole).collect::<PyResult<_>>()?,
            (None, Some(out)) => out.try_iter()?.map(whole).collect::<PyResult<_>>()?,
            (None, None) => self.list(py)?.try_iter()?.map(whole).collect::<PyResult<_>>()?,
        };
        let mut requests = Vec::new();
        for (name, part) in wanted {
            let into = match out {
                Some(out) if out.contains(&name)? => Some(out.get_item(&name)?),
                _ => None,
            };
            results.set_item(&name, &into)?;
            requests.push(Request::new(
                &self.world,
                name,
                (!part.is_none()).then(|| part.cast()).transpose()?,
                into.as_ref(),
            )?);
        }
        let outputs = self.read(py, &mut requests, device, timeout)?;
        for (request, output) in requests.iter().filter(|it| it.into.is_none()).zip(outputs) {
            results.set_item(&request.name, output)?;
        }
        Ok(results)
    }

    /// Lets the publisher free the version, once no other reader has it.
    fn close(&self) {
        drop(self.set.lock().take());
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) {
        self.close();
    }

    fn __repr__(&self) -> String {
        format!("<tensorlane.PublishedSet: version {}>", self.version)
    }
}
