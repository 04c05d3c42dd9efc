//! `Group`: collectives on any arrays.

use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorlane::Reduce;
use tensorlane::binding::{Kind, Operation};
use tensorlane_base::{Result, error};

use crate::arguments::{Timeout, Unchecked, natural};
use crate::collective::Call;
use crate::errors::{OrRaise, invalid};
use crate::pending::Pending;
use crate::waiting::wait;

/// Ranks that make the same collective calls in the same order. After an error on any, all their calls fail.
///
/// Each `start_` call gives a `Pending`, whose `wait` gives what the call would. Leave its arrays alone until then.
#[pyclass(frozen, module = "tensorlane")]
pub struct Group(pub tensorlane::Group);

type Op<'a> = Unchecked<&'a str>;
type Root = Unchecked<i64>;
type Limit = Option<Unchecked<Timeout>>;
type Any<'a, 'py> = &'a Bound<'py, PyAny>;
type Out<'py> = Option<Bound<'py, PyAny>>;

const SUM: Op<'static> = Unchecked(Ok("sum"));

fn reduction(op: &str) -> PyResult<Reduce> {
    Ok(match op {
        "sum" => Reduce::Sum,
        "product" => Reduce::Product,
        "min" => Reduce::Min,
        "max" => Reduce::Max,
        "mean" => Reduce::Mean,
        "band" => Reduce::BitAnd,
        "bor" => Reduce::BitOr,
        "bxor" => Reduce::BitXor,
        _ => {
            let known = "sum, product, min, max, mean, band, bor or bxor";
            return Err(invalid!("op must be {known}, not {op:?}"));
        }
    })
}

impl Group {
    /// Makes a call of the library's, through a handle that waits as Python does.
    #[inline]
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Limit,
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

    fn operation(
        &self,
        py: Python<'_>,
        kind: Kind,
        op: Option<Op<'_>>,
        root: Option<Root>,
    ) -> PyResult<Operation> {
        let root = root.map(|it| self.checked(py, "root", it)).transpose()?;
        let root = self.or_poison(natural("root", root.unwrap_or(0)))?;
        let op = op.map(|it| self.checked(py, "op", it)).transpose()?;
        Ok(Operation { kind, reduce: self.or_poison(op.map(reduction).transpose())?, root })
    }

    #[inline]
    fn in_place(
        &self,
        kind: Kind,
        array: Any<'_, '_>,
        op: Option<Op<'_>>,
        root: Option<Root>,
    ) -> PyResult<Call> {
        Call::in_place(
            self.0.world(),
            self.operation(array.py(), kind, op, root)?,
            self.index(),
            array,
        )
    }

    fn scanning(
        &self,
        array: Any<'_, '_>,
        op: Op<'_>,
        exclusive: Unchecked<bool>,
    ) -> PyResult<Call> {
        let is_exclusive = self.checked(array.py(), "exclusive", exclusive)?;
        self.in_place(
            if is_exclusive { Kind::ExclusiveScan } else { Kind::Scan },
            array,
            Some(op),
            None,
        )
    }

    fn producing(
        &self,
        kind: Kind,
        array: Any<'_, '_>,
        op: Option<Op<'_>>,
        root: Option<Root>,
        out: Out<'_>,
    ) -> PyResult<Call> {
        let operation = self.operation(array.py(), kind, op, root)?;
        Call::producing(self.0.world(), operation, Some(array).filter(|it| !it.is_none()), out)
    }

    #[inline]
    fn run(&self, py: Python<'_>, call: PyResult<Call>, timeout: Limit) -> PyResult<Py<PyAny>> {
        let mut call = self.or_poison(call)?;
        let results = self.call(py, timeout, |group| call.run(&group))?;
        call.result(py, &self.0, results)
    }

    fn start(&self, py: Python<'_>, call: PyResult<Call>) -> PyResult<Pending> {
        let call = Arc::new(self.or_poison(call)?);
        let request = self.call(py, None, |group| call.clone().start(&group))?;
        Ok(Pending::of_collective(request, call, self.0.clone()))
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
    fn barrier(&self, py: Python<'_>, timeout: Limit) -> PyResult<()> {
        self.call(py, timeout, |group| group.barrier())
    }

    /// Combines the members' arrays, in place. Each gets the same bits. Given a number, it gives one.
    #[pyo3(signature = (array, op=SUM, *, timeout=None), text_signature = "($self, array, op='sum', *, timeout=None)")]
    fn all_reduce(&self, array: Any<'_, '_>, op: Op<'_>, timeout: Limit) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.in_place(Kind::AllReduce, array, Some(op), None), timeout)
    }

    /// Combines them into the array of the member with the index `root`.
    #[pyo3(signature = (array, root, op=SUM, *, timeout=None), text_signature = "($self, array, root, op='sum', *, timeout=None)")]
    fn reduce(
        &self,
        array: Any<'_, '_>,
        root: Root,
        op: Op<'_>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.in_place(Kind::Reduce, array, Some(op), Some(root)), timeout)
    }

    /// Combines the arrays of the members up to this one, in place. If `exclusive`, this one's is left out,
    /// and the first member gets zeros.
    #[pyo3(signature = (array, op=SUM, *, exclusive=Unchecked(Ok(false)), timeout=None), text_signature = "($self, array, op='sum', *, exclusive=False, timeout=None)")]
    fn scan(
        &self,
        array: Any<'_, '_>,
        op: Op<'_>,
        exclusive: Unchecked<bool>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.scanning(array, op, exclusive), timeout)
    }

