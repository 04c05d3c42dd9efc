//! `Group`: collectives on any arrays.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tensorlane_base::{Result, Wait, error};
use tensorlane_collective::{self as collective, Call, Kind, Reduce};
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_tensor::{Allocator, Shape};

use crate::arguments::{Count, Timeout};
use crate::array::Array;
use crate::dtypes;
use crate::errors::{OrRaise, invalid};
use crate::tensor::Tensor;
use crate::waiting::wait;

/// Ranks that make the same collective calls in the same order. After an error on any, all their calls fail.
#[pyclass(frozen, module = "tensorlane")]
pub struct Group {
    pub group: Arc<collective::Group>,
    pub endpoint: Endpoint,
}

fn reduction(op: &str) -> PyResult<Reduce> {
    Ok(match op {
        "sum" => Reduce::Sum,
        "product" => Reduce::Product,
        "min" => Reduce::Min,
        "max" => Reduce::Max,
        "mean" => Reduce::Mean,
        _ => return Err(invalid!("op must be sum, product, min, max or mean, not {op:?}")),
    })
}

/// An operation, the name of its reduction, and its root.
type What<'a> = (Kind, Option<&'a str>, usize);

fn call_on((kind, op, root): What<'_>, array: &Array) -> PyResult<Call> {
    Ok(Call {
        kind,
        reduce: op.map(reduction).transpose()?,
        dtype: array.dtype,
        len: array.shape.elements(),
        root,
    })
}

impl Group {
    /// The others would wait for a member whose arguments are wrong.
    fn or_poison<T>(&self, prepare: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        prepare().inspect_err(|why| _ = self.group.give_up(error!(InvalidArgument, "{why}")))
    }

    /// `into` is written. With no `from`, it is the input too.
    fn run(
        &self,
        call: Call,
        from: Option<&Array>,
        into: Option<&mut Array>,
        wait: Wait<'_>,
    ) -> Result<()> {
        let memory = self.endpoint.with_backpressure(wait);
        let pack = |array: &Array| array.packed(&memory).map_err(|error| self.group.give_up(error));
        let must_pack = |it: &&Array| {
            it.bytes().is_none() || into.as_ref().is_some_and(|into| into.overlaps(it))
        };
        let packed = from.filter(must_pack).map(pack).transpose()?;
        let input = packed.as_deref().or_else(|| from?.bytes());
        let Some(into) = into else { return self.group.call_on_bytes(call, input, &mut [], wait) };
        if let Some(output) = into.bytes_mut() {
            return self.group.call_on_bytes(call, input, output, wait);
        }
        let mut output = pack(into)?;
        self.group.call_on_bytes(call, input, &mut output, wait).map(|()| into.unpack(&output))
    }

    fn in_place(
        &self,
        what: What<'_>,
        array: &Bound<'_, PyAny>,
        is_written: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let (call, mut borrowed) = self.or_poison(|| {
            let array = if is_written { Array::destination(array) } else { Array::of(array) }?;
            Ok((call_on(what, &array)?, array))
        })?;
        wait(array.py(), timeout, |wait| match is_written {
            true => self.run(call, None, Some(&mut borrowed), wait),
            false => self.run(call, Some(&borrowed), None, wait),
        })
    }

    /// The shape of a member's result.
    fn result_shape(&self, call: Call, input: &Array) -> PyResult<Shape> {
        let size = self.group.ranks().len();
        let dims = &*input.shape;
        let dims = match (call.kind, dims) {
            (Kind::AllGather, _) => [&[size], dims].concat(),
            (Kind::ReduceScatter, [_]) => {
                vec![call.part(self.group.index(), size).len() / dtypes::width(call.dtype)]
            }
            (Kind::ReduceScatter, [rows, rest @ ..]) if rows % size == 0 => {
                [&[rows / size], rest].concat()
            }
            (Kind::AllToAll, [rows, ..]) if rows % size == 0 => dims.to_vec(),
            _ => {
                return Err(invalid!(
                    "the first axis of {input} cannot be cut in {size} equal parts"
                ));
            }
        };
        Shape::new(&dims).or_raise()
    }

