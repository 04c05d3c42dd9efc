//! `Group`: collectives on any arrays.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorlane::Reduce;
use tensorlane::binding::{Kind, Operation};
use tensorlane_base::{Result, error};

use crate::arguments::{Count, Timeout, Unchecked};
use crate::array::Array;
use crate::errors::{OrRaise, invalid};
use crate::tensor::Output;
use crate::waiting::wait;

/// Ranks that make the same collective calls in the same order. After an error on any, all their calls fail.
#[pyclass(frozen, module = "tensorlane")]
pub struct Group(pub tensorlane::Group);

type Op<'a> = Unchecked<&'a str>;

const SUM: Op<'static> = Unchecked(Ok("sum"));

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

impl Group {
    /// Makes a call of the library's, through a handle that waits as Python does.
    #[inline]
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Unchecked<Timeout>>,
        call: impl FnOnce(tensorlane::Group) -> Result<T> + Send,
    ) -> PyResult<T> {
        let timeout = timeout.map(|it| self.checked(py, "timeout", it)).transpose()?;
        wait(py, timeout, |options| call(self.0.with_wait_options(options)))
    }

    /// The others would wait for a member whose arguments are wrong.
    fn or_poison<T>(&self, argument: PyResult<T>) -> PyResult<T> {
        argument.inspect_err(|why| self.0.give_up(error!(InvalidArgument, "{why}")))
    }

    /// As `or_poison`. A `TypeError` is given the argument's name.
    #[inline]
    fn checked<T>(&self, py: Python<'_>, name: &str, argument: Unchecked<T>) -> PyResult<T> {
        self.or_poison(argument.0.map_err(|error| match error.is_instance_of::<PyTypeError>(py) {
            true => PyTypeError::new_err(format!("argument '{name}': {}", error.value(py))),
            false => error,
        }))
    }

    fn reducing(&self, py: Python<'_>, kind: Kind, op: Op<'_>, root: usize) -> PyResult<Operation> {
        let op = self.checked(py, "op", op)?;
        Ok(Operation::reducing(kind, self.or_poison(reduction(op))?, root))
    }

    /// A member that gets no result may give a read-only array.
    fn in_place(
        &self,
        operation: Operation,
        array: &Bound<'_, PyAny>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<()> {
        if operation.has_result(self.index()) {
            let mut into = self.or_poison(Array::destination(array))?;
            self.call(array.py(), timeout, |group| {
                group.in_place(operation, into.elements.as_mut()?.into())
            })
        } else {
            let from = self.or_poison(Array::of(array))?;
            self.call(array.py(), timeout, |group| {
                group.to_new(operation, (&from.elements).into()).map(drop)
            })
        }
    }

    fn produce(
        &self,
        operation: Operation,
        array: &Bound<'_, PyAny>,
        out: Option<Bound<'_, PyAny>>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<Py<PyAny>> {
        let py = array.py();
        let from = self.or_poison(Array::of(array))?;
        let input = (&from.elements).into();
        let Some(out) = out else {
            return self
                .call(py, timeout, |group| Output::of(group.to_new(operation, input)?))?
                .into_object(py);
        };
        let mut into = self.or_poison(Array::destination(&out))?;
        self.call(py, timeout, |group| group.to_array(operation, input, into.elements.as_mut()?))?;
        Ok(out.unbind())
    }
}

#[pymethods]
impl Group {
    /// The members' ranks in the world.
    #[getter]
    fn ranks(&self) -> Vec<usize> {
        self.0.ranks().to_vec()
    }

    /// This rank's index among them.
    #[getter]
    fn index(&self) -> usize {
        self.0.index()
    }

    /// Waits until every member has called it.
    #[pyo3(signature = (*, timeout=None))]
    fn barrier(&self, py: Python<'_>, timeout: Option<Unchecked<Timeout>>) -> PyResult<()> {
        self.call(py, timeout, |group| group.barrier())
    }

