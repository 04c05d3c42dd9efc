//! `PublishedSet` and `Part`.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString, PyTuple};
use tensorlane_base::{Result, Wait, error};
use tensorlane_rendezvous_rdma::{self as rendezvous, Endpoint, Selection, SetLease, Target};
use tensorlane_tensor::{Allocator, Buffer, Shape, raw};

use crate::arguments::{Count, Timeout, counts, items};
use crate::array::Array;
use crate::errors::{OrRaise, invalid};
use crate::tensor::Output;
use crate::waiting::wait;

/// Chosen indexes along one axis of a tensor, with the whole of every other axis.
#[pyclass(frozen, module = "tensorlane")]
pub struct Part(rendezvous::Part);

#[pymethods]
impl Part {
    /// The indexes from `start` up to `stop`.
    #[staticmethod]
    fn slice(axis: Count, start: Count, stop: Count) -> Self {
        Self(rendezvous::Part::slice(axis.0, start.0..stop.0))
    }

    /// These indexes, one after another in the result, or else at the indexes `to` of the destination.
    #[staticmethod]
    #[pyo3(signature = (axis, indexes, to=None))]
    fn blocks(
        axis: Count,
        indexes: &Bound<'_, PyAny>,
        to: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        match (counts(indexes)?, to.map(counts).transpose()?) {
            (from, None) => Ok(Self(rendezvous::Part::blocks(axis.0, from))),
            (from, Some(to)) if from.len() == to.len() => {
                Ok(Self(rendezvous::Part::placed_blocks(axis.0, from.into_iter().zip(to))))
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
    endpoint: Endpoint,
    /// Which version it is.
    #[pyo3(get)]
    version: u64,
    set: Mutex<Option<Arc<SetLease>>>,
}

struct Request {
    name: String,
    part: rendezvous::Part,
    into: Option<Array>,
}

impl Request {
    fn new(
        name: String,
        part: Option<&Bound<'_, Part>>,
        out: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let noted = |out: &Bound<'_, PyAny>| {
            Array::destination(out)
                .inspect_err(|it| _ = it.add_note(out.py(), format!("for {name:?}")))
        };
        let into = out.map(noted).transpose()?;
        Ok(Self { name, part: part.map(|it| it.get().0.clone()).unwrap_or_default(), into })
    }
}

impl PublishedSet {
    pub fn new(endpoint: &Endpoint, set: SetLease) -> Self {
        Self {
            endpoint: endpoint.clone(),
            version: set.version,
            set: Mutex::new(Some(Arc::new(set))),
        }
    }

    fn set(&self) -> PyResult<Arc<SetLease>> {
        self.set
            .lock()
            .clone()
            .ok_or_else(|| error!(FailedPrecondition, "the set has been closed"))
            .or_raise()
    }

    /// By request, what it gave unless that is in its destination.
    fn read(
        &self,
        set: &SetLease,
        requests: &mut [Request],
        wait: Wait<'_>,
    ) -> Result<Vec<Option<Output>>> {
        let endpoint = &self.endpoint;
        let shared = overlapping(requests);
        let select = |it: &Request| {
            let into = it.into.as_ref().map(|array| (array.dtype, &*array.shape));
            set.tensors[set.find(&it.name)?].select(&it.part, into)
        };
        let parts = requests.iter().map(select).collect::<Result<Vec<_>>>()?;
        let mut together = Vec::new();
        let mut singly = Vec::new();
        for (index, (part, request)) in parts.into_iter().zip(&mut *requests).enumerate() {
            match request.into.as_mut() {
                Some(array) if shared[index] || array.bytes().is_none() => {
                    singly.push((part, array))
                }
                into => together.push((index, (part, into))),
            }
        }
        let (indexes, together): (Vec<_>, Vec<_>) = together.into_iter().unzip();
        let read = read_together(endpoint, together, wait)?;
        for (part, array) in singly {
            if array.bytes().is_some() {
                read_together(endpoint, vec![(part, Some(array))], wait)?;
            } else {
                // It starts as a copy, since placed blocks leave the rest as it is.
                let mut read = [(part, Target::Owned(array.packed(endpoint)?))];
                endpoint.fetch(&mut read, wait)?;
                read.into_iter().for_each(|(_, stage)| array.unpack(&stage.into_buffer()));
            }
        }
        let mut outputs = Vec::from_iter(requests.iter().map(|_| None));
        for (index, (shape, buffer)) in indexes.into_iter().zip(read) {
            if let Request { name, into: None, .. } = &requests[index] {
                let tensor = raw::from_parts(set.tensors[set.find(name)?].dtype(), shape, buffer)?;
                outputs[index] = Some(Output::of(tensor, endpoint)?);
            }
        }
        Ok(outputs)
    }
}

/// Reads into plain arrays that do not overlap. Gives each part's shape, and the bytes of those with no array.
fn read_together(
    endpoint: &Endpoint,
    parts: Vec<(Selection<'_>, Option<&mut Array>)>,
    wait: Wait<'_>,
) -> Result<Vec<(Shape, Buffer)>> {
    // In this order, so that the loans are the last to drop.
    let mut loans = Vec::new();
    let mut reads = Vec::new();
    let mut is_new = Vec::new();
    for (part, into) in parts {
        is_new.push(into.is_none());
        let target = match into {
            None => Target::Owned(endpoint.with_backpressure(wait).allocate(part.bytes)?),
            Some(array) => match array.lend(endpoint) {
                Some((buffer, loan)) => {
                    loans.push(loan);
                    Target::Owned(buffer)
                }
                None => Target::Borrowed(array.bytes_mut().unwrap_or_default()),
            },
        };
        reads.push((part, target));
    }
    endpoint.fetch(&mut reads, wait)?;
    let result = |((part, target), is_new): ((Selection<'_>, Target<'_>), bool)| {
        (part.shape, if is_new { target.into_buffer().freeze() } else { Buffer::default() })
    };
    Ok(reads.into_iter().zip(is_new).map(result).collect())
}

/// By request, whether its destination may share bytes with another's, as tied weights do.
fn overlapping(requests: &[Request]) -> Vec<bool> {
    let extent = |(index, it): (usize, &Request)| Some((it.into.as_ref()?.extent(), index));
    let mut extents = Vec::from_iter(requests.iter().enumerate().filter_map(extent));
    let mut shared = vec![false; requests.len()];
    extents.sort_unstable_by_key(|it| it.0.start);
    let mut furthest = (0, 0);
    for (extent, index) in extents {
        if extent.start < furthest.0 {
            shared[index] = true;
            shared[furthest.1] = true;
        }
        furthest = furthest.max((extent.end, index));
    }
    shared
}

#[pymethods]
impl PublishedSet {
    /// Each tensor's dtype and shape by its name, in the order in which they were published.
    fn list<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let all = PyDict::new(py);
        for it in &self.set()?.tensors {
            all.set_item(it.name(), (it.dtype().name(), PyTuple::new(py, it.shape())?))?;
        }
        Ok(all)
    }

    /// Reads a tensor, or a part of it. Gives it as a new `Tensor`, or fills and gives `out`.
    #[pyo3(signature = (name, part=None, *, out=None, timeout=None))]
    fn fetch(
        &self,
        py: Python<'_>,
        name: String,
        part: Option<&Bound<'_, Part>>,
        out: Option<Bound<'_, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Option<Py<PyAny>>> {
        let set = self.set()?;
        let mut requests = [Request::new(name, part, out.as_ref())?];
        let output =
            wait(py, timeout, |wait| self.read(&set, &mut requests, wait))?.pop().flatten();
        Ok(output.map(|it| it.into_object(py)).transpose()?.or(out.map(Bound::unbind)))
    }

    /// Reads many at once, and gives them by name: those in `names`, or else in `out`, or else all.
    /// `names` may map each to a `Part` or to None. Those that `out` has are filled in place.
    #[pyo3(signature = (names=None, *, out=None, timeout=None))]
    fn fetch_all<'py>(
        &self,
        py: Python<'py>,
        names: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyMapping>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let set = self.set()?;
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
                name,
                (!part.is_none()).then(|| part.cast()).transpose()?,
                into.as_ref(),
            )?);
        }
        let outputs = wait(py, timeout, |wait| self.read(&set, &mut requests, wait))?;
        for (request, output) in requests.iter().zip(outputs) {
            output.map(|it| results.set_item(&request.name, it.into_object(py)?)).transpose()?;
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