    fn produce<'py>(
        &self,
        what: What<'_>,
        array: &Bound<'py, PyAny>,
        out: Option<Bound<'py, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = array.py();
        let (call, from, mut into, out) = self.or_poison(|| {
            let from = Array::of(array)?;
            let call = call_on(what, &from)?;
            let dtype = from.dtype;
            let shape = self.result_shape(call, &from)?;
            let new = || {
                let buffer = wait(py, timeout, |wait| {
                    self.endpoint.with_backpressure(wait).allocate(shape.bytes(dtype)?)
                })?;
                Tensor::new(dtype, &shape, buffer).into_bound_py_any(py)
            };
            let out = out.map_or_else(new, Ok)?;
            match Array::destination(&out)? {
                into if into.dtype == dtype && into.shape == shape => Ok((call, from, into, out)),
                into => {
                    Err(invalid!("the result is {dtype}{shape}, but the destination is {into}"))
                }
            }
        })?;
        wait(py, timeout, |wait| self.run(call, Some(&from), Some(&mut into), wait)).map(|()| out)
    }
}

#[pymethods]
impl Group {
    /// The members' ranks in the world.
    #[getter]
    fn ranks(&self) -> Vec<usize> {
        self.group.ranks().to_vec()
    }

    /// This rank's place among them.
    #[getter]
    fn index(&self) -> usize {
        self.group.index()
    }

    /// Waits until every member has called it.
    #[pyo3(signature = (*, timeout=None))]
    fn barrier(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        wait(py, timeout, |wait| self.group.barrier(wait))
    }

    /// Combines the members' arrays, in place. Each gets the same bits.
    #[pyo3(signature = (array, op="sum", *, timeout=None))]
    fn all_reduce(
        &self,
        array: &Bound<'_, PyAny>,
        op: &str,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.in_place((Kind::AllReduce, Some(op), 0), array, true, timeout)
    }

    /// Combines them into the array of the member at the place `root`.
    #[pyo3(signature = (array, root, op="sum", *, timeout=None))]
    fn reduce(
        &self,
        array: &Bound<'_, PyAny>,
        root: Count,
        op: &str,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.in_place((Kind::Reduce, Some(op), root.0), array, root.0 == self.index(), timeout)
    }

    /// Copies the array of the member at the place `root` into every other's.
    #[pyo3(signature = (array, root, *, timeout=None))]
    fn broadcast(
        &self,
        array: &Bound<'_, PyAny>,
        root: Count,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.in_place((Kind::Broadcast, None, root.0), array, root.0 != self.index(), timeout)
    }

    /// The members' arrays, stacked along a new first axis.
    #[pyo3(signature = (array, *, out=None, timeout=None))]
    fn all_gather<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        out: Option<Bound<'py, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.produce((Kind::AllGather, None, 0), array, out, timeout)
    }

    /// Combines the members' arrays, and gives each its part of the first axis.
    #[pyo3(signature = (array, op="sum", *, out=None, timeout=None))]
    fn reduce_scatter<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        op: &str,
        out: Option<Bound<'py, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.produce((Kind::ReduceScatter, Some(op), 0), array, out, timeout)
    }

    /// Sends part `i` of the first axis to member `i`. Part `i` of the result is from that member.
    #[pyo3(signature = (array, *, out=None, timeout=None))]
    fn all_to_all<'py>(
        &self,
        array: &Bound<'py, PyAny>,
        out: Option<Bound<'py, PyAny>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.produce((Kind::AllToAll, None, 0), array, out, timeout)
    }

    /// Has every member's calls fail, for a reason of this one's.
    fn _give_up(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.group.give_up(error!(Aborted, "{why}")));
    }

    fn __repr__(&self) -> String {
        format!("<tensorlane.Group of {:?}>", self.group.ranks())
    }
}
