//! Waiting for any or all of several `Pending`s.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tensorlane::binding::Completion;

use crate::arguments::Timeout;
use crate::errors::invalid;
use crate::pending::Pending;
use crate::waiting::wait;

type Entries<'py> = Vec<Option<Bound<'py, Pending>>>;

fn entries<'py>(pendings: &Bound<'py, PyAny>) -> PyResult<Entries<'py>> {
    let entry = |(index, given): (usize, PyResult<Bound<'py, PyAny>>)| match given? {
        given if given.is_none() => Ok(None),
        given => given.cast::<Pending>().map(|it| Some(it.clone())).or_else(|_| {
            let kind = given.get_type().name()?;
            Err(PyTypeError::new_err(format!(
                "pendings[{index}] must be a Pending or None, not {kind}"
            )))
        }),
    };
    pendings.try_iter()?.enumerate().map(entry).collect()
}

/// The index and the completion of each that is not None.
fn watched<'a>(entries: &'a Entries<'_>) -> (Vec<usize>, Vec<&'a Completion>) {
    let present = entries.iter().enumerate().filter_map(|(index, it)| Some((index, it.as_ref()?)));
    present.map(|(index, pending)| (index, &pending.get().completion)).unzip()
}

/// Sleeps until one of these has ended, well or not, and gives the index of the one that ended first. Its `wait`
/// then returns at once. Remove it before the next call, or put None in its place.
#[pyfunction]
#[pyo3(signature = (pendings, timeout=None))]
pub fn wait_any(pendings: &Bound<'_, PyAny>, timeout: Option<Timeout>) -> PyResult<usize> {
    let entries = entries(pendings)?;
    let (indexes, completions) = watched(&entries);
    if indexes.is_empty() {
        return Err(invalid!("pendings has no Pending, so none can end"));
    }
    let first = wait(pendings.py(), timeout, |it| Completion::wait_any(&completions, it.start()))?;
    Ok(indexes[first])
}

/// Sleeps until all of these have ended, and gives their results in order. It raises as soon as any one fails.
/// After that, a timeout or an interrupt, the others are still going on.
#[pyfunction]
#[pyo3(signature = (pendings, timeout=None))]
pub fn wait_all(
    pendings: &Bound<'_, PyAny>,
    timeout: Option<Timeout>,
) -> PyResult<Vec<Option<Py<PyAny>>>> {
    let py = pendings.py();
    let entries = entries(pendings)?;
    let (indexes, completions) = watched(&entries);
    let result = |index: usize| {
        let result = entries[index].as_ref().map(|it| it.get().wait(py, None)).transpose();
        result.inspect_err(|error| _ = error.add_note(py, format!("in pendings[{index}]")))
    };
    if let Some(failed) = wait(py, timeout, |it| Completion::wait_all(&completions, it.start()))? {
        result(indexes[failed])?;
    }
    (0..entries.len()).map(result).collect()
}
