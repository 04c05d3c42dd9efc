//! Errors as the exceptions of `tensorlane/_errors.py`.

use pyo3::prelude::*;
use tensorlane_base::{Error, Result};

#[cold]
pub fn exception(error: Error) -> PyErr {
    Python::attach(|py| {
        let parts = (error.kind() as u8, error.to_string(), error.rank());
        let made = py.import("tensorlane._errors").and_then(|it| it.call_method1("of", parts));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}

/// Makes an `InvalidArgumentError`.
macro_rules! invalid {
    ($($message:tt)+) => {
        $crate::errors::exception(tensorlane_base::error!(InvalidArgument, $($message)+))
    };
}
pub(crate) use invalid;
