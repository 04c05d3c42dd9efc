//! Numbers and mappings as callers give them.

use std::convert::Infallible;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyMapping;

use crate::errors::invalid;

/// A rank, an index, a size or a version.
#[derive(Clone, Copy)]
pub struct Count(pub usize);

impl FromPyObject<'_, '_> for Count {
    type Error = PyErr;

    #[inline]
    fn extract(number: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let number: i64 = number.extract()?;
        number
            .try_into()
            .map(Self)
            .map_err(|_| invalid!("expected a number from 0, but got {number}"))
    }
}

/// Any iterable of those, such as a range or an array.
pub fn counts(all: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    /// So that an endless one is refused.
    const MOST: usize = 1 << 28;
    if all.len().is_ok_and(|len| len > MOST) {
        return Err(invalid!("there are more than {MOST} numbers"));
    }
    let all: Vec<_> = all
        .try_iter()?
        .take(MOST + 1)
        .map(|it| Ok(it?.extract::<Count>()?.0))
        .collect::<PyResult<_>>()?;
    if all.len() > MOST { Err(invalid!("there are more than {MOST} numbers")) } else { Ok(all) }
}

/// In seconds.
#[derive(Clone, Copy)]
pub struct Timeout(pub Duration);

impl FromPyObject<'_, '_> for Timeout {
    type Error = PyErr;

    fn extract(seconds: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match seconds.extract::<f64>()? {
            seconds @ 0.0.. => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            seconds => Err(invalid!("a timeout cannot be {seconds}")),
        }
    }
}

/// An argument whose conversion may have failed, for a call that must act on that.
pub struct Unchecked<T>(pub PyResult<T>);

impl<'a, 'py, T: FromPyObject<'a, 'py>> FromPyObject<'a, 'py> for Unchecked<T> {
    type Error = Infallible;

    #[inline]
    fn extract(given: Borrowed<'a, 'py, PyAny>) -> Result<Self, Infallible> {
        Ok(Self(T::extract(given).map_err(Into::into)))
    }
}

/// In order.
pub fn items<'py>(mapping: &Bound<'py, PyMapping>) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    mapping.items()?.extract()
}