    /// Combines the members' arrays, in place. Each gets the same bits.
    #[pyo3(signature = (array, op=SUM, *, timeout=None), text_signature = "($self, array, op='sum', *, timeout=None)")]
    fn all_reduce(
        &self,
        array: &Bound<'_, PyAny>,
        op: Op<'_>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<()> {
        self.in_place(self.reducing(array.py(), Kind::AllReduce, op, 0)?, array, timeout)
    }

    /// Combines them into the array of the member with the index `root`.
    #[pyo3(signature = (array, root, op=SUM, *, timeout=None), text_signature = "($self, array, root, op='sum', *, timeout=None)")]
    fn reduce(
        &self,
        array: &Bound<'_, PyAny>,
        root: Unchecked<Count>,
        op: Op<'_>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<()> {
        let root = self.checked(array.py(), "root", root)?;
        self.in_place(self.reducing(array.py(), Kind::Reduce, op, root.0)?, array, timeout)
    }

    /// Copies the array of the member with the index `root` into every other's.
    #[pyo3(signature = (array, root, *, timeout=None))]
    fn broadcast(
        &self,
        array: &Bound<'_, PyAny>,
        root: Unchecked<Count>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<()> {
        let root = self.checked(array.py(), "root", root)?;
        self.in_place(Operation::moving(Kind::Broadcast, root.0), array, timeout)
    }

    /// The members' arrays, stacked along a new first axis.
    #[pyo3(signature = (array, *, out=None, timeout=None))]
    fn all_gather(
        &self,
        array: &Bound<'_, PyAny>,
        out: Option<Bound<'_, PyAny>>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<Py<PyAny>> {
        self.produce(Operation::moving(Kind::AllGather, 0), array, out, timeout)
    }

    /// Combines the members' arrays, and gives each its part of the first axis.
    #[pyo3(signature = (array, op=SUM, *, out=None, timeout=None), text_signature = "($self, array, op='sum', *, out=None, timeout=None)")]
    fn reduce_scatter(
        &self,
        array: &Bound<'_, PyAny>,
        op: Op<'_>,
        out: Option<Bound<'_, PyAny>>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<Py<PyAny>> {
        self.produce(self.reducing(array.py(), Kind::ReduceScatter, op, 0)?, array, out, timeout)
    }

    /// Sends part `i` of the first axis to member `i`. Part `i` of the result is from that member.
    #[pyo3(signature = (array, *, out=None, timeout=None))]
    fn all_to_all(
        &self,
        array: &Bound<'_, PyAny>,
        out: Option<Bound<'_, PyAny>>,
        timeout: Option<Unchecked<Timeout>>,
    ) -> PyResult<Py<PyAny>> {
        self.produce(Operation::moving(Kind::AllToAll, 0), array, out, timeout)
    }

    /// Has every member's calls fail, for a reason of this one's.
    fn _give_up(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.0.give_up(error!(Aborted, "{why}")));
    }

    /// Takes the turn of a call that could not be made. The group fails unless every member does so.
    fn _refuse(&self, py: Python<'_>, timeout: Option<Unchecked<Timeout>>) -> PyResult<()> {
        self.call(py, timeout, |group| group.refuse())
    }

    /// Calls `work` on the group's thread, after all that was started before and before any later call.
    fn _start(&self, py: Python<'_>, work: Py<PyAny>) -> PyResult<()> {
        let run = move |_: &tensorlane::Group| {
            Python::try_attach(move |py| {
                if let Err(raised) = work.call0(py) {
                    raised.write_unraisable(py, Some(work.bind(py)));
                }
            });
            Ok(())
        };
        py.detach(|| self.0.start(run).map(drop)).or_raise()
    }

    /// Waits for all that was started, unless the caller is part of that.
    fn _drain(&self, py: Python<'_>, timeout: Option<Unchecked<Timeout>>) -> PyResult<()> {
        self.call(py, timeout, |group| group.drain())
    }

    /// Whether the caller is work that was started.
    fn _is_started_work(&self) -> bool {
        self.0.is_started_work()
    }

    fn __repr__(&self) -> String {
        format!("<tensorlane.Group of {:?}>", self.0.ranks())
    }
}
