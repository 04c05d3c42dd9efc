//! Numbers and mappings as callers give them.

use std::convert::Infallible;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyMapping;

use crate::errors::invalid;

/// Checks that the argument with this name, which is an index, a size or a version, is not negative.
#[inline]
pub fn natural(argument: &str, number: i64) -> PyResult<usize> {
    number.try_into().map_err(|_| invalid!("{argument} must be from 0, but is {number}"))
}

/// The same for any iterable of numbers, such as a range or an array.
pub fn naturals(argument: &str, all: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    /// So that an endless one is refused.
    const MOST: usize = 1 << 28;
    let too_many = || invalid!("{argument} has more than {MOST} numbers");
    if all.len().is_ok_and(|len| len > MOST) {
        return Err(too_many());
    }
    let each = format!("each of {argument}");
    let numbers = all.try_iter()?.take(MOST + 1).map(|it| natural(&each, it?.extract()?));
    let numbers = numbers.collect::<PyResult<Vec<_>>>()?;
    if numbers.len() > MOST { Err(too_many()) } else { Ok(numbers) }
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
