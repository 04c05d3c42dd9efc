//! `PublishedSet` and `Part`.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyMapping, PyString};
use pyo3::{IntoPyObjectExt, intern};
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

pub fn state_dicts(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "tensorlane._state_dicts"))
}

/// A rectangular block of a tensor, or chosen indexes along one axis with the whole of every other axis.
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

    /// The elements from the index `offset` on, as many along each axis as `shape` says.
    #[staticmethod]
    fn at(offset: &Bound<'_, PyAny>, shape: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(tensorlane::Part::at(naturals("offset", offset)?, naturals("shape", shape)?)))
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
    /// Empty unless the bytes stand for a plain value.
    encoding: String,
}

impl Request {
    fn new(
        held: &PublishedSet,
        name: String,
        part: Option<&Bound<'_, Part>>,
        out: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let noted = |out: &Bound<'_, PyAny>| {
            AnyArray::destination(&held.world, out)
                .inspect_err(|it| _ = it.add_note(out.py(), format!("for {name:?}")))
        };
        let into = out.map(noted).transpose()?;
        let encoding = held.set()?.find(&name).or_raise()?.encoding().to_owned();
        if !encoding.is_empty() && (part.is_some() || into.is_some()) {
            return Err(invalid!("{name:?} is a plain value, and not an array"));
        }
        let part = part.map(|it| it.get().0.clone()).unwrap_or_default();
        Ok(Self { name, part, into, encoding })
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
            for Request { name, part, into, encoding } in &mut *requests {
                let part = part.clone();
                match into {
                    Some(AnyArray::Host(array)) => {
                        let into = Some(array.elements.as_mut()?.into());
                        to_host.push(PartRead { name, part, into });
                    }
                    Some(AnyArray::Gpu(array)) => {
                        to_gpu.push(GpuRead { name, part, into: Some(array) })
                    }
                    None if makes_gpu_tensors && encoding.is_empty() => {
                        to_gpu.push(GpuRead { name, part, into: None })
                    }
                    None => to_host.push(PartRead { name, part, into: None }),
                }
            }
            let (on_host, on_gpu) = set.read_parts(to_host, &to_gpu, &options)?;
            Ok((on_host.into_iter().map(Output::of).collect::<Result<Vec<_>>>()?, on_gpu))
        })?;
        let mut on_host = on_host.into_iter().map(|it| it.into_object(py));
        let mut on_gpu =
            on_gpu.iter().map(|it| GpuTensor::of(&self.world, it).or_raise()?.into_py_any(py));
        let decode = |it: &Request, text| {
            Ok(state_dicts(py)?.call_method1("decode", (&it.name, &it.encoding, text))?.unbind())
        };
        let result = |it: &Request| match it.encoding.is_empty() {
            true if makes_gpu_tensors => on_gpu.next(),
            true => on_host.next(),
            false => Some(on_host.next()?.and_then(|text| decode(it, text))),
        };
        requests.iter().filter(|it| it.into.is_none()).filter_map(result).collect()
    }
}

#[pymethods]
impl PublishedSet {
    /// Each tensor's dtype and shape by its name, in the order in which they were published. A sharded
    /// tensor has the shape of the whole. A plain value other than a number is listed as the bytes of its text.
    fn list<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        let set = self.set()?;
        for ((name, dtype, dims), fields) in set.list().zip(set.fields()) {
            all.set_item(name, dtypes::describe(py, dtype, dims, fields)?)?;
        }
        Ok(all)
    }

    /// Reads a tensor, or a part of it. Gives it as a new `Tensor`, or fills and gives `out`. With
    /// `device="cuda"` it is a new `GpuTensor`. An entry that is no array or number is given as it was published.
    #[pyo3(signature = (name, part=None, *, out=None, device=None, timeout=None))]
    fn fetch<'py>(
        this: &Bound<'py, Self>,
        name: String,
        part: Option<&Bound<'py, Part>>,
        out: Option<Bound<'py, PyAny>>,
        device: Option<&Bound<'py, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Option<Py<PyAny>>> {
        let py = this.py();
        if let Some(dtensor) = &out
            && dtensor.hasattr(intern!(py, "placements"))?
        {
            let parts = [(&name, part)].into_py_dict(py)?;
            let out = [(&name, dtensor)].into_py_dict(py)?;
            Self::fetch_all(this, Some(&parts), Some(out.as_mapping()), device, timeout)?;
            return Ok(Some(dtensor.clone().unbind()));
        }
        let request = Request::new(this.get(), name, part, out.as_ref())?;
        Ok(this.get().read(py, &mut [request], device, timeout)?.pop().or(out.map(Bound::unbind)))
    }

    /// Reads many at once, and gives them by name: those in `names`, or else in `out`, or else all.
    /// `names` may map each to a `Part` or to None. Those that `out` has are filled in place, and the rest
    /// are new tensors on `device`.
    ///
    /// `out` may be a `state_dict`. Of a DTensor, this rank's shard is read. Plain values are replaced.
    #[pyo3(signature = (names=None, *, out=None, device=None, timeout=None))]
    fn fetch_all<'py>(
        this: &Bound<'py, Self>,
        names: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyMapping>>,
        device: Option<&Bound<'py, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let whole =
            |names: &Bound<'py, PyAny>| py.get_type::<PyDict>().call_method1("fromkeys", (names,));
        let parts = match (names, out) {
            (Some(names), _) if names.is_instance_of::<PyString>() => {
                return Err(invalid!("give a list of names, or use fetch for one"));
            }
            (Some(names), _) if names.is_instance_of::<PyMapping>() => names.clone(),
            (Some(names), _) => whole(names)?,
            (None, Some(out)) => whole(out)?,
            (None, None) => whole(this.get().list(py)?.as_any())?,
        };
        let Some(out) = out else {
            let none = PyDict::new(py);
            let results =
                this.get()._fetch_all(parts.cast()?, none.as_mapping(), device, timeout)?;
            return Ok(results.into_any());
        };
        let seconds = timeout.map(|it| it.0.as_secs_f64());
        let filling = py.import(intern!(py, "tensorlane._filling"))?;
        filling.call_method1("fetch_into", (this, parts, out, device, seconds))
    }

    /// The same, where `out` has only arrays.
    fn _fetch_all<'py>(
        &self,
        parts: &Bound<'py, PyMapping>,
        out: &Bound<'py, PyMapping>,
        device: Option<&Bound<'py, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let py = parts.py();
        let results = PyDict::new(py);
        let mut requests = Vec::new();
        for (name, part) in items(parts)? {
            let into = out.contains(&name)?.then(|| out.get_item(&name)).transpose()?;
            let part = (!part.is_none()).then(|| part.cast()).transpose()?;
            results.set_item(&name, &into)?;
            requests.push(Request::new(self, name, part, into.as_ref())?);
        }
        let outputs = self.read(py, &mut requests, device, timeout)?;
        for (request, output) in requests.iter().filter(|it| it.into.is_none()).zip(outputs) {
            results.set_item(&request.name, output)?;
        }
        Ok(results)
    }

    fn _names(&self) -> PyResult<Vec<String>> {
        Ok(self.set()?.list().map(|it| it.0.into()).collect())
    }

    fn _shape(&self, name: &str) -> PyResult<Vec<usize>> {
        Ok(self.set()?.find(name).or_raise()?.shape().to_vec())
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