    /// Copies the array of the member with the index `root` into every other's.
    #[pyo3(signature = (array, root, *, timeout=None))]
    fn broadcast(&self, array: Any<'_, '_>, root: Root, timeout: Limit) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.in_place(Kind::Broadcast, array, None, Some(root)), timeout)
    }

    /// The "min" or the "max" of each element, and its location: the index of the member that had it, unless
    /// the members give int64 `locations`. Of two that tie, the lower location wins.
    #[pyo3(signature = (array, op, *, locations=None, timeout=None))]
    fn all_reduce_loc(
        &self,
        array: Any<'_, '_>,
        op: Op<'_>,
        locations: Option<Any<'_, '_>>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(
            array.py(),
            self.producing(Kind::AllReduceLoc, array, Some(op), None, None)
                .and_then(|it| it.with_locations(self.0.world(), locations)),
            timeout,
        )
    }

    /// The members' arrays, stacked along a new first axis.
    #[pyo3(signature = (array, *, out=None, timeout=None))]
    fn all_gather(&self, array: Any<'_, '_>, out: Out<'_>, timeout: Limit) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.producing(Kind::AllGather, array, None, None, out), timeout)
    }

    /// The same on the member with the index `root`. The others get None.
    #[pyo3(signature = (array, root, *, out=None, timeout=None))]
    fn gather(
        &self,
        array: Any<'_, '_>,
        root: Root,
        out: Out<'_>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.producing(Kind::Gather, array, None, Some(root), out), timeout)
    }

    /// Gives member `i` part `i` of the first axis of the root's array. The others give None and `out`, or an
    /// array like the root's, which is not read.
    #[pyo3(signature = (array, root, *, out=None, timeout=None))]
    fn scatter(
        &self,
        array: Any<'_, '_>,
        root: Root,
        out: Out<'_>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.producing(Kind::Scatter, array, None, Some(root), out), timeout)
    }

    /// Combines the members' arrays, and gives each its part of the first axis.
    #[pyo3(signature = (array, op=SUM, *, out=None, timeout=None), text_signature = "($self, array, op='sum', *, out=None, timeout=None)")]
    fn reduce_scatter(
        &self,
        array: Any<'_, '_>,
        op: Op<'_>,
        out: Out<'_>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(
            array.py(),
            self.producing(Kind::ReduceScatter, array, Some(op), None, out),
            timeout,
        )
    }

    /// Sends part `i` of the first axis to member `i`. Part `i` of the result is from that member.
    #[pyo3(signature = (array, *, out=None, timeout=None))]
    fn all_to_all(&self, array: Any<'_, '_>, out: Out<'_>, timeout: Limit) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.producing(Kind::AllToAll, array, None, None, out), timeout)
    }

    /// The members' arrays joined along the first axis, in which they may differ, and each one's count of rows.
    #[pyo3(signature = (array, *, out=None, timeout=None))]
    fn all_gatherv(&self, array: Any<'_, '_>, out: Out<'_>, timeout: Limit) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.producing(Kind::AllGatherV, array, None, None, out), timeout)
    }

    /// The same on the member with the index `root`. The others get None.
    #[pyo3(signature = (array, root, *, out=None, timeout=None))]
    fn gatherv(
        &self,
        array: Any<'_, '_>,
        root: Root,
        out: Out<'_>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(array.py(), self.producing(Kind::GatherV, array, None, Some(root), out), timeout)
    }

    /// Gives member `i` the next `counts[i]` rows of the root's array. The others need give no counts, and
    /// give None and `out`, or any array with such rows.
    #[pyo3(signature = (array, root, counts=None, *, out=None, timeout=None))]
    fn scatterv(
        &self,
        array: Any<'_, '_>,
        root: Root,
        counts: Option<Any<'_, '_>>,
        out: Out<'_>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(
            array.py(),
            self.producing(Kind::ScatterV, array, None, Some(root), out)
                .and_then(|it| it.with_counts(counts)),
            timeout,
        )
    }

    /// Combines the members' arrays, and gives member `i` the next `counts[i]` rows. All give the same counts.
    #[pyo3(signature = (array, counts, op=SUM, *, out=None, timeout=None), text_signature = "($self, array, counts, op='sum', *, out=None, timeout=None)")]
    fn reduce_scatterv(
        &self,
        array: Any<'_, '_>,
        counts: Any<'_, '_>,
        op: Op<'_>,
        out: Out<'_>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(
            array.py(),
            self.producing(Kind::ReduceScatterV, array, Some(op), None, out)
                .and_then(|it| it.with_counts(Some(counts))),
            timeout,
        )
    }

    /// Sends member `i` the next `counts[i]` rows. Gives the rows that came, and how many are from each member.
    #[pyo3(signature = (array, counts, *, out=None, timeout=None))]
    fn all_to_allv(
        &self,
        array: Any<'_, '_>,
        counts: Any<'_, '_>,
        out: Out<'_>,
        timeout: Limit,
    ) -> PyResult<Py<PyAny>> {
        self.run(
            array.py(),
            self.producing(Kind::AllToAllV, array, None, None, out)
                .and_then(|it| it.with_counts(Some(counts))),
            timeout,
        )
    }

    /// The group of the members that give the same `color`, in the order of their keys and then of their
    /// indexes. Every member must call it, and one whose color is None gets None.
    #[pyo3(signature = (color, key=Unchecked(Ok(0)), *, timeout=None), text_signature = "($self, color, key=0, *, timeout=None)")]
    fn split(
        &self,
        py: Python<'_>,
        color: Option<Unchecked<i64>>,
        key: Unchecked<i64>,
        timeout: Limit,
    ) -> PyResult<Option<Self>> {
        let color = color.map(|it| self.checked(py, "color", it)).transpose()?;
        let key = self.checked(py, "key", key)?;
        let color = self.or_poison(color.map(|it| natural("color", it)).transpose())?;
        let part = self.call(py, timeout, |group| group.split(color.map(|it| it as u64), key))?;
        Ok(part.map(|it| Self(it.with_wait_options(Default::default()))))
    }

    /// Starts `barrier`.
    fn start_barrier(&self, py: Python<'_>) -> PyResult<Pending> {
        self.start(py, Ok(Call::new(Operation::moving(Kind::Barrier, 0))))
    }

    /// Starts `all_reduce`.
    #[pyo3(signature = (array, op=SUM), text_signature = "($self, array, op='sum')")]
    fn start_all_reduce(&self, array: Any<'_, '_>, op: Op<'_>) -> PyResult<Pending> {
        self.start(array.py(), self.in_place(Kind::AllReduce, array, Some(op), None))
    }

    /// Starts `reduce`.
    #[pyo3(signature = (array, root, op=SUM), text_signature = "($self, array, root, op='sum')")]
    fn start_reduce(&self, array: Any<'_, '_>, root: Root, op: Op<'_>) -> PyResult<Pending> {
        self.start(array.py(), self.in_place(Kind::Reduce, array, Some(op), Some(root)))
    }

    /// Starts `scan`.
    #[pyo3(signature = (array, op=SUM, *, exclusive=Unchecked(Ok(false))), text_signature = "($self, array, op='sum', *, exclusive=False)")]
    fn start_scan(
        &self,
        array: Any<'_, '_>,
        op: Op<'_>,
        exclusive: Unchecked<bool>,
    ) -> PyResult<Pending> {
        self.start(array.py(), self.scanning(array, op, exclusive))
    }

    /// Starts `broadcast`.
    #[pyo3(signature = (array, root))]
    fn start_broadcast(&self, array: Any<'_, '_>, root: Root) -> PyResult<Pending> {
        self.start(array.py(), self.in_place(Kind::Broadcast, array, None, Some(root)))
    }

    /// Starts `all_reduce_loc`.
    #[pyo3(signature = (array, op, *, locations=None))]
    fn start_all_reduce_loc(
        &self,
        array: Any<'_, '_>,
        op: Op<'_>,
        locations: Option<Any<'_, '_>>,
    ) -> PyResult<Pending> {
        self.start(
            array.py(),
            self.producing(Kind::AllReduceLoc, array, Some(op), None, None)
                .and_then(|it| it.with_locations(self.0.world(), locations)),
        )
    }

    /// Starts `all_gather`.
    #[pyo3(signature = (array, *, out=None))]
    fn start_all_gather(&self, array: Any<'_, '_>, out: Out<'_>) -> PyResult<Pending> {
        self.start(array.py(), self.producing(Kind::AllGather, array, None, None, out))
    }

    /// Starts `gather`.
    #[pyo3(signature = (array, root, *, out=None))]
    fn start_gather(&self, array: Any<'_, '_>, root: Root, out: Out<'_>) -> PyResult<Pending> {
        self.start(array.py(), self.producing(Kind::Gather, array, None, Some(root), out))
    }

    /// Starts `scatter`.
    #[pyo3(signature = (array, root, *, out=None))]
    fn start_scatter(&self, array: Any<'_, '_>, root: Root, out: Out<'_>) -> PyResult<Pending> {
        self.start(array.py(), self.producing(Kind::Scatter, array, None, Some(root), out))
    }

    /// Starts `reduce_scatter`.
    #[pyo3(signature = (array, op=SUM, *, out=None), text_signature = "($self, array, op='sum', *, out=None)")]
    fn start_reduce_scatter(
        &self,
        array: Any<'_, '_>,
        op: Op<'_>,
        out: Out<'_>,
    ) -> PyResult<Pending> {
        self.start(array.py(), self.producing(Kind::ReduceScatter, array, Some(op), None, out))
    }

    /// Starts `all_to_all`.
    #[pyo3(signature = (array, *, out=None))]
    fn start_all_to_all(&self, array: Any<'_, '_>, out: Out<'_>) -> PyResult<Pending> {
        self.start(array.py(), self.producing(Kind::AllToAll, array, None, None, out))
    }

    /// Starts `all_gatherv`.
    #[pyo3(signature = (array, *, out=None))]
    fn start_all_gatherv(&self, array: Any<'_, '_>, out: Out<'_>) -> PyResult<Pending> {
        self.start(array.py(), self.producing(Kind::AllGatherV, array, None, None, out))
    }

    /// Starts `gatherv`.
    #[pyo3(signature = (array, root, *, out=None))]
    fn start_gatherv(&self, array: Any<'_, '_>, root: Root, out: Out<'_>) -> PyResult<Pending> {
        self.start(array.py(), self.producing(Kind::GatherV, array, None, Some(root), out))
    }

    /// Starts `scatterv`.
    #[pyo3(signature = (array, root, counts=None, *, out=None))]
    fn start_scatterv(
        &self,
        array: Any<'_, '_>,
        root: Root,
        counts: Option<Any<'_, '_>>,
        out: Out<'_>,
    ) -> PyResult<Pending> {
        self.start(
            array.py(),
            self.producing(Kind::ScatterV, array, None, Some(root), out)
                .and_then(|it| it.with_counts(counts)),
        )
    }

    /// Starts `reduce_scatterv`.
    #[pyo3(signature = (array, counts, op=SUM, *, out=None), text_signature = "($self, array, counts, op='sum', *, out=None)")]
    fn start_reduce_scatterv(
        &self,
        array: Any<'_, '_>,
        counts: Any<'_, '_>,
        op: Op<'_>,
        out: Out<'_>,
    ) -> PyResult<Pending> {
        self.start(
            array.py(),
            self.producing(Kind::ReduceScatterV, array, Some(op), None, out)
                .and_then(|it| it.with_counts(Some(counts))),
        )
    }

    /// Starts `all_to_allv`.
    #[pyo3(signature = (array, counts, *, out=None))]
    fn start_all_to_allv(
        &self,
        array: Any<'_, '_>,
        counts: Any<'_, '_>,
        out: Out<'_>,
    ) -> PyResult<Pending> {
        self.start(
            array.py(),
            self.producing(Kind::AllToAllV, array, None, None, out)
                .and_then(|it| it.with_counts(Some(counts))),
        )
    }

    /// Has every member's calls fail, for a reason of this one's.
    fn _give_up(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.0.give_up(error!(Aborted, "{why}")));
    }

    /// The same for a started call that has had its time. The error names the ranks that had not come.
    fn _time_out(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.0.give_up(error!(DeadlineExceeded, "{why}")));
    }

    /// Takes the turn of a call that could not be made. The group fails unless every member does so.
    fn _refuse(&self, py: Python<'_>, timeout: Limit) -> PyResult<()> {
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
    fn _drain(&self, py: Python<'_>, timeout: Limit) -> PyResult<()> {
        self.call(py, timeout, |group| group.drain())
    }

    /// From inside work that was started, runs the next that is waiting. Says whether there was any.
    fn _run_next(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.run_next())
    }

    /// Whether the caller is work that was started.
    fn _is_started_work(&self) -> bool {
        self.0.is_started_work()
    }

    fn __repr__(&self) -> String {
        format!("<tensorlane.Group of {:?}>", self.0.ranks())
    }
}
